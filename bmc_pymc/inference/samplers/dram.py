"""`method="dram"`: delayed rejection adaptive Metropolis, with all chains in one batch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.linalg

from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.samplers.dram_kernel import DramKernel, LogDensity
from bmc_pymc.inference.samplers.metropolis import MetropolisSampler, MetropolisState
from bmc_pymc.inference.samplers.protocol import Block, SamplingContext, require_dimension
from bmc_pymc.inference.targets.bounds import build_constrained_targets
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of coordinates, because the proposal's covariance is dense.
MAX_DIMENSION = 500
# The warm-up sweeps of any model, to which the next two terms are added.
BASE_WARMUP_COUNT = 300
# The further sweeps for each coordinate, to learn its scale.
WARMUP_COUNT_PER_COORDINATE = 30
# The further sweeps for each element of the proposal's covariance.
WARMUP_COUNT_PER_COVARIANCE_ELEMENT = 5
# The dimension at which the covariance's term stops growing, to stay within the budget of sweeps.
MAX_COVARIANCE_WARMUP_DIMENSION = 40


@dataclass(frozen=True)
class DramUpdate:
    """A DRAM kernel that moves some `coordinates`, conditional on the others."""

    coordinates: np.ndarray
    kernel: DramKernel

    @classmethod
    def from_covariance_factors(cls, coordinates: np.ndarray, factors: np.ndarray) -> Self:
        """Return the update of `coordinates`, from each chain's factor of the full covariance."""
        inverse = np.linalg.inv(factors)[:, :, coordinates]
        conditional_factors = np.linalg.inv(np.linalg.qr(inverse, mode="r"))
        return cls(coordinates, DramKernel.from_covariance_factors(conditional_factors))

    def advance_chains(
        self,
        points: np.ndarray,
        logp: np.ndarray,
        compute_logp: LogDensity,
        rng: np.random.Generator,
        is_warmup: bool,
    ) -> np.ndarray:
        """Update `points` and `logp` in place, and return each chain's accepted stage, or 0."""

        def compute_conditional_logp(proposals: np.ndarray, chains: np.ndarray) -> np.ndarray:
            complete_points = points[chains]
            complete_points[:, self.coordinates] = proposals
            return compute_logp(complete_points, chains)

        moving = points[:, self.coordinates]
        stage = self.kernel.advance_chains(moving, logp, compute_conditional_logp, rng, is_warmup)
        points[:, self.coordinates] = moving
        return stage


@dataclass(frozen=True, kw_only=True)
class DramState(MetropolisState):
    """Each chain's position and log density in the `ConstrainedTarget`, and the DRAM kernels."""

    points: np.ndarray
    logp: np.ndarray
    updates: list[DramUpdate]


class DramSampler(MetropolisSampler[DramState]):
    """DRAM (Haario, Laine, Mira and Saksman, 2006). Intervals are in the constrained space."""

    name = "dram"
    state_type = DramState

    def __init__(self, context: SamplingContext) -> None:
        self.context = context
        self._target = build_constrained_targets(context.target)[0]

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        require_dimension(cls.name, target.dimension, MAX_DIMENSION)

    def initialize_state(self, rng: np.random.Generator) -> DramState:
        base_target = self.context.target
        chain_count = self.context.settings.chains
        modes = self._target.map_modes(self.context.modes)
        points = self._target.to_constrained(
            self.context.search.draw_initial_points(chain_count, rng)
        )
        unit_factor = np.eye(base_target.dimension - base_target.shared_dimension)
        factors = np.array(
            [
                scipy.linalg.block_diag(modes[chain % len(modes)].covariance_factor, unit_factor)
                for chain in range(chain_count)
            ]
        )
        # Coordinates that a black box does not depend on move separately, from its cached outputs.
        updates = [
            DramUpdate.from_covariance_factors(np.flatnonzero(mask), factors)
            for mask in (base_target.simulator_mask, ~base_target.simulator_mask)
            if mask.any()
        ]
        element_count = min(base_target.dimension, MAX_COVARIANCE_WARMUP_DIMENSION) ** 2
        warmup_count = (
            BASE_WARMUP_COUNT
            + WARMUP_COUNT_PER_COORDINATE * base_target.dimension
            + WARMUP_COUNT_PER_COVARIANCE_ELEMENT * element_count
        )
        return DramState(
            points=points,
            logp=self._target.compute_logp(points),
            updates=updates,
            **self.build_schedule(warmup_count),
        )

    def run_sweep(self, state: DramState, rng: np.random.Generator, is_warmup: bool) -> Arrays:
        def compute_logp(points: np.ndarray, chains: np.ndarray) -> np.ndarray:
            return self._target.compute_logp(points)

        stages = [
            update.advance_chains(state.points, state.logp, compute_logp, rng, is_warmup)
            for update in state.updates
        ]
        return {
            "points": state.points.copy(),
            "lp": state.logp.copy(),
            "accepted": stages[0] > 0,
            "stage": stages[0],
        }

    def build_block(self, points: np.ndarray, stats: Arrays) -> Block:
        base_points = self._target.to_unconstrained(np.concatenate(points))[0]
        return Block(base_points.reshape(points.shape), stats)
