"""Verify that a result was sampled from a given model, by the model's values at its draws.

A function has no identity across processes, so a model is identified by its values: its log
density at one reference draw, and its simulator and potentials at several probes. A probe is a set
of parameter values, chosen so that the probes together span the posterior.
"""

import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.repeatability import REPEAT_TOLERANCE, compute_magnitude
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.probes import (
    NEGLIGIBLE_CHANGE,
    bind_free_variables,
    build_logp_graphs,
    evaluate_logp,
    log_densities_match,
    measure_jitter,
    select_spread_indices,
)
from bmc_pymc.model.problem import Problem, build_noise_scale
from bmc_pymc.model.sampler_logp import contradicts_sampler_logp

FINGERPRINT_ATTRIBUTE = "model_fingerprint"
# The maximum length of an array of aleatory values that the fingerprint stores. A longer array
# would make the fingerprint's JSON text large.
_MAX_STORED_UNIT_COUNT = 200
# The number of probes besides those at each unknown's minimum and maximum. For a black box, each
# probe costs one call for each experiment.
_SPREAD_PROBE_COUNT = 24
_EXPENSIVE_SPREAD_PROBE_COUNT = 6
# A population is probed this far into each tail. Its extreme draws can be absurd arguments.
_TAIL_PROBABILITY = 0.001
# The minimum and maximum residual detect an edit of the simulator that affects a few rows, and
# the quartiles one that affects many.
_RESIDUAL_QUANTILES = np.linspace(0, 1, 5)
# Relative rounding error of an output, after a long chain of double-precision operations.
_ROUNDING_TOLERANCE = 1e-12
# The cosine of this multiple of a z-score differs between readings half an sd apart.
_CHECKSUM_FREQUENCY = 3
# The standard normal score given to every outer group if the reference draw omits the groups' own
# scores. It is not 0, at which a level's sd would have no effect.
_TYPICAL_SCORE = 0.5
# What `require_same_model` reports as different.
_LIKELIHOOD_PARTS = "data, simulator, noise or discrepancy"
_PRIOR_PARTS = "priors or added terms"
_LABEL_PARTS = "labels or row order"

# Each variable's draws over (chain, draw, ...).
type Posterior = Mapping[str, np.ndarray]
# Each of the simulator's unknowns over the probes. All units share a probe's value.
type Probes = Mapping[str, Any]


def compute_fingerprint(model: CalibrationModel, posterior: Posterior) -> str:
    """Return the JSON text that `require_same_model` verifies."""
    values = _select_reference_draw(model, posterior)
    bindings = bind_free_variables(model, values)
    probes = _select_probes(model.problem, posterior)
    noise_sd = _compute_noise_sd(model, bindings)
    residual_summaries = [
        _summarize_residuals(model.problem, eta, noise_sd).tolist()
        for eta in _iterate_probe_outputs(model.problem, probes)
    ]
    return json.dumps(
        {
            "values": values,
            "log_densities": [
                float(v) for v in evaluate_graphs(build_logp_graphs(model), bindings)
            ],
            "assignment": _compute_assignment_checksum(model.problem),
            "source_digests": model.problem.simulator.source_digests,
            "probes": probes,
            "probe_residuals": residual_summaries,
            "probe_potentials": _evaluate_potentials(model, bindings, probes).tolist(),
        }
    )


def require_same_model(
    model: CalibrationModel, fingerprint: str, idata: xr.DataTree | None = None
) -> None:
    """Raise `ValueError` unless `fingerprint` was computed from a model equal to `model`.

    If the fingerprint has no probes, the log densities in its result `idata` are used instead.
    """
    key = (fingerprint, len(model.named_vars))
    if key in model.verified_fingerprints:
        return
    stored = json.loads(fingerprint)
    difference = _find_difference(model, stored, idata, allow_nondeterminism=False)
    if difference and model.problem.simulator.capabilities.has_solver_error:
        # Measuring the variation between calls takes several calls for each probe, so it is done
        # only if needed.
        difference = _find_difference(model, stored, idata, allow_nondeterminism=True)
    if difference:
        raise ValueError(
            f"the result is of another model: its {difference} differ from this one's. "
            "Declare the model as it was sampled, or sample this one"
        )
    model.verified_fingerprints.add(key)


def _find_difference(
    model: CalibrationModel,
    stored: dict[str, Any],
    idata: xr.DataTree | None,
    *,
    allow_nondeterminism: bool,
) -> str | None:
    """Return the parts of `model` that differ from the fingerprint `stored`, or None.

    With `allow_nondeterminism`, a black box whose output does not repeat exactly is tolerated: each
    tolerance grows by the effect of its measured variation between calls.
    """
    problem = model.problem
    if set(stored["values"]) != {rv.name for rv in model.free_RVs}:
        return "unknowns"
    digests = problem.simulator.source_digests
    # A Python wrapper hides the digest of its program, and is then identified by its values.
    if digests and stored.get("source_digests") and digests != stored["source_digests"]:
        return "external program's command or templates"
    bindings = bind_free_variables(model, stored["values"])
    graphs = build_logp_graphs(model)
    logp, solver_error = evaluate_logp(graphs, bindings, allow_nondeterminism=allow_nondeterminism)
    matches = log_densities_match(stored["log_densities"], logp, solver_error)
    if not matches[0] and (inflated_bindings := _bind_fully_inflated_loadings(problem, graphs)):
        logp, solver_error = evaluate_logp(
            graphs, bindings | inflated_bindings, allow_nondeterminism=allow_nondeterminism
        )
        matches = log_densities_match(stored["log_densities"], logp, solver_error)
        if matches.all():
            warnings.warn(
                "the result was sampled with an inflated emulator error, which understates the "
                "spread of aleatory parameters and the margins; sample the model again",
                stacklevel=2,
            )
    if not matches.all():
        return (_LIKELIHOOD_PARTS, _PRIOR_PARTS)[matches.argmin()]
    if not log_densities_match(stored["assignment"], _compute_assignment_checksum(problem)):
        return _LABEL_PARTS
    if "probe_residuals" not in stored:
        if idata is not None and contradicts_sampler_logp(
            model, idata, allow_nondeterminism=allow_nondeterminism
        ):
            return "log densities in part of the posterior"
        return None
    probes = stored["probes"]
    if set(probes) != set(problem.roles.unknown_names):
        return "unknowns"
    noise_sd = _compute_noise_sd(model, bindings)
    if not _residuals_match(
        problem, probes, stored["probe_residuals"], noise_sd, allow_nondeterminism
    ):
        return "simulator's outputs in part of the posterior"
    potentials = _evaluate_potentials(model, bindings, probes)
    if not log_densities_match(stored["probe_potentials"], potentials, solver_error[1]).all():
        return _PRIOR_PARTS
    return None


def _bind_fully_inflated_loadings(
    problem: Problem, graphs: list[Variable]
) -> dict[Variable, np.ndarray]:
    """Return the bindings that give `graphs` the `fully_inflated_loadings`, if those differ.

    These are factor loadings of the emulators' error, enlarged in every direction to compensate for
    the correlation that the likelihood omits. A stored result may have been sampled with them in
    place of `error.loadings`.
    """
    error = problem.emulator_error
    if error is None or np.array_equal(error.loadings, error.fully_inflated_loadings):
        return {}
    return {
        variable: error.fully_inflated_loadings
        for variable in ancestors(graphs)
        if isinstance(variable, Constant) and np.array_equal(variable.data, error.loadings)
    }


def _select_reference_draw(model: CalibrationModel, posterior: Posterior) -> dict[str, Any]:
    """Return the last draw, with one value in place of each long array of aleatory values."""
    values = {}
    for name in (rv.name for rv in model.free_RVs):
        if name in model.problem.free_aleatory_names and (
            name not in posterior or posterior[name].shape[2] > _MAX_STORED_UNIT_COUNT
        ):
            values[name] = _select_typical_value(model.problem, posterior, name)
        else:
            values[name] = posterior[name][-1, -1].tolist()
    return values


def _select_typical_value(problem: Problem, posterior: Posterior, name: str) -> float:
    """Return a value of the aleatory variable `name` that has positive density in the last draw."""
    if name in problem.roles.score_names:
        return _TYPICAL_SCORE
    new_values = posterior[f"{name}_new"]
    # Unless a population is normal or lognormal, its support may depend on the draw.
    is_normal = problem.roles.aleatory[name].is_normal
    return float(np.median(new_values) if is_normal else new_values[-1, -1])


def _compute_assignment_checksum(problem: Problem) -> float:
    """Return a checksum of which readings belong to which unit.

    Swapping two labels can leave the log density unchanged, but invalidates the per-unit draws.
    """
    if not problem.roles.per_unit_names:
        return 0.0
    table = problem.table
    unit_keys = sum(table.get_group_index(level) for level in problem.roles.levels)
    phases = _CHECKSUM_FREQUENCY * _compute_z_scores(problem.observations)
    return float(np.cos(np.asarray(unit_keys)[table.unit_index] + phases).sum())


def _compute_z_scores(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)


def _select_probes(problem: Problem, posterior: Posterior) -> dict[str, list[float]]:
    """Return the draws at which each unknown is lowest and highest, and quantiles between them."""
    names = problem.roles.unknown_names
    if not names:
        return {}
    draws = {}
    extremes = []
    for name in names:
        # Over (draw, unit). An aleatory parameter also has the value of a new unit, in column 0.
        sources = [f"{name}_new", name] if name in problem.roles.aleatory else [name]
        arrays = [_flatten_chains(posterior[source]) for source in sources if source in posterior]
        draws[name] = arrays[0][:, 0]
        if name in problem.roles.aleatory:
            tails = np.quantile(arrays[0], [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
            arrays[0] = arrays[0].clip(*tails)
        minima = np.min([array.min(axis=1) for array in arrays], axis=0)
        maxima = np.max([array.max(axis=1) for array in arrays], axis=0)
        extremes += [(name, minima.argmin(), minima.min()), (name, maxima.argmax(), maxima.max())]
    is_expensive = problem.simulator.capabilities.is_expensive
    spread_count = _EXPENSIVE_SPREAD_PROBE_COUNT if is_expensive else _SPREAD_PROBE_COUNT
    indices = [index for _, index, _ in extremes]
    indices += select_spread_indices(draws[names[0]], spread_count).tolist()
    probes = {name: values[indices].tolist() for name, values in draws.items()}
    for probe_index, (name, _, value) in enumerate(extremes):
        probes[name][probe_index] = float(value)
    return probes


def _flatten_chains(draws: np.ndarray) -> np.ndarray:
    """Reshape (chain, draw, ...) to (chain * draw, element)."""
    return draws.reshape(draws.shape[0] * draws.shape[1], -1)


def _count_probes(probes: Probes) -> int:
    return max(map(len, probes.values()), default=0)


def _compute_noise_sd(model: CalibrationModel, bindings: dict[Variable, np.ndarray]) -> np.ndarray:
    """Return each row's noise sd at the reference draw, without calling the simulator.

    The reading takes the place of `eta`, and `x_error` is omitted. A row that then has no
    noise gets the magnitude of the readings.
    """
    problem = model.problem
    params = {}
    for term in problem.noise.terms:
        if term.kind == "x_error":
            continue
        graph = build_noise_scale(term, model.graphs.values, model.graphs.data)
        (coefficient,) = evaluate_graphs([graph], bindings)
        if term.kind == "relative":
            coefficient = coefficient * problem.observations
        params[term.name] = np.square(coefficient) if term.is_scale else coefficient
    variance = problem.observation_model.estimate_variance(problem.observations, params)
    return np.where(variance > 0, np.sqrt(variance), compute_magnitude(problem.observations) or 1)


def _select_arguments(problem: Problem, probes: Probes, chunk: slice) -> dict[str, np.ndarray]:
    """Return the probes in `chunk` over (probe,), or over (probe, unit) for per-unit parameters."""
    arguments = {name: np.array(column[chunk]) for name, column in probes.items()}
    for name in problem.roles.per_unit_names:
        arguments[name] = np.repeat(arguments[name][:, None], problem.table.unit_count, axis=1)
    return arguments


def _iterate_probe_outputs(problem: Problem, probes: Probes) -> Iterator[np.ndarray | None]:
    """Yield the simulator's output over the rows at each probe, or None where a call fails."""
    probe_count = _count_probes(probes)
    chunks = list(iterate_chunks(probe_count, len(problem.table)))
    if problem.simulator.capabilities.uses_plain_calls:
        # An exception then affects only the probe that raised it.
        chunks = [slice(index, index + 1) for index in range(probe_count)]
    for chunk in chunks:
        try:
            eta = problem.compute_eta(_select_arguments(problem, probes, chunk))
        except SimulatorError:
            # The sampler never visited a population's tails. A failure there must not end a fit.
            yield from [None] * (chunk.stop - chunk.start)
            continue
        if problem.simulator.capabilities.uses_plain_calls and np.isnan(eta).any():
            yield None
        else:
            yield from eta


@np.errstate(over="ignore", invalid="ignore")
def _summarize_residuals(
    problem: Problem, eta: np.ndarray | None, noise_sd: np.ndarray
) -> np.ndarray:
    """Return statistics of `(eta - y) / noise_sd` that do not depend on the row order.

    No statistic changes by more than the largest change of a residual. All are NaN if `eta` is
    None.
    """
    if eta is None:
        return np.full(len(_RESIDUAL_QUANTILES) + 2, np.nan)
    residuals = np.where(np.isfinite(eta), eta - problem.observations, 0.0) / noise_sd
    # The weighted mean shows outputs that have moved between rows.
    weights = np.cos(_CHECKSUM_FREQUENCY * _compute_z_scores(problem.observations))
    means = [residuals.mean(), (weights * residuals).mean()]
    return np.append(np.quantile(residuals, _RESIDUAL_QUANTILES), means)


def _residuals_match(
    problem: Problem,
    probes: Probes,
    stored_summaries: list[list[float]],
    noise_sd: np.ndarray,
    allow_nondeterminism: bool,
) -> bool:
    """Return whether the residuals at each probe have the stored statistics.

    With `allow_nondeterminism`, the simulator's measured variation between calls is added to the
    tolerance.
    """
    for index, eta in enumerate(_iterate_probe_outputs(problem, probes)):
        expected = np.array(stored_summaries[index])
        if not np.isfinite(expected).all():
            # This call failed when the fingerprint was computed. The failure may have been
            # transient, so it must not invalidate the result.
            continue
        if eta is None:
            return False
        difference = np.abs(_summarize_residuals(problem, eta, noise_sd) - expected).max()
        tolerances = _compute_output_tolerances(problem, eta, noise_sd)
        if allow_nondeterminism and difference > (tolerances / noise_sd).max():
            arguments = _select_arguments(problem, probes, slice(index, index + 1))
            params = {name: values[0] for name, values in arguments.items()}
            jitter = measure_jitter(problem.simulator.runner.call_groups, params)
            tolerances += problem.simulator.select_measured_rows(jitter) * np.nan_to_num(
                problem.compute_scale_slope(eta), posinf=0
            )
        if not difference <= (tolerances / noise_sd).max():
            return False
    return True


def _compute_output_tolerances(
    problem: Problem, eta: np.ndarray, noise_sd: np.ndarray
) -> np.ndarray:
    """Return the largest accepted change of `eta` in each row.

    It must both preserve six significant digits and have a negligible effect on the posterior.
    """
    eta = np.where(np.isfinite(eta), eta, problem.observations)
    magnitude = max(compute_magnitude(eta), compute_magnitude(problem.observations))
    if problem.noise.is_log:
        magnitude = max(magnitude, 1.0)  # A relative error is an absolute one in the logarithm.
    negligible = NEGLIGIBLE_CHANGE * noise_sd / np.sqrt(len(eta))
    # A probe in the tail of a population can be many noise sds from the readings.
    negligible += REPEAT_TOLERANCE * np.abs(eta - problem.observations)
    return np.minimum(negligible, REPEAT_TOLERANCE * magnitude) + _ROUNDING_TOLERANCE * np.abs(eta)


def _evaluate_potentials(
    model: CalibrationModel, bindings: dict[Variable, np.ndarray], probes: Probes
) -> np.ndarray:
    """Return the sum of the constraint and added potentials at each probe's epistemic values."""
    potentials = [term for term in model.prior_terms if term in model.potentials]
    totals = np.zeros(_count_probes(probes))
    if not potentials:
        return totals
    variables = {name: model.graphs.values[name] for name in model.problem.roles.epistemic_names}
    for index in range(len(totals)):
        probe_bindings = {
            variable: np.asarray(probes[name][index]) for name, variable in variables.items()
        }
        try:
            totals[index] = sum(
                value.sum() for value in evaluate_graphs(potentials, bindings | probe_bindings)
            )
        except SimulatorError:
            totals[index] = np.nan
    return totals
