"""Sweeps of parallel tempering, between a reference that can be drawn from and the posterior.

The reference is a `StudentTMixture` in the shared coordinates, and standard normal in the others.
A replica at the inverse temperature `beta` targets `posterior^beta * reference^(1 - beta)`. Its
state is one row: the point, the log density and gradient of the posterior, those of the reference,
and a flag. The flag is set from a draw of the reference until the replica reaches the posterior.
"""

from typing import NamedTuple

import numpy as np

from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.pointers import call_address

type Array = np.ndarray

# A record is the posterior replica's result of one sweep: its point, and then these columns.
# `RECORD_ARRIVAL` is the state's flag, which is 1 if the state has just arrived from the reference.
RECORD_LOGP, RECORD_ACCEPTANCE, RECORD_ARRIVAL = range(-3, 0)
# The purposes of the uniform draws of one replica in one sweep.
UNIFORM_COUNT = 4
_COMPONENT_UNIFORM, _STEP_UNIFORM, _MOVE_UNIFORM, _SWAP_UNIFORM = range(UNIFORM_COUNT)

# The length of each replica's short trajectory, in standard deviations of a component. A quarter
# period of a standard normal's oscillation is 1.57.
_TRAJECTORY_LENGTH = 1.3
# The maximum adapted step size. Times `exp(_MAX_LOG_STEP_FACTOR)` it is below 2, from which
# leapfrog integration of a standard normal is unstable.
_MAX_STEP_SIZE = 1.2
# The acceptance rate that the short trajectories adapt to. It is close to 0.65, which is optimal
# for Hamiltonian Monte Carlo in many dimensions.
_TARGET_ACCEPTANCE_RATE = 0.7
# Each trajectory scales its step by a log-uniform factor, to enter regions of higher curvature.
_MIN_LOG_STEP_FACTOR = -0.8
_MAX_LOG_STEP_FACTOR = 0.4
# The maximum number of steps in a short trajectory. Swaps renew the replicas, so a longer
# trajectory gains less than another sweep.
_MAX_STEP_COUNT = 8
# The length of the long trajectory, which only the posterior's replica follows, in the metric of a
# whole mode. The mixture's components are local, so along a curved tail the short trajectories
# rarely get beyond the outermost component.
_LONG_TRAJECTORY_LENGTH = 2.0
# The acceptance rate that the long trajectory adapts to. It is high, because the steps must be
# stable in the tails.
_LONG_TARGET_ACCEPTANCE_RATE = 0.9
# Replaces `_MIN_LOG_STEP_FACTOR` in the long trajectory, so that some of its steps are far smaller.
_MIN_LONG_LOG_STEP_FACTOR = -2.5
# The maximum number of steps in the long trajectory.
_MAX_LONG_STEP_COUNT = 256
# A trajectory that leaves the support with this much excess kinetic energy has diverged.
_DIVERGENT_KINETIC_ENERGY = 100.0


class PosteriorArrays(NamedTuple):
    """For each cell of a `PiecewiseTarget`: its mode, and the addresses of its `NativeFunction`."""

    centers: Array
    inverse_factors: Array
    function_addresses: Array
    table_addresses: Array


class MixtureArrays(NamedTuple):
    """The C-contiguous arrays of a `StudentTMixture`.

    Each component is a weighted sum of Student-t densities with one center, called its terms. For
    each (component, term), `term_parameters` holds the weighted log density at the center, the
    degrees of freedom and the squared scale.
    """

    centers: Array
    factors: Array
    inverse_factors: Array
    term_parameters: Array


@jit
def _whiten_point(point: Array, centers: Array, inverse_factors: Array, whitened: Array) -> Array:
    """Write the whitened offset of `point` from each center, and return their squared norms."""
    center_count, shared_dimension = centers.shape
    squared_distances = np.zeros(center_count)
    for k in range(center_count):
        for i in range(shared_dimension):
            total = 0.0
            for j in range(shared_dimension):
                total += inverse_factors[k, i, j] * (point[j] - centers[k, j])
            whitened[k, i] = total
            squared_distances[k] += total * total
    return squared_distances


@jit
def _evaluate_posterior(point: Array, posterior: PosteriorArrays, results: Array) -> None:
    """Write the log density and its gradient. Where either is not finite, the density is zero."""
    cell = 0
    if len(posterior.centers) > 1:
        whitened = np.empty(posterior.centers.shape)
        cell = _whiten_point(point, posterior.centers, posterior.inverse_factors, whitened).argmin()
    has_failed = call_address(
        posterior.function_addresses[cell],
        point.ctypes.data,
        results.ctypes.data,
        posterior.table_addresses[cell],
    )
    if has_failed or not np.isfinite(results.sum()):
        results[:] = 0.0
        results[0] = -np.inf


@jit
def _evaluate_reference(
    point: Array, mixture: MixtureArrays, results: Array, responsibilities: Array
) -> None:
    """Write the log density up to a constant, its gradient, and each component's probability."""
    component_count, shared_dimension = mixture.centers.shape
    term_parameters = mixture.term_parameters
    whitened = np.empty((component_count, shared_dimension))
    squared_distances = _whiten_point(point, mixture.centers, mixture.inverse_factors, whitened)
    precisions = np.empty(component_count)
    for k in range(component_count):
        # The gradient of a component is `-precision * whitened`, averaged over its terms.
        logpdf = -np.inf
        precision = 0.0
        for term in range(term_parameters.shape[1]):
            nu = term_parameters[k, term, 1]
            spread = nu * term_parameters[k, term, 2]
            log_kernel = -0.5 * (nu + shared_dimension) * np.log1p(squared_distances[k] / spread)
            term_logpdf = term_parameters[k, term, 0] + log_kernel
            logpdf = np.logaddexp(logpdf, term_logpdf)
            term_precision = (nu + shared_dimension) / (spread + squared_distances[k])
            precision += np.exp(term_logpdf - logpdf) * (term_precision - precision)
        responsibilities[k] = logpdf
        precisions[k] = precision
    max_logpdf = responsibilities.max()
    total = 0.0
    for k in range(component_count):
        responsibilities[k] = np.exp(responsibilities[k] - max_logpdf)
        total += responsibilities[k]
    results[:] = 0.0
    results[0] = max_logpdf + np.log(total)
    for k in range(component_count):
        responsibilities[k] /= total
        for i in range(shared_dimension):
            coefficient = responsibilities[k] * precisions[k] * whitened[k, i]
            for j in range(shared_dimension):
                results[1 + j] -= coefficient * mixture.inverse_factors[k, i, j]
    for i in range(shared_dimension, len(point)):
        results[0] -= 0.5 * point[i] ** 2
        results[1 + i] = -point[i]


@jit
def _draw_component(responsibilities: Array, uniform: float) -> int:
    component = int(np.searchsorted(responsibilities.cumsum(), uniform))
    return min(component, len(responsibilities) - 1)


@jit
def _update_momentum(momentum: Array, gradient: Array, factor: Array, step: float) -> None:
    """Add `step` times the whitened `gradient` to `momentum`, in place.

    `factor` is the covariance factor of the shared coordinates. The others need no whitening.
    """
    shared_dimension = len(factor)
    for i in range(shared_dimension):
        for j in range(shared_dimension):
            momentum[j] += step * gradient[i] * factor[i, j]
    for i in range(shared_dimension, len(momentum)):
        momentum[i] += step * gradient[i]


@jit
def _update_position(point: Array, momentum: Array, factor: Array, step: float) -> None:
    shared_dimension = len(factor)
    for i in range(shared_dimension):
        for j in range(shared_dimension):
            point[i] += step * factor[i, j] * momentum[j]
    for i in range(shared_dimension, len(momentum)):
        point[i] += step * momentum[i]


@jit
def _to_probability(log_ratio: float) -> float:
    """Return the Metropolis acceptance probability, which is 0 for a ratio that is NaN."""
    return np.exp(min(log_ratio, 0.0)) if log_ratio > -np.inf else 0.0


@jit
def _run_long_trajectory(
    posterior: PosteriorArrays,
    mode_mixture: MixtureArrays,
    step_size: float,
    momentum: Array,
    uniforms: Array,
    state: Array,
) -> tuple[int, float]:
    """Move the point in `state`, and the posterior's density and gradient there, in place.

    Return the number of gradients, and the acceptance probability that the integration error alone
    gives. That is NaN if the trajectory left the support, which a smaller step would not prevent.
    """
    dimension = len(momentum)
    trial = state[: 2 * dimension + 1].copy()
    point = trial[:dimension]
    results = trial[dimension:]
    unused_results = np.empty(dimension + 1)
    responsibilities = np.empty(len(mode_mixture.centers))
    _evaluate_reference(point, mode_mixture, unused_results, responsibilities)
    component = _draw_component(responsibilities, uniforms[_COMPONENT_UNIFORM])
    initial_responsibility = responsibilities[component]
    factor = mode_mixture.factors[component]
    initial_energy = 0.5 * (momentum**2).sum() - results[0]
    log_factor_range = _MAX_LOG_STEP_FACTOR - _MIN_LONG_LOG_STEP_FACTOR
    log_factor = _MIN_LONG_LOG_STEP_FACTOR + log_factor_range * uniforms[_STEP_UNIFORM]
    step = step_size * np.exp(log_factor)
    step_count = int(min(_LONG_TRAJECTORY_LENGTH / step + 1, _MAX_LONG_STEP_COUNT))
    for step_index in range(step_count):
        _update_momentum(momentum, results[1:], factor, 0.5 * step)
        _update_position(point, momentum, factor, step)
        _evaluate_posterior(point, posterior, results)
        _update_momentum(momentum, results[1:], factor, 0.5 * step)
        if results[0] == -np.inf:
            has_diverged = not 0.5 * (momentum**2).sum() < dimension + _DIVERGENT_KINETIC_ENERGY
            return step_index + 1, 0.0 if has_diverged else np.nan
    energy_error = 0.5 * (momentum**2).sum() - results[0] - initial_energy
    _evaluate_reference(point, mode_mixture, unused_results, responsibilities)
    log_ratio = np.log(responsibilities[component] / initial_responsibility) - energy_error
    if uniforms[_MOVE_UNIFORM] < _to_probability(log_ratio):
        for i in range(len(trial)):
            state[i] = trial[i]
    return step_count, _to_probability(-energy_error)


@jit
def run_sweeps(
    posterior: PosteriorArrays,
    mixture: MixtureArrays,
    mode_mixture: MixtureArrays,
    inverse_temperatures: Array,
    step_sizes: Array,
    adaptation_rate: float,
    first_sweep: int,
    reference_points: Array,
    normals: Array,
    uniforms: Array,
    states: Array,
    records: Array,
    rejection_sums: Array,
) -> int:
    """Run one chain's sweeps from the number `first_sweep`, and return the number of gradients.

    Each row of `records` gets the posterior replica's point, log density, acceptance probability
    and flag. `states`, `step_sizes` and the swaps' `rejection_sums` are updated in place.
    The hottest replica has no trajectory, so the long trajectory uses its step size and its
    elements of `normals` and `uniforms`.

    `mixture` is the reference, and `reference_points` holds one draw of it for each sweep.
    `mode_mixture` has one component for each mode, which gives the metric of the long trajectory.
    """
    dimension = reference_points.shape[1]
    replica_count = len(inverse_temperatures)
    gradient_count = 0
    # The indices of the two log densities in a state. Each is followed by its gradient.
    posterior_index = dimension
    reference_index = 2 * dimension + 1
    responsibilities = np.empty(len(mixture.centers))
    trial = np.empty(states.shape[1])
    momentum = np.empty(dimension)
    gradient = np.empty(dimension)

    def evaluate_reference(state: Array) -> None:
        _evaluate_reference(state[:dimension], mixture, state[reference_index:-1], responsibilities)

    def evaluate_state(state: Array) -> None:
        _evaluate_posterior(state[:dimension], posterior, state[posterior_index:reference_index])
        evaluate_reference(state)

    def update_momentum(state: Array, component: int, beta: float, step: float) -> None:
        for i in range(dimension):
            gradient[i] = beta * state[posterior_index + 1 + i]
            gradient[i] += (1 - beta) * state[reference_index + 1 + i]
        _update_momentum(momentum, gradient, mixture.factors[component], step)

    def compute_energy(state: Array, component: int, beta: float) -> float:
        logp = beta * state[posterior_index] + (1 - beta) * state[reference_index]
        return 0.5 * (momentum**2).sum() - logp - np.log(responsibilities[component])

    def compute_log_weight(state: Array) -> float:
        return state[posterior_index] - state[reference_index]

    for replica in range(replica_count):
        evaluate_state(states[replica])
    for sweep in range(len(records)):
        states[0, :dimension] = reference_points[sweep]
        states[0, -1] = 1.0
        evaluate_state(states[0])
        acceptance = 0.0
        for replica in range(1, replica_count):
            beta = inverse_temperatures[replica]
            draws = uniforms[sweep, replica]
            trial[:] = states[replica]
            # The metric is the covariance of one component, which is drawn given the point.
            evaluate_reference(trial)
            component = _draw_component(responsibilities, draws[_COMPONENT_UNIFORM])
            momentum[:] = normals[sweep, replica]
            initial_energy = compute_energy(trial, component, beta)
            log_factor_range = _MAX_LOG_STEP_FACTOR - _MIN_LOG_STEP_FACTOR
            log_factor = _MIN_LOG_STEP_FACTOR + log_factor_range * draws[_STEP_UNIFORM]
            step = step_sizes[replica] * np.exp(log_factor)
            step_count = int(_TRAJECTORY_LENGTH / step_sizes[replica]) + 1
            for _ in range(min(step_count, _MAX_STEP_COUNT)):
                update_momentum(trial, component, beta, 0.5 * step)
                _update_position(trial, momentum, mixture.factors[component], step)
                evaluate_state(trial)
                update_momentum(trial, component, beta, 0.5 * step)
                gradient_count += 1
            acceptance = _to_probability(initial_energy - compute_energy(trial, component, beta))
            if draws[_MOVE_UNIFORM] < acceptance:
                states[replica] = trial
            growth = np.exp(adaptation_rate * (acceptance - _TARGET_ACCEPTANCE_RATE))
            step_sizes[replica] = min(step_sizes[replica] * growth, _MAX_STEP_SIZE)
        step_count, long_acceptance = _run_long_trajectory(
            posterior,
            mode_mixture,
            step_sizes[0],
            normals[sweep, 0],
            uniforms[sweep, 0],
            states[-1],
        )
        evaluate_reference(states[-1])
        gradient_count += step_count
        if not np.isnan(long_acceptance):
            growth = np.exp(adaptation_rate * (long_acceptance - _LONG_TARGET_ACCEPTANCE_RATE))
            step_sizes[0] = min(step_sizes[0] * growth, _MAX_STEP_SIZE)
        # Even and odd pairs swap in alternate sweeps, so that a replica keeps its direction.
        for lower in range((first_sweep + sweep) % 2, replica_count - 1, 2):
            upper = lower + 1
            beta_difference = inverse_temperatures[upper] - inverse_temperatures[lower]
            log_weight_ratio = compute_log_weight(states[lower]) - compute_log_weight(states[upper])
            swap_probability = _to_probability(beta_difference * log_weight_ratio)
            rejection_sums[lower] += 1 - swap_probability
            if uniforms[sweep, lower, _SWAP_UNIFORM] < swap_probability:
                trial[:] = states[lower]
                states[lower] = states[upper]
                states[upper] = trial
        records[sweep, :dimension] = states[-1, :dimension]
        records[sweep, RECORD_LOGP] = states[-1, posterior_index]
        records[sweep, RECORD_ACCEPTANCE] = acceptance
        records[sweep, RECORD_ARRIVAL] = states[-1, -1]
        states[-1, -1] = 0.0
    return gradient_count
