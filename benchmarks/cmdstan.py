"""Install CmdStan from conda-forge, and compile and run the programs in `stan/` with it."""

import json
import resource
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
from measure import BENCHMARK_DIRECTORY, measure_time

CMDSTAN_REQUIREMENT = "cmdstan=2.39.0"
METRIC_ARGUMENTS = {"diagonal": "metric=diag_e", "dense": "metric=dense_e"}


def compile_program(name, environment):
    """Return the executable of `stan/<name>.stan`, and the seconds that compiling it took.

    `environment` is the directory of a conda environment, which is created on first use. Both
    results are cached in it.
    """
    if not (environment / "bin" / "cmdstan").exists():
        create_command = ["micromamba", "create", "-y", "-p", environment, "-c", "conda-forge"]
        subprocess.run([*create_command, CMDSTAN_REQUIREMENT], check=True)
    source = BENCHMARK_DIRECTORY / "stan" / f"{name}.stan"
    directory = environment / "programs" / sha256(source.read_bytes()).hexdigest()
    executable = directory / name
    timing_path = directory / "compile_seconds.txt"
    if not timing_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, directory)
        make_command = ["make", "-C", environment / "bin" / "cmdstan", executable]
        cpu_start = read_child_cpu_seconds()
        subprocess.run(
            ["micromamba", "run", "-p", environment, *make_command],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        # The compiler uses one core, so its CPU time is its wall time on an idle machine.
        timing_path.write_text(str(read_child_cpu_seconds() - cpu_start))
    return executable, float(timing_path.read_text())


def read_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_program(executable, job):
    """Return the draws of each parameter over (chain, draw), and the wall and CPU seconds.

    `job` is a dict from `ode_peers.build_job`. Each chain is one process.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "data.json").write_text(json.dumps(job["data"]))
        Path(directory, "init.json").write_text(json.dumps(job["initial_values"]))

        def run_chain(chain_id):
            length = job["iteration_count"]
            arguments = (
                f"sample num_warmup={length} num_samples={length} algorithm=hmc "
                f"{METRIC_ARGUMENTS[job['metric']]} id={chain_id} random seed={job['seed']} "
                f"data file=data.json init=init.json output file={chain_id}.csv refresh=0"
            )
            command = [executable, *arguments.split()]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            return Path(directory, f"{chain_id}.csv")

        cpu_start = read_child_cpu_seconds()
        with measure_time() as elapsed, ThreadPoolExecutor(job["core_count"]) as executor:
            output_paths = list(executor.map(run_chain, range(1, job["chain_count"] + 1)))
        cpu_seconds = read_child_cpu_seconds() - cpu_start
        chains = [pd.read_csv(path, comment="#") for path in output_paths]
    draws = {name: np.array([chain[name] for chain in chains]) for name in job["initial_values"]}
    return draws, elapsed.wall, cpu_seconds
