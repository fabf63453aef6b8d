"""The figures of the report. Each function returns a matplotlib figure that notebooks display."""

from bmc_pymc.reporting.plots.canvas import Figure
from bmc_pymc.reporting.plots.decision import pbox, sobol, validation
from bmc_pymc.reporting.plots.design import ranking
from bmc_pymc.reporting.plots.emulation import emulator
from bmc_pymc.reporting.plots.model_error import discrepancy, nuisance
from bmc_pymc.reporting.plots.parameters import chains, experiments, pairs, posteriors
from bmc_pymc.reporting.plots.readings import fit, residuals

__all__ = [
    "Figure",
    "chains",
    "discrepancy",
    "emulator",
    "experiments",
    "fit",
    "nuisance",
    "pairs",
    "pbox",
    "posteriors",
    "ranking",
    "residuals",
    "sobol",
    "validation",
]
