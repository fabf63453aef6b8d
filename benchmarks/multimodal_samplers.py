"""CPU seconds to a converged and right answer with tempering and with SMC, on several modes.

Pass names from `PROBLEM_NAMES` or "al5083", or none to run all. A run fails if it has not converged
or contradicts the problem's reference. Al-5083 has no reference, so its means are printed.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from emulators import FIT_OPTIONS, build_al5083_model, load_al5083
from measure import measure_time, reference

import bmc_pymc as bmc

# `measure` has put the tests' directory before this one, which has a script of the same name.
# isort: split
from hard_posteriors import PROBLEMS

METHODS = ("tempering", "smc")
SEEDS = (1, 2, 3)
PROBLEM_NAMES = (
    "aliased_frequency",
    "grating_lobes",
    "echo_arrival",
    "two_exponentials",
    "three_peaks",
    "polarity_30d",
    "shared_rival_modes",
)


def time_run(model, method, seed):
    """Return the posterior and its CPU seconds."""
    with measure_time() as elapsed:
        posterior = reference.sample_quietly(model, seed, method=method, cores=1).posterior
    return posterior, elapsed.cpu


def compare_on_problem(name):
    problem = PROBLEMS[name]
    model = problem.build_model()
    for method in METHODS:
        reference.sample_quietly(model, method=method, draws=20, tune=20)  # Fills the caches.
        posteriors, seconds = zip(*(time_run(model, method, seed) for seed in SEEDS), strict=True)
        converged = [posterior for posterior in posteriors if posterior.attrs["converged"]]
        wrong_count = sum(bool(problem.find_errors(posterior)) for posterior in converged)
        print(
            f"{name:<20} {method:<10} median {np.median(seconds):5.1f} CPU s; "
            f"{len(converged)} of {len(SEEDS)} converged, {wrong_count} of them wrong",
            flush=True,
        )


def compare_on_al5083():
    inputs, outputs, x, measured = load_al5083()
    emulator = bmc.Emulator.fit(inputs, outputs, x=x, **FIT_OPTIONS)
    model = build_al5083_model(emulator, measured.assign(sd=np.sqrt(0.01 * measured.velocity)))
    rows = {}
    for method in METHODS:
        for seed in SEEDS:
            posterior, seconds = time_run(model, method, seed)
            means = {name: float(posterior[name].mean()) for name in inputs}
            summary = {"CPU s": seconds, "converged": posterior.attrs["converged"]}
            rows[method, seed] = summary | means
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the emulator extrapolates")
    warnings.filterwarnings("ignore", category=bmc.ConvergenceWarning)
    for problem_name in sys.argv[1:] or [*PROBLEM_NAMES, "al5083"]:
        if problem_name == "al5083":
            compare_on_al5083()
        else:
            compare_on_problem(problem_name)
