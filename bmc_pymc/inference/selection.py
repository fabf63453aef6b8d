"""The rules by which `method="auto"` selects samplers."""

from collections.abc import Callable
from typing import NamedTuple

from bmc_pymc.inference.samplers.collapsed import CollapsedSampler
from bmc_pymc.inference.samplers.dram import DramSampler
from bmc_pymc.inference.samplers.gibbs import GibbsSampler
from bmc_pymc.inference.samplers.independence import IndependenceSampler
from bmc_pymc.inference.samplers.nuts import NutsSampler
from bmc_pymc.inference.samplers.protocol import Sampler, UnsupportedModelError
from bmc_pymc.inference.samplers.split_hmc import SplitHmcSampler
from bmc_pymc.inference.samplers.surrogate_transition import SurrogateSampler
from bmc_pymc.inference.samplers.tabulated import TabulatedSampler
from bmc_pymc.inference.samplers.tempering import TemperingSampler
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.sufficient_statistics import build_compressed_logp

# The number of sampled aleatory values from which split HMC is selected. It then converges at least
# twice as soon as NUTS, as `benchmarks/sampler_choice.py` measures.
MIN_SPLIT_HMC_UNIT_VALUE_COUNT = 1_000
# The minimum number of values of outer groups for split HMC, if no other aleatory value is sampled.
# They are then integrated out, or are nearly exact standard normals. With fewer groups, the
# posterior of the sd between groups is too skewed for split HMC.
MIN_SPLIT_HMC_GROUP_VALUE_COUNT = 30
# Up to this many unknowns, a fitted mixture is an efficient independence proposal.
MAX_MIXTURE_DIMENSION = 12
# The number of rows from which evaluations of the likelihood dominate the time of a run. The
# independence sampler needs a fifth as many evaluations as NUTS.
MIN_EXPENSIVE_ROW_COUNT = 100_000
# The nominal time of one evaluation from which the tabulated sampler is tried first, where it has
# support. Its own work for a draw takes about as long as the gradients of NUTS take at this time.
MIN_TABULATED_EVALUATION_SECONDS = 5e-5
# The maximum number of units at which surrogate transitions are selected. Each unit has a Gaussian
# process to fit, and their errors add up in one acceptance test.
MAX_SURROGATE_UNIT_COUNT = 100


class Rule(NamedTuple):
    """If `applies` returns true, the `samplers` are tried in order until one succeeds."""

    applies: Callable[[SearchResult], bool]
    samplers: tuple[type[Sampler], ...]


def _needs_unit_updates(search: SearchResult) -> bool:
    target = search.target
    return bool(search.unit_modes or (target.standardization and not target.is_differentiable))


def _is_unimodal_black_box_hierarchy(search: SearchResult) -> bool:
    target = search.target
    if not (target.is_black_box and target.standardization and target.problem):
        return False
    has_few_units = target.problem.table.unit_count <= MAX_SURROGATE_UNIT_COUNT
    return has_few_units and _has_one_mode(search) and search.unit_modes is None


def _has_no_gradient(search: SearchResult) -> bool:
    return not search.target.is_differentiable


def _has_mode_but_no_gradient(search: SearchResult) -> bool:
    return _has_no_gradient(search) and search.modes[0].has_converged


def _has_several_modes(search: SearchResult) -> bool:
    """Return whether there are several modes, and tempering can move between them.

    With sampled aleatory values, tempering needs a `UnitFit` at each mode.
    """
    has_unit_fits = bool(search.unit_fits) or not search.target.standardization
    is_supported = has_unit_fits and _is_supported(TemperingSampler, search.target)
    return len(search.modes) > 1 and is_supported


def _has_several_modes_in_few_dimensions(search: SearchResult) -> bool:
    return _has_several_modes(search) and search.target.dimension <= MAX_MIXTURE_DIMENSION


def _has_one_mode(search: SearchResult) -> bool:
    return len(search.modes) == 1 and search.modes[0].has_converged


def _has_many_unit_values(search: SearchResult) -> bool:
    target = search.target
    unit_value_count = target.dimension - target.shared_dimension
    min_count = MIN_SPLIT_HMC_UNIT_VALUE_COUNT
    if target.problem and not target.problem.sampled_names:
        # The scores of the outer groups count also if the target integrates them out.
        coordinates = target.model.coords
        dims = [target.model.named_vars_to_dims[name] for name in target.problem.roles.score_names]
        unit_value_count = sum(len(coordinates[level]) for (level,) in dims)
        min_count = MIN_SPLIT_HMC_GROUP_VALUE_COUNT
    has_many_values = unit_value_count >= min_count
    return has_many_values and _has_one_mode(search) and not target.horseshoe


def _has_integrated_levels_in_few_dimensions(search: SearchResult) -> bool:
    """Return whether a small, unimodal target has all levels of nested groups integrated out.

    With few outer groups, their mean and their sd form a funnel, in which NUTS diverges.
    """
    target = search.target
    has_outer_levels = bool(target.problem and target.problem.roles.score_names)
    is_small = target.dimension <= MAX_MIXTURE_DIMENSION
    return has_outer_levels and not target.standardization and is_small and _has_one_mode(search)


def _has_many_rows_and_few_unknowns(search: SearchResult) -> bool:
    """Return whether a small, unimodal model has many rows and no sufficient statistics."""
    target = search.target
    model = target.model
    return (
        isinstance(model, CalibrationModel)
        and len(model.problem.table) >= MIN_EXPENSIVE_ROW_COUNT
        and target.dimension <= MAX_MIXTURE_DIMENSION
        and not target.standardization
        and _has_one_mode(search)
        and build_compressed_logp(model) is None
    )


AUTO_RULES = (
    Rule(_is_unimodal_black_box_hierarchy, (SurrogateSampler, GibbsSampler)),
    Rule(_needs_unit_updates, (GibbsSampler,)),
    Rule(_has_mode_but_no_gradient, (IndependenceSampler, DramSampler)),
    Rule(_has_no_gradient, (DramSampler,)),
    Rule(_has_several_modes_in_few_dimensions, (IndependenceSampler, TemperingSampler)),
    Rule(_has_several_modes, (TemperingSampler,)),
    Rule(_has_many_unit_values, (SplitHmcSampler, NutsSampler, CollapsedSampler, TemperingSampler)),
    Rule(
        _has_integrated_levels_in_few_dimensions,
        (IndependenceSampler, NutsSampler, TemperingSampler),
    ),
    Rule(_has_many_rows_and_few_unknowns, (IndependenceSampler, NutsSampler)),
    Rule(
        lambda search: True,
        (NutsSampler, IndependenceSampler, CollapsedSampler, TabulatedSampler, TemperingSampler),
    ),
)


def select_samplers(search: SearchResult, starts_with_nuts: bool = False) -> list[type[Sampler]]:
    """Return the samplers of the first rule that applies, without those that lack support.

    An option of NUTS, such as `target_accept`, sets `starts_with_nuts`.
    """
    candidates = next(rule.samplers for rule in AUTO_RULES if rule.applies(search))
    if search.target.evaluation_seconds >= MIN_TABULATED_EVALUATION_SECONDS:
        candidates = tuple(dict.fromkeys([TabulatedSampler, *candidates]))
    if starts_with_nuts:
        fallbacks = () if search.target.horseshoe or SplitHmcSampler in candidates else candidates
        candidates = tuple(dict.fromkeys([NutsSampler, *fallbacks]))
    supported = [candidate for candidate in candidates if _is_supported(candidate, search.target)]
    if not supported:
        candidates[-1].check_support(search.target)
    return supported


def _is_supported(sampler_class: type[Sampler], target: ModelTarget) -> bool:
    try:
        sampler_class.check_support(target)
    except UnsupportedModelError:
        return False
    return True
