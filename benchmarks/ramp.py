"""A cheap synthetic problem sized like the tantalum study: 9 traces and 2 + 28 parameters."""

import numpy as np
import pandas as pd
import pymc as pm

import bmc_pymc as bmc

SHOT_COUNT = 9
# The prior sds of the nuisance parameters, which are factors with the mean 1.
NUISANCE_SDS = {"density": 0.003, "scale": 0.004, "driver": 0.003, "sample": 0.003}
PHYSICAL_BOUNDS = {"bulk": (155, 215), "stiffening": (2.9, 4.9)}


def simulate_velocity(time, drive, bulk, stiffening, density, scale, driver, sample):
    arrival_time = 0.1 * driver + 0.3 * sample * np.sqrt(190 * density / bulk)
    ramp = 0.5 * (1 + np.tanh((time - arrival_time) * (4 + stiffening * drive * scale)))
    return 1_000 * drive * scale**2 * ramp / np.sqrt(density * bulk / 190)


def simulate_data(point_count=200, seed=0):
    """Draw `point_count` readings a shot. They include a sinusoid that the simulator omits."""
    rng = np.random.default_rng(seed)
    shot = np.repeat(np.arange(SHOT_COUNT), point_count)
    time = np.tile(np.linspace(0, 1, point_count), SHOT_COUNT)
    drive = np.linspace(0.8, 2, SHOT_COUNT)[shot]
    nuisance_values = {}
    for name, sd in NUISANCE_SDS.items():
        shot_values = rng.normal(1, sd, SHOT_COUNT)
        nuisance_values[name] = shot_values[0] if name == "density" else shot_values[shot]
    model_error = 12 * np.sin(9 * time + rng.uniform(0, 6, SHOT_COUNT)[shot])
    v = rng.normal(simulate_velocity(time, drive, 191, 3.8, **nuisance_values) + model_error, 5)
    return pd.DataFrame({"shot": shot, "time": time, "drive": drive, "v": v})


def declare_model(data, regularize=None, kernel="matern52"):
    params = {name: pm.Uniform.dist(*bounds) for name, bounds in PHYSICAL_BOUNDS.items()}
    for name, sd in NUISANCE_SDS.items():
        is_shared = name == "density"
        params[name] = bmc.Nuisance(
            pm.Normal.dist(1, sd), is_shared, None if is_shared else regularize
        )
    discrepancy = bmc.Discrepancy("time", kernel=kernel)
    return bmc.calibration_model(
        simulate_velocity,
        data,
        observed="v",
        experiment="shot",
        params=params,
        discrepancy=discrepancy,
    )
