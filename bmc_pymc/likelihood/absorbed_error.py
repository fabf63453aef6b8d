"""The part of an emulator's error that a change of the aleatory parameters can imitate.

A fit absorbs that part into each experiment's parameter values. Any excess variance that the
likelihood gives it is subtracted from the estimated variance of their population.
"""

from collections.abc import Mapping

import numpy as np

from bmc_pymc.declarations.roles import Roles
from bmc_pymc.emulation import kernels
from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.emulated_function import EmulatedFunction

# The finite-difference step to each side of a parameter's prior median, as a fraction of its
# training range. It is wide, because one sensitivity must represent the whole population.
_SENSITIVITY_STEP = 0.1
# A row's variance is at least this fraction of the largest, so that its weight is finite.
_MIN_VARIANCE_FRACTION = 1e-16


def list_unknown_spread_names(function: EmulatedFunction, roles: Roles) -> list[str]:
    """Return the aleatory inputs of `function` whose population's spread may be unknown."""
    return [
        name
        for name, population in roles.aleatory.items()
        if name in function.parameter_names
        and population.known_sd is None
        and not all(isinstance(source, float) for source in population.sources.values())
    ]


def compute_sensitivities(
    emulated: EmulatedRows,
    function: EmulatedFunction,
    names: list[str],
    prior_draws: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return central differences of the output at the priors' medians, over (name, row).

    The rows are those of `function`. The differences are not divided by their steps.
    """
    emulator = function.emulator
    rows = emulated.get_rows(function)
    _, first_indices, site_index = np.unique(
        emulated.site_index[rows], return_index=True, return_inverse=True
    )
    values = {name: emulated.columns[name][rows[first_indices]] for name in function.column_names}
    values |= {name: np.median(prior_draws[name]) for name in function.parameter_names}
    low, high = emulator.region.low, emulator.region.high
    center = function.build_inputs(values, len(first_indices)).clip(low, high)
    weights = emulator.pack_weights(emulator.inputs)
    interpolator = emulated.build_interpolator(function)
    basis = interpolator.interpolate_values(emulator.state["basis"].values)

    def predict_scores(step: np.ndarray) -> np.ndarray:
        inputs = np.ascontiguousarray((center + step).clip(low, high))
        # The kernel's first output is the log error variance.
        return kernels.evaluate_emulator(inputs, weights, emulator.kernel_output_size)[:, 1:]

    steps = np.diag(_SENSITIVITY_STEP * (high - low))[list(map(emulator.inputs.index, names))]
    differences = [predict_scores(step) - predict_scores(-step) for step in steps]
    return np.array([(scores[site_index] * basis.T).sum(axis=1) for scores in differences])


def compute_absorbed_loadings(
    loadings: np.ndarray, sensitivities: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Return the generalized least-squares fit of `sensitivities` to each row of `loadings`.

    The arrays are those of one independent block of rows: over (factor, row), (parameter, row) and
    (row,). The fit's covariance is that of the factors plus the independent `variance`, so a
    factor that the block's own residuals reveal is not absorbed.
    """
    if not loadings.any():
        return np.zeros(loadings.shape)
    factor_count = len(loadings)
    parameter_count = len(sensitivities)
    sd = np.sqrt(variance.clip(_MIN_VARIANCE_FRACTION * variance.max()))
    # The unknowns are the parameters and the factors. The last equations are the factors' priors.
    prior_equations = np.eye(factor_count, parameter_count + factor_count, parameter_count)
    design = np.vstack([(np.vstack([sensitivities, loadings]) / sd).T, prior_equations])
    targets = np.pad((loadings / sd).T, ((0, factor_count), (0, 0)))
    parameter_shifts = np.linalg.lstsq(design, targets)[0][:parameter_count]
    return parameter_shifts.T @ sensitivities
