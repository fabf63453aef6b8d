"""Scenarios of simulation-based calibration for samplers that need a particular model structure."""

import measure  # noqa: F401 (it adds the tests' modules to the path)
from scenarios import SHOT_COUNT, Scenario, simulate_line


class AffineScenario(Scenario):
    """A simulator that is affine in its parameters, so that aleatory values are integrated out."""

    def __str__(self):
        return f"affine, {super().__str__()}"

    @property
    def function(self):
        return simulate_line


class SingleReadingScenario(Scenario):
    """One reading for each experiment, as `method="tabulated"` requires."""

    def __str__(self):
        return f"single readings, {super().__str__()}"

    @property
    def table(self):
        return Scenario(self.role).table.iloc[:SHOT_COUNT]
