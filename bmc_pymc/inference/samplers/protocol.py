"""`Sampler`: the interface between a sampling algorithm and the driver that runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import ClassVar, Literal, Protocol

import numpy as np
import pymc as pm
import xarray as xr

from bmc_pymc.inference.audit.result import MissedMass
from bmc_pymc.inference.convergence import MAX_R_HAT, MIN_ESS, Diagnostics
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.settings import SamplingSettings
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.protocol import VariableValues


class UnsupportedModelError(ValueError):
    """A sampler cannot sample this model. The message says why."""


class SamplerAbandonedError(Exception):
    """A sampler found that it does not suit the posterior, so the next one should take over."""


@dataclass(frozen=True)
class SamplingContext:
    """What a sampler is constructed from.

    Attributes
    ----------
    search_result
        The target and its modes. A model with discrete variables has none.
    has_fallback
        Whether another sampler follows, so that this one may raise `SamplerAbandonedError`.
    previous_points
        The shared coordinates of the previous sampler's draws, over (draw, coordinate). Only
        `initialize_state` may use them, because a run that resumes later has none.
    missed_mass
        What the audit of a previous sampler found. Its modes are among those of `search_result`.
    """

    model: pm.Model
    settings: SamplingSettings
    search_result: SearchResult | None
    has_fallback: bool = False
    previous_points: np.ndarray | None = None
    missed_mass: MissedMass | None = None

    @property
    def search(self) -> SearchResult:
        """The search result of a continuous model."""
        assert self.search_result is not None
        return self.search_result

    @property
    def target(self) -> ModelTarget:
        return self.search.target

    @property
    def modes(self) -> list[LaplaceApproximation]:
        return self.search.modes


@dataclass(frozen=True, kw_only=True)
class SamplerState:
    """Everything that a sampler's next step depends on. A checkpoint stores it.

    A subclass adds annotated fields: arrays, numbers, text, and containers or dataclasses of them.

    Attributes
    ----------
    draw_count
        The number of draws that each chain must have before they are next diagnosed.
    warmup_count
        The remaining warm-up iterations of each chain, for the progress bar.
    diagnostic_message
        A reason to distrust the draws that R-hat and ESS cannot detect, or "".
    attrs
        Attributes for the result's posterior.
    missed_mass
        What this run's failed audits have found. The driver maintains it.
    """

    draw_count: int
    warmup_count: int = 0
    diagnostic_message: str = ""
    attrs: dict[str, int | float | str] = field(default_factory=dict)
    missed_mass: MissedMass | None = None


@dataclass(frozen=True)
class BlockRequest:
    """What the driver asks of `Sampler.draw_block`.

    Attributes
    ----------
    max_draw_count
        The largest number of draws for each chain that the block may have.
    rng
        The only source of randomness that the block may use.
    report_progress
        Takes the number of iterations, summed over chains, since its last call.
    """

    max_draw_count: int
    rng: np.random.Generator
    report_progress: Callable[[int], object]


@dataclass(frozen=True)
class Block:
    """Consecutive draws of all chains.

    Attributes
    ----------
    points
        The draws, over (chain, draw, coordinate).
    stats
        Sampler statistics, each over (chain, draw).
    to_model_values
        The map from the points to the model's variables, if not that of the context's target.
    """

    points: np.ndarray
    stats: dict[str, np.ndarray]
    to_model_values: Callable[[np.ndarray], VariableValues] | None = None


@dataclass(frozen=True)
class Transition[State: SamplerState]:
    """The outcome of one step.

    Attributes
    ----------
    state, block
        The next state, and any new draws.
    retained_draws
        Which of the earlier draws to keep: all, every second one, or none.
    pending_points
        Without a block, points over (..., coordinate) in `state` that will become draws. A resumed
        run verifies that the log density there has not changed.
    """

    state: State
    block: Block | None = None
    retained_draws: Literal["all", "alternate", "none"] = "all"
    pending_points: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))


class Sampler[State: SamplerState](Protocol):
    """A sampling algorithm. Pass a subclass to `sample` as `method`.

    The driver calls `initialize_state` once, and `draw_block` until each chain has
    `state.draw_count` draws. If they have not converged, it calls `adapt_state` and continues.
    The methods must not modify a state, because the states are the checkpoint.

    Attributes
    ----------
    name
        The value of `posterior.attrs["method"]`.
    state_type
        The subclass of `SamplerState` that the methods use.
    weighs_modes
        Whether the sampler verifies the weights of separate modes itself. If not, a run converges
        only if every chain moves between the modes that the search found.
    weighs_unit_modes
        Whether the sampler also weighs the separate modes of one experiment's aleatory values.
    covers_missed_mass
        Whether `adapt_state` makes use of `state.missed_mass` after a failed audit. If not, any
        next sampler takes over at once.
    is_audited
        Whether the draws are those of the target, so that an audit can compare them with it.
    shows_own_progress
        Whether the driver's progress bar is hidden.
    """

    name: str
    state_type: type[State]
    weighs_modes: ClassVar[bool] = False
    weighs_unit_modes: ClassVar[bool] = False
    covers_missed_mass: ClassVar[bool] = False
    is_audited: ClassVar[bool] = True
    shows_own_progress: ClassVar[bool] = False
    context: SamplingContext

    def __init__(self, context: SamplingContext) -> None:
        self.context = context

    @classmethod
    def check_support(cls, target: ModelTarget) -> None:
        """Raise `UnsupportedModelError` if the sampler cannot sample `target`."""
        return None

    def initialize_state(self, rng: np.random.Generator) -> State:
        """Return the state before any warm-up."""

    def draw_block(self, state: State, request: BlockRequest) -> Transition[State]:
        """Advance all chains. A step of the warm-up returns no block."""

    def adapt_state(
        self, state: State, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[State] | None:
        """Return how to continue from draws that have not converged, or None to stop."""
        return None

    def build_extra_groups(self) -> Mapping[str, xr.Dataset]:
        """Return any further groups for the result."""
        return {}


def estimate_additional_draws(draw_count: int, diagnostics: Diagnostics) -> int:
    """Return the further draws that each chain needs. R-hat's excess falls as 1 / length."""
    ess_factor = 1.1 * MIN_ESS / max(diagnostics.ess, 1)
    r_hat_factor = (diagnostics.r_hat.value - 1) / (MAX_R_HAT - 1)
    return ceil(draw_count * (np.clip(max(ess_factor, r_hat_factor), 1.2, 3) - 1))


def require_gradient(method: str, target: ModelTarget) -> None:
    """Raise `UnsupportedModelError` unless `target` is differentiable."""
    if target.is_differentiable:
        return
    reason = "the model's gradient is undefined or NaN"
    if target.problem and (failure := target.problem.simulator.trace_failure_reason):
        reason = f"the simulator is a black box ({failure})"
    raise UnsupportedModelError(f'method="{method}" needs a gradient, but {reason}')


def require_dimension(method: str, dimension: int, max_dimension: int) -> None:
    """Raise `UnsupportedModelError` if `dimension` exceeds `max_dimension`."""
    if dimension > max_dimension:
        raise UnsupportedModelError(
            f'method="{method}" takes at most {max_dimension} unknowns, but the model has '
            f'{dimension:,}; use method="auto"'
        )


def require_untransformed(method: str, target: ModelTarget) -> None:
    """Raise `UnsupportedModelError` if the modes do not describe all of `target`'s coordinates."""
    if target.standardization or target.horseshoe:
        raise UnsupportedModelError(
            f'method="{method}" does not support sampled aleatory values; use method="auto"'
        )
