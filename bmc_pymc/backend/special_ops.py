"""Elementwise Ops for the normal CDF, its inverse and the gamma function, with their derivatives.

PyTensor's graphs of these functions, or of their gradients, contain Ops that this package's graph
interpreter lacks, so a model that used them would take many seconds to compile. The tests compare
each Op with SciPy. A score is a quantile of the standard normal distribution.
"""

import math
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Variable

from bmc_pymc.backend.kernel import KernelOp, jit

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# The lowest score whose CDF is computed with `erfc`, which underflows near a score of -38. At lower
# scores, three correction terms of the CDF's asymptotic series give 10 digits.
_MIN_DIRECT_SCORE = -35.0
# The smallest argument at which the digamma function's asymptotic series is used, for 10 digits.
_MIN_ASYMPTOTIC_ARGUMENT = 10.0
# The lower limit of a log tail probability, which keeps scores finite and within ±37.3.
MIN_LOG_PROBABILITY = -700.0
# Newton's method for a normal score reaches double precision within this many steps.
_NEWTON_STEP_COUNT = 6


@jit
def _evaluate_normal_logcdf(z: float) -> tuple[float, float]:
    """Return the log CDF of the standard normal distribution, and its derivative."""
    log_density = -z * z / 2 - _LOG_SQRT_2PI
    if z < _MIN_DIRECT_SCORE:
        inverse_square = 1 / (z * z)
        series = 1 - inverse_square * (1 - 3 * inverse_square * (1 - 5 * inverse_square))
        derivative = -z / series
        return log_density - math.log(derivative), derivative
    tail = math.erfc(abs(z) / math.sqrt(2)) / 2
    logcdf = math.log(tail) if z < 0 else math.log1p(-tail)
    return logcdf, math.exp(log_density - logcdf)


@jit
def _compute_normal_logcdf(z: np.ndarray, logcdf: np.ndarray, d_z: np.ndarray) -> None:
    for i in range(len(z)):
        logcdf[i], d_z[i] = _evaluate_normal_logcdf(z[i])


@jit
def _compute_normal_scores(logcdf: np.ndarray, z: np.ndarray, d_logcdf: np.ndarray) -> None:
    for i in range(len(logcdf)):
        is_upper_half = logcdf[i] > -math.log(2)
        log_tail = math.log(abs(math.expm1(logcdf[i]))) if is_upper_half else logcdf[i]
        is_saturated = log_tail < MIN_LOG_PROBABILITY
        if is_saturated:
            log_tail = MIN_LOG_PROBABILITY
        # The log CDF is concave and this start is below the root, so Newton's steps are monotonic.
        score = -math.sqrt(2 * abs(log_tail + math.log(2)))
        for _ in range(_NEWTON_STEP_COUNT):
            value, derivative = _evaluate_normal_logcdf(score)
            score -= (value - log_tail) / derivative
        z[i] = -score if is_upper_half else score
        if not is_saturated:
            d_logcdf[i] = math.exp(logcdf[i] + score * score / 2 + _LOG_SQRT_2PI)


@jit
def compute_digamma(x: float) -> float:
    """Return the digamma function at a positive `x`.

    The recurrence relation increases `x` until the asymptotic series is accurate.
    """
    shift = 0.0
    while 0 < x < _MIN_ASYMPTOTIC_ARGUMENT:
        shift += 1 / x
        x += 1
    inverse_square = 1 / (x * x)
    series = inverse_square * (1 / 12 - inverse_square * (1 / 120 - inverse_square / 252))
    return math.log(x) - 1 / (2 * x) - series - shift


@jit
def _compute_log_gamma(x: np.ndarray, log_gamma: np.ndarray, d_x: np.ndarray) -> None:
    for i in range(len(x)):
        log_gamma[i] = math.lgamma(x[i])
        d_x[i] = compute_digamma(x[i])


class ElementwiseOp(KernelOp):
    """Applies a function elementwise to input vectors of equal length.

    The outputs are the function's values, then its derivative with respect to each input.
    """

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        d_value, *d_derivatives = cotangents
        if isinstance(d_value.type, DisconnectedType):
            return super().pullback(inputs, outputs, cotangents)
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in d_derivatives):
            return [grad_not_implemented(self, i, value) for i, value in enumerate(inputs)]
        return [d_value * derivative for derivative in outputs[1:]]


class _UnaryOp(ElementwiseOp):
    input_types = (("float64", 1),)
    output_shape_specs = (((0, 0),),) * 2

    def build_values(self, argument: Any) -> Variable:
        """Return the function's values at a tensor with any number of dimensions."""
        tensor = pt.as_tensor(argument)
        if tensor.ndim == 0:
            return self(tensor[None])[0][0]
        if tensor.ndim == 1:
            return self(tensor)[0]
        values = self(tensor.ravel())[0].reshape(tensor.shape)
        return pt.specify_shape(values, tensor.type.shape)


class NormalLogCdf(_UnaryOp):
    """The log CDF of the standard normal distribution, from `(z,)`."""

    kernel = _compute_normal_logcdf


class NormalScore(_UnaryOp):
    """The inverse of `NormalLogCdf`, from `(logcdf,)`."""

    kernel = _compute_normal_scores


class LogGamma(_UnaryOp):
    """The logarithm of the gamma function, from `(x,)` for positive x."""

    kernel = _compute_log_gamma
