"""Check that an emulator is evaluated near its runs, and that its error does not change the fit."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from bmc_pymc.analysis.checks.emulator_effect import EmulatorEffect, estimate_emulator_effects
from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.checks.linearized_model import LinearizedModel
from bmc_pymc.analysis.checks.prior_sensitivity import is_concentrated_at_bound
from bmc_pymc.analysis.draws import get_posterior, select_draws
from bmc_pymc.core.errors import format_items
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.latent_values import draw_new_values
from bmc_pymc.simulators.emulated import EmulatedRows

# The maximum number of posterior draws that are tested for extrapolation. It estimates a fraction
# near `_MAX_EXTRAPOLATED_FRACTION` to 0.5%.
_MAX_DRAW_COUNT = 2_000
# The maximum number of input points that are tested for each emulator.
_MAX_POINT_COUNT = 4_000
# The limit on draws times distinct emulator input vectors, which bounds the memory on large tables.
_MAX_INPUT_COUNT = 200_000
_MIN_DRAW_COUNT = 20
# A larger fraction of extrapolated draws could contain a whole tail of a 90% interval.
_MAX_EXTRAPOLATED_FRACTION = 0.05
# The fraction of held-out outputs that 95% intervals must contain, allowing for sampling error.
_MIN_INTERVAL_COVERAGE = 0.85
# The limit on the expected error of a posterior mean, in sds of the simulator's own posterior. It
# is the limit of `prior_sensitivity`, and corresponds to a posterior that is 12% too wide.
_MAX_MEAN_SHIFT = 0.5


def check_emulator(
    model: CalibrationModel, idata: xr.DataTree, linearized: LinearizedModel
) -> list[Finding]:
    """Return findings on extrapolation and accuracy, or none if the model has no emulator."""
    problem = model.problem
    emulated = problem.simulator.emulated
    if emulated is None:
        return []
    rng = np.random.default_rng(0)
    max_count_in_budget = max(_MIN_DRAW_COUNT, _MAX_INPUT_COUNT // len(emulated.site_first_rows))
    draws = select_draws(model, idata, min(_MAX_DRAW_COUNT, max_count_in_budget))
    aleatory_values = draw_new_values(problem, draws.values, len(draws), 1, rng)
    population_draws = {name: values[:, 0] for name, values in aleatory_values.items()}
    for name, nuisance in problem.roles.nuisance.items():
        population_draws[name] = nuisance.prior.draw_values(len(draws), rng)
    posterior = get_posterior(idata)
    epistemic_draws = {
        name: posterior[name].values.ravel() for name in problem.roles.epistemic_names
    }
    return [
        _check_posterior_extrapolation(emulated, population_draws | draws.values, rng),
        *_check_range_bounds(emulated, epistemic_draws),
        *_check_population_ranges(emulated, population_draws),
        _check_interval_coverage(emulated),
        *_check_error_effects(estimate_emulator_effects(model, idata, linearized)),
    ]


def _check_posterior_extrapolation(
    emulated: EmulatedRows, draws: dict[str, np.ndarray], rng: np.random.Generator
) -> Finding:
    """Report the largest fraction of an emulator's inputs at `draws` that is extrapolated."""
    fractions = []
    for function in emulated.functions:
        points = np.concatenate(emulated.build_site_inputs(function, draws))
        points = rng.permutation(points)[:_MAX_POINT_COUNT]
        fractions.append(function.emulator.region.find_uncovered(points).mean())
    fraction = max(fractions)
    return Finding.from_statistic(
        "posterior",
        fraction,
        fraction <= _MAX_EXTRAPOLATED_FRACTION,
        f"{fraction:.1%} of the posterior lies away from the training runs.",
        "The emulator and its intervals are not validated there. Add runs where the posterior "
        "lies or, if that region is invalid, exclude it with constraint=.",
    )


def _check_range_bounds(emulated: EmulatedRows, draws: dict[str, np.ndarray]) -> Iterator[Finding]:
    """Yield a failure for each parameter that is concentrated at a bound of its training range."""
    for name, values in draws.items():
        bounds = set()
        for function in emulated.functions:
            if name in function.parameter_names:
                region = function.emulator.region
                input_index = function.emulator.inputs.index(name)
                bounds |= {region.low[input_index], region.high[input_index]}
        active_bounds = [bound for bound in bounds if is_concentrated_at_bound(values, bound)]
        if active_bounds:
            advice = (
                f"The posterior of {name} is concentrated at {min(active_bounds):.6g}, where the "
                "training runs end, so the true value may lie beyond. Add runs beyond that value, "
                "unless it is a physical limit."
            )
            yield Finding(name, float("nan"), False, advice)


def _check_population_ranges(
    emulated: EmulatedRows, population_draws: dict[str, np.ndarray]
) -> Iterator[Finding]:
    """Yield the fraction of each aleatory or nuisance distribution outside its training range."""
    for name, values in population_draws.items():
        emulators = [
            function.emulator for function in emulated.functions if name in function.parameter_names
        ]
        fractions = []
        for emulator in emulators:
            points = np.tile(emulator.region.low, (len(values), 1))
            points[:, emulator.inputs.index(name)] = values
            fractions.append(emulator.region.find_out_of_range(points).any(axis=1).mean())
        if fractions:
            fraction = max(fractions)
            yield Finding.from_statistic(
                name,
                fraction,
                bool(fraction <= _MAX_EXTRAPOLATED_FRACTION),
                f"{fraction:.1%} of the distribution of {name} lies outside the training range.",
                "The distribution is not truncated, so add runs over a wider range.",
            )


def _check_interval_coverage(emulated: EmulatedRows) -> Finding:
    """Report the lowest cross-validated coverage of 95% intervals among the emulators."""
    coverage = min(
        function.emulator.validation.attrs["coverage"] for function in emulated.functions
    )
    return Finding.from_statistic(
        "validation",
        coverage,
        coverage >= _MIN_INTERVAL_COVERAGE,
        f"95% intervals cover {coverage:.0%} of the held-out outputs.",
        "The intervals are too narrow, so add training runs.",
    )


def _check_error_effects(effects: list[EmulatorEffect]) -> Iterator[Finding]:
    """Yield the largest expected shift of a posterior mean, unless there are no `effects`."""
    if not effects:
        return
    largest, *others = sorted(effects, key=lambda effect: effect.variance_ratio, reverse=True)
    description = (
        f"Compared with the simulator's own posterior, the emulator's error moves the estimate of "
        f"{largest.name} by about {largest.mean_shift:.2f} sd (limit {_MAX_MEAN_SHIFT}), and "
        f"multiplies its sd by {largest.sd_ratio:.2f}."
    )
    if names := [effect.name for effect in others if effect.mean_shift > _MAX_MEAN_SHIFT]:
        description += f" The limit is also exceeded for {format_items(names)}."
    yield Finding.from_statistic(
        "error",
        largest.mean_shift,
        largest.mean_shift <= _MAX_MEAN_SHIFT,
        description,
        "Declare the model with the simulator itself and call sample(model, max_calls=N), which "
        "places its runs where the posterior is. Or add runs: repeat run_design with the same "
        "store and a larger n.",
    )
