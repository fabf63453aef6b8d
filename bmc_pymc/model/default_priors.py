"""Default priors for standard deviations and length scales, scaled to the units of the data."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.core.finite_differences import compute_one_sided_slopes
from bmc_pymc.declarations.discrepancy import DISCREPANCY_LENGTHSCALE, DISCREPANCY_SIGMA
from bmc_pymc.declarations.outputs import read_output_numbers
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.model.problem import Problem

# The degrees of freedom of the default half-Student-t prior of an sd. Its heavy tail lets the
# likelihood dominate the prior when the simulator fits badly.
_DEGREES_OF_FREEDOM = 3.0
# The scale for the sd of a lognormal population, which has no units. An sd of 1 is a factor of e.
_LOG_POPULATION_SCALE = 1.0
# The scale of the default prior of a discrepancy's sd, as a fraction of the readings' sd. The
# discrepancy's default priors were chosen with benchmarks/discrepancy_priors.py.
DISCREPANCY_SD_FRACTION = 0.5
# The prior median of a discrepancy's length scale, as a fraction of its input column's range.
_LENGTHSCALE_FRACTION = 0.4
# The prior sd of the logarithm of a discrepancy's length scale.
LENGTHSCALE_LOG_SD = 0.75
# The finite-difference step in prior sds, which is large enough for a six-digit solver.
_RELATIVE_STEP = 1e-3
# The probabilities one sd below and above a normal's mean. Unlike the sd, the quantiles at these
# probabilities exist for any prior.
_ONE_SD_QUANTILES = (0.16, 0.84)


def add_hyperparameter(
    name: str,
    source: float | np.ndarray | Prior | None,
    default_scales: Mapping[str, Variable],
    *dims: str | None,
) -> Variable:
    """Return a constant if `source` is numeric, or else add a variable to the model in context.

    A `source` of None selects the default prior, with the scale `default_scales[name]`. The sd of
    a lognormal population has no such entry. Any of `dims` that is None is omitted.
    """
    if isinstance(source, Prior):
        return source.add_variable(name, *dims)
    if source is not None:
        return pt.constant(np.float64(source))
    if name not in default_scales:
        return pm.HalfNormal(name, _LOG_POPULATION_SCALE)
    variable_dims = tuple(filter(None, dims)) or None
    if name == DISCREPANCY_LENGTHSCALE:
        return pm.LogNormal(
            name, pt.log(default_scales[name]), LENGTHSCALE_LOG_SD, dims=variable_dims
        )
    return pm.HalfStudentT(
        name, nu=_DEGREES_OF_FREEDOM, sigma=default_scales[name], dims=variable_dims
    )


def build_default_sd_prior(readings: np.ndarray, label: str, sd_fraction: float) -> Prior:
    """Return the default prior of an sd, scaled by `sd_fraction` of the sd of `readings`."""
    scale = sd_fraction * _compute_scale(readings)
    return Prior(pm.HalfStudentT.dist(_DEGREES_OF_FREEDOM, scale), label)


def compute_output_scales(problem: Problem) -> np.ndarray:
    """Return the scale of each observed column's readings, on the noise scale."""
    y = problem.observations
    output_count = len(problem.declaration.observed_names)
    return np.array([_compute_scale(y[problem.output_index == i], y) for i in range(output_count)])


def compute_default_scales(problem: Problem) -> dict[str, np.ndarray]:
    """Return the scale of each default prior that depends on the data, by variable name."""
    scales: dict[str, np.ndarray] = {}
    for population in problem.roles.aleatory.values():
        default_names = [name for name, source in population.sources.items() if source is None]
        if default_names and not population.is_log:
            scale = _compute_population_scale(problem, population.name)
            scales |= {name: np.array(scale) for name in default_names}
    if any(term.source is None for term in problem.noise.terms):
        scales["sigma"] = _compute_noise_scales(problem)
    if discrepancy := problem.discrepancy:
        if discrepancy.sigma is None:
            sigma_scales = DISCREPANCY_SD_FRACTION * compute_output_scales(problem)
            scales[DISCREPANCY_SIGMA] = sigma_scales.reshape(discrepancy.sigma_shape)
        if discrepancy.lengthscale is None:
            block_index = discrepancy.get_block_index(problem.table)
            columns = discrepancy.read_points(problem.table)
            ranges = [_compute_median_range(column, block_index) for column in columns]
            scales[DISCREPANCY_LENGTHSCALE] = _LENGTHSCALE_FRACTION * np.squeeze(ranges)
    return scales


def _compute_noise_scales(problem: Problem) -> np.ndarray:
    """Return the scale of the readings that each element of an unknown `sigma` applies to."""
    y = problem.observations
    if problem.noise_element_index is None:
        return np.array(_compute_scale(y))
    scales = np.empty(problem.noise_shape)
    for flat_index, indices in enumerate(np.ndindex(scales.shape)):
        fallback = y[problem.output_index == indices[-1]] if problem.noise.output_dim else y
        scales[indices] = _compute_scale(y[problem.noise_element_index == flat_index], fallback)
    return scales


def _compute_median_range(column: np.ndarray, block_index: np.ndarray) -> float:
    """Return the median range of `column` over the blocks of rows that share a discrepancy."""
    blocks = pd.Series(column).groupby(block_index)
    ranges = blocks.max() - blocks.min()
    if ranges.any():
        return float(ranges[ranges > 0].median())
    return float(np.ptp(column) or _compute_scale(column))


def _compute_scale(values: np.ndarray, fallback: np.ndarray | None = None) -> float:
    """Return the sd of `values`, or their magnitude if they are constant.

    If they are all zero, return the scale of `fallback`, or else 1.
    """
    if len(values) and np.ptp(values) > 0:
        return float(values.std())
    if len(values) and values[0]:
        return float(abs(values[0]))
    return 1.0 if fallback is None else _compute_scale(fallback)


def _compute_population_scale(problem: Problem, name: str) -> float:
    """Return the scale of the default prior for the population sd of the parameter `name`.

    It is the larger of the prior sd of the population's mean, and the population sd that would
    explain all the variation of the readings. The latter is needed because a population can be
    wide even if its mean is known precisely. Of several observed columns, the most sensitive one
    determines it.
    """
    lower, upper = np.quantile(problem.declaration.prior_draws[name], _ONE_SD_QUANTILES)
    prior_sd = (upper - lower) / 2
    explanatory_sds = [
        _compute_scale(problem.observations[rows]) / sensitivity
        for rows in _list_rows_by_output(problem)
        if (sensitivity := _estimate_sensitivity(problem, name, _RELATIVE_STEP * prior_sd, rows))
    ]
    if not explanatory_sds:
        return float(prior_sd)
    explanatory_sd = min(explanatory_sds)
    is_mean_known = not isinstance(problem.roles.aleatory[name].sources[f"{name}_mu"], Prior)
    return float(explanatory_sd if is_mean_known else max(prior_sd, explanatory_sd))


def _list_rows_by_output(problem: Problem) -> list[np.ndarray | slice]:
    """Return an index of the rows of each observed column."""
    if problem.declaration.outputs is None:
        return [slice(None)]
    numbers = read_output_numbers(problem.table.frame)
    return [numbers == number for number in np.unique(numbers)]


def _estimate_sensitivity(
    problem: Problem, name: str, step: float, rows: np.ndarray | slice
) -> float:
    """Return the largest root mean square slope over `rows` of `eta` at any probe, or else 0."""
    probes = problem.declaration.build_probes(problem.table.unit_count)
    if problem.simulator.capabilities.is_expensive:
        probes = probes[:1]
    values = {key: np.array([probe[key] for probe in probes]) for key in probes[0]}
    with np.errstate(all="ignore"):
        eta = problem.compute_eta(values)

    def compute_rms_quotients(probe_indices: np.ndarray, sign: int) -> np.ndarray:
        shifted = {key: array[probe_indices] for key, array in values.items()}
        shifted[name] = shifted[name] + sign * step
        quotients = (problem.compute_eta(shifted) - eta[probe_indices]) / step
        return np.sqrt(np.mean(quotients[:, rows] ** 2, axis=1, keepdims=True))

    return float(compute_one_sided_slopes(compute_rms_quotients, len(probes)).max())
