"""The speed and the accuracy of `solve_ode`. `ode_peers.py` compares it with CmdStan and NumPyro.

To run some suites only, give their names as arguments. Times are CPU seconds on one core.
"""

import sys
from functools import partial

import numpy as np
import ode_cases
from measure import compute_min_ess, measure_time
from ode_references import DECLARATIONS, compute_quantile_errors, simulate_pelts

import bmc_pymc as bmc
from bmc_pymc.inference.targets.builder import build_target

# The seeds with which each fit is repeated, because the number of rounds of NUTS varies with them.
SEEDS = (1, 2, 3)
CALL_COUNT = 500
POPULATION_NAMES = [
    f"{name}_{suffix}"
    for name in ("absorption", "elimination", "volume")
    for suffix in ("mu", "sigma")
]


def fit_model(declare_model, seed):
    """Return a default fit, and the time from declaration to result."""
    with measure_time() as elapsed:
        idata = bmc.sample(declare_model(), random_seed=seed, cores=1, progressbar=False)
    return idata, elapsed.cpu


def time_plain_calls():
    arguments = (np.arange(21.0), 0.55, 0.028, 0.8, 0.024, 34.0, 5.9)
    simulate_pelts(*arguments)
    with measure_time() as elapsed:
        for _ in range(CALL_COUNT):
            simulate_pelts(*arguments)
    print(f"a plain call of lynx-hare: {1e6 * elapsed.cpu / CALL_COUNT:.0f} µs")


def fit_reference_problems():
    for name, declare_model in DECLARATIONS.items():
        for seed in SEEDS:
            idata, seconds = fit_model(declare_model, seed)
            ess = compute_min_ess(idata, idata.posterior.data_vars)
            error = compute_quantile_errors(name, idata).abs().max()
            print(
                f"{name}, seed {seed}: {seconds:.2f} s by {idata.posterior.attrs['method']}, "
                f"converged {idata.posterior.attrs['converged']}, ESS {ess:.0f} "
                f"({ess / seconds:.0f} a second), largest quantile error {error:.1f} MCSE",
                flush=True,
            )


def compare_with_closed_form():
    simulators = [ode_cases.compute_theophylline, ode_cases.solve_theophylline]
    total_seconds = np.zeros(len(simulators))
    for seed in SEEDS:
        fits = [fit_model(partial(ode_cases.declare_theophylline, s), seed) for s in simulators]
        (exact, exact_seconds), (solved, solved_seconds) = fits
        total_seconds += [exact_seconds, solved_seconds]
        exact_draws = exact.posterior.to_dataset()[POPULATION_NAMES]
        solved_draws = solved.posterior.to_dataset()[POPULATION_NAMES]
        shifts = abs(solved_draws.mean() - exact_draws.mean()) / exact_draws.std()
        print(
            f"theophylline, seed {seed}: closed form {exact_seconds:.1f} s, "
            f"solve_ode {solved_seconds:.1f} s, converged {solved.posterior.attrs['converged']}, "
            f"largest shift of a mean {float(shifts.to_dataarray().max()):.2f} sd",
            flush=True,
        )
    print(f"solve_ode takes {total_seconds[1] / total_seconds[0]:.1f} times as long")


def time_gradients():
    for copy_count in (1, 10, 100):
        target = build_target(ode_cases.declare_theophylline(copy_count=copy_count), "standardized")
        points = np.tile(target.prior_center, (CALL_COUNT // copy_count, 1))
        points = target.layout.pad_points(points)
        with measure_time() as elapsed:
            target.compute_gradient(points)
        microseconds = 1e6 * elapsed.cpu / len(points)
        print(f"a gradient with {12 * copy_count} subjects: {microseconds:.0f} µs", flush=True)


SUITES = {
    "plain": time_plain_calls,
    "references": fit_reference_problems,
    "theophylline": compare_with_closed_form,
    "scaling": time_gradients,
}

if __name__ == "__main__":
    for suite_name in sys.argv[1:] or SUITES:
        SUITES[suite_name]()
