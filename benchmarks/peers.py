"""`make bench`: compare bmc with peer packages and hand-written PyMC, on the same data and priors.

Each implementation runs in a separate process, and its posterior is checked against quadrature.
Pass "rates" for effective draws per CPU second only, or "waits" for times to convergence only.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings

import arviz as az
import numpy as np
import nutpie
import pymc as pm
from measure import compute_min_ess, measure_time, reference, run_peer
from memory import read_peak_memory_gb
from workloads import WORKLOADS

DRAW_COUNT = 20_000
TARGET_ESS = 400
# For each workload, the peers and the step counts at which they reach about `TARGET_ESS` or more.
PEERS = [
    {"emcee": 5_000, "pymcmcstat": 20_000},
    {"emcee": 2_000, "pymcmcstat": 10_000},
    {"impala_hierarchy": 3_000},
    {"impala_hierarchy": 10_000},
    {"centered": DRAW_COUNT, "non-centered": DRAW_COUNT},
]


def measure_sampling(workload, implementation, draw_count):
    """Sample in this process. The time includes warm-up; compilation is timed separately."""
    data = workload.simulate_data()
    draw_count = int(draw_count)
    with measure_time() as compile_time:
        if implementation == "bmc":
            model = workload.declare_bmc_model(data)
            reference.sample_quietly(model, draws=100, chains=1)
        else:
            model = workload.declare_pymc_model(data, implementation)
            compiled = nutpie.compile_pymc_model(model, var_names=workload.var_names)
    with measure_time() as sampling_time:
        if implementation == "bmc":
            idata = reference.sample_quietly(
                model, draws=draw_count, var_names=workload.var_names, cores=1
            )
        else:
            idata = nutpie.sample(
                compiled, draws=draw_count, chains=4, cores=1, seed=1, progress_bar=False
            )
    draws = np.stack([idata.posterior[name] for name in workload.var_names], axis=-1)
    return {
        "seconds": sampling_time.cpu,
        "compile_seconds": compile_time.cpu,
        "peak_memory_gb": read_peak_memory_gb(),
        "draws": draws.tolist(),
    }


def measure_convergence_times(workload, implementation):
    """Return the seconds from declaration to `TARGET_ESS`, and for bmc those of a refit."""
    seconds = []
    for seed in (0, 1) if implementation == "bmc" else (0,):
        data = workload.simulate_data(seed)
        with measure_time() as elapsed:
            if implementation == "bmc":
                idata = reference.sample_quietly(workload.declare_bmc_model(data))
            else:
                model = workload.declare_pymc_model(data, implementation)
                idata = pm.sample(model=model, chains=4, cores=2, random_seed=1, progressbar=False)
        # Add the time of the further draws that the target needs. Half of a run is warm-up.
        ess_shortfall = max(0, TARGET_ESS / compute_min_ess(idata, workload.var_names) - 1)
        seconds.append(elapsed.wall + ess_shortfall * idata.posterior.attrs["sampling_time"] / 2)
    return seconds


SUBPROCESS_JOBS = {job.__name__: job for job in (measure_sampling, measure_convergence_times)}


def run_in_subprocess(job, workload_label, *arguments, **environment):
    """Call `job` in a new process with these environment variables, and return its result."""
    command = [
        sys.executable,
        __file__,
        "child",
        job.__name__,
        workload_label,
        *map(str, arguments),
    ]
    output = subprocess.run(
        command, env=os.environ | environment, check=True, stdout=subprocess.PIPE
    )
    return json.loads(output.stdout.splitlines()[-1])


def is_accurate(draws, exact_moments):
    """Whether every mean is within 0.25 posterior sd, and every sd within 15%."""
    return all(
        abs(draws[name].mean() - mean) < 0.25 * sd and abs(draws[name].std() / sd - 1) < 0.15
        for name, (mean, sd) in exact_moments.items()
    )


def compare_ess_rates():
    for (label, workload), peer_step_counts in zip(WORKLOADS.items(), PEERS, strict=True):
        data = workload.simulate_data()
        exact_moments = workload.compute_exact_moments(data)
        peer_inputs = {name: data[name].to_numpy() for name in data}
        if "shot" in data:
            peer_inputs["noise"] = workload.noise
        print(label)
        ess_rates = {}
        for implementation, step_count in {"bmc": DRAW_COUNT, **peer_step_counts}.items():
            if implementation in ("bmc", *workload.parametrizations):
                result = run_in_subprocess(
                    measure_sampling, label, implementation, step_count, OMP_NUM_THREADS="1"
                )
            else:
                result = run_peer(implementation, **peer_inputs, steps=step_count)
            draws = dict(zip(workload.var_names, np.moveaxis(result["draws"], 2, 0), strict=True))
            ess_rates[implementation] = min(map(az.ess, draws.values())) / result["seconds"]
            accuracy = "correct" if is_accurate(draws, exact_moments) else "WRONG"
            print(
                f"  {implementation:<17}{ess_rates[implementation]:9,.1f} ESS per CPU s; "
                f"compiling {result.get('compile_seconds', 0):.1f} s; "
                f"{result['peak_memory_gb']:.2f} GB; {accuracy}",
                flush=True,
            )
        bmc_rate = ess_rates.pop("bmc")
        print(f"  {bmc_rate / max(ess_rates.values()):,.1f} times the rate of the fastest peer")


def compare_convergence_times():
    for label, workload in WORKLOADS.items():
        print(label)
        for implementation in ("bmc", *workload.parametrizations):
            with tempfile.TemporaryDirectory() as directory:
                caches = {
                    "PYTENSOR_FLAGS": f"base_compiledir={directory}",
                    "NUMBA_CACHE_DIR": directory,
                }
                cold = run_in_subprocess(measure_convergence_times, label, implementation, **caches)
                warm = run_in_subprocess(measure_convergence_times, label, implementation, **caches)
            line = f"  {implementation:<12} cold {cold[0]:.1f} s, warm {warm[0]:.2f} s"
            if implementation == "bmc":
                line += f", refit {warm[1]:.2f} s"
            print(line, flush=True)


COMPARISONS = {"rates": compare_ess_rates, "waits": compare_convergence_times}

if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        warnings.simplefilter("ignore")
        job_name, label, *arguments = sys.argv[2:]
        print(json.dumps(SUBPROCESS_JOBS[job_name](WORKLOADS[label], *arguments)))
    else:
        for name in sys.argv[1:] or COMPARISONS:
            COMPARISONS[name]()
