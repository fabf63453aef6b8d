"""The area between two distribution functions (Oberkampf and Roy's area metric)."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import xarray as xr
from scipy.optimize.elementwise import find_root

from bmc_pymc.analysis.validation.distributions import (
    Cdf,
    ContinuousCdf,
    DistributionLike,
    ElementwiseFunction,
    StepCdf,
    read_distribution,
)
from bmc_pymc.analysis.validation.piecewise import (
    RELATIVE_ROUNDING_ERROR,
    approximate_piecewise,
    integrate_absolute,
    integrate_tail,
)
from bmc_pymc.core.errors import format_items

_SAMPLE_DIMS = ("chain", "draw", "aleatory_draw", "sample")
# The groups of an ArviZ result that are searched for the variables, in order.
_GROUP_NAMES = ("posterior", "predictions", "posterior_predictive")
# The area is stationary at a crossing point, so this error in probability enters it squared.
_CROSSING_TOLERANCE = 1e-12

type NamedVariables = xr.DataTree | xr.Dataset | Mapping[str, DistributionLike]
type Operand = DistributionLike | NamedVariables
type Names = str | Sequence[str]


@overload
def area_metric(
    a: NamedVariables, b: Operand, *, dim: Names | None = None, var_names: Names | None = None
) -> xr.Dataset: ...


@overload
def area_metric(
    a: Operand, b: NamedVariables, *, dim: Names | None = None, var_names: Names | None = None
) -> xr.Dataset: ...


@overload
def area_metric(a: DistributionLike, b: DistributionLike, *, dim: Names) -> xr.DataArray: ...


@overload
def area_metric(a: DistributionLike, b: DistributionLike, *, dim: None = None) -> float: ...


def area_metric(
    a: Operand,
    b: Operand,
    *,
    dim: Names | None = None,
    var_names: Names | None = None,
) -> float | xr.DataArray | xr.Dataset:
    """Compute the area between two cumulative distribution functions.

    The area metric [1]_ is the integral of ``|F_a(x) - F_b(x)|`` over x, which is also the
    1-Wasserstein distance. It has the units of the variable. It is zero only for equal
    distributions, and can be infinite if a distribution has no mean.

    Parameters
    ----------
    a, b : array_like, distribution, DataTree, Dataset or dict
        Each is an array of draws, a number, a scalar ``pm.X.dist()`` or a frozen SciPy
        distribution. It may also hold several variables: an ArviZ result, a Dataset, or a dict
        from variable name to any of the former.
    dim : str or sequence of str, optional
        The dimensions of xarray arguments that hold the draws. The other dimensions are kept. By
        default, a DataArray is one sample, and named variables use their sampling dimensions.
    var_names : str or sequence of str, optional
        The variables to compare. The default is all that both arguments have.

    Returns
    -------
    float, DataArray or Dataset
        A Dataset if an argument holds named variables, otherwise a DataArray if `dim` is given,
        and otherwise a float.

    Raises
    ------
    ValueError
        If draws are empty or not finite, a distribution is not scalar or has no CDF, or `dim` or
        `var_names` names something that the arguments lack.
    TypeError
        If an argument has an unsupported type.

    See Also
    --------
    validate : Compute the area between predictions and measurements.

    References
    ----------
    .. [1] W. L. Oberkampf and C. J. Roy (2010). Verification and Validation in Scientific
       Computing. Cambridge University Press.

    Examples
    --------
    >>> bmc.area_metric([1.0, 3.0], 2.0)
    1.0
    >>> round(bmc.area_metric(pm.Normal.dist(0, 1), pm.Normal.dist(0.5, 1)), 6)
    0.5
    """
    dims = _normalize_names(dim)
    names = _normalize_names(var_names)
    operands = [_select_group(operand, names) for operand in (a, b)]
    mappings = [operand for operand in operands if isinstance(operand, Mapping)]
    if not mappings:
        if names is not None:
            raise ValueError("var_names needs an ArviZ result, a Dataset or a dict as a or b")
        if dims is None:
            return _compute_area(read_distribution(a), read_distribution(b))
        return _compute_areas_over_dims([a, b], dims)

    common_names = [name for name in mappings[0] if name in mappings[-1]]
    if not common_names or not set(names or ()) <= set(common_names):
        raise ValueError(
            f"var_names is {names}, but the variables common to a and b are "
            f"{format_items(common_names)}"
        )
    areas = {}
    for name in names or common_names:
        pair = [operand[name] if isinstance(operand, Mapping) else operand for operand in operands]
        sample_dims = [
            dim_name
            for operand in pair
            for dim_name in getattr(operand, "dims", ())
            if dim_name in _SAMPLE_DIMS
        ]
        areas[name] = _compute_areas_over_dims(pair, dims or sample_dims)
    return xr.Dataset(areas)


def _normalize_names(names: Names | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)


def _select_group(operand: Operand, names: list[str] | None) -> Any:
    """Return the first group of a DataTree that has all `names`, and other operands unchanged."""
    if not isinstance(operand, xr.DataTree):
        return operand
    groups = [operand[name] for name in _GROUP_NAMES if name in operand.children]
    matching = [group for group in groups if set(names or ()) <= set(group.data_vars)]
    return (matching or groups or [operand])[0].to_dataset()


def _compute_areas_over_dims(pair: Sequence[object], dims: list[str]) -> xr.DataArray:
    """Return the area between the two operands, for each index of the dimensions not in `dims`."""
    arrays = {i: operand for i, operand in enumerate(pair) if isinstance(operand, xr.DataArray)}
    available_dims = list(dict.fromkeys(dim for array in arrays.values() for dim in array.dims))
    if missing := [dim for dim in dims if dim not in available_dims]:
        raise ValueError(
            f"dim names {format_items(missing)}, but the dimensions are "
            f"{format_items(available_dims)}"
        )
    constant_cdfs = {i: read_distribution(pair[i]) for i in range(2) if i not in arrays}

    def compute_slice_area(*slices: np.ndarray) -> float:
        cdfs = constant_cdfs | dict(zip(arrays, map(read_distribution, slices), strict=True))
        return _compute_area(cdfs[0], cdfs[1])

    if not arrays:
        return xr.DataArray(compute_slice_area())
    return xr.apply_ufunc(
        compute_slice_area,
        *arrays.values(),
        input_core_dims=[[dim for dim in array.dims if dim in dims] for array in arrays.values()],
        exclude_dims=set(dims),
        vectorize=True,
        output_dtypes=[float],
    )


def _compute_area(a: Cdf, b: Cdf) -> float:
    if isinstance(a, StepCdf):
        return _compute_step_area(a, b) if isinstance(b, StepCdf) else _compute_mixed_area(a, b)
    return _compute_mixed_area(b, a) if isinstance(b, StepCdf) else _compute_continuous_area(a, b)


def _compute_step_area(a: StepCdf, b: StepCdf) -> float:
    """Return the area between two step CDFs, as the equal area between their quantile functions."""
    if np.array_equal(a.levels, b.levels):
        return float(np.diff(a.levels, prepend=0) @ np.abs(a.points - b.points))
    levels = np.sort(np.concatenate([a.levels, b.levels]), kind="stable")
    quantiles_a = a.points[np.searchsorted(a.levels[:-1], levels)]
    quantiles_b = b.points[np.searchsorted(b.levels[:-1], levels)]
    return float(np.diff(levels, prepend=0) @ np.abs(quantiles_a - quantiles_b))


class _StandardizedAxis:
    """The coordinate z = (x - center) / scale, in which tolerances do not depend on the units.

    `resolution` is the rounding error of x near the center, in units of z.
    """

    def __init__(self, quantiles: np.ndarray) -> None:
        low, self.center, high = np.quantile(quantiles, [0.2, 0.5, 0.8])
        self.scale = float(high - low or np.ptp(quantiles) or 1.0)
        self.resolution = RELATIVE_ROUNDING_ERROR * abs(self.center) / self.scale
        self._quantiles = self.standardize_points(quantiles)

    def standardize_points(self, x: np.ndarray) -> np.ndarray:
        return (x - self.center) / self.scale

    def standardize_function(self, function: ElementwiseFunction) -> ElementwiseFunction:
        """Return `function` of x as a function of z."""
        return lambda z: function(self.center + self.scale * z)

    def build_breakpoints(self, low: float, high: float) -> np.ndarray:
        """Return `low`, `high`, and the quantiles and signed powers of two between them."""
        powers = 2.0 ** np.arange(-1, np.log2(max(-low, high, 1)) + 1)
        candidates = np.concatenate([self._quantiles, -powers, powers])
        return np.unique([low, *candidates[(candidates > low) & (candidates < high)], high])

    def integrate_to_infinity(
        self, function: ElementwiseFunction, start: float, sign: int
    ) -> float:
        """Return the integral of |function(x)| over z, from z = `start` to `sign` * infinity."""
        tail_start = sign * 4 * max(1.0, np.abs(self._quantiles).max(), abs(start))
        breakpoints = self.build_breakpoints(min(start, tail_start), max(start, tail_start))
        integrand = self.standardize_function(function)
        bulk_area = integrate_absolute(integrand, breakpoints, self.resolution)
        return bulk_area + integrate_tail(integrand, tail_start)


def _compute_continuous_area(a: ContinuousCdf, b: ContinuousCdf) -> float:
    """Return the area between two continuous CDFs."""
    axis = _StandardizedAxis(np.concatenate([a.quantiles, b.quantiles]))
    lower_area = axis.integrate_to_infinity(lambda x: a.cdf(x) - b.cdf(x), 0.0, sign=-1)
    upper_area = axis.integrate_to_infinity(lambda x: a.sf(x) - b.sf(x), 0.0, sign=1)
    return float(axis.scale * (lower_area + upper_area))


def _compute_mixed_area(steps: StepCdf, continuous: ContinuousCdf) -> float:
    """Return the area between a step CDF and a continuous CDF."""
    axis = _StandardizedAxis(continuous.quantiles)
    points = axis.standardize_points(steps.points)
    tail_area = axis.integrate_to_infinity(continuous.cdf, points[0], sign=-1)
    tail_area += axis.integrate_to_infinity(continuous.sf, points[-1], sign=1)
    if points[0] == points[-1]:
        return float(axis.scale * tail_area)

    breakpoints = axis.build_breakpoints(points[0], points[-1])
    cdf = approximate_piecewise(
        axis.standardize_function(continuous.cdf), breakpoints, axis.resolution
    )
    antiderivative = cdf.antiderivative()
    levels = steps.levels[:-1]
    cdf_values = cdf(points)
    integrals = antiderivative(points)
    signed_areas = np.diff(integrals) - levels * np.diff(points)

    # Where the CDF crosses a step, the part before the crossing is negative, and changes sign.
    crossed = np.flatnonzero((cdf_values[:-1] < levels) & (levels < cdf_values[1:]))
    crossings = find_root(
        lambda z, level: cdf(z) - level,
        (points[crossed], points[crossed + 1]),
        args=(levels[crossed],),
        tolerances={"fatol": _CROSSING_TOLERANCE},
    ).x
    area_under_cdf = antiderivative(crossings) - integrals[crossed]
    area_under_step = levels[crossed] * (crossings - points[crossed])
    signed_areas[crossed] += 2 * (area_under_step - area_under_cdf)
    return float(axis.scale * (tail_area + np.abs(signed_areas).sum()))
