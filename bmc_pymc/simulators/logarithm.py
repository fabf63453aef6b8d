"""Expand the logarithm of a simulator's graph, to show in which parameters it is affine."""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.elemwise import DimShuffle


def expand_logarithm(output: Variable) -> Variable:
    """Return `log(output)`, with each provably positive factor as a separate term."""
    if (logarithm := _find_positive_logarithm(output)) is not None:
        return logarithm
    scalar_op = getattr(output.owner and output.owner.op, "scalar_op", None)
    if isinstance(scalar_op, ps.Mul | ps.TrueDiv):
        logarithm, remainder = _split_positive_factors(output)
        return logarithm + pt.log(remainder)
    return pt.log(output)


def _split_positive_factors(variable: Variable) -> tuple[Variable, Variable]:
    """Return `(a, b)` such that `variable = exp(a) * b`, with all positive factors in `a`."""
    if (logarithm := _find_positive_logarithm(variable)) is not None:
        return logarithm, _create_constant(1.0, variable)
    node = variable.owner
    if node is not None and isinstance(node.op, DimShuffle):
        logarithm, remainder = _split_positive_factors(node.inputs[0])
        return node.op(logarithm), node.op(remainder)
    scalar_op = getattr(node and node.op, "scalar_op", None)
    if not isinstance(scalar_op, ps.Mul | ps.TrueDiv):
        return _create_constant(0.0, variable), variable
    logarithms, remainders = zip(*map(_split_positive_factors, node.inputs), strict=True)
    combine_logarithms = pt.add if isinstance(scalar_op, ps.Mul) else pt.sub
    return combine_logarithms(*logarithms), node.op(*remainders)


def _find_positive_logarithm(variable: Variable) -> Variable | None:
    """Return the logarithm of `variable`, or None unless its graph proves it to be positive."""
    if isinstance(variable, Constant):
        return pt.log(variable.astype("float64")) if (variable.data > 0).all() else None
    if (node := variable.owner) is None:
        return None
    scalar_op = getattr(node.op, "scalar_op", None)
    if isinstance(scalar_op, ps.Exp):
        return node.inputs[0]
    if isinstance(scalar_op, ps.Mul | ps.TrueDiv):
        logarithms = [_find_positive_logarithm(factor) for factor in node.inputs]
        if any(logarithm is None for logarithm in logarithms):
            return None
        return pt.add(*logarithms) if isinstance(scalar_op, ps.Mul) else pt.sub(*logarithms)
    if not isinstance(node.op, DimShuffle) and not isinstance(scalar_op, ps.Pow | ps.Sqrt):
        return None
    if (logarithm := _find_positive_logarithm(node.inputs[0])) is None:
        return None
    if isinstance(node.op, DimShuffle):
        return node.op(logarithm)
    return logarithm * node.inputs[1] if isinstance(scalar_op, ps.Pow) else logarithm / 2


def _create_constant(value: float, template: Variable) -> Variable:
    """Return `value` with the number of dimensions of `template`, each of length 1."""
    return pt.constant(value, ndim=template.ndim, dtype="float64")
