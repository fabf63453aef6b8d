"""Translate elementwise Ops and reductions into the interpreter's instructions."""

from functools import partial, reduce
from math import prod

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import toposort

import bmc_pymc.backend.interpreter.opcodes as opcodes
from bmc_pymc.backend.interpreter.program import Program, UnsupportedGraphError, Value, View

# The opcode of each scalar Op. Ops are looked up by their exact type, because a subclass may
# compute something else.
SCALAR_OPCODES: dict[type, int] = {
    ps.Add: opcodes.ADD,
    ps.Sub: opcodes.SUBTRACT,
    ps.Mul: opcodes.MULTIPLY,
    ps.TrueDiv: opcodes.DIVIDE,
    ps.Identity: opcodes.COPY,
    ps.Sqrt: opcodes.SQRT,
    ps.Maximum: opcodes.MAXIMUM,
    ps.Minimum: opcodes.MINIMUM,
    ps.Pow: opcodes.POWER,
    ps.ArcTan2: opcodes.ARCTAN2,
    ps.LT: opcodes.LESS,
    ps.LE: opcodes.LESS_EQUAL,
    ps.GT: opcodes.GREATER,
    ps.GE: opcodes.GREATER_EQUAL,
    ps.EQ: opcodes.EQUAL,
    ps.NEQ: opcodes.NOT_EQUAL,
    ps.IsNan: opcodes.IS_NAN,
    ps.IsInf: opcodes.IS_INF,
    ps.GammaLn: opcodes.LOG_GAMMA,
    ps.Abs: opcodes.ABS,
    ps.Sign: opcodes.SIGN,
    ps.Floor: opcodes.FLOOR,
    ps.Ceil: opcodes.CEIL,
    ps.Exp: opcodes.EXP,
    ps.Expm1: opcodes.EXPM1,
    ps.Log: opcodes.LOG,
    ps.Log1p: opcodes.LOG1P,
    ps.Log2: opcodes.LOG2,
    ps.Log10: opcodes.LOG10,
    ps.Sigmoid: opcodes.SIGMOID,
    ps.Softplus: opcodes.SOFTPLUS,
    ps.Log1mexp: opcodes.LOG1MEXP,
    ps.Sin: opcodes.SIN,
    ps.Cos: opcodes.COS,
    ps.Tan: opcodes.TAN,
    ps.ArcSin: opcodes.ARCSIN,
    ps.ArcCos: opcodes.ARCCOS,
    ps.ArcTan: opcodes.ARCTAN,
    ps.Sinh: opcodes.SINH,
    ps.Cosh: opcodes.COSH,
    ps.Tanh: opcodes.TANH,
    ps.ArcSinh: opcodes.ARCSINH,
    ps.Erf: opcodes.ERF,
    ps.Erfc: opcodes.ERFC,
    ps.Switch: opcodes.SWITCH,
}
# The opcodes of scalar Ops whose output is boolean. On integers, AND and OR are bitwise instead.
_BOOLEAN_OPCODES: dict[type, int] = {
    ps.AND: opcodes.MINIMUM,
    ps.OR: opcodes.MAXIMUM,
    ps.Add: opcodes.MAXIMUM,
}
# The identity element of each scalar Op that can reduce an array.
_REDUCTION_IDENTITIES: dict[type, float] = {
    ps.Add: 0.0,
    ps.Mul: 1.0,
    ps.Maximum: -np.inf,
    ps.Minimum: np.inf,
    ps.AND: 1.0,
    ps.OR: 0.0,
}
# A power of a data column with at least this many elements is computed from the column's
# logarithm, because the interpreter's exponential is several times faster than `pow`.
_MIN_EXPONENTIAL_POWER_SIZE = 256
# A finite substitute for the logarithm of 0, with which 0 to the power 0 is still 1.
_LOG_OF_ZERO = -1e300


def translate_elementwise(program: Program, node: Apply, values: list[Value]) -> list[Value]:
    """Return the outputs of an `Elemwise` node."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    for variable, value in zip(node.inputs, values, strict=True):
        for axis, length in enumerate(value.shape):
            if length != shape[axis] and not variable.type.broadcastable[axis]:
                # PyTensor forbids this, because the gradient would be wrong.
                raise UnsupportedGraphError(f"{node.op} broadcasts an axis of unknown length")
    scalar_op = node.op.scalar_op
    if not isinstance(scalar_op, ps.Composite):
        return [_translate_scalar_op(program, scalar_op, node, values)]
    inner_values = dict(zip(scalar_op.inputs, values, strict=True))
    for inner_node in toposort(scalar_op.outputs):
        operands = [
            np.asarray(variable.data) if isinstance(variable, Constant) else inner_values[variable]
            for variable in inner_node.inputs
        ]
        result = _translate_scalar_op(program, inner_node.op, inner_node, operands)
        inner_values[inner_node.outputs[0]] = result
    return [_broadcast_value(inner_values[output], shape) for output in scalar_op.outputs]


def _broadcast_value(value: Value, shape: tuple[int, ...]) -> Value:
    if isinstance(value, View):
        return View(value.buffer, np.broadcast_to(value.indices, shape))
    return np.broadcast_to(value, shape)


def _is_long_nonnegative_constant(value: Value) -> bool:
    if isinstance(value, View) or value.size < _MIN_EXPONENTIAL_POWER_SIZE:
        return False
    return bool((np.isfinite(value) & ~np.signbit(value)).all())


def _find_opcode(scalar_op: ps.ScalarOp, output_dtype: str) -> int:
    op_type = type(scalar_op)
    if output_dtype == "bool" and op_type in _BOOLEAN_OPCODES:
        return _BOOLEAN_OPCODES[op_type]
    if op_type not in SCALAR_OPCODES:
        raise UnsupportedGraphError(f"there is no instruction for {scalar_op} on {output_dtype}")
    return SCALAR_OPCODES[op_type]


def _translate_scalar_op(
    program: Program, scalar_op: ps.ScalarOp, node: Apply, values: list[Value]
) -> Value:
    """Return the result of `scalar_op` on `values`. `node` supplies the dtypes."""
    emit_opcode = program.emit_elementwise
    op_type = type(scalar_op)
    operand = values[0]
    output_dtype = node.outputs[0].dtype
    if op_type is ps.Second:
        return _broadcast_value(values[1], np.broadcast_shapes(operand.shape, values[1].shape))
    if op_type is ps.Cast and (output_dtype == "float64" or node.inputs[0].dtype == "bool"):
        return operand
    if op_type is ps.Clip:
        # A minimum of a maximum would differ from PyTensor if a bound is NaN or `lower > upper`.
        _, lower, upper = values
        capped = emit_opcode(
            opcodes.SWITCH, emit_opcode(opcodes.GREATER, operand, upper), upper, operand
        )
        return emit_opcode(opcodes.SWITCH, emit_opcode(opcodes.LESS, operand, lower), lower, capped)
    if op_type is ps.Sqr:
        return emit_opcode(opcodes.MULTIPLY, operand, operand)
    if op_type is ps.Neg:
        return emit_opcode(opcodes.MULTIPLY, operand, np.array(-1.0))
    if op_type is ps.Reciprocal:
        return emit_opcode(opcodes.DIVIDE, np.array(1.0), operand)
    if op_type is ps.Invert and output_dtype == "bool":
        return emit_opcode(opcodes.SUBTRACT, np.array(1.0), operand)
    if op_type is ps.Pow and _is_long_nonnegative_constant(operand):
        log_base = np.log(np.asarray(operand, np.float64)).clip(_LOG_OF_ZERO)
        return emit_opcode(opcodes.EXP, emit_opcode(opcodes.MULTIPLY, log_base, values[1]))
    opcode = _find_opcode(scalar_op, output_dtype)
    if op_type in (ps.Add, ps.Mul):
        # Sorting by size combines the scalars with each other before any long array.
        values = sorted(values, key=lambda value: prod(value.shape))
    if op_type in _REDUCTION_IDENTITIES:  # These Ops can have any number of operands.
        return reduce(partial(emit_opcode, opcode), values)
    return emit_opcode(opcode, *values)


def translate_reduction(program: Program, node: Apply, value: View) -> View:
    """Return the output of a `CAReduce` node, as a scatter into an array of the identity."""
    scalar_op = node.op.scalar_op
    if type(scalar_op) not in _REDUCTION_IDENTITIES:
        raise UnsupportedGraphError(f"there is no reduction with {scalar_op}")
    opcode = _find_opcode(scalar_op, node.outputs[0].dtype)
    if isinstance(scalar_op, ps.AND | ps.OR):
        value = program.emit_elementwise(opcodes.NOT_EQUAL, value, np.array(0.0))
    axes = tuple(range(len(value.shape)) if node.op.axis is None else node.op.axis)
    reduced_shape = [1 if axis in axes else length for axis, length in enumerate(value.shape)]
    output_indices = np.arange(prod(reduced_shape)).reshape(reduced_shape)
    initial = np.full(reduced_shape, _REDUCTION_IDENTITIES[type(scalar_op)])
    result = program.emit_scatter(
        opcode, initial, np.broadcast_to(output_indices, value.shape), value
    )
    return View(result.buffer, result.indices.squeeze(axes))
