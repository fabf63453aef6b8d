"""Sparse Hermite polynomials of latent coordinates, and their fit by forward selection."""

from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_DEGREE = 7
# A latent is clipped to this many standard deviations, so that a polynomial cannot overflow.
MAX_LATENT_VALUE = 12.0
# A term's likelihood-ratio statistic must exceed this, as 1 in 2,000 irrelevant terms does.
MIN_TERM_CHI_SQUARE = 12.0
# The effective number of points that a fit needs for each term of a polynomial.
MIN_POINTS_PER_TERM = 5
# A sum of squares below this fraction of its initial value is rounding error.
_ROUNDING_LEVEL = 1e-13


class HermiteBasis:
    """The Hermite polynomials of each latent coordinate, which are orthogonal under N(0, 1).

    `latents` is over (coordinate, point). A row is read when a term first uses it, so the caller
    can fill the rows in order.
    """

    def __init__(self, latents: np.ndarray) -> None:
        self._latents = latents
        self._polynomials: dict[int, list[np.ndarray]] = {}
        self._ones = np.ones(latents.shape[1])

    def evaluate_term(self, term: np.ndarray) -> np.ndarray:
        """Return `He_p(z_i) He_q(z_j)` at each point, for the term `(i, p, j, q)`.

        `He_p` is the Hermite polynomial of degree `p`, and `z_i` is row `i` of the latents.
        """
        first_index, first_degree, second_index, second_degree = term.tolist()
        first = self._evaluate_factor(first_index, first_degree)
        return (
            first * self._evaluate_factor(second_index, second_degree) if second_degree else first
        )

    def _evaluate_factor(self, index: int, degree: int) -> np.ndarray:
        if not degree:
            return self._ones
        if index not in self._polynomials:
            values = self._latents[index].clip(-MAX_LATENT_VALUE, MAX_LATENT_VALUE)
            self._polynomials[index] = [self._ones, values]
        known = self._polynomials[index]
        while len(known) <= degree:
            known.append(known[1] * known[-1] - (len(known) - 1) * known[-2])
        return known[degree]


@dataclass(frozen=True)
class Polynomial:
    """A constant plus a weighted sum of `terms`, each a row that `HermiteBasis` evaluates."""

    constant: float
    terms: np.ndarray
    coefficients: np.ndarray

    def compute_values(self, basis: HermiteBasis) -> np.ndarray | float:
        values: np.ndarray | float = self.constant
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            values = values + coefficient * basis.evaluate_term(term)
        return values

    @classmethod
    def fit_values(
        cls,
        basis: HermiteBasis,
        candidate_terms: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        effective_size: float,
    ) -> Self:
        """Return the weighted least-squares fit with those candidates that are significant."""
        columns = np.array([*map(basis.evaluate_term, candidate_terms), values])
        means = columns @ weights / weights.sum()
        columns = (columns - means[:, None]) * np.sqrt(weights)
        gram = columns @ columns.T
        selected = _select_columns(gram, effective_size)
        coefficients = np.linalg.solve(gram[np.ix_(selected, selected)], gram[selected, -1])
        constant = float(means[-1] - coefficients @ means[selected])
        return cls(constant, candidate_terms[selected], coefficients)


def _select_columns(gram: np.ndarray, effective_size: float) -> np.ndarray:
    """Greedily select the columns that explain the last one, from the Gram matrix of all."""
    rounding_errors = _ROUNDING_LEVEL * gram.diagonal()
    selected: list[int] = []
    while len(selected) < min(len(gram) - 1, effective_size / MIN_POINTS_PER_TERM):
        squares = gram.diagonal()
        is_independent = squares > rounding_errors
        if not is_independent[-1]:
            break
        reductions = gram[-1] ** 2 / np.where(is_independent, squares, np.inf)
        best = int(reductions[:-1].argmax())
        if (effective_size - len(selected)) * reductions[best] < MIN_TERM_CHI_SQUARE * squares[-1]:
            break
        selected.append(best)
        gram = gram - np.outer(gram[best], gram[best] / squares[best])
    return np.array(selected, dtype=int)


def list_linear_terms(coordinate_count: int) -> np.ndarray:
    """Return one term of degree 1 for each of the first `coordinate_count` coordinates."""
    return np.array([(i, 1, 0, 0) for i in range(coordinate_count)], dtype=int).reshape(-1, 4)


def list_curved_terms(coordinate_count: int, ridge_coordinate_count: int) -> np.ndarray:
    """Return the linear terms, and powers and products of the coordinates along a ridge.

    The first coordinate runs along the ridge's longest direction, so it gets the highest degrees.
    Its products with the others let the ridge's cross-section rotate.
    """
    terms = list_linear_terms(coordinate_count).tolist()
    for i in range(min(ridge_coordinate_count, coordinate_count)):
        max_degree = 3 if i else MAX_DEGREE
        terms += [(i, degree, 0, 0) for degree in range(2, max_degree + 1)]
        for j in range(i + 1, coordinate_count):
            terms += [(i, degree, j, 1) for degree in range(1, max_degree // 2 + 2)]
            if j < ridge_coordinate_count:
                terms += [(i, degree, j, 2) for degree in (1, 2)]
    return np.array(terms, dtype=int).reshape(-1, 4)
