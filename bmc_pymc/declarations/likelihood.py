"""The user's declaration of a PyMC distribution for the readings."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from pytensor.tensor.variable import TensorVariable

from bmc_pymc.core.errors import format_items
from bmc_pymc.core.signatures import get_parameters
from bmc_pymc.declarations.priors import PriorLike


@dataclass(frozen=True, eq=False)
class Likelihood:
    """Any univariate PyMC distribution for the readings, given the simulator's output.

    Pass it as `noise` to a factory, for skewed or bounded readings, counts, or hit-or-miss data.
    The readings are independent given the simulator's output.

    Parameters
    ----------
    function : callable
        Returns the distribution of one reading, as ``pm.X.dist(...)``. Its argument ``eta`` is
        the simulator's output. Each other argument is a key of `params` or a numeric data column.
        All arrive as PyTensor variables.
    params : dict, optional
        The distribution's own parameters by name: each a prior, a known number or the name of a
        column. One that has a prior is in the posterior under its name.

    See Also
    --------
    Noise : Declare normal, lognormal or Student-t noise.
    Censoring : Declare readings that are known only to lie in an interval.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one. A `Discrepancy` needs Gaussian noise, and is refused.

    Examples
    --------
    Synthetic Weibull strengths, whose scale falls with the specimen's length:

    >>> model = bmc.calibration_model(
    ...     lambda length, strength: strength / length**0.1,
    ...     {"length": [1.0, 2.0, 4.0], "mpa": [510.0, 440.0, 455.0]},
    ...     observed="mpa",
    ...     params={"strength": pm.LogNormal.dist(6, 1)},
    ...     noise=bmc.Likelihood(
    ...         lambda eta, shape: pm.Weibull.dist(shape, eta),
    ...         params={"shape": pm.LogNormal.dist(2, 1)},
    ...     ),
    ... )
    >>> [rv.name for rv in model.free_RVs]
    ['strength', 'shape']
    """

    function: Callable[..., TensorVariable]
    params: Mapping[str, float | str | PriorLike] | None = None


def resolve_likelihood_arguments(
    likelihood: Likelihood, columns: Collection[str], observed: str
) -> dict[str, float | str | PriorLike]:
    """Return the source of each argument of the function other than `eta`.

    `columns` are those of the data. The source of a column argument is its own name.
    """
    params = {} if likelihood.params is None else likelihood.params
    if not isinstance(params, Mapping):
        raise TypeError(f"the params of a Likelihood must be a dict, but are {params!r}")
    arguments = get_parameters(likelihood.function, "Likelihood's function")
    if "eta" not in arguments or "eta" in params:
        raise ValueError(
            "the function of a Likelihood must take the simulator's output as `eta`, which must "
            f"not be in params; its arguments are {format_items(arguments)}"
        )
    if unused_names := [name for name in params if name not in arguments]:
        raise ValueError(
            f"the params of the Likelihood name {format_items(unused_names)}, which its function "
            f"does not take; its arguments are {format_items(arguments)}"
        )
    if observed in arguments and observed != "eta":
        raise ValueError(f"the Likelihood takes {observed!r}, which is the observed column")
    sources = dict(params)
    for name, argument in arguments.items():
        if name == "eta":
            continue
        if name in params and name in columns and not isinstance(params[name], str):
            raise ValueError(
                f"{name!r} is both a parameter of the Likelihood and a data column; rename one"
            )
        if name not in params and name in columns:
            sources[name] = name
        elif name not in params and argument.default is argument.empty:
            raise ValueError(
                f"nothing supplies {name!r}, which the Likelihood takes. Its arguments can be "
                f"`eta`, its params ({format_items(params)}) or data columns "
                f"({format_items(columns)})"
            )
    return sources
