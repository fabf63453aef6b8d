"""A reversible Markov kernel on a surrogate's posterior, which makes no simulator call."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.convergence import diagnose_draws
from bmc_pymc.inference.samplers.split_hmc import LARGE_ENERGY_ERROR, advance_chain
from bmc_pymc.inference.samplers.split_hmc_kernel import ENERGY_ERROR, STATISTIC_COUNT
from bmc_pymc.inference.targets.whitening import Whitening

# The initial number of steps in a trajectory. Each stage of the tuning but the last doubles it.
INITIAL_STEP_COUNT = 4
# The number of steps in a trajectory at which the tuning ends, even if trajectories are unstable.
MAX_STEP_COUNT = 32
# Each transition multiplies the number of steps by one of these. The shorter steps enter regions
# that are narrower than those which the tuning has visited.
STEP_COUNT_FACTORS = (1, 1, 1, 3)
# The minimum acceptance rate of trajectories on the surrogate at which the steps are short enough.
MIN_TRAJECTORY_ACCEPTANCE_RATE = 0.8
# The maximum fraction of trajectories that may then have an energy error above
# `LARGE_ENERGY_ERROR`.
MAX_UNSTABLE_FRACTION = 0.01
# The trajectories in a stage of the tuning, summed over chains. They give an autocorrelation time
# to within about a third.
STAGE_TRAJECTORY_COUNT = 600
# The initial fraction of a stage that is discarded, because it depends on the initial points.
TRANSIENT_FRACTION = 0.15
# A transition lasts this many autocorrelation times. That leaves a correlation of about exp(-4)
# between its ends, so each simulator run yields a nearly independent draw.
AUTOCORRELATION_TIME_COUNT = 2
# The maximum number of trajectories in a transition, which bounds its time.
MAX_TRAJECTORY_COUNT = 40


@dataclass(frozen=True)
class SurrogateKernel:
    """A sequence of split HMC trajectories, each with a Metropolis test on the surrogate.

    The trajectories' random settings are exchangeable and do not depend on the position, so the
    sequence satisfies detailed balance for the surrogate's posterior, as each trajectory does.
    The argument `function` of each method returns the log density of that posterior and its
    gradient. HMC is Hamiltonian Monte Carlo, and `split_hmc_kernel.py` describes its split form.

    Attributes
    ----------
    step_count, trajectory_count
        The steps in a trajectory, and the trajectories in a transition.
    is_stable
        Whether the tuning found a step size at which trajectories follow the density.
    """

    whitening: Whitening
    step_count: int = INITIAL_STEP_COUNT
    trajectory_count: int = 1
    is_stable: bool = False

    def draw_transitions(
        self, function: NativeFunction, points: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the end of one transition from each of `points`."""
        kernel = replace(self, step_count=self.step_count * int(rng.choice(STEP_COUNT_FACTORS)))
        draws, _ = kernel._run_chains(function, points, self.trajectory_count, rng)
        return draws[:, -1]

    def tune_settings(
        self, function: NativeFunction, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Return the tuned kernel, and its draws over (chain, draw, coordinate) from `points`."""
        length = ceil(STAGE_TRAJECTORY_COUNT / len(points))
        shared_dimension = len(self.whitening.center)
        kernel = self
        while True:
            draws, energy_errors = kernel._run_chains(function, points, length, rng)
            points = draws[:, -1]
            draws = draws[:, int(TRANSIENT_FRACTION * length) :]
            is_stable = _are_trajectories_stable(energy_errors)
            if shared_dimension:
                shared_draws = np.concatenate(draws[..., :shared_dimension])
                kernel = replace(kernel, whitening=kernel.whitening.fit_points(shared_draws))
            if is_stable or kernel.step_count >= MAX_STEP_COUNT:
                break
            kernel = replace(kernel, step_count=2 * kernel.step_count)
        ess = diagnose_draws({"points": draws}, {"points"}).ess
        autocorrelation_time = draws[..., 0].size / max(ess, 1)
        count = min(ceil(AUTOCORRELATION_TIME_COUNT * autocorrelation_time), MAX_TRAJECTORY_COUNT)
        return replace(kernel, trajectory_count=count, is_stable=is_stable), draws

    def _run_chains(
        self, function: NativeFunction, points: np.ndarray, length: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the position and the energy error after each of `length` trajectories."""
        chain_count, dimension = points.shape
        positions = np.ascontiguousarray(self.whitening.to_whitened(points))
        draws = np.empty((chain_count, length, dimension))
        stats = np.empty((chain_count, length, STATISTIC_COUNT))
        for chain in range(chain_count):
            advance_chain(
                function,
                self.whitening,
                self.step_count,
                rng,
                position=positions[chain],
                points=draws[chain],
                stats=stats[chain],
            )
        function.raise_errors()
        return draws, stats[..., ENERGY_ERROR]


def _are_trajectories_stable(energy_errors: np.ndarray) -> bool:
    """Return whether the steps are short enough. A trajectory that diverges counts as unstable."""
    acceptance_rate = np.exp(-energy_errors.clip(0)).mean()
    unstable_fraction = (energy_errors > LARGE_ENERGY_ERROR).mean()
    return bool(
        acceptance_rate >= MIN_TRAJECTORY_ACCEPTANCE_RATE
        and unstable_fraction <= MAX_UNSTABLE_FRACTION
    )
