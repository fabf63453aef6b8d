"""Hierarchies whose aleatory values must be sampled, with several modes or a funnel."""

import numpy as np

from .hierarchical import HierarchicalProblem
from .judge import Interval
from .priors import HalfNormal, LogNormal, Normal, Uniform
from .problem import simulate_data


def build_shared_rival_modes():
    """A shared frequency has three aliases, one of which reverses every specimen's phase."""

    def simulate_ringdown(time, frequency, phase):
        return np.exp(-time / 10) * np.cos(2 * np.pi * frequency * time + phase)

    rng = np.random.default_rng(1)
    experiment_indices = np.repeat(np.arange(6), 10)
    time = rng.normal(np.tile(np.arange(10), 6), 0.005)
    true_values = {"frequency": 0.29, "phase": rng.normal(0.6, 0.3, 6)[experiment_indices]}
    return HierarchicalProblem(
        simulator=simulate_ringdown,
        data=simulate_data(simulate_ringdown, {"time": time}, true_values, 0.15),
        priors={
            "frequency": Uniform(0, 1.5),
            "phase_mu": Normal(0.1, 0.5),
            "phase_sigma": HalfNormal(0.3),
        },
        noise_sd=0.15,
        regions={
            f"Nyquist zone {zone}": Interval("frequency", zone / 2, (zone + 1) / 2)
            for zone in range(3)
        },
        unjudged_names=tuple(f"phase_{index}" for index in range(2, 6)),
        aleatory_name="phase",
        experiment_indices=experiment_indices,
        aleatory_range=(-2, 2),
        aleatory_cell_count=200,
        shared_cell_count=3_000,
    )


def build_experiment_rival_modes():
    """Each of eight specimens resonates above or below a narrow band of drive frequencies."""

    def simulate_response(drive, bandwidth, resonance):
        return 1 / (1 + ((drive - resonance) / bandwidth) ** 2)

    experiment_indices = np.repeat(np.arange(8), 5)
    columns = {"drive": np.tile(np.linspace(9.99, 10.01, 5), 8)}
    resonances = np.random.default_rng(1).normal(10.3, 0.7, 8)
    true_values = {"bandwidth": 1.0, "resonance": resonances[experiment_indices]}
    return HierarchicalProblem(
        simulator=simulate_response,
        data=simulate_data(simulate_response, columns, true_values, 0.03),
        priors={
            "bandwidth": LogNormal(1, 0.05),
            "resonance_mu": Normal(10.2, 0.4),
            "resonance_sigma": LogNormal(0.7, 0.4),
        },
        noise_sd=0.03,
        regions={
            f"resonance_{index} below the band": Interval(f"resonance_{index}", upper=10)
            for index in range(8)
        },
        unjudged_names=tuple(f"resonance_{index}" for index in range(2, 8)),
        aleatory_name="resonance",
        experiment_indices=experiment_indices,
        aleatory_range=(8, 12),
        aleatory_cell_count=600,
        shared_cell_count=100,
    )


def build_population_funnel():
    """The decay rates of twelve specimens may be identical, so their sd has mass near zero."""

    def simulate_decay(time, amplitude, log_rate):
        return amplitude * np.exp(-np.exp(log_rate) * time)

    experiment_indices = np.repeat(np.arange(12), 4)
    columns = {"time": np.tile([0.2, 0.6, 1.2, 2.4], 12)}
    log_rates = np.random.default_rng(1).normal(0, 0.2, 12)
    true_values = {"amplitude": 1.0, "log_rate": log_rates[experiment_indices]}
    return HierarchicalProblem(
        simulator=simulate_decay,
        data=simulate_data(simulate_decay, columns, true_values, 0.15),
        priors={
            "amplitude": Normal(1, 0.2),
            "log_rate_mu": Normal(0, 0.4),
            "log_rate_sigma": HalfNormal(0.4),
        },
        noise_sd=0.15,
        regions={"neck": Interval("log_rate_sigma", upper=0.03)},
        unjudged_names=tuple(f"log_rate_{index}" for index in range(2, 12)),
        aleatory_name="log_rate",
        experiment_indices=experiment_indices,
        aleatory_range=(-3, 3),
        aleatory_cell_count=400,
        shared_cell_count=80,
    )


PROBLEMS = {
    "shared_rival_modes": build_shared_rival_modes(),
    "experiment_rival_modes": build_experiment_rival_modes(),
    "population_funnel": build_population_funnel(),
}
