"""The random variable of an aleatory parameter whose population is any PyMC family."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Apply, Variable

from bmc_pymc.backend.pymc_adapter import register_distribution
from bmc_pymc.backend.python_op import PythonOp
from bmc_pymc.declarations.family import Arguments, Family
from bmc_pymc.declarations.marginals import FamilyMarginal
from bmc_pymc.declarations.support import Support

# The inputs of a `_FamilyRV` are a generator, the mean and the sd of the scores, and the arguments.
_FIRST_ARGUMENT_INDEX = 3


class _QuantileOp(PythonOp):
    """Maps a vector of normal scores, and the family's scalar arguments, to values."""

    __props__ = ("family",)

    def __init__(self, family: Family) -> None:
        self.family = family

    def make_node(self, scores: Variable, *arguments: Variable) -> Apply:
        return Apply(self, [scores, *arguments], [scores.type()])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        scores, *arguments = inputs
        marginal = FamilyMarginal(self.family, [np.atleast_1d(value) for value in arguments])
        output_storage[0][0] = marginal.to_values(scores[None])[0]

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return [shapes[0]]


class _FamilyRV(pm.SymbolicRandomVariable):
    """A vector of values of `family`, whose normal scores have a given mean and sd.

    A value's normal score is the standard normal quantile at its CDF. Unless `is_conditional`, the
    mean is 0 and the sd is 1, and the log density is that of `family`.
    """

    default_output = 1
    family: Family
    is_conditional: bool

    def update(self, node: Apply) -> dict[Variable, Variable]:
        """Map the generator to its next state."""
        return {node.inputs[0]: node.outputs[0]}


class _SupportTransform(Transform):
    """The transform between a `_FamilyRV` and the unconstrained value of its `Support`."""

    name = "unconstrained"
    ndim_supp = 0

    def __init__(self, family: Family) -> None:
        self._family = family

    def _build_support(self, inputs: Arguments) -> Support:
        return self._family.build_support(inputs[_FIRST_ARGUMENT_INDEX:])

    def forward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._build_support(inputs).to_unconstrained(value).copy()

    def backward(self, value: Variable, *inputs: Variable) -> Variable:
        return self._build_support(inputs).to_constrained(value).copy()

    def log_jac_det(self, value: Variable, *inputs: Variable) -> Variable:
        return self._build_support(inputs).build_log_slope(value)


def add_family_variable(
    name: str,
    family: Family,
    arguments: Arguments,
    dim: str,
    score_moments: tuple[Variable, Variable] | None,
) -> Variable:
    """Add a vector over `dim` to the model in context, and return it.

    `arguments` are the unknown arguments of `family`. `score_moments` are the mean and the sd of
    the vector's normal scores, conditional on the variables that the model already has. If
    `score_moments` is None, the values are independent draws of `family`.
    """
    model = pm.modelcontext(None)
    score_mean, score_sd = score_moments or (np.float64(0), np.float64(1))
    score_means = pt.zeros((model.dim_lengths[dim],)) + score_mean
    inputs = [pt.random.shared_rng(seed=None), score_means, pt.as_tensor(score_sd), *arguments]
    inner_inputs = [variable.type() for variable in inputs]
    rng, inner_means, inner_sd, *inner_arguments = inner_inputs
    next_rng, scores = pt.random.normal(inner_means, inner_sd, rng=rng, return_next_rng=True)
    values = _QuantileOp(family)(scores, *inner_arguments)
    op = _FamilyRV(inputs=inner_inputs, outputs=[next_rng, values], ndim_supp=0)
    op.family = family
    op.is_conditional = score_moments is not None
    op._print_name = (family.name, f"\\operatorname{{{family.name}}}")
    return model.register_rv(op(*inputs), name, dims=(dim,))


def _build_logp(
    op: _FamilyRV, values: Variable, rng: Variable, mean: Variable, sd: Variable, *arguments: Any
) -> Variable:
    logp = op.family.build_logp(values, arguments)
    if not op.is_conditional:
        return logp
    scores = op.family.build_scores(values, arguments)
    log_density_ratio = (pt.sqr(scores) - pt.sqr((scores - mean) / sd)) / 2 - pt.log(sd)
    return pt.switch(logp > -np.inf, logp + log_density_ratio, -np.inf)


def _build_support_point(
    op: _FamilyRV, rv: Variable, rng: Variable, mean: Variable, sd: Variable, *arguments: Any
) -> Variable:
    center, _ = op.family.build_normal_approximation(arguments)
    return pt.zeros_like(mean) + op.family.build_support(arguments).to_constrained(center)


register_distribution(
    _FamilyRV, _build_logp, _build_support_point, lambda op: _SupportTransform(op.family)
)
