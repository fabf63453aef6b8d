"""Posteriors with one mode for each permutation of exchangeable components."""

import itertools

import numpy as np

from .epistemic import EpistemicProblem
from .priors import LogNormal, Normal, Uniform
from .problem import simulate_data


def build_order_region(names):
    """Return the region in which the variables `names` are in increasing order."""
    return lambda values: np.all(np.diff([values[name] for name in names], axis=0) > 0, axis=0)


def compute_peak(position, center, width):
    return np.exp(-(((position - center) / width) ** 2) / 2)


def build_two_exponentials():
    """Two decays with identical priors have two curved modes of equal weight."""

    def simulate_decay(time, rate_1, rate_2, amplitude_1, amplitude_2):
        return amplitude_1 * np.exp(-rate_1 * time) + amplitude_2 * np.exp(-rate_2 * time)

    true_values = {"rate_1": 0.4, "rate_2": 2.0, "amplitude_1": 1.0, "amplitude_2": 1.5}
    return EpistemicProblem(
        simulator=simulate_decay,
        data=simulate_data(simulate_decay, {"time": np.linspace(0, 6, 30)}, true_values, 0.03),
        priors=dict.fromkeys(["rate_1", "rate_2"], LogNormal(1, 1.5))
        | dict.fromkeys(["amplitude_1", "amplitude_2"], Normal(1, 1)),
        noise_sd=0.03,
        regions={"rate_1 < rate_2": build_order_region(["rate_1", "rate_2"])},
        cell_counts={"rate_1": 200, "rate_2": 200},
        bisection_count=3,
    )


def build_two_peaks():
    """Two overlapping peaks of unknown width, whose heights' priors favor one labeling."""

    def simulate_spectrum(position, center_1, center_2, width, height_1, height_2):
        first_peak = height_1 * compute_peak(position, center_1, width)
        return first_peak + height_2 * compute_peak(position, center_2, width)

    columns = {"position": np.linspace(0, 10, 40)}
    true_values = {"center_1": 4.2, "center_2": 5.9, "width": 0.6, "height_1": 1.3, "height_2": 0.7}
    return EpistemicProblem(
        simulator=simulate_spectrum,
        data=simulate_data(simulate_spectrum, columns, true_values, 0.1),
        priors={
            "center_1": Uniform(0, 10),
            "center_2": Uniform(0, 10),
            "width": Uniform(0.2, 1.5),
            "height_1": Normal(1.3, 0.5),
            "height_2": Normal(0.7, 0.5),
        },
        noise_sd=0.1,
        regions={"center_1 < center_2": build_order_region(["center_1", "center_2"])},
        cell_counts={"center_1": 100, "center_2": 100, "width": 16},
        bisection_count=3,
    )


def build_three_peaks():
    """Three peaks with identical priors have six modes of equal weight."""
    center_names = ["center_1", "center_2", "center_3"]
    height_names = ["height_1", "height_2", "height_3"]

    def simulate_spectrum(position, center_1, center_2, center_3, height_1, height_2, height_3):
        peaks = [(center_1, height_1), (center_2, height_2), (center_3, height_3)]
        return sum(height * compute_peak(position, center, 0.5) for center, height in peaks)

    true_values = dict(zip(center_names, [2.1, 5.2, 7.4], strict=True))
    true_values |= dict(zip(height_names, [1.0, 1.3, 0.9], strict=True))
    columns = {"position": np.linspace(0, 10, 30)}
    return EpistemicProblem(
        simulator=simulate_spectrum,
        data=simulate_data(simulate_spectrum, columns, true_values, 0.1),
        priors=dict.fromkeys(center_names, Uniform(0, 10))
        | dict.fromkeys(height_names, Normal(1, 0.5)),
        noise_sd=0.1,
        regions={
            " < ".join(names): build_order_region(names)
            for names in itertools.permutations(center_names)
        },
        cell_counts=dict.fromkeys(center_names, 48),
        bisection_count=4,
    )


PROBLEMS = {
    "two_exponentials": build_two_exponentials(),
    "two_peaks": build_two_peaks(),
    "three_peaks": build_three_peaks(),
}
