"""Simulation-based calibration of every role, noise form, discrepancy, regularizer and sampler.

To run some cases only, give their indices in `CASES` as arguments.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import measure  # noqa: F401 (it adds the tests' modules to the path)
from sampler_scenarios import AffineScenario, SingleReadingScenario
from sbc import CutScenario, OdeScenario, compute_p_values, compute_ranks
from scenarios import (
    OBSERVATION_SCENARIOS,
    POPULATION_SCENARIOS,
    Scenario,
    TwoOutputScenario,
    VectorScenario,
)
from threadpoolctl import threadpool_limits

REPLICATION_COUNT = 200
SIGNIFICANCE_LEVEL = 0.01
# Two chains of this length leave the 40 ranked draws nearly independent.
SHORT_RUN = {"draws": 200, "tune": 200, "chains": 2}
CASES = [
    (Scenario("epistemic", "x_error", "orthogonal"), SHORT_RUN),
    (Scenario("joint", "column", "expquad"), SHORT_RUN),
    (Scenario("by row", "unknown"), SHORT_RUN),
    (Scenario("aleatory", "cov", "matern32"), SHORT_RUN),
    (Scenario("lognormal", "relative"), SHORT_RUN),
    (Scenario("nonlinear", "x_error", "shared", sampler="nuts"), SHORT_RUN),
    (Scenario("correlated", "by"), SHORT_RUN),
    (Scenario("nuisance", "number", "two columns"), SHORT_RUN),
    (Scenario("hierarchical", "unknown", "matern52"), SHORT_RUN),
    (Scenario("moment", "column"), SHORT_RUN),
    (Scenario("horseshoe", "number"), SHORT_RUN),
    (Scenario("shared nuisance", "unknown", sampler="dram"), {"draws": 1_500, "chains": 2}),
    (Scenario("nonlinear", "unknown", sampler="gibbs"), {"draws": 600, "chains": 2}),
    (Scenario("epistemic", "unknown", sampler="smc"), {"draws": 500, "chains": 1}),
    (Scenario("epistemic", "number", sampler="step"), {"draws": 2_000, "tune": 500, "chains": 1}),
    (Scenario("epistemic", "relative", simulator="vectorized", sampler="independence"), {}),
    (Scenario("nonlinear", "unknown", sampler="hmc"), SHORT_RUN),
    (Scenario("epistemic", "unknown", sampler="tempering"), {"draws": 200, "chains": 2}),
    (Scenario("epistemic", "number", sampler="pymc"), {"draws": 300, "tune": 200, "chains": 1}),
    (Scenario("nonlinear", "unknown", sampler="collapsed"), {"draws": 200, "chains": 2}),
    (CutScenario(), {"draws": 20, "chains": 2}),
    *((scenario, SHORT_RUN) for scenario in OBSERVATION_SCENARIOS),
    *((scenario, SHORT_RUN) for scenario in POPULATION_SCENARIOS),
    (Scenario("nested", "unknown", simulator="vectorized"), {"draws": 600, "chains": 2}),
    (TwoOutputScenario("by row"), SHORT_RUN),
    (VectorScenario("nuisance", "unknown"), SHORT_RUN),
    (
        Scenario("nonlinear", "unknown", simulator="vectorized", sampler="surrogate"),
        {"draws": 40, "chains": 2},
    ),
    (AffineScenario("nested", "unknown"), SHORT_RUN),
    (SingleReadingScenario("copula", "column", sampler="tabulated"), {"draws": 100, "chains": 2}),
    (OdeScenario(), SHORT_RUN),
]
# The study must reject this case, whose likelihood has too small a noise sd.
MISSPECIFIED_CASE = (Scenario(noise_sd_factor=0.8), SHORT_RUN)


def run_case(executor, scenario, options):
    """Print and return the p-values of one case."""
    ranks = executor.map(partial(compute_ranks, scenario, **options), range(REPLICATION_COUNT))
    p_values = compute_p_values(list(ranks))
    summary = f"{len(p_values)} tests, smallest p {p_values.min():.2g} {p_values.idxmin()}"
    print(f"{scenario}: {summary}", flush=True)
    return p_values


if __name__ == "__main__":
    cases = [CASES[int(index)] for index in sys.argv[1:]] or CASES
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as executor:
        results = [run_case(executor, *case) for case in cases]
        misspecified_p = run_case(executor, *MISSPECIFIED_CASE).min()
    limit = SIGNIFICANCE_LEVEL / sum(map(len, results))
    smallest_p = min(p_values.min() for p_values in results)
    print(f"smallest p {smallest_p:.2g}, wrong likelihood {misspecified_p:.2g}, limit {limit:.2g}")
    sys.exit(0 if misspecified_p < limit < smallest_p else 1)
