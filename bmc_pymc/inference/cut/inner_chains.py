"""One short chain for each imputation, vectorized, and preconditioned at its modes.

A sweep is one Hamiltonian step. An independence step follows it if there are several modes or the
target has no gradient.
"""

from math import ceil

import numpy as np
from scipy.special import logsumexp, softmax

from bmc_pymc.inference.cut.conditionals import ConditionalModes, Conditionals
from bmc_pymc.inference.draws import Arrays

# The default `target_accept` of PyMC's NUTS.
_TARGET_ACCEPTANCE_RATE = 0.8
# The length of a trajectory in whitened coordinates. It is a quarter period of a standard normal's
# oscillation, after which a draw is independent.
_TRAJECTORY_LENGTH = 1.55
# The maximum number of steps in a trajectory, which bounds its cost at a small step size.
_MAX_LEAPFROG_STEP_COUNT = 64
# The maximum adapted step size, at which a trajectory still has three steps.
_MAX_STEP_SIZE = 0.62
# The initial step size in d dimensions is this times d^(-1/4), which keeps the acceptance rate
# constant, and at most `_MAX_INITIAL_STEP_SIZE`.
_INITIAL_STEP_SCALE = 0.9
_MAX_INITIAL_STEP_SIZE = 0.6
# The range of a random factor on the step size, which prevents periodic trajectories.
_STEP_JITTER_RANGE = (0.6, 1.2)
# The gain of the log step size's adaptation in the first sweep.
_INITIAL_ADAPTATION_RATE = 1.5
# That gain decays as `1 / sqrt(1 + sweep / _ADAPTATION_DECAY_SWEEP_COUNT)`.
_ADAPTATION_DECAY_SWEEP_COUNT = 3
# A mode whose log mass is within this gap of the largest mode's gets `_EXTRA_MODE_WEIGHT` added to
# its weight, because its mass may be underestimated.
_MAX_LOG_MASS_GAP = 10
_EXTRA_MODE_WEIGHT = 0.1
# A start's log density may be below the largest mode's by `_MAX_START_LOGP_GAP`, plus
# `_MAX_START_LOGP_GAP_PER_COORDINATE` for each free coordinate.
_MAX_START_LOGP_GAP = 50
_MAX_START_LOGP_GAP_PER_COORDINATE = 10
# The factors on a start's offset from its mode, which are tried in turn until the start's log
# density is within that gap.
_START_OFFSET_FRACTIONS = (*0.5 ** np.arange(8), 0)
# The degrees of freedom of the independence step's Student-t proposal. Its heavy tails cover a
# skewed conditional.
_PROPOSAL_DEGREES_OF_FREEDOM = 5.0
# The sd of a replicate chain's start, as a multiple of the sd of a main chain's.
_REPLICATE_SPREAD = 2.5
# The maximum number of unoptimized coordinates, which are standardized aleatory values, that
# `standardize_state` returns for the convergence diagnostic.
_MAX_DIAGNOSED_UNIT_VALUE_COUNT = 20


class InnerChains:
    """The chains' state. The arrays of `modes` have the leading axes (chain, mode).

    Each chain starts from a normal at one of its modes, whose sd is multiplied by `spread`.
    """

    def __init__(
        self,
        conditionals: Conditionals,
        modes: ConditionalModes,
        spread: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._conditionals = conditionals
        self._modes = modes
        self._rng = rng
        self._optimized_indices = conditionals.optimized_coordinates
        self._unoptimized_indices = np.setdiff1d(
            conditionals.free_coordinates, self._optimized_indices
        )
        self._chain_indices = np.arange(len(spread))
        self._centers = modes.inputs[:, :, self._optimized_indices]
        self._inverse_factors = np.linalg.inv(modes.covariance_factors)
        self._log_determinants = np.linalg.slogdet(modes.covariance_factors)[1]
        self._largest_mode_indices = (self._chain_indices, modes.log_mass.argmax(axis=1))
        self._max_logp = (modes.log_mass - self._log_determinants)[self._largest_mode_indices]
        min_log_mass = modes.log_mass.max(axis=1, keepdims=True) - _MAX_LOG_MASS_GAP
        has_significant_mass = modes.log_mass > min_log_mass
        weights = softmax(modes.log_mass, axis=1) + _EXTRA_MODE_WEIGHT * has_significant_mass
        self._weights = weights / weights.sum(axis=1, keepdims=True)
        free_count = len(conditionals.free_coordinates)
        step_size = min(_MAX_INITIAL_STEP_SIZE, _INITIAL_STEP_SCALE * free_count**-0.25)
        self.step_sizes = np.full(len(spread), step_size)
        self._cached_gradient: np.ndarray | None = None
        self.points, self.logp = self._draw_initial_points(spread)

    def _draw_mode_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an index of (chain, mode) that selects one random mode for each chain."""
        uniforms = self._rng.random((len(self._chain_indices), 1))
        return self._chain_indices, (uniforms > self._weights.cumsum(axis=1)[:, :-1]).sum(axis=1)

    def _draw_normals(self) -> np.ndarray:
        shape = (len(self._chain_indices), len(self._conditionals.free_coordinates))
        return self._rng.standard_normal(shape)

    def _unwhiten_offsets(self, factors: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        """Map offsets over (optimized, then other free coordinates) to offsets of whole points."""
        optimized_count = len(self._optimized_indices)
        optimized_columns = whitened[:, :optimized_count, None]
        offsets = np.zeros((len(whitened), self._conditionals.target.dimension))
        offsets[:, self._optimized_indices] = (factors @ optimized_columns)[..., 0]
        offsets[:, self._unoptimized_indices] = whitened[:, optimized_count:]
        return offsets

    def _draw_initial_points(self, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return points and their logp. An offset is halved while its density is negligible."""
        mode = self._modes[self._draw_mode_indices()]
        centers = mode.inputs[:, : self._conditionals.target.dimension]
        whitened = spread[:, None] * self._draw_normals()
        offsets = self._unwhiten_offsets(mode.covariance_factors, whitened)
        free_count = len(self._conditionals.free_coordinates)
        max_gap = _MAX_START_LOGP_GAP + _MAX_START_LOGP_GAP_PER_COORDINATE * free_count
        min_logp = self._max_logp - max_gap
        points = centers.copy()
        logp = np.full(len(centers), -np.inf)
        for fraction in _START_OFFSET_FRACTIONS:
            if (is_pending := ~(logp > min_logp)).any():
                points[is_pending] = (centers + fraction * offsets)[is_pending]
                logp[is_pending] = self._conditionals.compute_exact_logp(points[is_pending])
        return points, logp

    def _compute_gradient(
        self, points: np.ndarray, mode_indices: tuple[np.ndarray, np.ndarray]
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the exact log density (None for a non-differentiable target), and a gradient.

        The gradient may be approximate, because the Metropolis test keeps HMC exact.
        """
        conditionals = self._conditionals
        if conditionals.target.is_differentiable:
            return conditionals.compute_logp_and_gradient(points)
        if conditionals.target.is_black_box:
            tangents = self._modes.inputs[mode_indices][:, points.shape[1] :]
            return None, conditionals.compute_gradient(np.hstack([points, tangents]))
        inverses = self._inverse_factors[mode_indices]
        whitened = (
            inverses @ (points[:, self._optimized_indices] - self._centers[mode_indices])[..., None]
        )
        gradient = -points
        gradient[:, self._optimized_indices] = -(inverses.swapaxes(1, 2) @ whitened)[..., 0]
        return None, gradient

    def run_hamiltonian_step(self, leapfrog_step_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return which chains accepted their trajectory, and the acceptance probabilities."""
        mode_indices = self._draw_mode_indices()
        factors = self._modes.covariance_factors[mode_indices]
        jitter = self._rng.uniform(*_STEP_JITTER_RANGE, len(self._chain_indices))
        step = (self.step_sizes * jitter)[:, None]

        def whiten_gradient(gradient: np.ndarray) -> np.ndarray:
            gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
            optimized = (gradient[:, None, self._optimized_indices] @ factors)[:, 0]
            return np.hstack([optimized, gradient[:, self._unoptimized_indices]])

        initial_gradient = self._cached_gradient
        if initial_gradient is None:
            _, initial_gradient = self._compute_gradient(self.points, mode_indices)
        points = self.points
        gradient = initial_gradient
        logp = None
        momentum = self._draw_normals()
        initial_energy = 0.5 * (momentum**2).sum(axis=1) - self.logp
        for _ in range(leapfrog_step_count):
            momentum = momentum + 0.5 * step * whiten_gradient(gradient)
            points = points + self._unwhiten_offsets(factors, step * momentum)
            logp, gradient = self._compute_gradient(points, mode_indices)
            momentum = momentum + 0.5 * step * whiten_gradient(gradient)
        if logp is None:
            logp = self._conditionals.compute_exact_logp(points)
        log_ratio = initial_energy + logp - 0.5 * (momentum**2).sum(axis=1)
        probability = np.nan_to_num(np.exp(np.minimum(log_ratio, 0)))
        is_accepted = self._accept_proposals(points, logp, probability)
        if self._conditionals.target.is_differentiable:
            self._cached_gradient = np.where(is_accepted[:, None], gradient, initial_gradient)
        return is_accepted, probability

    def _compute_proposal_logpdf(self, points: np.ndarray) -> np.ndarray:
        nu = _PROPOSAL_DEGREES_OF_FREEDOM
        offsets = points[:, None, self._optimized_indices] - self._centers
        squares = ((self._inverse_factors @ offsets[..., None]) ** 2).sum(axis=(2, 3))
        log_kernel = -(nu + offsets.shape[2]) / 2 * np.log1p(squares / nu)
        return logsumexp(log_kernel - self._log_determinants, axis=1, b=self._weights)

    def run_independence_step(self) -> np.ndarray:
        """Propose from a Student-t mixture at each chain's modes. Return which chains accepted."""
        nu = _PROPOSAL_DEGREES_OF_FREEDOM
        mode_indices = self._draw_mode_indices()
        whitened = self._draw_normals()
        whitened *= np.sqrt(nu / self._rng.chisquare(nu, (len(self._chain_indices), 1)))
        offsets = self._unwhiten_offsets(self._modes.covariance_factors[mode_indices], whitened)
        points = self.points.copy()
        points[:, self._optimized_indices] = (
            self._centers[mode_indices] + offsets[:, self._optimized_indices]
        )
        logp = self._conditionals.compute_exact_logp(points)
        log_ratio = logp - self.logp + self._compute_proposal_logpdf(self.points)
        log_ratio -= self._compute_proposal_logpdf(points)
        self._cached_gradient = None
        return self._accept_proposals(points, logp, np.exp(log_ratio))

    def _accept_proposals(
        self, points: np.ndarray, logp: np.ndarray, probability: np.ndarray
    ) -> np.ndarray:
        is_accepted = self._rng.random(len(probability)) < probability
        self.points[is_accepted] = points[is_accepted]
        self.logp[is_accepted] = logp[is_accepted]
        return is_accepted

    def standardize_state(self) -> np.ndarray:
        """Return each chain's position and log density, relative to its largest mode."""
        offsets = (
            self.points[:, self._optimized_indices] - self._centers[self._largest_mode_indices]
        )
        whitened = (self._inverse_factors[self._largest_mode_indices] @ offsets[..., None])[..., 0]
        unit_values = self.points[:, self._unoptimized_indices[:_MAX_DIAGNOSED_UNIT_VALUE_COUNT]]
        return np.column_stack([whitened, unit_values, self.logp - self._max_logp])


def run_inner_chains(
    conditionals: Conditionals,
    modes: ConditionalModes,
    is_replicate: np.ndarray,
    sweep_count: int,
    rng: np.random.Generator,
) -> Arrays:
    """Return each chain's last draw, and its standardized state halfway and at the end.

    The step sizes adapt during the first half of the sweeps.
    """
    warmup_count = sweep_count // 2
    needs_independence_step = (
        modes.log_mass.shape[1] > 1 or not conditionals.target.is_differentiable
    )
    with np.errstate(all="ignore"):
        chains = InnerChains(
            conditionals, modes, np.where(is_replicate, _REPLICATE_SPREAD, 1.0), rng
        )
        accepted_count = np.zeros(len(is_replicate))
        halfway_state = chains.standardize_state()
        for sweep in range(sweep_count):
            if sweep <= warmup_count:
                step_count = ceil(_TRAJECTORY_LENGTH / np.median(chains.step_sizes))
                halfway_state = chains.standardize_state()
                accepted_count[:] = 0
            is_accepted, probability = chains.run_hamiltonian_step(
                min(step_count, _MAX_LEAPFROG_STEP_COUNT)
            )
            if sweep < warmup_count:
                decay = np.sqrt(1 + sweep / _ADAPTATION_DECAY_SWEEP_COUNT)
                adaptation_rate = _INITIAL_ADAPTATION_RATE / decay
                growth = np.exp(adaptation_rate * (probability - _TARGET_ACCEPTANCE_RATE))
                chains.step_sizes = np.minimum(chains.step_sizes * growth, _MAX_STEP_SIZE)
            if needs_independence_step:
                is_accepted |= chains.run_independence_step()
            accepted_count += is_accepted
        return {
            "points": chains.points,
            "lp": chains.logp,
            "acceptance_rate": accepted_count / max(sweep_count - warmup_count, 1),
            "halfway": halfway_state,
            "end": chains.standardize_state(),
        }
