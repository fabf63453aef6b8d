"""Conversion of an argument of `area_metric` to a step CDF or a continuous CDF."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.priors import draw_values, is_distribution

# Bounds the memory of a discrete distribution's support, at 160 MB for each array.
_MAX_SUPPORT_SIZE = 20_000_000
# A discrete distribution is truncated where its tail probability is rounding error.
_TAIL_PROBABILITY = 1e-15
# The quantiles at these levels are the initial breakpoints of the quadrature.
_QUANTILE_LEVELS = np.array(
    [1e-6, 1e-4, 0.003, *np.linspace(0.02, 0.98, 25), 0.997, 1 - 1e-4, 1 - 1e-6]
)
# The quantiles of a PyMC distribution are taken from draws. Breakpoints need no more accuracy.
_QUANTILE_DRAW_COUNT = 2_000

type ElementwiseFunction = Callable[[np.ndarray], np.ndarray]


class ScipyDistribution(Protocol):
    """A frozen SciPy distribution, or one of SciPy's newer distribution objects."""

    def cdf(self, x: Any, /) -> Any: ...


type DistributionLike = ArrayLike | TensorVariable | ScipyDistribution


@dataclass(frozen=True)
class StepCdf:
    """A discrete CDF, which equals `levels[i]` from the sorted `points[i]` to the next point."""

    points: np.ndarray
    levels: np.ndarray


@dataclass(frozen=True)
class ContinuousCdf:
    """A continuous CDF, with approximate `quantiles` that span its probability mass.

    The survival function `sf` is 1 - `cdf`, computed without cancellation in the upper tail.
    """

    cdf: ElementwiseFunction
    sf: ElementwiseFunction
    quantiles: np.ndarray


type Cdf = StepCdf | ContinuousCdf


def read_distribution(distribution: object) -> Cdf:
    """Return the CDF of draws, a number, a PyMC distribution or a SciPy distribution."""
    if is_distribution(distribution):
        return _read_pymc_distribution(distribution)
    if hasattr(distribution, "cdf"):
        return _read_scipy_distribution(distribution)
    try:
        points = np.sort(np.asarray(distribution, dtype=float), axis=None)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "a and b must be draws, a number, a pm.X.dist() or a frozen SciPy distribution, "
            f"not {type(distribution).__name__}"
        ) from error
    if not len(points) or not np.isfinite(points[[0, -1]]).all():
        raise ValueError(
            "the draws must be finite, and there must be at least one, but "
            f"{np.isfinite(points).sum():,} of {len(points):,} are finite"
        )
    return StepCdf(points, np.arange(1, len(points) + 1) / len(points))


def _read_scipy_distribution(distribution: Any) -> Cdf:
    if hasattr(distribution, "ppf"):
        compute_quantile = distribution.ppf
        sf = distribution.sf
    else:  # SciPy's newer distribution objects.
        compute_quantile = distribution.icdf
        sf = distribution.ccdf
    median = compute_quantile(0.5)
    if np.ndim(median) or not np.isfinite(median):
        raise ValueError(
            "the SciPy distribution must be scalar, with valid parameters, but its median is "
            f"{median}"
        )
    family = getattr(distribution, "dist", distribution)
    if hasattr(family, "xk"):  # From rv_discrete(values=(xk, pk)), possibly shifted by loc.
        shift = distribution.support()[0] - family.xk[0]
        return StepCdf((family.xk + shift).astype(float), np.cumsum(family.pk))
    quantiles = compute_quantile(_QUANTILE_LEVELS)
    continuous = ContinuousCdf(distribution.cdf, sf, quantiles)
    has_unit_spacing = (quantiles % 1 == quantiles[0] % 1).all()
    if has_unit_spacing and hasattr(distribution, "pmf") and distribution.pmf(median) > 0:
        return _tabulate_discrete_cdf(continuous)
    return continuous


def _read_pymc_distribution(variable: TensorVariable) -> Cdf:
    if variable.ndim:
        raise ValueError(f"the PyMC distribution must be scalar, but has ndim={variable.ndim}")
    draws = draw_values(variable, _QUANTILE_DRAW_COUNT, np.random.default_rng(0))
    is_continuous = variable.dtype.startswith("float")
    if is_continuous and np.ptp(draws) == 0:
        return read_distribution(draws[0])
    value = pt.dvector()
    try:
        cdf_graph = pt.exp(pm.logcdf(variable, value, warn_rvs=False))
        sf_graph = pt.exp(pm.logccdf(variable, value, warn_rvs=False))
    except NotImplementedError as error:
        raise ValueError(f"PyMC has no CDF for {variable.owner.op}; pass draws of it") from error
    compute_cdf = partial(_evaluate_graph, cdf_graph, value)

    def compute_sf(x: np.ndarray) -> np.ndarray:
        # PyMC's survival function is NaN where its CDF rounds to more than one.
        sf = _evaluate_graph(sf_graph, value, x)
        return np.where(np.isnan(sf), (1 - compute_cdf(x)).clip(0), sf)

    quantiles = np.quantile(draws, _QUANTILE_LEVELS, method="nearest").astype(float)
    continuous = ContinuousCdf(compute_cdf, compute_sf, quantiles)
    return continuous if is_continuous else _tabulate_discrete_cdf(continuous)


def _evaluate_graph(graph: TensorVariable, value: TensorVariable, x: np.ndarray) -> np.ndarray:
    """Return an elementwise `graph` of the vector `value` at `x`, which may have any shape."""
    return evaluate_graphs([graph], {value: np.ravel(x)})[0].reshape(np.shape(x))


def _tabulate_discrete_cdf(distribution: ContinuousCdf) -> StepCdf:
    """Return the steps of a distribution whose support has unit spacing."""
    low, high = distribution.quantiles[[0, -1]]
    while True:
        lower_tail = distribution.cdf(np.array([low - 1]))[0]
        upper_tail = distribution.sf(np.array([high]))[0]
        if not max(lower_tail, upper_tail) > _TAIL_PROBABILITY:
            break
        support_size = high - low + 1
        low -= support_size
        high += support_size
        if high - low > _MAX_SUPPORT_SIZE:
            raise ValueError(
                f"the discrete distribution spans over {_MAX_SUPPORT_SIZE:,} values, too many to "
                "sum over; pass draws of it"
            )
    points = np.arange(low, high + 1)
    return StepCdf(points, np.append(distribution.cdf(points[:-1]), 1.0))
