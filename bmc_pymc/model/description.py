"""The printed form of a model: every role and prior, defaults included."""

import inspect
from dataclasses import dataclass
from html import escape

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.basic import Variable

from bmc_pymc.declarations.discrepancy import DISCREPANCY_LENGTHSCALE, DISCREPANCY_SIGMA
from bmc_pymc.declarations.priors import Prior, describe_distribution, format_numbers
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.model.population import CORRELATION_NAME, LKJ_SHAPE
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.user_function import UserFunction

type Row = tuple[str, str, str]

_HEADER = ("name", "role", "prior or value")
# A dict of simulators can have one function for each of hundreds of experiments.
_MAX_LISTED_FUNCTION_COUNT = 3


@dataclass(frozen=True)
class Description:
    """A title, notes on the simulator and the constraint, and one table row for each variable."""

    title: str
    notes: list[str]
    rows: list[Row]

    def format_text(self) -> str:
        """Return the description as aligned plain text."""
        rows = [_HEADER, *self.rows]
        name_width = max(len(name) for name, _, _ in rows)
        role_width = max(len(role) for _, role, _ in rows)
        table = [
            f"  {name:<{name_width}}  {role:<{role_width}}  {prior}" for name, role, prior in rows
        ]
        return "\n".join([self.title, *(f"  {note}" for note in self.notes), "", *table])

    def format_html(self) -> str:
        """Return the description as an HTML fragment."""
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.notes)
        with pd.option_context("display.max_colwidth", None):
            table = pd.DataFrame(self.rows, columns=_HEADER).to_html(index=False, border=0)
        return f"<div><p><strong>{escape(self.title)}</strong></p><ul>{notes}</ul>{table}</div>"


def describe_model(
    problem: Problem, model: pm.Model, added_variables: list[Variable]
) -> Description:
    """Describe `model`, which was built from `problem` and extended by `added_variables`."""
    table = problem.table
    roles = problem.roles
    observed_label = ", ".join(map(problem.format_label, problem.declaration.observed_names))
    row_noun = "readings" if problem.declaration.outputs else "rows"
    title = f"Calibration of {observed_label} on {len(table):,} {row_noun}"
    if table.experiment is not None:
        title += f" in {len(table.experiments):,} experiments ({table.experiment})"
    for level in reversed(table.levels[:-1]):
        title += f" in {len(table.get_labels(level)):,} groups ({level})"
    rows = [
        *((name, "fixed", format_numbers(value)) for name, value in roles.fixed.items()),
        *(
            (_format_epistemic_names(roles, names), "epistemic", str(prior))
            for names, prior in roles.epistemic.items()
        ),
        *_build_aleatory_rows(problem, model),
        *_build_nuisance_rows(problem),
        *_build_discrepancy_rows(problem, model),
        *_build_noise_rows(problem, model),
    ]
    for variable in added_variables:
        rows.append((variable.name, "added", _describe_added_variable(variable, model)))
    rows = [(problem.format_label(name), role, prior) for name, role, prior in rows]
    return Description(title, _build_notes(problem), rows)


def _build_notes(problem: Problem) -> list[str]:
    notes = [f"simulator: {_describe_simulator(problem)}"]
    if emulated := problem.simulator.emulated:
        for function in emulated.functions[:_MAX_LISTED_FUNCTION_COUNT]:
            notes.append(f"emulator {function.emulator.summary}")
    if constraint := problem.declaration.constraint:
        for name, (lower, upper) in constraint.ranges.items():
            notes.append(f"{name} is truncated to the emulator's range, {lower:.6g} to {upper:.6g}")
        if constraint.function:
            notes.append(f"constraint: {_describe_constraint(constraint.function)}")
    if problem.noise.is_log:
        observed_text = ", ".join(map(str, problem.declaration.observed_names))
        notes.append(f"the noise is added to the logarithm of {observed_text}")
    if problem.declaration.censoring:
        bounds = problem.reading_bounds
        notes.append(
            f"censored readings: {bounds.is_right_censored.sum():,} right, "
            f"{bounds.is_left_censored.sum():,} left, {bounds.is_interval.sum():,} in an interval"
        )
    return notes


def _format_epistemic_names(roles: Roles, names: tuple[str, ...]) -> str:
    """Return the parameters that share a prior, or a vector's name and its range of indices."""
    vector_name = roles.find_vector_name(names)
    return f"{vector_name}[0:{len(names)}]" if vector_name else ", ".join(names)


def _format_signature(function: UserFunction) -> str:
    """Return `name(arguments)`, with only the arguments that the model passes."""
    passed_names = [*function.passed_names, *function.fixed_values]
    ordered_names = dict.fromkeys([*function.argument_names, *passed_names])
    return f"{function.name}({', '.join(name for name in ordered_names if name in passed_names)})"


def _describe_constraint(function: UserFunction) -> str:
    """Return the signature, followed by the body if that is one line."""
    signature = _format_signature(function)
    try:
        lines = inspect.getsource(function.function).strip().splitlines()
    except OSError, TypeError:
        return signature
    if function.name == "<lambda>" or len(lines) != 2:
        return signature
    return f"{signature}: {lines[1].strip().removeprefix('return ')}"


def _describe_simulator(problem: Problem) -> str:
    """Return the simulator's signatures, and whether it is emulated, traced or a black box."""
    simulator = problem.simulator
    functions = list(dict.fromkeys(simulator.call_plan.functions))
    signatures = "; ".join(map(_format_signature, functions[:_MAX_LISTED_FUNCTION_COUNT]))
    if len(functions) > _MAX_LISTED_FUNCTION_COUNT:
        signatures += "; ..."
    return f"{signatures}, {simulator.describe_evaluation()}"


def _describe_source(
    source: float | np.ndarray | str | Prior | None, name: str, model: pm.Model
) -> str:
    """Describe what the user gave for the variable `name`. None stands for the default prior."""
    if source is None:
        return f"{describe_distribution(model[name])}, the default"
    if isinstance(source, str):
        return f"column {source}"
    return str(source) if isinstance(source, Prior) else format_numbers(source)


def _build_aleatory_rows(problem: Problem, model: pm.Model) -> list[Row]:
    rows = []
    for name, population in problem.roles.aleatory.items():
        role = f"aleatory, by {' and '.join(level or 'row' for level in population.levels)}"
        note = ", integrated out" if name in problem.integrated_names else ""
        if note and population.is_nested:
            note += f" by {problem.table.experiment}"
        rows.append((name, role, f"{population.describe_distribution()}{note}"))
        for key, source in population.sources.items():
            rows.append((key, "population", _describe_source(source, key, model)))
    if problem.is_correlated:
        rows.append((CORRELATION_NAME, "population", f"LKJ({LKJ_SHAPE:g}), the default"))
    return rows


def _build_nuisance_rows(problem: Problem) -> list[Row]:
    rows = []
    for name, spec in problem.roles.nuisance.items():
        scope = f"by {problem.table.experiment}" if spec.is_per_experiment else "shared"
        note = f", regularized: {spec.regularizer}" if spec.regularizer else ""
        rows.append((name, f"nuisance, {scope}", f"{spec.prior}{note}"))
    return rows


def _build_discrepancy_rows(problem: Problem, model: pm.Model) -> list[Row]:
    if (discrepancy := problem.discrepancy) is None:
        return []
    role = "discrepancy"
    if experiment := problem.table.experiment:
        role += ", shared" if discrepancy.shared else f", by {experiment}"
    if discrepancy.output_names:
        role += ", for each output"
    process = f"GP over {', '.join(map(str, discrepancy.over))}, {discrepancy.kernel}"
    if discrepancy.orthogonal:
        process += ", orthogonal"
    rows = [("delta", role, f"{process}, integrated out")]
    for name, source in (
        (DISCREPANCY_SIGMA, discrepancy.sigma),
        (DISCREPANCY_LENGTHSCALE, discrepancy.lengthscale),
    ):
        rows.append((name, "discrepancy", _describe_source(source, name, model)))
    return rows


def _build_noise_rows(problem: Problem, model: pm.Model) -> list[Row]:
    noise = problem.noise
    observation_model = problem.observation_model
    rows = []
    if observation_model.get_gaussian_form() is None:
        family = "StudentT" if noise.is_student_t else observation_model.name
        rows.append((str(problem.declaration.observed), "observation model", family))
    for term in noise.terms:
        role = f"noise, by {' and '.join(noise.dims)}" if term.is_unknown and noise.by else "noise"
        rows.append((term.name, role, _describe_source(term.source, term.name, model)))
    if not observation_model.is_independent:
        row_count = len(problem.table)
        rows.append(("cov", "noise", f"a known {row_count} by {row_count} covariance"))
    return rows


def _describe_added_variable(variable: Variable, model: pm.Model) -> str:
    if variable in model.observed_RVs:
        return f"{describe_distribution(variable)}, observed"
    if variable in model.free_RVs:
        return describe_distribution(variable)
    if variable in model.potentials:
        return "a potential"
    return "a deterministic" if variable in model.deterministics else "data"
