"""Sobol' indices from SciPy's estimator, with dependent inputs treated as one group."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.tensor.random.op import RandomVariable
from scipy import stats
from scipy.sparse.csgraph import connected_components

from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.analysis.margins.downstream import DownstreamFunction
from bmc_pymc.analysis.margins.quantity import require_probability
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.priors import Prior, is_number, is_prior
from bmc_pymc.declarations.roles import Aleatory, Params, read_roles
from bmc_pymc.declarations.vectors import Vectors, find_vectors, list_element_names
from bmc_pymc.model.population_draws import PopulationDraws

# A prior is represented by this many sorted draws, 32 times the default sample size.
_PRIOR_DRAW_COUNT = 2**17
# The bootstrap intervals of a smaller sample mean little.
_MIN_SAMPLE_SIZE = 16
# The number of bootstrap resamples, which leaves 20 beyond each bound of the default 90% interval.
_BOOTSTRAP_COUNT = 400
# The limit on runs times inputs. That many float64 values take 1.6 GB.
_MAX_VALUE_COUNT = 200_000_000
# Two variables are dependent if their rank correlation exceeds this value and is significant by
# `_MAX_CORRELATION_Z_SCORE`. At this value, one variable explains 1% of the other's variance.
_MAX_INDEPENDENT_CORRELATION = 0.1
# A rank correlation is significant above this many standard errors, which chance rarely gives.
_MAX_CORRELATION_Z_SCORE = 3.5

# The value or distribution of each input. A joint prior has several names in its key.
type InputDeclarations = dict[tuple[str, ...], Any]


@dataclass(frozen=True)
class _InputGroup:
    """Inputs that share one index. `transform` maps uniform numbers to values over (run, input)."""

    names: tuple[str, ...]
    transform: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_draws(cls, names: tuple[str, ...], draws: np.ndarray) -> _InputGroup:
        """Return a group that resamples joint `draws`, sorted by the first input."""
        table = draws.reshape(len(draws), -1)
        table = table[table[:, 0].argsort()]
        return cls(names, lambda uniforms: table[(uniforms * len(table)).astype(int)])


def sobol(
    function: Callable[..., ArrayLike | Mapping[str, ArrayLike]],
    *sources: xr.DataTree | Params,
    n: int = 4_096,
    ci_prob: float = 0.9,
    executor: Executor | None = None,
    progressbar: bool = True,
    random_seed: int | np.random.Generator | None = None,
) -> xr.Dataset:
    """Compute the fraction of a function's variance that each input explains.

    The first-order Sobol' index is the fraction that an input explains alone. The total-order index
    adds its interactions with other inputs. Both use the estimators of [1]_, which assume
    independent inputs, so dependent inputs form a group with one index.

    Parameters
    ----------
    function : callable
        As for `propagate`. It is run ``n * (inputs + 2)`` times, and every output must be finite.
    *sources : DataTree or dict
        The distributions of the arguments; a later source overrides an earlier one. Each is a
        posterior, or a dict from name to a number, a ``pm.X.dist()``, a frozen SciPy distribution
        or an `Aleatory` of numbers. A tuple of names takes a joint prior.
    n : int, default 4096
        The base sample size, a power of two of at least 16.
    ci_prob : float, default 0.9
        The probability of the bootstrap intervals.
    executor : concurrent.futures.Executor, optional
        Receives every run. Without one, `function` is traced if possible.
    progressbar : bool, default True
        Whether to show the progress of a function that is not traced.
    random_seed : int or numpy.random.Generator, optional
        The seed of the sample and of the bootstrap.

    Returns
    -------
    Dataset
        `first_order` and `total_order` over `input`, and their bounds with the suffixes ``_lower``
        and ``_upper``. Several outputs add the dimension `output`. A constant output has NaN.

    Raises
    ------
    ValueError
        If a run fails, is infinite or lies outside an emulator's runs, if all inputs form one
        dependent group, or if `n` is invalid.
    TypeError
        If a source or a distribution has an unsupported type.

    See Also
    --------
    variance_split : Split a variance into its aleatory and epistemic parts.
    plots.sobol : Plot the result.

    References
    ----------
    .. [1] A. Saltelli, P. Annoni, I. Azzini, F. Campolongo, M. Ratto and S. Tarantola (2010).
       Variance based sensitivity analysis of model output. Design and estimator for the total
       sensitivity index. Computer Physics Communications 181(2), 259-270.

    Examples
    --------
    >>> inputs = {"a": pm.Normal.dist(0, 1), "b": pm.Normal.dist(0, 2)}
    >>> indices = bmc.sobol(lambda a, b: a + b, inputs, n=1_024, random_seed=1)
    >>> indices["first_order"].round(1).to_series().to_dict()
    {'a': 0.2, 'b': 0.8}
    """
    require_probability(ci_prob=ci_prob)
    if not isinstance(n, int | np.integer) or n < _MIN_SAMPLE_SIZE or int(n).bit_count() != 1:
        raise ValueError(
            f"n must be a power of two of at least {_MIN_SAMPLE_SIZE}, such as 4096, not {n!r}"
        )
    rng = np.random.default_rng(random_seed)
    declarations, vectors = _merge_sources(sources)
    fixed = {names[0]: value for names, value in declarations.items() if is_number(value)}
    available_names = [name for names in declarations for name in names if name not in fixed]
    downstream = DownstreamFunction(
        function, available_names, fixed, executor, progressbar, vectors
    )
    argument_names = set(downstream.function.parameter_names)
    used_declarations = {
        names: value for names, value in declarations.items() if argument_names & set(names)
    }
    groups = _build_groups(used_declarations, vectors, rng)
    group_count = len(groups)
    if group_count == 1 and len(argument_names & set(groups[0].names)) > 1:
        raise ValueError(
            f"{format_items(groups[0].names)} depend on each other, so they are one group that "
            "explains all the variance. To rank them, give each an independent distribution"
        )
    if n * (group_count + 2) * len(argument_names) > _MAX_VALUE_COUNT:
        raise ValueError(
            f"n={n:,} with {group_count} inputs is over {_MAX_VALUE_COUNT:,} values; lower n"
        )

    arguments = _draw_design(groups, n, rng)
    downstream.trace_and_verify(arguments)
    outputs = _evaluate_design(downstream, arguments)
    outputs = outputs.reshape(group_count + 2, n, -1).swapaxes(1, 2)

    indices = _estimate_indices(outputs)
    resampled = [
        _estimate_indices(outputs[..., rng.integers(n, size=n)]) for _ in range(_BOOTSTRAP_COUNT)
    ]
    lower, upper = np.quantile(resampled, 0.5 + ci_prob * np.array([-0.5, 0.5]), axis=0)
    variables = {}
    for i, name in enumerate(("first_order", "total_order")):
        for suffix, values in (("", indices), ("_lower", lower), ("_upper", upper)):
            variables[name + suffix] = (("output", "input"), values[i])
    output_labels = [
        f"{name}{list(index)}" if index else name
        for name, shape in downstream.output_shapes.items()
        for index in np.ndindex(shape)
    ]
    input_labels = [
        ", ".join(name for name in group.names if name in argument_names) for group in groups
    ]
    coords = {"output": output_labels, "input": input_labels}
    result = xr.Dataset(variables, coords, {"ci_prob": ci_prob})
    return result.squeeze("output", drop=True) if len(output_labels) == 1 else result


def _draw_design(
    groups: Sequence[_InputGroup], sample_size: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return each input's values in the stacked matrices A, B, AB_1, ..., AB_d.

    A and B are independent samples, and AB_i is A with the column of group i taken from B.
    """
    group_count = len(groups)
    sobol_points = stats.qmc.Sobol(2 * group_count, bits=52, rng=rng).random(sample_size)
    matrix_a, matrix_b = np.split(sobol_points, 2, axis=1)
    matrices_ab = [np.where(mask, matrix_b, matrix_a) for mask in np.eye(group_count, dtype=bool)]
    points = np.vstack([matrix_a, matrix_b, *matrices_ab])
    arguments: dict[str, np.ndarray] = {}
    for group, uniforms in zip(groups, points.T, strict=True):
        values = group.transform(uniforms).reshape(len(points), -1)
        arguments.update(zip(group.names, values.T, strict=True))
    return arguments


def _evaluate_design(
    downstream: DownstreamFunction, arguments: dict[str, np.ndarray]
) -> np.ndarray:
    """Return the outputs over (run, output), or raise unless all are known and finite."""
    outputs, is_extrapolated = downstream(arguments)
    if is_extrapolated.any():
        raise ValueError(
            f"{is_extrapolated.sum():,} of {len(outputs):,} runs lie outside the emulator's runs, "
            f"so the variance is unknown. {downstream.extrapolation.format_advice()}"
        )
    if infinite_count := int(np.isinf(outputs).any(axis=1).sum()):
        raise ValueError(
            f"{infinite_count:,} of {len(outputs):,} runs gave an infinite output, so the variance "
            "does not exist; analyze a bounded function of the output, such as its reciprocal"
        )
    if failed_count := int(np.isnan(outputs).any(axis=1).sum()):
        raise ValueError(
            f"{failed_count:,} of {len(outputs):,} runs failed, so the variance is unknown. "
            f"{downstream.first_failure}".strip()
        )
    return outputs


def _estimate_indices(outputs: np.ndarray) -> np.ndarray:
    """Return indices over (first or total order, output, input), from (matrix, output, run)."""
    _, output_count, sample_size = outputs.shape
    # Standardizing keeps the estimator's rounding error small in any units.
    mean = outputs[:2].mean(axis=(0, 2), keepdims=True)
    sd = outputs[:2].std(axis=(0, 2), keepdims=True)
    standardized = (outputs - mean) / np.where(sd > 0, sd, 1)
    # SciPy fails on one input with one output, so a dummy input is appended, for which AB = A.
    matrices = {
        "f_A": standardized[0],
        "f_B": standardized[1],
        "f_AB": np.concatenate([standardized[2:], standardized[:1]]),
    }
    result = stats.sobol_indices(func=matrices, n=sample_size)
    indices = np.reshape([result.first_order, result.total_order], (2, output_count, -1))
    return np.where(sd > 0, indices[..., :-1], np.nan)


def _merge_sources(sources: Sequence[xr.DataTree | Params]) -> tuple[InputDeclarations, Vectors]:
    """Return the declarations of all `sources`. A later one replaces any that shares a name.

    A posterior contributes its scalar variables as DataArrays. An aleatory parameter `k` is
    represented by `k_new`, which is its value in a new experiment. A vector is declared by its
    elements. The second return value maps each vector's name to the names of its elements.
    """
    declarations: InputDeclarations = {}
    vectors: Vectors = {}

    def remove_inputs(names: Collection[str]) -> None:
        removed_names = {*names, *(element for name in names for element in vectors.pop(name, ()))}
        for overridden in [earlier for earlier in declarations if set(earlier) & removed_names]:
            del declarations[overridden]

    for source in sources:
        if isinstance(source, xr.DataTree):
            posterior = get_posterior(source)
            remove_inputs(find_vectors(posterior))
            vectors |= find_vectors(posterior)
            source = {
                str(name).removesuffix("_new"): variable
                for name, variable in posterior.items()
                if set(variable.dims) == {"chain", "draw"}
            }
        if not isinstance(source, Mapping):
            raise TypeError(f"sobol takes posteriors and dicts, not {type(source).__name__}")
        for key, value in source.items():
            names = key if isinstance(key, tuple) else (key,)
            remove_inputs(names)
            is_named_prior = isinstance(key, str) and is_prior(value)
            if is_named_prior and (shape := Prior(value, repr(key), None).shape):
                names = vectors[str(key)] = list_element_names(str(key), shape[0])
            declarations[names] = value
    declared_names = {name for names in declarations for name in names}
    if missing := [
        name for names in vectors.values() for name in names if name not in declared_names
    ]:
        raise ValueError(
            f"nothing supplies {format_items(missing)}, because another element of its vector was "
            "replaced; replace the whole vector"
        )
    return declarations, vectors


def _build_groups(
    declarations: InputDeclarations, vectors: Vectors, rng: np.random.Generator
) -> list[_InputGroup]:
    """Return mutually independent groups of the inputs that are not fixed numbers."""
    groups = []
    # Variables with equal numbers of chains and draws may be joint draws of one posterior.
    draws_by_shape: dict[tuple[int, ...], dict[str, np.ndarray]] = {}
    for names, value in declarations.items():
        if isinstance(value, xr.DataArray):
            draws = value.transpose("chain", "draw")
            draws_by_shape.setdefault(draws.shape, {})[names[0]] = draws.values.ravel()
        elif is_prior(value):
            prior = Prior(
                value,
                repr(names),
                (len(names),) if len(names) > 1 or names in vectors.values() else (),
            )
            values = prior.draw_values(_PRIOR_DRAW_COUNT, rng).reshape(-1, len(names))
            if names in vectors.values() and _has_independent_elements(prior):
                groups += [
                    _InputGroup.from_draws((name,), column)
                    for name, column in zip(names, values.T, strict=True)
                ]
            else:
                groups.append(_InputGroup.from_draws(names, values))
        elif isinstance(value, Aleatory) and len(names) == 1:
            groups.append(_InputGroup(names, _build_population_quantiles(names[0], value)))
        elif hasattr(value, "ppf") and len(names) == 1:
            groups.append(_InputGroup(names, value.ppf))
        elif not is_number(value):
            raise TypeError(
                f"{', '.join(names)} is {value!r}, but must be a number, a pm.X.dist(...) or a "
                "frozen SciPy distribution"
            )
    for variables in draws_by_shape.values():
        variable_names = list(variables)
        table = np.column_stack(list(variables.values()))
        labels = _label_dependent_columns(table)
        for label in np.unique(labels):
            column_indices = np.flatnonzero(labels == label)
            names = tuple(variable_names[index] for index in column_indices)
            groups.append(_InputGroup.from_draws(names, table[:, column_indices]))
    return groups


def _has_independent_elements(prior: Prior) -> bool:
    """Return whether `prior` is a batch of scalar distributions."""
    op = None if prior.distribution is None else prior.distribution.owner.op
    return isinstance(op, RandomVariable | pm.SymbolicRandomVariable) and op.ndim_supp == 0


def _build_population_quantiles(
    name: str, aleatory: Aleatory
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the quantile function of a population, or raise if a hyperparameter is unknown."""
    roles = read_roles({name: aleatory}, experiment_count=None)
    sources = roles.aleatory[name].sources
    if unknown_names := [key for key, source in sources.items() if not isinstance(source, float)]:
        raise TypeError(
            f"{name} is an Aleatory with the unknown {format_items(unknown_names)}, but must be a "
            "number, a pm.X.dist(...), an Aleatory of numbers or a frozen SciPy distribution"
        )
    population = PopulationDraws.from_roles(roles, {}, draw_count=1)

    def compute_quantiles(levels: np.ndarray) -> np.ndarray:
        scores = stats.norm.ppf(levels).reshape(1, 1, -1)
        latent = population.mean[..., None] + population.total_factor @ scores
        return population.to_values(latent)[name].reshape(np.shape(levels))

    return compute_quantiles


def _label_dependent_columns(draws: np.ndarray) -> np.ndarray:
    """Return a label for each column of `draws`, such that dependent columns share a label.

    The test correlates the centered ranks and their absolute values, which also detects U-shaped
    dependence.
    """
    draw_count, column_count = draws.shape
    ranks = stats.rankdata(draws, axis=0) / (draw_count + 1) - 0.5
    with np.errstate(all="ignore"):
        correlation = np.nan_to_num(np.corrcoef(np.hstack([ranks, np.abs(ranks)]).T))
    max_abs_correlation = (
        np.abs(correlation).reshape(2, column_count, 2, column_count).max(axis=(0, 2))
    )
    threshold = max(_MAX_INDEPENDENT_CORRELATION, _MAX_CORRELATION_Z_SCORE / np.sqrt(draw_count))
    _, labels = connected_components(max_abs_correlation > threshold)
    return labels
