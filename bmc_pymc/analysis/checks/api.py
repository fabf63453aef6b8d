"""`check`: run every diagnostic on a fit, and collect the findings in a table."""

from dataclasses import asdict

import pandas as pd
import pymc as pm
import xarray as xr

from bmc_pymc.analysis.checks.convergence import check_convergence
from bmc_pymc.analysis.checks.emulator import check_emulator
from bmc_pymc.analysis.checks.failures import check_simulator_failures
from bmc_pymc.analysis.checks.hidden_aleatory import check_hidden_aleatory
from bmc_pymc.analysis.checks.hidden_grouping import check_hidden_grouping
from bmc_pymc.analysis.checks.identifiability import check_identifiability
from bmc_pymc.analysis.checks.linearized_model import linearize_model
from bmc_pymc.analysis.checks.ode_tolerance import check_ode_tolerance
from bmc_pymc.analysis.checks.population_shape import check_population_shape
from bmc_pymc.analysis.checks.prior_coherency import check_prior_coherency
from bmc_pymc.analysis.checks.prior_sensitivity import check_prior_sensitivity
from bmc_pymc.analysis.checks.residual_structure import check_residual_structure
from bmc_pymc.analysis.checks.surrogate import check_surrogate
from bmc_pymc.inference.surrogate.result import get_surrogate_model
from bmc_pymc.model.calibration import CalibrationModel


def check(model: pm.Model, idata: xr.DataTree) -> pd.DataFrame:
    """Test whether a fit can be trusted, and advise what to change if it cannot.

    The checks are:

    - ``convergence``: R-hat, effective sample size and divergences [1]_.
    - ``hidden_aleatory``: whether an epistemic parameter varies between rows or experiments [2]_.
    - ``hidden_grouping``: whether values or residuals cluster by a label column, such as a lab.
    - ``population_shape``: whether the aleatory values are consistent with their declared family.
    - ``residual_structure``: whether the residuals are consistent with the declared noise.
    - ``identifiability``: whether the data determine each parameter.
    - ``prior_sensitivity``: whether a prior or its bound determines an estimate [3]_.
    - ``prior_coherency``: whether fitted nuisance values are consistent with their priors [4]_.
    - ``simulator_failures``: whether NaN or infinite outputs truncate the posterior.
    - ``ode_tolerance``: whether tighter tolerances of `solve_ode` change the log likelihood.
    - ``emulator``: whether an emulator is evaluated near its runs, and its error changes the fit.
    - ``surrogate``: whether runs have confirmed the surrogate of a fit with ``max_calls``.

    Readings that are censored or not Gaussian are tested through their quantile residuals.

    Parameters
    ----------
    model : pymc.Model
        The model that was sampled. A model that does not come from one of this library's
        factories, such as `calibration_model`, gets the ``convergence`` check only.
    idata : xarray.DataTree
        The result of `sample` or `pymc.sample` for `model`.

    Returns
    -------
    pandas.DataFrame
        One row for each finding, with the columns ``check``, ``variable``, ``value``, ``passed``
        and ``advice``. The advice explains the value and, after a failure, gives the remedy.

    Raises
    ------
    TypeError
        If `model` is not a PyMC model, or `idata` has no ``posterior`` group.
    ValueError
        If `idata` is the result of another model or of other data.

    See Also
    --------
    report : Write the findings, estimates and figures to an HTML file.
    validate : Compare predictions with held-out measurements.

    References
    ----------
    .. [1] Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). Rank-normalization, folding,
       and localization: an improved R-hat for assessing convergence of MCMC. Bayesian Analysis 16.
    .. [2] Porter and Mousseau. Understanding aleatory and epistemic parameter uncertainty in
       statistical models. Sandia National Laboratories.
    .. [3] Kallioinen, Paananen, Bürkner and Vehtari (2024). Detecting and diagnosing prior and
       likelihood sensitivity with power-scaling. Statistics and Computing 34, 57.
    .. [4] Rumsey, Huerta, Tucker, Brown, Simonson and Hund. Dealing with nuisance parameters in
       Bayesian model calibration. Sandia National Laboratories.

    Examples
    --------
    A straight line is fitted to synthetic data that follow a parabola.

    >>> x = np.linspace(0, 1, 40)
    >>> data = {"x": x, "y": x**2 + np.random.default_rng(0).normal(0, 0.02, 40)}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors={"slope": pm.Normal.dist(0, 5)}
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> findings = bmc.check(model, idata)
    >>> findings.query("not passed and variable == 'x'")["check"].tolist()
    ['residual_structure']
    """
    if not isinstance(model, pm.Model):
        raise TypeError(f"model must be a PyMC model, but its type is {type(model).__name__}")
    model = get_surrogate_model(model, idata)
    findings_by_check = {"convergence": check_convergence(model, idata)}
    if isinstance(model, CalibrationModel):
        linearized = linearize_model(model, idata)
        findings_by_check |= {
            "hidden_aleatory": check_hidden_aleatory(linearized),
            "hidden_grouping": check_hidden_grouping(linearized),
            "population_shape": check_population_shape(model, idata),
            "residual_structure": check_residual_structure(linearized),
            "identifiability": check_identifiability(model, idata, linearized),
            "prior_sensitivity": check_prior_sensitivity(model, idata),
            "prior_coherency": check_prior_coherency(model, idata),
            "simulator_failures": check_simulator_failures(model, idata),
            "ode_tolerance": check_ode_tolerance(model, idata),
            "emulator": check_emulator(model, idata, linearized),
            "surrogate": check_surrogate(idata),
        }
    rows = [
        {"check": check_name} | asdict(finding)
        for check_name, findings in findings_by_check.items()
        for finding in findings
    ]
    return pd.DataFrame(rows).astype({"value": float, "passed": bool})
