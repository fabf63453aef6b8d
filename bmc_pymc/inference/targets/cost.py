"""The nominal time of one evaluation of a target, by which the search and the audit are sized.

The time is estimated from the size of the model and never measured, because a seed must give the
same draws on every machine.
"""

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.shape import Shape, Shape_i

from bmc_pymc.model.latent_values import estimate_values_per_row
from bmc_pymc.model.problem import Problem
from bmc_pymc.simulators.ode.op import count_solved_states

# The fixed time of one log density and gradient, on one core of a current processor.
SECONDS_PER_CALL = 1e-6
# The further time for each data value that the log density reads.
SECONDS_PER_VALUE = 5e-9
# The factor on the time of a graph that PyTensor compiles. Such a graph usually contains a loop or
# Python code, whose cost the size of the data does not show.
COMPILED_GRAPH_FACTOR = 10
# The further time for each state of each ODE solve, with its sensitivities, at about 50 steps.
SECONDS_PER_ODE_STATE = 5e-6


def estimate_evaluation_seconds(
    logp: Variable, problem: Problem | None, is_compiled: bool
) -> float:
    """Return a time in proportion to the number of values that the graph `logp` reads."""
    shapes = [
        variable
        for variable in ancestors([logp])
        if variable.owner and isinstance(variable.owner.op, Shape | Shape_i)
    ]
    value_count = sum(map(_count_values, ancestors([logp], blockers=shapes)))
    if problem:
        value_count += len(problem.table) * (estimate_values_per_row(problem) - 1)
    seconds = SECONDS_PER_CALL + SECONDS_PER_VALUE * value_count
    if is_compiled:
        seconds *= COMPILED_GRAPH_FACTOR
    return seconds + SECONDS_PER_ODE_STATE * count_solved_states([logp])


def _count_values(variable: Variable) -> int:
    if isinstance(variable, SharedVariable):
        return int(np.size(variable.get_value(borrow=True)))
    return int(np.size(variable.data)) if isinstance(variable, Constant) else 0
