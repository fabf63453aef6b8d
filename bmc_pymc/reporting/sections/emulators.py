"""The cross-validation of the emulators that the models use."""

from collections.abc import Iterator

import numpy as np

from bmc_pymc.core.errors import format_items
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.reporting import page, plots
from bmc_pymc.reporting.sections.fit import Fit
from bmc_pymc.simulators.emulated_function import list_emulated_functions


def _find_emulators(fits: list[Fit]) -> list[tuple[str, Emulator]]:
    """Return each distinct emulator, labeled with the experiments that use it."""
    experiments_by_emulator: dict[Emulator, list[str]] = {}
    for fit in fits:
        problem = fit.model.problem
        functions = problem.simulator.call_plan.functions
        for experiment, function in zip(problem.table.experiments, functions, strict=True):
            emulators = [emulated.emulator for emulated in list_emulated_functions(function)]
            for name, emulator in zip(problem.declaration.observed_names, emulators, strict=False):
                label = "all rows" if experiment is None else experiment
                if len(set(emulators)) > 1:
                    label = f"{label} of {name}"
                experiments_by_emulator.setdefault(emulator, []).append(label)
    return [
        (format_items(dict.fromkeys(experiments), 3).replace("'", ""), emulator)
        for emulator, experiments in experiments_by_emulator.items()
    ]


def render_emulators(fits: list[Fit]) -> Iterator[str]:
    emulators = _find_emulators(fits)
    if not emulators:
        return
    yield page.render_heading("Emulator")
    header = ["experiments", "method", "runs", "RMSE", "RMSE / output sd", "95% interval coverage"]
    rows = [
        [
            label,
            emulator.state.attrs["family"],
            f"{len(emulator.region.runs):,}",
            f"{float(np.sqrt((emulator.state['rmse'] ** 2).mean())):.3g}",
            emulator.percent_error,
            f"{emulator.validation.attrs['coverage']:.1%}",
        ]
        for label, emulator in emulators
    ]
    yield page.render_table(header, rows, "numbers")
    figure = plots.emulator(dict(emulators) if len(emulators) > 1 else emulators[0][1])
    caption = "Cross-validation: each run is predicted by an emulator trained without that run."
    yield page.render_figure(figure, caption)
