"""Nuisance parameters, which are measured inputs with known errors, and their regularizers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bmc_pymc.declarations.priors import Prior, PriorLike, is_number

# With fewer experiments, the mean and variance of the errors determine the errors themselves.
_MIN_REGULARIZED_EXPERIMENT_COUNT = 3


def _require_positive_fields(regularizer: Moment | Horseshoe) -> None:
    """Raise `ValueError` unless every field of `regularizer` is a positive, finite number."""
    for name, value in vars(regularizer).items():
        if not (is_number(value) and 0 < value < np.inf):
            raise ValueError(
                f"{type(regularizer).__name__}'s {name} must be positive and finite, "
                f"but is {value!r}"
            )


@dataclass(frozen=True)
class Moment:
    """A regularizer that penalizes the mean and variance of a nuisance parameter's errors.

    Let M and V be the sample mean and variance of the J experiments' errors, each standardized by
    its prior. The moment penalization prior [1]_ has the log density
    ``-J * w1 * M² / 2 - (J - 1) * w2 * (V - 1)² / 4``, up to a constant. At the default weights it
    is wider than independent errors.

    Parameters
    ----------
    w1 : float, default 1.0
        The weight of the penalty on the distance of M from 0.
    w2 : float, default 1.0
        The weight of the penalty on the distance of V from 1.

    Raises
    ------
    ValueError
        If a weight is not a positive, finite number.

    See Also
    --------
    Nuisance : Declare the parameter to regularize.
    Horseshoe : A regularizer for a few large errors.

    References
    ----------
    .. [1] Rumsey, K., Huerta, G., Tucker, D., Brown, J., Simonson, K. and Hund, L. Dealing with
       nuisance parameters in Bayesian model calibration. Poster, Sandia National Laboratories.

    Examples
    --------
    >>> thickness = bmc.Nuisance(pm.Normal.dist(1, 0.004), regularize=bmc.Moment(w1=4, w2=4))
    >>> thickness.regularize
    Moment(w1=4, w2=4)
    """

    w1: float = 1.0
    w2: float = 1.0

    def __post_init__(self) -> None:
        _require_positive_fields(self)


@dataclass(frozen=True)
class Horseshoe:
    """A regularizer for a nuisance parameter that has a large error in only a few experiments.

    The errors, standardized by the parameter's prior, have the regularized horseshoe prior [1]_.
    It shrinks most of them toward zero, and allows a few to be large.

    Parameters
    ----------
    expected_outliers : float, default 1.0
        The expected number of experiments with a large error. It must be less than the number of
        experiments.
    slab_scale : float, default 3.0
        The typical size of a large error, in standard deviations of the parameter's prior.

    Raises
    ------
    ValueError
        If an argument is not a positive, finite number.

    See Also
    --------
    Nuisance : Declare the parameter to regularize.
    Moment : A regularizer of the errors' mean and variance.

    References
    ----------
    .. [1] Piironen, J. and Vehtari, A. (2017). Sparsity information and regularization in the
       horseshoe and other shrinkage priors. Electronic Journal of Statistics, 11(2), 5018-5051.

    Examples
    --------
    >>> thickness = bmc.Nuisance(pm.Normal.dist(1, 0.004), regularize=bmc.Horseshoe(2, 4))
    >>> thickness.regularize
    Horseshoe(expected_outliers=2, slab_scale=4)
    """

    expected_outliers: float = 1.0
    slab_scale: float = 3.0

    def __post_init__(self) -> None:
        _require_positive_fields(self)


@dataclass(frozen=True)
class Hierarchical:
    """A regularizer under which the experiments' errors share an unknown bias."""

    def __str__(self) -> str:
        return "hierarchical"


type Regularizer = Hierarchical | Moment | Horseshoe

_REGULARIZERS_BY_NAME: dict[str, Regularizer] = {
    "hierarchical": Hierarchical(),
    "moment": Moment(),
    "horseshoe": Horseshoe(),
}


@dataclass(frozen=True, eq=False)
class Nuisance:
    """A measured input with a known error, which is not itself of interest.

    An example is the thickness of each experiment's sample. Its true value is inferred with the
    other parameters. Many such values can absorb an error of the simulator, and a regularizer
    controls how they may do so [1]_.

    Parameters
    ----------
    prior : prior
        The distribution of the true value, given the measurement and its error.
    shared : bool, default False
        Whether all experiments have the same value. By default each has its own.
    regularize : {"hierarchical", "moment", "horseshoe"}, Moment or Horseshoe, optional
        A joint prior for the experiments' errors, which are otherwise independent.
        ``"hierarchical"`` lets them share a bias. The other two names select `Moment` and
        `Horseshoe` with their defaults. A regularizer needs at least three experiments.

    See Also
    --------
    Moment : Penalize the mean and variance of the errors.
    Horseshoe : Allow a few large errors.
    Aleatory : Declare a parameter whose population is inferred.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one.

    References
    ----------
    .. [1] Rumsey, K., Huerta, G., Tucker, D., Brown, J., Simonson, K. and Hund, L. Dealing with
       nuisance parameters in Bayesian model calibration. Poster, Sandia National Laboratories.

    Examples
    --------
    Synthetic transit times through three samples, each with its own thickness:

    >>> model = bmc.calibration_model(
    ...     lambda passes, thickness, speed: passes * thickness / speed,
    ...     {"shot": ["a", "b", "c"], "passes": [1, 2, 2], "time": [0.51, 0.99, 1.02]},
    ...     observed="time",
    ...     experiment="shot",
    ...     params={
    ...         "thickness": bmc.Nuisance(pm.Normal.dist(1, 0.004)),
    ...         "speed": pm.Uniform.dist(1, 3),
    ...     },
    ...     noise=0.01,
    ... )
    >>> model.named_vars_to_dims["thickness"]
    ('shot',)
    """

    prior: PriorLike
    shared: bool = False
    regularize: Literal["hierarchical", "moment", "horseshoe"] | Moment | Horseshoe | None = None


@dataclass(frozen=True)
class NuisanceSpec:
    """A validated `Nuisance`."""

    prior: Prior
    is_per_experiment: bool
    regularizer: Regularizer | None


def read_nuisance(name: str, nuisance: Nuisance, experiment_count: int | None) -> NuisanceSpec:
    """Validate the parameter `name`. `experiment_count` is None without an experiment column."""
    prior = Prior(nuisance.prior, repr(name))
    if nuisance.regularize is None:
        is_per_experiment = experiment_count is not None and not nuisance.shared
        return NuisanceSpec(prior, is_per_experiment, regularizer=None)

    option = nuisance.regularize
    regularizer = _REGULARIZERS_BY_NAME.get(option) if isinstance(option, str) else option
    if not isinstance(regularizer, Hierarchical | Moment | Horseshoe):
        raise ValueError(
            f"regularize is {option!r} for {name!r}, but must be 'hierarchical', 'moment', "
            "'horseshoe', a Moment(...) or a Horseshoe(...)"
        )
    if nuisance.shared:
        raise ValueError(f"{name!r} has shared=True, so it has one value and nothing to regularize")
    if experiment_count is None or experiment_count < _MIN_REGULARIZED_EXPERIMENT_COUNT:
        raise ValueError(
            f"regularizing {name!r} needs at least three experiments, but the table has "
            f"{experiment_count or 'no `experiment` column'}"
        )
    if isinstance(regularizer, Horseshoe) and regularizer.expected_outliers >= experiment_count:
        raise ValueError(
            f"expected_outliers of {name!r} must be below the {experiment_count} experiments, "
            f"but is {regularizer.expected_outliers}"
        )
    return NuisanceSpec(prior, is_per_experiment=True, regularizer=regularizer)
