"""The validated population of each aleatory parameter.

Every population is a monotonic function of a normal latent value: the value itself, its logarithm,
or its normal score. The latent value is a mean plus one independent deviation for each level of
grouping. A level is an experiment column, or None if each row has its own values. A hyperparameter
is a scalar of the population, which is known or has a prior. Trial values are typical values of the
parameter, at which the simulator can be called before there is a posterior.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bmc_pymc.declarations.family import Family
from bmc_pymc.declarations.marginals import FamilyMarginal, Marginal, NormalMarginal
from bmc_pymc.declarations.priors import Prior

type Level = str | None
# A known value, a prior, or None for the default prior.
type Source = float | Prior | None

# Trial values around a known population mean have this relative sd, so that they are distinct.
_TRIAL_RELATIVE_SD = 0.05
# The largest absolute logarithm of a lognormal trial value, which keeps the value's square finite.
_MAX_LOG_VALUE = 300
# The largest absolute normal score of a `FamilyPopulation`'s trial values, which must be distinct.
_MAX_TRIAL_SCORE = 0.5


@dataclass(frozen=True)
class Population(ABC):
    """The population of the parameter `name`.

    The argument `hyperparameters` of a method holds each of `sources` as an array over (draw,).
    `get_latent_mean` and `compute_latent_sds` also accept scalar tensors.

    Attributes
    ----------
    sources
        Each hyperparameter, by its name in the posterior.
    levels
        The levels at which the parameter varies, outermost first.
    is_nested
        Whether the model has several levels.
    """

    name: str
    sources: dict[str, Source]
    levels: tuple[Level, ...]
    is_nested: bool

    @property
    @abstractmethod
    def is_normal(self) -> bool:
        """Whether the value, or else its logarithm, is normal."""

    @property
    def is_log(self) -> bool:
        """Whether the latent value is the logarithm of the value."""
        return False

    @property
    @abstractmethod
    def scale_names(self) -> list[str]:
        """The hyperparameters that are standard deviations."""

    @property
    @abstractmethod
    def location_names(self) -> list[str]:
        """The mean, or the arguments of a family other than its `scale_names`."""

    @property
    def known_sd(self) -> float | None:
        """The total sd of the value or of its logarithm, if that is normal with a known sd."""
        return None

    @property
    def score_names(self) -> dict[Level, str]:
        """By level, the name of the variable that holds one standard normal for each group.

        The Cholesky factor of the level's covariance maps it to the groups' latent deviations.
        The model's innermost level may have an entry, but has no such variable.
        """
        return {level: f"{self.name}_score_{level}" for level in self.levels}

    @property
    def group_value_names(self) -> dict[Level, str]:
        """By level, the name of the variable that holds each group's median of the parameter.

        The model's innermost level may have an entry, but has no such variable.
        """
        return {}

    @property
    def derived_names(self) -> list[str]:
        """The names of a result's scalars that are computed or drawn from the hyperparameters.

        `<name>_new` is the value of the parameter in a new unit.
        """
        return [f"{self.name}_new"]

    @property
    def names_with_units(self) -> list[str]:
        """The variables of a result that have the physical units of the parameter."""
        return [f"{self.name}_new", *self.group_value_names.values()]

    @abstractmethod
    def get_latent_mean(self, hyperparameters: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def compute_latent_sds(self, hyperparameters: Mapping[str, Any]) -> dict[Level, Any]:
        """Return the sd of the latent deviation at each of `levels`."""

    @abstractmethod
    def build_marginal(self, hyperparameters: Mapping[str, np.ndarray]) -> Marginal: ...

    @abstractmethod
    def draw_trial_values(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return central values of the population, at draws of its priors."""

    @abstractmethod
    def describe_distribution(self) -> str:
        """Return text such as `Normal(k_mu, k_sigma)`."""

    def draw_hyperparameters(
        self, draw_count: int, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return draws of each hyperparameter that has an explicit prior."""
        return {
            name: source.draw_values(draw_count, rng)
            for name, source in self.sources.items()
            if isinstance(source, Prior)
        }


@dataclass(frozen=True)
class NormalPopulation(Population):
    """A normal or lognormal population. `sd_names` holds the name of each level's sd."""

    sd_names: dict[Level, str]
    is_lognormal: bool

    @property
    def is_normal(self) -> bool:
        return True

    @property
    def is_log(self) -> bool:
        return self.is_lognormal

    @property
    def mean_name(self) -> str:
        return f"{self.name}_mu"

    @property
    def total_sd_name(self) -> str:
        return f"{self.name}_sigma"

    @property
    def scale_names(self) -> list[str]:
        return list(self.sd_names.values())

    @property
    def location_names(self) -> list[str]:
        return [self.mean_name]

    @property
    def known_sd(self) -> float | None:
        sds = [self.sources[name] for name in self.scale_names]
        known_sds = [sd for sd in sds if isinstance(sd, float)]
        return float(np.linalg.norm(known_sds)) if len(known_sds) == len(sds) else None

    @property
    def group_value_names(self) -> dict[Level, str]:
        return {level: f"{self.name}_{level}" for level in self.levels if self.is_nested}

    @property
    def derived_names(self) -> list[str]:
        return [*super().derived_names, *([self.total_sd_name] if self.is_nested else [])]

    @property
    def names_with_units(self) -> list[str]:
        moment_names = [] if self.is_log else [*self.sources, self.total_sd_name]
        return [*super().names_with_units, *moment_names]

    def get_latent_mean(self, hyperparameters: Mapping[str, Any]) -> Any:
        return hyperparameters[self.mean_name]

    def compute_latent_sds(self, hyperparameters: Mapping[str, Any]) -> dict[Level, Any]:
        return {level: hyperparameters[name] for level, name in self.sd_names.items()}

    def build_marginal(self, hyperparameters: Mapping[str, np.ndarray]) -> Marginal:
        return NormalMarginal(self.is_log)

    def draw_trial_values(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        mean = self.sources[self.mean_name]
        assert mean is not None
        if isinstance(mean, Prior):
            means = mean.draw_values(draw_count, rng)
        else:
            means = mean + _TRIAL_RELATIVE_SD * abs(mean or 1) * rng.normal(size=draw_count)
        return np.exp(means.clip(-_MAX_LOG_VALUE, _MAX_LOG_VALUE)) if self.is_log else means

    def describe_distribution(self) -> str:
        family_name = "LogNormal" if self.is_log else "Normal"
        return f"{family_name}({self.mean_name}, {self.total_sd_name})"


@dataclass(frozen=True)
class FamilyPopulation(Population):
    """A population of any `family`, whose normal score is divided between the levels.

    Attributes
    ----------
    argument_names
        The name of the hyperparameter for each of the family's arguments, by keyword.
    share_names
        For each level but the last, the name of a hyperparameter between 0 and 1: the score's
        variance at that level, divided by the total variance of that level and all inner ones.
    """

    family: Family
    argument_names: dict[str, str]
    share_names: dict[Level, str]

    @property
    def is_normal(self) -> bool:
        return False

    @property
    def scale_names(self) -> list[str]:
        return [name for keyword, name in self.argument_names.items() if keyword == "sigma"]

    @property
    def location_names(self) -> list[str]:
        return [name for name in self.argument_names.values() if name not in self.scale_names]

    @property
    def median_label(self) -> str:
        """The label of the population's median in check results. It is no model variable."""
        return f"the median of {self.name}"

    @property
    def unknown_argument_names(self) -> list[str]:
        """The hyperparameters that the functions of `family` take, in their order."""
        names = self.argument_names.values()
        return [name for name in names if isinstance(self.sources[name], Prior)]

    def get_latent_mean(self, hyperparameters: Mapping[str, Any]) -> Any:
        return np.float64(0)

    def compute_latent_sds(self, hyperparameters: Mapping[str, Any]) -> dict[Level, Any]:
        sds = {}
        remaining_variance = np.float64(1)
        for level, name in self.share_names.items():
            sds[level] = (remaining_variance * hyperparameters[name]) ** 0.5
            remaining_variance = remaining_variance * (1 - hyperparameters[name])
        return sds | {self.levels[-1]: remaining_variance**0.5}

    def build_marginal(self, hyperparameters: Mapping[str, np.ndarray]) -> FamilyMarginal:
        arguments = [np.asarray(hyperparameters[name]) for name in self.unknown_argument_names]
        return FamilyMarginal(self.family, arguments)

    def compute_medians(self, hyperparameters: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the population's median at each draw of `hyperparameters`."""
        return self.build_marginal(hyperparameters).to_values(np.zeros((1, 1)))[:, 0]

    def draw_trial_values(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        marginal = self.build_marginal(self.draw_hyperparameters(draw_count, rng))
        scores = rng.uniform(-_MAX_TRIAL_SCORE, _MAX_TRIAL_SCORE, (draw_count, 1))
        return marginal.to_values(scores)[:, 0]

    def describe_distribution(self) -> str:
        keywords = (f"{keyword}={name}" for keyword, name in self.argument_names.items())
        return f"{self.family.name}({', '.join(keywords)})"

    def require_valid_hyperparameters(self, hyperparameters: Mapping[str, np.ndarray]) -> None:
        """Raise `ValueError` unless every draw of `hyperparameters` gives a distribution."""
        for name in self.share_names.values():
            shares = hyperparameters[name]
            if len(invalid_shares := shares[(shares < 0) | (shares > 1)]):
                raise ValueError(f"{name!r} must be between 0 and 1, but is {invalid_shares[0]}")
        is_valid = self.build_marginal(hyperparameters).find_valid_draws()
        if is_valid.all():
            return
        values = {
            keyword: hyperparameters[name][is_valid.argmin()]
            if name in self.unknown_argument_names
            else self.sources[name]
            for keyword, name in self.argument_names.items()
        }
        assignments = ", ".join(f"{keyword}={value:.4g}" for keyword, value in values.items())
        raise ValueError(
            f"the population of {self.name!r} can be {self.family.name}({assignments}), which is "
            "not a valid distribution; restrict each argument, or its prior, to the valid range"
        )
