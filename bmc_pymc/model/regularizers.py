"""Add a nuisance parameter and the variables of its regularizer to the model in context.

A regularizer is a joint prior on the standardized errors: each experiment's value, mapped to a
standard normal through the stated prior. The priors are those of Rumsey and others, "Dealing with
nuisance parameters in Bayesian model calibration".
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pytensor.graph.basic import Variable
from scipy.integrate import cumulative_trapezoid
from scipy.special import gammaln

from bmc_pymc.declarations.nuisance import Hierarchical, Horseshoe, Moment, NuisanceSpec
from bmc_pymc.declarations.spread import MIN_DIVISOR

_AUXILIARY_SUFFIXES = {
    Hierarchical: ["raw"],
    Moment: ["raw"],
    Horseshoe: ["raw", "local", "global"],
}
# The grid of the moment prior's sample variance extends this many times `variance_width` (about
# one sd of that variance) to each side of the mode. The density is negligible beyond that.
_GRID_HALF_WIDTH = 9
# The number of sample sds at which the moment prior's density is tabulated.
_GRID_SIZE = 4_000
# The probabilities at which the sample sd's quantiles are tabulated. The interpolation error of
# both tables is far below the Monte Carlo error of any sample.
_QUANTILE_LEVELS = np.linspace(1e-9, 1 - 1e-9, 20_001)


@dataclass(frozen=True)
class HorseshoeGraphs:
    """A horseshoe's standardized errors are `raw * scales`, with scales below `slab_scale`."""

    raw: Variable
    scales: Variable
    slab_scale: float


def list_auxiliary_names(name: str, spec: NuisanceSpec) -> list[str]:
    """Return the names of the variables that the regularizer of parameter `name` adds."""
    if spec.regularizer is None:
        return []
    return [f"{name}_{suffix}" for suffix in _AUXILIARY_SUFFIXES[type(spec.regularizer)]]


def add_nuisance(
    name: str, spec: NuisanceSpec, dim: str | None
) -> tuple[Variable, HorseshoeGraphs | None]:
    """Add a nuisance parameter over the experiment dimension `dim`.

    Return its variable, and its `HorseshoeGraphs` if the regularizer is a horseshoe.
    """
    regularizer = spec.regularizer
    if regularizer is None:
        return spec.prior.add_variable(name, dim if spec.is_per_experiment else None), None
    experiment_count = len(pm.modelcontext(None).coords[dim])
    shrinkage = None
    if isinstance(regularizer, Moment):
        errors = _add_moment_prior(f"{name}_raw", regularizer, experiment_count, dim)
    elif isinstance(regularizer, Horseshoe):
        shrinkage = _add_horseshoe_prior(name, regularizer, experiment_count, dim)
        errors = shrinkage.raw * shrinkage.scales
    else:
        # With the shared bias integrated out, the variance of the errors' mean is doubled.
        raw = pm.Normal(f"{name}_raw", dims=dim)
        errors = raw + (np.sqrt(2.0) - 1) * raw.mean()
    return pm.Deterministic(name, spec.prior.map_from_standard_normal(errors), dims=dim), shrinkage


def _add_horseshoe_prior(
    name: str, horseshoe: Horseshoe, experiment_count: int, dim: str | None
) -> HorseshoeGraphs:
    """Add the variables of a regularized horseshoe (Piironen and Vehtari, 2017)."""
    raw = pm.Normal(f"{name}_raw", dims=dim)
    local_scales = pm.HalfCauchy(f"{name}_local", 1, dims=dim)
    outlier_odds = horseshoe.expected_outliers / (experiment_count - horseshoe.expected_outliers)
    global_scale = pm.HalfCauchy(f"{name}_global", outlier_odds)
    slab = np.float64(horseshoe.slab_scale)
    return HorseshoeGraphs(raw, apply_slab(local_scales * global_scale, slab), slab)


def _add_moment_prior(
    name: str, moment: Moment, experiment_count: int, dim: str | None
) -> Variable:
    """Add errors with `log p = -J w1 M² / 2 - (J - 1) w2 (V - 1)² / 4 + constant`.

    J is `experiment_count`, and M and V are the sample mean and variance of the errors. The mean,
    the variance and the direction of the deviations are independent, so each is drawn separately.
    """
    degrees_of_freedom = experiment_count - 1
    w1 = np.float64(moment.w1)
    w2 = np.float64(moment.w2)
    sd_quantiles, log_normalizer = _tabulate_moment_prior(w1, w2, degrees_of_freedom)

    def draw_errors(zeros: Variable, size: Variable) -> Variable:
        batch_shape = () if rv_size_is_none(size) else tuple(size)
        normals = pm.Normal.dist(shape=(*batch_shape, experiment_count))
        # The sample sd is drawn by linear interpolation in its quantiles.
        position = pm.Uniform.dist(0, len(sd_quantiles) - 1, shape=(*batch_shape, 1))
        index = pt.floor(position).astype("int64")
        quantiles = pt.constant(sd_quantiles)
        sd = quantiles[index] + (position - index) * (quantiles[index + 1] - quantiles[index])
        normals_mean = normals.mean(axis=-1, keepdims=True)
        normals_sd = normals.std(axis=-1, ddof=1, keepdims=True)
        return normals_mean / np.sqrt(w1) + (normals - normals_mean) * sd / normals_sd

    def build_logp(errors: Variable, zeros: Variable) -> Variable:
        mean_term = -experiment_count * w1 / 2 * errors.mean(axis=-1) ** 2
        variance_penalty = degrees_of_freedom * w2 / 4 * (errors.var(axis=-1, ddof=1) - 1) ** 2
        return mean_term - variance_penalty - log_normalizer

    def build_support_point(rv: Variable, size: Variable, zeros: Variable) -> Variable:
        return pt.zeros_like(rv) + np.linspace(-1, 1, experiment_count)

    return pm.CustomDist(
        name,
        np.zeros(experiment_count),  # This parameter only gives the signature its length n.
        dist=draw_errors,
        logp=build_logp,
        support_point=build_support_point,
        signature="(n)->(n)",
        dims=dim,
        class_name="Moment",
    )


def _tabulate_moment_prior(
    w1: float, w2: float, degrees_of_freedom: int
) -> tuple[np.ndarray, float]:
    """Return evenly spaced quantiles of the errors' sample sd, and the log normalizing constant."""
    variance_width = np.sqrt(2 / (degrees_of_freedom * w2))
    max_variance_mode = (1 + np.sqrt(1 + 4 / w2)) / 2
    min_sd = np.sqrt(max(0, 1 - _GRID_HALF_WIDTH * variance_width))
    max_sd = np.sqrt(max_variance_mode + _GRID_HALF_WIDTH * variance_width)
    sds = np.linspace(min_sd, max_sd, _GRID_SIZE).clip(MIN_DIVISOR)
    log_density = (degrees_of_freedom - 1) * np.log(sds)
    log_density -= degrees_of_freedom * w2 / 4 * (sds**2 - 1) ** 2
    integral = cumulative_trapezoid(np.exp(log_density - log_density.max()), sds, initial=0)
    # The deviations from the mean lie on a sphere of radius sqrt(degrees_of_freedom) * sd.
    log_sphere_area = np.log(2) + degrees_of_freedom / 2 * np.log(np.pi * degrees_of_freedom)
    log_sphere_area -= gammaln(degrees_of_freedom / 2)
    log_mean_integral = 0.5 * np.log(2 * np.pi / w1)
    log_normalizer = log_mean_integral + log_sphere_area + np.log(integral[-1]) + log_density.max()
    return np.interp(_QUANTILE_LEVELS, integral / integral[-1], sds), log_normalizer


def draw_shared_bias(raw: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a hierarchical prior's bias for each draw, given `raw` over (draw, experiment)."""
    draw_count, experiment_count = raw.shape
    deviations = rng.standard_normal(draw_count) / np.sqrt(experiment_count)
    return (raw.mean(axis=1) + deviations) / np.sqrt(2)


def apply_slab(scales: np.ndarray | Variable, slab: float) -> np.ndarray | Variable:
    """Return a horseshoe's scales, as arrays or graphs, bounded smoothly by `slab`."""
    return slab * scales / np.sqrt(slab**2 + scales**2)
