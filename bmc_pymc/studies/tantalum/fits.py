"""The calibrations that the study compares."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import bmc_pymc as bmc
from bmc_pymc.studies.tantalum.experiments import NUISANCE, PRIORS, TIME_ERROR

_THICKNESSES = ("electrode", "sample")
_REGULARIZER_BY_METHOD: dict[str, Literal["hierarchical", "moment", "horseshoe"] | None] = {
    "standard": None,
    "regularized": "hierarchical",
    "modularized": None,
    "moment": "moment",
    "horseshoe": "horseshoe",
}


@dataclass(frozen=True)
class Method:
    """A treatment of the nuisance parameters.

    `name` is a key of `_REGULARIZER_BY_METHOD`. The method "modularized" samples with a cut, so the
    data do not update the nuisance priors. With `has_fixed_thicknesses`, the errors in the
    thicknesses of the electrode and of the sample are fixed at zero.
    """

    name: str
    has_fixed_thicknesses: bool

    def __str__(self) -> str:
        return f"{self.name}, thicknesses fixed" if self.has_fixed_thicknesses else self.name

    @property
    def is_cut(self) -> bool:
        return self.name == "modularized"

    @property
    def free_nuisance_names(self) -> list[str]:
        """The nuisance parameters that are not fixed at their prior means."""
        fixed_names = _THICKNESSES if self.has_fixed_thicknesses else ()
        return [name for name in NUISANCE if name not in fixed_names]

    def declare_model(
        self, emulators: Mapping[str, bmc.Emulator], data: pd.DataFrame
    ) -> bmc.CalibrationModel:
        priors: dict[str, Any] = {name: pm.Uniform.dist(*bounds) for name, bounds in PRIORS.items()}
        for name, (mean, sd) in NUISANCE.items():
            is_shared = name == "density"
            regularize = None if is_shared else _REGULARIZER_BY_METHOD[self.name]
            if name in self.free_nuisance_names:
                priors[name] = bmc.Nuisance(pm.Normal.dist(mean, sd), is_shared, regularize)
            else:
                priors[name] = mean
        # The column "v" is the measured velocity, and "v_sd" is the sd of its noise. `TIME_ERROR`
        # is the sd of the error in each reading's time.
        noise = bmc.Noise("v_sd", x_error={"time": TIME_ERROR})
        return bmc.kennedy_ohagan_model(
            emulators, data, observed="v", experiment="shot", priors=priors, noise=noise
        )

    def sample_posterior(self, model: bmc.CalibrationModel, **options: Any) -> xr.DataTree:
        return bmc.sample(model, cut=self.free_nuisance_names if self.is_cut else None, **options)


METHODS = tuple(
    Method(name, is_fixed) for is_fixed in (False, True) for name in _REGULARIZER_BY_METHOD
)


def compute_estimates(idata: xr.DataTree) -> dict[str, dict[str, float]]:
    """Return the posterior mean and the ends of the 90% interval, for `B0` and `B0_prime`.

    `B0` is tantalum's bulk modulus, and `B0_prime` is its derivative with respect to pressure.
    """
    estimates = {}
    for name in PRIORS:
        draws = idata.posterior[name].values
        low, high = np.quantile(draws, [0.05, 0.95])
        estimates[name] = {"mean": draws.mean(), "low": low, "high": high}
    return estimates
