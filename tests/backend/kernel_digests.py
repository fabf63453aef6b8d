"""A script that prints a digest of the results of each family of kernels, on synthetic data.

The arguments name the families, in the order in which they run. Without arguments, all run.
"""

import json
import sys
import warnings
from hashlib import sha256

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import bmc_pymc as bmc

EXPERIMENT_COUNT = 12
ROWS_PER_EXPERIMENT = 40
RNG = np.random.default_rng(3)
DATA = {
    "unit": np.repeat(np.arange(EXPERIMENT_COUNT), ROWS_PER_EXPERIMENT),
    "x": np.tile(np.linspace(0, 3, ROWS_PER_EXPERIMENT), EXPERIMENT_COUNT),
    "z": RNG.uniform(size=EXPERIMENT_COUNT * ROWS_PER_EXPERIMENT),
}
DATA["y"] = RNG.normal(2 * np.tanh(0.8 * DATA["x"]), 0.1)


def simulate_saturation(x, gain, rate):
    return gain * np.tanh(rate * x)


def simulate_saturation_with_scan(x, gain, rate):
    states = pytensor.scan(
        lambda state, x, rate: state + rate * x * (1 - state**2) / 4,
        outputs_info=pt.zeros_like(x),
        non_sequences=[x, rate],
        n_steps=4,
        return_updates=False,
    )
    return gain * states[-1]


def declare_model(simulator=simulate_saturation, is_aleatory=False, **options):
    gain = pm.Uniform.dist(1, 3)
    params = {
        "gain": bmc.Aleatory(gain) if is_aleatory else gain,
        "rate": pm.Uniform.dist(0.5, 1.2),
    }
    return bmc.calibration_model(
        simulator, DATA, observed="y", experiment="unit", params=params, **options
    )


def declare_emulated_model():
    ranges = {"gain": (1, 3), "rate": (0.5, 1.2)}
    grid = {"x": np.linspace(0, 3, 20)}
    runs = bmc.run_design(simulate_saturation, ranges, 40, x=grid, random_seed=1, progressbar=False)
    emulator = bmc.Emulator.fit(runs["inputs"], runs["outputs"], random_seed=1, progressbar=False)
    return declare_model(emulator)


def sample_briefly(model, **options):
    return bmc.sample(
        model, draws=20, tune=20, chains=2, cores=1, random_seed=1, progressbar=False, **options
    )


FIT_BY_KERNEL_FAMILY = {
    "gaussian": lambda: sample_briefly(declare_model()),
    "aleatory": lambda: sample_briefly(declare_model(is_aleatory=True), method="nuts"),
    "kalman": lambda: sample_briefly(declare_model(discrepancy=bmc.Discrepancy("x"))),
    "dense": lambda: sample_briefly(declare_model(discrepancy=bmc.Discrepancy(["x", "z"]))),
    "emulator": lambda: sample_briefly(declare_emulated_model()),
    "black_box": lambda: sample_briefly(
        declare_model(lambda x, gain, rate: simulate_saturation(x, float(gain), float(rate)))
    ),
    "pytensor": lambda: sample_briefly(declare_model(simulate_saturation_with_scan)),
    "pymc": lambda: sample_briefly(declare_model(), step=pm.NUTS),
}


def compute_digest(idata):
    arrays = [*idata.posterior.data_vars.values(), idata.sample_stats.get("lp", 0.0)]
    return sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16]


if __name__ == "__main__":
    warnings.simplefilter("ignore", bmc.ConvergenceWarning)
    names = sys.argv[1:] or FIT_BY_KERNEL_FAMILY
    digests = {name: compute_digest(FIT_BY_KERNEL_FAMILY[name]()) for name in names}
    print(json.dumps(digests, sort_keys=True))
