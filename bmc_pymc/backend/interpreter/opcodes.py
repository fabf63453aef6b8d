"""The instruction set of the interpreter.

An instruction is a row of int64 fields:

    opcode, count, out, a, a_stride, b, b_stride, c, c_stride

It sets `count` elements of `out` from the operands `a`, `b` and `c`. A positive operand is the
address of a constant array. Any other is a byte offset from the end of the call's scratch buffer.
A stride is 1, or 0 to broadcast one value. All values are float64.

The opcodes are plain integers, which Numba treats as compile-time constants.
"""

FIELD_COUNT = 9

# Elementwise operations with a SIMD loop of their own.
ADD = 0
SUBTRACT = 1
MULTIPLY = 2
DIVIDE = 3
COPY = 4
SQRT = 5

# Other elementwise operations of one or two operands. A truth value is 0.0 or 1.0.
MAXIMUM = 6
MINIMUM = 7
POWER = 8
ARCTAN2 = 9
LESS = 10
LESS_EQUAL = 11
GREATER = 12
GREATER_EQUAL = 13
EQUAL = 14
NOT_EQUAL = 15
ABS = 16
SIGN = 17
FLOOR = 18
CEIL = 19
IS_NAN = 20
IS_INF = 21
EXP = 22
EXPM1 = 23
LOG = 24
LOG1P = 25
LOG2 = 26
LOG10 = 27
SIGMOID = 28
SOFTPLUS = 29
LOG1MEXP = 30
SIN = 31
COS = 32
TAN = 33
ARCSIN = 34
ARCCOS = 35
ARCTAN = 36
SINH = 37
COSH = 38
TANH = 39
ARCSINH = 40
ERF = 41
ERFC = 42
LOG_GAMMA = 43

# `out[i] = b[i] if a[i] else c[i]`. Every opcode smaller than this is elementwise.
SWITCH = 44

# `out[i] = a[b[i]]`, where `b` is an array of uint32 indices.
GATHER = 45

# `out[b[i]] = combine(a[i], out[b[i]])`. The field `b_stride` holds the opcode of `combine`.
SCATTER = 46

# `out[start:stop] = a[index]` for each of `count` rows (index, start, stop) of `b`.
GATHER_RUNS = 47

# `out[index] += a[start:stop].sum()` for each of `count` rows (index, start, stop) of `b`.
SCATTER_ADD_RUNS = 48

# Calls the kernel at address `a` with the argument table at address `b`.
CALL = 49
