"""`sample`: search for the modes, run the samplers, and build the result."""

import os
import time
from collections.abc import Collection, Sized
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import toposort
from tqdm import tqdm

from bmc_pymc.core.errors import ConvergenceWarning, format_items, warn_user
from bmc_pymc.inference.checkpoint.file import CheckpointFile
from bmc_pymc.inference.checkpoint.log import StepLog
from bmc_pymc.inference.checkpoint.run_identity import RunIdentity
from bmc_pymc.inference.checkpoint.steps import SearchStep
from bmc_pymc.inference.cut.first_module import FirstModule
from bmc_pymc.inference.cut.sampler import REDRAWN_COUNT_ATTRIBUTE, CutSampler
from bmc_pymc.inference.draws import Arrays
from bmc_pymc.inference.driver import SamplingOutcome, run_samplers
from bmc_pymc.inference.method import Method, resolve_method
from bmc_pymc.inference.migration import migrate_checkpoint
from bmc_pymc.inference.ode_error import measure_ode_error
from bmc_pymc.inference.results import ResultBuilder
from bmc_pymc.inference.samplers.gibbs import GibbsSampler
from bmc_pymc.inference.samplers.nuts import NutsSampler
from bmc_pymc.inference.samplers.protocol import Sampler, SamplingContext
from bmc_pymc.inference.samplers.pymc_steps import PymcSampler
from bmc_pymc.inference.search.multistart import find_modes
from bmc_pymc.inference.search.result import SearchRecord, SearchResult
from bmc_pymc.inference.selection import select_samplers
from bmc_pymc.inference.settings import SamplingSettings, read_max_calls, read_seed, read_settings
from bmc_pymc.inference.storage import FORMAT, FORMAT_VERSION
from bmc_pymc.inference.surrogate.driver import fit_within_budget
from bmc_pymc.inference.surrogate.result import PROBLEM_ATTRIBUTE
from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.fingerprint import FINGERPRINT_ATTRIBUTE, compute_fingerprint
from bmc_pymc.model.latent_values import draw_new_values
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.binding import verify_trace
from bmc_pymc.simulators.forward_model_op import ForwardModelOp
from bmc_pymc.simulators.workers import WorkerPool

MAX_RESULT_BYTES = 8e9
# The samplers that update every free variable of the model, so their target integrates none out.
_FULL_MODEL_SAMPLERS = (CutSampler, GibbsSampler, PymcSampler)
_DENSITY_FUNCTIONS = {
    "log_likelihood": pm.stats.compute_log_likelihood,
    "log_prior": pm.stats.compute_log_prior,
}


def sample(
    model: pm.Model,
    *,
    method: Method | type[Sampler] = "auto",
    cut: str | Collection[str] | None = None,
    max_calls: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    **pymc_kwargs: object,
) -> xr.DataTree:
    """Draw from the posterior, starting near the modes that a multi-start search finds.

    Unless `draws` is given, sampling continues until every R-hat is at most 1.01 and every bulk
    and tail ESS is at least 400, without divergences, and an audit by importance sampling finds no
    mass that the chains missed. A run that ends before that issues a `ConvergenceWarning`.

    Parameters
    ----------
    model : pymc.Model
        A model from a factory, or any other PyMC model.
    method : str or type, default "auto"
        The sampler: "nuts", "hmc", "independence", "collapsed", "tabulated", "tempering", "dram",
        "gibbs", "surrogate", "smc", "metropolis", "pymc" or "cut", or a subclass of
        `protocols.Sampler`. "auto" selects one by the model.
    cut : str or collection of str, optional
        Variables that the rest of the model must not inform. Each draw is then a draw of those
        variables, completed by a short inner chain, whose length `tune` fixes.
    max_calls : int, optional
        The most calls of a black box to make. The draws are then those of a surrogate, which is
        refined at the posterior until new runs confirm it. A traced or emulated simulator needs no
        calls, and is sampled as without this argument.
    checkpoint : path-like, optional
        A file that records the run as it proceeds. Repeating the call continues from it, also with
        a larger `max_calls`.
    executor : concurrent.futures.Executor, optional
        Where to run the calls of a black box. By default, slow calls use `cores` processes,
        or with `max_calls` this process.
    **pymc_kwargs
        Keywords of `pymc.sample`, such as `draws`, `tune`, `chains`, `cores`, `random_seed`,
        `progressbar`, `var_names`, `target_accept` and `idata_kwargs={"log_likelihood": True}`.
        One that only PyMC implements, such as `step`, makes `pymc.sample` run the chains.

    Returns
    -------
    xarray.DataTree
        An ArviZ result. The attributes `method` and `converged` of its `posterior` record which
        sampler made the draws, and whether they converged. With `max_calls`, the attributes
        include `simulator_calls` and `surrogate_error`, and the group `simulator_runs` holds
        every run.

    Raises
    ------
    ValueError
        If the method does not support the model, a keyword cannot be honored, `max_calls` is too
        small to start, or the checkpoint belongs to another run.
    SimulatorError
        If the simulator raises an exception.

    See Also
    --------
    check : Diagnose the fit.
    save : Write the result to a file.

    References
    ----------
    Hoffman and Gelman (2014), "The No-U-Turn Sampler", Journal of Machine Learning Research 15.

    Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), "Rank-normalization, folding, and
    localization: an improved R-hat", Bayesian Analysis 16.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}
    >>> priors = {"slope": pm.Normal.dist(0, 10)}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors=priors, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> idata.posterior.attrs["method"], round(float(idata.posterior["slope"].mean()), 1)
    ('nuts', 2.0)
    """
    start_time = time.perf_counter()
    if not isinstance(model, pm.Model):
        raise TypeError(f"sample needs a PyMC model, not {type(model).__name__}")
    seed = read_seed(pymc_kwargs.pop("random_seed", None))
    settings = read_settings(pymc_kwargs, executor, is_checkpointed=checkpoint is not None)
    if cut is not None and not (isinstance(cut, Sized) and not len(cut)):
        settings = replace(settings, cut_names=FirstModule.from_model(model, cut).names)
    max_calls = read_max_calls(max_calls)
    sampled_model = model
    if max_calls is not None and _needs_surrogate(model):
        _require_surrogate_support(model, method, settings)
        sample_model = partial(_sample_surrogate_model, method=method)
        fit = fit_within_budget(model, max_calls, settings, seed, checkpoint, sample_model)
        sampled_model = fit.surrogate_model
        outcome = fit.outcome
        rng = np.random.default_rng(int(outcome.attrs["random_seed"]))
        fingerprint = compute_fingerprint(sampled_model, outcome.posterior)
        attrs = _describe_outcome(outcome) | {FINGERPRINT_ATTRIBUTE: fingerprint}
    else:
        outcome, attrs, rng = _sample_exactly(model, method, settings, seed, checkpoint)
        if isinstance(model, CalibrationModel):
            _verify_trace_at_posterior(model.problem, outcome.posterior, rng)
        if max_calls is not None:
            attrs |= {"simulator_calls": 0, "simulator_failures": 0, "surrogate_error": 0.0}

    _warn_of_problems(outcome, settings)
    attrs["sampling_time"] = time.perf_counter() - start_time
    result_builder = _create_result_builder(sampled_model, settings)
    tree = result_builder.build_tree(outcome.draws, outcome.posterior, attrs, rng)
    if isinstance(sampled_model, CalibrationModel):
        _warn_of_ode_error(sampled_model, tree)
    for name, group in outcome.extra_groups.items():
        tree[name] = group
    for name, var_names in settings.density_groups.items():
        _DENSITY_FUNCTIONS[name](tree, var_names=var_names, model=sampled_model, progressbar=False)
    return result_builder.select_variables(tree)


def _create_result_builder(model: pm.Model, settings: SamplingSettings) -> ResultBuilder:
    problem = model.problem if isinstance(model, CalibrationModel) else None
    return ResultBuilder(model, problem, settings.var_names, bool(settings.density_groups))


def _sample_exactly(
    model: pm.Model,
    method: Method | type[Sampler],
    settings: SamplingSettings,
    seed: int | None,
    checkpoint: str | os.PathLike[str] | None = None,
    needs_fingerprint: bool = True,
) -> tuple[SamplingOutcome, dict[str, Any], np.random.Generator]:
    """Return the draws, the posterior's attributes, and the generator for building the result."""
    sampler_class = resolve_method(method, model, settings)
    result_builder = _create_result_builder(model, settings)
    target = None
    if not model.discrete_value_vars:
        may_use_nuts = sampler_class in (None, NutsSampler)
        target = build_target(
            model,
            "decorrelated" if may_use_nuts else "standardized",
            integrate_levels=not (
                sampler_class and issubclass(sampler_class, _FULL_MODEL_SAMPLERS)
            ),
        )
        _require_support(sampler_class, target, settings, result_builder)

    with ExitStack() as stack:
        log = _open_log(checkpoint, target, method, settings, seed)
        stack.callback(log.close)
        runners = target.runners if target else ()
        workers = WorkerPool(settings.cores, settings.executor, settings.process_context)
        stack.enter_context(closing(workers))
        for runner in runners:
            stack.callback(runner.reset_cache)
        log.attach_runners(runners, workers)

        search = _run_search(target, sampler_class is None, settings, log) if target else None
        context = SamplingContext(model, settings, search)
        if sampler_class is None:
            sampler_classes = select_samplers(context.search, bool(settings.nuts_options))
        else:
            sampler_classes = [sampler_class]
        if isinstance(log, CheckpointFile) and log.format_1_steps:
            migrate_checkpoint(log, sampler_classes, context, result_builder)
        outcome = run_samplers(sampler_classes, context, result_builder, log)

        attrs = _describe_outcome(outcome) | {"random_seed": str(log.seed)}
        if needs_fingerprint and isinstance(model, CalibrationModel):
            attrs[FINGERPRINT_ATTRIBUTE] = compute_fingerprint(model, outcome.posterior)
        # `pm.sample` may call the simulator in processes of its own, where calls are not counted.
        if runners and not issubclass(sampler_classes[0], PymcSampler):
            attrs["simulator_calls"] = sum(runner.call_count for runner in runners)
            attrs["simulator_failures"] = sum(runner.failure_count for runner in runners)
    return outcome, attrs, log.create_step_rng(stream=2)


def _needs_surrogate(model: pm.Model) -> bool:
    """Return whether the model has a simulator that each evaluation of its density calls."""
    if not isinstance(model, CalibrationModel):
        raise TypeError(
            "max_calls needs a model from calibration_model or one of its presets, not "
            f"{type(model).__name__}"
        )
    problem = model.problem
    capabilities = problem.simulator.capabilities
    nodes = toposort([model.graphs.observed])
    calls_forward_model = any(isinstance(node.op, ForwardModelOp) for node in nodes)
    if calls_forward_model or (capabilities.is_expensive and not capabilities.uses_plain_calls):
        raise ValueError(
            "max_calls cannot limit the calls of a ForwardModel that supplies its own derivatives "
            "or graph; remove compute_jacobian and build_graph, or omit max_calls"
        )
    return capabilities.uses_plain_calls and bool(problem.roles.unknown_names)


def _require_surrogate_support(
    model: pm.Model, method: Method | type[Sampler], settings: SamplingSettings
) -> None:
    """Raise for arguments that the final sampler would refuse, before any call is spent."""
    if model.discrete_value_vars:
        raise ValueError(
            "max_calls needs continuous variables, but the model has the discrete "
            f"{format_items(variable.name for variable in model.discrete_value_vars)}"
        )
    if "step" in settings.pymc_options:
        raise ValueError("max_calls samples a surrogate of the model, so it takes no `step`")
    resolve_method(method, model, replace(settings, is_checkpointed=False))
    _create_result_builder(model, settings)


def _sample_surrogate_model(
    model: pm.Model,
    settings: SamplingSettings,
    seed: int,
    is_automatic: bool,
    method: Method | type[Sampler],
) -> SamplingOutcome:
    """Return the outcome of sampling `model` with `method`, or with "auto" if `is_automatic`.

    With `method` bound, this is the `ModelSampler` that `fit_within_budget` calls.
    """
    method = "auto" if is_automatic else method
    outcome, attrs, _ = _sample_exactly(model, method, settings, seed, needs_fingerprint=False)
    return replace(outcome, attrs={**outcome.attrs, "random_seed": attrs["random_seed"]})


def _require_support(
    sampler_class: type[Sampler] | None,
    target: ModelTarget,
    settings: SamplingSettings,
    result_builder: ResultBuilder,
) -> None:
    """Raise `ValueError` if the sampler cannot sample `target`, or the result is too large."""
    if sampler_class is not None:
        sampler_class.check_support(target)
    elif settings.nuts_options and not target.is_differentiable:
        raise ValueError(
            f"{format_items(settings.nuts_options)} applies to NUTS, which needs a gradient that "
            "this model does not have; omit it"
        )
    if settings.draws is None:
        return
    draw_count = settings.chains * settings.draws
    value_count = result_builder.count_stored_values(draw_count, target.shared_dimension)
    if (size := 8.0 * draw_count * value_count) > MAX_RESULT_BYTES:
        raise ValueError(
            f"{draw_count:,} draws of {value_count:,} values would take {size / 1e9:.0f} GB, and "
            f"the limit is {MAX_RESULT_BYTES / 1e9:.0f}; ask for fewer draws, or fewer variables "
            "in var_names"
        )


def _open_log(
    path: str | os.PathLike[str] | None,
    target: ModelTarget | None,
    method: Method | type[Sampler],
    settings: SamplingSettings,
    seed: int | None,
) -> StepLog:
    if path is None:
        return StepLog(int(np.random.default_rng().integers(2**62)) if seed is None else seed)
    assert target is not None
    method_name = method if isinstance(method, str) else method.name
    return CheckpointFile(path, RunIdentity.from_target(target, method_name, settings, seed))


def _run_search(
    target: ModelTarget, is_automatic: bool, settings: SamplingSettings, log: StepLog
) -> SearchResult:
    """Return the modes of `target`, from `log` if it holds them, or else from a new search.

    `is_automatic` is true if no sampler has been selected yet, as with `method="auto"`.
    """
    rng = log.create_search_rng()

    def search_modes(searched_target: ModelTarget) -> SearchRecord:
        is_hidden = not settings.shows_progress
        with tqdm(
            desc="searching for modes", unit=" starts", leave=False, disable=is_hidden
        ) as bar:
            return find_modes(searched_target, rng, bar.update)

    step = log.read_search_step()
    if step is None:
        step = SearchStep(omits_horseshoe=False, record=search_modes(target))
        # Multimodal units need the Gibbs sampler, which uses the horseshoe's own variables.
        if (
            target.horseshoe
            and step.record.unit_modes
            and is_automatic
            and not settings.nuts_options
        ):
            step = SearchStep(True, search_modes(replace(target, horseshoe=None)))
    if step.omits_horseshoe:
        target = replace(target, horseshoe=None)
    log.record_search_step(step, target)
    return SearchResult.from_record(target, step.record)


def _list_problems(outcome: SamplingOutcome) -> list[str]:
    """Return each failed criterion of convergence: that of a surrogate, and those of the draws."""
    surrogate_problem = outcome.attrs.get(PROBLEM_ATTRIBUTE)
    return [*filter(None, [surrogate_problem]), *outcome.diagnostics.problems]


def _describe_outcome(outcome: SamplingOutcome) -> dict[str, Any]:
    problems = _list_problems(outcome)
    return {
        **outcome.attrs,
        FORMAT: FORMAT_VERSION,
        "method": outcome.method,
        "converged": int(not problems),
        "convergence_problems": "; ".join(problems),
        "sampler_doubt": outcome.diagnostics.diagnostic_message,
        "audit_problem": outcome.diagnostics.audit_message,
    }


def _warn_of_problems(outcome: SamplingOutcome, settings: SamplingSettings) -> None:
    if redrawn_count := outcome.attrs.get(REDRAWN_COUNT_ATTRIBUTE):
        warn_user(
            f"the model has no density at {redrawn_count} draws of "
            f"{format_items(settings.cut_names)}, "
            "because of a constraint or a failing simulator; they were drawn again"
        )
    if (problems := _list_problems(outcome)) and settings.warns_if_unconverged:
        warn_user(f"sampling has not converged: {'; '.join(problems)}", ConvergenceWarning)


def _warn_of_ode_error(model: CalibrationModel, tree: xr.DataTree) -> None:
    error = measure_ode_error(model, tree)
    if error is not None and not error.is_negligible:
        warn_user(f"{error.description} {error.remedy}", ConvergenceWarning)


def _verify_trace_at_posterior(
    problem: Problem, posterior: Arrays, rng: np.random.Generator
) -> None:
    """Compare the trace with plain calls at the posterior, which prior draws may have missed."""
    if problem.simulator.capabilities.uses_plain_calls:
        return
    last_draws = {name: draws[:, -1] for name, draws in posterior.items()}
    chain_count = len(next(iter(last_draws.values())))
    values = draw_new_values(problem, last_draws, chain_count, problem.table.unit_count, rng)
    values |= last_draws
    names = problem.roles.unknown_names
    verify_trace(problem.simulator, [{k: values[k][i] for k in names} for i in range(chain_count)])
