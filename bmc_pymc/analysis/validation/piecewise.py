"""Integrals of distribution functions, by adaptive piecewise polynomial interpolation.

The area metric integrates absolute differences, which have kinks at unknown points, and needs an
integral between every two of a million draws. A piecewise polynomial gives both, through its roots
and its antiderivative. SciPy's `tanhsinh` converges slowly across interior kinks.
"""

import numpy as np
from scipy.interpolate import PPoly

from bmc_pymc.analysis.validation.distributions import ElementwiseFunction

# Two units in the last place of a float64.
RELATIVE_ROUNDING_ERROR = 4e-16

# The degree of each polynomial piece. The monomial basis of `PPoly` is well conditioned up to it.
_DEGREE = 8
# Chebyshev-Lobatto nodes on [0, 1]. They include both ends, so a kink near one is detected.
_NODES = (1 - np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)) / 2
_VALUES_TO_MONOMIAL = np.linalg.inv(np.vander(_NODES))
_VALUES_TO_CHEBYSHEV = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * _NODES - 1, _DEGREE))
# The allowed interpolation error of a probability.
_TOLERANCE = 1e-12
# A panel (an interval with one polynomial) is not split if the error in its area is below this.
_NEGLIGIBLE_AREA_ERROR = 1e-17
# The maximum number of times that a panel is halved, which ends the bisection at a discontinuity.
_MAX_BISECTION_DEPTH = 45
# The maximum number of panels, which ends the bisection of a noisy function.
_MAX_PANEL_COUNT = 20_000

# A tail is followed up to 2**300 times its start, which is far from overflow.
_MAX_DOUBLING_COUNT = 300
# A function with positive values below this is not computed as 1 - CDF, and is accurate down to
# `_ACCURATE_TAIL_FLOOR`. Any other function is accurate only down to `_CANCELED_TAIL_FLOOR`.
_CANCELLATION_THRESHOLD = 1e-18
_ACCURATE_TAIL_FLOOR = 1e-200
_CANCELED_TAIL_FLOOR = 1e-11
_NEGLIGIBLE_TAIL_AREA = 1e-10
# A tail whose area per doubling decays more slowly is taken to diverge, like Cauchy's at rate 0.
_MIN_DECAY_RATE = 0.005
# A CDF near 1 is rounded to about this precision.
_PROBABILITY_RESOLUTION = 1e-16


def approximate_piecewise(
    function: ElementwiseFunction, breakpoints: np.ndarray, resolution: float
) -> PPoly:
    """Return an interpolant of `function`, bisecting the panels between `breakpoints` as needed.

    The argument of `function` is in units of the distribution's width. `resolution` is the rounding
    error of that argument.
    """
    starts = breakpoints[:-1]
    widths = np.diff(breakpoints)
    accepted_panels: list[tuple[np.ndarray, ...]] = []
    for depth in range(_MAX_BISECTION_DEPTH + 1):
        values = function(starts[:, None] + widths[:, None] * _NODES)
        # The last two Chebyshev coefficients estimate the interpolation error.
        error = np.abs(values @ _VALUES_TO_CHEBYSHEV[-2:].T).sum(axis=1)
        slope = np.ptp(values, axis=1) / widths
        argument_error = resolution + RELATIVE_ROUNDING_ERROR * np.abs(starts)
        rounding_error = slope * argument_error + RELATIVE_ROUNDING_ERROR
        needs_split = error > _TOLERANCE / np.maximum(widths, 1) + rounding_error
        needs_split &= error * widths > _NEGLIGIBLE_AREA_ERROR
        if depth == _MAX_BISECTION_DEPTH or len(starts) > _MAX_PANEL_COUNT:
            needs_split[:] = False
        accepted_panels.append((starts[~needs_split], widths[~needs_split], values[~needs_split]))
        if not needs_split.any():
            break
        widths = np.repeat(widths[needs_split] / 2, 2)
        starts = np.repeat(starts[needs_split], 2) + widths * np.tile([0, 1], needs_split.sum())

    starts, widths, values = map(np.concatenate, zip(*accepted_panels, strict=True))
    # Subtracting each panel's first value keeps the rounding error of the coefficients small.
    coefficients = (values - values[:, :1]) @ _VALUES_TO_MONOMIAL.T
    coefficients /= widths[:, None] ** np.arange(_DEGREE, -1, -1)
    coefficients[:, -1] = values[:, 0]
    order = np.argsort(starts)
    return PPoly(coefficients[order].T, np.append(starts[order], breakpoints[-1]))


def integrate_absolute(
    function: ElementwiseFunction, breakpoints: np.ndarray, resolution: float
) -> float:
    """Return the integral of |function| from the first of `breakpoints` to the last."""
    polynomial = approximate_piecewise(function, breakpoints, resolution)
    roots = polynomial.roots(discontinuity=False, extrapolate=False)
    edges = np.unique(np.concatenate([polynomial.x, roots[np.isfinite(roots)]]))
    return float(np.abs(np.diff(polynomial.antiderivative()(edges))).sum())


def integrate_tail(function: ElementwiseFunction, start: float) -> float:
    """Return the integral of |function| from the nonzero `start` to the infinity of its sign.

    The integration variable is t, where x = start * 2**t. Beyond the point at which the function
    is lost in rounding error, it is continued as a power law. A divergent integral is infinite.
    """

    def compute_integrand(t: np.ndarray) -> np.ndarray:
        x = start * 2.0**t
        with np.errstate(all="ignore"):
            return np.nan_to_num(function(x)) * np.abs(x) * np.log(2)

    doublings = np.arange(_MAX_DOUBLING_COUNT, dtype=float)
    integrand = np.abs(compute_integrand(doublings))
    magnitudes = integrand / np.abs(start * 2.0**doublings)
    is_accurate = ((magnitudes > 0) & (magnitudes < _CANCELLATION_THRESHOLD)).any()
    floor = _ACCURATE_TAIL_FLOOR if is_accurate else _CANCELED_TAIL_FLOOR
    last_accurate_index = int(np.flatnonzero(magnitudes >= floor).max(initial=0))
    end_index = min(last_accurate_index + 1, _MAX_DOUBLING_COUNT - 1)
    area = integrate_absolute(
        compute_integrand, doublings[: end_index + 1], resolution=_PROBABILITY_RESOLUTION
    )
    if integrand[end_index] < _NEGLIGIBLE_TAIL_AREA:
        return area
    decay_rate = np.log(integrand[end_index - 1] / integrand[end_index])
    return area + integrand[end_index] / decay_rate if decay_rate > _MIN_DECAY_RATE else np.inf
