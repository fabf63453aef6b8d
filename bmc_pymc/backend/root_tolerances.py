"""The stopping rule that every solver of a scalar implicit equation uses."""

import numpy as np

# The smallest relative tolerance that SciPy's `brentq` accepts.
ROOT_RELATIVE_TOLERANCE = 4 * float(np.finfo(np.float64).eps)
# The absolute tolerance of a root, which only ends the search for a root at 0. It is far below any
# physical quantity in SI units.
ROOT_ABSOLUTE_TOLERANCE = 1e-100
# Bisection alone reaches the absolute tolerance from a bracket of width 1e50 in this many steps.
MAX_ROOT_ITERATION_COUNT = 500
# The largest residual at a root, as a fraction of the larger residual at the two bounds. At a pole
# or a jump the residual changes sign too, but stays large.
MAX_RESIDUAL_RATIO = 1e-4
