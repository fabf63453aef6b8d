"""How much work the mode search may do, given the cost of one evaluation.

Each round evaluates the density at prior draws, maximizes it from some of them (the starts), and
runs line scans. A line scan varies one coordinate of a mode at a time, to find other maxima.
"""

from dataclasses import dataclass, replace
from typing import Self

from bmc_pymc.inference.targets.model_target import ModelTarget

# All times are estimated from the size of the model (`targets/cost.py`), and never measured.
# The first round may always take this long for each of its parts: the prior draws, the
# maximizations and the line scans.
FIRST_ROUND_SECONDS = 0.04
# Each part of the first round may take up to this long, if `FIRST_ROUND_SECONDS` is too short for
# `USUAL_PRIOR_DRAW_COUNT` draws or `USUAL_START_COUNT` starts.
MAX_FIRST_ROUND_SECONDS = 2.0
USUAL_PRIOR_DRAW_COUNT = 1_000
USUAL_START_COUNT = 24
# A maximization's work grows with the dimension, so the usual number of starts is limited to this
# number divided by the dimension.
USUAL_COORDINATE_COUNT = 300
# The search goes on this long while it keeps finding new maxima, even of negligible mass.
EXPLORATION_SECONDS = 0.7
# The search continues this long while modes of non-negligible posterior mass are unconfirmed, that
# is, reached from fewer than `catalog.CONFIRMATION_COUNT` starts.
MAX_SECONDS = 8.0
# The lower limit of `exploration_start_count` for a slow target, as a multiple of the first round's
# number of starts.
MIN_EXPLORATION_ROUND_COUNT = 2
# The lower limit of `max_start_count`, as a multiple of the first round's number of starts.
MIN_ROUND_COUNT = 10
# The prior draws in the first round for a black box. Its time is unknown, so its budget is fixed.
BLACK_BOX_PRIOR_DRAW_COUNT = 500
# The maximum number of prior draws in each later round, if the budget `is_slow_target`.
LATER_PRIOR_DRAW_COUNT = 128
# The starts in each round for a black box.
BLACK_BOX_START_COUNT = 12
# A black box's `max_start_count`, as a multiple of its starts in each round.
BLACK_BOX_ROUND_COUNT = 30
# The minimum number of starts in a round, for a target whose cost is known.
MIN_START_COUNT = 6
# The number of starts beyond which later rounds stop growing.
MAX_START_COUNT = 1_000
# The maximum number of prior draws in a later round.
MAX_PRIOR_DRAW_COUNT = 200_000
# The minimum and the maximum number of points on each scanned line.
SCAN_POINT_COUNT_RANGE = (24, 4_096)
# A maximization takes about this many iterations. Each evaluates a Hessian and `_TRIAL_STEP_COUNT`
# trial steps, and spends `_OVERHEAD_SECONDS` for each coordinate in the optimizer's own code.
TYPICAL_ITERATION_COUNT = 20
_TRIAL_STEP_COUNT = 13
_OVERHEAD_SECONDS = 6e-6


@dataclass(frozen=True)
class SearchBudget:
    """The work of one round, and the limits of the whole search.

    Attributes
    ----------
    prior_draw_count
        The number of prior draws at which the density is evaluated.
    start_count
        The number of those draws from which the density is maximized.
    scan_point_count
        The number of points on each line through a mode.
    exploration_start_count, max_start_count
        The starts of all rounds within `EXPLORATION_SECONDS` and within `MAX_SECONDS`. A start that
        needs more than `TYPICAL_ITERATION_COUNT` iterations counts several times.
    is_slow_target
        Whether evaluations are so slow that the rounds must not grow.
    """

    prior_draw_count: int
    start_count: int
    scan_point_count: int
    exploration_start_count: int
    max_start_count: int
    is_slow_target: bool

    @classmethod
    def from_target(cls, target: ModelTarget) -> Self:
        """Return the budget of the first round."""
        dimension = max(target.shared_dimension, 1)
        min_draw_count = 20 + 10 * dimension
        min_scan_count, max_scan_count = SCAN_POINT_COUNT_RANGE
        if target.has_unknown_cost:
            # With sampled aleatory values, one evaluation is one call for each experiment.
            start_count = BLACK_BOX_START_COUNT // (3 if target.standardization else 1)
            return cls(
                max(min_draw_count, BLACK_BOX_PRIOR_DRAW_COUNT),
                start_count,
                min_scan_count,
                MIN_EXPLORATION_ROUND_COUNT * start_count,
                BLACK_BOX_ROUND_COUNT * start_count,
                is_slow_target=True,
            )

        def count_affordable(seconds_each: float, minimum: int, usual: int) -> int:
            count = min(usual, MAX_FIRST_ROUND_SECONDS / seconds_each)
            return int(max(minimum, count, FIRST_ROUND_SECONDS / seconds_each))

        seconds = target.evaluation_seconds
        start_seconds = TYPICAL_ITERATION_COUNT * (
            (dimension + _TRIAL_STEP_COUNT) * seconds + dimension * _OVERHEAD_SECONDS
        )
        usual_start_count = min(USUAL_START_COUNT, USUAL_COORDINATE_COUNT // dimension)
        start_count = count_affordable(start_seconds, MIN_START_COUNT, usual_start_count)
        # Drawing and ranking a point takes about as long as the overhead of one coordinate.
        draw_seconds = seconds + _OVERHEAD_SECONDS / 2
        return cls(
            count_affordable(draw_seconds, min_draw_count, USUAL_PRIOR_DRAW_COUNT),
            start_count,
            min(count_affordable(dimension * draw_seconds, min_scan_count, 0), max_scan_count),
            max(
                int(EXPLORATION_SECONDS / start_seconds), MIN_EXPLORATION_ROUND_COUNT * start_count
            ),
            max(int(MAX_SECONDS / start_seconds), MIN_ROUND_COUNT * start_count),
            is_slow_target=start_count * start_seconds > MAX_FIRST_ROUND_SECONDS,
        )

    def plan_next_round(self) -> Self:
        """Return the budget of the next round."""
        if self.is_slow_target:
            return replace(
                self,
                prior_draw_count=min(self.prior_draw_count, LATER_PRIOR_DRAW_COUNT),
                scan_point_count=2 * SCAN_POINT_COUNT_RANGE[0],
            )
        if 2 * self.start_count > min(MAX_START_COUNT, self.max_start_count / 4):
            return self
        return replace(
            self,
            prior_draw_count=min(2 * self.prior_draw_count, MAX_PRIOR_DRAW_COUNT),
            start_count=2 * self.start_count,
        )
