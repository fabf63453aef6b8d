"""Graphs that whiten by a Gaussian process, multiply by its covariance, and draw from it."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.core.matern import MATERN_52_COEFFICIENT
from bmc_pymc.declarations.discrepancy import DiscrepancySpec, KernelName
from bmc_pymc.likelihood.gp import dense, matern, squared_exponential
from bmc_pymc.likelihood.gp.ops import Multiply, Whiten

type ArrayOrGraph = np.ndarray | Variable

# For each correlation function: the factor that scales a distance at a length scale of one, and
# the Matérn coefficient. `ops` describes them as `rates` and `matern_coefficients`.
_KERNEL_PARAMETERS: dict[KernelName, tuple[float, list[float]]] = {
    "matern32": (3**0.5, [0.0]),
    "matern52": (5**0.5, [MATERN_52_COEFFICIENT]),
    "expquad": (1.0, []),
}
# Added to the unit diagonal for draws, because a smooth kernel's matrix is numerically singular.
_JITTER = 1e-10


class _Implementation(NamedTuple):
    """The Ops of one algorithm, and the widths of the two tapes that its `whiten` writes."""

    whiten: Whiten
    multiply: Multiply
    tape_widths: tuple[int | Variable, int]


def compute_row_order(points: np.ndarray, block_index: np.ndarray) -> np.ndarray:
    """Return the row indices, sorted by block and then by the first column of `points`."""
    return np.lexsort((points[0], block_index))


@dataclass(frozen=True)
class GaussianProcess:
    """A zero-mean Gaussian process at the rows of a table, with covariance matrix K.

    Attributes
    ----------
    kernel
        The name of the correlation function.
    is_dense
        Whether the process is over several columns, and so needs a dense factorization.
    spans_experiments
        Whether it correlates the rows of different experiments.
    sigma, lengthscales
        Its standard deviation, a scalar or over (row,), and its length scales over (column,).
    points
        The inputs, over (column, row).
    block_index
        Each row's block. Rows of different blocks are independent.
    order
        The result of `compute_row_order`.
    gradients
        For an orthogonal discrepancy, a basis of the simulator's gradients in its parameters, over
        (direction, row). The process is conditioned to be orthogonal to them. Otherwise None.
    """

    kernel: KernelName
    is_dense: bool
    spans_experiments: bool
    sigma: Variable
    lengthscales: Variable
    points: Variable
    block_index: Variable
    order: Variable
    gradients: Variable | None = None

    @property
    def tensors(self) -> list[Variable]:
        """The symbolic fields, in the order that `with_tensors` takes."""
        return [getattr(self, name) for name in self._tensor_names]

    def with_tensors(self, tensors: list[Variable]) -> GaussianProcess:
        """Return a copy whose symbolic fields are `tensors`."""
        return replace(self, **dict(zip(self._tensor_names, tensors, strict=True)))

    def whiten(self, arrays: Variable, variance: Variable) -> tuple[Variable, Variable]:
        """Whiten `arrays`, over (array, row), by the covariance `C = K + diag(variance)`.

        Return arrays W with `W Wᵀ = arrays C⁻¹ arraysᵀ`, and half the log determinant of C.
        W has one more column than `arrays` for each direction in `gradients`.
        """
        arrays = arrays / self.sigma
        variance = variance / self.sigma**2
        log_sigma = pt.log(self.sigma)
        log_scale = log_sigma.sum() if self.sigma.ndim else self.order.shape[0] * log_sigma
        if self.gradients is None:
            whitened, log_determinant = self._apply_whitening(arrays, variance)
            return whitened, log_scale + 0.5 * log_determinant

        # Conditioning subtracts a low-rank term from K. By the Woodbury identity, that adds a
        # low-rank term to the inverse of C, which the extra columns represent.
        gradients = self._scale_gradients(self.gradients)
        direction_count = gradients.shape[0]
        cross_covariance = self._multiply_by_correlation(gradients)
        stacked = pt.concatenate([cross_covariance, arrays])
        whitened, log_determinant = self._apply_whitening(stacked, variance)
        inner_products = whitened[:direction_count] @ whitened.T
        # The covariance of `gradients @ process`, before and after observing the readings.
        prior_covariance = cross_covariance @ gradients.T
        posterior_covariance = prior_covariance - inner_products[:, :direction_count]
        prior_factor = pt.linalg.cholesky(prior_covariance)
        posterior_factor = pt.linalg.cholesky(posterior_covariance)
        extra_columns = pt.linalg.solve_triangular(
            posterior_factor, inner_products[:, direction_count:], lower=True
        ).T
        log_scale += pt.log(pt.diag(posterior_factor) / pt.diag(prior_factor)).sum()
        extended = pt.concatenate([whitened[direction_count:], extra_columns], axis=1)
        return extended, log_scale + 0.5 * log_determinant

    def multiply_by_covariance(self, arrays: Variable) -> Variable:
        """Return `arrays @ K`, for `arrays` over (array, row)."""
        product = self._multiply_by_correlation(arrays * self.sigma)
        return self.sigma * self._orthogonalize_values(product)

    def draw_prior(self, normals: Variable) -> Variable:
        """Transform standard normals, over (row,) or (draw, row), to draws of the process."""
        jitter = pt.constant(np.float64(_JITTER))
        unconditioned, _ = self._apply_whitening(pt.atleast_2d(normals), jitter, inverse=True)
        draws = self.sigma * self._orthogonalize_values(unconditioned)
        return draws if normals.ndim == 2 else draws[0]

    @property
    def _tensor_names(self) -> list[str]:
        names = [field.name for field in fields(self)]
        return [name for name in names if isinstance(getattr(self, name), Variable)]

    def _build_layout(self) -> list[ArrayOrGraph]:
        """Return the five layout inputs that `ops` describes."""
        unit_rate, matern_coefficients = _KERNEL_PARAMETERS[self.kernel]
        return [
            np.float64(unit_rate) / self.lengthscales,
            self.points[:, self.order],
            self.order,
            self.block_index[self.order],
            np.array(matern_coefficients),
        ]

    def _select_implementation(self) -> _Implementation:
        if self.is_dense:
            max_block_size = pt.bincount(self.block_index).max()
            return _Implementation(dense.DenseWhiten(), dense.DenseMultiply(), (max_block_size, 0))
        if self.kernel == "expquad":
            return _Implementation(
                squared_exponential.SquaredExponentialWhiten(),
                squared_exponential.SquaredExponentialMultiply(),
                squared_exponential.TAPE_WIDTHS,
            )
        return _Implementation(matern.MaternWhiten(), matern.MaternMultiply(), matern.TAPE_WIDTHS)

    def _apply_whitening(
        self, arrays: Variable, variance: Variable, inverse: bool = False
    ) -> list[Variable]:
        """Return the whitened arrays and the log determinant, as `Whiten` defines them.

        The process has unit variance here, and is not conditioned on `gradients`. With `inverse`,
        the arrays are multiplied by the Cholesky factor, which correlates standard normals.
        """
        implementation = self._select_implementation()
        row_variance = pt.broadcast_to(variance, self.order.shape)
        options = pt.zeros((0, *implementation.tape_widths, int(inverse)))
        return implementation.whiten(arrays, row_variance, *self._build_layout(), options)[:2]

    def _multiply_by_correlation(self, arrays: Variable) -> Variable:
        """Multiply `arrays` by the correlation matrix of the unconditioned process."""
        return self._select_implementation().multiply(arrays, *self._build_layout())[0]

    def _scale_gradients(self, gradients: Variable) -> Variable:
        """Return the directions to which the process divided by `sigma` is orthogonal."""
        return gradients * self.sigma if self.sigma.ndim else gradients

    def _orthogonalize_values(self, values: Variable) -> Variable:
        """Condition `values` of the process divided by `sigma` on the orthogonality constraint."""
        if self.gradients is None:
            return values
        gradients = self._scale_gradients(self.gradients)
        cross_covariance = self._multiply_by_correlation(gradients)
        coefficients = pt.linalg.solve(cross_covariance @ gradients.T, cross_covariance)
        return values - values @ gradients.T @ coefficients


def build_gaussian_process(
    discrepancy: DiscrepancySpec,
    points: ArrayOrGraph,
    block_index: ArrayOrGraph,
    sigma: ArrayOrGraph,
    lengthscales: ArrayOrGraph,
    order: ArrayOrGraph | None = None,
    gradients: ArrayOrGraph | None = None,
) -> GaussianProcess:
    """Return the process of `discrepancy`. The arguments are the fields of `GaussianProcess`.

    `sigma` has the shape `discrepancy.sigma_shape`. `order` may be omitted if `points` and
    `block_index` are NumPy arrays.
    """
    if order is None:
        order = compute_row_order(points, block_index)
    return GaussianProcess(
        kernel=discrepancy.kernel,
        is_dense=discrepancy.is_dense,
        spans_experiments=discrepancy.shared or gradients is not None,
        sigma=discrepancy.select_row_sigmas(pt.as_tensor(sigma), block_index),
        lengthscales=pt.as_tensor(lengthscales),
        points=pt.as_tensor(points),
        block_index=pt.as_tensor(block_index),
        order=pt.as_tensor(order),
        gradients=None if gradients is None else pt.as_tensor(gradients),
    )
