"""Sample one hard posterior with nautilus, in that package's virtual environment.

The signal SIGPROF ends the process when sampling has used the given number of CPU seconds.
"""

import signal
import sys
import time
from pathlib import Path

import numpy as np
from nautilus import Sampler

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hard_posteriors import PROBLEMS

# Nautilus's default of 10,000 is far above the ESS at which `bmc.sample` stops.
TARGET_ESS = 1_000

problem_name, seed, cpu_limit, output_path = sys.argv[1:]
problem = PROBLEMS[problem_name]
signal.setitimer(signal.ITIMER_PROF, float(cpu_limit))
cpu_start = time.process_time()
sampler = Sampler(
    problem.transform_prior,
    problem.compute_log_likelihood,
    n_dim=len(problem.variable_names),
    vectorized=True,
    seed=int(seed),
)
sampler.run(n_eff=TARGET_ESS)
points, log_weights, _ = sampler.posterior()
cpu_seconds = time.process_time() - cpu_start
signal.setitimer(signal.ITIMER_PROF, 0)
np.savez(
    output_path,
    points=points,
    weights=np.exp(log_weights),
    ess=sampler.n_eff,
    call_count=sampler.n_like,
    cpu_seconds=cpu_seconds,
)
