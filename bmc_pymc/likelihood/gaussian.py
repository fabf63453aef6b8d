"""The Gaussian likelihood of the readings, with all additive Gaussian terms integrated out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace

from bmc_pymc.backend.pymc_adapter import register_distribution
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.likelihood.emulator_error import EmulatorErrorCovariance
from bmc_pymc.likelihood.gaussian_kernels import (
    LOG_2PI,
    DiagonalNormal,
    LowRankNormal,
    StopGradient,
)
from bmc_pymc.likelihood.gp.process import GaussianProcess
from bmc_pymc.likelihood.joint_likelihood import add_joint_correction

# The error of an eigendecomposition is relative to the largest variance. Up to this ratio of the
# largest to the smallest variance, about ten digits remain.
_MAX_VARIANCE_RATIO = 1e6


@dataclass(frozen=True)
class FactorForm:
    """Readings that are independent given standard normal factors, which each group shares.

    The fields are the inputs of `LowRankNormal` and `DrawFactors`.
    """

    residual: Variable
    variance: Variable
    loadings: Variable
    group_index: Variable

    @property
    def op_inputs(self) -> tuple[Variable, Variable, Variable, Variable]:
        """The fields, in the order that those Ops take."""
        return self.residual, self.variance, self.loadings, self.group_index


@dataclass(frozen=True)
class Deviation:
    """A draw of the readings minus their mean, and the factors drawn for each loading."""

    total: Variable
    factors: list[Variable]


@dataclass(frozen=True)
class GaussianObservations:
    """The distribution of `y = mean + sum(loadings[a] * u[a, unit]) + process + noise`.

    The factors u are independent standard normals. A unit, or group, is a set of rows that share
    their factors, such as an experiment.

    Attributes
    ----------
    mean
        The mean, over (row,).
    variance
        The variance of the independent noise: a scalar, or over (row,).
    loadings
        Each is over (row,). With a `group_index`, it may also be over (factor, row).
    group_index
        Each row's unit. If it is None, each row is a unit.
    cov
        A known covariance over (row, row), which is added to that of the noise.
    process
        The discrepancy.
    """

    mean: Variable
    variance: Variable
    loadings: tuple[Variable, ...] = ()
    group_index: Variable | None = None
    cov: np.ndarray | None = None
    process: GaussianProcess | None = None

    def with_emulator_error(
        self, error: EmulatorErrorCovariance, scale: Variable
    ) -> GaussianObservations:
        """Return a copy with the emulators' error, multiplied by `scale`.

        Its loadings replace any others, which a model with an emulator does not have.
        """
        variance = self.variance + error.variance * scale**2
        if not len(error.loadings):
            return replace(self, variance=variance)
        return replace(
            self,
            variance=variance,
            loadings=(error.loadings * scale,),
            group_index=pt.constant(error.group_index),
        )

    def get_gaussian_form(self) -> GaussianObservations:
        """Return this distribution, whose observation model has a Gaussian form."""
        return self

    @property
    def eta(self) -> Variable:
        """The simulator's output, with any integrated parameters at their conditional means."""
        return self.mean

    @property
    def is_independent(self) -> bool:
        """Whether the covariance is diagonal."""
        return self.cov is None and self.process is None and not self._has_shared_factors

    @property
    def spans_groups(self) -> bool:
        """Whether readings of different groups are correlated."""
        return self.cov is not None or (self.process is not None and self.process.spans_experiments)

    @property
    def tensors(self) -> list[Variable]:
        """The symbolic inputs, in the order that `with_tensors` takes."""
        tensors = [self.mean, self.variance, *self.loadings]
        if self.group_index is not None:
            tensors.append(self.group_index)
        if self.process is not None:
            tensors += self.process.tensors
        return tensors

    def with_tensors(self, tensors: Sequence[Variable]) -> GaussianObservations:
        """Return a copy whose symbolic inputs are `tensors`."""
        mean, variance, *remaining = tensors
        loadings = tuple(remaining.pop(0) for _ in self.loadings)
        group_index = None if self.group_index is None else remaining.pop(0)
        process = None if self.process is None else self.process.with_tensors(remaining)
        return GaussianObservations(mean, variance, loadings, group_index, self.cov, process)

    def build_logp(self, y: Variable) -> Variable:
        """Return the joint log density of the readings `y`."""
        return self._build_residual_logp(y - self.mean, self.independent_variance)

    def build_leave_one_out_logp(self, y: Variable) -> Variable:
        """Return the log density of each reading given all the others. It has no gradient.

        For the precision matrix Q and `w = Q (y - mean)`, reading i has the conditional variance
        `1 / Q_ii` and the conditional residual `w_i / Q_ii` (Rasmussen and Williams, 2006,
        *Gaussian Processes for Machine Learning*, section 5.4.2).
        """
        weighted_residual, precision = self._build_precision_terms(y - self.mean)
        logp = 0.5 * (pt.log(precision) - LOG_2PI - weighted_residual**2 / precision)
        return StopGradient()(logp)

    def build_leave_one_out_moments(self, y: Variable) -> tuple[Variable, Variable]:
        """Return the mean and the variance of each reading, given all the others in `y`."""
        weighted_residual, precision = self._build_precision_terms(y - self.mean)
        return y - weighted_residual / precision, 1 / precision

    def build_factor_form(self, y: Variable) -> FactorForm:
        """Return the form from which the factors u are drawn, given the readings `y`.

        If the readings span groups, the factors of all units form a single group.
        """
        factor_form, _ = self._reduce_to_factor_form(y - self.mean, self.variance)
        return factor_form

    def apply_precision(self, residual: Variable) -> Variable:
        """Return the inverse of the covariance times `residual`."""
        weighted_residual, _ = self._build_precision_terms(residual)
        return weighted_residual

    def build_deviation(
        self, draw_normals: Callable[[tuple[Variable, ...]], Variable]
    ) -> Deviation:
        """Return a draw of `y - mean`. `draw_normals(shape)` must return standard normals."""
        row_count = self.mean.shape[0]
        unit_index = self._build_unit_index(row_count)
        unit_count = unit_index.max() + 1
        factors = [
            draw_normals((*tuple(loading.shape)[:-1], unit_count)) for loading in self.loadings
        ]
        total = pt.sqrt(self.variance) * draw_normals((row_count,))
        for loading, factor in zip(self.loadings, factors, strict=True):
            total += pt.atleast_2d(loading * factor[..., unit_index]).sum(axis=0)
        if self.cov is not None:
            total += factor_covariance(self.cov) @ draw_normals((row_count,))
        if self.process is not None:
            total += self.process.draw_prior(draw_normals((row_count,)))
        return Deviation(total, factors)

    def build_draw(self, draw_normals: Callable[[tuple[Variable, ...]], Variable]) -> Variable:
        """Return a draw of the readings. `draw_normals(shape)` must return standard normals."""
        return self.mean + self.build_deviation(draw_normals).total

    def add_observed_variable(self, name: str, y: Variable) -> tuple[Variable, Variable | None]:
        """Add the observed variable to the model in context, and return it with its potential.

        For independent readings the potential is None.
        """
        if self.is_independent:
            sd = pt.sqrt(self.independent_variance)
            observed = pm.Normal(name, self.mean, sd, observed=y, shape=self.mean.shape, dims="obs")
            return observed, None
        return add_correlated_variable(self, name, y)

    @property
    def _has_shared_factors(self) -> bool:
        return bool(self.loadings) and self.group_index is not None

    @property
    def independent_variance(self) -> Variable:
        """The variance of the noise, plus that of the factors if each row has its own."""
        if self._has_shared_factors:
            return self.variance
        return sum(map(pt.sqr, self.loadings), self.variance)

    def _build_unit_index(self, row_count: Variable) -> Variable:
        return pt.arange(row_count) if self.group_index is None else self.group_index

    def _build_residual_logp(self, residual: Variable, variance: Variable) -> Variable:
        """Return the joint log density, with `variance` as the independent part."""
        if self._has_shared_factors:
            factor_form, log_scale = self._reduce_to_factor_form(residual, variance)
            return LowRankNormal()(*factor_form.op_inputs)[0] - log_scale
        if self.is_independent:
            return _build_independent_logp(residual, variance)
        decorrelated, variance, log_scale = self._decorrelate_arrays(residual[None], variance)
        return _build_independent_logp(decorrelated[0], variance) - log_scale

    def _reduce_to_factor_form(
        self, residual: Variable, variance: Variable
    ) -> tuple[FactorForm, Variable]:
        """Return the factor form, and the term to subtract from its log density."""
        row_count = residual.shape[0]
        unit_index = self._build_unit_index(row_count)
        loadings = pt.concatenate([pt.atleast_2d(loading) for loading in self.loadings])
        log_scale = 0.0
        if self.spans_groups:
            # Decorrelation will mix the rows of different units, so each needs separate loadings.
            is_in_unit = pt.eq(pt.arange(unit_index.max() + 1)[:, None], unit_index)
            loadings = (is_in_unit[:, None] * loadings).reshape((-1, row_count))
        if self.cov is not None or self.process is not None:
            arrays = pt.concatenate([residual[None], loadings])
            decorrelated, variance, log_scale = self._decorrelate_arrays(arrays, variance)
            residual = decorrelated[0]
            loadings = decorrelated[1:]
        group_index = pt.zeros(residual.shape, "int64") if self.spans_groups else unit_index
        variance = pt.broadcast_to(variance, residual.shape)
        return FactorForm(residual, variance, loadings, group_index), log_scale

    def _decorrelate_arrays(
        self, arrays: Variable, variance: Variable
    ) -> tuple[Variable, Variable, Variable]:
        """Apply to `arrays`, over (array, row), a linear map that decorrelates noise and process.

        Return the mapped arrays, the variance of the mapped noise and process, and the term to
        subtract from the log density of the mapped readings.
        """
        whitened_variance = pt.constant(np.float64(1))
        if self.cov is None:
            assert self.process is not None
            whitened, log_scale = self.process.whiten(arrays, variance)
            if self.process.gradients is not None:
                # An orthogonal process appends a column for each gradient. Those are not readings,
                # so their normalizing constants are canceled.
                log_scale -= 0.5 * LOG_2PI * self.process.gradients.shape[0]
            return whitened, whitened_variance, log_scale

        log_variances = np.log(np.diag(self.cov) + MIN_DIVISOR)
        is_well_scaled = np.ptp(log_variances) < np.log(_MAX_VARIANCE_RATIO)
        if variance.ndim == 0 and is_well_scaled and self.process is None:
            # Adding a constant to the diagonal leaves the eigenvectors unchanged.
            eigenvalues, eigenvectors = np.linalg.eigh(self.cov)
            return arrays @ eigenvectors, variance + eigenvalues.clip(0), 0.0

        identity = pt.eye(len(self.cov))
        covariance = self.cov + identity * variance
        if self.process is not None:
            covariance += self.process.multiply_by_covariance(identity)
        cholesky = pt.linalg.cholesky(covariance)
        whitened = pt.linalg.solve_triangular(cholesky, arrays.T, lower=True, b_ndim=2).T
        return whitened, whitened_variance, pt.log(pt.diag(cholesky)).sum()

    def _build_precision_terms(self, residual: Variable) -> tuple[Variable, Variable]:
        """Return `w = Q @ residual` and the diagonal of Q, for the precision matrix Q.

        The log density's gradient is `-w` in the residual, and `(w² - diag(Q)) / 2` in the
        independent variance, so neither needs Q itself.
        """
        residual_input = pt.dvector()
        variance_input = pt.dvector()
        logp = self._build_residual_logp(residual_input, variance_input)
        replacements = {
            residual_input: residual,
            variance_input: pt.broadcast_to(self.independent_variance, residual.shape),
        }
        gradients = pt.grad(logp, [residual_input, variance_input])
        d_residual, d_variance = graph_replace(gradients, replacements, strict=False)
        return -d_residual, d_residual**2 - 2 * d_variance


class CorrelatedObservations(Protocol):
    """A distribution of correlated readings, whose members are those of `GaussianObservations`."""

    @property
    def tensors(self) -> list[Variable]: ...

    def with_tensors(self, tensors: Sequence[Variable]) -> Self: ...

    def build_logp(self, y: Variable) -> Variable: ...

    def build_leave_one_out_logp(self, y: Variable) -> Variable: ...

    def build_draw(self, draw_normals: Callable[[tuple[Variable, ...]], Variable]) -> Variable: ...


def add_correlated_variable(
    observations: CorrelatedObservations, name: str, y: Variable
) -> tuple[Variable, Variable]:
    """Add the observed variable to the model in context, and return it with its potential.

    A PyMC variable has one elementwise log density. Sampling needs its sum to be the joint log
    density, and `az.loo` needs its elements to be leave-one-out terms. For correlated readings both
    cannot hold, so the variable has the leave-one-out terms, and a potential adds the difference
    from the joint.
    """
    rv = _build_correlated_rv(observations)
    observed = pm.modelcontext(None).register_rv(rv, name, observed=y, dims=("obs",))
    leave_one_out_logp = observations.build_leave_one_out_logp(observed)
    correction = observations.build_logp(observed) - leave_one_out_logp.sum()
    return observed, add_joint_correction(name, correction)


def factor_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return a matrix F with `F Fᵀ = covariance`, which may be singular.

    The correlation matrix is decomposed, so that accuracy does not depend on the rows' scales.
    """
    sd = np.sqrt(np.diag(covariance))
    nonzero_sd = np.where(sd > 0, sd, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(nonzero_sd, nonzero_sd))
    return sd[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))


def has_leave_one_out_logp(rv: Variable) -> bool:
    """Return whether the log density of `rv` is that of each reading given the others."""
    return isinstance(rv.owner.op, _CorrelatedNormalRV)


def _build_independent_logp(residual: Variable, variance: Variable) -> Variable:
    """Return the log density of independent normals, whose variance is a scalar or a vector."""
    if variance.ndim:
        return DiagonalNormal()(residual, variance)[0]
    sum_of_squares = pt.sqr(residual).sum()
    row_count = residual.shape[0]
    return -0.5 * (sum_of_squares / variance + row_count * (pt.log(variance) + LOG_2PI))


class _CorrelatedNormalRV(pm.SymbolicRandomVariable):
    """Correlated readings. The inputs are a generator and the tensors of `observations`."""

    default_output = 1
    _print_name = ("CorrelatedNormal", "\\operatorname{CorrelatedNormal}")
    observations: CorrelatedObservations

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Map the generator to its next state."""
        return {node.inputs[0]: node.outputs[0]}


def _build_correlated_rv(observations: CorrelatedObservations) -> Variable:
    """Return an unregistered random variable with the distribution of `observations`."""
    inputs = [pt.random.shared_rng(seed=None), *observations.tensors]
    inner_inputs = [variable.type() for variable in inputs]
    rng, *inner_tensors = inner_inputs
    inner_observations = observations.with_tensors(inner_tensors)

    def draw_normals(shape: tuple[Variable, ...]) -> Variable:
        nonlocal rng
        rng, normals = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
        return normals

    draw = inner_observations.build_draw(draw_normals)
    op = _CorrelatedNormalRV(inputs=inner_inputs, outputs=[rng, draw], ndim_supp=1)
    op.observations = inner_observations
    return op(*inputs)


def _build_rv_logp(
    op: _CorrelatedNormalRV, y: Variable, rng: Variable, *tensors: Variable
) -> Variable:
    return op.observations.with_tensors(tensors).build_leave_one_out_logp(y)


def _get_support_point(
    op: _CorrelatedNormalRV, rv: Variable, rng: Variable, mean: Variable, *_: Variable
) -> Variable:
    return mean


register_distribution(_CorrelatedNormalRV, _build_rv_logp, _get_support_point)
