"""Coverage of an emulator's 95% intervals outside its training range, on synthetic functions.

Each function takes `scaled_inputs` over (run, input), in which the training range is [0, 1].
"""

import warnings
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.stats import qmc

import bmc_pymc as bmc

TIME = np.linspace(0.5, 5, 10)
# Distances past the end of the first input's range, as fractions of that range.
DISTANCES = (0, 0.05, 0.15, 0.5, 1)
TEST_POINT_COUNT = 400


def simulate_kink(scaled_inputs):
    return (1 + scaled_inputs**2) * np.log1p(TIME) + 2 * np.maximum(scaled_inputs - 1, 0) * TIME


def simulate_saturation(scaled_inputs):
    return scaled_inputs.clip(0, 1) * TIME


def simulate_jump(scaled_inputs):
    return scaled_inputs.sum(axis=1) + 0.5 * (scaled_inputs[:, 0] > 1.05)


def simulate_growth(scaled_inputs):
    return np.exp(4 * scaled_inputs[:, 0])


def simulate_oscillator(scaled_inputs):
    frequency = 1 + scaled_inputs[:, :1]
    return frequency * np.exp(-0.3 * scaled_inputs[:, 1:] * TIME) * np.cos(frequency * TIME)


def simulate_ishigami(scaled_inputs):
    first, second, third = np.pi * (2 * scaled_inputs.T - 1)
    return np.sin(first) * (1 + 0.1 * third**4) + 7 * np.sin(second) ** 2


# Each function, its number of inputs and its number of runs.
CASES = {
    "kink at the end of the range": (simulate_kink, 1, 40),
    "saturation at the end of the range": (simulate_saturation, 1, 20),
    "jump 5% outside": (simulate_jump, 2, 40),
    "exponential growth": (simulate_growth, 1, 30),
    "damped oscillator": (simulate_oscillator, 2, 60),
    "Ishigami": (simulate_ishigami, 3, 150),
}


def measure_coverage(simulate, input_count, run_count):
    """Yield the coverage in each interval of `DISTANCES`."""
    rng = np.random.default_rng(0)
    columns = list("abc")[:input_count]
    design = qmc.LatinHypercube(input_count, rng=1).random(run_count)
    outputs = simulate(design)
    emulator = bmc.Emulator.fit(
        pd.DataFrame(design, columns=columns),
        outputs,
        x={"time": TIME} if outputs.ndim > 1 else None,
        random_seed=1,
        progressbar=False,
    )
    for low, high in pairwise(DISTANCES):
        points = rng.random((TEST_POINT_COUNT, input_count))
        points[:, 0] = 1 + rng.uniform(low, high, TEST_POINT_COUNT)
        predicted = emulator.predict(pd.DataFrame(points, columns=columns))
        errors = np.abs(predicted["mean"].values - simulate(points))
        yield np.mean(errors <= 1.96 * predicted["sd"].values)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the emulator extrapolates")
    for name, (simulate, input_count, run_count) in CASES.items():
        cells = [f"{value:.0%}" for value in measure_coverage(simulate, input_count, run_count)]
        print(f"| {name} | {run_count} | {' | '.join(cells)} |")
