"""Simulator calls to an ESS of 400 on the NIST problems as black boxes, against pymcmcstat's DRAM.

The peer gets a multi-start least-squares search and a first proposal from its Jacobian. Its calls
are counted only until its chain first reaches that ESS, which favors it, because a real user
would not know when to stop.
"""

import inspect
import json
import subprocess
import tempfile
from pathlib import Path

import arviz as az
import numpy as np
from measure import BENCHMARK_DIRECTORY, prepare_peer_python, reference
from scipy.stats import gmean

SEEDS = (1, 2, 3)


def is_accurate(draws, parameters):
    mean_error, sd_error = reference.compute_nist_errors(draws, parameters)
    return mean_error < 0.2 and sd_error < 0.15


def count_bmc_calls(name, seed):
    """Return the simulator calls of a default fit, or NaN if the fit is not accurate."""
    call_count = 0

    def wrap_with_counter(function):
        def call_and_count(**arguments):
            nonlocal call_count
            call_count += 1
            return function(**arguments)

        call_and_count.__signature__ = inspect.signature(function)
        return reference.make_black_box(call_and_count)

    model, parameters = reference.declare_nist_model(name, wrap_with_counter)
    posterior = reference.sample_quietly(model, seed, cores=1).posterior
    return (
        call_count
        if posterior.attrs["converged"] and is_accurate(posterior, parameters)
        else np.nan
    )


def count_pymcmcstat_calls(name, seed):
    """Return pymcmcstat's simulator calls to an ESS of 400, or NaN if it is not accurate."""
    data_directory = reference.SHARED_DATA_DIRECTORY / "nist"
    parameters = json.loads((data_directory / "reference.json").read_text())[name]["parameters"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "run.npz"
        command = [
            prepare_peer_python("pymcmcstat"),
            BENCHMARK_DIRECTORY / "run_pymcmcstat.py",
            data_directory,
            name,
            str(seed),
            path,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with np.load(path) as result:
            chain = result["chain"]
            cumulative_calls = result["calls"]
    for length in np.geomspace(1_000, len(chain), 60).astype(int):
        draws = dict(zip(parameters, chain[length // 10 : length].T, strict=True))
        bulk_and_tail_ess = [
            (az.ess(values[None]), az.ess(values[None], method="tail", prob=0.95))
            for values in draws.values()
        ]
        if np.min(bulk_and_tail_ess) >= 400:
            return cumulative_calls[length - 1] if is_accurate(draws, parameters) else np.nan
    return np.nan


if __name__ == "__main__":
    ratios = []
    for name in reference.NIST_FUNCTIONS:
        counters = (count_bmc_calls, count_pymcmcstat_calls)
        call_counts = np.array(
            [[counter(name, seed) for seed in SEEDS] for counter in counters], float
        )
        bmc_calls, peer_calls = gmean(call_counts, axis=1, nan_policy="omit")
        ratios.append(bmc_calls / peer_calls)
        bmc_accurate_count, peer_accurate_count = np.isfinite(call_counts).sum(axis=1)
        print(
            f"{name:<10}{bmc_calls:8.0f}{peer_calls:8.0f}  "
            f"accurate in {bmc_accurate_count} and {peer_accurate_count} of {len(SEEDS)}",
            flush=True,
        )
    print(f"geometric mean of bmc's calls over the peer's: {gmean(ratios, nan_policy='omit'):.2f}")
