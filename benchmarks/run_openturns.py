"""Estimate the rare events of the tests with OpenTURNS, in its own environment.

    python benchmarks/run_openturns.py SEED_COUNT RESULT_PATH [METHOD ...]

Each method gets the same function as this library, and its calls are counted in the same way. The
results are a JSON list with one record for each problem, method and seed.
"""

import json
import sys
from pathlib import Path

import numpy as np
import openturns as ot

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from rare_problems import PROBLEMS

# The calls in each level of subset sampling, which is OpenTURNS's default.
LEVEL_CALL_COUNT = 10_000
# The calls in each step of an adaptive importance sampler, and in a final sample.
STEP_CALL_COUNT = 4_000
# The calls in each step of nonparametric adaptive importance sampling (NAIS). It evaluates a kernel
# density of all its points, so it keeps its default, which is below `STEP_CALL_COUNT`.
NAIS_STEP_CALL_COUNT = 1_000
# The fraction of each step's points from which an adaptive importance sampler learns.
QUANTILE_LEVEL = 0.25
# An adaptive method can fail to terminate, so it counts as failed after this many calls.
MAX_CALL_COUNT = 150_000


def run_algorithm(algorithm, call_count):
    algorithm.setMaximumOuterSampling(call_count // 100)
    algorithm.setBlockSize(100)
    algorithm.setMaximumCoefficientOfVariation(0)
    algorithm.run()
    return algorithm.getResult().getProbabilityEstimate()


def run_subset_sampling(event, dimension):
    return run_algorithm(ot.SubsetSampling(event), LEVEL_CALL_COUNT)


def run_cross_entropy(event, dimension):
    algorithm = ot.StandardSpaceCrossEntropyImportanceSampling(event, QUANTILE_LEVEL)
    return run_algorithm(algorithm, STEP_CALL_COUNT)


def run_nais(event, dimension):
    return run_algorithm(ot.NAIS(event, QUANTILE_LEVEL), NAIS_STEP_CALL_COUNT)


def run_form_importance_sampling(event, dimension):
    solver = ot.Cobyla()
    solver.setMaximumCallsNumber(LEVEL_CALL_COUNT)
    # Several problems have no gradient at the origin.
    solver.setStartingPoint(ot.Normal(dimension).getRealization())
    form = ot.FORM(solver, event)
    form.run()
    return run_algorithm(ot.PostAnalyticalImportanceSampling(form.getResult()), STEP_CALL_COUNT)


METHODS = {
    "subset sampling": run_subset_sampling,
    "cross entropy": run_cross_entropy,
    "NAIS": run_nais,
    "FORM importance sampling": run_form_importance_sampling,
}


def estimate_probability(problem, run_method, seed):
    """Return the estimate, which is NaN if the method raised, and the number of calls."""
    call_counts = []

    def compute_outputs(points):
        call_counts.append(len(points))
        if sum(call_counts) > MAX_CALL_COUNT:
            raise RuntimeError(f"over {MAX_CALL_COUNT:,} calls")
        return problem.compute_output(np.asarray(points).T)[:, None]

    ot.RandomGenerator.SetSeed(seed)
    function = ot.PythonFunction(problem.dimension, 1, func_sample=compute_outputs)
    output = ot.CompositeRandomVector(function, ot.RandomVector(ot.Normal(problem.dimension)))
    try:
        estimate = run_method(ot.ThresholdEvent(output, ot.Greater(), 0), problem.dimension)
    except Exception:  # OpenTURNS maps its errors to several built-in types.
        estimate = np.nan
    return {"estimate": estimate, "calls": sum(call_counts)}


if __name__ == "__main__":
    ot.Log.Show(ot.Log.NONE)
    ot.TBB.Disable()
    seed_count, result_path, *method_names = sys.argv[1:]
    records = [
        {"problem": name, "method": method} | estimate_probability(problem, METHODS[method], seed)
        for name, problem in PROBLEMS.items()
        for method in method_names or METHODS
        for seed in range(int(seed_count))
    ]
    Path(result_path).write_text(json.dumps(records))
