"""The marginal distribution of one aleatory parameter at each of several draws, in NumPy.

A parameter has three scales. Its *value* is what the simulator receives. Its *latent* value is
normal: the value itself, its logarithm, or its normal score, which is the standard normal quantile
at the value's CDF. Its *unconstrained* value is the coordinate that samplers use. Arrays are over
(draw, sample): a draw fixes the hyperparameters, and a sample is one value given that draw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.interpolate import CubicSpline
from scipy.optimize.elementwise import bracket_root, find_root

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.declarations.family import LOG_SQRT_2PI, Arguments, Family

ALL_DRAWS = slice(None)
# The largest absolute score at which PyMC's quantile functions are used. They take a probability,
# whose rounding error is 1e-7 of the tail probability at this score. Quantiles at larger absolute
# scores are found by quadrature.
_MAX_PROBABILITY_SCORE = 6.0
# The scores at which quantiles without a closed form are tabulated. A cubic spline through them has
# an error below 1e-3 in the score, even at a kink of the density.
_TABLE_STEP = 0.125
_MAX_TABLE_SCORE = 8.0
_TABLE_SCORES = np.arange(-_MAX_TABLE_SCORE, _MAX_TABLE_SCORE + _TABLE_STEP, _TABLE_STEP)
# The root finder's tolerance in the score, which is below the error of the quadrature.
_SCORE_TOLERANCE = 1e-8
# Graphs are evaluated at this many values at a time, which bounds the quadrature's memory.
_BATCH_SIZE = 20_000


class Marginal(Protocol):
    """The maps between the scales of one aleatory parameter."""

    @property
    def is_gaussian(self) -> bool:
        """Whether the value is the latent value."""

    @property
    def is_bounded(self) -> bool:
        """Whether the support has a bound, so that the value is not the unconstrained value."""

    def to_values(self, latent: np.ndarray, draws: slice = ALL_DRAWS) -> np.ndarray:
        """Return the values at `latent`, whose first axis covers `draws`."""

    def to_latent(self, values: np.ndarray) -> np.ndarray: ...

    def to_unconstrained(self, values: np.ndarray) -> np.ndarray: ...

    def to_constrained(self, unconstrained: np.ndarray) -> np.ndarray: ...

    def compute_latent_slopes(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative of the value with respect to the latent value."""

    def compute_unconstrained_slopes(self, values: np.ndarray) -> np.ndarray:
        """Return the derivative of the value with respect to the unconstrained value."""

    def approximate_unconstrained(self) -> tuple[np.ndarray | float, np.ndarray | float]:
        """Return `a` and `b` over (draw,), such that unconstrained ≈ `a + b * latent`."""


@dataclass(frozen=True)
class NormalMarginal:
    """A normal or lognormal parameter, whose latent and unconstrained values are equal."""

    is_log: bool = False

    @property
    def is_gaussian(self) -> bool:
        return not self.is_log

    @property
    def is_bounded(self) -> bool:
        return self.is_log

    def to_values(self, latent: np.ndarray, draws: slice = ALL_DRAWS) -> np.ndarray:
        return np.exp(latent) if self.is_log else latent

    def to_latent(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.is_log else values

    def to_unconstrained(self, values: np.ndarray) -> np.ndarray:
        return self.to_latent(values)

    def to_constrained(self, unconstrained: np.ndarray) -> np.ndarray:
        return self.to_values(unconstrained)

    def compute_latent_slopes(self, values: np.ndarray) -> np.ndarray:
        return values if self.is_log else np.ones_like(values)

    def compute_unconstrained_slopes(self, values: np.ndarray) -> np.ndarray:
        return self.compute_latent_slopes(values)

    def approximate_unconstrained(self) -> tuple[float, float]:
        return 0.0, 1.0


type _GraphBuilder = Callable[[Family, Variable, Arguments], Variable]


def _build_unconstrained(family: Family, values: Variable, arguments: Arguments) -> Variable:
    return family.build_support(arguments).to_unconstrained(values)


def _build_constrained(family: Family, unconstrained: Variable, arguments: Arguments) -> Variable:
    return family.build_support(arguments).to_constrained(unconstrained)


def _build_slopes(family: Family, values: Variable, arguments: Arguments) -> Variable:
    support = family.build_support(arguments)
    return pt.exp(support.build_log_slope(support.to_unconstrained(values)))


def _build_center(family: Family, _: Variable, arguments: Arguments) -> Variable:
    return family.build_normal_approximation(arguments)[0]


def _build_sd(family: Family, _: Variable, arguments: Arguments) -> Variable:
    return family.build_normal_approximation(arguments)[1]


def _build_validity(family: Family, _: Variable, arguments: Arguments) -> Variable:
    return family.build_validity(arguments)


def _evaluate_elementwise(
    family: Family, build_graph: _GraphBuilder, *arrays: np.ndarray
) -> np.ndarray:
    """Return the values of the graph of `build_graph` at the broadcast `arrays`.

    `arrays[0]` is the graph's main input, and the rest are the unknown arguments of `family`.
    """
    if build_graph not in family.graph_cache:
        inputs = [pt.dvector() for _ in arrays]
        family.graph_cache[build_graph] = inputs, build_graph(family, inputs[0], inputs[1:])
    inputs, graph = family.graph_cache[build_graph]
    broadcast_arrays = np.broadcast_arrays(*arrays)
    vectors = [array.astype(float).ravel() for array in broadcast_arrays]
    results = np.empty(len(vectors[0]))
    for start in range(0, len(results), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        given = {key: vector[batch] for key, vector in zip(inputs, vectors, strict=True)}
        (results[batch],) = evaluate_graphs([graph], given)
    return results.reshape(broadcast_arrays[0].shape)


@dataclass(frozen=True)
class FamilyMarginal:
    """A parameter of any `family`, whose latent value is its normal score.

    `arguments` holds each unknown argument of the family, such as `sigma`, over (draw,).
    """

    family: Family
    arguments: list[np.ndarray]

    @property
    def is_gaussian(self) -> bool:
        return False

    @property
    def is_bounded(self) -> bool:
        return self.family.is_bounded

    def _select_arguments(self, draws: slice = ALL_DRAWS) -> list[np.ndarray]:
        return [array[draws, None] for array in self.arguments]

    def _evaluate_graph(self, build_graph: _GraphBuilder, array: np.ndarray) -> np.ndarray:
        return _evaluate_elementwise(self.family, build_graph, array, *self._select_arguments())

    def find_valid_draws(self) -> np.ndarray:
        """Return the mask of the draws whose arguments the family accepts."""
        return self._evaluate_graph(_build_validity, np.zeros((1, 1)))[:, 0] == 1

    def to_latent(self, values: np.ndarray) -> np.ndarray:
        return self._evaluate_graph(type(self.family).build_scores, values)

    def to_unconstrained(self, values: np.ndarray) -> np.ndarray:
        return self._evaluate_graph(_build_unconstrained, values)

    def to_constrained(self, unconstrained: np.ndarray) -> np.ndarray:
        return self._evaluate_graph(_build_constrained, unconstrained)

    def compute_latent_slopes(self, values: np.ndarray) -> np.ndarray:
        logp = self._evaluate_graph(type(self.family).build_logp, values)
        return np.exp(-(self.to_latent(values) ** 2) / 2 - LOG_SQRT_2PI - logp)

    def compute_unconstrained_slopes(self, values: np.ndarray) -> np.ndarray:
        return self._evaluate_graph(_build_slopes, values)

    def approximate_unconstrained(self) -> tuple[np.ndarray, np.ndarray]:
        center = self._evaluate_graph(_build_center, np.zeros((1, 1)))
        sd = self._evaluate_graph(_build_sd, np.zeros((1, 1)))
        return center[:, 0], sd[:, 0]

    def to_values(self, latent: np.ndarray, draws: slice = ALL_DRAWS) -> np.ndarray:
        arguments = self._select_arguments(draws)
        is_table_cheaper = latent.shape[1] > len(_TABLE_SCORES) or (
            not self.arguments and latent.size > len(_TABLE_SCORES)
        )
        if self.family.has_closed_form_quantiles or not is_table_cheaper:
            return self._compute_quantiles(latent, arguments)
        values = self._interpolate_quantiles(latent, draws if self.arguments else ALL_DRAWS)
        is_missing = np.isnan(values) | (np.abs(latent) > _MAX_TABLE_SCORE)
        if is_missing.any():
            scores, *selected = (a[is_missing] for a in np.broadcast_arrays(latent, *arguments))
            values[is_missing] = self._compute_quantiles(scores, selected)
        return values

    def _compute_quantiles(self, scores: np.ndarray, arguments: list[np.ndarray]) -> np.ndarray:
        """Return the values whose normal scores are `scores`.

        They come from the family's quantile function where it is accurate, or from root finding.
        """
        family = self.family
        scores, *arguments = np.broadcast_arrays(scores, *arguments)
        values = np.full(scores.shape, np.nan)
        is_unsolved = np.isfinite(scores)
        if family.has_quantile_function:
            values = _evaluate_elementwise(family, type(family).build_quantiles, scores, *arguments)
            is_unsolved &= np.abs(scores) > _MAX_PROBABILITY_SCORE
        if is_unsolved.any():
            selected = [array[is_unsolved] for array in arguments]
            roots = self._solve_quantiles(scores[is_unsolved], selected)
            # There is no root if the quantile is too close to a bound to be represented.
            values[is_unsolved] = np.where(np.isnan(roots), values[is_unsolved], roots)
        return values

    @np.errstate(all="ignore")
    def _solve_quantiles(self, scores: np.ndarray, arguments: list[np.ndarray]) -> np.ndarray:
        """Return the values at which `Family.integrate_scores` gives `scores`, or else NaN."""
        family = self.family
        center = _evaluate_elementwise(family, _build_center, scores, *arguments)
        sd = _evaluate_elementwise(family, _build_sd, scores, *arguments)

        def compute_residuals(
            position: np.ndarray,
            score: np.ndarray,
            center: np.ndarray,
            sd: np.ndarray,
            *arguments: np.ndarray,
        ) -> np.ndarray:
            # With sinh, even a Cauchy quantile is bracketed after a few expansions in `position`.
            unconstrained = center + sd * np.sinh(position)
            build_graph = Family.integrate_scores
            return _evaluate_elementwise(family, build_graph, unconstrained, *arguments) - score

        inputs = (scores, center, sd, *arguments)
        start = np.arcsinh(scores)
        search = bracket_root(compute_residuals, start - 0.5, start + 0.5, args=inputs)
        root = find_root(
            compute_residuals, search.bracket, args=inputs, tolerances={"fatol": _SCORE_TOLERANCE}
        )
        unconstrained = np.where(root.success, center + sd * np.sinh(root.x), np.nan)
        return _evaluate_elementwise(family, _build_constrained, unconstrained, *arguments)

    @cached_property
    def _spline_coefficients(self) -> np.ndarray:
        """The coefficients of a cubic spline in the score, over (power, cell, draw).

        A cell is an interval of `_TABLE_SCORES`. The spline gives
        `arcsinh((unconstrained - center) / sd)`, which is smooth for heavy tails too. A draw's
        coefficients are NaN if that expression is not finite at one of `_TABLE_SCORES`.
        """
        quantiles = self._compute_quantiles(_TABLE_SCORES[None], self._select_arguments())
        center, sd = self.approximate_unconstrained()
        positions = np.arcsinh((self.to_unconstrained(quantiles) - center[:, None]) / sd[:, None])
        is_finite = np.isfinite(positions).all(axis=1)
        spline = CubicSpline(_TABLE_SCORES, np.where(is_finite[:, None], positions, 0), axis=1)
        return np.where(is_finite, spline.c, np.nan)

    def _interpolate_quantiles(self, scores: np.ndarray, draws: slice) -> np.ndarray:
        coefficients = self._spline_coefficients[:, :, draws]
        cells = np.searchsorted(_TABLE_SCORES, scores).clip(1, len(_TABLE_SCORES) - 1) - 1
        draw_indices = np.arange(coefficients.shape[2])[:, None]
        offsets = scores - _TABLE_SCORES[cells]
        positions = np.zeros(scores.shape)
        for coefficient in coefficients:
            positions = positions * offsets + coefficient[cells, draw_indices]
        center, sd = (array[draws, None] for array in self.approximate_unconstrained())
        with np.errstate(over="ignore"):
            unconstrained = center + sd * np.sinh(positions)
        arguments = self._select_arguments(draws)
        return _evaluate_elementwise(self.family, _build_constrained, unconstrained, *arguments)
