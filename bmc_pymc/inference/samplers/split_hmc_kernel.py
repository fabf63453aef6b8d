"""Trajectories of split Hamiltonian Monte Carlo (Shahbaba, Lan, Johnson and Neal, 2014).

In whitened coordinates, the motion under a standard normal is a rotation, which is exact for any
step size. Only the remainder of the log density needs gradients.
"""

import numpy as np

from bmc_pymc.backend.allocation import allocate_empty
from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.pointers import call_address

type Array = np.ndarray

# The columns of the statistics.
STATISTIC_COUNT = 3
LOGP, ENERGY, ENERGY_ERROR = range(STATISTIC_COUNT)


@jit
def _evaluate_force(
    function: int, table: int, center: Array, factor: Array, state: Array, results: Array
) -> None:
    """Complete a `state` from its whitened position.

    A state is the concatenation of that position, the force (the gradient of the log density minus
    that of a standard normal), the unwhitened point, and the log density. `function` and `table`
    are the addresses of a `NativeFunction`, and `results` is scratch space for its output.
    """
    dimension = len(results) - 1
    shared_dimension = len(center)
    force = state[dimension:]
    point = state[2 * dimension :]
    for i in range(dimension):
        point[i] = state[i] if i >= shared_dimension else center[i]
    for i in range(shared_dimension):
        for j in range(shared_dimension):
            point[i] += factor[i, j] * state[j]
    has_failed = call_address(function, point.ctypes.data, results.ctypes.data, table)
    point[dimension] = np.nan if has_failed else results[0]
    for i in range(dimension):
        force[i] = state[i] + (results[1 + i] if i >= shared_dimension else 0.0)
    for i in range(shared_dimension):
        for j in range(shared_dimension):
            force[j] += factor[i, j] * results[1 + i]


@jit
def run_trajectories(
    function: int, table: int, center: Array, factor: Array, step_count: int, angles: Array,
    thresholds: Array, momenta: Array, position: Array, points: Array, stats: Array,
) -> None:  # fmt: skip
    """Fill `points` and `stats` for one chain, and move its whitened `position` in place.

    Each trajectory rotates by one of `angles` in `step_count` steps. It is accepted if its energy
    error is below the element of `thresholds`, which is a standard exponential draw.
    """
    dimension = len(position)
    current = allocate_empty((3 * dimension + 1,), np.float64)
    trial = allocate_empty((3 * dimension + 1,), np.float64)
    results = allocate_empty((dimension + 1,), np.float64)
    force_offset = dimension
    point_offset = 2 * dimension
    logp_offset = 3 * dimension
    for i in range(dimension):
        current[i] = position[i]
    _evaluate_force(function, table, center, factor, current, results)
    for draw in range(len(angles)):
        momentum = momenta[draw]
        step_size = angles[draw] / step_count
        cos = np.cos(step_size)
        sin = np.sin(step_size)
        # With a momentum update of this length, a shift of the mean is also followed exactly.
        half_step = np.tan(step_size / 2)
        energy = -current[logp_offset]
        for i in range(dimension):
            energy += 0.5 * momentum[i] ** 2
        source = current
        for _ in range(step_count):
            for i in range(dimension):
                z = source[i]
                updated_momentum = momentum[i] + half_step * source[force_offset + i]
                trial[i] = cos * z + sin * updated_momentum
                momentum[i] = cos * updated_momentum - sin * z
            _evaluate_force(function, table, center, factor, trial, results)
            source = trial
            for i in range(dimension):
                momentum[i] += half_step * trial[force_offset + i]
        trial_energy = -trial[logp_offset]
        for i in range(dimension):
            trial_energy += 0.5 * momentum[i] ** 2
        error = trial_energy - energy
        stats[draw, ENERGY_ERROR] = error if np.isfinite(error) else np.inf
        if stats[draw, ENERGY_ERROR] < thresholds[draw]:
            current, trial = trial, current
            energy = trial_energy
        stats[draw, LOGP] = current[logp_offset]
        stats[draw, ENERGY] = energy
        for i in range(dimension):
            points[draw, i] = current[point_offset + i]
    for i in range(dimension):
        position[i] = current[i]
