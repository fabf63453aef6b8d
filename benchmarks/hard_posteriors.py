"""Sample the hard posteriors of `tests/hard_posteriors`, and compare each run with its reference.

The exit status is 1 if a run is both converged and wrong, or if under 95% of the traced runs
converge. With `--nautilus`, the script instead compares the CPU time to a right answer with that
of nautilus-sampler, which it installs in a separate virtual environment.
"""

import argparse
import itertools
import math
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import measure
import numpy as np
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

# This script has the name of the package, so the package's directory must come first in the path.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hard_posteriors import PROBLEMS

BMC_KINDS = ("traced", "black-box")
MIN_TRACED_CONVERGENCE_RATE = 0.95
DEFAULT_COMPARISON_CPU_LIMIT = 60.0
# A callback from compiled code may discard an exception, so the CPU limit is raised repeatedly.
CPU_LIMIT_REPEAT_SECONDS = 1.0
NAME_WIDTH = max(map(len, PROBLEMS))


@dataclass(frozen=True)
class RunResult:
    """The outcome of one run.

    `errors` lists the sample's contradictions of the reference, and `call_count` counts the calls
    of the simulator. `failure` says why the run returned no sample, or is None if it returned one.
    """

    seed: int
    cpu_seconds: float
    is_converged: bool = False
    errors: list[str] = field(default_factory=list)
    method: str | None = None
    call_count: int | None = None
    failure: str | None = None

    @property
    def is_converged_and_wrong(self):
        return self.is_converged and bool(self.errors)

    @property
    def seconds_to_right_answer(self):
        return self.cpu_seconds if self.is_converged and not self.errors else math.inf


class CpuLimitExceeded(BaseException):
    """A run has used its CPU time. It is not an `Exception`, which the library might catch."""


@contextmanager
def limit_cpu_time(seconds):
    """Raise `CpuLimitExceeded` in the block after `seconds` of CPU time, unless that is None."""

    def raise_limit_exceeded(signal_number, frame):
        raise CpuLimitExceeded(f"stopped after {seconds:g} CPU s")

    signal.signal(signal.SIGPROF, raise_limit_exceeded)
    signal.setitimer(signal.ITIMER_PROF, seconds or 0, CPU_LIMIT_REPEAT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_bmc(problem_name, kind, seed, options):
    """Declare and sample a problem in this process. The time excludes the reference."""
    problem = PROBLEMS[problem_name]
    with measure.measure_time() as elapsed, warnings.catch_warnings(action="ignore"):
        try:
            with limit_cpu_time(options.cpu_limit):
                model = problem.build_model(is_black_box=kind == "black-box")
                idata = measure.reference.sample_quietly(
                    model, seed, method=options.method, cores=1
                )
            failure = None
        except (Exception, CpuLimitExceeded) as error:
            failure = f"{type(error).__name__}: {error}"
    if failure:
        return RunResult(seed, elapsed.cpu, failure=failure)
    attrs = idata.posterior.attrs
    return RunResult(
        seed,
        elapsed.cpu,
        is_converged=bool(attrs["converged"]),
        errors=problem.find_errors(idata.posterior),
        method=attrs["method"],
        call_count=attrs.get("simulator_calls"),
    )


def run_nautilus(problem_name, seed, options):
    """Sample a problem with nautilus in a new process. The time excludes that process's imports."""
    problem = PROBLEMS[problem_name]
    python = measure.prepare_peer_python("nautilus")
    script_path = measure.BENCHMARK_DIRECTORY / "run_nautilus.py"
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "run.npz")
        process = subprocess.run(
            [python, script_path, problem_name, str(seed), str(options.cpu_limit), output_path],
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        if process.returncode == -signal.SIGPROF:
            failure = f"stopped after {options.cpu_limit:g} CPU s"
            return RunResult(seed, options.cpu_limit, failure=failure)
        process.check_returncode()
        with np.load(output_path) as file:
            output = dict(file)
    sample = dict(zip(problem.variable_names, output["points"].T, strict=True))
    return RunResult(
        seed,
        float(output["cpu_seconds"]),
        is_converged=True,
        errors=problem.find_errors(sample, output["weights"], float(output["ess"])),
        method="nautilus",
        call_count=int(output["call_count"]),
    )


def run_study(kinds, options):
    """Run every seed of each problem and kind. Print and return the results by (problem, kind)."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    results = {}
    with ProcessPoolExecutor(
        options.workers, initializer=threadpool_limits, initargs=(1,)
    ) as executor:
        futures = {
            (name, kind): [
                executor.submit(run_nautilus, name, seed, options)
                if kind == "nautilus"
                else executor.submit(run_bmc, name, kind, seed, options)
                for seed in seeds
            ]
            for name, kind in itertools.product(options.problems, kinds)
        }
        try:
            for (name, kind), seed_futures in futures.items():
                results[name, kind] = [future.result() for future in seed_futures]
                print_summary(name, kind, results[name, kind])
                print_unsuccessful_runs(results[name, kind])
        finally:
            # After an error or an interrupt, do not wait for the runs that have not started.
            executor.shutdown(cancel_futures=True)
    return results


def print_summary(label, kind, runs):
    """Print one line with the counts and the medians of `runs`."""
    converged_count = sum(run.is_converged for run in runs)
    wrong_count = sum(run.is_converged_and_wrong for run in runs)
    call_counts = [run.call_count for run in runs if run.call_count is not None]
    median_calls = f"{np.median(call_counts):,.0f}" if call_counts else "-"
    method_counts = Counter(run.method for run in runs if run.method)
    methods = ", ".join(f"{method} {count}" for method, count in method_counts.most_common())
    print(
        f"{label:<{NAME_WIDTH}} {kind:<9} {converged_count:3}/{len(runs)} converged, "
        f"{wrong_count} of them wrong; {np.median([run.cpu_seconds for run in runs]):6.2f} CPU s; "
        f"{median_calls:>9} calls; {methods}",
        flush=True,
    )


def print_unsuccessful_runs(runs):
    """Print the seed and the messages of each run that is wrong or has not converged."""
    for run in runs:
        if not run.is_converged:
            print(f"    seed {run.seed}: {run.failure or 'not converged'}", flush=True)
            continue
        for message in run.errors:
            print(f"    seed {run.seed}: WRONG: {message}", flush=True)


def check_reliability(options):
    """Run the study and print its totals. Return whether the exit status should be 0."""
    results = run_study(options.kinds, options)
    is_reliable = True
    for kind in options.kinds:
        runs = [run for name in options.problems for run in results[name, kind]]
        print_summary("total", kind, runs)
        if any(run.is_converged_and_wrong for run in runs):
            print(f"FAILED: a {kind} run is converged and wrong")
            is_reliable = False
        convergence_rate = np.mean([run.is_converged for run in runs])
        if kind == "traced" and convergence_rate < MIN_TRACED_CONVERGENCE_RATE:
            print(
                f"FAILED: {convergence_rate:.1%} of the traced runs converged; "
                f"expected at least {MIN_TRACED_CONVERGENCE_RATE:.0%}"
            )
            is_reliable = False
    return is_reliable


def compute_median_seconds(runs, cpu_limit=math.inf):
    """Return the median time to a right answer, counting `cpu_limit` for a run without one."""
    return np.median([min(run.seconds_to_right_answer, cpu_limit) for run in runs])


def compare_with_nautilus(options):
    """Print the median times to a right answer, and the geometric mean of their ratios."""
    # Workers that all created the environment at once would conflict.
    measure.prepare_peer_python("nautilus")
    kinds = [*options.kinds, "nautilus"]
    results = run_study(kinds, options)

    print("\nMedian CPU seconds to a right answer")
    print(" " * NAME_WIDTH, *(f"{kind:>10}" for kind in kinds))
    for name in options.problems:
        medians = [compute_median_seconds(results[name, kind]) for kind in kinds]
        cells = [
            f"{median:.2f}" if math.isfinite(median) else f"> {options.cpu_limit:g}"
            for median in medians
        ]
        print(f"{name:<{NAME_WIDTH}}", *(f"{cell:>10}" for cell in cells))
    for kind in options.kinds:
        print_time_ratio(results, kind, options)


def print_time_ratio(results, kind, options):
    """Print a lower bound of the geometric mean of nautilus's time over that of `kind`.

    A problem on which `kind` has no finite median time has no such bound, and is listed instead.
    """
    ratios = []
    for name in options.problems:
        bmc_seconds = compute_median_seconds(results[name, kind])
        if math.isinf(bmc_seconds):
            print(f"{kind}: {name} is excluded, because its median run gave no right answer")
            continue
        peer_seconds = compute_median_seconds(results[name, "nautilus"], options.cpu_limit)
        ratios.append(peer_seconds / bmc_seconds)
    if ratios:
        print(
            f"{kind}: nautilus takes at least {gmean(ratios):.1f} times as long "
            f"(geometric mean over {len(ratios)} of {len(options.problems)} problems)"
        )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, help="seed count (default 20, or 1 with --nautilus)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=BMC_KINDS, default=BMC_KINDS)
    parser.add_argument("--method", default="auto", help="the `method` of bmc.sample")
    parser.add_argument("--workers", type=int, help="process count (default one for each core)")
    parser.add_argument("--nautilus", action="store_true", help="compare with nautilus-sampler")
    parser.add_argument(
        "--cpu-limit",
        type=float,
        help="CPU seconds after which a run is stopped "
        f"(default no limit, or {DEFAULT_COMPARISON_CPU_LIMIT:g} with --nautilus)",
    )
    options = parser.parse_args()
    if options.seeds is None:
        options.seeds = 1 if options.nautilus else 20
    if options.cpu_limit is None and options.nautilus:
        options.cpu_limit = DEFAULT_COMPARISON_CPU_LIMIT
    if options.seeds < 1:
        parser.error(f"--seeds is {options.seeds}; expected at least 1")
    if options.cpu_limit is not None and not 0 < options.cpu_limit < math.inf:
        parser.error(f"--cpu-limit is {options.cpu_limit:g}; expected a finite positive number")
    return options


if __name__ == "__main__":
    options = parse_options()
    if options.nautilus:
        compare_with_nautilus(options)
    elif not check_reliability(options):
        sys.exit(1)
