"""Sampling by `pm.sample`, for discrete variables, step methods and keywords that only it has."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr

from bmc_pymc.inference.convergence import MIN_ESS, Diagnostics
from bmc_pymc.inference.draws import Arrays, Draws
from bmc_pymc.inference.samplers.protocol import (
    Block,
    BlockRequest,
    Sampler,
    SamplerState,
    SamplingContext,
    Transition,
)
from bmc_pymc.inference.samplers.pymc_processes import sample_without_forking
from bmc_pymc.inference.targets.protocol import ParameterLayout, VariableValues

DEFAULT_DRAW_COUNT = 2_500
DEFAULT_WARMUP_COUNT = 1_000
# The maximum number of draws of each chain in a repeated run.
MAX_DRAW_COUNT = 80_000
# A repeated run aims at `TARGET_ESS`, and multiplies its draws by a factor in `DRAW_GROWTH_RANGE`.
TARGET_ESS = 1.5 * MIN_ESS
DRAW_GROWTH_RANGE = (2, 8)
# The initial step of `pm.Metropolis`, in conditional standard deviations. Tuning adjusts it.
INITIAL_METROPOLIS_SCALE = 2.0
# The number of standardized draws from which the sd of each unit's aleatory value is estimated.
UNIT_SPREAD_DRAW_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class PymcState(SamplerState):
    """`initial_values` are each chain's value variables by name. If empty, PyMC selects them."""

    initial_values: list[Arrays]


class PymcSampler(Sampler[PymcState]):
    """Runs `pm.sample` from the search's modes, and repeats it with more draws if needed."""

    name = "pymc"
    state_type = PymcState
    shows_own_progress = True

    def __init__(self, context: SamplingContext) -> None:
        self.context = context
        self._options: dict[str, Any] = {"nuts_sampler": "pymc", **context.settings.pymc_options}
        self._options |= context.settings.nuts_options
        if context.settings.process_context is not None:
            self._options["mp_ctx"] = context.settings.process_context
        self._has_step_instance = not isinstance(self._options.get("step"), type | None)
        self._warmup_groups: dict[str, xr.Dataset] = {}

    def _configure_compilation(self) -> AbstractContextManager[Any]:
        """Return a context that disables fastmath, unless the user passed a step instance.

        With fastmath, PyTensor's code can round differently after a compile and a cache hit. A step
        that the user instantiated is already compiled, so workers must use the same flags.
        """
        if self._has_step_instance:
            return nullcontext()
        return pytensor.config.change_flags(numba__fastmath=False)

    def create_step(self, rng: np.random.Generator) -> Any:
        """Return the argument `step` of `pm.sample`."""
        step = self._options.get("step")
        return step(model=self.context.model) if isinstance(step, type) else step

    def initialize_state(self, rng: np.random.Generator) -> PymcState:
        settings = self.context.settings
        initial_values = []
        if (search := self.context.search_result) and "initvals" not in self._options:
            values = search.target.to_model_values(search.draw_initial_points(settings.chains, rng))
            initial_values = [
                {variable.name: array[chain] for variable, array in values.items()}
                for chain in range(settings.chains)
            ]
        with self._configure_compilation():
            self._step = self.create_step(rng)
        warmup_count = DEFAULT_WARMUP_COUNT if settings.tune is None else settings.tune
        return PymcState(
            draw_count=settings.draws or DEFAULT_DRAW_COUNT,
            warmup_count=warmup_count,
            attrs={"tuning_steps": warmup_count, "step_methods": _format_step_names(self._step)},
            initial_values=initial_values,
        )

    def draw_block(self, state: PymcState, request: BlockRequest) -> Transition[PymcState]:
        trace = self._run_pymc(state, request.rng)
        group_names = ("posterior", "unconstrained_posterior")
        groups = [trace[name] for name in group_names if name in trace.children]
        arrays = {name: array.values for group in groups for name, array in group.data_vars.items()}
        stats = {
            str(name): array.mean(array.dims[2:]).values if array.ndim > 2 else array.values
            for name, array in trace.sample_stats.data_vars.items()
        }
        self._warmup_groups = {
            name: group.to_dataset()
            for name, group in trace.children.items()
            if name.startswith("warmup_")
        }
        # The shared variables come first, in the target's order.
        search = self.context.search_result
        order = list(search.target.layout.shapes) if search else []
        variables = sorted(
            self.context.model.value_vars,
            key=lambda v: order.index(v) if v in order else len(order),
        )
        layout = ParameterLayout({v: arrays[v.name].shape[2:] for v in variables}, 0)
        chain_count = self.context.settings.chains
        values = {variable: np.concatenate(arrays[variable.name]) for variable in variables}
        points = layout.join_values(values, chain_count * state.draw_count)

        def to_model_values(points: np.ndarray) -> VariableValues:
            return {v: array.astype(v.dtype) for v, array in layout.split_points(points).items()}

        last_values = [
            {v.name: arrays[v.name][i, -1] for v in variables} for i in range(chain_count)
        ]
        block = Block(points.reshape(chain_count, state.draw_count, -1), stats, to_model_values)
        return Transition(replace(state, initial_values=last_values), block)

    def _run_pymc(self, state: PymcState, rng: np.random.Generator) -> xr.DataTree:
        settings = self.context.settings
        options = self._options | {"step": self._step}
        uses_step_methods = options["nuts_sampler"] == "pymc"
        # External NUTS samplers take one starting point for all chains.
        if state.initial_values:
            options["initvals"] = (
                state.initial_values if uses_step_methods else state.initial_values[0]
            )
        sample = (
            sample_without_forking if uses_step_methods and "mp_ctx" not in options else pm.sample
        )
        with self._configure_compilation():
            trace = sample(
                draws=state.draw_count,
                tune=state.warmup_count,
                chains=settings.chains,
                cores=settings.cores,
                model=self.context.model,
                random_seed=int(rng.integers(2**62)),
                progressbar=settings.shows_progress,
                quiet=not settings.shows_progress,
                compute_convergence_checks=False,
                idata_kwargs={"include_transformed": True},
                **options,
            )
        # `pm.sample` catches Ctrl-C, and returns the draws that it has.
        sizes = trace.posterior.sizes
        if (sizes["chain"], sizes["draw"]) != (settings.chains, state.draw_count):
            raise KeyboardInterrupt
        return trace

    def adapt_state(
        self, state: PymcState, draws: Draws, diagnostics: Diagnostics, rng: np.random.Generator
    ) -> Transition[PymcState] | None:
        if (
            state.draw_count >= MAX_DRAW_COUNT
            or diagnostics.has_mixed
            or diagnostics.diagnostic_message
        ):
            return None
        growth_factor = int(np.clip(TARGET_ESS / max(diagnostics.ess, 1), *DRAW_GROWTH_RANGE))
        draw_count = min(MAX_DRAW_COUNT, state.draw_count * growth_factor)
        return Transition(replace(state, draw_count=draw_count), retained_draws="none")

    def build_extra_groups(self) -> Mapping[str, xr.Dataset]:
        return self._warmup_groups


class MetropolisStepSampler(PymcSampler):
    """`pm.Metropolis`, with its proposal scaled at the mode, since it tunes too slowly alone."""

    name = "metropolis"

    def create_step(self, rng: np.random.Generator) -> Any:
        model = self.context.model
        if self.context.search_result is None:
            return pm.Metropolis(model=model)
        target = self.context.target
        mode = self.context.modes[0]
        conditional_sds = 1 / np.linalg.norm(np.linalg.inv(mode.covariance_factor), axis=0)
        scales = target.layout.split_points(conditional_sds[None])
        if target.standardization:
            points = np.repeat(
                target.layout.pad_points(mode.point[None]), UNIT_SPREAD_DRAW_COUNT, axis=0
            )
            unit_points = points[:, target.shared_dimension :]
            unit_points[:] = rng.standard_normal(unit_points.shape)
            values = target.to_model_values(points)
            scales |= {v: values[v].std(axis=0) for v in target.standardization.values}
        proposal_scales = np.concatenate([np.ravel(scales[v]) for v in model.value_vars])
        return pm.Metropolis(
            model.value_vars,
            S=proposal_scales,
            scaling=INITIAL_METROPOLIS_SCALE,
            blocked=True,
            model=model,
        )


def _format_step_names(step: Any) -> str:
    steps = step if isinstance(step, list | tuple) else getattr(step, "methods", [step])
    names = (
        getattr(method, "name", type(method).__name__.lower())
        for method in steps
        if method is not None
    )
    return ", ".join(dict.fromkeys(names)) or "automatic"
