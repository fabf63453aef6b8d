"""The figures of the posterior, of the model error, and of the fit to the measurements."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from bmc_pymc.analysis.draws import (
    get_posterior_with_units,
)
from bmc_pymc.reporting import page, plots
from bmc_pymc.reporting.estimates import extract_scalars
from bmc_pymc.reporting.plots.model_error import draw_discrepancy
from bmc_pymc.reporting.plots.readings import draw_fit, draw_residuals
from bmc_pymc.reporting.sections.fit import Fit, paginate_variables


def render_posteriors(fits: list[Fit]) -> Iterator[str]:
    results = {fit.name: fit.idata for fit in fits}
    yield page.render_heading("Posterior")
    caption = (
        "Marginal posterior densities, scaled to the same height. "
        "The point and bar below each density are its median and 90% interval."
    )
    for names in paginate_variables(fits):
        yield page.render_figure(plots.posteriors(results, names), caption)
    if any(_count_varying_scalars(fit.idata) > 1 for fit in fits):
        caption = (
            "Joint posteriors of the most strongly correlated pairs of variables. "
            "The contours enclose 50% and 90% of the probability."
        )
        yield page.render_figure(plots.pairs(results), caption)
    for name in dict.fromkeys(name for fit in fits for name in _find_per_experiment_variables(fit)):
        caption = f"Posterior median and 90% interval of {name} in each experiment or group."
        yield page.render_figure(plots.experiments(results, name), caption)


def _count_varying_scalars(idata: xr.DataTree) -> int:
    """Count the scalars that `plots.pairs` can display by default.

    That excludes constants, and `<name>_new`: an aleatory parameter's value in a new experiment.
    """
    scalars = extract_scalars(idata)
    return sum(1 for label in scalars if np.ptp(scalars[label]) and not label.endswith("_new"))


def _find_per_experiment_variables(fit: Fit) -> list[str]:
    """Return the aleatory parameters and noise terms that have one value for each group."""
    problem = fit.model.problem
    candidates = {*problem.roles.aleatory, *(term.name for term in problem.noise.terms)}
    candidates.update(problem.roles.group_value_names)
    return [
        str(name)
        for name, array in get_posterior_with_units(fit.idata).items()
        if name in candidates and array.ndim == 3 and array.dims[2] in problem.table.levels
    ]


def render_model_error(fits: list[Fit]) -> Iterator[str]:
    models = {id(fit.model): fit.model for fit in fits}.values()
    if any(model.problem.discrepancy or model.problem.roles.nuisance for model in models):
        yield page.render_heading("Nuisance parameters and discrepancy")
    for model in models:
        model_fits = [fit for fit in fits if fit.model is model]
        if model.problem.roles.nuisance:
            figure = plots.nuisance(model, {fit.name: fit.idata for fit in model_fits})
            caption = (
                "Posterior densities of the nuisance parameters. A posterior far outside the "
                "stated prior indicates that the parameter compensates for model error."
            )
            yield page.render_figure(figure, caption)
        if model.problem.discrepancy:
            figure = draw_discrepancy(model.problem, {fit.name: fit.bands for fit in model_fits})
            caption = (
                "The discrepancy, with its 90% interval. It is the estimated systematic "
                "difference between the measured system and the simulator."
            )
            yield page.render_figure(figure, caption)


def render_fit_and_residuals(fits: list[Fit]) -> Iterator[str]:
    yield page.render_heading("Fit and residuals")
    for fit in fits:
        problem = fit.model.problem
        yield page.render_heading(fit.name, 3)
        caption = "The calibrated model and the measurements."
        yield page.render_figure(draw_fit(problem, fit.bands), caption)
        caption = (
            "Standardized residuals. If the model is adequate they show no pattern, and about 95% "
            "lie in the gray band of ±2 standard deviations."
        )
        if problem.is_censored:
            caption += " A censored reading is placed at random within its interval."
        if len(problem.table.experiments) > 1:
            caption += " Colors distinguish the experiments."
        yield page.render_figure(draw_residuals(problem, fit.bands), caption)
