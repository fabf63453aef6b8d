"""Calibrate to two sets of public measurements, and write reports to a given directory."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from measure import measure_time, reference

import bmc_pymc as bmc


def declare_pipe_model():
    def compute_friction(reynolds, a, b):
        return a * reynolds**b

    data = pd.read_csv(reference.SHARED_DATA_DIRECTORY / "pipe-friction.csv").query(
        "reynolds > 4000"
    )
    params = {"a": bmc.Aleatory(pm.Normal.dist(0.3, 0.3)), "b": pm.Uniform.dist(-1, 0)}
    return bmc.calibration_model(
        compute_friction, data, observed="friction", experiment="series", params=params
    )


def declare_johnson_cook_model():
    def compute_stress(strain, strain_rate, temperature, A, B, n, C, m):
        # Measured from absolute zero, since some curves lie below room temperature.
        softening = 1 - (temperature / 893) ** m
        return (A + B * strain**n) * (1 + C * np.log(strain_rate)) * softening

    # Each curve starts at zero stress, which is not on the flow curve.
    data = pd.read_csv(reference.SHARED_DATA_DIRECTORY / "al5083-stress-strain.csv").query(
        "stress > 0"
    )
    prior_bounds = {"A": (0, 600), "B": (0, 2_000), "n": (0, 1.5), "C": (-0.05, 0.1), "m": (0.1, 5)}
    priors = {name: pm.Uniform.dist(*bounds) for name, bounds in prior_bounds.items()}
    return bmc.epistemic_model(
        compute_stress, data, observed="stress", experiment="curve", priors=priors
    )


if __name__ == "__main__":
    output_directory = Path(*sys.argv[1:])
    for name, declare_model in {
        "pipe": declare_pipe_model,
        "johnson_cook": declare_johnson_cook_model,
    }.items():
        with measure_time() as fit_time:
            model = declare_model()
            idata = reference.sample_quietly(model)
        with measure_time() as report_time:
            path = bmc.report(model, idata, output_directory / f"{name}.html")
        print(f"{path}: fitted in {fit_time.wall:.1f} s, reported in {report_time.wall:.1f} s")
