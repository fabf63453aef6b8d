"""NumPy's ufuncs as operations on a tape, and the derivatives of those operations.

Every function here takes the tape, followed by indices of its nodes.
"""

import math
from collections.abc import Callable
from functools import partial

from bmc_pymc.simulators.ode.tape import DEPENDS_ON_TIME, Tape

type Builder = Callable[..., int]

# The name in the C library of each ufunc that is a single call of it.
_LIBRARY_NAMES = {
    "power": "pow",
    "float_power": "pow",
    "arctan2": "atan2",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "sqrt", "cbrt")},
}
_ARITHMETIC_NAMES = ("add", "subtract", "multiply", "divide")


def _add_operation(operation: str, tape: Tape, *operands: int) -> int:
    return tape.add_node(operation, *operands)


def _scale_node(factor: float, tape: Tape, x: int) -> int:
    return tape.add_node("multiply", tape.add_constant(factor), x)


def _add_number(number: float, tape: Tape, x: int) -> int:
    return tape.add_node("add", tape.add_constant(number), x)


def _build_negative(tape: Tape, x: int) -> int:
    return _scale_node(-1, tape, x)


def _build_reciprocal(tape: Tape, x: int) -> int:
    return tape.add_node("divide", tape.add_constant(1), x)


def _build_square(tape: Tape, x: int) -> int:
    return tape.add_node("multiply", x, x)


def _build_not(tape: Tape, x: int) -> int:
    return tape.add_node("is_equal", x, tape.add_constant(0))


def _build_truth_value(tape: Tape, x: int) -> int:
    return _build_not(tape, _build_not(tape, x))


def _build_and(tape: Tape, a: int, b: int) -> int:
    return tape.add_node("where", a, _build_truth_value(tape, b), tape.add_constant(0))


def _build_or(tape: Tape, a: int, b: int) -> int:
    return tape.add_node("where", a, tape.add_constant(1), _build_truth_value(tape, b))


def _build_is_nan(tape: Tape, x: int) -> int:
    return _build_not(tape, tape.add_node("is_equal", x, x))


def _build_less(tape: Tape, a: int, b: int) -> int:
    """Return `a < b`, which is a switch unless it is constant during a solve."""
    is_constant = not tape.dependencies[a] | tape.dependencies[b]
    return tape.add_node("is_less" if is_constant else "less", a, b)


def _build_kink_condition(tape: Tape, a: int, b: int) -> int:
    """Return `a < b`, for a function that is continuous where they are equal.

    A kink in time is a switch, so that no step passes over a short pulse. A kink in the state is
    left to the error control, because a state can stay at it, as a stock does at zero.
    """
    is_kink_in_time = tape.dependencies[a] | tape.dependencies[b] == DEPENDS_ON_TIME
    return tape.add_node("less" if is_kink_in_time else "is_less", a, b)


def _build_maximum(tape: Tape, a: int, b: int) -> int:
    selects_b = _build_or(tape, _build_kink_condition(tape, a, b), _build_is_nan(tape, b))
    return tape.add_node("where", selects_b, b, a)


def _build_minimum(tape: Tape, a: int, b: int) -> int:
    selects_b = _build_or(tape, _build_kink_condition(tape, b, a), _build_is_nan(tape, b))
    return tape.add_node("where", selects_b, b, a)


def _build_absolute(tape: Tape, x: int) -> int:
    is_negative = _build_kink_condition(tape, x, tape.add_constant(0))
    return tape.add_node("where", is_negative, _build_negative(tape, x), x)


def _build_sign(tape: Tape, x: int) -> int:
    zero = tape.add_constant(0)
    return tape.add_node("subtract", _build_less(tape, zero, x), _build_less(tape, x, zero))


def _build_heaviside(tape: Tape, x: int, value_at_zero: int) -> int:
    zero = tape.add_constant(0)
    if_not_positive = tape.add_node("where", _build_less(tape, x, zero), zero, value_at_zero)
    return tape.add_node("where", _build_less(tape, zero, x), tape.add_constant(1), if_not_positive)


def _build_floor_divide(tape: Tape, a: int, b: int) -> int:
    return tape.add_node("floor", tape.add_node("divide", a, b))


def _build_remainder(tape: Tape, a: int, b: int) -> int:
    multiple = tape.add_node("multiply", b, _build_floor_divide(tape, a, b))
    return tape.add_node("subtract", a, multiple)


def _build_ceil(tape: Tape, x: int) -> int:
    return _build_negative(tape, tape.add_node("floor", _build_negative(tape, x)))


def _build_expit(tape: Tape, x: int) -> int:
    exponential = tape.add_node("exp", _build_negative(tape, x))
    return _build_reciprocal(tape, _add_number(1, tape, exponential))


def _build_squared_norm(tape: Tape, a: int, b: int) -> int:
    return tape.add_node("add", _build_square(tape, a), _build_square(tape, b))


def _build_logaddexp(tape: Tape, a: int, b: int) -> int:
    distance = _build_absolute(tape, tape.add_node("subtract", a, b))
    correction = tape.add_node("log1p", tape.add_node("exp", _build_negative(tape, distance)))
    return tape.add_node("add", _build_maximum(tape, a, b), correction)


def _build_normal_cdf(tape: Tape, x: int) -> int:
    return _scale_node(0.5, tape, tape.add_node("erfc", _scale_node(-math.sqrt(0.5), tape, x)))


UFUNC_BUILDERS: dict[str, Builder] = {
    **{name: partial(_add_operation, name) for name in (*_ARITHMETIC_NAMES, "floor")},
    **{name: partial(_add_operation, operation) for name, operation in _LIBRARY_NAMES.items()},
    "positive": lambda tape, x: x,
    "conjugate": lambda tape, x: x,
    "negative": _build_negative,
    "reciprocal": _build_reciprocal,
    "square": _build_square,
    "absolute": _build_absolute,
    "fabs": _build_absolute,
    "sign": _build_sign,
    "heaviside": _build_heaviside,
    "maximum": _build_maximum,
    "minimum": _build_minimum,
    "ceil": _build_ceil,
    "floor_divide": _build_floor_divide,
    "remainder": _build_remainder,
    "expit": _build_expit,
    "ndtr": _build_normal_cdf,
    "logaddexp": _build_logaddexp,
    "hypot": lambda tape, a, b: tape.add_node("sqrt", _build_squared_norm(tape, a, b)),
    "exp2": lambda tape, x: tape.add_node("pow", tape.add_constant(2), x),
    "log2": lambda tape, x: _scale_node(1 / math.log(2), tape, tape.add_node("log", x)),
    "log10": lambda tape, x: _scale_node(1 / math.log(10), tape, tape.add_node("log", x)),
    **dict.fromkeys(("deg2rad", "radians"), partial(_scale_node, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), partial(_scale_node, 180 / math.pi)),
    "isnan": _build_is_nan,
    "less": _build_less,
    "greater": lambda tape, a, b: _build_less(tape, b, a),
    "less_equal": lambda tape, a, b: _build_not(tape, _build_less(tape, b, a)),
    "greater_equal": lambda tape, a, b: _build_not(tape, _build_less(tape, a, b)),
    "equal": partial(_add_operation, "is_equal"),
    "not_equal": lambda tape, a, b: _build_not(tape, tape.add_node("is_equal", a, b)),
    # The state is real, so a bitwise operation is valid only on truth values.
    **dict.fromkeys(("logical_and", "bitwise_and"), _build_and),
    **dict.fromkeys(("logical_or", "bitwise_or"), _build_or),
    **dict.fromkeys(("logical_not", "invert"), _build_not),
}


def build_integer_power(tape: Tape, base: int, exponent: int) -> int:
    """Return `base ** exponent` by repeated multiplication."""
    if exponent < 0:
        return _build_reciprocal(tape, build_integer_power(tape, base, -exponent))
    if exponent <= 1:
        return base if exponent else tape.add_constant(1)
    square = _build_square(tape, build_integer_power(tape, base, exponent // 2))
    return tape.add_node("multiply", square, base) if exponent % 2 else square


def build_interpolation(tape: Tape, x: int, table_index: int) -> int:
    """Return `np.interp` at `x` of a table. Beyond the table, both ends of the segment coincide."""
    segment = tape.add_node("segment", x, attribute=table_index)
    left_knot, left_value, right_knot, right_value = (
        tape.add_node("table", segment, attribute=(table_index, side, column))
        for side in (0, 1)
        for column in (0, 1)
    )
    rise = tape.add_node("subtract", right_value, left_value)
    slope = tape.add_node("divide", rise, tape.add_node("subtract", right_knot, left_knot))
    change = tape.add_node("multiply", slope, tape.add_node("subtract", x, left_knot))
    is_inside = tape.add_node("is_less", left_knot, right_knot)
    return tape.add_node("where", is_inside, tape.add_node("add", left_value, change), left_value)


def _differentiate_power(tape: Tape, result: int, base: int, exponent: int) -> tuple[int, int]:
    away_from_zero = tape.add_node("divide", tape.add_node("multiply", exponent, result), base)
    at_zero = tape.add_node("is_equal", exponent, tape.add_constant(1))
    return (
        tape.add_node("where", base, away_from_zero, at_zero),
        tape.add_node("multiply", result, tape.add_node("log", base)),
    )


def _differentiate_divide(tape: Tape, result: int, a: int, b: int) -> tuple[int, int]:
    reciprocal = _build_reciprocal(tape, b)
    return reciprocal, _build_negative(tape, tape.add_node("multiply", result, reciprocal))


def _differentiate_atan2(tape: Tape, result: int, y: int, x: int) -> tuple[int, int]:
    squared_norm = _build_squared_norm(tape, y, x)
    return (
        tape.add_node("divide", x, squared_norm),
        tape.add_node("divide", _build_negative(tape, y), squared_norm),
    )


def _build_quadratic(constant: float, factor: float, tape: Tape, x: int) -> int:
    """Return `constant + factor * x**2`."""
    return _add_number(constant, tape, _scale_node(factor, tape, _build_square(tape, x)))


def _build_inverse_root(constant: float, factor: float, tape: Tape, x: int) -> int:
    """Return `(constant + factor * x**2) ** -0.5`."""
    quadratic = _build_quadratic(constant, factor, tape, x)
    return _build_reciprocal(tape, tape.add_node("sqrt", quadratic))


def _build_erf_slope(tape: Tape, x: int) -> int:
    exponential = tape.add_node("exp", _build_negative(tape, _build_square(tape, x)))
    return _scale_node(2 / math.sqrt(math.pi), tape, exponential)


# The derivative of each function of one operand `x`, whose value is `y`.
_UNARY_DERIVATIVES: dict[str, Builder] = {
    "exp": lambda tape, y, x: y,
    "expm1": lambda tape, y, x: _add_number(1, tape, y),
    "log": lambda tape, y, x: _build_reciprocal(tape, x),
    "log1p": lambda tape, y, x: _build_reciprocal(tape, _add_number(1, tape, x)),
    "sqrt": lambda tape, y, x: _build_reciprocal(tape, _scale_node(2, tape, y)),
    "cbrt": lambda tape, y, x: _build_reciprocal(tape, _build_quadratic(0, 3, tape, y)),
    "sin": lambda tape, y, x: tape.add_node("cos", x),
    "cos": lambda tape, y, x: _build_negative(tape, tape.add_node("sin", x)),
    "tan": lambda tape, y, x: _build_quadratic(1, 1, tape, y),
    "sinh": lambda tape, y, x: tape.add_node("cosh", x),
    "cosh": lambda tape, y, x: tape.add_node("sinh", x),
    "tanh": lambda tape, y, x: _build_quadratic(1, -1, tape, y),
    "asin": lambda tape, y, x: _build_inverse_root(1, -1, tape, x),
    "acos": lambda tape, y, x: _build_negative(tape, _build_inverse_root(1, -1, tape, x)),
    "atan": lambda tape, y, x: _build_reciprocal(tape, _build_quadratic(1, 1, tape, x)),
    "asinh": lambda tape, y, x: _build_inverse_root(1, 1, tape, x),
    "acosh": lambda tape, y, x: _build_inverse_root(-1, 1, tape, x),
    "atanh": lambda tape, y, x: _build_reciprocal(tape, _build_quadratic(1, -1, tape, x)),
    "erf": lambda tape, y, x: _build_erf_slope(tape, x),
    "erfc": lambda tape, y, x: _build_negative(tape, _build_erf_slope(tape, x)),
}
# The partial derivatives of each function of two operands `a` and `b`, whose value is `y`.
_BINARY_DERIVATIVES: dict[str, Callable[..., tuple[int, int]]] = {
    "add": lambda tape, y, a, b: (tape.add_constant(1), tape.add_constant(1)),
    "subtract": lambda tape, y, a, b: (tape.add_constant(1), tape.add_constant(-1)),
    "multiply": lambda tape, y, a, b: (b, a),
    "divide": _differentiate_divide,
    "pow": _differentiate_power,
    "atan2": _differentiate_atan2,
}


def build_partial_derivatives(tape: Tape, index: int) -> dict[int, int]:
    """Return the node of each partial derivative of node `index`, by the operand's position.

    The result is empty for a piecewise constant operation, and for `where`.
    """
    operation, operands, _ = tape.nodes[index]
    if operation in _UNARY_DERIVATIVES:
        return {0: _UNARY_DERIVATIVES[operation](tape, index, *operands)}
    if operation in _BINARY_DERIVATIVES:
        return dict(enumerate(_BINARY_DERIVATIVES[operation](tape, index, *operands)))
    return {}
