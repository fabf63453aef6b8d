"""Propagation of a posterior through a function, with epistemic and aleatory draws kept apart."""

import math
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bmc_pymc.analysis.draws import select_draws
from bmc_pymc.analysis.margins.aleatory_sample import Components, MixtureSource, attach_source
from bmc_pymc.analysis.margins.downstream import DEFAULT_OUTPUT_NAME, DownstreamFunction
from bmc_pymc.analysis.margins.extrapolation import EXTRAPOLATION_COORDINATES, mark_extrapolated
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.fitted_experiment import (
    find_experiment_index,
    select_experiment_values,
)
from bmc_pymc.analysis.prediction.predict import validate_prediction_size
from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.declarations.nuisance import Nuisance
from bmc_pymc.declarations.roles import Params, Roles, read_roles
from bmc_pymc.declarations.units import UNITS_ATTRIBUTE
from bmc_pymc.inference.surrogate.result import warn_of_calls
from bmc_pymc.model.calibration import CalibrationModel, get_problem

# These names of a callable say nothing about its output.
_GENERIC_FUNCTION_NAMES = ("<lambda>", "partial")


def propagate(
    model: CalibrationModel,
    idata: xr.DataTree,
    function: Callable[..., ArrayLike | Mapping[str, ArrayLike]],
    *,
    experiment: Hashable | None = None,
    params: Params | None = None,
    units: str | Mapping[str, str] | None = None,
    draws: int = 200,
    aleatory_draws: int = 100,
    executor: Executor | None = None,
    progressbar: bool = True,
    random_seed: int | np.random.Generator | None = None,
) -> xr.DataTree:
    """Evaluate a function of the calibrated parameters for a new or a fitted experiment.

    This is nested Monte Carlo sampling [1]_. The outer sample is posterior draws, and the inner
    sample is the parameters that vary between experiments. Noise and discrepancy are not included.

    A run that raises or returns NaN has failed. It is stored as NaN, and counted in a warning and
    in the attribute `failed_runs`. A run that calls an emulator outside its training runs is also
    NaN, and is marked in the coordinate `emulator_extrapolated`. An infinite output keeps its sign.

    Parameters
    ----------
    model : CalibrationModel
        The calibrated model.
    idata : DataTree
        Its posterior, from `sample`.
    function : callable
        Takes parameters by name, as numbers. Returns a number or an array, which is named
        `output`, or a dict of those. Summaries label `output` with the function's name.
    experiment : label, optional
        A fitted experiment, such as one part in service. Its aleatory and nuisance values are then
        its own posterior draws, which are epistemic. With nested groups, give a tuple of labels,
        outermost first, or the joined label, such as "north/3". If values vary by row, give the
        row's label. The default is a new experiment.
    params : dict, optional
        The role of each other argument of `function`: a number (fixed), a prior (epistemic), an
        `Aleatory`, or a `Nuisance`, which is aleatory with any continuous prior unless it is
        shared.
    units : str or dict, optional
        The units of every output, or a dict of them by output name. They label summaries, plots
        and reports. Nothing is converted.
    draws : int, default 200
        The number of posterior draws.
    aleatory_draws : int, default 100
        The number of runs for each posterior draw.
    executor : concurrent.futures.Executor, optional
        Receives every run. Without one, `function` is traced if possible.
    progressbar : bool, default True
        Whether to show the progress of a function that is not traced.
    random_seed : int or numpy.random.Generator, optional
        The seed of the random draws.

    Returns
    -------
    DataTree
        The group `predictions` holds each output over (chain, draw, aleatory_draw). The first two
        dimensions are epistemic. The third is omitted if no argument varies between experiments.

    Raises
    ------
    ValueError
        If `idata` belongs to another model, if `params` does not match the arguments of
        `function`, if `experiment` was not fitted, or if `function` is not deterministic.
    SimulatorError
        If every run fails.

    See Also
    --------
    predict : Predict the model's own readings, with noise and discrepancy.
    tolerance_limit : Compute a limit from the result.
    exceedance : Compute a tail probability from the result.

    References
    ----------
    .. [1] W. L. Oberkampf and C. J. Roy (2010). Verification and Validation in Scientific
       Computing. Cambridge University Press.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # Synthetic.
    >>> params = {"k": pm.Normal.dist(2, 1)}
    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x, data, observed="y", params=params, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> load = {"load": bmc.Aleatory(mu=80, sigma=6)}
    >>> result = bmc.propagate(model, idata, lambda load, k: load / k, params=load, random_seed=1)
    >>> result.predictions["output"].dims
    ('chain', 'draw', 'aleatory_draw')
    >>> 45 < bmc.tolerance_limit(result).item() < 47
    True
    """
    problem = get_problem(model, "propagate")
    rng = np.random.default_rng(random_seed)
    experiment_index = None if experiment is None else find_experiment_index(problem, experiment)
    posterior = select_draws(model, idata, draws, shared_only=experiment is None)
    draw_count = len(posterior)
    extra_roles = _read_params(params or {})
    extra_names = [*extra_roles.declared_unknown_names, *extra_roles.fixed]
    if duplicates := sorted(set(problem.roles.declared_unknown_names) & set(extra_names)):
        raise ValueError(
            f"{format_items(duplicates)} is calibrated, so params cannot give it again"
        )

    epistemic_values = {name: array for name, array in posterior.values.items() if array.ndim == 1}
    for name, array in extra_roles.draw_arguments(draw_count, rng).items():
        if name not in extra_roles.per_unit_names:
            epistemic_values[name] = array
    populations = Populations.from_fit(problem, posterior.values, draw_count, rng)
    if experiment_index is not None:
        epistemic_values |= select_experiment_values(model, posterior, experiment_index, rng)
        populations = populations.select_parameters([])
        if problem.discrepancy:
            warn_user(
                f"propagate omits the discrepancy of experiment {experiment!r}, so its intervals "
                "describe the simulator alone; for that experiment's later readings, use predict"
            )
    populations = populations.add_roles(extra_roles, rng)

    available_names = [
        name for name in [*epistemic_values, *populations.names] if name not in extra_roles.fixed
    ]
    fixed = problem.roles.fixed | extra_roles.fixed
    vectors = problem.roles.vectors | extra_roles.vectors
    downstream = DownstreamFunction(
        function, available_names, fixed, executor, progressbar, vectors
    )
    argument_names = [*downstream.function.passed_names, *downstream.function.fixed_values]
    if unused := [name for name in extra_names if name not in argument_names]:
        raise ValueError(f"params names {format_items(unused)}, which the function does not take")
    populations = populations.select_parameters(downstream.function.parameter_names)
    validate_prediction_size(draw_count, aleatory_draws, 1)
    runs_per_draw = aleatory_draws if populations.names else 1

    def build_arguments(
        chunk: slice, aleatory_values: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        selected = {name: array[chunk, None] for name, array in epistemic_values.items()}
        return selected | aleatory_values

    def compute_components(
        chunk: slice,
        component_count: int,
        aleatory_values: dict[str, np.ndarray],
        _rng: np.random.Generator,
    ) -> Components:
        outputs, is_extrapolated = downstream(build_arguments(chunk, aleatory_values))
        outputs = outputs.reshape(chunk.stop - chunk.start, component_count, -1)
        if not is_extrapolated.any():
            return Components(outputs)
        mask = np.broadcast_to(is_extrapolated.reshape(-1, component_count, 1), outputs.shape)
        return Components(outputs, extrapolated=mask)

    all_draws = slice(0, draw_count)
    aleatory_values = populations.draw_values(all_draws, runs_per_draw, rng)
    downstream.trace_and_verify(build_arguments(all_draws, aleatory_values))
    validate_prediction_size(draw_count, runs_per_draw, downstream.output_count)
    if not downstream.is_traced:
        warn_of_calls(idata, "propagate", draw_count * runs_per_draw)
    components = compute_components(all_draws, runs_per_draw, aleatory_values, rng)
    # With an executor, the outputs' names are known only after the runs.
    output_attrs = _build_output_attrs(downstream, units)
    source = MixtureSource(
        compute_components,
        populations,
        integrated_names=downstream.select_affine_parameters(populations.gaussian_names),
        output_count=downstream.output_count,
        seed=int(rng.integers(2**62)),
        black_box_runs=None if downstream.is_traced else components.to_mixture(),
        extrapolation=downstream.extrapolation,
        is_function_shared=set(downstream.function.parameter_names) <= set(populations.names),
    )
    sample_coords = {"chain": posterior.chain, "draw": posterior.draw}
    if populations.names:
        sample_coords["aleatory_draw"] = np.arange(runs_per_draw)
    return _build_result(downstream, components, sample_coords, source, output_attrs)


def _read_params(params: Params) -> Roles:
    """Return the roles of `params` for the one new experiment."""
    if isinstance(params, Mapping):  # Otherwise `read_roles` raises.
        for name, role in params.items():
            if isinstance(role, Nuisance) and role.regularize is not None:
                raise ValueError(
                    f"no data inform {name!r}, so its Nuisance cannot take regularize="
                )
    return read_roles(params, experiment_count=1)


def _build_output_attrs(
    downstream: DownstreamFunction, units: str | Mapping[str, str] | None
) -> dict[str, dict[str, str]]:
    """Return each output's `units`. An unnamed output gets the function's name as `long_name`."""
    names = list(downstream.output_shapes)
    units_by_name = dict.fromkeys(names, units) if isinstance(units, str) else units or {}
    if not isinstance(units_by_name, Mapping) or not all(
        name in names and isinstance(text, str) for name, text in units_by_name.items()
    ):
        raise ValueError(
            f"units must be text, or a dict from the outputs {format_items(names)} to text, but "
            f"is {units!r}"
        )
    attrs: dict[str, dict[str, str]] = {name: {} for name in names}
    for name, text in units_by_name.items():
        attrs[name][UNITS_ATTRIBUTE] = text
    if names == [DEFAULT_OUTPUT_NAME] and downstream.function.name not in _GENERIC_FUNCTION_NAMES:
        attrs[DEFAULT_OUTPUT_NAME]["long_name"] = downstream.function.name
    return attrs


def _report_unknown_runs(downstream: DownstreamFunction, components: Components) -> int:
    """Warn of runs that failed or extrapolated an emulator. Return the number that failed."""
    is_failed = np.isnan(components.mean).any(axis=2)
    if components.extrapolated is not None:
        is_extrapolated = components.extrapolated[..., 0]
        is_failed &= ~is_extrapolated
        warn_user(
            f"the emulator extrapolates in {is_extrapolated.sum():,} of {is_extrapolated.size:,} "
            f"runs, which are NaN. {downstream.extrapolation.format_advice()}"
        )
    if failed_count := int(is_failed.sum()):
        message = f"{failed_count:,} of {is_failed.size:,} runs failed, and are NaN"
        if downstream.first_failure:
            message += f". The first exception was {downstream.first_failure}"
        warn_user(message)
    return failed_count


def _build_result(
    downstream: DownstreamFunction,
    components: Components,
    sample_coords: dict[str, np.ndarray],
    source: MixtureSource,
    output_attrs: Mapping[str, dict[str, str]],
) -> xr.DataTree:
    """Return the outputs in the group `predictions`, each with `source` attached."""
    sample_dims = list(sample_coords)
    sample_shape = [len(labels) for labels in sample_coords.values()]
    outputs = downstream.split_outputs(components.mean.reshape(*sample_shape, -1))
    reserved_names = [*sample_dims, *EXTRAPOLATION_COORDINATES]
    if invalid_names := [name for name in outputs if name in reserved_names or "/" in name]:
        raise ValueError(
            f"an output cannot be named {format_items(invalid_names)}: a name must not contain "
            f"'/' or be one of {format_items(reserved_names)}"
        )
    variables = {}
    output_coords: dict[str, np.ndarray] = {}
    for name, shape in downstream.output_shapes.items():
        coords = {f"{name}_dim_{axis}": np.arange(size) for axis, size in enumerate(shape)}
        variables[name] = ([*sample_dims, *coords], outputs[name], output_attrs[name])
        output_coords |= coords
    attrs = {"failed_runs": _report_unknown_runs(downstream, components)}
    dataset = xr.Dataset(variables, sample_coords | output_coords, attrs)
    if components.extrapolated is not None:
        mask = xr.Variable(sample_dims, components.extrapolated[..., 0].reshape(sample_shape))
        dataset = mark_extrapolated(dataset, mask, downstream.extrapolation)
    first_output_index = 0
    for name, shape in downstream.output_shapes.items():
        attach_source(dataset[name], source, first_output_index)
        first_output_index += math.prod(shape)
    return xr.DataTree.from_dict({"predictions": dataset})
