"""Validate the keywords of `sample`. Each one is honored or refused, and none is ignored."""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm

from bmc_pymc.core.errors import format_items
from bmc_pymc.core.signatures import get_parameters

NUTS_KEYWORDS = frozenset({"target_accept", "max_treedepth"})
# The keys of `idata_kwargs` that add a group to the result.
DENSITY_GROUPS = ("log_likelihood", "log_prior")
# Keywords of `pm.sample`, each with the value that describes what `sample` does anyway.
_NEUTRAL_VALUES = {
    "return_inferencedata": True,
    "discard_tuned_samples": True,
    "keep_warning_stat": False,
}
_REFUSED_KEYWORDS = {
    "return_inferencedata": "sample always returns a DataTree",
    "keep_warning_stat": "the result holds numeric statistics only",
    "trace": "the result is held in memory, and `checkpoint=` records a run as it goes",
}


@dataclass(frozen=True)
class SamplingSettings:
    """The user's settings for one run.

    Attributes
    ----------
    draws, tune
        The draws and warm-up iterations for each chain, or None where the sampler chooses.
    chains, cores
        The number of chains, and of threads or processes.
    can_extend
        Whether a run that has not converged may draw more than `draws`.
    is_checkpointed
        Whether blocks are saved, so that a sampler should keep them short.
    nuts_options
        Those of `NUTS_KEYWORDS` that were given.
    pymc_options
        Keywords that only `pm.sample` implements. If there are any, it runs the chains.
    density_groups
        For each of `DENSITY_GROUPS` to compute, its variables, or None for all.
    cut_names
        The variables of a cut.
    """

    draws: int | None = None
    tune: int | None = None
    chains: int = 4
    cores: int = 1
    can_extend: bool = True
    is_checkpointed: bool = False
    shows_progress: bool = False
    warns_if_unconverged: bool = True
    var_names: Collection[str] | None = None
    executor: Executor | None = None
    process_context: BaseContext | str | None = None
    nuts_options: Mapping[str, Any] = field(default_factory=dict)
    pymc_options: Mapping[str, Any] = field(default_factory=dict)
    density_groups: Mapping[str, list[str] | None] = field(default_factory=dict)
    cut_names: Sequence[str] = ()


def read_settings(
    keywords: Mapping[str, Any], executor: Executor | None, is_checkpointed: bool
) -> SamplingSettings:
    """Return the settings for the keywords of `pm.sample`. A value of None is the default."""
    options = {name: value for name, value in keywords.items() if value is not None}
    _require_known_keywords(options)
    for name, value in _NEUTRAL_VALUES.items():
        if options.get(name) is value:
            del options[name]
    for name in options.keys() & _REFUSED_KEYWORDS.keys():
        raise ValueError(f"{name}={options[name]!r} is not supported: {_REFUSED_KEYWORDS[name]}")

    draws = _pop_count(options, "draws", minimum=1)
    tune = _pop_count(options, "tune", minimum=0)
    chains = _pop_count(options, "chains", minimum=1) or 4
    cores = _pop_count(options, "cores", minimum=1) or min(4, os.process_cpu_count() or 1)
    is_quiet = options.pop("quiet", False)
    shows_progress = bool(options.pop("progressbar", True)) and not is_quiet
    warns_if_unconverged = bool(options.pop("compute_convergence_checks", True))
    var_names = options.pop("var_names", None)
    process_context = options.pop("mp_ctx", None)
    density_groups = _read_density_groups(options.pop("idata_kwargs", {}))

    nuts_options = {k: v for k, v in options.items() if k != "nuts"} | options.get("nuts", {})
    _validate_nuts_options(nuts_options)
    needs_pymc = not nuts_options.keys() <= NUTS_KEYWORDS
    return SamplingSettings(
        draws=draws,
        tune=tune,
        chains=chains,
        cores=cores,
        can_extend=draws is None,
        is_checkpointed=is_checkpointed,
        shows_progress=shows_progress,
        warns_if_unconverged=warns_if_unconverged,
        var_names=[var_names] if isinstance(var_names, str) else var_names,
        executor=executor,
        process_context=process_context,
        nuts_options={} if needs_pymc else nuts_options,
        pymc_options=options if needs_pymc else {},
        density_groups=density_groups,
    )


def read_seed(random_seed: Any) -> int | None:
    """Return any of PyMC's kinds of seed as one integer, which a result can record."""
    if random_seed is None:
        return None
    if isinstance(random_seed, int | np.integer):
        return int(random_seed)
    if isinstance(random_seed, np.random.RandomState):
        return int(random_seed.randint(2**31))
    return int(np.random.default_rng(random_seed).integers(2**62))


def read_max_calls(max_calls: Any) -> int | None:
    """Return the validated budget of simulator calls, or None if there is none."""
    return _pop_count({"max_calls": max_calls}, "max_calls", minimum=1)


def _require_known_keywords(options: Mapping[str, Any]) -> None:
    known = {*get_parameters(pm.sample, "sampler"), *NUTS_KEYWORDS, "nuts"} - {"kwargs"}
    known |= {step.name for step in pm.step_methods.STEP_METHODS}
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"neither sample nor pm.sample takes {format_items(unknown)}")


def _pop_count(options: dict[str, Any], name: str, minimum: int) -> int | None:
    count = options.pop(name, None)
    if count is not None and not (isinstance(count, int | np.integer) and count >= minimum):
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {count!r}")
    return None if count is None else int(count)


def _validate_nuts_options(options: dict[str, Any]) -> None:
    target_accept = options.get("target_accept", 0.8)
    if not (isinstance(target_accept, Real) and 0 < float(target_accept) < 1):
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}")
    _pop_count(dict(options), "max_treedepth", minimum=1)


def _read_density_groups(idata_kwargs: Mapping[str, Any]) -> dict[str, list[str] | None]:
    requested = {key: value for key, value in idata_kwargs.items() if value is not False}
    if unsupported := [key for key in requested if key not in DENSITY_GROUPS]:
        raise ValueError(
            f"idata_kwargs has {format_items(unsupported)}, but sample supports only "
            f"{format_items(DENSITY_GROUPS)}"
        )
    return {key: None if value is True else list(value) for key, value in requested.items()}
