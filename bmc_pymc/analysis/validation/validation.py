"""Validation of predictions against measurements, and comparison of several fits."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bmc_pymc.analysis.draws import Results, match_models, normalize_results
from bmc_pymc.analysis.prediction.predict import predict_rows
from bmc_pymc.analysis.validation.area_metric import area_metric
from bmc_pymc.analysis.validation.loo import compute_loo
from bmc_pymc.analysis.validation.ranks import rank_columns
from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.declarations.censoring import ReadingBounds, read_bounds
from bmc_pymc.declarations.outputs import OUTPUT_COLUMN
from bmc_pymc.declarations.table import Table, TableData
from bmc_pymc.model.builder import format_variable_name
from bmc_pymc.model.calibration import CalibrationModel, get_problem
from bmc_pymc.model.new_tables import read_validation_table
from bmc_pymc.model.problem import Problem

# The number of posterior draws from which `validate` predicts.
_DRAW_COUNT = 400
# The maximum number of aleatory draws for each posterior draw. That gives up to 4,000 predicted
# tables, which resolve a p-value of 0.01.
_MAX_ALEATORY_DRAW_COUNT = 10
# Limits the predictions of a large table to 160 MB for each array.
_MAX_PREDICTED_VALUE_COUNT = 20_000_000
# The maximum number of rows at one setting (the same input values) whose predictive draws are
# pooled. Those rows have the same predictive distribution, so a few of them supply enough draws.
_MAX_POOLED_ROW_COUNT = 20
# The central 90% interval, as a distance of the predictive CDF value u from 0.5.
_COVERAGE_HALF_WIDTH = 0.45

_LOO_COLUMNS = ("elpd_loo", "elpd_se", "elpd_diff", "diff_se", "unreliable")
_COMPARISON_NOTE = (
    "area_metric is the mean distance between predicted and measured distributions. u_area is 0 "
    "if the measurements fall where predicted, and a p_value under 0.01 says that they do not. "
    "coverage should be near 0.9. A higher elpd_loo predicts left-out readings better. elpd_diff "
    "is the difference from the best fit; it is not significant within two diff_se, and not valid "
    "if many readings are unreliable."
)


def validate(
    model: CalibrationModel,
    idata: xr.DataTree,
    data: TableData | None = None,
    *,
    new: bool = False,
    random_seed: int | np.random.Generator | None = None,
) -> xr.Dataset:
    """Compare predicted readings with measured ones.

    The measurements should be held out of the fit. The comparison uses the area metric at each
    setting of the inputs, and u-pooling to combine different settings [1]_. In u-pooling, each
    measurement is replaced by its predictive CDF value u, which is uniform if the model is right.
    A censored measurement is replaced by a random draw of its prediction within its interval.

    Parameters
    ----------
    model : CalibrationModel
        The calibrated model.
    idata : DataTree
        Its posterior, from `sample`.
    data : DataFrame or dict, optional
        The inputs, as for `predict`, with the observed column and any of `Censoring`. The default
        is the fitted table, which gives optimistic results.
    new : bool, default False
        Whether to treat every experiment label as a new experiment.
    random_seed : int or numpy.random.Generator, optional
        The seed of the predictions.

    Returns
    -------
    Dataset
        Over `obs`: `u`, the predictive probability below each measurement, and `area`, the area
        metric between the prediction and all measurements at the row's setting. As scalars:
        `area_metric`, the mean of `area`; `u_area`, the area between the distribution of `u` and
        a uniform one (0 to 0.5); its `p_value`; and the `coverage` of the central 90% intervals.

    Raises
    ------
    ValueError
        If a prediction is NaN or infinite, or if `data` is given for a model with
        ``Noise(cov=...)``.

    See Also
    --------
    compare : Tabulate these statistics for several fits.
    plots.validation : Plot the result.

    References
    ----------
    .. [1] W. L. Oberkampf and C. J. Roy (2010). Verification and Validation in Scientific
       Computing. Cambridge University Press.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # Synthetic.
    >>> params = {"k": pm.Normal.dist(2, 1)}
    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x, data, observed="y", params=params, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> held_out = {"x": [1.5, 2.5], "y": [3.05, 4.9]}
    >>> bmc.validate(model, idata, held_out, random_seed=1)["coverage"].item()
    1.0
    """
    problem = get_problem(model, "validate")
    observed = problem.declaration.observed
    censoring = problem.declaration.censoring
    if not problem.observation_model.is_independent and data is not None:
        raise ValueError(
            "Noise(cov=...) describes the fitted rows alone, so other rows cannot be validated; "
            "omit data"
        )
    outputs = problem.declaration.outputs
    if outputs and data is not None:
        data = outputs.stack_measurements(data)
    new = new or problem.declaration.has_row_experiments
    if data is None:
        frame = problem.table.frame
        has_reading = np.ones(len(problem.table), dtype=bool)
    else:
        frame, has_reading = read_validation_table(problem, data, censoring)
    table = Table(frame[has_reading], None)
    bounds = read_bounds(table, observed, censoring)
    rng = np.random.default_rng(random_seed)

    max_count_in_budget = _MAX_PREDICTED_VALUE_COUNT // (_DRAW_COUNT * len(frame))
    prediction = predict_rows(
        model,
        idata,
        None if data is None else frame,
        draws=_DRAW_COUNT,
        aleatory_draws=int(np.clip(max_count_in_budget, 1, _MAX_ALEATORY_DRAW_COUNT)),
        new=new,
        rng=rng,
    )
    predictions = prediction["predictions"].to_dataset()
    readings = predictions[format_variable_name(observed)]
    if not has_reading.all():  # Indexing copies the array.
        readings = readings.isel(obs=has_reading)
    draws = readings.values.reshape(-1, len(table))
    if invalid_count := np.count_nonzero(np.isnan(draws) if censoring else ~np.isfinite(draws)):
        raise ValueError(
            f"{invalid_count:,} of {draws.size:,} predictions are NaN or infinite, so they cannot "
            "be validated"
        )

    # Discrete readings have ties, which count as half, as they do in the ranks below.
    below_counts = (draws < bounds.lower).sum(axis=0, dtype=np.int32)
    within_counts = (draws <= bounds.upper).sum(axis=0, dtype=np.int32) - below_counts
    fractions = np.where(bounds.is_censored, rng.random(len(table)), 0.5)
    ranks = below_counts + fractions * within_counts
    u = (ranks + 0.5) / (len(draws) + 1)
    measured = _impute_censored_readings(bounds, draws, ranks)
    area = _compute_areas(draws, measured, _group_rows_by_setting(problem, table, new))
    u_area = _compute_area_to_uniform(np.sort(u))
    # The predicted tables have the rows' correlation, so they give the null distribution.
    null_ranks = rank_columns(draws)
    if censoring and np.isinf(draws).any():
        # Infinite predictions are censored, so their ties are broken at random as for a reading.
        infinite_counts = (draws == np.inf).sum(axis=0)
        offsets = (rng.random(draws.shape) - 0.5) * infinite_counts
        null_ranks = null_ranks + np.where(draws == np.inf, offsets, 0)
    null_areas = np.concatenate(
        [
            _compute_area_to_uniform((np.sort(null_ranks[chunk]).astype(float) - 0.5) / len(draws))
            for chunk in iterate_chunks(*draws.shape)
        ]
    )
    variables = {
        "u": ("obs", u),
        "area": ("obs", area),
        "area_metric": area[~np.isnan(area)].mean() if not np.isnan(area).all() else np.nan,
        "u_area": u_area,
        "p_value": (1 + (null_areas >= u_area).sum()) / (1 + len(draws)),
        "coverage": np.mean(np.abs(u - 0.5) <= _COVERAGE_HALF_WIDTH),
    }
    result = xr.Dataset(variables, {"obs": readings["obs"].values})
    if outputs:
        # The columns have different units, so their areas cannot be averaged.
        columns = table.get_column(OUTPUT_COLUMN).to_numpy(str)
        means = pd.Series(area).groupby(columns).mean().reindex(list(outputs.names))
        result["area_metric"] = xr.DataArray(means.rename_axis(OUTPUT_COLUMN))
    return result


def _impute_censored_readings(
    bounds: ReadingBounds, draws: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """Return the readings. A censored one is the draw of its rank, or else its nearer limit."""
    readings = bounds.lower.copy()
    if len(rows := np.flatnonzero(bounds.is_censored)):
        draw_indices = ranks[rows].astype(int).clip(max=len(draws) - 1)
        selected = np.sort(draws[:, rows], axis=0)[draw_indices, np.arange(len(rows))]
        readings[rows] = selected.clip(bounds.lower[rows], bounds.upper[rows])
    return readings


def _compute_areas(
    draws: np.ndarray, measured: np.ndarray, settings: list[np.ndarray]
) -> np.ndarray:
    """Return the area metric of each row's setting, or NaN if a prediction there is infinite."""
    with np.errstate(invalid="ignore"):
        # The area metric to a single measurement is the mean distance from it.
        chunks = iterate_chunks(*draws.shape)
        distance_sums = [np.abs(draws[chunk] - measured).sum(axis=0) for chunk in chunks]
    area = np.sum(distance_sums, axis=0) / len(draws)
    area[~np.isfinite(area)] = np.nan
    for row_indices in settings:
        if len(row_indices) == 1:
            continue
        if np.isnan(area[row_indices]).any():
            area[row_indices] = np.nan
            continue
        pooled_draws = draws.T[row_indices[:_MAX_POOLED_ROW_COUNT]].ravel()
        if len(row_indices) > _MAX_POOLED_ROW_COUNT:
            area[row_indices] = area_metric(pooled_draws, measured[row_indices])
        else:
            # Each sorted measurement then spans the levels of one block of the sorted draws.
            blocks = np.sort(pooled_draws).reshape(len(row_indices), -1)
            area[row_indices] = np.abs(blocks - np.sort(measured[row_indices])[:, None]).mean()
    return area


def _group_rows_by_setting(problem: Problem, table: Table, new: bool) -> list[np.ndarray]:
    """Return the indices of each set of rows that have the same predictive distribution."""
    experiment = problem.table.experiment
    columns = {*problem.simulator.columns, problem.noise.by} - {None, experiment}
    columns |= set(problem.numeric_columns)
    keys = [table.get_column(str(column)).to_numpy() for column in columns]
    # New groups are exchangeable, and share the index -1. A fitted group has a distinct prediction,
    # and so does an experiment with its own simulator.
    has_simulator_per_experiment = isinstance(problem.declaration.simulator, Mapping)
    for level in problem.table.levels:
        if level in table.frame and (not new or has_simulator_per_experiment):
            keys.append(problem.table.find_groups(level, table.frame))
    settings = pd.DataFrame(dict(enumerate([*keys, np.zeros(len(table))])))
    return list(settings.groupby(list(settings), dropna=False).indices.values())


def _compute_area_to_uniform(sorted_u: np.ndarray) -> np.ndarray:
    """Return the area between the uniform CDF and the empirical CDF of each row of `sorted_u`.

    Each value contributes the integral of |level - u| over its interval of levels. At the distance
    d from the middle of an interval of half-width h, that is 2 h d, plus (h - d)² if d < h.
    """
    count = sorted_u.shape[-1]
    half_width = 0.5 / count
    distances = np.abs(sorted_u - (np.arange(count) + 0.5) / count)
    overlaps = np.maximum(half_width - distances, 0)
    return distances.mean(axis=-1) + np.vecdot(overlaps, overlaps)


def compare(
    model: CalibrationModel | Mapping[Hashable, CalibrationModel],
    idata: Results,
    data: TableData | None = None,
    *,
    new: bool = False,
    random_seed: int | np.random.Generator | None = None,
) -> pd.DataFrame:
    """Tabulate validation statistics and leave-one-out scores for several fits.

    The validation statistics are those of `validate` on `data`. The scores are the
    Pareto-smoothed leave-one-out cross-validation (LOO) of the fitted readings [1]_, which must be
    the same for all fits.

    Parameters
    ----------
    model : CalibrationModel or dict
        The model of all the fits, or a dict of models with the keys of `idata`.
    idata : dict or DataTree
        The results of `sample`, by name.
    data : DataFrame or dict, optional
        Held-out measurements, as for `validate`. The default is the fitted table.
    new : bool, default False
        Whether to treat every experiment label as a new experiment.
    random_seed : int or numpy.random.Generator, optional
        The seed of the predictions, which is the same for every fit.

    Returns
    -------
    DataFrame
        One row for each fit, with the scalar variables of `validate` and the LOO columns.
        `elpd_loo` is the expected log predictive density, with the standard error `elpd_se`.
        `elpd_diff` is its difference from the best fit, with the standard error `diff_se`.
        `unreliable` counts the readings whose Pareto k is too high. The LOO columns are NaN for a
        cut posterior.

    Raises
    ------
    ValueError
        If the keys of `model` and `idata` differ, if the fits have different readings, or if a
        result lacks a sampled variable.

    See Also
    --------
    validate : Validate one fit, with results for each row.

    References
    ----------
    .. [1] A. Vehtari, A. Gelman and J. Gabry (2017). Practical Bayesian model evaluation using
       leave-one-out cross-validation and WAIC. Statistics and Computing 27(5), 1413-1432.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # Synthetic.
    >>> options = {"observed": "y", "params": {"k": pm.Normal.dist(2, 1)}, "noise": 0.1}
    >>> models = {
    ...     "linear": bmc.calibration_model(lambda x, k: k * x, data, **options),
    ...     "quadratic": bmc.calibration_model(lambda x, k: k * x**2, data, **options),
    ... }
    >>> fits = {
    ...     name: bmc.sample(model, random_seed=1, progressbar=False)
    ...     for name, model in models.items()
    ... }
    >>> bmc.compare(models, fits, random_seed=1)["elpd_loo"].idxmax()
    'linear'
    """
    results = normalize_results(idata)
    models = match_models(model, results)
    seed = int(np.random.default_rng(random_seed).integers(2**62))
    all_bounds = [get_problem(candidate, "compare").reading_bounds for candidate in models.values()]
    readings = [[bounds.lower, bounds.upper] for bounds in all_bounds]
    if not all(np.array_equal(other, readings[0]) for other in readings):
        raise ValueError(
            "the fits must be of the same readings, in the same order and with the same "
            "censoring, to be compared"
        )

    rows = {}
    loo_results = {}
    for name, result in results.items():
        validation = validate(models[name], result, data, new=new, random_seed=seed)
        rows[name] = {key: float(value) for key, value in validation.items() if value.ndim == 0}
        if OUTPUT_COLUMN in validation.dims:
            areas = validation["area_metric"].to_series().add_prefix("area_metric_")
            rows[name] = areas.to_dict() | rows[name]
        if "cut" not in result["posterior"].attrs:
            loo_results[name] = compute_loo(models[name], result)
    for name, loo in loo_results.items():
        best = max(loo_results.values(), key=lambda candidate: candidate.elpd.sum())
        differences = loo.elpd - best.elpd
        rows[name] |= {
            "elpd_loo": loo.elpd.sum(),
            "elpd_se": np.sqrt(len(loo.elpd)) * pd.Series(loo.elpd).std(),
            "elpd_diff": differences.sum(),
            "diff_se": np.sqrt(len(differences)) * differences.std(),
            "unreliable": loo.unreliable_count,
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    missing_columns = [column for column in _LOO_COLUMNS if column not in table]
    table = table.reindex(columns=[*table, *missing_columns]).rename_axis("fit")
    table.attrs["note"] = _COMPARISON_NOTE
    return table
