"""The instruction set of a tape.

An instruction is a row `(opcode, a, b)`, where `a` and `b` are the registers of its operands. An
instruction with one operand repeats it. The instruction in row `r` writes the register `r`. All
values are float64, and a truth value is 0.0 or 1.0.

The opcodes are plain integers, which Numba treats as compile-time constants.
"""

FIELD_COUNT = 3

ADD = 0
SUBTRACT = 1
MULTIPLY = 2
DIVIDE = 3
POWER = 4
MAXIMUM = 5
MINIMUM = 6
ARCTAN2 = 7
# `b` if `a` is true, and otherwise -0.0, whose addition changes no number.
MASK = 8

# Functions of one operand.
EXP = 9
EXPM1 = 10
LOG = 11
LOG1P = 12
SQRT = 13
ABS = 14
SIN = 15
COS = 16
TAN = 17
ARCSIN = 18
ARCCOS = 19
TANH = 20
ARCSINH = 21
ERF = 22
ERFC = 23
LOG_GAMMA = 24

# Piecewise constant functions, whose derivatives are 0.
SIGN = 25
FLOOR = 26
LESS = 27
LESS_EQUAL = 28
EQUAL = 29

# The unknown of an implicit equation, which lies between `a` and `b`. The instructions that follow,
# up to the next `ROOT`, compute the equation's residual from it.
UNKNOWN = 30
# The value of the unknown `a` at which the residual `b` is 0, or NaN if there is none.
ROOT = 31
# A register that is loaded with a constant or an input before the tape runs.
LOAD = 32
