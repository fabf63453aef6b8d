"""The runs whose interrupted checkpoints of format 1 are in `stored/checkpoint_1_*.db.xz`.

Each function returns a model, the keywords of `sample`, and exact (mean, sd) by variable. The data
are synthetic.
"""

import numpy as np
import pymc as pm

import bmc_pymc as bmc

DATA = {"shot": list("aabbcc"), "x": [1.0, 2, 1, 3, 2, 4], "y": [1.1, 2.4, 0.8, 2.6, 2.1, 3.9]}
X = np.array(DATA["x"])
Y = np.array(DATA["y"])
NOISE_SD = 0.3
POPULATION_SD = 0.2


def simulate_traced(x, k):
    return k * x


def simulate_black_box(x, k):
    return float(k) * x


def build_slope_run(simulator, **keywords):
    priors = {"k": pm.Uniform.dist(0, 3)}
    model = bmc.epistemic_model(simulator, DATA, observed="y", priors=priors, noise=NOISE_SD)
    return model, keywords, {"k": (X @ Y / (X @ X), NOISE_SD / np.linalg.norm(X))}


def build_hierarchical_run(simulator, **keywords):
    params = {"k": bmc.Aleatory(pm.Normal.dist(1, 1), POPULATION_SD)}
    model = bmc.calibration_model(
        simulator,
        DATA,
        observed="y",
        experiment="shot",
        params=params,
        noise=NOISE_SD,
        centered=True,
    )
    is_same_shot = np.equal.outer(DATA["shot"], DATA["shot"])
    covariance = NOISE_SD**2 * np.eye(6) + POPULATION_SD**2 * np.outer(X, X) * is_same_shot
    weights = np.linalg.solve(covariance, X)
    precision = 1 + weights @ X
    return model, keywords, {"k_mu": ((1 + weights @ Y) / precision, precision**-0.5)}


def build_cut_run():
    """Given the cut offset, the slope is normal with a mean that is linear in the offset."""
    priors = {"k": pm.Flat.dist(), "offset": pm.Normal.dist(0, 0.5)}
    model = bmc.epistemic_model(
        lambda x, k, offset: k * x + offset, DATA, observed="y", priors=priors, noise=NOISE_SD
    )
    sd = np.hypot(NOISE_SD / np.linalg.norm(X), 0.5 * X.sum() / (X @ X))
    return model, {"cut": "offset"}, {"k": (X @ Y / (X @ X), sd), "offset": (0, 0.5)}


def build_bimodal_run():
    """Two equal modes in nine dimensions, which format 1 sampled by tempering."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=9)
        components = pm.logp(pm.Normal.dist([-1, 1], 0.3), x[:, None]).sum(axis=0)
        prior = pm.logp(pm.Normal.dist(0, 2), x).sum()
        pm.Potential("modes", pm.math.logsumexp(components) - prior)
        pm.Deterministic("first", x[0])
    return model, {}, {"first": (0, np.hypot(1, 0.3))}


RUNS = {
    "nuts": lambda: build_slope_run(simulate_traced, nuts={"target_accept": 0.9}),
    "nuts_hierarchical": lambda: build_hierarchical_run(simulate_traced),
    "independence": lambda: build_slope_run(simulate_black_box),
    "dram": lambda: build_slope_run(simulate_black_box, method="dram"),
    "gibbs": lambda: build_hierarchical_run(simulate_black_box),
    "smc": lambda: build_slope_run(simulate_black_box, method="smc"),
    "tempering": build_bimodal_run,
    "cut": build_cut_run,
}
