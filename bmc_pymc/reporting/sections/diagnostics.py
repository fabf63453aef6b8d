"""The verdict of the checks, and the convergence diagnostics."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from bmc_pymc.analysis.draws import (
    get_posterior,
)
from bmc_pymc.reporting import page, plots
from bmc_pymc.reporting.estimates import format_scalar_label
from bmc_pymc.reporting.sections.fit import Fit, paginate_variables


def render_verdict(fits: list[Fit]) -> Iterator[str]:
    """Yield a banner for each fit, and one numbered row for each of its failed findings."""
    yield page.render_heading("Verdict")
    for fit in fits:
        failures = fit.findings[~fit.findings["passed"]]
        check_count = fit.findings["check"].nunique()
        yield page.render_heading(fit.name, 3)
        if failures.empty:
            yield page.render_paragraph(f"All {check_count} checks passed.", "passed")
            continue
        yield page.render_paragraph(_format_failure_counts(failures, check_count), "failed")
        rows = failures[["check", "variable", "advice"]].values
        yield page.render_table(
            ["", "check", "subject", "finding"],
            [[number, *row] for number, row in enumerate(rows, start=1)],
            "findings",
        )


def _format_failure_counts(failures: pd.DataFrame, check_count: int) -> str:
    """Return the banner's text, which counts the failed checks and the failed findings of each."""
    counts = failures["check"].value_counts(sort=False)
    noun = "finding" if len(failures) == 1 else "findings"
    breakdown = ", ".join(f"{count} from {name}" for name, count in counts.items())
    return (
        f"{len(counts)} of {check_count} checks failed, with {len(failures)} {noun}: {breakdown}. "
        f"Read the {noun} before using the estimates."
    )


def render_diagnostics(fits: list[Fit]) -> Iterator[str]:
    yield page.render_heading("Diagnostics")
    for fit in fits:
        yield page.render_heading(fit.name, 3)
        header = ["variable", "R-hat", "bulk ESS", "tail ESS", "MCSE of mean"]
        rows = [
            [
                format_scalar_label([fit.idata], label),
                f"{row.r_hat:.3f}",
                f"{row.ess_bulk:.0f}",
                f"{row.ess_tail:.0f}",
                f"{row.mcse_mean:.2g}",
            ]
            for label, row in fit.summary.iterrows()
        ]
        yield page.render_table(header, rows, "numbers")
        yield page.render_paragraph(
            "R-hat is near 1 when the chains agree. ESS is the effective sample size, and MCSE is "
            "the Monte Carlo standard error.",
            "note",
        )
        for names in paginate_variables([fit]):
            caption = "Trace plots. Chains that have converged overlap and show no trend."
            yield page.render_figure(plots.chains(fit.idata, names), caption)
        yield page.render_heading(f"All findings of {fit.name}" if fit.name else "All findings", 3)
        findings = fit.findings.assign(result=np.where(fit.findings["passed"], "passed", "FAILED"))
        yield page.render_table(
            ["check", "subject", "result", "finding"],
            findings[["check", "variable", "result", "advice"]].values,
            "findings",
        )
        yield page.render_paragraph(_format_provenance(get_posterior(fit.idata)), "note")


def _format_provenance(posterior: xr.Dataset) -> str:
    """List the sample size, sampler settings and package versions that reproduce a result."""
    attrs = posterior.attrs
    entries = [f"{posterior.sizes['chain']} chains of {posterior.sizes['draw']:,} draws"]
    entries += [
        f"{key.replace('_', ' ')} {attrs[key]}"
        for key in ("method", "cut", "random_seed")
        if key in attrs
    ]
    entries += [
        f"{key.removesuffix('_version')} {version}"
        for key, version in attrs.items()
        if key.endswith("_version")
    ]
    return "; ".join(entries) + "."
