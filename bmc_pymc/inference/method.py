"""Resolve the `method` of `sample`, and refuse keywords that it cannot honor."""

from typing import Literal, get_args

import pymc as pm

from bmc_pymc.core.errors import format_items
from bmc_pymc.inference.cut.sampler import CutSampler
from bmc_pymc.inference.samplers.collapsed import CollapsedSampler
from bmc_pymc.inference.samplers.dram import DramSampler
from bmc_pymc.inference.samplers.gibbs import GibbsSampler
from bmc_pymc.inference.samplers.independence import IndependenceSampler
from bmc_pymc.inference.samplers.nuts import NutsSampler
from bmc_pymc.inference.samplers.protocol import Sampler
from bmc_pymc.inference.samplers.pymc_steps import MetropolisStepSampler, PymcSampler
from bmc_pymc.inference.samplers.smc import SmcSampler
from bmc_pymc.inference.samplers.split_hmc import SplitHmcSampler
from bmc_pymc.inference.samplers.surrogate_transition import SurrogateSampler
from bmc_pymc.inference.samplers.tabulated import TabulatedSampler
from bmc_pymc.inference.samplers.tempering import TemperingSampler
from bmc_pymc.inference.settings import SamplingSettings

type Method = Literal[
    "auto", "nuts", "hmc", "independence", "collapsed", "tabulated", "tempering", "dram", "gibbs",
    "surrogate", "smc", "metropolis", "pymc", "cut",
]  # fmt: skip

SAMPLER_CLASSES: tuple[type[Sampler], ...] = (
    NutsSampler,
    SplitHmcSampler,
    IndependenceSampler,
    CollapsedSampler,
    TabulatedSampler,
    TemperingSampler,
    DramSampler,
    GibbsSampler,
    SurrogateSampler,
    SmcSampler,
    MetropolisStepSampler,
    PymcSampler,
    CutSampler,
)


def resolve_method(
    method: Method | type[Sampler], model: pm.Model, settings: SamplingSettings
) -> type[Sampler] | None:
    """Return the sampler that the arguments determine, or None if the mode search will decide."""
    sampler_class = _find_sampler_class(method)
    # `nuts_options` holds `target_accept` and `max_treedepth`, if given. If the user gave a keyword
    # that only `pm.sample` implements, `pymc_options` holds it and those two instead.
    keywords = [*settings.pymc_options, *settings.nuts_options]
    if settings.cut_names:
        if sampler_class not in (None, CutSampler) or keywords:
            raise ValueError(
                "the cut has a sampler of its own, and takes no "
                f"{format_items(keywords or ['method'])}"
            )
        return CutSampler
    if sampler_class is CutSampler:
        raise ValueError('method="cut" needs the names of the cut variables in `cut`')

    step = settings.pymc_options.get("step")
    if step is not None and sampler_class not in (None, PymcSampler):
        raise ValueError(f'give either `step` or method="{method}", not both')
    if sampler_class is None and (settings.pymc_options or model.discrete_value_vars):
        sampler_class = MetropolisStepSampler if step is pm.Metropolis else PymcSampler
    if sampler_class is NutsSampler and settings.pymc_options and not model.discrete_value_vars:
        sampler_class = PymcSampler
    if sampler_class is None:
        return None
    if issubclass(sampler_class, PymcSampler):
        if settings.is_checkpointed:
            cause = (
                format_items(settings.pymc_options)
                if settings.pymc_options
                else "this model or method"
            )
            raise ValueError(f"a checkpoint cannot hold a run of pm.sample, which {cause} needs")
    elif model.discrete_value_vars:
        raise ValueError(
            f'method="{sampler_class.name}" needs continuous variables; use method="auto"'
        )
    elif keywords and sampler_class is not NutsSampler:
        raise TypeError(f'method="{sampler_class.name}" does not take {format_items(keywords)}')
    return sampler_class


def _find_sampler_class(method: Method | type[Sampler]) -> type[Sampler] | None:
    if isinstance(method, type) and Sampler in method.__mro__:
        return method
    if method == "auto":
        return None
    for sampler_class in SAMPLER_CLASSES:
        if sampler_class.name == method:
            return sampler_class
    raise ValueError(
        f"method is {method!r}, but must be one of "
        f"{format_items(get_args(Method.__value__))}, or a "
        "subclass of bmc.protocols.Sampler"
    )
