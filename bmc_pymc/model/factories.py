"""The functions that users call to declare a calibration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack, cast

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.censoring import Censoring, validate_censoring
from bmc_pymc.declarations.column_type import ColumnType
from bmc_pymc.declarations.discrepancy import Discrepancy, read_discrepancy
from bmc_pymc.declarations.measurements import read_measurements
from bmc_pymc.declarations.outputs import OUTPUT_NUMBER_COLUMN, READING_COLUMN, ROW_COLUMN
from bmc_pymc.declarations.priors import is_prior
from bmc_pymc.declarations.roles import Aleatory, Params, Roles, read_roles
from bmc_pymc.declarations.table import Table, TableData
from bmc_pymc.declarations.units import read_units
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.likelihood.user_model import NoiseLike, read_observation_model
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.declaration import Declaration, SimulatorLike, find_central_draw
from bmc_pymc.model.observation_support import (
    require_supported_observation_model,
    select_censoring_form,
)
from bmc_pymc.model.output_discrepancy import read_output_discrepancy
from bmc_pymc.model.output_noise import add_output_dim, stack_noise
from bmc_pymc.model.problem import Problem
from bmc_pymc.model.row_repeatability import require_repeatable_rows
from bmc_pymc.model.stacking import (
    add_noise_columns,
    attach_output_names,
    read_outputs,
    require_valid_row_units,
)
from bmc_pymc.simulators.constraint import Constraint
from bmc_pymc.simulators.simulator import build_experiment_functions
from bmc_pymc.simulators.truncation import Ranges, truncate_priors
from bmc_pymc.simulators.type_inference import infer_column_types
from bmc_pymc.simulators.user_function import UserFunction

# The prior draws supply the probes and the priors' widths, which need only about 10% accuracy.
_PRIOR_DRAW_COUNT = 200
# If fewer draws satisfy the constraint, `_CONSTRAINED_DRAW_COUNT` new ones are drawn. About 20 of
# those fall in a region that has a prior probability of 1e-4.
_MIN_FEASIBLE_DRAW_COUNT = 20
_CONSTRAINED_DRAW_COUNT = 200_000
# Prior draws for deciding the column types, if the simulator fails at the central one.
_TYPE_PROBE_COUNT = 10
# A vector's sum is constant if its sd, relative to that of the elements, is only rounding error.
_MAX_CONSTANT_SUM_SD = 1e-9
# Sentinel for the default discrepancy, whose columns are known only after type inference.
_DEFAULT_DISCREPANCY = Discrepancy([])


class ModelOptions(TypedDict, total=False):
    """The keyword arguments that the presets pass to `calibration_model`."""

    experiment: str | Sequence[str] | None
    noise: NoiseLike | Mapping[str, NoiseLike] | None
    discrepancy: Discrepancy | None
    censoring: Censoring | Mapping[str, Censoring] | None
    constraint: Callable[..., object] | None
    correlated: bool
    vectorized: bool
    centered: bool
    units: Mapping[str, str] | None


def calibration_model(
    simulator: SimulatorLike,
    data: TableData,
    *,
    observed: str | Sequence[str],
    params: Params,
    experiment: str | Sequence[str] | None = None,
    noise: NoiseLike | Mapping[str, NoiseLike] | None = None,
    discrepancy: Discrepancy | None = None,
    censoring: Censoring | Mapping[str, Censoring] | None = None,
    constraint: Callable[..., object] | None = None,
    correlated: bool = True,
    vectorized: bool = False,
    centered: bool = False,
    units: Mapping[str, str] | None = None,
) -> CalibrationModel:
    """
    Declare the calibration of a simulator to a table of measurements.

    Reading i of experiment j is modeled as `y_ij = eta(x_ij, theta_j) + delta_j(x_ij) + eps_ij`,
    where `eta` is the simulator, `x` its input columns, `theta` its parameters, `delta` an optional
    discrepancy and `eps` the noise. The simulator is called a few times here, to validate it and to
    trace it into PyTensor if possible.

    Parameters
    ----------
    simulator : callable, Emulator or dict
        A function whose arguments are named after data columns and parameters. It receives the
        rows of one experiment, and returns one value for each row. An `Emulator` can replace it.
        A dict from experiment label to function or emulator gives each experiment its own.
        With several observed columns, a dict from column to emulator gives each column its own.
    data : DataFrame or dict of array_like
        The measurements, with one row for each reading.
    observed : str or list of str
        The column of measured values. Rows where it is blank are still passed to the simulator,
        but add no term to the likelihood. For a list of columns, the simulator returns a dict with
        those keys, or a sequence in that order, and each column has its own unknown noise terms.
    params : dict
        Each parameter's role, by name. A number is fixed. A prior, such as `pm.Normal.dist(0, 1)`,
        is epistemic: the parameter has one unknown value. An `Aleatory` varies between
        experiments, and a `Nuisance` is a measured input with a known error. A tuple of names
        takes a joint prior. A prior with a shape declares an epistemic vector.
    experiment : str or list of str, optional
        The column that identifies each row's experiment. Without it, aleatory values vary by row.
        A list such as `["lab", "curve"]` nests the experiments in groups, outermost first.
    noise : float, str, prior, Noise, Likelihood or ObservationModel, optional
        The standard deviation of the noise: a number, a column name or a prior. Use `Noise` for
        other forms. By default it is one unknown `sigma`, with a prior that is scaled to the data.
        A `Likelihood`, or a `bmc_pymc.protocols.ObservationModel`, gives any other distribution.
        With several observed columns, it may be a dict by column.
    discrepancy : Discrepancy, optional
        A Gaussian process for the systematic difference between the simulator and reality.
    censoring : Censoring or dict, optional
        The columns that mark readings that are known only to lie beyond a limit or in an interval.
        With several observed columns, it is a dict by column.
    constraint : callable, optional
        A function of epistemic parameters that returns whether their values are allowed.
    correlated : bool, default True
        Whether to infer the correlation between aleatory parameters, if there are several.
    vectorized : bool, default False
        Whether to call a black box (a simulator that cannot be traced) once for all experiments.
        It then receives each aleatory parameter as an array with one value for each row.
    centered : bool, default False
        Whether to keep every aleatory value as a free variable, even if it can be integrated out.
    units : dict of str to str, optional
        The units of columns and parameters, which results, plots and reports show. Nothing is
        converted.

    Returns
    -------
    CalibrationModel
        A `pm.Model`. Print it to see each parameter's role and prior.

    Raises
    ------
    ValueError
        If the data are invalid, the names in `params` and `data` do not match the simulator's
        arguments, no prior draw satisfies `constraint`, or the simulator is random.
    TypeError
        If a prior, `noise` or `discrepancy` has an unsupported type.
    SimulatorError
        If the simulator raises an exception.

    See Also
    --------
    epistemic_model : The preset in which every parameter has one value.
    aleatory_model : The preset in which every parameter varies between experiments.
    kennedy_ohagan_model : The preset with a discrepancy.
    sample : Sample the posterior.

    References
    ----------
    .. [1] N. W. Porter and V. A. Mousseau, "Understanding aleatory and epistemic parameter
       uncertainty in statistical models", Sandia National Laboratories.
    .. [2] M. C. Kennedy and A. O'Hagan, "Bayesian calibration of computer models", Journal of the
       Royal Statistical Society B 63(3), 425-464, 2001.

    Examples
    --------
    In these synthetic data, all specimens share an offset, and each has its own slope.

    >>> data = {"specimen": ["a", "a", "b", "b"], "x": [1, 2, 1, 2], "y": [1.6, 2.7, 1.4, 2.3]}
    >>> model = bmc.calibration_model(
    ...     lambda x, offset, slope: offset + slope * x,
    ...     data,
    ...     observed="y",
    ...     experiment="specimen",
    ...     params={"offset": pm.Normal.dist(0, 1), "slope": bmc.Aleatory(pm.Normal.dist(1, 1))},
    ...     noise=0.1,
    ... )
    >>> [rv.name for rv in model.free_RVs]
    ['offset', 'slope_mu', 'slope_sigma']
    """
    outputs = None
    if isinstance(observed, list | tuple):
        outputs = read_outputs(observed, data, params, experiment, censoring)
        censoring = outputs.stacked_censoring
        simulator = attach_output_names(simulator, outputs.names)
        data = outputs.stack_measurements(data)
        experiment = ROW_COLUMN if outputs.is_by_row else experiment
    elif isinstance(noise, Mapping) or isinstance(censoring, Mapping):
        argument = "noise" if isinstance(noise, Mapping) else "censoring"
        raise TypeError(
            f"{argument} is a dict, so observed must be a list of columns, not {observed!r}"
        )
    observed = READING_COLUMN if outputs else cast(str, observed)
    measurements = read_measurements(data, observed, experiment, is_stacked=outputs is not None)
    validate_censoring(censoring, measurements.frame, measurements.has_reading, observed)
    table = measurements.table
    if table.nesting:
        table.nesting.require_distinct_levels()
    experiment_count = None if experiment is None else len(table.experiments)
    roles = read_roles(params, experiment_count, table.levels or (None,))
    functions_by_experiment = build_experiment_functions(simulator, table, roles)
    functions = list(dict.fromkeys(functions_by_experiment))
    _require_parameters_used(roles, functions)
    input_names = list(
        dict.fromkeys(name for function in functions for name in function.column_names)
    )
    if observed in input_names:
        raise ValueError(f"the simulator takes {observed!r}, which is the observed column")
    observation_noise: Any = noise
    if outputs:
        observation_noise, noise_columns = stack_noise(noise, outputs, input_names, measurements)
        outputs = replace(outputs, noise_columns=noise_columns)
        measurements = add_noise_columns(measurements, outputs)
    noise_spec, observation_model = read_observation_model(
        observation_noise, input_names, measurements
    )
    if outputs:
        noise_spec = add_output_dim(noise_spec)
    roles, ranges = truncate_priors(roles, functions)
    checked_constraint, prior_draws = _draw_constrained_prior(roles, constraint, ranges)
    column_types = infer_column_types(
        measurements.build_input_table(),
        measurements.has_reading[measurements.is_input],
        functions_by_experiment,
        _select_type_probes(prior_draws),
        noise_spec.x_error_columns,
    )
    if discrepancy is _DEFAULT_DISCREPANCY:
        discrepancy = _build_default_discrepancy(table, column_types, outputs is not None)
    if outputs:
        discrepancy_spec = read_output_discrepancy(discrepancy, outputs, table, noise_spec.is_log)
    else:
        discrepancy_spec = read_discrepancy(discrepancy, table, observed)
    if discrepancy_spec and discrepancy_spec.orthogonal and not roles.epistemic:
        raise ValueError("orthogonal=True needs an epistemic parameter, but params has none")
    if discrepancy_spec and discrepancy_spec.orthogonal:
        _require_unconstrained_vectors(roles, prior_draws)
    has_unknown_discrepancy = discrepancy_spec and discrepancy_spec.unknown_names
    if not (roles.unknown_names or noise_spec.unknown_terms or has_unknown_discrepancy):
        raise ValueError("there is nothing to calibrate: give at least one parameter a prior")
    parameter_names = [
        *roles.declared_unknown_names,
        *roles.fixed,
        *(term.name for term in noise_spec.terms),
    ]
    column_names = (outputs.wide_frame if outputs else table.frame).columns
    declaration = Declaration(
        simulator=dict(simulator) if isinstance(simulator, Mapping) else simulator,
        observed=observed,
        roles=roles,
        noise=noise_spec,
        observation_model=observation_model,
        discrepancy=discrepancy_spec,
        constraint=checked_constraint,
        prior_draws=prior_draws,
        correlated=correlated,
        vectorized=vectorized,
        centered=centered,
        column_types=column_types,
        censoring=censoring,
        units=read_units(units, [*column_names, *parameter_names]),
        outputs=outputs,
    )
    problem = select_censoring_form(Problem.from_measurements(declaration, measurements))
    if declaration.has_row_experiments:
        require_valid_row_units(problem)
    require_repeatable_rows(problem)
    require_supported_observation_model(problem, isinstance(noise, ObservationModel))
    return CalibrationModel(problem)


def epistemic_model(
    simulator: SimulatorLike,
    data: TableData,
    *,
    observed: str | Sequence[str],
    priors: Params,
    **options: Unpack[ModelOptions],
) -> CalibrationModel:
    """
    Declare a calibration in which every parameter has one true but unknown value.

    The model is `y_i = eta(x_i, theta) + eps_i`, for the simulator `eta`, the inputs `x_i`, the
    parameters `theta` and the noise `eps_i` [1]_. More data narrow the posterior of `theta` without
    limit, so use `aleatory_model` if it varies between experiments.

    Parameters
    ----------
    simulator : callable, Emulator or dict
        The computer model, as in `calibration_model`.
    data : DataFrame or dict of array_like
        The measurements, with one row for each reading.
    observed : str or list of str
        The column of measured values, or several, as in `calibration_model`.
    priors : dict
        Each parameter's prior, by name. A number fixes the parameter, and a tuple of names takes
        a joint prior.
    **options : dict
        Further keyword arguments of `calibration_model`, such as `noise` and `experiment`.

    Returns
    -------
    CalibrationModel
        A `pm.Model`. Print it to see each parameter's role and prior.

    Raises
    ------
    ValueError
        If `priors` holds an `Aleatory`, or `calibration_model` refuses the arguments.

    See Also
    --------
    calibration_model : The general form, which can mix roles.

    References
    ----------
    .. [1] N. W. Porter and V. A. Mousseau, "Understanding aleatory and epistemic parameter
       uncertainty in statistical models", Sandia National Laboratories.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [1.1, 1.9, 3.2]}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors={"slope": pm.Normal.dist(0, 10)}
    ... )
    >>> [rv.name for rv in model.free_RVs]
    ['slope', 'sigma']
    """
    if aleatory_names := [name for name, role in priors.items() if isinstance(role, Aleatory)]:
        raise ValueError(
            f"{format_items(aleatory_names)} is aleatory; use calibration_model to mix roles"
        )
    return calibration_model(simulator, data, observed=observed, params=priors, **options)


def aleatory_model(
    simulator: SimulatorLike,
    data: TableData,
    *,
    observed: str | Sequence[str],
    priors: Params,
    **options: Unpack[ModelOptions],
) -> CalibrationModel:
    """
    Declare a calibration in which every parameter varies between experiments.

    Each experiment's parameters are drawn from a normal population, whose means, standard
    deviations and correlations are inferred [1]_. Without the option `experiment`, each row is an
    experiment.

    Parameters
    ----------
    simulator : callable, Emulator or dict
        The computer model, as in `calibration_model`.
    data : DataFrame or dict of array_like
        The measurements, with one row for each reading.
    observed : str or list of str
        The column of measured values, or several, as in `calibration_model`.
    priors : dict
        The prior of each parameter's population mean, by name. A number fixes the parameter.
    **options : dict
        Further keyword arguments of `calibration_model`, such as `noise` and `experiment`.

    Returns
    -------
    CalibrationModel
        A `pm.Model` with the variables `<name>_mu` and `<name>_sigma` for each parameter.

    Raises
    ------
    ValueError
        If `priors` holds a joint prior, or `calibration_model` refuses the arguments.

    See Also
    --------
    calibration_model : The general form, which can mix roles.
    Aleatory : Set a population's standard deviation, or make it lognormal.

    References
    ----------
    .. [1] N. W. Porter and V. A. Mousseau, "Understanding aleatory and epistemic parameter
       uncertainty in statistical models", Sandia National Laboratories.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [1.1, 1.9, 3.2]}
    >>> model = bmc.aleatory_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors={"slope": pm.Normal.dist(0, 10)}
    ... )
    >>> [rv.name for rv in model.free_RVs]
    ['slope_mu', 'slope_sigma', 'sigma']
    """
    if joint_names := [names for names in priors if isinstance(names, tuple)]:
        raise ValueError(
            f"priors has a joint prior for {joint_names[0]}, but the means of aleatory parameters "
            "take one prior each"
        )
    params = {name: Aleatory(role) if is_prior(role) else role for name, role in priors.items()}
    return calibration_model(simulator, data, observed=observed, params=params, **options)


def kennedy_ohagan_model(
    simulator: SimulatorLike,
    data: TableData,
    *,
    observed: str | Sequence[str],
    priors: Params,
    **options: Unpack[ModelOptions],
) -> CalibrationModel:
    """
    Declare a calibration with a Gaussian-process discrepancy between simulator and reality.

    The model is `y = eta(x, theta) + delta(x) + eps` [1]_, for the simulator `eta`, the inputs `x`,
    the parameters `theta`, the discrepancy `delta` and the noise `eps`. Each experiment has its own
    `delta`, as in [2]_. By default, `delta` is a function of the simulator's numeric columns that
    vary within an experiment. If none does, all experiments share one `delta` over the columns that
    vary between them.

    Parameters
    ----------
    simulator : callable, Emulator or dict
        The computer model, as in `calibration_model`.
    data : DataFrame or dict of array_like
        The measurements, with one row for each reading.
    observed : str or list of str
        The column of measured values, or several, each of which has an independent `delta`.
    priors : dict
        Each parameter's prior, by name. A number fixes the parameter, and a `Nuisance` declares a
        measured input with a known error.
    **options : dict
        Further keyword arguments of `calibration_model`. A `discrepancy` replaces the default.

    Returns
    -------
    CalibrationModel
        A `pm.Model` in which `delta` is integrated out.

    Raises
    ------
    ValueError
        If no column varies and no `discrepancy` is given, or if `calibration_model` refuses the
        arguments.

    See Also
    --------
    calibration_model : The general form.
    Discrepancy : Choose the discrepancy's columns, kernel and priors.

    References
    ----------
    .. [1] M. C. Kennedy and A. O'Hagan, "Bayesian calibration of computer models", Journal of the
       Royal Statistical Society B 63(3), 425-464, 2001.
    .. [2] K. Rumsey, G. Huerta, D. Tucker, J. Brown, K. Simonson and L. Hund, "Dealing with
       nuisance parameters in Bayesian model calibration", poster, Sandia National Laboratories.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0, 4.0], "y": [1.1, 2.3, 3.2, 3.8]}
    >>> model = bmc.kennedy_ohagan_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors={"slope": pm.Normal.dist(0, 10)}
    ... )
    >>> [rv.name for rv in model.free_RVs]
    ['slope', 'sigma', 'discrepancy_sigma', 'discrepancy_lengthscale']
    """
    if options.get("discrepancy") is None:
        options["discrepancy"] = _DEFAULT_DISCREPANCY
    return calibration_model(simulator, data, observed=observed, params=priors, **options)


def _require_parameters_used(roles: Roles, functions: Sequence[UserFunction]) -> None:
    """Raise `ValueError` if a declared parameter is an argument of none of `functions`."""
    used_names = {
        name
        for function in functions
        for name in [*function.parameter_names, *function.fixed_values]
    }
    declared_names = [*roles.unknown_names, *roles.fixed]
    if unused_names := [name for name in declared_names if name not in used_names]:
        arguments = dict.fromkeys(
            name for function in functions for name in function.argument_names
        )
        raise ValueError(
            f"params names {format_items(unused_names)}, which the simulator does not take; "
            f"its arguments are {format_items(arguments)}"
        )


def _require_unconstrained_vectors(roles: Roles, draws: Mapping[str, np.ndarray]) -> None:
    """Raise if a vector has a constant sum, so that its elements have no separate gradients."""
    for name, element_names in roles.vectors.items():
        elements = np.array([draws[element_name] for element_name in element_names])
        if elements.sum(axis=0).std() < _MAX_CONSTANT_SUM_SD * elements.std(axis=1).max():
            raise ValueError(
                f"orthogonal=True cannot be combined with the vector {name!r}, because its prior "
                "fixes the sum of its elements; omit orthogonal=True"
            )


def _draw_constrained_prior(
    roles: Roles, function: Callable[..., object] | None, ranges: Ranges
) -> tuple[Constraint | None, dict[str, np.ndarray]]:
    """Combine `function` and `ranges` into a constraint, and return it with feasible draws."""
    # A fixed seed makes the same declaration give the same model.
    rng = np.random.default_rng(0)
    draws = roles.draw_arguments(_PRIOR_DRAW_COUNT, rng)
    if function is None and not ranges:
        return None, draws
    constraint = Constraint(function, ranges, roles, draws)
    is_feasible = constraint.is_satisfied(draws)
    if is_feasible.sum() < _MIN_FEASIBLE_DRAW_COUNT:
        draws = roles.draw_arguments(_CONSTRAINED_DRAW_COUNT, rng)
        is_feasible = constraint.is_satisfied(draws)
    if not is_feasible.any():
        raise ValueError(
            f"the constraint allows none of {len(is_feasible):,} draws of the priors of "
            f"{format_items(constraint.names)}; narrow those priors to the region that it allows"
        )
    feasible_indices = np.flatnonzero(is_feasible)[:_PRIOR_DRAW_COUNT]
    return constraint, {name: values[feasible_indices] for name, values in draws.items()}


def _select_type_probes(draws: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Return the parameter values for type inference: the central draw, then the first few."""
    draw_count = min(map(len, draws.values()), default=0)
    indices = [find_central_draw(draws), *range(min(draw_count, _TYPE_PROBE_COUNT))]
    return [{name: values[index] for name, values in draws.items()} for index in indices]


def _build_default_discrepancy(
    table: Table, column_types: Mapping[str, ColumnType], is_stacked: bool
) -> Discrepancy:
    """Return the discrepancy that `kennedy_ohagan_model` documents as its default."""
    names = [name for name, column_type in column_types.items() if column_type.kind != "text"]
    if is_stacked:
        names.remove(OUTPUT_NUMBER_COLUMN)
    columns = table.frame[names].apply(pd.to_numeric, errors="coerce")
    varies_within_experiment = columns.groupby(table.experiment_index).nunique().max() > 1
    if within_names := columns.columns[varies_within_experiment].tolist():
        return Discrepancy(within_names)
    if between_names := columns.columns[columns.nunique() > 1].tolist():
        return Discrepancy(between_names, shared=True)
    raise ValueError("no column of the simulator varies; give discrepancy=bmc.Discrepancy(column)")
