"""Seconds from declaration to a converged answer with NUTS and with split HMC, with warm caches.

`method="auto"` takes split HMC only for a class of models in which it is at least twice as fast.
"""

import numpy as np
from measure import measure_time, reference
from workloads import HierarchicalWorkload, LineWorkload

SEEDS = (1, 2, 3)
WORKLOADS = {
    "equation 3, 100 rows": LineWorkload(100),
    "equation 4, 30,000 rows": HierarchicalWorkload(30_000, 1, 0.01),
    "nonlinear, 50 experiments": HierarchicalWorkload(50, 10, 0.05, is_linear=False),
    "nonlinear, 300 experiments": HierarchicalWorkload(300, 10, 0.05, is_linear=False),
    "nonlinear, 1,000 experiments": HierarchicalWorkload(1_000, 10, 0.05, is_linear=False),
}


def time_fit(workload, method, seed):
    data = workload.simulate_data(seed)
    with measure_time() as elapsed:
        idata = reference.sample_quietly(workload.declare_bmc_model(data), seed, method=method)
    return elapsed.wall if idata.posterior.attrs["converged"] else np.inf


if __name__ == "__main__":
    for label, workload in WORKLOADS.items():
        nuts, hmc = (
            np.median([time_fit(workload, method, seed) for seed in SEEDS])
            for method in ("nuts", "hmc")
        )
        print(f"{label:<30} NUTS {nuts:5.2f} s, HMC {hmc:5.2f} s: {nuts / hmc:.1f}", flush=True)
