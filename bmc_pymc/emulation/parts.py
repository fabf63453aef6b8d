"""The fitted networks and Gaussian processes whose sum is an emulator."""

from dataclasses import dataclass

import numpy as np

from bmc_pymc.emulation import kernels


@dataclass(frozen=True)
class Part:
    """One network or Gaussian process, in the form that `kernels` evaluates.

    Attributes
    ----------
    kind
        `kernels.NETWORK`, `kernels.EXPQUAD` or `kernels.MATERN`.
    first_score, last_score
        The part adds to the scores in `range(first_score, last_score)`.
    size
        A network's width, or a process's number of kernel centers.
    warp_weights
        The coefficients of the warp basis, over (warp, input).
    weights
        Flattened in the layout that the part's kernel documents.
    """

    kind: int
    first_score: int
    last_score: int
    size: int
    warp_weights: np.ndarray
    weights: np.ndarray


def pack_parts(parts: list[Part]) -> np.ndarray:
    """Concatenate each part's header, warp weights and weights."""
    arrays = []
    for part in parts:
        header = [part.kind, part.first_score, part.last_score, part.size, len(part.weights)]
        arrays += [np.array(header), part.warp_weights.ravel(), part.weights]
    return np.concatenate(arrays)


def compute_warp_features(scaled_points: np.ndarray) -> np.ndarray:
    """Return the warp basis at `scaled_points`, over (warp, point, input)."""
    values = kernels.compute_warp_basis(scaled_points.ravel())[0]
    return values.reshape(kernels.WARP_COUNT, *scaled_points.shape)


def evaluate_parts(
    parts: list[Part], scaled_points: np.ndarray, score_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores over (point, score), and the log posterior variance (0 if not stored)."""
    input_count = scaled_points.shape[1]
    input_records = np.zeros((input_count, kernels.INPUT_FIELD_COUNT))
    input_records[:, kernels.COLUMN] = np.arange(input_count)
    input_records[:, kernels.HIGH] = 1
    weights = kernels.pack_weights(
        input_records, error_level=0, error_power=1, part_count=len(parts), parts=pack_parts(parts)
    )
    output = kernels.evaluate_emulator(scaled_points, weights, 1 + score_count)
    return output[:, 1:], output[:, 0]
