"""The report of a calibration of Paris' law to Virkler's crack growth data, with a margin.

    python benchmarks/virkler_report.py [report.html]

The data are the crack lengths of 68 specimens, measured by Virkler et al. (1979), and
digitized from a figure.
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm
from measure import reference

import bmc_pymc as bmc

# The stress range of the tests, in MPa.
STRESS_RANGE = 48.26
# The crack length at the start of each test, in m.
INITIAL_LENGTH = 0.009
# The crack length that counts as a failure, in m. It is chosen within the range of the data.
CRITICAL_LENGTH = 0.035
# The stress intensity range at which `rate` is the growth rate, in MPa √m. It is in the middle of
# the tests, so `rate` and `m` are far less correlated than Paris' coefficient and `m`.
REFERENCE_INTENSITY = 10.0
# The life for which the report gives the probability of failure, in kilocycles.
SERVICE_LIFE = 195


def compute_initial_growth(rate, m):
    """Return the relative growth of the crack per kilocycle, at its initial length."""
    intensity = STRESS_RANGE * np.sqrt(np.pi * INITIAL_LENGTH)
    return 1e-3 * rate * (intensity / REFERENCE_INTENSITY) ** m / INITIAL_LENGTH


def compute_crack_length(kcyc, rate, m):
    """Return the crack length in mm, from Paris' law `da/dN = rate (ΔK / ΔK_ref)^m`."""
    exponent = 1 - m / 2
    base = 1 + exponent * compute_initial_growth(rate, m) * kcyc
    return 1e3 * INITIAL_LENGTH * np.maximum(base, 1e-6) ** (1 / exponent)


def compute_life(rate, m):
    """Return the kilocycles after which the crack reaches `CRITICAL_LENGTH`."""
    exponent = 1 - m / 2
    length_ratio = CRITICAL_LENGTH / INITIAL_LENGTH
    return {"life": (length_ratio**exponent - 1) / (exponent * compute_initial_growth(rate, m))}


def declare_model():
    return bmc.calibration_model(
        compute_crack_length,
        pd.read_csv(reference.SHARED_DATA_DIRECTORY / "virkler.csv"),
        observed="a",
        experiment="specimen",
        params={
            "rate": bmc.Aleatory(pm.Normal.dist(np.log(0.08), 0.5), log=True),
            "m": bmc.Aleatory(pm.Normal.dist(3.5, 0.5)),
        },
        noise=bmc.Noise(log=True),
        units={"a": "mm", "kcyc": "kilocycles", "rate": "mm/kilocycle"},
    )


def write_report(model, idata, path):
    life = bmc.propagate(model, idata, compute_life, units="kilocycles", random_seed=1)
    extras = {
        "Life that 99% of specimens exceed": bmc.tolerance_limit(life, coverage=0.99, side="lower"),
        "Probability of failure in service": bmc.exceedance(life, below=SERVICE_LIFE),
        "Distribution of the life": bmc.plots.pbox(bmc.pbox(life)),
    }
    return bmc.report(model, idata, path, title="Fatigue crack growth (Virkler)", extras=extras)


if __name__ == "__main__":
    model = declare_model()
    path = sys.argv[1] if sys.argv[1:] else "virkler.html"
    print(write_report(model, reference.sample_quietly(model), path))
