"""The ranking of candidate experiments by their expected information gain."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from numpy.typing import ArrayLike

from bmc_pymc.analysis.design.candidate import MIN_DRAW_COUNT, CandidateBatch
from bmc_pymc.analysis.design.gain import GainEstimator, count_max_runs
from bmc_pymc.analysis.design.quantity import compute_quantity_draws
from bmc_pymc.analysis.design.table import CandidateTable, require_supported_model
from bmc_pymc.analysis.draws import Draws, select_draws
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.model_error import has_epistemic_error
from bmc_pymc.core.errors import SimulatorError, format_items, warn_user
from bmc_pymc.declarations.table import TableData
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog
from bmc_pymc.inference.surrogate.result import count_calls_per_run
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.problem import Problem

# The default number of posterior draws. It adds an error of about 2% to a small gain.
_DEFAULT_DRAW_COUNT = 4_000
# The default number of posterior draws for an expensive simulator. That error is then about 4%.
_EXPENSIVE_DRAW_COUNT = 1_000
# A gain is reported as unresolved if its standard error exceeds both `_MAX_RELATIVE_ERROR` times
# the gain and `_MAX_ABSOLUTE_ERROR` nats.
_MAX_RELATIVE_ERROR = 0.2
_MAX_ABSOLUTE_ERROR = 0.1
# ArviZ needs this many draws in each chain for an effective sample size.
_MIN_CHAIN_LENGTH = 4


def rank_experiments(
    model: CalibrationModel,
    idata: xr.DataTree,
    candidates: TableData,
    quantity: Callable[..., ArrayLike] | None = None,
    *,
    draws: int | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Rank candidate experiments by their expected information about the epistemic unknowns.

    The information gain is the mutual information between a candidate's readings and everything
    that all experiments share [1]_. Each candidate is a new experiment, whose aleatory values,
    nuisance values and discrepancy are integrated out. Nothing is refitted.

    Parameters
    ----------
    model : CalibrationModel
        The calibrated model.
    idata : xarray.DataTree
        Its posterior, from `sample`.
    candidates : pandas.DataFrame or dict of array_like
        A table like the model's data, without readings. The experiment column labels each
        candidate, and without that column each row is one. A candidate is a new experiment even if
        its label was fitted. With nested groups, it may belong to a fitted outer group.
    quantity : callable, optional
        Takes parameters by name, as the function of `propagate` does, and returns one number. If
        it takes aleatory or nuisance parameters, the quantity is its mean over new experiments.
    draws : int, optional
        The number of posterior draws, to which the cost is proportional. The default is 4,000, or
        1,000 for a black box. A black box's number of calls is stated in a warning beforehand.
    random_seed : int or numpy.random.Generator, optional
        The seed of the random draws.

    Returns
    -------
    pandas.DataFrame
        One row for each candidate, best first. ``information_gain`` is in nats. Its
        ``standard_error`` includes the posterior sample's error and the estimator's possible bias.
        With `quantity`, ``variance_reduction`` is the expected share of its epistemic variance
        that the candidate removes, and the rows are sorted by that column.

    Raises
    ------
    ValueError
        If `idata` belongs to another model or has fewer than 64 draws, if `candidates` lacks a
        column or a fitted noise label, or if `quantity` is not one finite, uncertain number. Also
        if the model has ``Noise(cov=...)``, or an emulator with noise that is not Gaussian.
    SimulatorError
        If the simulator fails for every candidate.

    See Also
    --------
    propagate : Compute a quantity's current uncertainty.
    bmc_pymc.plots.ranking : Plot the result.

    References
    ----------
    .. [1] Lindley, D. V. (1956). On a measure of the information provided by an experiment.
       Annals of Mathematical Statistics, 27(4), 986-1005.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # Synthetic.
    >>> params = {"k": pm.Normal.dist(2, 1)}
    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x, data, observed="y", params=params, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> ranking = bmc.rank_experiments(model, idata, {"x": [1.0, 9.0, 4.0]}, random_seed=1)
    >>> ranking.index.tolist()
    [1, 2, 0]
    >>> round(float(ranking["information_gain"].iloc[0]))
    1
    """
    fitted = get_problem(model, "rank_experiments")
    if quantity is not None and not callable(quantity):
        raise TypeError(f"quantity must be a function of the parameters, not {quantity!r}")
    require_supported_model(fitted)
    rng = np.random.default_rng(random_seed)
    table = CandidateTable.from_data(fitted, candidates)
    posterior = _select_posterior(model, idata, draws)
    populations = Populations.from_fit(fitted, posterior.values, len(posterior), rng)
    _warn_of_assumptions(fitted, idata)
    _warn_of_calls(fitted, table, len(posterior), populations.dimension)
    latent_normals = rng.standard_normal((len(posterior), populations.dimension))
    seed = int(rng.integers(2**62))
    quantity_draws = None
    if quantity is not None:
        quantity_draws = compute_quantity_draws(
            quantity, fitted.roles, posterior, populations, np.random.default_rng(seed)
        )
    estimator = GainEstimator(
        draw_count=len(posterior),
        effective_draw_count=_estimate_effective_draw_count(posterior),
        candidate_count=len(table.labels),
        is_expensive=fitted.simulator.capabilities.is_expensive,
        quantity=quantity_draws,
        seed=seed,
    )

    columns = ["information_gain", "standard_error", "variance_reduction"]
    ranking = pd.DataFrame(np.nan, table.labels, columns)
    failed_fractions = pd.Series(1.0, table.labels)
    extrapolation_log = ExtrapolationLog()
    # Failed runs and zero likelihoods give NaN and -inf, which the estimators handle.
    with np.errstate(all="ignore"):
        for rows in table.iterate_batches():
            batch = CandidateBatch(
                model, posterior, populations, latent_normals, rows, extrapolation_log
            )
            for candidate in batch.iterate_candidates(rng):
                result = estimator.estimate_gain(candidate)
                row = [result.gain, result.standard_error, result.variance_reduction]
                ranking.iloc[candidate.index] = row
                failed_fractions.iloc[candidate.index] = candidate.failed_fraction
    _report_unreliable_gains(ranking, failed_fractions, extrapolation_log)
    if quantity is None:
        ranking = ranking.drop(columns="variance_reduction")
    criterion = "information_gain" if quantity is None else "variance_reduction"
    return ranking.sort_values(criterion, ascending=False, kind="stable")


def _has_shared_error(fitted: Problem) -> bool:
    """Return whether a new experiment shares a discrepancy or emulator error with the fit."""
    return has_epistemic_error(fitted, np.full(fitted.table.unit_count, -1))


def _select_posterior(model: CalibrationModel, idata: xr.DataTree, draw_count: int | None) -> Draws:
    """Return the draws, with the fitted units' values only if the candidates depend on them."""
    fitted = model.problem
    if draw_count is None:
        is_expensive = fitted.simulator.capabilities.is_expensive
        draw_count = _EXPENSIVE_DRAW_COUNT if is_expensive else _DEFAULT_DRAW_COUNT
    needs_unit_values = fitted.roles.score_names or _has_shared_error(fitted)
    posterior = select_draws(model, idata, draw_count, shared_only=not needs_unit_values)
    if len(posterior) < MIN_DRAW_COUNT:
        raise ValueError(
            f"rank_experiments needs at least {MIN_DRAW_COUNT} posterior draws, but has "
            f"{len(posterior)}; increase draws, here or in sample"
        )
    return posterior


def _estimate_effective_draw_count(posterior: Draws) -> float:
    """Return the smallest effective sample size of a scalar variable."""
    scalars = [array for array in posterior.values.values() if array.ndim == 1 and np.ptp(array)]
    if not scalars or len(posterior.draw) < _MIN_CHAIN_LENGTH:
        return len(posterior)
    chains = np.reshape(scalars, (len(scalars), len(posterior.chain), len(posterior.draw)))
    return min(float(np.nanmin(array_stats.ess(chains, method="bulk"))), len(posterior))


def _warn_of_assumptions(fitted: Problem, idata: xr.DataTree) -> None:
    """Warn if a refit would learn less from the readings than the gains assume."""
    if fitted.is_censored:
        warn_user(
            "rank_experiments assumes that the candidates' readings are not censored, so it "
            "overstates the gain of a candidate that is likely to be"
        )
    cut_names = set(idata["posterior"].attrs.get("cut", "").split(", "))
    if shared_names := sorted(cut_names - {"", *fitted.roles.per_unit_names}):
        warn_user(
            f"the gains include information about {format_items(shared_names)}, which the cut "
            "would discard, so they are upper bounds for a refit with the same cut"
        )


def _warn_of_calls(fitted: Problem, table: CandidateTable, draw_count: int, dimension: int) -> None:
    """State the number of calls of a black box. `dimension` counts a candidate's latent values."""
    simulator = fitted.simulator
    if not simulator.capabilities.uses_plain_calls:
        return
    if simulator.call_plan.is_per_row:
        calls_per_run = len(table.table)
    elif fitted.roles.per_unit_names:
        calls_per_run = len(table.labels)
    else:
        calls_per_run = len(table.table.experiments)
    calls_per_run *= 1 + len(fitted.noise.x_error_columns)
    call_count = count_max_runs(draw_count, dimension) * calls_per_run
    if _has_shared_error(fitted):
        # Each batch conditions the shared discrepancy or emulator error on the fit's residuals.
        batch_count = sum(1 for _ in table.iterate_batches())
        call_count += batch_count * draw_count * count_calls_per_run(fitted)
    warn_user(
        f"rank_experiments will make up to about {call_count:,} calls of the simulator; for fewer, "
        "reduce draws or the candidates, or use an Emulator"
    )


def _report_unreliable_gains(
    ranking: pd.DataFrame, failed_fractions: pd.Series, extrapolation_log: ExtrapolationLog
) -> None:
    """Warn of failed runs, extrapolation and large errors. Raise if no gain is known."""
    gains = ranking["information_gain"]
    if gains.isna().all():
        raise SimulatorError("the simulator gives NaN or infinity for every candidate")
    if failed_fractions.any():
        warn_user(
            f"the simulator gives NaN or infinity in up to {failed_fractions.max():.1%} of the "
            f"runs of the candidates {format_items(ranking.index[failed_fractions > 0])}. Their "
            "gains omit those runs, and are NaN if too few remain"
        )
    if extrapolation_log:
        warn_user(
            "the emulator extrapolates in some of the candidates' runs, so their gains are "
            f"unreliable. {extrapolation_log.format_advice()}"
        )
    limits = np.maximum(_MAX_RELATIVE_ERROR * gains, _MAX_ABSOLUTE_ERROR)
    if (is_unresolved := ranking["standard_error"] > limits).any():
        warn_user(
            f"the gains of the candidates {format_items(ranking.index[is_unresolved])} are "
            "unresolved, as their standard_error shows; increase draws, here and in sample"
        )
