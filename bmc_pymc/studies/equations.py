"""Porter and Mousseau's two statistical models of `y = theta * x`, and synthetic data from them.

The paper is *Understanding aleatory and epistemic parameter uncertainty in statistical models*. In
its equation 3 the slope theta has one value (epistemic). In its equation 4 each row draws its own
slope from a normal distribution (aleatory). Both add normal noise to y.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

import bmc_pymc as bmc


@dataclass(frozen=True)
class GeneratingModel:
    """The data-generating model `y = N(theta, psi²) x + N(0, sigma²)`, drawn anew for each row.

    `theta` is the mean of the slope, `psi` its sd from row to row, and `sigma` the sd of the noise.
    """

    theta: float
    psi: float
    sigma: float

    def synthetic(self, row_count: int, random_seed: int | None) -> pd.DataFrame:
        """Draw a synthetic table of `x`, uniform on [0, 1), and `y`."""
        rng = np.random.default_rng(random_seed)
        x = rng.random(row_count)
        y = rng.normal(self.theta, self.psi, row_count) * x + rng.normal(0, self.sigma, row_count)
        return pd.DataFrame({"x": x, "y": y})

    @property
    def theta_distribution(self) -> Any:
        """The true distribution of the slope, or its value if `psi` is zero."""
        return pm.Normal.dist(self.theta, self.psi) if self.psi else self.theta


EQUATION_3 = GeneratingModel(theta=1.0, psi=0.0, sigma=0.1)
EQUATION_4 = GeneratingModel(theta=1.0, psi=0.1, sigma=0.01)


def simulate_line(x: np.ndarray, theta: float) -> np.ndarray:
    return theta * x


def declare(data: pd.DataFrame, aleatory: bool, **options: Any) -> bmc.CalibrationModel:
    """Declare the model of `y = theta * x`, with `theta` aleatory or epistemic."""
    factory = bmc.aleatory_model if aleatory else bmc.epistemic_model
    return factory(
        simulate_line, data, observed="y", priors={"theta": pm.Normal.dist(0, 10)}, **options
    )
