"""The calls, accuracy and overhead of `sample(max_calls=...)` on black boxes.

The suite "nist" has ten regressions with known and with unknown noise, "lynx-hare" and
"theophylline" are ODEs, and "tantalum" is the wave code. "batches" counts the rounds on eight
workers, and "hard" runs the hard posteriors of `tests/hard_posteriors`. With `--pyvbmc`, "nist"
also runs PyVBMC, which it installs in a separate virtual environment. The suite "exact" counts the
calls of "theophylline" without `max_calls`.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import arviz as az
import budget_cases
import measure
import numpy as np
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

# A benchmark has the name of this package, so the package's directory must come first in the path.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hard_posteriors import PROBLEMS

SUITES = ("nist", "lynx-hare", "theophylline", "tantalum", "batches", "hard", "exact")
BATCH_CASE_NAMES = ("Kirby2:known", "Hahn1:unknown", "Thurber:known", "lynx-hare")
WORKER_COUNT = 8
NAME_WIDTH = 26
# An exact fit is accurate if each mean and sd is within this many Monte Carlo standard errors.
MAX_STANDARD_ERRORS = measure.reference.MAX_STANDARD_ERRORS


@dataclass(frozen=True)
class FitResult:
    """One fit. `round_count` is the number of calls that had to run one after another."""

    is_converged: bool
    is_accurate: bool
    call_count: int
    round_count: int = 0
    cpu_seconds: float = np.nan
    mean_error: float = np.nan
    sd_error: float = np.nan

    @property
    def is_right(self):
        return self.is_converged and self.is_accurate


@cache
def load_case(name, tantalum_options):
    """Return a case and its reference moments, which each process computes once."""
    if name == "lynx-hare":
        case = budget_cases.build_lynx_hare_case()
    elif name == "theophylline":
        case = budget_cases.build_theophylline_case()
    elif name == "tantalum":
        case = budget_cases.build_tantalum_case(*tantalum_options)
    else:
        problem_name, noise = name.split(":")
        case = budget_cases.build_nist_case(problem_name, is_noise_known=noise == "known")
    return case, case.compute_moments()


def compute_errors(draws, moments):
    """Return the largest error of a mean in sds, and the largest relative error of an sd."""
    mean_errors = []
    sd_errors = []
    for name, (mean, sd) in moments.items():
        values = np.asarray(draws[name])
        mean_errors.append(np.max(np.abs(values.mean(axis=(0, 1)) - mean) / sd))
        sd_errors.append(np.max(np.abs(values.std(axis=(0, 1)) / sd - 1)))
    return max(mean_errors), max(sd_errors)


def fit_case(name, seed, options, worker_count=1):
    case, moments = load_case(name, (options.tantalum_runs, options.tantalum_stride))
    model = case.declare_model()
    pool = ThreadPoolExecutor(worker_count) if worker_count > 1 else nullcontext()
    with pool as executor, measure.measure_time() as elapsed:
        idata = measure.reference.sample_quietly(
            model, seed, max_calls=case.max_calls, executor=executor, cores=1
        )
    attrs = idata.posterior.attrs
    mean_error, sd_error = compute_errors(idata.posterior, moments)
    calls_per_run = attrs["simulator_calls"] / idata.simulator_runs.sizes["run"]
    batch_call_counts = calls_per_run * np.bincount(idata.simulator_runs["run_batch"])
    return FitResult(
        is_converged=bool(attrs["converged"]),
        is_accurate=mean_error < case.max_mean_error and sd_error < case.max_sd_error,
        call_count=attrs["simulator_calls"],
        round_count=int(np.ceil(batch_call_counts / worker_count).sum()),
        cpu_seconds=elapsed.cpu,
        mean_error=mean_error,
        sd_error=sd_error,
    )


def fit_case_in_batches(name, seed, options):
    return fit_case(name, seed, options, WORKER_COUNT)


def fit_case_exactly(name, seed, options):
    """The fit has default settings, and is judged by its Monte Carlo standard errors."""
    case, moments = load_case(name, (options.tantalum_runs, options.tantalum_stride))
    with measure.measure_time() as elapsed:
        idata = measure.reference.sample_quietly(case.declare_model(), seed, cores=1)
    posterior = idata.posterior
    names = list(moments)
    mean_mcse = az.mcse(idata, var_names=names)
    sd_mcse = az.mcse(idata, var_names=names, method="sd")
    scores = []
    for variable, (mean, sd) in moments.items():
        draws = posterior[variable].values
        scores.append(np.abs(draws.mean(axis=(0, 1)) - mean) / mean_mcse[variable].values)
        scores.append(np.abs(draws.std(axis=(0, 1)) - sd) / sd_mcse[variable].values)
    max_score = max(np.max(score) for score in scores)
    attrs = posterior.attrs
    print(
        f"seed {seed}: {attrs['method']}, {attrs['simulator_calls']} calls, "
        f"largest error {max_score:.1f} standard errors",
        flush=True,
    )
    mean_error, sd_error = compute_errors(posterior, moments)
    return FitResult(
        is_converged=bool(attrs["converged"]),
        is_accurate=max_score < MAX_STANDARD_ERRORS,
        call_count=attrs["simulator_calls"],
        cpu_seconds=elapsed.cpu,
        mean_error=mean_error,
        sd_error=sd_error,
    )


def fit_hard_problem(name, seed, options):
    """The fit is judged as an exact sample is: by its 1% and 99% quantiles and its regions."""
    problem = PROBLEMS[name]
    model = problem.build_model(is_black_box=True)
    max_calls = budget_cases.count_hard_budget(model)
    with measure.measure_time() as elapsed:
        idata = measure.reference.sample_quietly(model, seed, max_calls=max_calls, cores=1)
    attrs = idata.posterior.attrs
    is_accurate = not problem.find_errors(idata.posterior)
    call_count = attrs["simulator_calls"]
    return FitResult(bool(attrs["converged"]), is_accurate, call_count, cpu_seconds=elapsed.cpu)


def fit_with_pyvbmc(name, seed, options):
    """PyVBMC counts as converged whenever it returns, which favors it."""
    case, moments = load_case(name, (options.tantalum_runs, options.tantalum_stride))
    python = options.pyvbmc_python or measure.prepare_peer_python("pyvbmc")
    script = measure.BENCHMARK_DIRECTORY / "run_pyvbmc.py"
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit.npz")
        arguments = [budget_cases.NIST_DIRECTORY, *name.split(":"), str(seed), path]
        process = subprocess.run([python, script, *arguments], capture_output=True, check=False)
        if process.returncode:
            print(f"PyVBMC failed on {name}: {process.stderr.decode().splitlines()[-1]}")
            return FitResult(is_converged=False, is_accurate=False, call_count=0)
        with np.load(path) as arrays:
            draws = dict(zip(moments, arrays["draws"].T[:, None], strict=True))
            call_count = int(arrays["call_count"])
    mean_error, sd_error = compute_errors(draws, moments)
    is_accurate = mean_error < case.max_mean_error and sd_error < case.max_sd_error
    return FitResult(True, is_accurate, call_count, mean_error=mean_error, sd_error=sd_error)


def run_seeds(fit, name, options):
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        return [fit(name, seed, options) for seed in options.seeds]


def run_cases(fit, names, options):
    """Print and return the results of each selected case, over the seeds."""
    names = [n for n in names if not options.cases or {n, n.split(":")[0]} & set(options.cases)]
    results = defaultdict(list)
    with ProcessPoolExecutor(options.processes) if options.processes > 1 else nullcontext() as pool:
        map_cases = pool.map if pool else map
        batches = map_cases(run_seeds, [fit] * len(names), names, [options] * len(names))
        for name, case_results in zip(names, batches, strict=True):
            results[name] = case_results
            print_summary(name, case_results)
    if len(results) > 1:
        print_summary("all", [result for values in results.values() for result in values])
    return results


def print_summary(label, results):
    converged = [result for result in results if result.is_converged]
    call_counts = [result.call_count for result in results]
    cpu_seconds = sum(result.cpu_seconds for result in results)
    line = (
        f"{label:<{NAME_WIDTH}} converged {len(converged)}/{len(results)}, "
        f"of those wrong {sum(not result.is_accurate for result in converged)}; "
        f"calls {np.median(call_counts):.0f} (at most {max(call_counts)}); "
        f"{cpu_seconds / max(1, sum(call_counts)):.3f} CPU s a call"
    )
    if converged and np.isfinite(converged[0].mean_error):
        line += (
            f"; worst mean {max(result.mean_error for result in converged):.2f} sd, "
            f"worst sd {max(result.sd_error for result in converged):.0%}"
        )
    print(line, flush=True)


def print_ratio(label, results, other_results, field_name):
    """Print the geometric mean ratio of a count, over the cases in which both have right fits."""
    ratios = []
    for name in results:
        counts, other_counts = (
            [getattr(result, field_name) for result in group[name] if result.is_right]
            for group in (results, other_results)
        )
        if counts and other_counts:
            ratios.append(gmean(counts) / gmean(other_counts))
    if ratios:
        print(f"{label}: {gmean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def run_suite(suite, options):
    print(suite)
    if suite == "nist":
        problem_names = measure.reference.NIST_FUNCTIONS
        names = [f"{name}:{noise}" for noise in ("known", "unknown") for name in problem_names]
        results = run_cases(fit_case, names, options)
        if options.pyvbmc:
            print("PyVBMC")
            peer_results = run_cases(fit_with_pyvbmc, names, options)
            print_ratio("calls over PyVBMC's", results, peer_results, "call_count")
    elif suite == "batches":
        results = run_cases(fit_case, BATCH_CASE_NAMES, options)
        print(f"with {WORKER_COUNT} workers")
        batch_results = run_cases(fit_case_in_batches, BATCH_CASE_NAMES, options)
        print_ratio(
            "rounds on one worker over rounds on all", results, batch_results, "round_count"
        )
    elif suite == "exact":
        run_cases(fit_case_exactly, ["theophylline"], options)
    elif suite == "hard":
        run_cases(fit_hard_problem, PROBLEMS, options)
    else:
        run_cases(fit_case, [suite], options)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="by default, all")
    parser.add_argument(
        "--cases", nargs="+", help="such as Hahn1, Hahn1:unknown, or a hard problem"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 11))
    parser.add_argument("--processes", type=int, default=1, help="cases that run at the same time")
    parser.add_argument("--pyvbmc", action="store_true")
    parser.add_argument("--pyvbmc-python", help="an interpreter that already has PyVBMC")
    parser.add_argument("--tantalum-runs", type=int, default=5_000, help="of the reference, a shot")
    parser.add_argument("--tantalum-stride", type=int, default=1, help="use every nth reading")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options()
    for suite in options.suites or SUITES:
        run_suite(suite, options)
