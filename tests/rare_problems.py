"""Rare events with known probabilities, shared by the tests and the benchmarks.

Every input is an independent standard normal, and a run fails if its output is positive. Each
function takes the inputs along its first axis. This module imports only NumPy and SciPy, so that
a peer's environment can load it.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import integrate, special, stats


@dataclass(frozen=True)
class RareProblem:
    """A function, with the probability that it is positive.

    `smallest_region_share` is the share of that probability in its least probable separate region.
    An estimate that misses a region is too low by at least this fraction.
    """

    compute_output: Callable[[np.ndarray], np.ndarray]
    dimension: int
    probability: float
    smallest_region_share: float = 1.0

    @property
    def input_names(self):
        return [f"x{index}" for index in range(self.dimension)]

    def build_black_box(self, calls):
        """Return the function of named numbers, which cannot be traced and appends to `calls`."""

        def run_problem(**inputs):
            point = np.array([float(inputs[name]) for name in self.input_names])
            calls.append(None)
            return float(self.compute_output(point))

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(name, kind) for name in self.input_names]
        run_problem.__signature__ = inspect.Signature(parameters)
        return run_problem


def rotate_inputs(x):
    return (x[0] + x[1]) / np.sqrt(2), (x[0] - x[1]) / np.sqrt(2)


def compute_parabola(x):
    u, v = rotate_inputs(x)
    return u - 2.5 - 0.2 * v**2


def compute_four_branches(x):
    u, v = rotate_inputs(x)
    return np.maximum(np.abs(u) - 3 - 0.2 * v**2, np.abs(v) - 3.5)


def compute_hidden_flaw(x):
    """Two failure modes: a smooth one, and a step in `x[5]` that no gradient points to."""
    return np.where(x[5] < -5, 1.0, x[:5].sum(axis=0) / np.sqrt(5) - 5)


def compute_unequal_modes(x):
    """Three failure modes. The most probable has the lowest output until it is almost reached."""
    return np.maximum(np.maximum(x[0] - 6.1, 10 * (x[1] - 6.2)), 1e3 * (-x[2] - 6))


def compute_corner(x):
    """A parallel system, which fails only if three of its inputs are all high."""
    return x[:3].min(axis=0) - 2.5


def compute_curved_surface(x):
    """A surface that bends toward the origin in 19 directions."""
    return x[0] + 0.03 * (x[1:] ** 2).sum(axis=0) - 6


def integrate_normal(function, low=-12, high=12):
    return integrate.quad(lambda v: stats.norm.pdf(v) * function(v), low, high, epsabs=0)[0]


_TAIL = stats.norm.sf
_BRANCH_PROBABILITY = integrate_normal(lambda v: _TAIL(3 + 0.2 * v**2), -3.5, 3.5)
_FOUR_BRANCH_PROBABILITY = 2 * _BRANCH_PROBABILITY + 2 * _TAIL(3.5)
_MODE_PROBABILITIES = _TAIL([6.0, 6.1, 6.2])

# "sum", "product", "parabola" and "four branches" are public benchmarks. In the TNO reliability
# benchmarks, "product" is RP111, "parabola" is RP22, and "four branches" is the four-branch system.
PROBLEMS = {
    "sum": RareProblem(lambda x: x.sum(axis=0) - 5 * np.sqrt(10), 10, _TAIL(5)),
    "product": RareProblem(
        lambda x: np.abs(x[0] * x[1]) - 12.5,
        2,
        # The product of two standard normals has the density K0(|z|) / pi.
        2 / np.pi * integrate.quad(special.k0, 12.5, 60, epsabs=0)[0],
        smallest_region_share=0.25,
    ),
    "parabola": RareProblem(
        compute_parabola, 2, integrate_normal(lambda v: _TAIL(2.5 + 0.2 * v**2))
    ),
    "four branches": RareProblem(
        compute_four_branches, 2, _FOUR_BRANCH_PROBABILITY, _TAIL(3.5) / _FOUR_BRANCH_PROBABILITY
    ),
    "hidden flaw": RareProblem(compute_hidden_flaw, 6, 2 * _TAIL(5), smallest_region_share=0.5),
    "unequal modes": RareProblem(
        compute_unequal_modes,
        3,
        _MODE_PROBABILITIES.sum(),
        _MODE_PROBABILITIES.min() / _MODE_PROBABILITIES.sum(),
    ),
    "corner": RareProblem(compute_corner, 3, _TAIL(2.5) ** 3),
    "curved surface": RareProblem(
        compute_curved_surface,
        20,
        integrate.quad(lambda s: stats.chi2.pdf(s, 19) * _TAIL(6 - 0.03 * s), 0, 300, epsabs=0)[0],
    ),
}
