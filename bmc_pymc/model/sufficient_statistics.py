"""Compress the likelihood of a simulator that is affine in its parameters to a few rows."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.likelihood.gaussian import GaussianObservations
from bmc_pymc.model.calibration import CalibrationModel

# With fewer rows, the likelihood is a small part of the cost of sampling.
_MIN_ROW_COUNT = 300


def build_compressed_logp(model: CalibrationModel) -> Variable | None:
    """Return the log density of the current readings in compressed form, or None if it has none.

    Let the simulator's output be `eta = X theta + offset`, for the parameters `theta` and their
    slopes `X`. The weighted residuals are then `A [theta, 1]` for the matrix
    `A = [X, offset - y] / sd`. With `A = Q R`, they have the same norm as `R [theta, 1]`, which
    has one row more than there are parameters. The noise must be Gaussian and independent, and its
    variance either known or the same for all rows. `eta` and `y` are on the noise scale.
    """
    problem = model.problem
    graphs = model.graphs
    names = problem.roles.unknown_names
    row_count = len(problem.table)
    if row_count < _MIN_ROW_COUNT or problem.roles.per_unit_names or problem.is_censored:
        return None
    gaussian = graphs.gaussian
    if gaussian is None or not gaussian.is_independent:
        return None
    variance = gaussian.variance
    is_heteroscedastic = variance.ndim > 0
    if is_heteroscedastic and not set(model.free_RVs).isdisjoint(ancestors([variance])):
        return None
    if (slopes := problem.find_affine_slopes(names)) is None:
        return None

    inputs_at_zero = {**graphs.data.columns, **dict.fromkeys(names, pt.constant(np.float64(0)))}
    # Outputs of None select `eta` itself, whose value at zero is the offset.
    column_graphs = [
        problem.simulator.build_graph(inputs_at_zero, graphs.data.experiment_index, outputs)
        for outputs in [*slopes.values(), None]
    ]
    *slope_columns, offset = evaluate_graphs(column_graphs)
    offset = problem.to_noise_scale(offset)
    sd = np.sqrt(evaluate_graphs([variance])[0]) if is_heteroscedastic else np.ones(row_count)
    columns = np.broadcast_arrays(*slope_columns, offset - problem.observations)
    matrix = np.transpose(columns) / sd[:, None]
    if not np.isfinite(matrix).all():
        return None

    r_factor = pytensor.shared(np.linalg.qr(matrix, mode="r"))
    log_jacobian = -problem.observations.sum() if problem.noise.is_log else 0.0
    log_constant = pytensor.shared(log_jacobian - np.log(sd).sum())
    slope_terms = [r_factor[:, i] * graphs.values[name] for i, name in enumerate(names)]
    residuals = sum(slope_terms, r_factor[:, -1])
    if is_heteroscedastic:
        variance = pt.constant(np.float64(1))
    # The rows that Q eliminates have zero residuals, and add only their normalizing constant.
    eliminated_row_count = graphs.y.shape[0] - r_factor.shape[0]
    log_normalizer = eliminated_row_count * pt.log(2 * np.pi * variance) / 2
    logp = GaussianObservations(residuals, variance).build_logp(pt.zeros_like(residuals))
    return logp - log_normalizer + log_constant
