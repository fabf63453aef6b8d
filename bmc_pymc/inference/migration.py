"""Convert the finished work in a checkpoint of format 1 into a sampler's state and draws.

That format holds the result of each expensive step, and no sampler state. The names of a step's
arrays identify the sampler that wrote it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from math import ceil
from typing import Any

import numpy as np
from scipy.special import softmax

from bmc_pymc.inference.checkpoint.file import CheckpointFile
from bmc_pymc.inference.cut.sampler import INITIAL_SWEEP_COUNT, CutSampler, join_solutions
from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.driver import SamplerRun
from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.results import ResultBuilder
from bmc_pymc.inference.samplers.dram import DramSampler, DramUpdate
from bmc_pymc.inference.samplers.dram_kernel import DramKernel
from bmc_pymc.inference.samplers.gibbs import GibbsSampler
from bmc_pymc.inference.samplers.independence import Batch, IndependenceSampler, select_starts
from bmc_pymc.inference.samplers.metropolis import MetropolisSampler, MetropolisState
from bmc_pymc.inference.samplers.mixture import StudentTMixture, compute_effective_size
from bmc_pymc.inference.samplers.nuts import NutsSampler
from bmc_pymc.inference.samplers.protocol import Block, Sampler, SamplingContext, Transition
from bmc_pymc.inference.samplers.smc import Particles, SmcSampler
from bmc_pymc.inference.samplers.tempering import TemperingSampler
from bmc_pymc.inference.targets.bounds import Bounds, build_constrained_targets

type Converter = Callable[[Any, list[Arrays], np.random.Generator], Transition | None]

# Format 1 ran the Metropolis and tempering samplers in steps of this many sweeps.
_BLOCK_LENGTH = 100
_KERNEL_KEYS = ("root", "log_scale", "position", "total", "squares", "moves", "steps", "window")
# The effective number of stored points needed to fit the independence sampler's proposal. With
# fewer, that sampler's warm-up starts again.
_MIN_EFFECTIVE_SIZE = 20


def migrate_checkpoint(
    checkpoint: CheckpointFile,
    sampler_classes: Sequence[type[Sampler]],
    context: SamplingContext,
    result_builder: ResultBuilder,
) -> None:
    """Replace the checkpoint's steps by its search, and one step of the interrupted sampler."""
    steps = checkpoint.format_1_steps
    run = None
    transition = None
    for key, sampler_class, convert in _CONVERTERS:
        if key in steps[-1]:
            if sampler_class in sampler_classes:
                sampler = sampler_class(context)
                last_steps = list(takewhile(lambda step, key=key: key in step, steps[::-1]))[::-1]  # type: ignore[misc]
                transition = convert(sampler, last_steps, checkpoint.create_step_rng())
                run = SamplerRun(sampler, result_builder, checkpoint)
            break
    with checkpoint.migrate_steps(context.target):
        if run and transition:
            run.apply_transition(transition)


def _concatenate_steps(steps: list[Arrays], key: str, axis: int) -> np.ndarray:
    return np.concatenate([step[key] for step in steps], axis=axis)


def _convert_nuts(
    sampler: NutsSampler, steps: list[Arrays], rng: np.random.Generator
) -> Transition:
    state = sampler.initialize_state(rng)
    if any(step["points"].shape[2] < sampler.context.target.dimension for step in steps):
        return Transition(state)  # Format 1 omitted the aleatory values of a large model.
    if sampler.context.target.standardization:
        # NUTS rounds after the first used a new linearization, which format 1 did not store.
        selected = slice(state.draw_count)
    else:
        # All rounds sampled one target, so every step after the last divergence is valid.
        valid_steps = takewhile(lambda step: not step["diverging"].any(), steps[::-1])
        valid_count = sum(step["points"].shape[1] for step in valid_steps)
        state = replace(state, draw_count=max(state.draw_count, valid_count))
        selected = slice(-state.draw_count, None)
    stats = {
        key: _concatenate_steps(steps, key, 1)[:, selected] for key in steps[0].keys() - {"calls"}
    }
    points = stats.pop("points")
    return Transition(replace(state, points=points[:, -1]), Block(points, stats))


def _convert_independence(
    sampler: IndependenceSampler, steps: list[Arrays], rng: np.random.Generator
) -> Transition | None:
    """Return chains that use the stored points as proposals, or None to restart the warm-up.

    Each point has an importance weight, so the shuffled points are valid proposals.
    """
    settings = sampler.context.settings
    # The points of format 1 are in the coordinates of one of these targets.
    targets = build_constrained_targets(sampler.context.target)
    if len(targets) > 1 and len(steps) <= len(targets):
        return None  # Only one trial batch for each target exists, each in its own coordinates.
    # The proposal improved from step to step, so the earliest steps can lower the effective size.
    first_indices = range(len(targets) if len(targets) > 1 else 0, len(steps))
    first = max(
        first_indices,
        key=lambda i: compute_effective_size(_concatenate_steps(steps[i:], "weights", 0)),
    )
    batch = Batch(
        *(_concatenate_steps(steps[first:], key, 0) for key in ("points", "logp", "weights"))
    )
    effective_size = compute_effective_size(batch.log_weights)
    if effective_size < _MIN_EFFECTIVE_SIZE:
        return None
    best = [batch.logp.argmax()]
    target = min(
        targets, key=lambda t: abs(t.compute_logp(batch.points[best]) - batch.logp[best])[0]
    )
    points, log_jacobian = target.to_unconstrained(batch.points)
    is_valid = np.isfinite(batch.log_weights)
    batch = Batch(points, np.where(is_valid, batch.logp - log_jacobian, -np.inf), batch.log_weights)
    proposal = Proposal.from_modes(sampler.context.modes, Bounds.from_target(target.base))
    state = sampler.create_state(
        proposal.fit_points(points[is_valid], softmax(batch.log_weights[is_valid]), effective_size)
    )
    draw_count = min(len(batch.logp) // settings.chains, settings.draws or len(batch.logp))
    state = replace(
        state,
        draw_count=settings.draws or draw_count,
        warmup_count=0,
        efficiencies=[effective_size / len(batch.logp)],
        proposal_count=len(batch.logp),
    )
    order = rng.permutation(len(batch.logp))[: settings.chains * draw_count]
    shuffled = Batch(*(array[order] for array in batch))
    return sampler.run_chains(state, select_starts(batch, settings.chains, rng), shuffled, rng)


def _read_update(update: DramUpdate | None, step: Arrays, name: str) -> DramUpdate | None:
    if update is None or f"state {name} root" not in step:
        return update
    return replace(
        update, kernel=DramKernel(*(step[f"state {name} {key}"] for key in _KERNEL_KEYS))
    )


def _convert_dram(
    sampler: DramSampler, steps: list[Arrays], rng: np.random.Generator
) -> Transition:
    state = sampler.initialize_state(rng)
    mask = sampler.context.target.simulator_mask
    updates = [
        _read_update(update, steps[-1], "seen" if mask[update.coordinates[0]] else "unseen")
        or update
        for update in state.updates
    ]
    state = replace(
        state, points=steps[-1]["state points"], logp=steps[-1]["state logp"], updates=updates
    )
    return _convert_metropolis_draws(sampler, state, steps)


def _convert_gibbs(
    sampler: GibbsSampler, steps: list[Arrays], rng: np.random.Generator
) -> Transition:
    state = sampler.initialize_state(rng)
    last = steps[-1]
    chains = replace(
        state.chains,
        points=last["state points"],
        outputs=last["state outputs"],
        logp=last["state logp"],
        unit_step_sizes=last["state unit steps"],
        proposal=StudentTMixture(
            *(last[f"state proposal {k}"] for k in ("weights", "centres", "roots"))
        ),
        history=last["state history"],
        acceptance_sums=last["state jumps"],
        cached_update=_read_update(state.chains.cached_update, last, "unseen"),
        joint_update=_read_update(state.chains.joint_update, last, "shared"),
    )
    if ("state shared root" in last) != (chains.joint_update is not None):
        # The stored draws are dropped, because only a joint update has the statistic "accepted".
        steps = [step for step in steps if "points" not in step]
    return _convert_metropolis_draws(sampler, replace(state, chains=chains), steps)


def _convert_metropolis_draws(
    sampler: MetropolisSampler, state: MetropolisState, steps: list[Arrays]
) -> Transition:
    draw_steps = list(takewhile(lambda step: "points" in step, steps[::-1]))[::-1]
    warmup_count = _BLOCK_LENGTH * sum("points" not in step for step in steps)
    state = replace(
        state,
        warmup_count=max(0, state.warmup_count - warmup_count),
        sweep_count=_BLOCK_LENGTH * len(steps),
        attrs={"tuning_steps": state.initial_warmup_count, "thinning": 1},
    )
    dimension = sampler.context.target.dimension
    if not draw_steps or any(step["points"].shape[2] < dimension for step in draw_steps):
        return Transition(state)
    keys = [key for key in draw_steps[0] if key != "calls" and not key.startswith("state ")]
    stats = {key: _concatenate_steps(draw_steps, key, 0).swapaxes(0, 1) for key in keys}
    points = stats.pop("points")
    state = replace(state, draw_count=max(state.draw_count, points.shape[1]))
    return Transition(state, sampler.build_block(points, stats))


def _convert_smc(sampler: SmcSampler, steps: list[Arrays], rng: np.random.Generator) -> Transition:
    particle_count = len(steps[-1]["prior_logp"])
    chains = [
        Particles(
            points=step["tempered_posterior"],
            log_prior=step["prior_logp"],
            log_likelihood=step["likelihood_logp"],
            mixture=StudentTMixture(step["weights"], step["centres"], step["roots"]),
            inverse_temperature=float(step["beta"]),
            log_marginal_likelihood=float(step["log_marginal_likelihood"]),
            acceptance_rate=float(step["acc_rate"]),
        )
        for step in steps
        if len(step["prior_logp"]) == particle_count and (step["beta"] == 1 or step is steps[-1])
    ]
    return Transition(
        replace(sampler.initialize_state(rng), draw_count=particle_count, chains=chains)
    )


def _convert_tempering(
    sampler: TemperingSampler, steps: list[Arrays], rng: np.random.Generator
) -> Transition:
    """Return the stored draws. Format 1 omits the fitted mixture, so more draws need a warm-up."""
    state = sampler.initialize_state(rng)
    draw_steps = steps[sum(ceil(length / _BLOCK_LENGTH) for length in sampler.round_lengths) :]
    if not draw_steps:
        return Transition(state)
    records = _concatenate_steps(draw_steps, "draws", 1)
    state = replace(state, draw_count=max(state.draw_count, records.shape[1]))
    return sampler.record_draws(state, records)


def _convert_cut(sampler: CutSampler, steps: list[Arrays], rng: np.random.Generator) -> Transition:
    """Return the draws since the last restart.

    In format 1, each step with replicate chains began a run, with three times the previous sweeps.
    """
    state = sampler.initialize_state(rng)
    restarts = [i for i, step in enumerate(steps) if step.get("dispersed", np.zeros(0)).any()]
    if not restarts:
        return Transition(state)
    solutions = join_solutions(steps[restarts[-1] :])
    del solutions["calls"], solutions["valid"]
    is_replicate = solutions.pop("dispersed")
    chain_count = sampler.context.settings.chains
    count = min((~is_replicate).sum() // chain_count, state.draw_count) * chain_count
    if sampler.context.settings.tune is None:
        state = replace(state, sweep_count=INITIAL_SWEEP_COUNT * 3 ** (len(restarts) - 1))
    replicates = {key: array[is_replicate][:count] for key, array in solutions.items()}
    main = {key: array[~is_replicate][:count] for key, array in solutions.items()}
    return sampler.record_solutions(replace(state, replicates=replicates), main)


# A step belongs to the first sampler in this list whose key is among the names of its arrays.
_CONVERTERS: tuple[tuple[str, type[Sampler], Converter], ...] = (
    ("valid", CutSampler, _convert_cut),
    ("tempered_posterior", SmcSampler, _convert_smc),
    ("rejections", TemperingSampler, _convert_tempering),
    ("state outputs", GibbsSampler, _convert_gibbs),
    ("state points", DramSampler, _convert_dram),
    ("energy", NutsSampler, _convert_nuts),
    ("weights", IndependenceSampler, _convert_independence),
)
