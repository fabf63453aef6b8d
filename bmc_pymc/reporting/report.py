"""The HTML report of a calibration, which joins the sections."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bmc_pymc.analysis.draws import (
    Results,
    match_models,
    normalize_results,
)
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.reporting import page
from bmc_pymc.reporting.sections.diagnostics import render_diagnostics, render_verdict
from bmc_pymc.reporting.sections.emulators import render_emulators
from bmc_pymc.reporting.sections.estimates import render_estimates
from bmc_pymc.reporting.sections.extras import SectionContent, render_extra_section
from bmc_pymc.reporting.sections.figures import (
    render_fit_and_residuals,
    render_model_error,
    render_posteriors,
)
from bmc_pymc.reporting.sections.fit import analyze_fit
from bmc_pymc.reporting.sections.model import render_models, render_sources
from bmc_pymc.reporting.sections.surrogates import render_surrogates

_HTML_SUFFIXES = (".html", ".htm")


def report(
    model: CalibrationModel | Mapping[Any, CalibrationModel],
    idata: Results,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    extras: Mapping[str, SectionContent] | None = None,
) -> Path:
    """Write a calibration report as one self-contained HTML file.

    The report runs `check` and opens with any check that fails. The estimates, the model, a
    fingerprint of the data, the simulator's source, the figures of `bmc.plots`, the convergence
    diagnostics, and the package versions and random seed follow. Images are embedded, so the file
    needs no network and no other file. For a PDF, print it from a browser.

    Parameters
    ----------
    model : CalibrationModel or dict of CalibrationModel
        The model that was sampled. For results of different models, a dict with the same keys as
        `idata`.
    idata : xarray.DataTree or dict of xarray.DataTree
        A result of `sample`, or a dict of results to compare, whose keys label them.
    path : str or os.PathLike
        The output file, which is replaced if it exists. Its suffix, if it has one, must be
        `.html` or `.htm`.
    title : str, optional
        The title of the page. The default names the observed column.
    extras : dict, optional
        Additional sections, which follow the estimates. Each key is a heading. Each value is text,
        a DataFrame, an xarray summary such as that of `tolerance_limit`, or a matplotlib figure.

    Returns
    -------
    pathlib.Path
        The path of the file.

    Raises
    ------
    ValueError
        If `path` has another suffix, or a result does not belong to its model.
    FileNotFoundError
        If the directory of `path` does not exist.
    TypeError
        If a value of `extras` has an unsupported type.

    See Also
    --------
    check : The checks that the report lists.

    Examples
    --------
    >>> x = np.linspace(0.1, 1, 20)
    >>> y = np.random.default_rng(0).normal(2 * x, 0.1)  # Synthetic data.
    >>> data = pd.DataFrame({"x": x, "y": y})
    >>> priors = {"k": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(lambda x, k: k * x, data, observed="y", priors=priors)
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> bmc.report(model, idata, "report.html", extras={"Data": "Synthetic."}).name
    'report.html'
    """
    _validate_path(Path(path))
    results = normalize_results(idata)
    models = match_models(model, results)
    # Rendered first, so that an unsupported type is rejected before the checks run.
    extra_fragments = [
        fragment
        for heading, content in (extras or {}).items()
        for fragment in render_extra_section(heading, content)
    ]
    fits = [analyze_fit(name, models[name], result) for name, result in results.items()]
    fragments = [
        *render_verdict(fits),
        *render_estimates(fits),
        *extra_fragments,
        *render_models(fits),
        *render_sources(fits),
        *render_posteriors(fits),
        *render_model_error(fits),
        *render_fit_and_residuals(fits),
        *render_emulators(fits),
        *render_surrogates(results),
        *render_diagnostics(fits),
    ]
    observed_names = fits[0].model.problem.declaration.observed_names
    default_title = f"Calibration of {', '.join(map(str, observed_names))}"
    return page.write_page(path, title or default_title, fragments)


def _validate_path(path: Path) -> None:
    if path.suffix and path.suffix.lower() not in _HTML_SUFFIXES:
        raise ValueError(
            f"report writes HTML, but path has the suffix {path.suffix!r}; use "
            f"{str(path.with_suffix('.html'))!r}. For a PDF, open that file in a browser and "
            "print it to PDF"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the report's directory {path.parent} does not exist")
