"""Each assumption that `backend/pymc_adapter.py` makes about PyMC's undocumented API."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.pymc_adapter import (
    PotentialList,
    add_log_likelihood_term,
    contains_random_variables,
    register_distribution,
    remove_latex_representation,
)

PYTHON_MODE = {"mode": "FAST_COMPILE"}


class ConstantRV(pm.SymbolicRandomVariable):
    """Always has the value of its input."""


def create_constant_rv(value):
    placeholder = value.type()
    return ConstantRV(inputs=[placeholder], outputs=[placeholder + 0], ndim_supp=0)(value)


register_distribution(
    ConstantRV,
    build_logp=lambda op, value, center: -((value - center) ** 2),
    build_support_point=lambda op, rv, center: 2 * center,
    build_transform=lambda op: pm.distributions.transforms.log,
    change_size=lambda op, rv, size, expand: create_constant_rv(pt.full(size, rv.owner.inputs[0])),
)


def test_pymc_dispatches_to_a_registered_distribution():
    rv = create_constant_rv(pt.constant(np.float64(3)))
    graphs = [pm.logp(rv, 5.0), support_point(rv), change_dist_size(rv, (2,))]
    assert [value.tolist() for value in evaluate_graphs(graphs)] == [-4, 6, [3, 3]]
    model = pm.Model()
    model.register_rv(rv, "x")
    assert model.rvs_to_transforms[rv] is pm.distributions.transforms.log


def test_random_ancestors_are_detected():
    assert contains_random_variables(pm.Normal.dist() + 1)
    assert contains_random_variables([pt.dscalar(), pm.HalfStudentT.dist(3)])
    assert not contains_random_variables(pt.dscalar() + 1)


def test_only_the_ignored_potential_causes_no_warning():
    with pm.Model() as model:
        model.potentials = PotentialList()
        x = pm.Normal("x")
        model.potentials.ignored_potential = pm.Potential("ignored", -(x**2))
        with warnings.catch_warnings(action="error", category=UserWarning):
            pm.sample_prior_predictive(1, compile_kwargs=PYTHON_MODE)
        pm.Potential("other", -(x**2))
        with pytest.warns(UserWarning, match="Potentials"):
            pm.sample_prior_predictive(1, compile_kwargs=PYTHON_MODE)


def test_latex_representation_is_an_instance_attribute():
    model = pm.Model()
    remove_latex_representation(model)
    assert not hasattr(model, "_repr_latex_")


def test_log_likelihood_term_exists_in_copies_only_and_cancels():
    with pm.Model() as model:
        x = pm.Normal("x")
    add_log_likelihood_term(model, "term", 3 * x)
    assert list(model.named_vars) == ["x"]
    copy = model.copy()
    assert [rv.name for rv in copy.observed_RVs] == ["term"]
    point = {copy.value_vars[0]: np.array(2.0)}
    term, total = evaluate_graphs([copy.logp([copy["term"]]), copy.logp()], point)
    assert term == 6
    assert total == pytest.approx(-2 - np.log(2 * np.pi) / 2)
