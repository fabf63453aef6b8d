"""Posteriors with many modes, or with narrow modes that are far from the rest of the mass."""

import numpy as np

from .epistemic import EpistemicProblem
from .judge import Interval
from .priors import LogNormal, Normal, Uniform
from .problem import simulate_data


def build_aliased_frequency():
    """A vibration sampled at nearly regular times has one mode in each of eight Nyquist zones."""

    def simulate_vibration(time, frequency, phase, amplitude):
        return amplitude * np.sin(2 * np.pi * frequency * time + phase)

    time = np.arange(24) + np.random.default_rng(1).normal(0, 0.006, 24)
    true_values = {"frequency": 1.31, "phase": 1.0, "amplitude": 1.0}
    return EpistemicProblem(
        simulator=simulate_vibration,
        data=simulate_data(simulate_vibration, {"time": time}, true_values, 0.3),
        priors={
            "frequency": Uniform(0, 4),
            "phase": Uniform(0, 2 * np.pi),
            "amplitude": Normal(1, 0.3),
        },
        noise_sd=0.3,
        regions={
            f"Nyquist zone {zone}": Interval("frequency", zone / 2, (zone + 1) / 2)
            for zone in range(8)
        },
        cell_counts={"frequency": 2_000, "phase": 50},
        bisection_count=3,
    )


def build_wrapped_phase():
    """The phase of a decaying oscillation lies at both ends of its periodic prior range."""

    def simulate_oscillation(time, phase, damping, amplitude, offset):
        return offset + amplitude * np.exp(-damping * time) * np.cos(2 * np.pi * time - phase)

    columns = {"time": np.linspace(0, 5, 40)}
    true_values = {"phase": 0.0, "damping": 0.3, "amplitude": 1.0, "offset": 0.2}
    return EpistemicProblem(
        simulator=simulate_oscillation,
        data=simulate_data(simulate_oscillation, columns, true_values, 0.1),
        priors={
            "phase": Uniform(0, 2 * np.pi),
            "damping": Uniform(0, 2),
            "amplitude": Normal(1, 0.3),
            "offset": Normal(0, 1),
        },
        noise_sd=0.1,
        regions={"upper end": Interval("phase", lower=np.pi)},
        cell_counts={"phase": 200, "damping": 100},
        bisection_count=4,
    )


def build_grating_lobes():
    """A sparse sensor array leaves a lattice of 16 unequal modes in the wave vector."""

    def simulate_plane_wave(east, north, east_wavenumber, north_wavenumber, in_phase, quadrature):
        angle = 2 * np.pi * (east_wavenumber * east + north_wavenumber * north)
        return in_phase * np.cos(angle) + quadrature * np.sin(angle)

    positions = np.indices((5, 5)).reshape(2, -1) - 2.0
    east, north = np.random.default_rng(1).normal(positions, 0.012)
    true_values = {
        "east_wavenumber": 0.27,
        "north_wavenumber": 0.19,
        "in_phase": 0.8,
        "quadrature": 0.5,
    }
    return EpistemicProblem(
        simulator=simulate_plane_wave,
        data=simulate_data(simulate_plane_wave, {"east": east, "north": north}, true_values, 0.2),
        priors={
            "east_wavenumber": Uniform(0, 2),
            "north_wavenumber": Uniform(-2, 2),
            "in_phase": Normal(0, 1),
            "quadrature": Normal(0, 1),
        },
        noise_sd=0.2,
        regions={
            f"{name} from {lower:g}": Interval(name, lower, lower + width)
            for name, lower_limits, width in [
                ("east_wavenumber", (0, 0.5, 1, 1.5), 0.5),
                ("north_wavenumber", (-2, -1, 0, 1), 1),
            ]
            for lower in lower_limits
        },
        cell_counts={"east_wavenumber": 150, "north_wavenumber": 300},
        bisection_count=3,
    )


def build_narrow_mode():
    """A short scan was taken on top of either a wide hot spot or a remote one a tenth as wide."""

    def simulate_scan(scan_east, scan_north, east, north, gain):
        def compute_spot(center_east, center_north, width):
            east_distance = east + scan_east - center_east
            north_distance = north + scan_north - center_north
            return np.exp(-(east_distance**2 + north_distance**2) / (2 * width**2))

        return gain * (compute_spot(3.0, 3.5, 1.5) + compute_spot(8.3, 7.9, 0.15))

    scan_east, scan_north = 0.0243 * (np.indices((5, 5)).reshape(2, -1) - 2)
    true_values = {"east": 8.3, "north": 7.9, "gain": 1.0}
    return EpistemicProblem(
        simulator=simulate_scan,
        data=simulate_data(
            simulate_scan, {"scan_east": scan_east, "scan_north": scan_north}, true_values, 0.03
        ),
        priors={"east": Uniform(0, 10), "north": Uniform(0, 10), "gain": Normal(1, 0.05)},
        noise_sd=0.03,
        regions={"narrow spot": Interval("east", lower=7)},
        cell_counts={"east": 300, "north": 300},
        bisection_count=4,
    )


def build_echo_arrival():
    """The arrival time of an ultrasonic echo, among six unknowns, is ambiguous by whole cycles."""

    def simulate_record(time, arrival, frequency, amplitude, ringdown, offset, drift):
        delay = time - arrival
        echo = amplitude * np.sin(2 * np.pi * frequency * delay) / (1 + (delay / 3) ** 2) ** 2
        return echo + ringdown * np.exp(-time / 4) + offset + drift * time

    true_values = {
        "arrival": 41.7,
        "frequency": 0.8,
        "amplitude": 1.0,
        "ringdown": 2.0,
        "offset": 0.1,
        "drift": -0.005,
    }
    return EpistemicProblem(
        simulator=simulate_record,
        data=simulate_data(simulate_record, {"time": np.linspace(0, 60, 200)}, true_values, 0.25),
        priors={
            "arrival": Uniform(0, 60),
            "frequency": Uniform(0.5, 1.2),
            "amplitude": Normal(0, 1),
            "ringdown": Normal(0, 3),
            "offset": Normal(0, 1),
            "drift": Normal(0, 0.05),
        },
        noise_sd=0.25,
        regions={
            "earlier half cycles": Interval("arrival", upper=41.4),
            "later half cycles": Interval("arrival", lower=42.0),
        },
        cell_counts={"arrival": 1_200, "frequency": 25},
        bisection_count=4,
    )


def build_faint_line():
    """A marginally detected spectral line: a narrow mode, and a diffuse one of no detection."""

    def simulate_spectrum(energy, center, width, height, continuum, slope):
        line = height * np.exp(-(((energy - center) / width) ** 2) / 2)
        return line + continuum + slope * energy

    true_values = {"center": 73.2, "width": 0.8, "height": 0.3, "continuum": 1.0, "slope": -0.004}
    columns = {"energy": np.linspace(0, 100, 150)}
    return EpistemicProblem(
        simulator=simulate_spectrum,
        data=simulate_data(simulate_spectrum, columns, true_values, 0.1),
        priors={
            "center": Uniform(0, 100),
            "width": LogNormal(0.8, 0.3),
            "height": Normal(0, 0.5),
            "continuum": Normal(1, 1),
            "slope": Normal(0, 0.01),
        },
        noise_sd=0.1,
        regions={"true line": Interval("center", 71, 75.5)},
        cell_counts={"center": 1_500, "width": 60},
        bisection_count=0,
    )


def build_polarity_30d():
    """The sign of a gauge's coupling is unknown, and reverses all 29 ordinates of a load history.

    The heating term determines the coupling's magnitude, and its prior favors the positive sign.
    """
    load_names = [f"load_{index}" for index in range(29)]

    def simulate_gauge(time, heating, coupling, **loads):
        load = sum(
            loads[name] * np.exp(-((time - index) ** 2)) for index, name in enumerate(load_names)
        )
        return coupling * load + coupling**2 * heating

    columns = {"time": np.linspace(0, 28, 120), "heating": np.arange(120) % 2.0}
    true_loads = np.random.default_rng(1).normal(size=len(load_names))
    true_values = {"coupling": 1.0} | dict(zip(load_names, true_loads, strict=True))
    return EpistemicProblem(
        simulator=simulate_gauge,
        data=simulate_data(simulate_gauge, columns, true_values, 0.2),
        priors={"coupling": Normal(0.7, 1)} | dict.fromkeys(load_names, Normal(0, 1)),
        noise_sd=0.2,
        regions={"negative coupling": Interval("coupling", upper=0)},
        unjudged_names=tuple(name for name in load_names if name not in load_names[::14]),
        cell_counts={"coupling": 500},
        bisection_count=3,
    )


PROBLEMS = {
    "aliased_frequency": build_aliased_frequency(),
    "wrapped_phase": build_wrapped_phase(),
    "grating_lobes": build_grating_lobes(),
    "narrow_mode": build_narrow_mode(),
    "echo_arrival": build_echo_arrival(),
    "faint_line": build_faint_line(),
    "polarity_30d": build_polarity_30d(),
}
