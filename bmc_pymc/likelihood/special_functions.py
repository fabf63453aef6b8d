"""Elementwise Ops for the Student-t distribution, with their derivatives.

PyMC's graphs of these functions contain Ops that the interpreter lacks, so a model that used them
would take many seconds to compile. The tests compare each Op with SciPy.
"""

import math

import numpy as np

from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.special_ops import ElementwiseOp, compute_digamma

# The continued fraction needs about sqrt(nu) terms, so this suffices up to a nu of a million.
_MAX_TERM_COUNT = 1_000
_FRACTION_TOLERANCE = 1e-14
# The step of a central difference in nu, relative to nu. Its error is about 1e-8.
_RELATIVE_STEP = 1e-4


@jit
def _compute_log_constant(nu: float) -> float:
    """Return the log density of the standard Student-t distribution at zero."""
    return math.lgamma((nu + 1) / 2) - math.lgamma(nu / 2) - math.log(nu * math.pi) / 2


@jit
def _compute_log_constants(nu: np.ndarray, log_constant: np.ndarray, d_nu: np.ndarray) -> None:
    for i in range(len(nu)):
        log_constant[i] = _compute_log_constant(nu[i])
        digamma_difference = compute_digamma((nu[i] + 1) / 2) - compute_digamma(nu[i] / 2)
        d_nu[i] = (digamma_difference - 1 / nu[i]) / 2


@jit
def _evaluate_beta_fraction(a: float, b: float, x: float) -> float:
    """Return the continued fraction of the incomplete beta function (DLMF 8.17.22).

    It is evaluated by Lentz's method, and converges quickly for `x < (a + 1) / (a + b + 2)`.
    """
    numerator_ratio = 1.0
    denominator_ratio = 1 / (1 - (a + b) * x / (a + 1))
    fraction = denominator_ratio
    for m in range(1, _MAX_TERM_COUNT):
        even_term = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd_term = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even_term, odd_term):
            denominator_ratio = 1 / (1 + term * denominator_ratio)
            numerator_ratio = 1 + term / numerator_ratio
            fraction *= denominator_ratio * numerator_ratio
        if not abs(denominator_ratio * numerator_ratio - 1) > _FRACTION_TOLERANCE:
            break
    return fraction


@jit
def _compute_student_t_logpdf(z: float, nu: float) -> float:
    return _compute_log_constant(nu) - (nu + 1) / 2 * math.log1p(z * z / nu)


@jit
def _compute_student_t_logcdf(z: float, nu: float) -> float:
    """The tail beyond |z| is half the incomplete beta function of nu / (nu + z²), nu/2 and 1/2."""
    log_density = _compute_student_t_logpdf(z, nu)
    square = z * z
    if square * (nu + 2) > 3 * nu:
        fraction = _evaluate_beta_fraction(nu / 2, 0.5, nu / (nu + square))
        log_tail = log_density + math.log(abs(z) * fraction / nu)
        return log_tail if z < 0 else math.log1p(-math.exp(log_tail))
    fraction = _evaluate_beta_fraction(0.5, nu / 2, square / (nu + square))
    return math.log(0.5 + z * math.exp(log_density) * fraction)


@jit
def _compute_student_t_logcdfs(
    z: np.ndarray, nu: np.ndarray, logcdf: np.ndarray, d_z: np.ndarray, d_nu: np.ndarray
) -> None:
    for i in range(min(len(z), len(nu))):
        logcdf[i] = _compute_student_t_logcdf(z[i], nu[i])
        d_z[i] = math.exp(_compute_student_t_logpdf(z[i], nu[i]) - logcdf[i])
        step = _RELATIVE_STEP * nu[i]
        above = _compute_student_t_logcdf(z[i], nu[i] + step)
        below = _compute_student_t_logcdf(z[i], nu[i] - step)
        d_nu[i] = (above - below) / (2 * step)


class StudentTLogConstant(ElementwiseOp):
    """The log density of the standard Student-t distribution at zero, from `(nu,)`."""

    kernel = _compute_log_constants
    input_types = (("float64", 1),)
    output_shape_specs = (((0, 0),),) * 2


class StudentTLogCdf(ElementwiseOp):
    """The log CDF of the standard Student-t distribution, from `(z, nu)`."""

    kernel = _compute_student_t_logcdfs
    input_types = (("float64", 1),) * 2
    output_shape_specs = (((0, 0),),) * 3
