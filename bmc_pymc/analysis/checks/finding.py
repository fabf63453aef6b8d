"""One row of the table that `check` returns."""

from dataclasses import dataclass

# The probability that a statistical check fails a correct model, over all of its findings.
SIGNIFICANCE_LEVEL = 0.01
# A smaller p-value is printed as this bound. The tests' null distributions are approximate in their
# far tails, and the size of the effect is then the better guide.
_MIN_PRINTED_P_VALUE = 1e-4


def format_p_value(p_value: float) -> str:
    """Return text such as `p = 0.03`, or `p < 0.0001`."""
    if p_value < _MIN_PRINTED_P_VALUE:
        return f"p < {_MIN_PRINTED_P_VALUE:g}"
    return f"p = {p_value:.2g}"


@dataclass(frozen=True)
class Finding:
    """The outcome of a check for one variable.

    `variable` is empty if the finding concerns the whole fit. `value` is the check's statistic, or
    NaN if there is none. `advice` explains the value and, after a failure, gives the remedy.
    """

    variable: str
    value: float
    passed: bool
    advice: str

    @classmethod
    def from_statistic(
        cls, variable: str, value: float, passed: bool, description: str, remedy: str
    ) -> Finding:
        """Create a finding whose advice is `description`, followed by `remedy` if it failed."""
        return cls(variable, value, passed, description if passed else f"{description} {remedy}")

    @classmethod
    def from_skip_reason(cls, reason: str) -> Finding:
        """Create the passing finding of a check that does not apply."""
        return cls("", float("nan"), True, reason)
