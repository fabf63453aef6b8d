"""The Matérn correlation function and its derivative, for Numba kernels and for NumPy arrays.

At the scaled distance t, the correlation is `k(t) = (1 + t + c t²) exp(-t)`. The quadratic
coefficient c is 0 for smoothness 3/2, and 1/3 for smoothness 5/2 (Rasmussen and Williams, 2006,
*Gaussian Processes for Machine Learning*, section 4.2).

`k` and its slope are linear in the moments `m_n = tⁿ exp(-t)`. Given weighted sums of moments over
many distances, `compute_matern` and `compute_matern_slope` return the same sum of their values.
"""

from typing import Any

from numba.extending import register_jitable

# exp(-t) underflows to zero before this distance. Clipping t avoids the product inf * 0.
MAX_SCALED_DISTANCE = 800.0
# The quadratic coefficient c for smoothness 5/2.
MATERN_52_COEFFICIENT = 1 / 3


@register_jitable(inline="always")
def compute_matern(m0: Any, m1: Any, m2: Any, quadratic_coefficient: float) -> Any:
    """Return `k(t)`, from the moments of order 0, 1 and 2."""
    return m0 + m1 + quadratic_coefficient * m2


@register_jitable(inline="always")
def compute_matern_slope(lower_moment: Any, upper_moment: Any, quadratic_coefficient: float) -> Any:
    """Return `tⁿ⁻¹ k'(t)`, from the moments of order n and n + 1."""
    c = quadratic_coefficient
    return (2.0 * c - 1.0) * lower_moment - c * upper_moment


@register_jitable(inline="always")
def evaluate_matern(t: Any, decay: Any, quadratic_coefficient: float) -> tuple[Any, Any]:
    """Return `k(t)` and `k'(t) / t`, given `decay = exp(-t)`."""
    m1 = t * decay
    correlation = compute_matern(decay, m1, t * m1, quadratic_coefficient)
    return correlation, compute_matern_slope(decay, m1, quadratic_coefficient)
