"""Seconds to a converged fit of two public data sets with default settings, and their reports.

    python benchmarks/nested_cases.py ti64|fission_gas [report.html]

The Ti-6Al-4V curves were digitized for the calibration package impala. The fission-gas measurements
are from the IFPE database, and the runs of the fuel performance code TRANSURANUS are by Robertson
(2024), from OpenTURNS.
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm
from measure import measure_time, reference

import bmc_pymc as bmc

# The temperature without thermal softening, in K. It is below that of the coldest test, 77 K.
REFERENCE_TEMPERATURE = 76
# The melting point of Ti-6Al-4V, in K.
MELTING_TEMPERATURE = 1_878


def compute_flow_stress(strain, rate, T0, A, B, n, C, m):
    """Return the Johnson-Cook flow stress at the strain rate `rate` and the temperature `T0`.

    `A` is the yield stress, `B` and `n` are the coefficient and the exponent of strain hardening,
    `C` is the strain rate sensitivity, and `m` is the exponent of thermal softening. `strain` is
    clipped, because a digitized strain can be slightly below zero.
    """
    temperature = (T0 - REFERENCE_TEMPERATURE) / (MELTING_TEMPERATURE - REFERENCE_TEMPERATURE)
    return (A + B * np.maximum(strain, 1e-6) ** n) * (1 + C * np.log(rate)) * (1 - temperature**m)


def declare_ti64():
    """196 stress-strain curves from 10 labs, with Student-t noise."""
    return bmc.calibration_model(
        compute_flow_stress,
        pd.read_csv(reference.SHARED_DATA_DIRECTORY / "ti64-stress-strain.csv"),
        observed="stress",
        experiment=["lab", "curve"],
        params={
            "A": bmc.Aleatory(pm.Normal.dist(1_100, 300)),
            "B": bmc.Aleatory(pm.Normal.dist(700, 400)),
            "n": pm.Uniform.dist(0.05, 1),
            "C": pm.Normal.dist(0.015, 0.01),
            "m": pm.Uniform.dist(0.3, 2),
        },
        noise=bmc.Noise(nu=4),
        units={"stress": "MPa", "A": "MPa", "B": "MPa", "T0": "K", "rate": "1/s"},
    )


def declare_fission_gas():
    """One reading for each of 31 fuel rods, through an emulator of 225 runs."""
    directory = reference.SHARED_DATA_DIRECTORY / "fission-gas"
    inputs = pd.read_csv(directory / "inputs.csv")
    outputs = pd.read_csv(directory / "outputs.csv")
    data = pd.read_csv(directory / "measured.csv").eval("rod = experiment", engine="python")
    emulator = bmc.Emulator.fit(inputs, outputs.to_numpy(), x={"rod": list(outputs)}, random_seed=1)
    params = {
        name: bmc.Aleatory.from_distribution(
            pm.TruncatedNormal,
            mu=pm.Uniform.dist(lower, upper),
            sigma=pm.HalfNormal.dist(upper / 2),
            lower=lower,
            upper=upper,
        )
        for name, (lower, upper) in {"diff": (0.1, 40), "crack": (1e-4, 1)}.items()
    }
    options = {"observed": "release", "experiment": "experiment", "noise": "sd"}
    return bmc.calibration_model(emulator, data, params=params, **options)


CASES = {"ti64": declare_ti64, "fission_gas": declare_fission_gas}

if __name__ == "__main__":
    with measure_time() as elapsed:
        model = CASES[sys.argv[1]]()
        idata = reference.sample_quietly(model)
    attrs = idata.posterior.attrs
    print(
        f"{elapsed.wall:.0f} s ({elapsed.cpu:.0f} CPU s) by {attrs['method']}, "
        f"converged {attrs['converged']}",
        flush=True,
    )
    if sys.argv[2:]:
        bmc.report(model, idata, sys.argv[2])
