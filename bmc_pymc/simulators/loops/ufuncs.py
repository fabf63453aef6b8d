"""The instructions that compute each ufunc on a tape."""

import math
from collections.abc import Callable

import bmc_pymc.backend.tape.opcodes as opcodes
from bmc_pymc.backend.tape.builder import Registers

# `TapeBuilder.emit_instruction`, to which a float is a constant operand.
type Emitter = Callable[..., Registers]

_OPCODES = {
    "add": opcodes.ADD,
    "subtract": opcodes.SUBTRACT,
    "multiply": opcodes.MULTIPLY,
    "divide": opcodes.DIVIDE,
    "power": opcodes.POWER,
    "float_power": opcodes.POWER,
    "maximum": opcodes.MAXIMUM,
    "minimum": opcodes.MINIMUM,
    "arctan2": opcodes.ARCTAN2,
    "exp": opcodes.EXP,
    "expm1": opcodes.EXPM1,
    "log": opcodes.LOG,
    "log1p": opcodes.LOG1P,
    "sqrt": opcodes.SQRT,
    "absolute": opcodes.ABS,
    "fabs": opcodes.ABS,
    "sin": opcodes.SIN,
    "cos": opcodes.COS,
    "tan": opcodes.TAN,
    "arcsin": opcodes.ARCSIN,
    "arccos": opcodes.ARCCOS,
    "tanh": opcodes.TANH,
    "arcsinh": opcodes.ARCSINH,
    "erf": opcodes.ERF,
    "erfc": opcodes.ERFC,
    "gammaln": opcodes.LOG_GAMMA,
    "sign": opcodes.SIGN,
    "floor": opcodes.FLOOR,
    "less": opcodes.LESS,
    "less_equal": opcodes.LESS_EQUAL,
    "equal": opcodes.EQUAL,
}
# The ufuncs that multiply their argument by a constant.
_FACTORS = {
    "positive": 1.0,
    "negative": -1.0,
    "deg2rad": math.pi / 180,
    "radians": math.pi / 180,
    "rad2deg": 180 / math.pi,
    "degrees": 180 / math.pi,
}
# For each ufunc that acts as a logical one on booleans, the name of that logical ufunc.
_BOOLEAN_EQUIVALENTS = {
    "add": "logical_or",
    "bitwise_or": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_xor": "not_equal",
    "invert": "logical_not",
}


def _emit_not(emit: Emitter, x: Registers) -> Registers:
    return emit(opcodes.EQUAL, x, 0.0)


def _emit_and(emit: Emitter, x: Registers, y: Registers) -> Registers:
    return _emit_not(emit, emit(opcodes.MAXIMUM, _emit_not(emit, x), _emit_not(emit, y)))


def _emit_or(emit: Emitter, x: Registers, y: Registers) -> Registers:
    return _emit_not(emit, emit(opcodes.MINIMUM, _emit_not(emit, x), _emit_not(emit, y)))


def emit_selection(
    emit: Emitter, condition: Registers, if_true: Registers | float, if_false: Registers | float
) -> Registers:
    """Return the registers of `np.where(condition, if_true, if_false)`."""
    first_term = emit(opcodes.MASK, condition, if_true)
    second_term = emit(opcodes.MASK, _emit_not(emit, condition), if_false)
    return emit(opcodes.ADD, first_term, second_term)


def _emit_negative(emit: Emitter, x: Registers) -> Registers:
    return emit(opcodes.MULTIPLY, x, -1.0)


def _emit_square(emit: Emitter, x: Registers) -> Registers:
    return emit(opcodes.MULTIPLY, x, x)


def _emit_hyperbolic(emit: Emitter, x: Registers, is_sine: bool) -> Registers:
    """Return sinh or cosh. `expm1` keeps the precision of sinh near 0."""
    exponential = opcodes.EXPM1 if is_sine else opcodes.EXP
    terms = [emit(exponential, x), emit(exponential, _emit_negative(emit, x))]
    return emit(opcodes.MULTIPLY, emit(opcodes.SUBTRACT if is_sine else opcodes.ADD, *terms), 0.5)


def _emit_arccosh(emit: Emitter, x: Registers) -> Registers:
    first_root = emit(opcodes.SQRT, emit(opcodes.SUBTRACT, x, 1.0))
    second_root = emit(opcodes.SQRT, emit(opcodes.ADD, x, 1.0))
    return emit(opcodes.ARCSINH, emit(opcodes.MULTIPLY, first_root, second_root))


def _emit_arctanh(emit: Emitter, x: Registers) -> Registers:
    logarithms = [emit(opcodes.LOG1P, x), emit(opcodes.LOG1P, _emit_negative(emit, x))]
    return emit(opcodes.MULTIPLY, emit(opcodes.SUBTRACT, *logarithms), 0.5)


def _emit_cbrt(emit: Emitter, x: Registers) -> Registers:
    magnitude = emit(opcodes.POWER, emit(opcodes.ABS, x), 1 / 3)
    return emit(opcodes.MULTIPLY, emit(opcodes.SIGN, x), magnitude)


def _emit_hypot(emit: Emitter, x: Registers, y: Registers) -> Registers:
    return emit(opcodes.SQRT, emit(opcodes.ADD, _emit_square(emit, x), _emit_square(emit, y)))


def _emit_expit(emit: Emitter, x: Registers) -> Registers:
    denominator = emit(opcodes.ADD, emit(opcodes.EXP, _emit_negative(emit, x)), 1.0)
    return emit(opcodes.DIVIDE, 1.0, denominator)


def _emit_logaddexp(emit: Emitter, x: Registers, y: Registers) -> Registers:
    """Return `log(exp(x) + exp(y))`, with one comparison so that the gradient is right at a tie."""
    is_ascending = emit(opcodes.LESS, x, y)
    larger = emit_selection(emit, is_ascending, y, x)
    smaller = emit_selection(emit, is_ascending, x, y)
    ratio = emit(opcodes.EXP, emit(opcodes.SUBTRACT, smaller, larger))
    return emit(opcodes.ADD, larger, emit(opcodes.LOG1P, ratio))


def _emit_heaviside(emit: Emitter, x: Registers, value_at_zero: Registers) -> Registers:
    step = emit(opcodes.MAXIMUM, emit(opcodes.SIGN, x), 0.0)
    return emit_selection(emit, x, step, value_at_zero)


def _emit_ndtr(emit: Emitter, x: Registers) -> Registers:
    doubled = emit(opcodes.ERFC, emit(opcodes.DIVIDE, x, -math.sqrt(2)))
    return emit(opcodes.MULTIPLY, doubled, 0.5)


_COMPOSITE_UFUNCS: dict[str, Callable[..., Registers]] = {
    "square": _emit_square,
    "reciprocal": lambda emit, x: emit(opcodes.DIVIDE, 1.0, x),
    "cbrt": _emit_cbrt,
    "hypot": _emit_hypot,
    "exp2": lambda emit, x: emit(opcodes.POWER, 2.0, x),
    "log2": lambda emit, x: emit(opcodes.DIVIDE, emit(opcodes.LOG, x), math.log(2)),
    "log10": lambda emit, x: emit(opcodes.DIVIDE, emit(opcodes.LOG, x), math.log(10)),
    "logaddexp": _emit_logaddexp,
    "arctan": lambda emit, x: emit(opcodes.ARCTAN2, x, 1.0),
    "sinh": lambda emit, x: _emit_hyperbolic(emit, x, is_sine=True),
    "cosh": lambda emit, x: _emit_hyperbolic(emit, x, is_sine=False),
    "arccosh": _emit_arccosh,
    "arctanh": _emit_arctanh,
    "expit": _emit_expit,
    "ndtr": _emit_ndtr,
    "heaviside": _emit_heaviside,
    "ceil": lambda emit, x: _emit_negative(emit, emit(opcodes.FLOOR, _emit_negative(emit, x))),
    "greater": lambda emit, x, y: emit(opcodes.LESS, y, x),
    "greater_equal": lambda emit, x, y: emit(opcodes.LESS_EQUAL, y, x),
    "not_equal": lambda emit, x, y: _emit_not(emit, emit(opcodes.EQUAL, x, y)),
    "isnan": lambda emit, x: _emit_not(emit, emit(opcodes.EQUAL, x, x)),
    "isinf": lambda emit, x: emit(opcodes.EQUAL, emit(opcodes.ABS, x), math.inf),
    "isfinite": lambda emit, x: emit(opcodes.LESS, emit(opcodes.ABS, x), math.inf),
    "logical_not": _emit_not,
    "logical_and": _emit_and,
    "logical_or": _emit_or,
}


def emit_ufunc(
    emit: Emitter, name: str, operands: list[Registers], is_boolean: bool
) -> Registers | None:
    """Return the registers of the result of the ufunc `name`, or None if a tape lacks that ufunc.

    `is_boolean` is whether NumPy gives the result a boolean dtype.
    """
    if is_boolean:
        name = _BOOLEAN_EQUIVALENTS.get(name, name)
    if name in _OPCODES:
        return emit(_OPCODES[name], *operands)
    if name in _FACTORS:
        return emit(opcodes.MULTIPLY, *operands, _FACTORS[name])
    if name in _COMPOSITE_UFUNCS:
        return _COMPOSITE_UFUNCS[name](emit, *operands)
    return None
