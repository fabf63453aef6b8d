"""Reference solutions, synthetic data, and assertions whose tolerance is the Monte Carlo error."""

import functools
import json
import re
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from nist_functions import NIST_FUNCTIONS
from scipy.linalg import block_diag

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs

ROOT = Path(__file__).parents[1]
SHARED_DATA_DIRECTORY = ROOT.parent / "shared" / "data"
# The tolerance of a comparison. Over the suite's few hundred comparisons, the probability of a
# false failure is below 1%.
MAX_STANDARD_ERRORS = 4.5


def make_black_box(function):
    """Wrap `function` so that it cannot be traced, by converting its arguments to NumPy values."""

    @functools.wraps(function)
    def call(**arguments):
        return function(**{name: np.asanyarray(value)[()] for name, value in arguments.items()})

    return call


def declare_nist_model(name, wrap=lambda function: function):
    """Return the model, with uniform priors and known noise, and its reference values.

    The model's simulator is `wrap` applied to the NIST function `name`. The reference values give
    each parameter's prior bounds and its posterior mean and sd.
    """
    problem = json.loads((SHARED_DATA_DIRECTORY / "nist" / "reference.json").read_text())[name]
    parameters = problem["parameters"]
    model = bmc.epistemic_model(
        wrap(NIST_FUNCTIONS[name]),
        pd.read_csv(SHARED_DATA_DIRECTORY / "nist" / f"{name}.csv"),
        observed="y",
        priors={
            key: pm.Uniform.dist(spec["lower"], spec["upper"]) for key, spec in parameters.items()
        },
        noise=problem["residual_sd"],
    )
    return model, parameters


def compute_nist_errors(draws, parameters):
    """Return the largest error of a mean, in posterior sds, and largest relative error of an sd."""
    mean_errors = [
        (np.mean(draws[name]) - spec["posterior_mean"]) / spec["posterior_sd"]
        for name, spec in parameters.items()
    ]
    sd_errors = [
        np.std(draws[name]) / spec["posterior_sd"] - 1 for name, spec in parameters.items()
    ]
    return float(np.abs(mean_errors).max()), float(np.abs(sd_errors).max())


def read_flyer_table(name):
    """Return the inputs, outputs and `x` of the hydrocode runs of "al5083" or "copper".

    Each row simulates flyer-plate impacts, and the outputs are velocities in m/s. `x` labels the
    output columns: with the names of 12 velocity features for "al5083", or times for "copper".
    """
    directory = SHARED_DATA_DIRECTORY / f"{name}-flyer"
    inputs, outputs = (pd.read_csv(directory / f"{stem}.csv") for stem in ("inputs", "outputs"))
    x = {"feature": list(outputs)} if name == "al5083" else {"time": outputs.columns.astype(float)}
    return inputs, outputs.to_numpy(), x


def compute_flyer_error(name, residuals, outputs):
    """Return the mean over features of RMSE / sd for "al5083", or the RMSE in m/s for "copper"."""
    if name == "al5083":
        return np.mean(np.sqrt(np.mean(residuals**2, axis=0)) / outputs.std(axis=0))
    return np.sqrt(np.mean(residuals**2))


def sample_quietly(model, random_seed=1, **options):
    return bmc.sample(model, random_seed=random_seed, progressbar=False, **options)


def assert_moments(draws, mean, sd):
    """Assert that `draws`, of shape (chain, draw), have this mean and sd."""
    draws = np.asarray(draws)
    assert abs(draws.mean() - mean) < MAX_STANDARD_ERRORS * az.mcse(draws), (draws.mean(), mean)
    sd_tolerance = MAX_STANDARD_ERRORS * az.mcse(draws, method="sd")
    assert abs(draws.std() - sd) < sd_tolerance, (draws.std(), sd)


def assert_same_moments(first, second):
    """Assert that two samples of shape (chain, draw) have the same mean and sd."""
    first, second = np.asarray(first), np.asarray(second)
    for method, moment in (("mean", np.mean), ("sd", np.std)):
        error = np.hypot(az.mcse(first, method=method), az.mcse(second, method=method))
        assert abs(moment(first) - moment(second)) < MAX_STANDARD_ERRORS * error


def compute_grid_moments(log_density, **axes):
    """Return each variable's (mean, sd) by the midpoint rule. Axes are (low, high, point count)."""
    midpoints = [low + (np.arange(n) + 0.5) * (high - low) / n for low, high, n in axes.values()]
    grid = dict(zip(axes, np.meshgrid(*midpoints, indexing="ij"), strict=True))
    logp = log_density(**grid)
    weights = np.exp(logp - logp.max())
    weights /= weights.sum()
    moments = {}
    for name, values in grid.items():
        mean = (weights * values).sum()
        moments[name] = (mean, np.sqrt((weights * (values - mean) ** 2).sum()))
    return moments


def assert_posterior_moments(idata, moments):
    """Assert that each variable in `moments` has the (mean, sd) given there."""
    assert moments, "moments is empty, so nothing would be compared"
    for name, (mean, sd) in moments.items():
        assert_moments(idata.posterior[name], mean, sd)
        # Outliers from a faulty sampler inflate its MCSE, so also apply the MCSE of an ESS of 400.
        assert abs(idata.posterior[name].std() / sd - 1) < MAX_STANDARD_ERRORS / np.sqrt(400)


def simulate_line(x, k):
    return k * x


def simulate_equation_4(rows, seed=0, psi=0.1, sigma=0.01):
    """Return a synthetic table of `rows` rows from Porter and Mousseau's equation 4.

    The model is `y = k x + noise`, with `x` uniform on [0, 1). Each row has its own slope `k`,
    which is normal with mean 1 and sd `psi`. The noise is normal with mean 0 and sd `sigma`.
    With `psi=0` every row has the same slope, which is their equation 3.
    """
    rng = np.random.default_rng(seed)
    x = rng.random(rows)
    return pd.DataFrame({"x": x, "y": rng.normal(1, psi, rows) * x + rng.normal(0, sigma, rows)})


def simulate_grouped_data(simulator, experiments=8, readings=6, spread=0.2, sigma=0.05, seed=0):
    """Return a synthetic table of `y = simulator(x, k) + noise`, with its rows in random order.

    Each experiment has a label in the column "shot", `readings` rows, and its own `k`, which is
    normal with mean 1 and sd `spread`. The noise has the sd `sigma`.
    """
    rng = np.random.default_rng(seed)
    experiment_indices = rng.permutation(np.arange(experiments * readings) % experiments)
    x = rng.uniform(0.1, 1, len(experiment_indices))
    y = simulator(x, rng.normal(1, spread, experiments)[experiment_indices]) + rng.normal(
        0, sigma, len(x)
    )
    return pd.DataFrame({"shot": [f"s{i:02}" for i in experiment_indices], "x": x, "y": y})


def compute_log_likelihood(model, **values):
    """Return the log likelihood at these values of the free variables, without compiling."""
    replacements = {model[name]: np.asarray(value, dtype=float) for name, value in values.items()}
    logp = model.graphs.reading_distribution.build_logp(model.graphs.y)
    return float(evaluate_graphs([logp], replacements)[0])


def run_code_blocks(*pages):
    """Run the Python blocks of the Markdown `pages` in order, and return their global namespace."""
    namespace = {}
    block_count = 0
    for page in pages:
        for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
            exec(compile(block, page, "exec"), namespace)
            block_count += 1
    assert block_count, f"no Python code block found in {pages}"
    return namespace


def compute_gp_covariance(kernel, points, sigma, lengthscale, others=None):
    """Return the covariance of `points` with `others`, parametrized as in `pm.gp.cov`."""
    first, second = (
        np.asarray(x) / lengthscale for x in (points, points if others is None else others)
    )
    distance = np.sqrt(((first[:, None] - second) ** 2).sum(axis=-1))
    if kernel == "expquad":
        return sigma**2 * np.exp(-(distance**2) / 2)
    if kernel == "matern32":
        scaled = distance * np.sqrt(3)
        return sigma**2 * (1 + scaled) * np.exp(-scaled)
    assert kernel == "matern52", f"kernel is {kernel!r}, not expquad, matern32 or matern52"
    scaled = distance * np.sqrt(5)
    return sigma**2 * (1 + scaled + scaled**2 / 3) * np.exp(-scaled)


class LinearGaussian:
    """`k x + offset + delta + noise` on synthetic data, with every scale known.

    The posterior of `k` and the offsets is Gaussian. It follows from their `design_matrix` and
    `prior_covariance`, and from `error_covariance`, which is that of `delta` plus the noise.
    `delta` is the Gaussian-process discrepancy, and each shot (experiment) has its own offset.
    """

    SHOT_COUNT = 4
    OFFSET_SD = 0.2

    def __init__(self, regularize=None, **discrepancy):
        self.regularize = regularize
        self.discrepancy = {"over": "x", "sigma": 0.1, "lengthscale": 0.3} | discrepancy
        data = simulate_grouped_data(
            simulate_line, experiments=self.SHOT_COUNT, readings=7, spread=0.05
        )
        self.data = data.assign(y=data.y + 0.3)
        self.design_matrix = self.build_design(self.data)
        common_variance = 1 / self.SHOT_COUNT if regularize == "hierarchical" else 0.0
        self.prior_covariance = block_diag(
            4.0, self.OFFSET_SD**2 * (np.eye(self.SHOT_COUNT) + common_variance)
        )
        process_covariance = self.compute_process_covariance(self.data, self.data)
        self.error_covariance = process_covariance + 0.05**2 * np.eye(len(data))

    def build_design(self, data):
        return np.column_stack(
            [data.x, *(data.shot == f"s{j:02}" for j in range(self.SHOT_COUNT))]
        ).astype(float)

    def compute_process_covariance(self, first, second):
        kernel = self.discrepancy.get("kernel", "matern52")
        covariance = compute_gp_covariance(kernel, first[["x"]], 0.1, 0.3, second[["x"]])
        if self.discrepancy.get("shared", False):
            return covariance
        is_same_shot = np.equal.outer(first.shot.to_numpy(), second.shot.to_numpy())
        return np.where(is_same_shot, covariance, 0.0)

    def declare_model(self, wrap=None):
        def simulator(x, k, offset):
            return k * x + offset

        offset = bmc.Nuisance(pm.Normal.dist(0, self.OFFSET_SD), regularize=self.regularize)
        return bmc.kennedy_ohagan_model(
            wrap(simulator) if wrap else simulator,
            self.data,
            observed="y",
            priors={"k": pm.Normal.dist(0, 2), "offset": offset},
            experiment="shot",
            noise=0.05,
            discrepancy=bmc.Discrepancy(**self.discrepancy),
        )

    def compute_full_posterior(self):
        """Return the posterior mean and covariance of `k` and the offsets."""
        weighted_design = np.linalg.solve(self.error_covariance, self.design_matrix).T
        cov = np.linalg.inv(
            np.linalg.inv(self.prior_covariance) + weighted_design @ self.design_matrix
        )
        return cov @ weighted_design @ self.data.y, cov

    def compute_cut_posterior(self):
        """Return the mean and covariance of `k` and the offsets, if offsets keep their prior."""
        weighted_design = np.linalg.solve(self.error_covariance, self.data.x)
        slope_prior_precision = 0.25
        variance = 1 / (slope_prior_precision + weighted_design @ self.data.x)
        offset_jacobian = np.vstack(
            [-variance * weighted_design @ self.design_matrix[:, 1:], np.eye(self.SHOT_COUNT)]
        )
        cov = offset_jacobian @ self.prior_covariance[1:, 1:] @ offset_jacobian.T
        cov[0, 0] += variance
        return np.append(variance * weighted_design @ self.data.y, np.zeros(self.SHOT_COUNT)), cov

    def assert_matches(self, idata, mean, cov):
        """Compare the moments of `k`, of each offset, and of their sum."""
        draws = np.dstack([idata.posterior["k"], idata.posterior["offset"]])
        for weights in [*np.eye(len(mean)), np.ones(len(mean))]:
            assert_moments(draws @ weights, weights @ mean, np.sqrt(weights @ cov @ weights))
