"""Effective draws a CPU second on two ODE models, beside CmdStan and NumPyro with diffrax.

    python benchmarks/ode_peers.py [--problems ...] [--samplers ...] [--seeds N] [--iterations N]

Each peer runs four chains of 1,000 warm-up iterations and 1,000 draws, at the tolerances of
`solve_ode`, with each of its metrics and solvers. The peers start at the reference posterior's
medians, because chains from random points can stay in a false mode. `bmc.sample` runs with its
defaults and no starting point, in a new process each time.

CPU and wall times include the warm-up, and for `bmc.sample` the declaration and the mode search.
They exclude compiling, which has a column of its own: Stan and NumPyro compile each model, and this
library's figure is the extra time of its first fit with empty caches.

CmdStan needs `micromamba`. Both peers are installed on first use, in environments of their own.
"""

import argparse
import json
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import arviz as az
import cmdstan
import numpy as np
import ode_cases
import pandas as pd
from measure import BENCHMARK_DIRECTORY, measure_time, prepare_peer_python

import bmc_pymc as bmc

DECLARATIONS = {
    "lynx-hare": ode_cases.declare_lynx_hare,
    "one-compartment": ode_cases.declare_one_compartment,
}
METRICS = ("diagonal", "dense")
CHAIN_COUNT = 4
# The maximum number of steps in a peer's ODE solve. A solve near either posterior takes under 200,
# so the limit only ends solves at parameter values far from the posterior.
MAX_STEP_COUNT = 10_000
# The usual criteria for a converged run (Vehtari et al., 2021).
MAX_R_HAT = 1.01
MIN_ESS = 400


def read_reference(problem):
    """Return the summary of the reference posterior, indexed by parameter."""
    table = pd.read_csv(ode_cases.DATA_DIRECTORY / "reference.csv", index_col="parameter")
    return table[table["problem"] == problem]


def build_job(problem, metric, seed, options):
    """Return everything that a peer needs for one run, in a form that JSON can store."""
    table = pd.read_csv(ode_cases.DATA_DIRECTORY / f"{problem}.csv")
    solver_settings = {
        "rtol": ode_cases.RTOL,
        "atol": ode_cases.ATOL,
        "max_step_count": MAX_STEP_COUNT,
    }
    return {
        "problem": problem,
        "data": table.to_dict("list") | {"row_count": len(table)} | solver_settings,
        "initial_values": read_reference(problem)["q50"].to_dict(),
        "metric": metric,
        "seed": seed,
        "iteration_count": options.iterations,
        "chain_count": CHAIN_COUNT,
        "core_count": min(CHAIN_COUNT, os.process_cpu_count()),
    }


def summarize_run(problem, draws, wall_seconds, cpu_seconds, compile_seconds):
    """Return one row of the results, from the `draws` of each parameter over (chain, draw).

    `median error` is the largest distance of a median from the reference's, as a fraction of the
    reference's 90% interval. It shows that all samplers have the same posterior.
    """
    reference = read_reference(problem)
    idata = az.from_dict({"posterior": {name: draws[name] for name in reference.index}})
    summary = az.summary(idata, round_to="none")
    ess = summary["ess_bulk"].min()
    r_hat = summary["r_hat"].max()
    medians = pd.Series({name: np.median(draws[name]) for name in reference.index})
    errors = (medians - reference["q50"]).abs() / (reference["q95"] - reference["q5"])
    return {
        "ESS / CPU s": ess / cpu_seconds,
        "min bulk ESS": ess,
        "CPU s": cpu_seconds,
        "compile s": compile_seconds,
        "warm wall s": wall_seconds,
        "cold wall s": wall_seconds + compile_seconds,
        "max R-hat": r_hat,
        "median error": errors.max(),
        "converged": float(r_hat < MAX_R_HAT and ess > MIN_ESS),
    }


def fit_with_defaults(problem, seed):
    """Return the draws of `bmc.sample`, and its wall and CPU seconds from the declaration on."""
    with measure_time() as elapsed:
        idata = bmc.sample(DECLARATIONS[problem](), random_seed=seed, progressbar=False)
    posterior = idata["posterior"]
    draws = {name: posterior[name].to_numpy() for name in posterior.data_vars}
    if "output" in posterior["sigma"].dims:
        for output in posterior["output"].to_numpy():
            draws[f"sigma_{output}"] = posterior["sigma"].sel(output=output).to_numpy()
    return draws, elapsed.wall, elapsed.cpu


def fit_in_new_process(problem, seed):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as executor:
        return executor.submit(fit_with_defaults, problem, seed).result()


def measure_bmc(problem, options):
    """Yield the settings and the result of each run, as every function in `SAMPLERS` does."""
    with tempfile.TemporaryDirectory() as cache_directory:
        cache_variables = {
            "NUMBA_CACHE_DIR": cache_directory,
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
        }
        with patch.dict(os.environ, cache_variables):
            _, cold_seconds, _ = fit_in_new_process(problem, seed=1)
            fits = [fit_in_new_process(problem, seed) for seed in range(1, options.seeds + 1)]
    _, warm_seconds, _ = fits[0]
    for fit in fits:
        yield "default", summarize_run(problem, *fit, cold_seconds - warm_seconds)


def measure_cmdstan(problem, options):
    program_name = problem.replace("-", "_")
    executable, compile_seconds = cmdstan.compile_program(program_name, options.cmdstan.resolve())
    for solver, metric, seed in product(("rk45", "bdf"), METRICS, range(1, options.seeds + 1)):
        job = build_job(problem, metric, seed, options)
        job["data"]["uses_bdf"] = int(solver == "bdf")
        fit = cmdstan.run_program(executable, job)
        yield f"{solver}, {metric}", summarize_run(problem, *fit, compile_seconds)


def measure_numpyro(problem, options):
    python = options.numpyro_python or prepare_peer_python("numpyro")
    for metric, seed in product(METRICS, range(1, options.seeds + 1)):
        with tempfile.TemporaryDirectory() as directory:
            job_path = Path(directory, "job.json")
            result_path = Path(directory, "result.npz")
            job_path.write_text(json.dumps(build_job(problem, metric, seed, options)))
            command = [python, BENCHMARK_DIRECTORY / "run_numpyro.py", job_path, result_path]
            subprocess.run(command, check=True)
            result = dict(np.load(result_path))
        seconds = [float(result[f"{name}_seconds"]) for name in ("wall", "cpu", "compile")]
        yield f"Dopri5, {metric}", summarize_run(problem, result, *seconds)


SAMPLERS = {"bmc": measure_bmc, "cmdstan": measure_cmdstan, "numpyro": measure_numpyro}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--problems", nargs="+", choices=DECLARATIONS, default=DECLARATIONS)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each setting, for a median")
    parser.add_argument(
        "--iterations", type=int, default=1_000, help="a peer's warm-up length and draw count"
    )
    parser.add_argument(
        "--cmdstan",
        type=Path,
        default=BENCHMARK_DIRECTORY.parent / ".venv-cmdstan",
        help="the directory of CmdStan's conda environment",
    )
    parser.add_argument("--numpyro-python", help="an interpreter that has NumPyro and diffrax")
    return parser.parse_args()


def print_results(problem, runs):
    """Print the median of each setting, and our speed as a multiple of each peer's best."""
    results = pd.DataFrame(runs).groupby(["sampler", "settings"], sort=False).median()
    print(f"\n{problem}\n{results.to_string(float_format='{:.4g}'.format)}")
    best_speeds = results["ESS / CPU s"].groupby("sampler").max()
    if "bmc" in best_speeds:
        for peer, speed in best_speeds.drop("bmc").items():
            print(f"bmc / best {peer}: {best_speeds['bmc'] / speed:.1f}", flush=True)


def main():
    options = parse_options()
    for problem in options.problems:
        runs = [
            {"sampler": sampler, "settings": settings} | result
            for sampler in options.samplers
            for settings, result in SAMPLERS[sampler](problem, options)
        ]
        print_results(problem, runs)


if __name__ == "__main__":
    main()
