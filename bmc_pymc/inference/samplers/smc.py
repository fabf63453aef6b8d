"""Sequential Monte Carlo with adaptive tempering (Del Moral, Doucet and Jasra, 2006).

A stage raises the inverse temperature, resamples the particles, and mutates them by MCMC steps.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pytensor.graph.traversal import explicit_graph_inputs
from scipy.linalg import block_diag
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.priors import is_improper
from bmc_pymc.inference.convergence import Diagnostics
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.samplers.mixture import StudentTMixture, compute_effective_size
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerState,
    Transition,
    UnsupportedModelError,
    require_dimension,
)
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.prior_points import draw_exact_unconstrained_prior
from bmc_pymc.inference.targets.protocol import join_values, replace_non_finite

# The maximum number of coordinates, because each component of the proposal has a dense covariance.
MAX_DIMENSION = 100
# Particles for each chain. A model without a gradient is usually slow, and starts with fewer.
DEFAULT_PARTICLE_COUNT = 1_000
DEFAULT_PARTICLE_COUNT_WITHOUT_GRADIENT = 250
# The maximum number of particles for each chain. A run that has not converged is repeated with
# twice the particles, up to this many.
MAX_PARTICLE_COUNT = 16_000
# The maximum number of stages of each chain.
MAX_STAGE_COUNT = 500
# Each temperature step reduces the effective number of particles to this fraction.
EFFECTIVE_FRACTION = 0.5
# The log of the smallest step of the inverse temperature. It is near the smallest positive double.
MIN_LOG_STEP = -740
# The tolerance to which the log of that step is solved for.
LOG_STEP_TOLERANCE = 1e-3
# Mutation stops when a step moves less than this fraction of the particles for the first time.
MIN_NEWLY_MOVED_FRACTION = 0.01
# Below this acceptance rate, a stage adds a component to the proposal, which can gain
# `MAX_ADDED_COMPONENT_COUNT` in total.
MIN_ACCEPTANCE_RATE = 0.4
MAX_ADDED_COMPONENT_COUNT = 5
# The proposal's weight on the search's modes, which restores any mode that resampling lost.
MODE_WEIGHT = 0.15


@dataclass(frozen=True)
class Particles:
    """One chain's particles, which target `prior * likelihood ** inverse_temperature`."""

    points: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray
    mixture: StudentTMixture
    inverse_temperature: float = 0.0
    log_marginal_likelihood: float = 0.0
    acceptance_rate: float = 1.0
    stage_count: int = 0

    @property
    def tempered_logp(self) -> np.ndarray:
        return self.log_prior + self.inverse_temperature * self.log_likelihood

    @property
    def is_finished(self) -> bool:
        return self.inverse_temperature == 1 or self.stage_count == MAX_STAGE_COUNT


@dataclass(frozen=True, kw_only=True)
class SmcState(SamplerState):
    """`chains` holds the particles of the chains that have started. Only the last is unfinished."""

    chains: list[Particles]


class SmcSampler(Sampler[SmcState]):
    """SMC in which each chain is a separate run, so that R-hat compares independent estimates."""

    name = "smc"
    state_type = SmcState
    weighs_modes = True

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        if improper_names := [rv.name for rv in target.shared_rvs if is_improper(rv)]:
            raise UnsupportedModelError(
                f"SMC starts from draws of the prior, but that of {format_items(improper_names)} "
                "is improper"
            )
        require_dimension(cls.name, target.dimension, MAX_DIMENSION)
        shared_variables = {target.model.rvs_to_values[rv] for rv in target.shared_rvs}
        if set(explicit_graph_inputs([target.model.logp(target.shared_rvs)])) - shared_variables:
            raise UnsupportedModelError(
                "SMC does not take added variables whose priors depend on aleatory values"
            )

    @cached_property
    def _shared_prior(self) -> NativeFunction:
        target = self.context.target
        variables = [target.model.rvs_to_values[rv] for rv in target.shared_rvs]
        shapes = {variable: target.layout.shapes[variable] for variable in variables}
        return NativeFunction(shapes, [target.model.logp(target.shared_rvs)])

    @cached_property
    def _mode_mixture(self) -> StudentTMixture:
        target = self.context.target
        modes = self.context.modes
        unit_factor = np.eye(target.dimension - target.shared_dimension)
        return StudentTMixture(
            np.full(len(modes), 1 / len(modes)),
            target.layout.pad_points(np.array([mode.point for mode in modes])),
            np.array([block_diag(mode.covariance_factor, unit_factor) for mode in modes]),
        )

    def initialize_state(self, rng: np.random.Generator) -> SmcState:
        is_differentiable = self.context.target.is_differentiable
        default_count = (
            DEFAULT_PARTICLE_COUNT if is_differentiable else DEFAULT_PARTICLE_COUNT_WITHOUT_GRADIENT
        )
        return SmcState(draw_count=self.context.settings.draws or default_count, chains=[])

    def draw_block(self, state: SmcState, request: BlockRequest) -> Transition[SmcState]:
        chain_count = self.context.settings.chains
        chains = list(state.chains)
        # A checkpoint stores all started chains after each step. With one stage for each chain in
        # a step, it stores fewer sets of particles than there are stages.
        for _ in range(chain_count):
            with np.errstate(all="ignore"):
                if len(chains) < chain_count and all(particles.is_finished for particles in chains):
                    chains.append(self._draw_prior_particles(state.draw_count, request.rng))
                if not chains[-1].is_finished:
                    chains[-1] = self._run_stage(chains[-1], request.rng)
                    request.report_progress(state.draw_count if chains[-1].is_finished else 0)
        state = replace(state, chains=chains)
        if len(chains) < chain_count or not chains[-1].is_finished:
            return Transition(state, pending_points=chains[-1].points)
        if any(particles.inverse_temperature < 1 for particles in chains):
            message = f"SMC did not reach the posterior in {MAX_STAGE_COUNT} stages"
            state = replace(state, diagnostic_message=message)
        stats = {
            "lp": np.array([chain.log_prior + chain.log_likelihood for chain in chains]),
            "log_marginal_likelihood": np.array(
                [np.full(state.draw_count, chain.log_marginal_likelihood) for chain in chains]
            ),
        }
        points = np.array([particles.points for particles in chains])
        to_model_values = self.context.search.piecewise_target.to_model_values
        return Transition(state, Block(points, stats, to_model_values))

    def adapt_state(
        self, state: SmcState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[SmcState] | None:
        if self.context.search.unit_modes or 2 * state.draw_count > MAX_PARTICLE_COUNT:
            return None
        return Transition(
            SmcState(draw_count=2 * state.draw_count, chains=[]), retained_draws="none"
        )

    def _compute_log_densities(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log prior, and the log density minus it, which serves as the log likelihood.

        In this split, the standardized aleatory values have a standard normal prior.
        """
        target = self.context.target
        shared, unit = np.split(points, [target.shared_dimension], axis=1)
        unit_log_prior = -0.5 * (unit**2 + np.log(2 * np.pi)).sum(axis=1)
        log_prior = replace_non_finite(self._shared_prior(shared)[:, 0] + unit_log_prior)
        logp = self.context.search.piecewise_target.compute_logp(points)
        return log_prior, replace_non_finite(logp - log_prior)

    def _draw_prior_particles(self, particle_count: int, rng: np.random.Generator) -> Particles:
        target = self.context.target
        unit_dimension = target.dimension - target.shared_dimension
        try:
            values = draw_exact_unconstrained_prior(
                target.model, target.shared_rvs, particle_count, rng
            )
        except NotImplementedError as error:
            raise UnsupportedModelError(
                f'SMC starts from draws of the prior, which failed ({error}); use method="auto"'
            ) from error
        points = np.hstack(
            [
                join_values(values, particle_count),
                rng.standard_normal((particle_count, unit_dimension)),
            ]
        )
        log_prior, log_likelihood = self._compute_log_densities(points)
        if not np.isfinite(log_likelihood).any():
            raise ValueError(
                f"SMC starts from the prior, and none of {particle_count} draws of it is valid"
            )
        prior_factor = np.diag(np.append(target.prior_scale, np.ones(unit_dimension)))
        factors = np.array([prior_factor] * len(self.context.modes))
        mixture = replace(self._mode_mixture, covariance_factors=factors)
        return Particles(points, log_prior, log_likelihood, mixture)

    def _run_stage(self, particles: Particles, rng: np.random.Generator) -> Particles:
        particles = _temper_and_resample(particles, rng)
        mixture = particles.mixture
        points = particles.points
        can_grow = len(mixture.weights) < len(self.context.modes) + MAX_ADDED_COMPONENT_COUNT
        if particles.acceptance_rate < MIN_ACCEPTANCE_RATE and can_grow:
            log_weights = particles.tempered_logp - mixture.compute_logpdf(points)
            mixture = mixture.add_component(points[log_weights.argmax()])
        mixture = mixture.fit_points(points, np.full(len(points), EFFECTIVE_FRACTION))
        particles = self._mutate_particles(replace(particles, mixture=mixture), rng)
        # A second pass removes the duplicates that remain from the last resampling.
        return (
            self._mutate_particles(particles, rng)
            if particles.inverse_temperature == 1
            else particles
        )

    def _mutate_particles(self, particles: Particles, rng: np.random.Generator) -> Particles:
        """Apply independence Metropolis steps until few particles are moving for the first time."""
        proposal = particles.mixture.merge_with(self._mode_mixture, MODE_WEIGHT)
        particle_count = len(particles.points)
        log_proposal = proposal.compute_logpdf(particles.points)
        has_moved = np.zeros(particle_count, dtype=bool)
        acceptance_rates = []
        while True:
            points = proposal.draw_points(particle_count, rng)
            log_prior, log_likelihood = self._compute_log_densities(points)
            trial = replace(
                particles, points=points, log_prior=log_prior, log_likelihood=log_likelihood
            )
            trial_log_proposal = proposal.compute_logpdf(points)
            log_ratio = (
                trial.tempered_logp - trial_log_proposal - particles.tempered_logp + log_proposal
            )
            is_accepted = -rng.standard_exponential(particle_count) < log_ratio
            log_proposal = np.where(is_accepted, trial_log_proposal, log_proposal)
            particles = replace(
                particles,
                points=np.where(is_accepted[:, None], points, particles.points),
                log_prior=np.where(is_accepted, log_prior, particles.log_prior),
                log_likelihood=np.where(is_accepted, log_likelihood, particles.log_likelihood),
            )
            acceptance_rates.append(is_accepted.mean())
            if (is_accepted & ~has_moved).mean() < MIN_NEWLY_MOVED_FRACTION:
                return replace(particles, acceptance_rate=float(np.mean(acceptance_rates)))
            has_moved |= is_accepted


def _temper_and_resample(particles: Particles, rng: np.random.Generator) -> Particles:
    """Raise the inverse temperature as far as `EFFECTIVE_FRACTION` allows, and resample."""
    log_likelihood = particles.log_likelihood
    particle_count = len(log_likelihood)
    required_size = EFFECTIVE_FRACTION * np.isfinite(log_likelihood).sum()

    def compute_excess_size(log_step: float) -> float:
        return compute_effective_size(np.exp(log_step) * log_likelihood) - required_size

    step = 1 - particles.inverse_temperature
    inverse_temperature = 1.0
    if compute_excess_size(np.log(step)) < 0:
        # A very wide prior needs tiny steps, so the root is found on the log scale.
        step = np.exp(
            brentq(compute_excess_size, MIN_LOG_STEP, np.log(step), xtol=LOG_STEP_TOLERANCE)
        )
        inverse_temperature = float(particles.inverse_temperature + step)
    log_weights = step * log_likelihood
    cumulative_weights = softmax(log_weights).cumsum()
    # Systematic resampling. It is shuffled so that duplicates are not adjacent draws.
    levels = (rng.random() + np.arange(particle_count)) / particle_count * cumulative_weights[-1]
    indices = rng.permutation(np.searchsorted(cumulative_weights, levels))
    log_evidence_ratio = float(logsumexp(log_weights) - np.log(particle_count))
    return replace(
        particles,
        points=particles.points[indices],
        log_prior=particles.log_prior[indices],
        log_likelihood=log_likelihood[indices],
        inverse_temperature=inverse_temperature,
        log_marginal_likelihood=particles.log_marginal_likelihood + log_evidence_ratio,
        stage_count=particles.stage_count + 1,
    )
