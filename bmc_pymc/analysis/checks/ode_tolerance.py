"""Test whether the tolerances of `solve_ode` affect a fit."""

import xarray as xr

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.inference.ode_error import measure_ode_error
from bmc_pymc.model.calibration import CalibrationModel


def check_ode_tolerance(model: CalibrationModel, idata: xr.DataTree) -> list[Finding]:
    """Return one finding, or none if the simulator does not call `solve_ode`.

    Its value is the sd, over posterior draws, of the solver's error in the log likelihood.
    """
    error = measure_ode_error(model, idata)
    if error is None:
        return []
    passed = error.is_negligible
    return [Finding.from_statistic("", error.sd, passed, error.description, error.remedy)]
