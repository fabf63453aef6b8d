"""Draw the aleatory values that are not free variables: integrated ones, and those of new units.

A unit is what has its own aleatory values: an experiment, or a row without an experiment column.
"""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.backend.batched import BatchedFunction, iterate_chunks
from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.populations import Level
from bmc_pymc.likelihood.gaussian_kernels import DrawFactors
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.complete_readings import draw_complete_readings, evaluate_at_draws
from bmc_pymc.model.population_draws import PopulationDraws
from bmc_pymc.model.problem import Problem

# Each variable's posterior draws, with the chains flattened into the leading axis.
type Draws = Mapping[str, np.ndarray]

# The approximate size of the state that a state-space discrepancy stores for each row.
_DISCREPANCY_VALUES_PER_ROW = 10
# A prior draw takes at most one vector of normals each for the noise, `cov` and the discrepancy.
_ERROR_TERM_COUNT = 3


def estimate_values_per_row(problem: Problem) -> int:
    """Return about how many floats the likelihood stores for each row, for sizing batches."""
    has_dense_discrepancy = problem.discrepancy and problem.discrepancy.is_dense
    if has_dense_discrepancy or not problem.observation_model.is_independent:
        return len(problem.table)
    factor_count = len(problem.emulator_error.loadings) if problem.emulator_error else 0
    return (1 + factor_count) * (_DISCREPANCY_VALUES_PER_ROW if problem.discrepancy else 1)


def draw_integrated_values(
    model: CalibrationModel, draws: Draws, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw each integrated parameter over (draw, unit), given the readings and the free RVs."""
    problem = model.problem
    population = model.graphs.population
    names = problem.integrated_names
    standard_normals = pt.dmatrix()
    y = pt.dvector() if problem.is_censored else pt.constant(problem.observations)
    factors, normals_shape = _build_conditional_factors(model, y, standard_normals)
    # The integrated parameters are the last ones of the population.
    deviations = population.build_deviations(factors, len(names))
    outputs = []
    for i, name in enumerate(names):
        if problem.roles.aleatory[name].is_log:
            outputs.append(population.values[name] * pt.exp(deviations[:, i]))
        else:
            outputs.append(population.values[name] + deviations[:, i])

    free_rvs = [rv for rv in model.free_RVs if rv.name in model.declared_names]
    reading_inputs = [y] if problem.is_censored else []
    compute_values = BatchedFunction([*free_rvs, standard_normals, *reading_inputs], outputs)
    draw_count = len(draws[free_rvs[0].name])
    values = np.empty((len(names), draw_count, problem.table.unit_count))
    for chunk in iterate_chunks(draw_count, len(problem.table) * estimate_values_per_row(problem)):
        normals = rng.standard_normal((chunk.stop - chunk.start, *normals_shape))
        chunk_draws = {rv.name: draws[rv.name][chunk] for rv in free_rvs}
        readings = [draw_complete_readings(model, chunk_draws, rng) for _ in reading_inputs]
        values[:, chunk] = compute_values(*chunk_draws.values(), normals, *readings)
    return dict(zip(names, values, strict=True))


def _build_conditional_factors(
    model: CalibrationModel, y: Variable, standard_normals: Variable
) -> tuple[Variable, tuple[int, int]]:
    """Map `standard_normals` to a draw of the standardized integrated values, given `y`.

    Return the draw over (unit, parameter), and the shape that `standard_normals` must have.
    """
    table = model.problem.table
    gaussian = model.graphs.gaussian
    assert gaussian is not None
    parameter_count = len(model.problem.integrated_names)
    if gaussian.group_index is None and not gaussian.is_independent:
        # Matheron's rule: correct a prior draw by the regression on its residual from the readings.
        column_count = parameter_count + _ERROR_TERM_COUNT
        columns = (standard_normals[:, i] for i in range(column_count))
        prior_draw = gaussian.build_deviation(lambda _: next(columns))
        weights = gaussian.apply_precision(y - gaussian.mean - prior_draw.total)
        pairs = zip(prior_draw.factors, gaussian.loadings, strict=True)
        factors = pt.stack([factor + loading * weights for factor, loading in pairs], axis=1)
        return factors, (len(table), column_count)
    shape = (table.unit_count, parameter_count)
    if gaussian.spans_groups:
        standard_normals = standard_normals.reshape((1, -1))
    form = gaussian.build_factor_form(y)
    return DrawFactors()(*form.op_inputs, standard_normals).reshape(shape), shape


def compute_group_deviations(model: CalibrationModel, draws: Draws) -> dict[Level, np.ndarray]:
    """Return each fitted group's latent deviation from its parent, by outer level.

    An array is over (draw, parameter, group), with the parameters in declared order. A level at
    which no parameter varies is omitted.
    """
    problem = model.problem
    if missing := [name for name in problem.roles.score_names if name not in draws]:
        raise ValueError(
            f"the result does not hold each group's {format_items(missing)}; sample again without "
            "var_names, or predict with new=True"
        )
    levels = model.graphs.population.outer_levels
    if not levels:
        return {}
    order = [problem.ordered_aleatory_names.index(name) for name in problem.roles.aleatory]
    arrays = evaluate_at_draws(model, [graph.deviations for graph in levels.values()], draws)
    return {level: array[:, order] for level, array in zip(levels, arrays, strict=True)}


def draw_new_values(
    problem: Problem, draws: Draws, draw_count: int, unit_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw each aleatory parameter over (draw, unit), for new units that share no group."""
    if not problem.roles.aleatory:
        return {}
    population = PopulationDraws.from_problem(problem, draws, draw_count)
    return population.draw_independent_values(unit_count, rng)
