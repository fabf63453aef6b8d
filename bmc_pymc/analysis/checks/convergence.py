"""Check R-hat, effective sample size, divergences, the sampler's own diagnostics and the audit.

The audit is the search that `sample` makes, by importance sampling, for posterior mass that the
chains missed.
"""

from collections.abc import Mapping
from typing import Any

import pymc as pm
import xarray as xr

from bmc_pymc.analysis.checks.finding import Finding
from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.inference.convergence import MAX_R_HAT, MIN_ESS, diagnose_draws

_AUDIT_SUBJECT = "missed mass"
_OMIT_DRAWS_ADVICE = "Omit `draws`, so that sampling continues until it has converged"


def check_convergence(model: pm.Model, idata: xr.DataTree) -> list[Finding]:
    """Return findings for the largest R-hat, the smallest ESS and any sampler diagnostics."""
    posterior = get_posterior(idata).transpose("chain", "draw", ...)
    continuous_names = {rv.name for rv in model.free_RVs if rv.dtype.startswith("float")}
    draws = {str(name): array.values for name, array in posterior.items()}
    diagnostics = diagnose_draws(draws, continuous_names)
    r_hat = diagnostics.r_hat
    ess = min(diagnostics.ess_bulk, diagnostics.ess_tail, key=lambda statistic: statistic.value)
    return [
        Finding.from_statistic(
            r_hat.variable,
            r_hat.value,
            r_hat.value <= MAX_R_HAT,
            f"The largest R-hat is {r_hat.value:.3f}, and the limit is {MAX_R_HAT}.",
            f"The chains disagree, so do not use this fit. {_OMIT_DRAWS_ADVICE}, "
            "or see the identifiability check.",
        ),
        Finding.from_statistic(
            ess.variable,
            ess.value,
            ess.value >= MIN_ESS,
            f"The smallest bulk or tail ESS is {ess.value:.0f}, and the minimum is {MIN_ESS}.",
            f"Intervals are imprecise. {_OMIT_DRAWS_ADVICE}, or increase `draws`.",
        ),
        *_check_divergences(idata),
        *_check_sampler_diagnostics(posterior.attrs),
        *_check_audit(posterior.attrs),
    ]


def _check_divergences(idata: xr.DataTree) -> list[Finding]:
    if "sample_stats" not in idata.children or "diverging" not in idata["sample_stats"]:
        return []
    divergence_count = int(idata["sample_stats"]["diverging"].sum())
    description = f"{divergence_count} transitions diverged."
    remedy = "Part of the posterior may be missing. Increase `target_accept`, or narrow the priors."
    passed = divergence_count == 0
    return [Finding.from_statistic("", divergence_count, passed, description, remedy)]


def _check_sampler_diagnostics(attrs: Mapping[str, Any]) -> list[Finding]:
    """Return the diagnostics that the sampler recorded in the posterior's attributes."""
    diagnostic_message = attrs.get("sampler_doubt")
    if "inner_memory" in attrs:
        autocorrelation = attrs["inner_memory"]
        description = (
            f"The cut's inner chains ran {attrs['inner_sweeps']} sweeps, with an autocorrelation "
            f"of {autocorrelation:.2f}."
        )
        remedy = f"Do not use this fit: {diagnostic_message}. Omit `tune`, or increase it."
        passed = not diagnostic_message
        return [
            Finding.from_statistic("inner chains", autocorrelation, passed, description, remedy)
        ]
    if not diagnostic_message:
        return []
    advice = (
        f"The sampler reports that {diagnostic_message}. "
        'Sample again with method="auto" and no `draws`.'
    )
    return [Finding("", float("nan"), False, advice)]


def _check_audit(attrs: Mapping[str, Any]) -> list[Finding]:
    """Return the finding of the audit that `sample` recorded in `attrs`, or none if it did not."""
    excess_probability = attrs.get("audit_excess", float("nan"))
    if problem := attrs.get("audit_problem"):
        advice = (
            f"Part of the posterior is missing, so do not use this fit: {problem}. "
            'Sample again with method="auto" and no `draws`, or narrow the priors.'
        )
        return [Finding(_AUDIT_SUBJECT, excess_probability, False, advice)]
    if "audit_points" not in attrs:
        return []
    sample_text = (
        f"{attrs['audit_points']:,} importance-sampled points, with an effective size of "
        f"{attrs['audit_ess']:,.0f}"
    )
    if (limit := attrs["audit_detection_limit"]) < 1:
        description = (
            f"An audit found no mass that the chains missed. It used {sample_text}, and would not "
            f"report a region with less than {limit:.1%} of the mass."
        )
    else:
        description = f"The audit was inconclusive, because it had only {sample_text}."
    if start_count := attrs["search_starts"]:
        description += f" The search for modes had {start_count:,} random starts."
    return [Finding.from_statistic(_AUDIT_SUBJECT, excess_probability, True, description, "")]
