"""Detect damage in an emulator file that has no checksum, from the redundancy in its contents."""

from typing import TYPE_CHECKING

import numpy as np

from bmc_pymc.emulation import kernels

if TYPE_CHECKING:
    from bmc_pymc.emulation.emulator import Emulator

# The largest accepted ratio of the error at the training runs to the held-out error. It is normally
# below 1, but the held-out error may have been estimated from only a few runs.
_MAX_ERROR_RATIO = 10
# Allows for rounding on another machine, as a fraction of the outputs' sd.
_ROUNDING_TOLERANCE = 1e-3


def find_inconsistency(emulator: Emulator) -> str | None:
    """Describe the first contradiction among the emulator's variables, if there is one."""
    state = emulator.state
    for name, variable in state.data_vars.items():
        if not np.isfinite(variable.values).all():
            return f"{name!r} has values that are not finite"
    # The kernels do not check bounds, so the layout is checked before they run.
    if not _has_valid_layout(emulator):
        return "the headers in 'parts' do not match its length"
    error_variance = (state["error_loadings"].values ** 2).sum(axis=0) + state["error_variance"]
    if ((error_variance <= 0) & (state["rmse"] ** 2 > 0)).any():
        return "the error's variance is zero at a point where 'rmse' is not"

    weights = emulator.pack_weights(emulator.inputs)
    output = kernels.evaluate_emulator(emulator.region.runs, weights, emulator.kernel_output_size)
    scores = output[:, 1:]
    basis = state["basis"].values
    output_sd = state["spread"].values
    with np.errstate(all="ignore"):
        covariance = np.atleast_2d(np.cov(scores, rowvar=False, bias=True))
        predicted_sd = np.sqrt(np.abs(((covariance @ basis) * basis).sum(axis=0)))
        # Over the training runs, the predictions' mean differs from the stored 'centre', and their
        # sd from the stored 'spread', by at most the root mean square error at those runs.
        mean_difference = scores.mean(axis=0) @ basis
        mismatch = np.hypot(mean_difference, predicted_sd - output_sd)
        tolerance = _MAX_ERROR_RATIO * state["rmse"].values + _ROUNDING_TOLERANCE * output_sd
        scale = 1.0 if state.attrs["is_curve"] else np.where(output_sd > 0, output_sd, 1)
        if not np.linalg.norm(mismatch / scale) <= np.linalg.norm(tolerance / scale):
            return "its predictions at the training runs contradict 'centre' and 'spread'"
    return None


def _has_valid_layout(emulator: Emulator) -> bool:
    """Return whether the headers in `parts` agree with each other and with its length."""
    parts = emulator.state["parts"].values
    input_count = int(emulator.region.is_varying.sum())
    offset = 0
    for _ in range(emulator.state.attrs["part_count"]):
        if offset + kernels.PART_HEADER_SIZE > len(parts):
            return False
        header = parts[offset : offset + kernels.PART_HEADER_SIZE]
        # `size` is a network's layer width, or a Gaussian process's number of kernel centers.
        kind, first_score, last_score, size, weight_count = map(int, header)
        score_count = last_score - first_score
        if not (0 <= first_score < last_score < emulator.kernel_output_size and size > 0):
            return False
        if kind == kernels.NETWORK:
            # Without the input and output layers, whole `size` by `size` layers with biases remain.
            hidden_weight_count = weight_count - (input_count + 1) * size - (size + 1) * score_count
            is_valid = hidden_weight_count >= 0 and hidden_weight_count % (size * (size + 1)) == 0
        else:
            # The centers and the scores' weights may be followed by an inverse Cholesky factor.
            is_valid = weight_count - size * (input_count + score_count) in (0, size**2)
        if not is_valid:
            return False
        offset += kernels.PART_HEADER_SIZE + kernels.WARP_COUNT * input_count + weight_count
    return offset == len(parts)
