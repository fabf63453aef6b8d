"""The uses of PyMC's undocumented API that declaring a model needs.

Those are the dispatch functions that define a distribution, and the containers inside a
`pm.Model`. `tests/backend/test_pymc_adapter.py` checks each assumption that this module makes.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.continuous import PositiveContinuous
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pymc.logprob.utils import CheckParameterValue
from pymc.model.fgraph import model_observed_rv, model_potential
from pymc.pytensorf import rvs_in_graph
from pymc.util import treedict, treelist
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.math import All


def contains_random_variables(graphs: Variable | Iterable[Variable]) -> bool:
    """Return whether a random variable is among `graphs` or their ancestors."""
    return bool(rvs_in_graph(graphs))


def has_positive_support(rv: Variable) -> bool:
    """Return whether `rv` is of a continuous family whose values are never negative."""
    return isinstance(rv.owner.op, PositiveContinuous)


def split_parameter_checks(graph: Variable) -> tuple[Variable, Variable]:
    """Return a graph of `pm.logp` or the like without its assertions, and whether they all hold."""
    replacements: dict[Variable, Variable] = {}
    conditions = []
    for node in toposort([graph]):
        inputs = [replacements.get(variable, variable) for variable in node.inputs]
        if isinstance(node.op, CheckParameterValue):
            replacements[node.outputs[0]] = inputs[0]
            conditions += [part for check in inputs[1:] for part in _list_conditions(check)]
        elif any(variable in replacements for variable in node.inputs):
            outputs = node.clone_with_new_inputs(inputs).outputs
            replacements.update(zip(node.outputs, outputs, strict=True))
    return replacements.get(graph, graph), reduce(pt.and_, conditions, pt.constant(np.True_))


def _list_conditions(condition: Variable) -> list[Variable]:
    """Return the scalar booleans whose conjunction is `condition`."""
    node = condition.owner
    if node is not None and isinstance(node.op, All | MakeVector):
        return [part for operand in node.inputs for part in _list_conditions(operand)]
    return [condition.all() if condition.ndim else condition.astype("bool")]


def register_distribution(
    op_type: type[Op],
    build_logp: Callable[..., Variable],
    build_support_point: Callable[..., Variable] | None = None,
    build_transform: Callable[[Any], Any] | None = None,
    change_size: Callable[[Any, Variable, Any, bool], Variable] | None = None,
) -> None:
    """Tell PyMC how to treat the random variables of `op_type`.

    Parameters
    ----------
    build_logp
        Maps `(op, value, *node_inputs)` to the log density.
    build_support_point
        Maps `(op, rv, *node_inputs)` to a value of positive density.
    build_transform
        Maps the Op to the default transform of its free variables.
    change_size
        Maps `(op, rv, new_size, expand)` to a resized variable, for `change_dist_size`.
    """

    @_logprob.register(op_type)
    def dispatch_logp(op: Op, values: list[Variable], *inputs: Variable, **_: Any) -> Variable:
        (value,) = values
        return build_logp(op, value, *inputs)

    if build_support_point is not None:
        _support_point.register(op_type, build_support_point)
    if build_transform is not None:
        _default_transform.register(op_type, lambda op, rv: build_transform(op))
    if change_size is not None:

        @_change_dist_size.register(op_type)
        def dispatch_resizing(op: Op, rv: Variable, new_size: Any, expand: bool) -> Variable:
            return change_size(op, rv, new_size, expand)


class PotentialList(treelist):
    """A replacement for `pm.Model.potentials`, which is falsy if it holds only `ignored_potential`.

    PyMC tests the truth of that list to warn that predictive draws ignore potentials.
    """

    ignored_potential: Variable | None = None

    def __bool__(self) -> bool:
        return any(potential is not self.ignored_potential for potential in self)


def remove_latex_representation(model: pm.Model) -> None:
    """Remove the LaTeX form that PyMC sets, which notebooks would prefer to `_repr_html_`."""
    del model._repr_latex_


def add_log_likelihood_term(model: pm.Model, name: str, term: Variable) -> None:
    """Make `pm.compute_log_likelihood` store the scalar graph `term` under `name`.

    PyMC stores only observed variables, and an additional one in `model` would appear in every
    predictive sample and plot. PyMC computes the log-likelihood on a copy of the model, so the
    variable is declared for copies alone. A copy also gets a potential that cancels the term, so
    its total log density is unchanged.
    """
    placeholder = term.type()
    op = _LogDensityTermRV(inputs=[placeholder], outputs=[pt.zeros_like(placeholder)], ndim_supp=0)
    markers = model_observed_rv(op(term), pt.constant(np.float64(0)), name)
    markers += model_potential(-term, f"{name}_offset")
    markers.name = f"{name}_markers__"  # PyMC's diagrams omit names with this ending.
    model.named_vars = _NamedVariables(model.named_vars, markers)


class _LogDensityTermRV(pm.SymbolicRandomVariable):
    """A random variable that is always zero, and whose log density is its input."""

    _print_name = ("Correction", "\\operatorname{Correction}")


register_distribution(_LogDensityTermRV, lambda op, value, term: term)


class _NamedVariables(treedict):
    """A model's `named_vars`, whose `values` also has the graph `markers`.

    PyMC copies each of those values, and registers every model marker that it finds in them.
    The keys are unchanged, because checkpoints identify a model by them.
    """

    def __init__(
        self,
        variables: Mapping[str, Variable] | Iterable[tuple[str, Variable]] = (),
        markers: Variable | None = None,
    ) -> None:
        super().__init__(variables)
        self._markers = markers

    def values(self) -> list[Variable]:
        return [*super().values(), self._markers]
