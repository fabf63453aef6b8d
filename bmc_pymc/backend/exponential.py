"""An `exp` that LLVM can vectorize, accurate to 2 ulp. Numba's calls the C library per element."""

import math
from functools import partial

import numpy as np

from bmc_pymc.backend.compiler import compile_kernel

# Adding this rounds a float64 to an integer, which the low bits of the sum then hold.
_ROUNDING_OFFSET = 1.5 * 2.0**52
# log(2) as a sum. The first term has so few bits that its integer multiples are exact.
_LOG_2_HIGH = 0.6931471803691238
_LOG_2_LOW = 1.9082149292705877e-10
# For |r| <= log(2) / 2, the first omitted term, r^14 / 14!, is below 1e-17.
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(n) for n in range(14))
_FLOAT64_EXPONENT_BIAS = 1023
_FLOAT64_MANTISSA_BITS = 52
# For |x| below this, the factor 2^n of exp(x) is a normal float64.
MAX_EXPONENT = 700.0
# Reassociation would cancel `_ROUNDING_OFFSET`, so only fused multiply-adds are allowed.
_jit_without_reassociation = partial(compile_kernel, fastmath={"contract"})


@_jit_without_reassociation
def compute_bounded_exp(x: float) -> float:
    """Return `exp(x) = 2^n exp(r)` for `|x| < MAX_EXPONENT`, where `x = n log(2) + r`.

    The integer `n` makes `|r| <= log(2) / 2`, and `exp(r)` is the Taylor series `sum(c[i] r^i)`.
    """
    shifted_n = x * (1 / math.log(2)) + _ROUNDING_OFFSET
    n = shifted_n - _ROUNDING_OFFSET
    r = x - n * _LOG_2_HIGH - n * _LOG_2_LOW
    c = _TAYLOR_COEFFICIENTS
    # Estrin's scheme has a shorter dependency chain than Horner's.
    r2 = r * r
    r4 = r2 * r2
    low_terms = (c[2] + c[3] * r) + (c[4] + c[5] * r) * r2
    middle_terms = (c[6] + c[7] * r) + (c[8] + c[9] * r) * r2
    high_terms = (c[10] + c[11] * r) + (c[12] + c[13] * r) * r2
    series = 1 + (r + r2 * (low_terms + r4 * (middle_terms + r4 * high_terms)))
    biased_exponent = np.float64(shifted_n).view(np.int64) + _FLOAT64_EXPONENT_BIAS
    power_of_two = np.int64(biased_exponent << _FLOAT64_MANTISSA_BITS).view(np.float64)
    return series * power_of_two


@_jit_without_reassociation
def compute_exp(count: int, values: np.ndarray, out: np.ndarray) -> None:
    """Set `out[:count] = exp(values[:count])`, for any values. The arrays must not overlap."""
    out_of_range_count = 0
    for i in range(count):
        out[i] = compute_bounded_exp(values[i])
        # The negated comparison is true for NaN too.
        out_of_range_count += not abs(values[i]) < MAX_EXPONENT
    if out_of_range_count:
        for i in range(count):
            if not abs(values[i]) < MAX_EXPONENT:
                out[i] = np.exp(values[i])
