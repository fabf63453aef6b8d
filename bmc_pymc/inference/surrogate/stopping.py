"""`SearchEvidence`: whether the local searches so far rule out a mode that none has reached.

A *hit* is a search from a draw of the prior that has reached a given mode. A mode *with mass* has
at least the fraction `exploration._MIN_MASS_RATIO` of the posterior mass of the largest mode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from bmc_pymc.inference.surrogate.fit_quality import FitQuality

# This many searches find a basin that holds a fifth of the prior with a probability of 93%. A poor
# fit or several modes are not accepted before them.
THOROUGH_SEARCH_COUNT = 12
# This many searches find such a basin with a probability of 99.5%. They are needed if several
# maxima fit similarly and none fits well, because a much better fit may then exist elsewhere.
_IMPERFECT_FIT_SEARCH_COUNT = 24
# The number of searches that must reach each mode with mass, by the quality of the best fit.
_REQUIRED_HIT_COUNTS = {"good": 2, "fair": 3, "poor": 4}
# The further hits that each mode needs once a search has ended elsewhere, which shows that there
# are several maxima.
_EXTRA_HIT_COUNT = 2
# With several maxima, this limits the probability of having missed one of several modes with equal
# basins. It takes 5 hits if one mode is known, 9 for two, and 28 for six.
_MAX_MISS_PROBABILITY = 0.1
# The outputs are saturated if they change over the prior by less than this fraction of what their
# slopes at the best mode predict. They then level off or oscillate, and basins can be small.
_MIN_UNSATURATED_CHANGE_RATIO = 1 / 3
# The minimum number of hits with saturated outputs, even if the budget is used. If four parameter
# values give the same outputs, this many searches all reach the same one with a probability of 6%.
_MIN_SATURATED_HIT_COUNT = 3


@dataclass(frozen=True)
class SearchEvidence:
    """The results of the local searches.

    Attributes
    ----------
    search_count
        The number of searches from draws of the prior that have ended or stalled.
    hit_counts
        How many of them reached each mode with mass, with the largest mode first.
    quality
        The quality of the fit at the largest mode.
    has_similar_maximum
        Whether a maximum without mass also explains most of the readings. Distant parameter values
        then give similar outputs, as those of a rival mode would.
    has_unfinished_rival
        Whether a search was interrupted at a density that is comparable to the best mode's, or the
        budget did not allow the runs at that mode's symmetric images, which are the points that
        result from exchanging its parameter values or changing their signs.
    change_ratio
        The median, over the design, of the outputs' distance from those at the largest mode,
        divided by the distance that the slopes at that mode predict.
    """

    search_count: int
    hit_counts: Sequence[int]
    quality: FitQuality
    has_similar_maximum: bool
    has_unfinished_rival: bool
    change_ratio: float

    @property
    def _has_several_maxima(self) -> bool:
        return len(self.hit_counts) > 1 or self.hit_counts[0] < self.search_count

    @property
    def _min_search_count(self) -> int:
        has_several_modes = len(self.hit_counts) > 1
        if self.quality != "good" and (has_several_modes or self.has_similar_maximum):
            return _IMPERFECT_FIT_SEARCH_COUNT
        return THOROUGH_SEARCH_COUNT if self.quality == "poor" or has_several_modes else 0

    @property
    def is_sufficient(self) -> bool:
        """Whether the search can stop although the budget allows more runs."""
        mode_count = len(self.hit_counts)
        if self.has_unfinished_rival or self.search_count < self._min_search_count:
            return False
        required_count = _REQUIRED_HIT_COUNTS[self.quality]
        if not self._has_several_maxima:
            return self.hit_counts[0] >= required_count
        # This is the union bound on the probability that one of `mode_count + 1` modes has no hit.
        single_miss_probability = (mode_count / (mode_count + 1)) ** sum(self.hit_counts)
        return (
            min(self.hit_counts) >= required_count + _EXTRA_HIT_COUNT
            and (mode_count + 1) * single_miss_probability <= _MAX_MISS_PROBABILITY
        )

    def diagnose_search(self) -> str:
        """Return why a mode with mass may have been missed, or "" if the search is acceptable.

        Once the budget is used, less than `is_sufficient` is accepted for a single mode that fits
        well, unless there is a sign that distant parameter values can give the same outputs.
        """
        if self.is_sufficient:
            return ""
        if len(self.hit_counts) > 1:
            return (
                f"the search found {len(self.hit_counts)} modes with mass, and {self.search_count} "
                "local searches are too few to rule out others"
            )
        if self.has_unfinished_rival:
            return "the budget ended before the search had examined a possible further mode"
        if self.search_count == 1:
            return "the budget allowed only one local search, which cannot rule out other modes"
        hit_count = self.hit_counts[0]
        is_saturated = self.change_ratio < _MIN_UNSATURATED_CHANGE_RATIO
        may_have_aliases = is_saturated and hit_count < _MIN_SATURATED_HIT_COUNT
        if self._has_several_maxima and (self.has_similar_maximum or may_have_aliases):
            return (
                f"the posterior has several maxima, and {self.search_count} local searches, of "
                f"which {hit_count} reached the best, are too few to rule out other modes"
            )
        has_several_searches = self.search_count > _REQUIRED_HIT_COUNTS[self.quality]
        if self.quality == "good" or (self.quality == "fair" and has_several_searches):
            return ""
        return (
            "the best fit leaves residuals that do not look like the noise, and "
            f"{self.search_count} local searches are too few to rule out a better fit"
        )
