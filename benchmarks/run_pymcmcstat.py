"""Sample one NIST problem with pymcmcstat's DRAM, in that package's virtual environment."""

import json
import sys
from pathlib import Path

import numpy as np
from pymcmcstat.MCMC import MCMC
from scipy.optimize import least_squares

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from nist_functions import NIST_FUNCTIONS

data_directory, name, seed, output_path = sys.argv[1:]
problem = json.loads((Path(data_directory) / "reference.json").read_text())[name]
table = np.genfromtxt(Path(data_directory) / f"{name}.csv", delimiter=",", names=True)
low, high = np.array([(spec["lower"], spec["upper"]) for spec in problem["parameters"].values()]).T
evaluated_points = []


def compute_residuals(theta):
    evaluated_points.append(tuple(np.ravel(theta)))
    with np.errstate(all="ignore"):
        scaled = (table["y"] - NIST_FUNCTIONS[name](table["x"], *evaluated_points[-1])) / problem[
            "residual_sd"
        ]
    return np.nan_to_num(scaled, nan=1e100).clip(-1e100, 1e100)


def find_best_fit(rng):
    """Run multi-start least squares until three starts agree on the optimum, as bmc does."""
    fits = []
    while sum(fit.cost < fits[0].cost + 0.5 for fit in fits) < 3 and len(fits) < 120:
        start = rng.uniform(low, high)
        fits.append(
            least_squares(
                compute_residuals, start, bounds=(low, high), x_scale="jac", ftol=1e-4, max_nfev=60
            )
        )
        fits.sort(key=lambda fit: fit.cost)
    return fits[0]


best_fit = find_best_fit(np.random.default_rng(int(seed)))
search_call_count = len(evaluated_points)
covariance_factor = np.linalg.inv(np.linalg.qr(best_fit.jac, mode="r"))
sampler = MCMC(rngseed=int(seed))
sampler.data.add_data_set(table["x"], table["y"])
for key, start, lower, upper in zip(problem["parameters"], best_fit.x, low, high, strict=True):
    sampler.parameters.add_model_parameter(key, start, lower, upper)
sampler.model_settings.define_model_settings(
    sos_function=lambda theta, data: (compute_residuals(theta) ** 2).sum(), sigma2=1.0
)
sampler.simulation_options.define_simulation_options(
    nsimu=12_000 * len(low),
    method="dram",
    qcov=2.38**2 / len(low) * covariance_factor @ covariance_factor.T,
    waitbar=False,
    verbosity=0,
)
sampler.run_simulation()
chain = sampler.simulation_results.results["chain"]
# The cost of each draw is the number of simulator calls up to the first evaluation of its point.
first_call_by_point = {theta: i + 1 for i, theta in reversed(list(enumerate(evaluated_points)))}
np.savez(
    output_path,
    chain=chain,
    calls=[max(search_call_count, first_call_by_point[tuple(row)]) for row in chain],
)
