"""Judge whether a much better fit than a given one could exist, which the search must know.

With unknown noise the log density cannot tell, because the noise sd grows to cover any misfit.
"""

from typing import Literal

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import chi2, rankdata

from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.linear_model import EvaluatedPoint
from bmc_pymc.model.problem import Problem

# Residuals are too large for the noise if their sum of squares has a smaller p-value than this.
# A false rejection only lengthens the search, whereas a false acceptance can hide the true mode.
_MIN_P_VALUE = 1e-2
# Residuals look like noise if those of neighboring rows are less correlated than this. A false
# optimum leaves smooth residuals, whose correlation is near 1.
_MAX_NEIGHBOR_CORRELATION = 0.5
# Structure in the residuals is ignored if they have less than this fraction of the readings' sd.
_CLOSE_FIT_FRACTION = 0.1
# A fit is fair if its rms residual is below this fraction of the readings' sd. It then explains at
# least 84% of their variance.
_FAIR_FIT_FRACTION = 0.4

# The residuals of a good fit look like the noise. Those of a fair fit do not, but are much smaller
# than the variation of the readings, as is usual for an imperfect simulator. Any other fit is poor.
type FitQuality = Literal["good", "fair", "poor"]


def judge_fit(density: SplitDensity, run: EvaluatedPoint) -> FitQuality:
    """Return the quality of the fit at `run`, from the size and the structure of its residuals."""
    problem = density.layout.problem
    rows = problem.simulator.select_measured_rows(np.arange(density.layout.row_count))
    slopes, curvatures = density.compute_scores(run.point, run.outputs)
    has_curvature = curvatures[rows] > 0
    # For Gaussian noise, a score is a residual in noise sds.
    scores = np.zeros(len(rows))
    np.divide(slopes[rows], np.sqrt(curvatures[rows]), out=scores, where=has_curvature)
    sum_of_squares = scores @ scores
    matches_noise = chi2.sf(sum_of_squares, max(1, has_curvature.sum())) > _MIN_P_VALUE
    neighbor_product = scores @ scores[_find_neighbor_rows(problem)]
    is_unstructured = neighbor_product < _MAX_NEIGHBOR_CORRELATION * sum_of_squares
    residual_rms = np.sqrt(np.mean((problem.observations - run.outputs[rows]) ** 2))
    reading_sd = problem.observations.std()
    if matches_noise and (is_unstructured or residual_rms <= _CLOSE_FIT_FRACTION * reading_sd):
        return "good"
    return "fair" if residual_rms < _FAIR_FIT_FRACTION * reading_sd else "poor"


def _find_neighbor_rows(problem: Problem) -> np.ndarray:
    """Return the nearest other row in the same experiment, by the ranks of the input columns."""
    row_indices = np.arange(len(problem.table))
    columns = list(problem.argument_columns.values()) or [row_indices]
    ranks = [rankdata(np.unique(column, return_inverse=True)[1]) for column in columns]
    positions = np.column_stack([*ranks, len(row_indices) * problem.table.experiment_index])
    _, nearest_two = KDTree(positions).query(positions, k=2)
    neighbors = np.where(nearest_two[:, 0] == row_indices, nearest_two[:, 1], nearest_two[:, 0])
    return neighbors.clip(max=len(row_indices) - 1)
