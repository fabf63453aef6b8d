"""A hard posterior: its model, its plain NumPy density, and the check of a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .judge import Region, compute_min_ess, find_frequency_errors, find_quantile_errors
from .priors import Prior

# The name of an unknown noise sd, in `priors` and in the library's posterior.
NOISE_NAME = "sigma"


def simulate_data(simulator, columns, true_values, noise_sd, seed=0):
    """Return `columns` and synthetic readings `y` with Gaussian noise."""
    outputs = simulator(**columns, **true_values)
    return columns | {"y": np.random.default_rng(seed).normal(outputs, noise_sd)}


@dataclass(frozen=True, kw_only=True, eq=False)
class HardPosterior(ABC):
    """A calibration with Gaussian noise, whose posterior is known without the library.

    Attributes
    ----------
    simulator
        A NumPy function of the input columns and the parameters, which broadcasts its arguments.
    data
        The input columns, and the readings `y`.
    priors
        The prior of each epistemic unknown, under its name in the posterior.
    noise_sd
        The known noise sd, or None if `priors` has an entry `sigma`.
    regions
        The regions whose probabilities are judged, by name.
    unjudged_names
        The variables whose quantiles are not judged. Omitting similar variables limits the number
        of comparisons, and so the probability of a false rejection.
    """

    simulator: Callable[..., np.ndarray]
    data: dict[str, np.ndarray]
    priors: dict[str, Prior]
    noise_sd: float | None
    regions: dict[str, Region] = field(default_factory=dict)
    unjudged_names: tuple[str, ...] = ()

    @property
    def variable_names(self):
        """The scalar unknowns, in the order of the last axis of a point."""
        return list(self.priors)

    @property
    def judged_names(self):
        return [name for name in self.variable_names if name not in self.unjudged_names]

    @property
    def input_columns(self):
        return {name: column for name, column in self.data.items() if name != "y"}

    @cached_property
    def reference(self):
        """The `Reference` at the default resolution."""
        return self.compute_reference()

    @abstractmethod
    def compute_reference(self, resolution=1.0):
        """Return the `Reference`, with `resolution` times the default cell count on each axis."""

    @abstractmethod
    def declare_model(self, simulator):
        """Return the library's model of this problem, with `simulator` as its function."""

    @abstractmethod
    def compute_outputs(self, values):
        """Return the simulator's outputs over (..., row), for values over (..., 1) by name."""

    def build_model(self, is_black_box=False):
        """Return the library's model, whose simulator is either traceable or a black box."""
        # `reference` imports the library, which a peer's environment does not have.
        from reference import make_black_box

        simulator = make_black_box(self.simulator) if is_black_box else self.simulator
        return self.declare_model(simulator)

    def transform_prior(self, unit_points):
        """Map uniform points of the unit cube, over (..., variable), to draws of the prior."""
        points = np.array(unit_points, dtype=float)
        for index, prior in enumerate(self.priors.values()):
            points[..., index] = prior.compute_quantile(points[..., index])
        return points

    def compute_log_likelihood(self, points):
        """Return the normalized log likelihood of points over (..., variable)."""
        values = {name: points[..., [index]] for index, name in enumerate(self.variable_names)}
        noise_sd = values.get(NOISE_NAME, self.noise_sd)
        residuals = (self.data["y"] - self.compute_outputs(values)) / noise_sd
        return -np.sum(residuals**2 / 2 + np.log(np.sqrt(2 * np.pi) * noise_sd), axis=-1)

    def extract_draws(self, posterior):
        """Return the draws of each scalar unknown, by name."""
        return {name: np.asarray(posterior[name]) for name in self.variable_names}

    def find_errors(self, posterior, weights=None, ess=None):
        """Return a message for each quantile or region of a sample that contradicts the reference.

        `posterior` is the library's posterior group, or a dict of arrays by `variable_names`.
        Without `ess` the arrays are over (chain, draw), and ArviZ estimates the effective sample
        size. A weighted sample needs both `weights`, with the shape of those arrays, and `ess`.
        """
        if weights is not None and ess is None:
            raise ValueError("ess is None; a sample with weights needs its effective sample size")
        draws = self.extract_draws(posterior)
        if ess is None:
            ess = compute_min_ess(draws[name] for name in self.judged_names)
        if not ess >= 1:
            return [f"the ESS is {ess:.3g}; expected at least 1"]
        draws = {name: values.ravel() for name, values in draws.items()}
        draw_count = len(draws[self.variable_names[0]])
        ess = min(ess, draw_count)
        weights = np.ones(draw_count) if weights is None else np.ravel(weights)
        weights = weights / weights.sum()

        errors = []
        for name, cdf in self.reference.cdfs.items():
            errors += find_quantile_errors(name, draws[name], weights, ess, cdf)
        for name, probability in self.reference.region_probabilities.items():
            frequency = np.average(self.regions[name](draws), weights=weights)
            errors += find_frequency_errors(name, frequency, ess, probability)
        return errors
