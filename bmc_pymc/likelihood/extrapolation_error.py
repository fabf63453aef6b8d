"""The emulators' extrapolation error at the rows of a table.

It is independent of the error that cross-validation measured, so readings do not reduce it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.emulated_function import EmulatedFunction


def compute_extrapolation_sd(emulated: EmulatedRows, draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the sd over (draw, row), for parameter `draws` over (draw,) or (draw, unit)."""
    draw_count = max(map(len, draws.values()), default=1)
    sd = np.zeros((draw_count, len(emulated.function_index)))
    for function in emulated.functions:
        if len(rows := emulated.get_rows(function)):
            sd[:, rows] = _compute_row_sd(emulated, function, draws, function.emulator.inputs)
    return sd


def compute_likelihood_variance(emulated: EmulatedRows) -> np.ndarray:
    """Return the variance that extrapolation adds to each reading, which is constant in the fit.

    A variance that grew with a parameter would bias it toward the end of its range, through the
    normalizing constant, and add modes where the variance absorbs any residual. So parameters are
    set to the middle of their ranges, where only a two-level input has an extrapolation error.
    """
    variance = np.zeros(len(emulated.function_index))
    for function in emulated.functions:
        if not len(rows := emulated.get_rows(function)):
            continue
        region = function.emulator.region
        midpoints = (region.low + region.high) / 2
        draws = dict(zip(function.emulator.inputs, midpoints[:, None], strict=True))
        # The middle of a parameter's range may lie in a gap between its training values, which
        # must not widen the likelihood.
        sd = _compute_row_sd(
            emulated, function, draws, [*function.column_names, *function.fixed_values]
        )[0]
        # The rows' errors are correlated in an unknown way. By Cauchy-Schwarz, this diagonal
        # bounds every such covariance, so that the error does not average out over rows.
        variance[rows] = np.count_nonzero(sd) * sd**2
    return variance


def _compute_row_sd(
    emulated: EmulatedRows,
    function: EmulatedFunction,
    draws: Mapping[str, np.ndarray],
    known_inputs: Sequence[str],
) -> np.ndarray:
    """Return the extrapolation error's sd over (draw, row), at the rows of `function`.

    A gap between training values counts as extrapolation only for the inputs in `known_inputs`.
    """
    emulator = function.emulator
    rows = emulated.get_rows(function)
    site_rows = np.intersect1d(emulated.site_first_rows, rows)
    site_indices = np.searchsorted(site_rows, emulated.site_first_rows[emulated.site_index[rows]])
    factors = emulator.compute_extrapolation_factor(
        emulated.build_site_inputs(function, draws), known_inputs
    )
    output_scale = np.sqrt(
        emulated.build_interpolator(function).interpolate_variances(emulator.output_scale**2)
    )
    return factors[:, site_indices] * output_scale
