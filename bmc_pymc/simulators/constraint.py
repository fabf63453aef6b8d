"""The `constraint=` argument, a predicate on the epistemic parameters."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace

from bmc_pymc.backend.batched import BatchedFunction
from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.backend.python_op import PythonOp
from bmc_pymc.core.errors import format_assignments
from bmc_pymc.declarations.roles import Roles
from bmc_pymc.simulators.tracer import Recording, TraceError, Tracer, as_tensor
from bmc_pymc.simulators.user_function import UserFunction

# The maximum number of execution paths through the constraint, each of which is traced separately.
# It allows six independent branches, and ends unbounded loops.
_MAX_PATH_COUNT = 64
# A constraint is cheap to call, so its trace is verified at many more draws than a simulator's.
_VERIFIED_DRAW_COUNT = 100


class Constraint:
    """The conjunction of the user's predicate and the training `ranges` of any emulators.

    It is traced if the trace matches plain calls at the prior `draws`. Otherwise the graph calls
    the Python function.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None,
        ranges: Mapping[str, tuple[float, float]],
        roles: Roles,
        draws: Mapping[str, np.ndarray],
    ) -> None:
        self.function = None
        self.ranges = ranges
        if function is not None:
            epistemic_roles = replace(roles, aleatory={}, nuisance={})
            self.function = UserFunction(function, [], epistemic_roles, "constraint")
            if not self.function.parameter_names:
                raise ValueError("the constraint must take at least one epistemic parameter")
        self.names = list(
            dict.fromkeys([*(self.function.parameter_names if self.function else ()), *ranges])
        )
        self._inputs = [pt.dscalar(name) for name in self.names]
        test_draws = {name: draws[name][:_VERIFIED_DRAW_COUNT] for name in self.names}
        expected = [self.evaluate_point(point) for point in zip(*test_draws.values(), strict=True)]
        try:
            with warnings.catch_warnings(action="ignore"):
                self._output = self._trace_branches([], count(1))
            is_trace_valid = np.array_equal(self.is_satisfied(test_draws), expected)
        except Exception:  # The user's code can raise any exception on a tracer.
            is_trace_valid = False
        if not is_trace_valid:
            self._output = _BlackBoxConstraintOp(self.evaluate_point)(*self._inputs)

    def _call_function(self, values: Mapping[str, Any]) -> Any:
        """Return the predicate's unvalidated result, or False outside the emulators' ranges."""
        is_in_range = all(low <= values[name] <= high for name, (low, high) in self.ranges.items())
        return (
            self.function.call_unchecked(values)
            if is_in_range and self.function
            else np.bool_(is_in_range)
        )

    def evaluate_point(self, point: Any) -> bool:
        """Return whether `point`, which has one value for each of `names`, is allowed."""
        values = dict(zip(self.names, map(np.float64, point), strict=True))
        result = self._call_function(values)
        result = (
            evaluate_graphs([result])[0] if isinstance(result, Variable) else np.asarray(result)
        )
        if result.dtype != bool:
            raise ValueError(
                f"the constraint must return True or False, but gave {result} for "
                f"{format_assignments(values)}; write it as a comparison, such as `a < b`"
            )
        return bool(result.all())

    def _trace_branches(self, branch_prefix: list[bool], path_counter: Iterator[int]) -> Variable:
        """Return one graph for all execution paths whose first branch outcomes are `branch_prefix`.

        Later branches are traced as True first, and then recursively as False. This supports
        `a < b < c`, `and` and `if`.
        """
        if next(path_counter) > _MAX_PATH_COUNT:
            raise TraceError("it has too many branches")
        conditions: list[Variable] = []

        def resolve_branch(condition: Variable) -> bool:
            conditions.append(condition)
            if len(conditions) > _MAX_PATH_COUNT:
                raise TraceError("it has too many branches")
            return (
                branch_prefix[len(conditions) - 1]
                if len(conditions) <= len(branch_prefix)
                else True
            )

        with Recording(resolve_branch) as recording:
            tracers = [Tracer(variable, recording) for variable in self._inputs]
            result = as_tensor(self._call_function(dict(zip(self.names, tracers, strict=True))))
        result = result.all() if result.ndim else result
        for depth in reversed(range(len(branch_prefix), len(conditions))):
            true_outcomes = [True] * (depth - len(branch_prefix))
            false_result = self._trace_branches(
                [*branch_prefix, *true_outcomes, False], path_counter
            )
            result = pt.switch(conditions[depth], result, false_result)
        return result

    def build_graph(self, params: Mapping[str, Variable]) -> Variable:
        """Return a boolean scalar that is true where `params` are allowed."""
        values = {
            variable: params[name] for name, variable in zip(self.names, self._inputs, strict=True)
        }
        return graph_replace(self._output, values, strict=False)

    def is_satisfied(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a mask over the draws that is true where they are allowed."""
        evaluate_batch = BatchedFunction(self._inputs, [self._output])
        return evaluate_batch(*(draws[name] for name in self.names))[0]


class _BlackBoxConstraintOp(PythonOp):
    """Calls a predicate that cannot be traced. It is piecewise constant, so its gradient is 0."""

    def __init__(self, predicate: Callable[[Any], bool]) -> None:
        self.predicate = predicate

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [pt.scalar(dtype="bool")])

    def perform(
        self, node: Apply, inputs: list[np.ndarray], output_storage: list[list[Any]]
    ) -> None:
        output_storage[0][0] = np.array(self.predicate(inputs))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [pt.zeros_like(value) for value in inputs]
