"""The distribution of readings as they are recorded: untransformed, and possibly censored.

The noise is declared on the noise scale, which is the readings' logarithm under `Noise(log=True)`.

An independent censored reading contributes the probability of its interval. For correlated
readings that probability is a multivariate integral, so their unknown values are free variables.
Each is a function of a fraction that has a uniform prior, and the likelihood holds that function's
Jacobian. Integrating over the fractions then gives exactly the probability of the intervals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.censoring import ReadingBounds
from bmc_pymc.likelihood.gaussian import GaussianObservations, add_correlated_variable
from bmc_pymc.likelihood.gaussian_kernels import StopGradient
from bmc_pymc.likelihood.gaussian_noise import GaussianNoise
from bmc_pymc.likelihood.independent import IndependentObservations


@dataclass(frozen=True)
class RecordedObservations:
    """A distribution on the noise scale, with the members that samplers and analyses use.

    Attributes
    ----------
    base
        The distribution of the uncensored readings on the noise scale.
    is_log
        Whether the noise scale is the logarithm. The density then includes the Jacobian.
    bounds
        The interval of each reading on the noise scale, or None if no reading is censored.
    fractions
        For correlated readings, the free variable that locates each censored one in its interval.
    output_index
        With `fractions`, each row's index among the observed columns.
    """

    base: GaussianObservations | IndependentObservations
    is_log: bool
    bounds: ReadingBounds | None = None
    fractions: Variable | None = None
    output_index: np.ndarray | None = None

    def get_gaussian_form(self) -> None:
        """Return None, because the recorded values are not Gaussian even if `base` is."""

    @property
    def eta(self) -> Variable:
        """The simulator's output on the noise scale."""
        return self.base.eta

    @property
    def is_independent(self) -> bool:
        """Whether the readings are independent given the free variables."""
        return self.base.is_independent

    @property
    def tensors(self) -> list[Variable]:
        """The symbolic inputs of correlated readings, in the order that `with_tensors` takes."""
        fractions = [] if self.fractions is None else [self.fractions]
        return [*self._gaussian.tensors, *fractions]

    def with_tensors(self, tensors: Sequence[Variable]) -> RecordedObservations:
        """Return a copy whose symbolic inputs are `tensors`."""
        if self.fractions is None:
            return replace(self, base=self._gaussian.with_tensors(tensors))
        return replace(self, base=self._gaussian.with_tensors(tensors[:-1]), fractions=tensors[-1])

    def build_draw(self, draw_normals: Callable[[tuple[Variable, ...]], Variable]) -> Variable:
        """Return a draw of correlated readings on the recorded scale, without censoring."""
        draw = self._gaussian.build_draw(draw_normals)
        return pt.exp(draw) if self.is_log else draw

    def build_logp(self, y: Variable) -> Variable:
        """Return the joint log-likelihood of the recorded values `y`."""
        exact_values = self._build_exact_values(y)
        log_jacobian = -exact_values.sum() if self.is_log else 0.0
        if self.bounds is None:
            return self.base.build_logp(exact_values) + log_jacobian
        if self.fractions is not None:
            _, log_slopes = self._build_latent_values()
            complete_logp = self.base.build_logp(self.build_complete_values(y))
            return complete_logp + log_slopes.sum() + log_jacobian
        independent = self._to_independent()
        terms = [logp.sum() for _, logp in build_log_probabilities(independent, self.bounds)]
        if len(exact_rows := np.flatnonzero(~self.bounds.is_censored)):
            terms.append(independent.select_rows(exact_rows).build_logp(exact_values))
        return sum(terms, log_jacobian)

    def build_leave_one_out_logp(self, y: Variable) -> Variable:
        """Return each row's log density or log probability, given all other rows' values."""
        if self.is_independent:
            return self._build_pointwise_logp(self._to_independent(), y)
        mean, variance = self._gaussian.build_leave_one_out_moments(self.build_complete_values(y))
        conditional = IndependentObservations(GaussianNoise(), mean, {"variance": variance})
        return StopGradient()(self._build_pointwise_logp(conditional, y))

    def build_complete_values(self, y: Variable) -> Variable:
        """Return every reading on the noise scale. Censored ones need `fractions`."""
        exact_values = self._build_exact_values(y)
        if self.bounds is None:
            return exact_values
        is_censored = self.bounds.is_censored
        latent_values, _ = self._build_latent_values()
        parts = [(np.flatnonzero(is_censored), latent_values)]
        return _merge_rows([*parts, (np.flatnonzero(~is_censored), exact_values)])

    def add_observed_variable(self, name: str, y: Variable) -> tuple[Variable, Variable | None]:
        """Add the observed variable to the model in context, and return it with its potential."""
        if not self.is_independent:
            return add_correlated_variable(self, name, y)
        return self._to_independent().add_observed_variable(
            name, y, self._build_pointwise_logp, np.exp if self.is_log else np.asarray
        )

    @property
    def _gaussian(self) -> GaussianObservations:
        assert isinstance(self.base, GaussianObservations)
        return self.base

    def _to_independent(self) -> IndependentObservations:
        if isinstance(self.base, IndependentObservations):
            return self.base
        params = {"variance": self.base.independent_variance}
        return IndependentObservations(GaussianNoise(), self.base.mean, params)

    def _build_exact_values(self, y: Variable) -> Variable:
        """Return the readings that are not censored, on the noise scale."""
        if self.bounds is not None:
            y = y[np.flatnonzero(~self.bounds.is_censored)]
        return pt.log(y) if self.is_log else y

    def _build_pointwise_logp(self, independent: IndependentObservations, y: Variable) -> Variable:
        exact_values = self._build_exact_values(y)
        log_jacobians = -exact_values if self.is_log else 0.0
        if self.bounds is None:
            return independent.build_leave_one_out_logp(exact_values) + log_jacobians
        parts = build_log_probabilities(independent, self.bounds)
        if len(exact_rows := np.flatnonzero(~self.bounds.is_censored)):
            logp = independent.select_rows(exact_rows).build_leave_one_out_logp(exact_values)
            parts.append((exact_rows, logp + log_jacobians))
        return _merge_rows(parts)

    def _build_latent_values(self) -> tuple[Variable, Variable]:
        """Return the censored values, and the log of each one's slope in its fraction u.

        A value in an interval is linear in u. A one-sided one is `u / (1 - u)` sds of the readings
        of its observed column beyond its limit.
        """
        assert self.bounds is not None and self.fractions is not None
        typical_values = self.bounds.typical_values
        assert self.output_index is not None
        sd = np.empty(len(typical_values))
        for index in np.unique(self.output_index):
            column = typical_values[self.output_index == index]
            sd[self.output_index == index] = column.std() or np.abs(column).max() or 1.0
        sd = sd[self.bounds.is_censored]
        bounds = self.bounds[self.bounds.is_censored]
        origins = np.where(bounds.is_left_censored, bounds.upper, bounds.lower)
        lengths = np.where(bounds.is_interval, bounds.upper - bounds.lower, sd)
        signed_lengths = np.where(bounds.is_left_censored, -lengths, lengths)
        denominators = 1 - (~bounds.is_interval).astype(float) * self.fractions
        values = origins + signed_lengths * self.fractions / denominators
        return values, np.log(lengths) - 2 * pt.log(denominators)


def build_log_probabilities(
    independent: IndependentObservations, bounds: ReadingBounds
) -> list[tuple[np.ndarray, Variable]]:
    """Return the rows of each kind of censoring, and the log probabilities of their intervals."""
    model = independent.observation_model
    is_left = bounds.is_left_censored | (bounds.is_interval & (bounds.lower <= model.min_reading))
    lower = bounds.lower
    upper = bounds.upper
    if model.is_discrete:
        # The intervals include their lower ends, which a difference of CDFs would not.
        lower = np.ceil(lower) - 1
        upper = np.floor(upper)

    def select_finite_rows(rows: np.ndarray, limits: np.ndarray) -> tuple[Variable, Variable, dict]:
        """Return `eta`, a copy in which `limits` replace its non-finite values, and `params`."""
        selected = independent.select_rows(rows)
        is_finite = pt.abs(selected.eta) < np.inf
        return selected.eta, pt.switch(is_finite, selected.eta, limits), dict(selected.params)

    parts = []
    for mask, limits, build_tail, certain_eta in (
        (bounds.is_right_censored, lower, model.build_logccdf, np.inf),
        (is_left, upper, model.build_logcdf, -np.inf),
    ):
        if len(rows := np.flatnonzero(mask)):
            eta, finite_eta, params = select_finite_rows(rows, limits[rows])
            logp = build_tail(pt.constant(limits[rows]), finite_eta, params)
            # An infinite output, such as a life that never ends, is certainly beyond the limit.
            limiting_logp = pt.switch(pt.eq(eta, certain_eta), np.float64(0), -np.inf)
            parts.append((rows, pt.switch(pt.abs(eta) < np.inf, logp, limiting_logp)))
    if len(rows := np.flatnonzero(bounds.is_interval & ~is_left)):
        selected = independent.select_rows(rows)
        parts.append((rows, _build_interval_logp(selected, lower[rows], upper[rows])))
    return parts


def _build_interval_logp(
    independent: IndependentObservations, lower: np.ndarray, upper: np.ndarray
) -> Variable:
    """Return the log of the difference of the CDF at the two ends.

    A symmetric distribution is reflected so that the interval lies in its lower tail, where the
    log CDF is accurate at any distance. Any other one uses its CDF alone: PyMC derives most upper
    tails from it, and an upper tail that underflows would make the gradient NaN.
    """
    model = independent.observation_model
    eta = independent.eta
    start = pt.constant(lower)
    end = pt.constant(upper)
    if model.is_symmetric:
        is_reflected = eta < (lower + upper) / 2
        start = pt.switch(is_reflected, -upper, lower)
        end = pt.switch(is_reflected, -lower, upper)
        eta = pt.switch(is_reflected, -eta, eta)
    end_logcdf = model.build_logcdf(end, eta, independent.params)
    start_logcdf = model.build_logcdf(start, eta, independent.params)
    return pt.switch(
        end_logcdf > start_logcdf, end_logcdf + pt.log1mexp(start_logcdf - end_logcdf), -np.inf
    )


def _merge_rows(parts: list[tuple[np.ndarray, Variable]]) -> Variable:
    """Return one vector over all rows, from pairs of row indices and their values."""
    parts = [(rows, values) for rows, values in parts if len(rows)]
    order = np.argsort(np.concatenate([rows for rows, _ in parts]))
    return pt.concatenate([values for _, values in parts])[order]
