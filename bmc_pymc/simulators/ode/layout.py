"""The memory layout that the integrator shares with the compiled code of a system.

Each compiled function is `f(context_address, state_address, output_address)`. Its state and its
outputs have `width` consecutive float64 lanes for each entry. Lane 0 is the value, and lane `1 + j`
is its tangent, which is its derivative in direction `j`. Any further lanes are zero.

A switch is a comparison, a `floor` or a table lookup, and its mode is its current integer outcome.
Modes are constant during a step, which makes the right-hand side smooth there. An event is a change
of mode at a time that has to be searched for, unlike the change at a knot of a table over time.

The constants are plain integers, which Numba treats as compile-time constants.
"""

# The number of float64 values in an AVX vector. A width is 1 or a multiple of this.
VECTOR_LENGTH = 4
# The width of `JACOBIAN_FUNCTION`, which gives one column of the Jacobian in each tangent lane.
JACOBIAN_WIDTH = 8

# The indices of the int64 fields of a system's header.
MODE_COUNT = 0
# The first `EVENT_COUNT` modes are those that change at events.
EVENT_COUNT = 1
# Whether an event's argument may cross its threshold and return within one step.
HAS_NONMONOTONIC_EVENTS = 2
# Whether the slope depends on time, other than through switches and linear interpolation.
IS_TIME_DEPENDENT = 3
# The slope `d state / dt` at width 1.
SLOPE_FUNCTION = 4
# The slope and its tangents, at the system's width.
SLOPE_TANGENT_FUNCTION = 5
# The slope at `JACOBIAN_WIDTH`, with tangents that come from the state alone.
JACOBIAN_FUNCTION = 6
# From a state at width 1 to the modes that it implies, followed by the time of the next knot.
MODE_FUNCTION = 7
# The argument of each event and then the time of the next knot, at the system's width.
EVENT_TANGENT_FUNCTION = 8
# The outputs of `EVENT_TANGENT_FUNCTION` at `JACOBIAN_WIDTH`, with a tangent of time that is 1 in
# every lane.
EVENT_RATE_FUNCTION = 9
# A whole explicit step at width 1, or 0 for a large or linear system. Its state address and its
# output address are both that of `STATE_ROW`.
STEP_FUNCTION = 10
# The equivalent of `STEP_FUNCTION` at the system's width.
STEP_TANGENT_FUNCTION = 11
# Whether the slope is affine in the state, with coefficients that are constant during a solve.
IS_LINEAR = 12
# Whether an event's argument reads a table over time, and so may be discontinuous at a knot.
HAS_EVENTS_ON_TIME_TABLES = 13
HEADER_FIELD_COUNT = 14

# The indices of the rows of `Workspace`. Each row is padded to whole vectors.
STATE_ROW = 0
NEW_STATE_ROW = 1
ERROR_ROW = 2
TRIAL_STATE_ROW = 3
ZERO_ROW = 4
SLOPE_ROW = 5
# The scratch rows of a method follow the slope. The Taylor method needs the most: one for each of
# its 16 terms, and two for results of the right-hand side.
ROW_COUNT = SLOPE_ROW + 19

# The indices of the 8-byte fields of a context. `TIME` and `STEP` are float64, the rest addresses.
TIME = 0
COEFFICIENTS = 1
COEFFICIENT_TANGENTS = 2
# Rows of (knot, value), with one table after another.
TABLES = 3
TABLE_TANGENTS = 4
# The int64 index of each table's first row, followed by the total number of rows.
TABLE_BOUNDS = 5
MODES = 6
STEP = 7
CONTEXT_FIELD_COUNT = 8

# The indices of the solver's settings.
RELATIVE_TOLERANCE = 0
# The longest step, as a fraction of the integration interval.
MAX_STEP_FRACTION = 1
MAX_STEP_COUNT = 2
