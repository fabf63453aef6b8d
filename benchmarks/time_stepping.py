"""Seconds from declaration to a converged fit of a plasticity model that is a Python loop.

    python benchmarks/time_stepping.py [--styles list array] [--calibrate-factors]

The model is Voce hardening with adiabatic heating, integrated in 100 steps, and the data are six
stress-strain curves of copper that were digitized for the calibration package impala. The loop is
written in two styles: one appends to a list, and the other fills arrays from `np.zeros`.

The coefficients of rate sensitivity and thermal softening are fixed by default. Six curves barely
separate them from the aleatory parameters, so calibrating them gives a curved ridge, on which NUTS
diverges and the fit takes many times as long.
"""

import argparse

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from measure import measure_time, reference

import bmc_pymc as bmc

STEP_COUNT = 100
ROOM_TEMPERATURE = 298.0
MELTING_TEMPERATURE = 1_356.0
# The volumetric heat capacity of copper, in MPa / K.
HEAT_CAPACITY = 3.45
# The fraction of plastic work that becomes heat (the Taylor-Quinney coefficient).
HEAT_FRACTION = 0.9
# A test is adiabatic above this strain rate, in 1 / s, and isothermal below it.
MIN_ADIABATIC_RATE = 1.0
# The usual Johnson-Cook rate sensitivity and thermal softening exponent of copper.
NOMINAL_FACTORS = {"C": 0.025, "m": 1.09}


def compute_flow_stress(strength, temperature, rate, C, m):
    """Scale the `strength` by Johnson and Cook's factors for strain rate and temperature."""
    homologous = (temperature - ROOM_TEMPERATURE) / (MELTING_TEMPERATURE - ROOM_TEMPERATURE)
    return strength * (1 + C * np.log(rate)) * (1 - homologous**m)


def simulate_with_list(strain, T0, rate, yield_stress, saturation, hardening, C, m):
    """Return the stress, for a strength that grows from `yield_stress` toward `saturation`."""
    grid = np.linspace(0, strain.max(), STEP_COUNT + 1)
    step = grid[1]
    heating = HEAT_FRACTION / HEAT_CAPACITY if rate[0] > MIN_ADIABATIC_RATE else 0.0
    strength = yield_stress
    temperature = T0[0]
    stresses = [compute_flow_stress(strength, temperature, rate[0], C, m)]
    for _ in range(STEP_COUNT):
        strength += hardening * (1 - strength / saturation) * step
        temperature += heating * stresses[-1] * step
        stresses.append(compute_flow_stress(strength, temperature, rate[0], C, m))
    return np.interp(strain, grid, np.array(stresses))


def simulate_with_arrays(strain, T0, rate, yield_stress, saturation, hardening, C, m):
    """Return the same stress as `simulate_with_list`, from preallocated arrays."""
    grid = np.linspace(0, strain.max(), STEP_COUNT + 1)
    step = grid[1]
    heating = HEAT_FRACTION / HEAT_CAPACITY if rate[0] > MIN_ADIABATIC_RATE else 0.0
    strength = np.zeros(STEP_COUNT + 1)
    temperature = np.zeros(STEP_COUNT + 1)
    stress = np.zeros(STEP_COUNT + 1)
    strength[0] = yield_stress
    temperature[0] = T0[0]
    stress[0] = compute_flow_stress(strength[0], temperature[0], rate[0], C, m)
    for i in range(1, STEP_COUNT + 1):
        strength[i] = strength[i - 1] + hardening * (1 - strength[i - 1] / saturation) * step
        temperature[i] = temperature[i - 1] + heating * stress[i - 1] * step
        stress[i] = compute_flow_stress(strength[i], temperature[i], rate[0], C, m)
    return np.interp(strain, grid, stress)


SIMULATORS = {"list": simulate_with_list, "array": simulate_with_arrays}


def declare_model(simulator, data, calibrates_factors):
    params = {
        name: bmc.Aleatory(pm.Normal.dist(np.log(median), 0.3), pm.HalfNormal.dist(0.2), log=True)
        for name, median in {"saturation": 350, "hardening": 2_000}.items()
    }
    params["yield_stress"] = pm.Uniform.dist(0, 150)
    if calibrates_factors:
        params |= {"C": pm.Uniform.dist(0, 0.1), "m": pm.Uniform.dist(0.3, 3)}
    else:
        params |= NOMINAL_FACTORS
    return bmc.calibration_model(
        simulator, data, observed="stress", experiment="curve", params=params
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--styles", nargs="+", choices=SIMULATORS, default=SIMULATORS)
    parser.add_argument("--calibrate-factors", action="store_true", help="give C and m priors")
    options = parser.parse_args()
    data = pd.read_csv(reference.SHARED_DATA_DIRECTORY / "copper-stress-strain.csv")
    for style in options.styles:
        with measure_time() as declaration:
            model = declare_model(SIMULATORS[style], data, options.calibrate_factors)
        with measure_time() as sampling:
            idata = bmc.sample(model, random_seed=1, progressbar=False)
        summary = az.summary(idata, var_names=["~aleatory_corr"], round_to=3)
        print(model, summary[["mean", "sd", "ess_bulk", "r_hat"]], sep="\n")
        print(
            f"{style}: {declaration.wall + sampling.wall:.1f} s in all "
            f"({declaration.cpu:.1f} CPU s to declare and {sampling.cpu:.1f} to sample), "
            f"smallest bulk ESS {summary.ess_bulk.min():.0f}, "
            f"largest R-hat {summary.r_hat.max():.3f}, "
            f"converged: {bool(idata.posterior.attrs['converged'])}\n"
        )


if __name__ == "__main__":
    main()
