"""The role of each parameter: fixed, epistemic, aleatory or nuisance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.family import read_family
from bmc_pymc.declarations.nuisance import Nuisance, NuisanceSpec, read_nuisance
from bmc_pymc.declarations.populations import (
    FamilyPopulation,
    Level,
    NormalPopulation,
    Population,
    Source,
)
from bmc_pymc.declarations.priors import PRIOR_FORMS, Prior, PriorLike, is_number, is_prior
from bmc_pymc.declarations.vectors import Vectors, list_element_names

type Role = float | PriorLike | Aleatory | Nuisance
# A key is a name, or a tuple of names for a joint prior. A mapping is invariant in its key type,
# so each combination is listed.
type Params = (
    Mapping[str, Role] | Mapping[tuple[str, ...], Role] | Mapping[str | tuple[str, ...], Role]
)

# The prior of a scale, or of a family's argument, is rejected if any of this many draws is invalid.
_VALIDATION_DRAW_COUNT = 200


@dataclass(frozen=True, eq=False)
class Aleatory:
    """A parameter that varies at random between experiments.

    Each experiment has its own value, drawn from a normal population [1]_. More data reduce the
    uncertainty of the population's mean and standard deviation, but not the variation itself.
    Without an experiment column, each row has its own value.

    For a parameter ``k``, the posterior holds ``k_mu`` and ``k_sigma`` if they are unknown, and
    ``k_new``, the value in a new experiment. With nested groups such as
    ``experiment=["lab", "curve"]``, it holds ``k_sigma_lab``, ``k_sigma_curve``, their total
    ``k_sigma``, and each lab's median ``k_lab``. ``k_new`` is then for a new curve in a new lab.

    Parameters
    ----------
    mu : float or prior
        The population's mean.
    sigma : float, prior or dict, optional
        The population's standard deviation. The default is a wide prior that scales with the data.
        With nested groups it applies to each level separately, or is a dict by level.
    log : bool, default False
        Whether the population is lognormal. `mu` and `sigma` then describe the logarithm.
    levels : list of str, optional
        The columns of a nested ``experiment`` at which the parameter varies. By default, all.

    See Also
    --------
    Aleatory.from_distribution : Declare a population of any continuous family.
    aleatory_model : Declare a model whose parameters are aleatory by default.
    Nuisance : Declare a measured input with a known error.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one.

    References
    ----------
    .. [1] Porter, N. W. and Mousseau, V. A. Understanding aleatory and epistemic parameter
       uncertainty in statistical models. Sandia National Laboratories.

    Examples
    --------
    Synthetic readings of two springs, each with its own stiffness ``k``:

    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x,
    ...     {"spring": [1, 1, 2, 2], "x": [1.0, 2.0, 1.0, 2.0], "force": [0.9, 1.8, 1.2, 2.3]},
    ...     observed="force",
    ...     experiment="spring",
    ...     params={"k": bmc.Aleatory(mu=pm.Normal.dist(1, 0.5), sigma=pm.HalfNormal.dist(0.2))},
    ...     noise=0.05,
    ... )
    >>> sorted(rv.name for rv in model.free_RVs)
    ['k_mu', 'k_sigma']
    """

    mu: float | PriorLike
    sigma: float | PriorLike | Mapping[str, float | PriorLike] | None = None
    log: bool = False
    levels: Sequence[str] | None = None

    @staticmethod
    def from_distribution(
        family: type[pm.Distribution],
        *,
        levels: Sequence[str] | None = None,
        **arguments: float | PriorLike,
    ) -> Aleatory:
        """Declare an aleatory parameter whose population is any continuous PyMC family.

        For a parameter ``k``, the posterior holds ``k_<argument>`` for each argument that has a
        prior, and ``k_new``. Several aleatory parameters are joined by a Gaussian copula.

        Parameters
        ----------
        family : type
            A continuous, univariate distribution class, such as `pymc.Weibull`.
            `pymc.TruncatedNormal` gives a population with bounds.
        levels : list of str, optional
            The columns of a nested ``experiment`` at which the parameter varies, which must
            include the innermost. By default, all. `family` describes the total variation, and
            ``k_share_<level>`` is an outer level's share of the variance of the normal score.
        **arguments : float or prior
            The arguments of ``family.dist``, each a known number or a prior.

        Returns
        -------
        Aleatory
            A role for ``params``.

        See Also
        --------
        Aleatory : Declare a normal or lognormal population.

        Examples
        --------
        Synthetic breaking loads of four specimens, each measured once:

        >>> strength = bmc.Aleatory.from_distribution(
        ...     pm.Weibull, alpha=pm.LogNormal.dist(2, 1), beta=pm.LogNormal.dist(6, 1)
        ... )
        >>> model = bmc.calibration_model(
        ...     lambda area, strength: area * strength,
        ...     {"area": [1.0, 1.0, 2.0, 2.0], "load": [412.0, 455.0, 742.0, 860.0]},
        ...     observed="load",
        ...     params={"strength": strength},
        ...     noise=2.0,
        ... )
        >>> [rv.name for rv in model.free_RVs]
        ['strength_alpha', 'strength_beta', 'strength']
        """
        return FamilyAleatory(family=family, arguments=arguments, levels=levels)


@dataclass(frozen=True, eq=False, kw_only=True)
class FamilyAleatory(Aleatory):
    """The result of `Aleatory.from_distribution`. `mu` and `sigma` describe its normal score."""

    family: type[pm.Distribution]
    arguments: Mapping[str, float | PriorLike]
    mu: float = field(default=0.0, init=False, repr=False)
    sigma: float = field(default=1.0, init=False, repr=False)
    log: bool = field(default=False, init=False, repr=False)


@dataclass(frozen=True)
class Roles:
    """The validated parameters by role.

    A key of `epistemic` holds the names that share a prior. `levels` holds the experiment columns,
    outermost first, or is `(None,)` if there are none. `vectors` maps each vector parameter to the
    names of its elements, which form one key of `epistemic` and count as scalar parameters.
    """

    fixed: dict[str, Any]
    epistemic: dict[tuple[str, ...], Prior]
    aleatory: dict[str, Population]
    nuisance: dict[str, NuisanceSpec]
    levels: tuple[Level, ...] = (None,)
    vectors: Vectors = field(default_factory=dict)

    @property
    def score_names(self) -> list[str]:
        """The free variables of the outer levels, which hold one standard normal for each group."""
        return [
            population.score_names[level]
            for level in self.levels[:-1]
            for population in self.aleatory.values()
            if level in population.levels
        ]

    @property
    def group_value_names(self) -> list[str]:
        """The variables that hold an aleatory parameter's median in each outer group."""
        return [
            name
            for population in self.aleatory.values()
            for level, name in population.group_value_names.items()
            if level != self.levels[-1]
        ]

    @property
    def aleatory_variable_names(self) -> list[str]:
        """The variables that hold the aleatory values of the fitted units and groups."""
        return [*self.aleatory, *self.score_names, *self.group_value_names]

    @property
    def population_location_names(self) -> list[str]:
        """The hyperparameters of the populations, except for their sds and variance shares."""
        return [name for population in self.aleatory.values() for name in population.location_names]

    @property
    def outer_level_names(self) -> list[str]:
        """The aleatory parameters that do not vary at the innermost level."""
        populations = self.aleatory.items()
        return [
            name for name, population in populations if self.levels[-1] not in population.levels
        ]

    @property
    def epistemic_names(self) -> list[str]:
        """The epistemic parameters, with each component of a joint prior listed separately."""
        return [name for names in self.epistemic for name in names]

    @property
    def unknown_names(self) -> list[str]:
        """The parameters that are not fixed."""
        return [*self.epistemic_names, *self.aleatory, *self.nuisance]

    @property
    def per_unit_names(self) -> list[str]:
        """The parameters with one value for each unit: an experiment, or else a row."""
        nuisance_names = [name for name, spec in self.nuisance.items() if spec.is_per_experiment]
        return [*self.aleatory, *nuisance_names]

    @property
    def shared_names(self) -> list[str]:
        """The unknown parameters with one value for the whole table."""
        return [name for name in self.unknown_names if name not in self.per_unit_names]

    def find_vector_name(self, names: tuple[str, ...]) -> str | None:
        """Return the vector parameter whose elements are `names`, or None."""
        return next((name for name, elements in self.vectors.items() if elements == names), None)

    @property
    def declared_unknown_names(self) -> list[str]:
        """Like `unknown_names`, but with each vector in place of its elements."""
        vector_names = {
            element: name for name, elements in self.vectors.items() for element in elements
        }
        return list(dict.fromkeys(vector_names.get(name, name) for name in self.unknown_names))

    def draw_arguments(self, draw_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return trial values of each unknown parameter, over (draw,), to test the simulator with.

        They are draws of the priors. An aleatory parameter takes central values of its population.
        """
        values: dict[str, np.ndarray] = {}
        for names, prior in self.epistemic.items():
            components = prior.draw_values(draw_count, rng).reshape(draw_count, -1).T
            values.update(zip(names, components, strict=True))
        for name, population in self.aleatory.items():
            values[name] = population.draw_trial_values(draw_count, rng)
        for name, spec in self.nuisance.items():
            values[name] = spec.prior.draw_values(draw_count, rng)
        return values


def read_roles(
    params: Params, experiment_count: int | None, levels: tuple[Level, ...] = (None,)
) -> Roles:
    """Validate `params`. `experiment_count` is None without an experiment column."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict from name to role, not {type(params).__name__}")
    roles = Roles(fixed={}, epistemic={}, aleatory={}, nuisance={}, levels=levels)
    declared_names: list[str] = []
    for key, role in params.items():
        names = key if isinstance(key, tuple) else (key,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"a key of params must be a name or a tuple of names, not {key!r}")
        declared_names += names
        if is_prior(role):
            prior = Prior(role, repr(key), (len(key),) if isinstance(key, tuple) else None)
            if isinstance(key, str) and prior.shape:
                names = roles.vectors[key] = list_element_names(key, prior.shape[0])
                declared_names += names
            roles.epistemic[names] = prior
        elif isinstance(key, tuple):
            raise TypeError(
                f"the value of {key!r} in params is {role!r}, but a tuple of names takes a joint "
                f"prior: {PRIOR_FORMS}"
            )
        elif isinstance(role, Aleatory):
            roles.aleatory[key] = _read_population(key, role, levels)
        elif isinstance(role, Nuisance):
            roles.nuisance[key] = read_nuisance(key, role, experiment_count)
        elif is_number(role):
            _read_finite_number(role, f"parameter {key!r}")
            roles.fixed[key] = role  # Not converted to float: the simulator may need an integer.
        else:
            raise TypeError(
                f"parameter {key!r} is {role!r}, but must be a number, an Aleatory(...), "
                f"a Nuisance(...) or a prior: {PRIOR_FORMS}"
            )
    if duplicates := {name for name in declared_names if declared_names.count(name) > 1}:
        raise ValueError(f"params names {format_items(sorted(duplicates))} more than once")
    return roles


def read_scale(scale: float | PriorLike, label: str, shape: tuple[int, ...] = ()) -> float | Prior:
    """Validate a positive number, or a prior of the given `shape` over positive numbers.

    `label` names the scale in error messages.
    """
    if is_number(scale):
        value = _read_finite_number(scale, label)
        if value <= 0:
            raise ValueError(f"{label} must be positive, but is {scale}")
        return value
    prior = Prior(scale, label, shape)
    if prior.draw_values(_VALIDATION_DRAW_COUNT, np.random.default_rng(0)).min() < 0:
        raise ValueError(
            f"{label} must be positive, but its prior {prior} allows negative values; "
            "use one such as pm.HalfNormal.dist(...) or pm.LogNormal.dist(...)"
        )
    return prior


def _read_population(name: str, aleatory: Aleatory, all_levels: tuple[Level, ...]) -> Population:
    """Validate the aleatory parameter `name`, in a model that has `all_levels`."""
    levels = all_levels
    if aleatory.levels is not None:
        if not isinstance(aleatory.levels, list | tuple) or not aleatory.levels:
            raise TypeError(
                f"the levels of {name!r} must be a list of experiment columns, but are "
                f"{aleatory.levels!r}"
            )
        _require_known_levels(aleatory.levels, all_levels, f"the levels of {name!r} include")
        levels = tuple(level for level in all_levels if level in aleatory.levels)
    if isinstance(aleatory, FamilyAleatory):
        return _read_family_population(name, aleatory, levels, all_levels)

    is_nested = len(all_levels) > 1
    sd_names = {
        level: f"{name}_sigma_{level}" if is_nested else f"{name}_sigma" for level in levels
    }
    sigmas: Mapping[Any, Any] = dict.fromkeys(levels, aleatory.sigma)
    if isinstance(aleatory.sigma, Mapping):
        _require_known_levels(list(aleatory.sigma), levels, f"the sigma of {name!r} has the key")
        sigmas = aleatory.sigma
    sources: dict[str, Source] = {f"{name}_mu": _read_source(aleatory.mu, f"the mu of {name!r}")}
    for level, sd_name in sd_names.items():
        sigma = sigmas.get(level)
        label = f"the sigma of {name!r}" + (f" by {level!r}" if is_nested else "")
        sources[sd_name] = None if sigma is None else read_scale(sigma, label)
    return NormalPopulation(name, sources, levels, is_nested, sd_names, bool(aleatory.log))


def _read_family_population(
    name: str, aleatory: FamilyAleatory, levels: tuple[Level, ...], all_levels: tuple[Level, ...]
) -> FamilyPopulation:
    if all_levels[-1] not in levels:
        raise ValueError(
            f"Aleatory.from_distribution must vary at the innermost level {all_levels[-1]!r}, but "
            f"the levels of {name!r} are {format_items(levels)}; add it, or use Aleatory(mu, sigma)"
        )
    arguments = {
        keyword: _read_source(value, f"the {keyword} of {name!r}")
        for keyword, value in aleatory.arguments.items()
        if not _is_absent_bound(keyword, value)
    }
    constants = {keyword: value for keyword, value in arguments.items() if isinstance(value, float)}
    unknown_keywords = [keyword for keyword in arguments if keyword not in constants]
    family = read_family(aleatory.family, constants, unknown_keywords, repr(name))
    argument_names = {keyword: f"{name}_{keyword}" for keyword in arguments}
    sources: dict[str, Source] = {argument_names[key]: value for key, value in arguments.items()}
    share_names = {level: f"{name}_share_{level}" for level in levels[:-1]}
    for index, share_name in enumerate(share_names.values()):
        # These priors make every division of the variance between the levels equally likely.
        inner_level_count = len(share_names) - index
        sources[share_name] = Prior(pm.Beta.dist(1, inner_level_count), repr(share_name))
    is_nested = len(all_levels) > 1
    population = FamilyPopulation(
        name, sources, levels, is_nested, family, argument_names, share_names
    )
    rng = np.random.default_rng(0)
    prior_draws = population.draw_hyperparameters(_VALIDATION_DRAW_COUNT, rng)
    population.require_valid_hyperparameters(prior_draws)
    return population


def _is_absent_bound(keyword: str, value: Any) -> bool:
    """Return whether an argument is a bound that is None or infinite, as PyMC allows."""
    if keyword not in ("lower", "upper"):
        return False
    unbounded_value = -np.inf if keyword == "lower" else np.inf
    return value is None or (is_number(value) and value == unbounded_value)


def _require_known_levels(
    levels: Sequence[Any], valid_levels: tuple[Level, ...], subject: str
) -> None:
    """Raise an error that starts with `subject` unless all `levels` are among `valid_levels`."""
    columns = [level for level in valid_levels if level is not None]
    if unknown_levels := [level for level in levels if level not in columns]:
        reason = "there is no experiment column"
        if columns:
            reason = f"the valid levels are {format_items(columns)}"
        raise ValueError(f"{subject} {format_items(unknown_levels)}, but {reason}")


def _read_source(value: Any, label: str) -> float | Prior:
    """Validate a finite number or a scalar prior."""
    return _read_finite_number(value, label) if is_number(value) else Prior(value, label)


def _read_finite_number(number: Any, label: str) -> float:
    """Return `number` as a float, or raise `ValueError` if it is not finite."""
    if not np.isfinite(float(number)):
        raise ValueError(f"{label} must be finite, but is {number}")
    return float(number)
