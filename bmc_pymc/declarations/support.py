"""The support of a scalar distribution, and an increasing map onto it from the real line."""

from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

# The largest magnitude of the log distance between a point and a bound. The distance then lies
# between about 1e-130 and 1e130, so its square and the square of its reciprocal are finite.
_MAX_LOG_DISTANCE = 300.0
# The largest log odds of a point between two bounds. Beyond it, the point would round to the upper
# bound, unless that bound is zero.
_MAX_LOG_ODDS = 35.0
# The largest magnitude of a value that has no bounds. The square of this magnitude is finite.
_MAX_MAGNITUDE = 1e130


@dataclass(frozen=True)
class Support:
    """An interval, in which a missing bound is None.

    The unconstrained value is the log odds between two bounds, the log distance above a lower
    bound, minus the log distance below an upper bound, or else the value itself.
    """

    lower: Variable | None
    upper: Variable | None

    def to_unconstrained(self, values: Variable) -> Variable:
        if self.lower is None:
            return values if self.upper is None else -pt.log(self.upper - values)
        log_distance = pt.log(values - self.lower)
        return log_distance if self.upper is None else log_distance - pt.log(self.upper - values)

    def to_constrained(self, unconstrained: Variable) -> Variable:
        if self.lower is None:
            return unconstrained if self.upper is None else self.upper - pt.exp(-unconstrained)
        if self.upper is None:
            return self.lower + pt.exp(unconstrained)
        # Measuring from the nearer bound keeps a rounded value within the interval.
        distance = (self.upper - self.lower) * pt.sigmoid(-pt.abs(unconstrained))
        from_lower = self.lower + (self.upper - self.lower) * pt.sigmoid(unconstrained)
        return pt.switch(unconstrained > 0, self.upper - distance, from_lower)

    def build_log_slope(self, unconstrained: Variable) -> Variable:
        """Return the logarithm of the derivative of `to_constrained`."""
        if self.lower is None:
            return pt.zeros_like(unconstrained) if self.upper is None else -unconstrained
        if self.upper is None:
            return unconstrained
        log_width = pt.log(self.upper - self.lower)
        return log_width - pt.softplus(unconstrained) - pt.softplus(-unconstrained)

    @property
    def unconstrained_limits(self) -> tuple[float, float]:
        """The range of the unconstrained values at which a density can be evaluated."""
        if self.lower is None and self.upper is None:
            return -_MAX_MAGNITUDE, _MAX_MAGNITUDE
        if self.lower is None or self.upper is None:
            return -_MAX_LOG_DISTANCE, _MAX_LOG_DISTANCE
        return -_MAX_LOG_DISTANCE, _MAX_LOG_ODDS
