"""`SearchResult`: the modes of a posterior, and the target that the samplers should use."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.unit_modes import UnitModes
from bmc_pymc.inference.targets.linearization import Linearization
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.inference.targets.periodic import wrap_angles
from bmc_pymc.inference.targets.piecewise import PiecewiseTarget

# Modes with less than this fraction of the largest one's mass need not be visited by every chain.
MIN_VISITED_MASS_RATIO = 0.005
# The number of times that each chain must move between modes. It is two round trips, so that a
# chain that only left its initial mode does not count as mixing.
MIN_MODE_SWITCH_COUNT = 4
# The fraction of the mass from which a mode must hold at least one draw. 400 effective draws miss
# such a mode with a probability of 0.0003.
MIN_REQUIRED_MASS_FRACTION = 0.02
# The spread of initial points, in posterior standard deviations. It shrinks until they are valid.
INITIAL_SPREADS = (*(1.5 * 0.8 ** np.arange(40)), 0.0)
# A valid initial point's log density is below its mode's by less than a constant plus a term for
# each dimension. At the largest spread, a normal log density falls by 1.1 for each dimension.
MAX_INITIAL_LOGP_DROP = 20
MAX_INITIAL_LOGP_DROP_PER_DIMENSION = 4


@dataclass(frozen=True)
class UnitFit:
    """The fit of every unit's aleatory values at one `mode` of the shared coordinates."""

    mode: LaplaceApproximation
    linearization: Linearization
    unit_modes: UnitModes


@dataclass(frozen=True)
class SearchRecord:
    """What a search found, as arrays that a checkpoint stores.

    Attributes
    ----------
    modes
        The modes with non-negligible mass, over the shared coordinates, with the largest first.
    linearization
        The linearization at the first mode, if the target standardizes aleatory values.
    unit_modes
        The units' modes at the first mode. Set if, at any mode, the readings of some unit fit
        several separate aleatory values.
    start_count
        The number of maximizations that started from draws of the prior.
    unfound_mass
        The search's estimate of the fraction of the posterior's mass that it has not found.
    unit_fits
        The fit at each mode, if the target standardizes aleatory values and has several modes.
    """

    modes: list[LaplaceApproximation]
    linearization: Linearization | None = None
    unit_modes: UnitModes | None = None
    start_count: int = 0
    unfound_mass: float = 0.0
    unit_fits: list[UnitFit] = field(default_factory=list)


@dataclass(frozen=True)
class SearchResult:
    """A target whose transforms are fitted at its largest mode, and what the search found."""

    target: ModelTarget
    modes: list[LaplaceApproximation]
    unit_modes: UnitModes | None = None
    start_count: int = 0
    unfound_mass: float = 0.0
    unit_fits: list[UnitFit] = field(default_factory=list)

    @classmethod
    def from_record(cls, target: ModelTarget, record: SearchRecord) -> Self:
        """Fit the transforms of the target that was searched."""
        modes = record.modes
        unit_fits = record.unit_fits
        if target.is_periodic.any():
            center = modes[0].point
            target = replace(target, window_center=center)

            def wrap_mode(mode: LaplaceApproximation) -> LaplaceApproximation:
                return replace(mode, point=wrap_angles(mode.point, center, target.is_periodic))

            modes = [wrap_mode(mode) for mode in modes]
            unit_fits = [replace(fit, mode=wrap_mode(fit.mode)) for fit in unit_fits]
        if record.linearization is not None:
            target = target.with_linearization(record.linearization)
        if target.horseshoe:
            horseshoe, modes = target.horseshoe.fit_to_modes(modes)
            target = replace(target, horseshoe=horseshoe)
            unit_fits = []  # Their modes are in the coordinates of the search.
        return cls(
            target, modes, record.unit_modes, record.start_count, record.unfound_mass, unit_fits
        )

    @cached_property
    def piecewise_target(self) -> PiecewiseTarget:
        """The target with each mode's own linearization. Without `unit_fits`, it has one cell."""
        if not self.unit_fits:
            return PiecewiseTarget(self.modes[:1], [self.target])
        return PiecewiseTarget(
            [fit.mode for fit in self.unit_fits],
            [self.target.with_linearization(fit.linearization) for fit in self.unit_fits],
        )

    def draw_initial_points(
        self, point_count: int, rng: np.random.Generator, is_piecewise: bool = False
    ) -> np.ndarray:
        """Return valid points that are overdispersed around each of the modes in turn.

        They are points of `piecewise_target` if `is_piecewise`, and otherwise of `target`.
        """
        target = self.target
        compute_logp = self.piecewise_target.compute_logp if is_piecewise else target.compute_logp
        shared = slice(target.shared_dimension)
        max_drop = MAX_INITIAL_LOGP_DROP + MAX_INITIAL_LOGP_DROP_PER_DIMENSION * target.dimension
        points = np.empty((point_count, target.dimension))
        for index in range(point_count):
            mode = self.modes[index % len(self.modes)]
            center = target.layout.pad_points(mode.point[None])
            min_logp = compute_logp(center)[0] - max_drop
            for spread in INITIAL_SPREADS:
                offset = rng.standard_normal(target.dimension) * spread
                offset[shared] = mode.covariance_factor @ offset[shared]
                points[index] = center[0] + offset
                if compute_logp(points[index : index + 1])[0] > min_logp:
                    break
        return points

    def diagnose_mode_mixing(self, points: np.ndarray) -> str:
        """Return a message unless chains over (chain, draw, coordinate) moved among the modes."""
        modes = self.modes
        if len(modes) > 1 and (horseshoe := self.target.horseshoe):
            modes = list(horseshoe.search_modes)
            points = np.array([horseshoe.to_search_coordinates(chain) for chain in points])
        min_log_mass = modes[0].log_mass + np.log(MIN_VISITED_MASS_RATIO)
        modes = [mode for mode in modes if mode.log_mass > min_log_mass]
        if len(modes) < 2:
            return ""
        visit_counts = np.zeros(len(modes), dtype=int)
        for chain in points:
            nearest_modes = np.argmin([mode.compute_distance(chain) for mode in modes], axis=0)
            visit_counts += np.bincount(nearest_modes, minlength=len(modes))
            if np.count_nonzero(np.diff(nearest_modes)) < MIN_MODE_SWITCH_COUNT:
                return (
                    f"the posterior has {len(modes)} separate modes that the chains did not move "
                    "between, so their weights are unknown"
                )
        return diagnose_unvisited_modes(modes, visit_counts)

    def diagnose_group_modes(self) -> str:
        """Return a message if all units of an outer group have several modes.

        The group as a whole could then be at another mode, and no sampler makes such a move.
        """
        problem = self.target.problem
        if self.unit_modes is None or problem is None or not problem.roles.score_names:
            return ""
        level = problem.roles.levels[-2]
        is_unimodal = self.unit_modes.mode_counts == 1
        if np.bincount(problem.table.get_group_index(level), is_unimodal).all():
            return ""
        return f"the readings of one {level} fit several separate aleatory values"

    def diagnose_unit_modes(self) -> str:
        """Return a message if a unit has several modes, which most samplers cannot move between."""
        problem = self.target.problem
        if self.unit_modes is None or problem is None:
            return ""
        return f"the readings of one {problem.unit_dim} fit several separate aleatory values"


def diagnose_unvisited_modes(modes: list[LaplaceApproximation], visit_counts: np.ndarray) -> str:
    """Return a message if a mode with substantial mass is the nearest mode of no draw."""
    mass_fractions = softmax([mode.log_mass for mode in modes])
    is_missed = (visit_counts == 0) & (mass_fractions >= MIN_REQUIRED_MASS_FRACTION)
    if not is_missed.any():
        return ""
    return (
        f"no draw is in {is_missed.sum()} of the posterior's {len(modes)} separate modes, with "
        f"about {mass_fractions[is_missed].sum():.0%} of its mass"
    )
