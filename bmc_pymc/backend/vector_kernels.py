"""Operations on vectors for Numba kernels, as plain loops that allocate nothing."""

import numpy as np

from bmc_pymc.backend.kernel import jit


@jit
def compute_dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@jit
def add_scaled(target: np.ndarray, factor: float, source: np.ndarray) -> None:
    """Add `factor * source` to `target`, in place."""
    for i in range(len(target)):
        target[i] += factor * source[i]
