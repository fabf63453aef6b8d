"""Bayesian calibration of computer models, on PyMC and ArviZ."""

from importlib.metadata import version

# This import must precede any import of PyTensor.
from bmc_pymc.core import compile_directory  # noqa: F401

# isort: split
from bmc_pymc import protocols
from bmc_pymc.analysis.checks.api import check
from bmc_pymc.analysis.design.ranking import rank_experiments
from bmc_pymc.analysis.margins.limits import tolerance_limit, variance_split
from bmc_pymc.analysis.margins.probabilities import exceedance, pbox
from bmc_pymc.analysis.margins.propagate import propagate
from bmc_pymc.analysis.margins.wilks import wilks_sample_size
from bmc_pymc.analysis.prediction.predict import predict
from bmc_pymc.analysis.prediction.simulate import simulate
from bmc_pymc.analysis.sensitivity.sobol import sobol
from bmc_pymc.analysis.validation.area_metric import area_metric
from bmc_pymc.analysis.validation.validation import compare, validate
from bmc_pymc.core.errors import ConvergenceWarning, SimulatorError
from bmc_pymc.declarations.censoring import Censoring
from bmc_pymc.declarations.discrepancy import Discrepancy
from bmc_pymc.declarations.likelihood import Likelihood
from bmc_pymc.declarations.noise import Noise
from bmc_pymc.declarations.nuisance import Horseshoe, Moment, Nuisance
from bmc_pymc.declarations.roles import Aleatory
from bmc_pymc.emulation.campaign import run_design
from bmc_pymc.emulation.emulator import Emulator
from bmc_pymc.inference.api import sample
from bmc_pymc.inference.samplers.dram_step import DRAM
from bmc_pymc.inference.storage import load, save
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.factories import (
    aleatory_model,
    calibration_model,
    epistemic_model,
    kennedy_ohagan_model,
)
from bmc_pymc.reporting import plots
from bmc_pymc.reporting.report import report
from bmc_pymc.simulators.external import ExternalSimulator
from bmc_pymc.simulators.implicit import find_root
from bmc_pymc.simulators.ode.api import solve_ode

__version__ = version("bmc_pymc")
__all__ = [
    "DRAM",
    "Aleatory",
    "CalibrationModel",
    "Censoring",
    "ConvergenceWarning",
    "Discrepancy",
    "Emulator",
    "ExternalSimulator",
    "Horseshoe",
    "Likelihood",
    "Moment",
    "Noise",
    "Nuisance",
    "SimulatorError",
    "aleatory_model",
    "area_metric",
    "calibration_model",
    "check",
    "compare",
    "epistemic_model",
    "exceedance",
    "find_root",
    "kennedy_ohagan_model",
    "load",
    "pbox",
    "plots",
    "predict",
    "propagate",
    "protocols",
    "rank_experiments",
    "report",
    "run_design",
    "sample",
    "save",
    "simulate",
    "sobol",
    "solve_ode",
    "tolerance_limit",
    "validate",
    "variance_split",
    "wilks_sample_size",
]
