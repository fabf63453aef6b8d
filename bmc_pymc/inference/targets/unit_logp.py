"""Each unit's term of the log density. A unit is an experiment, or a row if there is none."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors


def has_independent_units(model: pm.Model) -> bool:
    """Return whether `model` samples aleatory values that are independent between units.

    The independence is conditional on the variables that all units share.
    """
    unit_rvs = [model[name] for name in model.problem.sampled_names]
    added_terms = [term for term in model.prior_terms if term.name not in model.declared_names]
    if not unit_rvs or not _has_independent_readings(model):
        return False
    return not set(unit_rvs) & set(ancestors(added_terms))


def _has_independent_readings(model: pm.Model) -> bool:
    """Return whether the pointwise log densities of the readings add up to their joint one."""
    if model.graphs.reading_distribution.is_independent:
        return True
    problem = model.problem
    gaussian = model.graphs.gaussian
    if problem.emulator_error is None or gaussian is None or problem.is_censored:
        return False
    # The emulators' error is correlated only between rows with the same `group_index`.
    has_single_rows = np.bincount(problem.emulator_error.group_index).max() == 1
    return bool(has_single_rows) and gaussian.cov is None and gaussian.process is None


def build_unit_log_likelihood(model: pm.Model) -> Variable:
    """Return the log density of each unit's readings, if the model `has_independent_units`."""
    (likelihood,) = model.logp([model.graphs.observed], sum=False)
    return _sum_by_unit(model, likelihood)


def build_unit_logp(model: pm.Model) -> Variable:
    """Return the joint log density of each unit's readings and aleatory values.

    `model` must satisfy `has_independent_units`.
    """
    unit_rvs = [model[name] for name in model.problem.sampled_names]
    likelihood, *priors = model.logp([model.graphs.observed, *unit_rvs], sum=False)
    return sum(priors, _sum_by_unit(model, likelihood))


def _sum_by_unit(model: pm.Model, by_row: Variable) -> Variable:
    table = model.problem.table
    if table.experiment is None:
        return by_row
    return pt.zeros(table.unit_count)[model.graphs.data.experiment_index].inc(by_row)
