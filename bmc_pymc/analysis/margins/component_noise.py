"""Tail probabilities and quantiles of mixtures whose components are not Gaussian.

`eta` is the simulator's output for each component. `sign` is 1 for the upper tail, and -1 for the
lower tail.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bmc_pymc.likelihood.protocol import ObservationModel, ParameterArrays, select_elements
from bmc_pymc.likelihood.quantiles import invert_cdf


@dataclass(frozen=True)
class ComponentNoise:
    """An observation model, and its parameters over (draw, component, output)."""

    model: ObservationModel
    params: ParameterArrays

    def __getitem__(self, index: Any) -> ComponentNoise:
        return ComponentNoise(self.model, select_elements(self.params, index))

    def compute_moments(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each component's mean and variance, which are NaN where `eta` is."""
        mean, variance = self.model.compute_moments(eta, self.params)
        if not np.isfinite(mean + variance)[np.isfinite(eta)].all():
            raise ValueError(
                f"the observation model {self.model.name} has no finite mean and variance in some "
                "draws; use tolerance_limit, exceedance or pbox"
            )
        return mean, variance

    def compute_tail_probabilities(
        self, eta: np.ndarray, limit: np.ndarray, sign: int
    ) -> np.ndarray:
        """Return each component's P(sign * (reading - limit) > 0). It is 1 where `eta` is NaN."""
        if sign > 0:
            probabilities = self.model.compute_survival(limit, eta, self.params)
        else:
            # The inequality is strict, which matters for discrete readings.
            probabilities = self.model.compute_cdf(np.nextafter(limit, -np.inf), eta, self.params)
        is_finite = np.isfinite(eta)
        if (is_invalid := is_finite & np.isnan(probabilities)).any():
            y = np.broadcast_to(limit, eta.shape)[is_invalid][0]
            raise ValueError(
                f"the CDF of the observation model {self.model.name} is NaN at y={y:.6g} and "
                f"eta={eta[is_invalid][0]:.6g}; it must be defined for every real y"
            )
        return np.where(is_finite, probabilities, sign * eta != -np.inf)

    def compute_quantiles(self, signed_eta: np.ndarray, level: float, sign: int) -> np.ndarray:
        """Return each mixture's quantile of `sign * reading`, over (draw, output).

        `signed_eta` is `sign * eta`. It may be infinite, as the reading then is, but not NaN.
        """
        is_finite = np.isfinite(signed_eta)
        is_below = (signed_eta == -np.inf).mean(axis=1) >= level
        is_above = (signed_eta < np.inf).mean(axis=1) <= level
        quantiles = np.where(is_below, -np.inf, np.inf)
        draw_indices, output_indices = np.nonzero(~is_below & ~is_above)

        def compute_cdf(signed_y: np.ndarray, indices: np.ndarray) -> np.ndarray:
            index = (draw_indices[indices], slice(None), output_indices[indices])
            eta = sign * signed_eta[index]
            tails = self[index].compute_tail_probabilities(eta, sign * signed_y[:, None], sign)
            return 1 - tails.mean(axis=1)

        means = np.where(is_finite, signed_eta, 0).sum(axis=1) / is_finite.sum(axis=1).clip(1)
        centers = means[draw_indices, output_indices]
        roots = invert_cdf(compute_cdf, np.full(len(centers), level), centers)
        if np.isnan(roots).any():
            raise ValueError(
                f"the CDF of the observation model {self.model.name} has no {level:g} quantile; "
                "it must rise from 0 to 1"
            )
        quantiles[draw_indices, output_indices] = roots
        return quantiles
