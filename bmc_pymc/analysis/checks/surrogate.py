"""Report whether runs have confirmed the surrogate of a fit with `max_calls`."""

import xarray as xr

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.inference.surrogate.result import PROBLEM_ATTRIBUTE
from bmc_pymc.inference.surrogate.validation import MAX_ERROR


def check_surrogate(idata: xr.DataTree) -> list[Finding]:
    """Return one finding, whose value is `surrogate_error`, or none if the fit had no surrogate."""
    attrs = get_posterior(idata).attrs
    if PROBLEM_ATTRIBUTE not in attrs:
        return []
    error = float(attrs["surrogate_error"])
    problem_text = attrs[PROBLEM_ATTRIBUTE]
    description = (
        f"After {attrs['simulator_calls']:,} calls, the surrogate's rms error in the log "
        f"likelihood is {error:.2g}, and the limit is {MAX_ERROR}. {attrs['prior_search']}"
    )
    remedy = f"Do not use this fit: {problem_text}."
    return [Finding.from_statistic("", error, not problem_text, description, remedy)]
