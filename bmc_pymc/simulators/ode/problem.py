"""The arguments of `solve_ode`, validated and arranged as the inputs of `SolveOp`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bmc_pymc.simulators.ode.expression import (
    contains_symbols,
    get_tensor,
    is_traced,
    to_object_array,
)
from bmc_pymc.simulators.ode.refinement import MIN_RELATIVE_TOLERANCE

# An array of floats, an object array of floats and scalar tensors, or a tensor.
type Operand = np.ndarray | Variable


def convert_operand(value: Any, name: str) -> Operand:
    """Return an argument as an `Operand`. Only a traced array of unknown shape stays a tensor."""
    if not contains_symbols(value):
        try:
            return np.asarray(value, dtype=float)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers, but is {value!r}") from error
    if is_traced(value) and None in get_tensor(value).type.shape:
        return get_tensor(value).astype("float64")
    if isinstance(value, list | tuple):
        elements = [convert_operand(element, name) for element in value]
        if any(isinstance(element, Variable) for element in elements):
            return pt.stack(list(map(build_tensor, elements)))
    scalars = to_object_array(value)
    operand = np.empty(scalars.shape, dtype=object)
    for index, scalar in np.ndenumerate(scalars):
        operand[index] = (
            get_tensor(scalar).astype("float64") if is_traced(scalar) else float(scalar)
        )
    return operand


def is_plain(operand: Operand) -> bool:
    return isinstance(operand, np.ndarray) and operand.dtype.kind == "f"


def list_tensors(operand: Operand) -> list[Variable]:
    """Return the tensors in an operand, each once."""
    if isinstance(operand, Variable):
        return [operand]
    scalars = () if is_plain(operand) else operand.flat
    return list(dict.fromkeys(scalar for scalar in scalars if isinstance(scalar, Variable)))


def build_tensor(operand: Operand) -> Variable:
    """Return an operand as one tensor, whose graph does not grow with its plain elements."""
    if isinstance(operand, Variable):
        return operand
    tensors = list_tensors(operand)
    if not tensors:
        return pt.constant(operand.astype(float))
    positions = {tensor: position for position, tensor in enumerate(tensors)}
    indices = np.zeros(operand.shape, dtype=int)
    is_tensor = np.zeros(operand.shape, dtype=bool)
    for index, scalar in np.ndenumerate(operand):
        if isinstance(scalar, Variable):
            indices[index] = positions[scalar]
            is_tensor[index] = True
    if operand.shape == (len(tensors),):
        return pt.stack(tensors)
    numbers = np.where(is_tensor, 0.0, operand).astype(float)
    return pt.switch(is_tensor, pt.stack(tensors)[indices], pt.constant(numbers))


def concatenate_operands(operands: list[Operand], axis: int) -> Operand:
    if len(operands) == 1:
        return operands[0]
    if any(isinstance(operand, Variable) for operand in operands):
        return pt.concatenate(list(map(build_tensor, operands)), axis)
    return np.concatenate(operands, axis)


def get_static_shape(operand: Operand) -> tuple[int | None, ...]:
    return operand.type.shape if isinstance(operand, Variable) else operand.shape


def _add_leading_axes(operand: Operand, ndim: int) -> Operand:
    return operand[(None,) * (ndim - operand.ndim)] if operand.ndim < ndim else operand


def _have_equal_lengths(first: Operand, second: Operand) -> bool:
    """Return False if two operands are known to differ in length."""
    lengths = {get_static_shape(first)[0], get_static_shape(second)[0]}
    return len(lengths - {None}) <= 1


def convert_table(knots: Any, values: Any) -> Operand:
    """Return the arguments `xp` and `fp` of `np.interp` as an operand over (row, 2)."""
    knots = convert_operand(knots, "xp of np.interp")
    values = convert_operand(values, "fp of np.interp")
    is_valid = knots.ndim == values.ndim == 1 and _have_equal_lengths(knots, values)
    if not is_valid or get_static_shape(knots) == (0,):
        raise ValueError(
            "xp and fp of np.interp must be vectors of one length of at least 1, but have the "
            f"shapes {get_static_shape(knots)} and {get_static_shape(values)}"
        )
    if is_plain(knots) and (is_decreasing := knots[1:] < knots[:-1]).any():
        index = is_decreasing.argmax()
        raise ValueError(
            f"xp of np.interp must not decrease, but {knots[index]:g} is followed by "
            f"{knots[index + 1]:g}; sort the table by that column"
        )
    return concatenate_operands([knots[:, None], values[:, None]], axis=1)


@dataclass(frozen=True)
class InitialValueProblem:
    """The arguments of `solve_ode` other than `rhs`. `SolveInputs` describes the operands."""

    start: np.ndarray
    times: Operand
    jumps: Operand
    relative_tolerance: float
    absolute_tolerances: np.ndarray

    @classmethod
    def from_arguments(
        cls, initial_state: Any, times: Any, initial_time: Any, jumps: Any, rtol: Any, atol: Any
    ) -> Self:
        state = _add_leading_axes(convert_operand(initial_state, "initial_state"), 1)
        if state.ndim != 1 or not get_static_shape(state)[0]:
            raise ValueError(
                "initial_state must be a vector with one number for each state, such as "
                f"[dose[0], 0.0], but has the shape {get_static_shape(state)}"
            )
        start_time = convert_operand(initial_time, "initial_time")
        if start_time.ndim:
            raise ValueError(
                f"initial_time must be one number, but has the shape {get_static_shape(start_time)}"
            )
        output_times = _add_leading_axes(convert_operand(times, "times"), 1)
        if output_times.ndim != 1:
            raise ValueError(
                f"times must be a vector, but has the shape {get_static_shape(output_times)}"
            )
        jump_rows = _convert_jumps(jumps, len(state))
        _require_later_times(output_times, start_time, "times")
        if is_plain(jump_rows):
            _require_later_times(jump_rows[:, 0], start_time, "the times of jumps")
        return cls(
            np.concatenate([start_time[None], state]),
            output_times,
            jump_rows,
            _convert_relative_tolerance(rtol),
            _convert_absolute_tolerances(atol, len(state)),
        )

    @property
    def state_count(self) -> int:
        return len(self.start) - 1

    @property
    def is_plain(self) -> bool:
        return is_plain(self.start) and is_plain(self.times) and is_plain(self.jumps)


def _convert_jumps(jumps: Any, state_count: int) -> Operand:
    """Return one row for each jump: its time, followed by its increment."""
    if jumps is None:
        return np.empty((0, 1 + state_count))
    if not isinstance(jumps, list | tuple) or len(jumps) != 2:
        raise TypeError(f"jumps must be a pair (times, increments), but is {jumps!r}")
    times = _add_leading_axes(convert_operand(jumps[0], "the times of jumps"), 1)
    increments = convert_operand(jumps[1], "the increments of jumps")
    shape = get_static_shape(increments)
    if get_static_shape(times) == shape == (0,):
        return np.empty((0, 1 + state_count))
    if increments.ndim == 1 and state_count == 1:
        increments = increments[:, None]
    increments = _add_leading_axes(increments, 2)
    is_valid = (times.ndim, increments.ndim) == (1, 2) and _have_equal_lengths(times, increments)
    if not is_valid or get_static_shape(increments)[1] not in (None, state_count):
        raise ValueError(
            f"the increments of jumps must have one row for each time and one column for each of "
            f"the {state_count} states, but the times have the shape {get_static_shape(times)} "
            f"and the increments {shape}"
        )
    if isinstance(increments, Variable):
        increments = pt.specify_shape(increments, (None, state_count))
    return concatenate_operands([times[:, None], increments], axis=1)


def _require_later_times(times: Operand, initial_time: Operand, name: str) -> None:
    if is_plain(times) and is_plain(initial_time) and (times < initial_time).any():
        raise ValueError(
            f"{name} must not precede initial_time, which is {initial_time:g}, but the earliest "
            f"is {np.nanmin(times):g}; lower initial_time, or limit them with np.maximum"
        )


def _convert_relative_tolerance(rtol: Any) -> float:
    if (
        is_traced(rtol)
        or not isinstance(rtol, Real)
        or not MIN_RELATIVE_TOLERANCE <= float(rtol) < 1
    ):
        raise ValueError(
            f"rtol must be a number of at least {MIN_RELATIVE_TOLERANCE:g} and below 1, "
            f"but is {rtol!r}"
        )
    return float(rtol)


def _convert_absolute_tolerances(atol: Any, state_count: int) -> np.ndarray:
    tolerances = convert_operand(atol, "atol")
    is_valid = is_plain(tolerances) and tolerances.shape in ((), (state_count,))
    if not is_valid or not ((tolerances > 0) & (tolerances < np.inf)).all():
        raise ValueError(
            f"atol must be a positive number, or one for each of the {state_count} states, "
            f"but is {atol!r}"
        )
    return np.full(state_count, tolerances)
