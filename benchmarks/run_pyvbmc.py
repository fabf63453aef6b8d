"""Fit one NIST problem with PyVBMC, in that package's virtual environment.

    python benchmarks/run_pyvbmc.py DATA_DIRECTORY PROBLEM_NAME known|unknown SEED OUTPUT_PATH

The third argument says whether the noise sd is known.

PyVBMC gets the prior's box, with its central 80% as the plausible range, and a random start in that
range. An unknown noise sd is a further parameter, with the prior that this library gives it.
"""

import json
import sys
from pathlib import Path

import numpy as np
from pyvbmc import VBMC
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from nist_functions import NIST_FUNCTIONS

PLAUSIBLE_QUANTILES = np.array([[0.1], [0.9]])
# The bounds of an unknown noise sd, as multiples of the readings' sd.
NOISE_RANGE = (1e-4, 10.0)
DRAW_COUNT = 20_000

data_directory, name, noise, seed, output_path = sys.argv[1:]
problem = json.loads(Path(data_directory, "reference.json").read_text())[name]
data = np.genfromtxt(Path(data_directory, f"{name}.csv"), delimiter=",", names=True)
bounds = [(spec["lower"], spec["upper"]) for spec in problem["parameters"].values()]
parameter_count = len(bounds)
if noise == "unknown":
    bounds.append(np.log(data["y"].std() * np.array(NOISE_RANGE)))
lower, upper = np.transpose(bounds)
call_count = 0


def compute_logp(unit_point):
    """Return the log posterior at a point of the unit cube, which spans `bounds`."""
    global call_count
    call_count += 1
    point = lower + (upper - lower) * np.ravel(unit_point)
    outputs = NIST_FUNCTIONS[name](data["x"], *point[:parameter_count])
    if noise == "known":
        return stats.norm.logpdf(data["y"], outputs, problem["residual_sd"]).sum()
    sd = np.exp(point[-1])
    log_prior = stats.t.logpdf(sd, 3, scale=data["y"].std()) + point[-1]
    return stats.norm.logpdf(data["y"], outputs, sd).sum() + log_prior


np.random.seed(int(seed))  # noqa: NPY002 (PyVBMC uses the global generator.)
ones = np.ones((1, len(bounds)))
plausible_lower, plausible_upper = PLAUSIBLE_QUANTILES[:, :, None] * ones
start = np.random.default_rng(int(seed)).uniform(plausible_lower, plausible_upper)
options = {"display": "off"}
vbmc = VBMC(compute_logp, start, 0 * ones, ones, plausible_lower, plausible_upper, options)
posterior, _ = vbmc.optimize()
draws = lower + (upper - lower) * posterior.sample(DRAW_COUNT)[0]
np.savez(output_path, draws=draws[:, :parameter_count], call_count=call_count)
