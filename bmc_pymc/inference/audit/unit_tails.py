"""The audit of the tails of each unit's aleatory values, for a black box.

A unit is an experiment, or a row if aleatory values vary by row. Where a simulator saturates, a
unit's likelihood has a plateau, which can hold much of the mass although it is far below the peak.
The samplers of a black box propose from approximations at the peak, so they may never reach it.

A *probe* is a posterior draw in which one aleatory value `x` is replaced by a uniform value `t`.
For any normalized density `r`, the expectation of `p(t) r(x) / p(x)` over the draws is the
marginal density at `t`, where `p` is the joint density at the draw's other values.
"""

import numpy as np
from scipy.stats import norm

from bmc_pymc.inference.audit.regions import REGION_SIGNIFICANCE
from bmc_pymc.inference.draws import Draws
from bmc_pymc.inference.samplers.unit_conditionals import UnitConditionals, UnitMaps
from bmc_pymc.inference.search.result import SearchResult
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of units that are audited. The time of the audit is quadratic in that number.
MAX_UNIT_COUNT = 100
# The number of simulator runs for each aleatory parameter. One run gives a probe of every unit.
PROBE_COUNT = 32
# The probes are evenly spaced within this many sds of the mean of all units' draws. The search for
# each unit's modes calls the simulator over about the same range.
PROBE_RANGE_SD_COUNT = 4.0
# The largest fraction of a tail's allowed mass that one probe can contribute. A probe just beyond
# the draws can have a large weight by chance, so a failure needs at least three probes.
MAX_PROBE_FRACTION = 0.4


def diagnose_unit_tails(
    search: SearchResult,
    draws: Draws,
    effective_size: float,
    reference_points: np.ndarray,
    rng: np.random.Generator,
) -> str:
    """Return a message if a unit has too much mass beyond all of its draws, or else "".

    `reference_points` are some of `draws` in random order, as points of `search.target`.
    """
    target = search.target
    if not _can_audit_units(search):
        return ""
    assert target.standardization is not None and target.problem is not None
    conditionals = UnitConditionals(search)
    unit_count = conditionals.unit_count
    points = np.resize(reference_points, (PROBE_COUNT, target.dimension))
    mixtures = conditionals.compute_mixtures(
        points[:, : target.dimension - conditionals.parameter_count * unit_count]
    )
    maps = mixtures.select_maps(np.zeros_like(mixtures.mode_counts))
    tail_count = 2 * conditionals.parameter_count * unit_count
    for parameter_index, variable in enumerate(target.standardization.unit_variables):
        values = draws.unit_values[variable.name].reshape(-1, unit_count)
        # The mass beyond the most extreme of n independent draws is exponential, with mean 1 / n.
        max_mass = np.log(tail_count / REGION_SIGNIFICANCE) / min(effective_size, len(values))
        spacing = 2 * PROBE_RANGE_SD_COUNT * values.std() / PROBE_COUNT
        offsets = np.arange(PROBE_COUNT) - PROBE_COUNT / 2 + rng.random()
        probe_values = values.mean() + spacing * offsets[:, None]
        is_in_tail = np.array([probe_values < values.min(0), probe_values > values.max(0)])
        densities = _estimate_densities(
            target, points, maps, parameter_index, probe_values, is_in_tail.any(axis=0)
        )
        masses = is_in_tail * spacing * densities
        capped_masses = masses.clip(max=MAX_PROBE_FRACTION * max_mass).sum(axis=1)
        if capped_masses.max() > max_mass:
            side, unit_index = np.unravel_index(capped_masses.argmax(), capped_masses.shape)
            mass = min(masses[side, :, unit_index].sum(), 1)
            table = target.problem.table
            label = table.experiments[unit_index] if table.experiment else unit_index
            return (
                f"importance sampling found about {mass:.0%} of the posterior's mass "
                f"{('below', 'above')[side]} all draws of "
                f"{target.model.values_to_rvs[variable].name} for "
                f"{table.experiment or 'row'} {label}"
            )
    return ""


def _can_audit_units(search: SearchResult) -> bool:
    """Return whether the target is a black box with few units, which all have a single mode."""
    target = search.target
    if not (target.is_black_box and target.problem and target.problem.sampled_names):
        return False
    has_one_mode = len(search.piecewise_target.targets) == 1 and search.unit_modes is None
    return has_one_mode and target.problem.table.unit_count <= MAX_UNIT_COUNT


@np.errstate(all="ignore")
def _estimate_densities(
    target: ModelTarget,
    points: np.ndarray,
    maps: UnitMaps,
    parameter_index: int,
    probe_values: np.ndarray,
    is_probed: np.ndarray,
) -> np.ndarray:
    """Return one parameter's marginal density at `probe_values`, over (probe, unit).

    `maps` standardizes the aleatory values at each of `points`. Only the estimates in the mask
    `is_probed` are valid, and only they cost simulator calls.
    """
    assert target.problem is not None
    probe_count, parameter_count, unit_count = maps.center.shape
    leading_points, standardized = np.split(points, [-parameter_count * unit_count], axis=1)
    standardized = standardized.reshape(maps.center.shape)
    values = maps.to_values(standardized).reshape(maps.center.shape)[:, parameter_index]
    # These are the slopes of the standardized values in the parameter. They give `r`, which is
    # the normal that the linearized simulator implies for the parameter, given all other values.
    slopes = maps.to_standardized(maps.center + np.eye(parameter_count)[:, [parameter_index]])
    inverse_sds = np.linalg.norm(slopes, axis=1)
    scores = (standardized * slopes).sum(axis=1) / inverse_sds
    log_densities = norm.logpdf(scores) + np.log(inverse_sds)
    steps = slopes * np.where(is_probed, probe_values - values, 0)[:, None]

    def move_units(is_moved: np.ndarray) -> np.ndarray:
        moved = np.where(is_moved, standardized + steps, standardized)
        return np.hstack([leading_points, moved.reshape(probe_count, -1)])

    outputs = target.run_simulator(points)
    probe_outputs = target.run_simulator(move_units(np.ones(unit_count, dtype=bool)))
    output_unit_indices = np.tile(target.problem.simulator.table.unit_index, len(target.runners))
    log_densities -= target.compute_logp(points, outputs)[:, None]
    for unit_index in range(unit_count):
        log_densities[:, unit_index] += target.compute_logp(
            move_units(np.arange(unit_count) == unit_index),
            np.where(output_unit_indices == unit_index, probe_outputs, outputs),
        )
    return np.nan_to_num(np.exp(log_densities), posinf=0)
