"""Translate a tape into LLVM IR, with forward-mode derivatives in the lanes of a vector.

`layout` describes the functions that the IR defines. No `fastmath` flag is set, so a value is the
same with and without its tangents.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import bmc_pymc.simulators.ode.layout as layout
from bmc_pymc.simulators.ode.fused_step import build_fused_step, is_worth_fusing
from bmc_pymc.simulators.ode.operations import build_partial_derivatives
from bmc_pymc.simulators.ode.switches import Switches
from bmc_pymc.simulators.ode.tape import OdeSystem, Tape

# The function that returns the address of the system's header.
HEADER_FUNCTION_NAME = "get_header"

_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_PREDICATES = {"less": "olt", "is_less": "olt", "is_equal": "oeq"}
_INTRINSICS = {"sqrt": "llvm.sqrt.f64", "floor": "llvm.floor.f64"}
# The operations whose partial derivatives are finite wherever their operands are.
_POLYNOMIAL_OPERATIONS = ("add", "subtract", "multiply")
_ZERO_VECTOR = "zeroinitializer"
# Binary search for the number of knots in rows `start` to `stop` of a table that are at most `x`.
_COUNT_KNOTS_SOURCE = """
define internal double @count_knots(ptr %table, i64 %start, i64 %stop, double %x) {
entry:
  br label %test
test:
  %low = phi i64 [%start, %entry], [%next_low, %bisect]
  %high = phi i64 [%stop, %entry], [%next_high, %bisect]
  %is_open = icmp slt i64 %low, %high
  br i1 %is_open, label %bisect, label %exit
bisect:
  %sum = add i64 %low, %high
  %middle = lshr i64 %sum, 1
  %pointer = getelementptr [2 x double], ptr %table, i64 %middle
  %knot = load double, ptr %pointer
  %is_counted = fcmp ole double %knot, %x
  %above = add i64 %middle, 1
  %next_low = select i1 %is_counted, i64 %above, i64 %low
  %next_high = select i1 %is_counted, i64 %high, i64 %middle
  br label %test
exit:
  %count = sub i64 %low, %start
  %result = sitofp i64 %count to double
  ret double %result
}
"""


class _Seed(Enum):
    """The inputs that have tangents, in addition to the state."""

    NONE = auto()
    TIME = auto()
    PARAMETERS = auto()


@dataclass(frozen=True)
class _Function:
    """A function to generate.

    `outputs` maps the index of each output entry to the node that is written there. `stored_modes`
    maps each switch whose mode is read from the context, and not computed, to that mode's index.
    """

    outputs: Mapping[int, int]
    stored_modes: Mapping[int, int]
    width: int = 1
    seed: _Seed = _Seed.NONE


def generate_module(system: OdeSystem) -> str:
    """Return the IR of the system's functions and of its header."""
    tape = Tape(system.nodes)
    switches = Switches.from_tape(tape, system.slopes)
    modes = {node: index for index, node in enumerate(switches.nodes)}
    slopes = dict(enumerate(system.slopes))
    mode_outputs = dict(enumerate([*switches.nodes, switches.next_knot]))
    functions = {
        layout.SLOPE_FUNCTION: _Function(slopes, modes),
        layout.JACOBIAN_FUNCTION: _Function(slopes, modes, layout.JACOBIAN_WIDTH),
        layout.MODE_FUNCTION: _Function(mode_outputs, {}),
    }
    if system.width > 1:
        arguments = dict(enumerate([*switches.event_arguments, switches.next_knot]))
        functions |= {
            layout.SLOPE_TANGENT_FUNCTION: _Function(slopes, modes, system.width, _Seed.PARAMETERS),
            layout.EVENT_TANGENT_FUNCTION: _Function(
                arguments, modes, system.width, _Seed.PARAMETERS
            ),
            layout.EVENT_RATE_FUNCTION: _Function(
                arguments, modes, layout.JACOBIAN_WIDTH, _Seed.TIME
            ),
        }
    for field, width in [(layout.STEP_FUNCTION, 1), (layout.STEP_TANGENT_FUNCTION, system.width)]:
        is_needed = not switches.is_linear and (width > 1 or field == layout.STEP_FUNCTION)
        if is_needed and is_worth_fusing(tape, system.slopes, width):
            outputs = build_fused_step(tape, system.slopes, modes, width)
            functions[field] = _Function(outputs, modes, width, _Seed.PARAMETERS)
    header: dict[int, int | str] = {
        layout.MODE_COUNT: len(switches.nodes),
        layout.EVENT_COUNT: len(switches.event_arguments),
        layout.HAS_NONMONOTONIC_EVENTS: int(switches.has_nonmonotonic_events),
        layout.HAS_EVENTS_ON_TIME_TABLES: int(switches.has_events_on_time_tables),
        layout.IS_LINEAR: int(switches.is_linear),
        layout.IS_TIME_DEPENDENT: int(switches.is_time_dependent),
    }
    definitions = []
    declarations: set[str] = set()
    for field, function in functions.items():
        name = f"@function_{field}"
        writer = _FunctionWriter(system, tape, function)
        definitions.append(writer.write_function(name))
        declarations |= writer.declarations
        header[field] = f"ptrtoint (ptr {name} to i64)"
    fields = [f"i64 {header.get(field, 0)}" for field in range(layout.HEADER_FIELD_COUNT)]
    return "\n".join(
        [
            *sorted(declarations),
            _COUNT_KNOTS_SOURCE,
            *definitions,
            f"@header = internal constant [{len(fields)} x i64] [{', '.join(fields)}]",
            f"define i64 @{HEADER_FUNCTION_NAME}() {{ ret i64 ptrtoint (ptr @header to i64) }}",
        ]
    )


def _format_number(value: float) -> str:
    """Return a float64 as the hexadecimal literal that LLVM reads exactly."""
    return f"0x{struct.pack('>d', value).hex()}"


class _FunctionWriter:
    """Writes one function. A value or a tangent is the text of an IR operand."""

    def __init__(self, system: OdeSystem, tape: Tape, function: _Function) -> None:
        self.declarations: set[str] = set()
        self._system = system
        self._tape = tape
        self._function = function
        self._vector_type = f"<{function.width} x double>"
        # The register of each instruction. Inputs are read before any store, so loads are reusable.
        self._registers: dict[str, str] = {}
        self._values: dict[int, str] = {}
        # A node without an entry has a tangent of zero.
        self._tangents: dict[int, str] = {}

    def write_function(self, name: str) -> str:
        function = self._function
        for index in self._tape.find_ancestors(function.outputs.values(), function.stored_modes):
            self._get_value(index)
            if function.width > 1 and (tangent := self._emit_tangent(index)):
                self._tangents[index] = tangent
        stores = [self._format_store(*entry) for entry in function.outputs.items()]
        lines = [f"{register} = {instruction}" for instruction, register in self._registers.items()]
        body = "\n  ".join([*lines, *stores, "ret i64 0"])
        return f"define internal i64 {name}(ptr %context, ptr %state, ptr %out) {{\n  {body}\n}}"

    def _format_store(self, position: int, index: int) -> str:
        width = self._function.width
        pointer = self._emit_instruction(f"getelementptr double, ptr %out, i64 {position * width}")
        return f"store {self._vector_type} {self._emit_lanes(index)}, ptr {pointer}, align 8"

    def _emit_lanes(self, index: int) -> str:
        """Emit the vector that holds a node's value and its tangents."""
        tangent = self._tangents.get(index, _ZERO_VECTOR)
        return self._emit_instruction(
            f"insertelement {self._vector_type} {tangent}, double {self._values[index]}, i32 0"
        )

    def _emit_combination(self, index: int) -> str:
        """Emit the lanes of a `combination`, which is linear and so treats all lanes alike."""
        _, (step, base, *stages), weights = self._tape.nodes[index]
        vector_type = self._vector_type
        name = f"llvm.fmuladd.v{self._function.width}f64"

        def emit_multiply_add(factor: str, vector: str, addend: str) -> str:
            operands = (self._emit_broadcast(factor), vector, addend)
            return self._emit_call(name, vector_type, *((vector_type, x) for x in operands))

        total = _ZERO_VECTOR
        for weight, stage in zip(weights, stages, strict=True):
            if weight:
                total = emit_multiply_add(_format_number(weight), self._emit_lanes(stage), total)
        return emit_multiply_add(self._values[step], total, self._emit_lanes(base))

    def _emit_instruction(self, instruction: str) -> str:
        return self._registers.setdefault(instruction, f"%r{len(self._registers)}")

    def _emit_call(self, name: str, result_type: str, *arguments: tuple[str, str]) -> str:
        """Emit a call of an external function, whose `arguments` are pairs of type and value."""
        types = ", ".join(argument_type for argument_type, _ in arguments)
        self.declarations.add(f"declare {result_type} @{name}({types})")
        argument_text = ", ".join(map(" ".join, arguments))
        return self._emit_instruction(f"call {result_type} @{name}({argument_text})")

    def _emit_load(self, value_type: str, pointer: str, index: int | str, stride: int = 1) -> str:
        """Emit a load at `index` of an array whose entries are `stride` fields of 8 bytes."""
        entry = self._emit_instruction(
            f"getelementptr [{stride} x i64], ptr {pointer}, i64 {index}"
        )
        return self._emit_instruction(f"load {value_type}, ptr {entry}, align 8")

    def _emit_context_pointer(self, field: int) -> str:
        return self._emit_load("ptr", "%context", field)

    def _emit_table_bounds(self, table_index: int) -> tuple[str, str]:
        bounds = self._emit_context_pointer(layout.TABLE_BOUNDS)
        start = self._emit_load("i64", bounds, table_index)
        return start, self._emit_load("i64", bounds, table_index + 1)

    def _emit_table_position(self, index: int) -> str:
        """Emit the position in the flattened tables of the entry that node `index` reads."""
        _, (segment,), (table_index, side, column) = self._tape.nodes[index]
        start, stop = self._emit_table_bounds(table_index)
        knot_count = self._emit_instruction(f"fptosi double {self._get_value(segment)} to i64")
        right_row = self._emit_instruction(f"add i64 {start}, {knot_count}")
        row = self._emit_instruction(f"add i64 {right_row}, {side - 1}")
        last_row = self._emit_instruction(f"sub i64 {stop}, 1")
        row = self._emit_call("llvm.smax.i64", "i64", ("i64", row), ("i64", start))
        row = self._emit_call("llvm.smin.i64", "i64", ("i64", row), ("i64", last_row))
        row_position = self._emit_instruction(f"mul i64 {row}, 2")
        return self._emit_instruction(f"add i64 {row_position}, {column}")

    def _emit_condition(self, index: int) -> str:
        return self._emit_instruction(f"fcmp une double {self._get_value(index)}, 0.0")

    def _get_value(self, index: int) -> str:
        if index not in self._values:
            self._values[index] = self._emit_value(index)
        return self._values[index]

    def _emit_value(self, index: int) -> str:
        if index in self._function.stored_modes:
            modes = self._emit_context_pointer(layout.MODES)
            return self._emit_load("double", modes, self._function.stored_modes[index])
        operation, operands, attribute = self._tape.nodes[index]
        values = [self._get_value(operand) for operand in operands]
        match operation:
            case "constant":
                return _format_number(attribute)
            case "time":
                return self._emit_load("double", "%context", layout.TIME)
            case "step":
                return self._emit_load("double", "%context", layout.STEP)
            case "combination":
                lanes = self._emit_combination(index)
                return self._emit_instruction(f"extractelement {self._vector_type} {lanes}, i32 0")
            case "state":
                return self._emit_load("double", "%state", attribute, self._function.width)
            case "coefficient":
                coefficients = self._emit_context_pointer(layout.COEFFICIENTS)
                return self._emit_load("double", coefficients, attribute)
            case "table":
                tables = self._emit_context_pointer(layout.TABLES)
                return self._emit_load("double", tables, self._emit_table_position(index))
            case "segment":
                tables = self._emit_context_pointer(layout.TABLES)
                start, stop = self._emit_table_bounds(attribute)
                arguments = f"ptr {tables}, i64 {start}, i64 {stop}, double {values[0]}"
                return self._emit_instruction(f"call double @count_knots({arguments})")
            case "where":
                condition = self._emit_condition(operands[0])
                return self._emit_instruction(
                    f"select i1 {condition}, double {values[1]}, double {values[2]}"
                )
        if operation in _INSTRUCTIONS:
            return self._emit_instruction(f"{_INSTRUCTIONS[operation]} double {', '.join(values)}")
        if operation in _PREDICATES:
            is_true = self._emit_instruction(
                f"fcmp {_PREDICATES[operation]} double {', '.join(values)}"
            )
            return self._emit_instruction(f"uitofp i1 {is_true} to double")
        name = _INTRINSICS.get(operation, operation)
        return self._emit_call(name, "double", *(("double", value) for value in values))

    def _emit_broadcast(self, value: str) -> str:
        vector_type = self._vector_type
        first = self._emit_instruction(f"insertelement {vector_type} poison, double {value}, i32 0")
        mask = f"<{self._function.width} x i32> {_ZERO_VECTOR}"
        return self._emit_instruction(
            f"shufflevector {vector_type} {first}, {vector_type} poison, {mask}"
        )

    def _emit_finite_part(self, tangent: str) -> str:
        """Emit `tangent` with 0 in each lane that is not finite.

        Such lanes arise where an operand is stationary at a singular point, as a concentration of 0
        under a square root is until the first dose.
        """
        vector_type = self._vector_type
        difference = self._emit_instruction(f"fsub {vector_type} {tangent}, {tangent}")
        is_finite = self._emit_instruction(f"fcmp ord {vector_type} {difference}, {_ZERO_VECTOR}")
        mask = f"<{self._function.width} x i1> {is_finite}"
        return self._emit_instruction(
            f"select {mask}, {vector_type} {tangent}, {vector_type} {_ZERO_VECTOR}"
        )

    def _emit_input_tangent(self, index: int) -> str | None:
        """Emit the tangent of a node that is an input of the function, unless it is zero."""
        operation, _, attribute = self._tape.nodes[index]
        width = self._function.width
        seed = self._function.seed
        if operation == "state":
            return self._emit_load(self._vector_type, "%state", attribute, width)
        if operation == "time" and seed is _Seed.TIME:
            return self._emit_broadcast("1.0")
        if seed is not _Seed.PARAMETERS:
            return None
        if operation == "coefficient" and attribute in self._system.active_coefficients:
            tangents = self._emit_context_pointer(layout.COEFFICIENT_TANGENTS)
            return self._emit_load(self._vector_type, tangents, attribute, width)
        if operation == "table" and self._system.has_table_tangents:
            tangents = self._emit_context_pointer(layout.TABLE_TANGENTS)
            position = self._emit_table_position(index)
            return self._emit_load(self._vector_type, tangents, position, width)
        return None

    def _emit_tangent(self, index: int) -> str | None:
        """Emit the tangent of a node by the chain rule, unless it is zero."""
        operation, operands, _ = self._tape.nodes[index]
        vector_type = self._vector_type
        if operation == "combination":
            return self._emit_combination(index)
        if self._tangents.keys().isdisjoint(operands):
            return self._emit_input_tangent(index)
        if operation == "where":
            if_true, if_false = (self._tangents.get(x, _ZERO_VECTOR) for x in operands[1:])
            condition = self._emit_condition(operands[0])
            return self._emit_instruction(
                f"select i1 {condition}, {vector_type} {if_true}, {vector_type} {if_false}"
            )
        total = None
        for position, derivative in build_partial_derivatives(self._tape, index).items():
            if (tangent := self._tangents.get(operands[position])) is None:
                continue
            factor = self._emit_broadcast(self._get_value(derivative))
            term = self._emit_instruction(f"fmul {vector_type} {factor}, {tangent}")
            if operation not in _POLYNOMIAL_OPERATIONS:
                term = self._emit_finite_part(term)
            total = self._emit_instruction(f"fadd {vector_type} {total}, {term}") if total else term
        return total
