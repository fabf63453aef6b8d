"""`StepLog`: numbers the steps of a run, and derives each step's random numbers from the seed."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from bmc_pymc.inference.checkpoint.steps import SamplerStep, SearchStep
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.simulators.black_box import CachingRunner, Dispatcher


class StepLog:
    """The log of a run without a checkpoint, which stores nothing.

    A step's generator depends only on the seed and the step's number. So a run that continues from
    a stored state makes the same draws as one that was not interrupted.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._step_count = 0

    def create_search_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed).spawn(1)[0]

    def create_step_rng(self, stream: int = 0) -> np.random.Generator:
        """Return a generator for the next step. Each `stream` is independent of the others."""
        key = (self._step_count, stream)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def attach_runners(self, runners: Sequence[CachingRunner], dispatcher: Dispatcher) -> None:
        """Route the calls of a black box through `dispatcher`."""
        for runner in runners:
            runner.reset_cache(dispatcher)

    def read_search_step(self) -> SearchStep | None:
        return None

    def record_search_step(self, step: SearchStep, target: ModelTarget) -> None:
        """Store a new search of `target`, or verify a stored one against it."""

    def read_sampler_steps(self, target: ModelTarget) -> list[SamplerStep]:
        """Return the stored steps, after verifying them against `target`."""
        return []

    def write_sampler_step(
        self,
        sampler: str,
        state: object,
        draws: Draws | None,
        retained_draws: Literal["all", "alternate", "none"],
        points: np.ndarray,
    ) -> None:
        """Record a finished step. `points` are its new draws, including their unit coordinates."""
        self._step_count += 1

    def close(self) -> None:
        """Write all pending steps."""
