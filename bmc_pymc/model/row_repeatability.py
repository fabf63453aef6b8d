"""Refuse a simulator that is random in rows whose values are far below its largest output.

Binding a simulator compares two calls relative to the largest output. If the observed column mixes
strains near 1e-3 with pressures near 1e8, that cannot detect randomness in the strains. Here the
difference between two calls is therefore compared with each row's own noise.
"""

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import SimulatorError, format_items
from bmc_pymc.core.repeatability import REPEAT_TOLERANCE, compute_magnitude
from bmc_pymc.model.problem import Problem

# A difference of this fraction of the noise sd adds at most 1% to a row's variance.
_MAX_NOISE_FRACTION = 0.1
# The value that is assumed for an unknown relative noise. Few instruments are more precise.
_ASSUMED_RELATIVE_NOISE = 0.01
# Only the calls that cover the smallest tolerances are repeated, to bound the cost.
_MAX_REPEATED_CALL_SITE_COUNT = 12


def require_repeatable_rows(problem: Problem) -> None:
    """Raise `ValueError` if a row differs between two calls, relative to its value and its noise.

    The simulator is not called if no row needs a tighter tolerance than binding has applied.
    """
    simulator = problem.simulator
    row_count = len(simulator.table)
    tolerances = np.full(row_count, np.inf)
    tolerances[simulator.select_measured_rows(np.arange(row_count))] = _compute_tolerances(problem)
    if tolerances.min() >= REPEAT_TOLERANCE * compute_magnitude(problem.readings):
        return
    call_groups = sorted(
        simulator.runner.call_groups, key=lambda group: tolerances[group.rows].min()
    )
    probes = problem.declaration.build_probes(simulator.table.unit_count)
    for call_group in call_groups[:_MAX_REPEATED_CALL_SITE_COUNT]:
        for params in probes:
            try:
                first_output = np.array(call_group.compute_output(params))
                second_output = call_group.compute_output(params)
            except SimulatorError:
                continue
            is_finite = np.isfinite(first_output) & np.isfinite(second_output)
            with np.errstate(invalid="ignore"):
                difference = np.abs(first_output - second_output)
                excess = difference - REPEAT_TOLERANCE * np.abs(first_output)
            differs = is_finite & (excess > tolerances[call_group.rows])
            if differs.any():
                row_labels = simulator.table.row_labels[call_group.rows[differs]]
                raise ValueError(
                    f"the simulator {call_group.function.name} gave two different outputs for the "
                    f"same arguments in rows {format_items(row_labels, 3)} "
                    f"({first_output[differs][0]:.6g} and {second_output[differs][0]:.6g}), so it "
                    "is random or keeps a state. Fix its seed, reset it on each call, or tighten "
                    "its solver's tolerance"
                )
            if is_finite.any():
                break


def _compute_tolerances(problem: Problem) -> np.ndarray:
    """Return the difference between two calls that is acceptable at each row with a reading."""
    magnitudes = np.abs(problem.readings)
    if problem.noise.is_log:
        relative_sd = np.sqrt(problem.compute_known_noise_variance())
        relative_sd = np.where(relative_sd > 0, relative_sd, _ASSUMED_RELATIVE_NOISE)
        typical_readings = problem.to_reading_scale(problem.observations)
        return np.maximum(REPEAT_TOLERANCE, _MAX_NOISE_FRACTION * relative_sd) * typical_readings
    if (gaussian_noise := problem.observation_model.get_gaussian_form()) is None:
        # This noise has no known size, but all rows share it.
        return np.full(len(magnitudes), REPEAT_TOLERANCE * magnitudes.max())
    variances = problem.compute_known_noise_variance() + gaussian_noise.correlated_variance
    for term in problem.noise.terms:
        if term.kind == "relative":
            fraction = term.source if isinstance(term.source, float) else _ASSUMED_RELATIVE_NOISE
            variances = variances + (fraction * problem.observations) ** 2
        elif term.is_unknown or term.kind == "x_error":
            # This noise has no known size, but rows that share it have the same physical units.
            labels = problem.noise_element_index
            groups = np.zeros(len(magnitudes)) if labels is None else labels
            magnitudes = pd.Series(magnitudes).groupby(groups).transform("max").to_numpy()
    return np.maximum(REPEAT_TOLERANCE * magnitudes, _MAX_NOISE_FRACTION * np.sqrt(variances))
