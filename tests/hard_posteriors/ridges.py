"""Posteriors that lie along a thin curved ridge."""

import numpy as np

from .epistemic import EpistemicProblem
from .judge import Interval
from .priors import Normal, Uniform
from .problem import simulate_data


def build_product():
    """A bar's stiffness determines only the combination `modulus * area / length`."""

    def simulate_force(extension, modulus, area, length):
        return modulus * area / length * extension

    columns = {"extension": np.linspace(0.1, 1, 10)}
    true_values = {"modulus": 2.0, "area": 1.5, "length": 1.2}
    return EpistemicProblem(
        simulator=simulate_force,
        data=simulate_data(simulate_force, columns, true_values, 0.01),
        priors={"modulus": Normal(2, 1), "area": Uniform(0.2, 5), "length": Uniform(0.5, 3)},
        noise_sd=0.01,
        cell_counts={"area": 500, "length": 500},
        bisection_count=0,
    )


def build_power_law():
    """A creep law with a threshold stress is fitted over a narrow range of stresses."""

    def simulate_creep_rate(stress, coefficient, threshold, exponent):
        return coefficient * (stress - threshold) ** exponent

    columns = {"stress": np.linspace(8, 10, 20)}
    true_values = {"coefficient": 0.02, "threshold": 3.0, "exponent": 3.0}
    return EpistemicProblem(
        simulator=simulate_creep_rate,
        data=simulate_data(simulate_creep_rate, columns, true_values, 0.01),
        priors={
            "coefficient": Normal(0, 0.1),
            "threshold": Uniform(0, 7),
            "exponent": Uniform(1, 6),
        },
        noise_sd=0.01,
        cell_counts={"threshold": 500, "exponent": 500},
        bisection_count=2,
    )


def build_prony_series():
    """Three relaxation times and their moduli are fitted to one precise relaxation curve."""

    def simulate_relaxation(time, time_1, time_2, time_3, modulus_1, modulus_2, modulus_3):
        terms = [(time_1, modulus_1), (time_2, modulus_2), (time_3, modulus_3)]
        return sum(modulus * np.exp(-time / relaxation_time) for relaxation_time, modulus in terms)

    true_values = {"time_1": 0.3, "time_2": 1.2, "time_3": 5.0}
    true_values |= {"modulus_1": 1.0, "modulus_2": 0.8, "modulus_3": 0.6}
    columns = {"time": np.geomspace(0.05, 6, 20)}
    return EpistemicProblem(
        simulator=simulate_relaxation,
        data=simulate_data(simulate_relaxation, columns, true_values, 0.004),
        priors={
            "time_1": Uniform(0.1, 0.6),
            "time_2": Uniform(0.6, 2.5),
            "time_3": Uniform(2.5, 12),
        }
        | dict.fromkeys(["modulus_1", "modulus_2", "modulus_3"], Normal(1, 1)),
        noise_sd=0.004,
        cell_counts={"time_1": 60, "time_2": 40, "time_3": 30},
        bisection_count=2,
    )


def build_ring():
    """Ranges from a tight cluster of sensors locate a source only on a thin ring around them."""

    def simulate_range(sensor_east, sensor_north, east, north):
        return np.sqrt((east - sensor_east) ** 2 + (north - sensor_north) ** 2)

    sensor_east, sensor_north = np.random.default_rng(1).normal(0, 0.008, (2, 12))
    columns = {"sensor_east": sensor_east, "sensor_north": sensor_north}
    return EpistemicProblem(
        simulator=simulate_range,
        data=simulate_data(simulate_range, columns, {"east": 2.4, "north": 1.8}, 0.04),
        priors={"east": Uniform(-5, 5), "north": Uniform(-5, 5)},
        noise_sd=0.04,
        regions={"east half": Interval("east", lower=0), "north half": Interval("north", lower=0)},
        cell_counts={"east": 500, "north": 500},
        bisection_count=3,
    )


PROBLEMS = {
    "product": build_product(),
    "power_law": build_power_law(),
    "prony_series": build_prony_series(),
    "ring": build_ring(),
}
