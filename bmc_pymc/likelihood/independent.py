"""The symbolic distribution of readings that are independent given the free variables."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from bmc_pymc.likelihood.protocol import ObservationModel, ParameterGraphs


@dataclass(frozen=True)
class IndependentObservations:
    """An observation model, bound to the graphs of `eta` over (row,) and of its parameters.

    It has the members of `GaussianObservations` that do not rely on Gaussian noise.
    """

    observation_model: ObservationModel
    eta: Variable
    params: ParameterGraphs

    is_independent = True

    def get_gaussian_form(self) -> None:
        """Return None, as the observation model does."""

    def build_logp(self, y: Variable) -> Variable:
        """Return the joint log density of the readings `y`."""
        return self.observation_model.build_logp(y, self.eta, self.params)

    def build_leave_one_out_logp(self, y: Variable) -> Variable:
        """Return the log density of each reading, which does not depend on the others."""
        return self.observation_model.build_pointwise_logp(y, self.eta, self.params)

    def select_rows(self, rows: np.ndarray) -> IndependentObservations:
        """Return the distribution of the readings with the indices `rows`."""
        params = {
            name: value if all(value.type.broadcastable) else value[rows]
            for name, value in self.params.items()
        }
        return replace(self, eta=self.eta[rows], params=params)

    def add_observed_variable(
        self,
        name: str,
        y: Variable,
        build_pointwise_logp: Callable[[IndependentObservations, Variable], Variable] | None = None,
        transform_draws: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> tuple[Variable, None]:
        """Add the observed variable to the model in context. It needs no potential.

        If `y` is recorded on another scale or is censored, `build_pointwise_logp` gives its log
        density from this distribution, and `transform_draws` maps draws to the scale of `y`.
        """
        observation_model = self.observation_model
        parameter_names = list(self.params)
        build_terms = build_pointwise_logp or IndependentObservations.build_leave_one_out_logp

        def build_logp(value: Variable, eta: Variable, *values: Variable) -> Variable:
            params = dict(zip(parameter_names, values, strict=True))
            return build_terms(IndependentObservations(observation_model, eta, params), value)

        def draw_readings(
            eta: np.ndarray,
            *values: np.ndarray,
            rng: np.random.Generator,
            size: tuple[int, ...] | None,
        ) -> np.ndarray:
            params = dict(zip(parameter_names, values, strict=True))
            outputs = eta if size is None else np.broadcast_to(eta, size)
            return transform_draws(observation_model.draw_observations(outputs, params, rng))

        observed = pm.CustomDist(
            name,
            self.eta,
            *self.params.values(),
            logp=build_logp,
            random=draw_readings,
            observed=y,
            shape=self.eta.shape,
            dims="obs",
        )
        return observed, None
