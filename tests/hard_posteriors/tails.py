"""Posteriors with heavy tails or a funnel."""

import numpy as np

from .epistemic import EpistemicProblem
from .priors import HalfCauchy, LogNormal, Normal, Uniform
from .problem import simulate_data


def build_saturation_tail():
    """Reaction rates barely saturate, so the saturation constant keeps its prior's Cauchy tail."""

    def simulate_rate(concentration, slope, saturation):
        return slope * concentration / (1 + concentration / saturation)

    columns = {"concentration": np.linspace(0.1, 1, 12)}
    return EpistemicProblem(
        simulator=simulate_rate,
        data=simulate_data(simulate_rate, columns, {"slope": 1.0, "saturation": 10.0}, 0.06),
        priors={"slope": Normal(1, 2), "saturation": HalfCauchy(1)},
        noise_sd=0.06,
        cell_counts={"saturation": 20_000},
        bisection_count=0,
    )


def build_student_tails():
    """Eight harmonics' coefficients and the noise sd from ten readings have Student's t tails."""
    coefficient_names = [f"coefficient_{order}" for order in range(8)]

    def simulate_profile(angle, **coefficients):
        return sum(
            coefficients[name] * np.cos(order * angle)
            for order, name in enumerate(coefficient_names)
        )

    columns = {"angle": np.linspace(0.1, 2.8, 10)}
    true_values = {name: 1 / (1 + order) for order, name in enumerate(coefficient_names)}
    return EpistemicProblem(
        simulator=simulate_profile,
        data=simulate_data(simulate_profile, columns, true_values, 0.05),
        priors=dict.fromkeys(coefficient_names, Normal(0, 10)) | {"sigma": LogNormal(0.1, 3)},
        noise_sd=None,
        unjudged_names=tuple(coefficient_names[1:-1]),
        cell_counts={"sigma": 5_000},
        bisection_count=0,
    )


def build_gain_funnel():
    """A weak signal passes an amplifier of unknown gain, so its components narrow as 1 / gain."""

    def simulate_signal(time, gain, in_phase, quadrature, offset):
        return offset + gain * (in_phase * np.cos(time) + quadrature * np.sin(time))

    columns = {"time": np.linspace(0, 12, 20)}
    true_values = {"gain": 0.1, "in_phase": 0.5, "quadrature": -0.5, "offset": 0.3}
    return EpistemicProblem(
        simulator=simulate_signal,
        data=simulate_data(simulate_signal, columns, true_values, 0.2),
        priors={"gain": Uniform(0, 50)}
        | dict.fromkeys(["in_phase", "quadrature", "offset"], Normal(0, 1)),
        noise_sd=0.2,
        cell_counts={"gain": 50_000},
        bisection_count=0,
    )


PROBLEMS = {
    "saturation_tail": build_saturation_tail(),
    "student_tails": build_student_tails(),
    "gain_funnel": build_gain_funnel(),
}
