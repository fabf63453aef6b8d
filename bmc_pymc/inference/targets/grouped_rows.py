"""Compress each group's rows of a linear Gaussian model to one row for each parameter."""

from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.inference.targets.affine_units import AffineUnits
from bmc_pymc.model.calibration import CalibrationModel


@dataclass(frozen=True)
class GroupedRows:
    """Rows with `residuals[i] = slopes[:, i] @ deviation[group_index[i]] + noise[i]`.

    Attributes
    ----------
    variance
        The variance of the independent normal noise: a scalar, or over (row,).
    omitted_logp
        The term to add to the log density of these rows to get that of the readings.
    """

    residuals: Variable
    variance: Variable
    slopes: Variable
    group_index: np.ndarray
    omitted_logp: Variable | float = 0.0


def compress_rows(model: CalibrationModel, rows: GroupedRows, centers: Variable) -> GroupedRows:
    """Return fewer rows with the same likelihood, or else `rows`.

    `rows` holds graphs of the value variables, with residuals at the populations' means `centers`.
    Rows are compressed if all parameters are aleatory, and the variance is known or is a scalar.
    """
    problem = model.problem
    names = problem.ordered_aleatory_names
    group_count = rows.group_index.max() + 1
    omitted_count = len(rows.group_index) - len(names) * group_count
    if omitted_count <= 0 or set(problem.roles.unknown_names) != set(names):
        return rows
    is_heteroscedastic = rows.variance.ndim > 0
    if is_heteroscedastic and not set(model.value_vars).isdisjoint(ancestors([rows.variance])):
        return rows

    # The slopes are constant, and the residuals affine in `centers`, so any reference point serves.
    reference = {name: np.median(problem.declaration.prior_draws[name]) for name in names}
    inputs = {
        name: pt.constant(np.full(problem.table.unit_count, value))
        for name, value in reference.items()
    }
    reference_centers = np.array(
        [np.log(v) if problem.roles.aleatory[name].is_log else v for name, v in reference.items()]
    )
    units = AffineUnits.from_values(model, inputs)
    residuals, *slopes = evaluate_graphs([units.residuals, *units.slopes])
    sd = np.ones(len(residuals))
    if is_heteroscedastic:
        sd = np.sqrt(evaluate_graphs([rows.variance])[0])
    columns = np.array([*slopes, residuals]) / sd
    if not np.isfinite(columns).all():
        return rows
    r_factors, remainder = _factor_by_group(columns, rows.group_index)
    # Unlike small constants, `pytensor.shared` lets all tables reuse one compiled graph.
    compressed_slopes = pytensor.shared(r_factors[:-1], shape=r_factors[:-1].shape)
    shift = centers - pytensor.shared(reference_centers)
    explained = (shift[:, None] * compressed_slopes).sum(axis=0)
    variance = pt.constant(np.float64(1)) if is_heteroscedastic else rows.variance
    log_normalizer = pytensor.shared(float(omitted_count)) * pt.log(2 * np.pi * variance)
    deviance = pytensor.shared(remainder @ remainder) / variance + log_normalizer
    return GroupedRows(
        residuals=pytensor.shared(r_factors[-1]) - explained,
        variance=variance,
        slopes=compressed_slopes,
        group_index=np.tile(np.arange(group_count), len(names)),
        omitted_logp=-deviance / 2 - pytensor.shared(np.log(sd).sum()),
    )


def _factor_by_group(columns: np.ndarray, group_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonalize `columns`, over (column, row), within each group by modified Gram-Schmidt.

    Return the groups' R factors without their last rows, over (column, R row * group). Also return
    the part of the last column that is orthogonal to the others, over (row,).
    """
    remainders = columns.copy()
    r_factors = np.zeros((len(columns), len(columns) - 1, group_index.max() + 1))
    for pivot in range(len(columns) - 1):
        norms = np.sqrt(np.bincount(group_index, remainders[pivot] ** 2))
        direction = remainders[pivot] / np.where(norms > 0, norms, 1)[group_index]
        for column in range(pivot, len(columns)):
            r_factors[column, pivot] = np.bincount(group_index, direction * remainders[column])
            remainders[column] -= direction * r_factors[column, pivot, group_index]
    return r_factors.reshape(len(columns), -1), remainders[-1]
