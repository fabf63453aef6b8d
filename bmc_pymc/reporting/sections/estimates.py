"""The table of posterior estimates."""

from collections.abc import Iterator

import numpy as np

from bmc_pymc.declarations.populations import Population
from bmc_pymc.reporting import page
from bmc_pymc.reporting.estimates import format_scalar_label
from bmc_pymc.reporting.sections.fit import Fit


def render_estimates(fits: list[Fit]) -> Iterator[str]:
    yield page.render_heading("Estimates")
    statistics = ["mean", "sd", "5%", "95%"]  # The first columns of ArviZ's summary.
    for fit in fits:
        yield page.render_heading(fit.name, 3)
        rows = [
            [
                format_scalar_label([fit.idata], label),
                *(format_estimate(value, row["sd"]) for value in row.iloc[: len(statistics)]),
            ]
            for label, row in fit.summary.iterrows()
        ]
        yield page.render_table(["variable", *statistics], rows, "numbers")
    populations = [item for fit in fits for item in fit.model.problem.roles.aleatory.values()]
    if populations:
        yield page.render_paragraph(_describe_population_variables(populations), "note")


def _describe_population_variables(populations: list[Population]) -> str:
    """Return the note that explains the suffixes of the aleatory parameters' variables."""
    sentences = ["An aleatory parameter varies between experiments."]
    if any(population.is_normal for population in populations):
        sentences.append(
            "The suffixes _mu and _sigma mark the location and scale of its population."
        )
    if any(population.is_log for population in populations):
        sentences.append("For a lognormal population, they are those of the natural logarithm.")
    if not all(population.is_normal for population in populations):
        sentences.append(
            "A family's argument, such as _alpha, is a suffix of the parameter's name."
        )
    sentences.append("The suffix _new marks its value in a new experiment.")
    if any(population.is_nested for population in populations):
        sentences.append(
            "That experiment is in a new group at every level. A level's name marks its own sd, or "
            "its share of the variance."
        )
    sentences.append(
        "Base a margin on _new, which includes both the variation between experiments and the "
        "uncertainty of the population."
    )
    return " ".join(sentences)


def format_estimate(value: float, sd: float) -> str:
    """Format `value` to the decimal position of the second significant digit of `sd`."""
    if not (0 < sd < np.inf and np.isfinite(value)):
        return f"{value:.6g}"
    last_exponent = int(np.floor(np.log10(sd))) - 1
    first_exponent = max(last_exponent, int(np.floor(np.log10(abs(value) or sd))))
    if not -4 <= first_exponent <= 6:
        return f"{value:.{first_exponent - last_exponent}e}"
    rounded = round(value, -last_exponent) + 0.0  # Adding zero turns -0.0 into 0.0.
    return f"{rounded:.{max(0, -last_exponent)}f}"
