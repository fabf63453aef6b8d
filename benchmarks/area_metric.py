"""The time that the area metric takes for a million draws."""

import numpy as np
import pymc as pm
from measure import measure_time
from scipy import stats

import bmc_pymc as bmc

rng = np.random.default_rng(0)
draws = rng.gamma(3, size=1_000_000)
for label, other in {
    "a number": 3.0,
    "900,000 other draws": rng.gamma(3, size=900_000),
    "a SciPy distribution": stats.gamma(3),
    "a PyMC distribution": pm.Gamma.dist(3, 1),
}.items():
    with measure_time() as timing:
        area = bmc.area_metric(draws, other)
    print(f"against {label:<22}{area:.5f} in {timing.wall:.2f} s")
