"""Look for other modes from a posterior draw, where the search before sampling could not run.

That search needs a bounded density and a Hessian. Here the variables on which other variables'
priors depend are held at the draw, which removes any funnel, and L-BFGS needs no Hessian.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pytensor.graph.traversal import ancestors
from scipy.optimize import minimize

from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.search.valleys import measure_valley_depth
from bmc_pymc.inference.targets.model_target import ModelTarget

# The maximum number of evaluations in one maximization.
MAX_EVALUATION_COUNT = 300
# The nominal time of all restarts together. A restart is a maximization from a prior draw.
RESTART_SECONDS = 1.0
# The minimum and the maximum number of restarts.
RESTART_COUNT_RANGE = (6, 24)
# A maximum is a separate mode if its log density is within `MAX_LOGP_DROP` of the maximum reached
# from the draw, or higher, and a valley deeper than `MIN_VALLEY_DEPTH` lies between the two.
MAX_LOGP_DROP = 6.0
MIN_VALLEY_DEPTH = 3.0
# L-BFGS needs finite values, so a point of zero density gets this negative log density.
_INVALID_COST = 1e30


def find_unvisited_modes(
    target: ModelTarget,
    points: np.ndarray,
    rng: np.random.Generator,
    report_progress: Callable[[int], object],
) -> list[LaplaceApproximation]:
    """Return the mode that holds the draws `points`, followed by the modes that no draw is near.

    The list is empty if no unvisited mode is found.
    """
    children_inputs = [variable for rv in target.shared_rvs for variable in rv.owner.inputs]
    parents = set(ancestors(children_inputs)).intersection(target.shared_rvs)
    is_free = ~target.layout.get_dependency_mask([target.model.rvs_to_values[rv] for rv in parents])
    draw = points[rng.integers(len(points))]
    sds = points.std(axis=0).clip(np.finfo(float).tiny)

    def maximize_from(start: np.ndarray) -> tuple[np.ndarray, float]:
        def to_point(scaled: np.ndarray) -> np.ndarray:
            point = draw.copy()
            point[is_free] += sds[is_free] * scaled
            return point

        def compute_cost(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            (outputs,) = target.function(to_point(scaled)[None])
            if not np.isfinite(outputs).all():
                return _INVALID_COST, np.zeros_like(scaled)
            return -outputs[0], -(outputs[1:] * sds)[is_free]

        initial = ((start - draw) / sds)[is_free]
        options = {"maxfun": MAX_EVALUATION_COUNT}
        result = minimize(compute_cost, initial, jac=True, method="L-BFGS-B", options=options)
        report_progress(result.nfev)
        return to_point(result.x), -result.fun

    minimum, maximum = (MAX_EVALUATION_COUNT * count for count in RESTART_COUNT_RANGE)
    evaluation_count = target.count_affordable_evaluations(RESTART_SECONDS, minimum, maximum)
    visited_point, visited_logp = maximize_from(draw)
    modes = [LaplaceApproximation(points.mean(axis=0), visited_logp, np.diag(sds))]
    known_points = [visited_point]
    for start in target.draw_prior_points(evaluation_count // MAX_EVALUATION_COUNT, rng):
        point, logp = maximize_from(np.where(np.isfinite(start), start, draw))
        if not logp > visited_logp - MAX_LOGP_DROP:
            continue
        shift = (point - visited_point) / sds
        is_visited = ((points - visited_point) / sds @ shift >= shift @ shift / 2).any()
        if not is_visited and all(
            measure_valley_depth(target.compute_logp, known, point, min(logp, visited_logp))
            > MIN_VALLEY_DEPTH
            for known in known_points
        ):
            known_points.append(point)
            modes.append(replace(modes[0], point=modes[0].point + sds * shift, logp=logp))
    return modes if len(modes) > 1 else []
