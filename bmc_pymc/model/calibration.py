"""The model that the factories return: a `pm.Model` that also holds its declaration."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from bmc_pymc.backend.pymc_adapter import PotentialList, remove_latex_representation
from bmc_pymc.model.builder import build_graphs, compute_derived_data, list_result_names
from bmc_pymc.model.data_updates import list_row_variables, read_replacement, rebuild_problem
from bmc_pymc.model.description import Description, describe_model
from bmc_pymc.model.problem import Problem
from bmc_pymc.model.stacking import stack_replacement


class _PrettyPrinter(Protocol):
    """The part of IPython's pretty printer that `_repr_pretty_` uses."""

    def text(self, text: str, /) -> None: ...


class CalibrationModel(pm.Model):
    """
    A PyMC model of a calibration, as `calibration_model` returns it.

    PyMC's functions accept it like any `pm.Model`, and you can add variables and potentials to it
    in a `with` block. Print it to see each parameter's role and prior, including the defaults.

    Parameters
    ----------
    problem : Problem
        The validated declaration, bound to its data. The factories construct this argument, so
        call one of them in place of this class.

    See Also
    --------
    calibration_model : Declare a calibration.
    sample : Sample its posterior.

    Examples
    --------
    Add a handbook value of the slope as a further observation.

    >>> data = {"x": [1.0, 2.0, 3.0], "y": [1.1, 1.9, 3.2]}
    >>> model = bmc.epistemic_model(
    ...     lambda x, slope: slope * x, data, observed="y", priors={"slope": pm.Normal.dist(0, 10)}
    ... )
    >>> with model:
    ...     handbook = pm.Normal("handbook", model["slope"], 0.05, observed=1.02)
    >>> [rv.name for rv in model.observed_RVs]
    ['y', 'handbook']
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(model=None)
        remove_latex_representation(self)
        self._reserved_names: set[str] = set()
        # Each fingerprint that matches the current data, with the model's variable count
        # when it was verified.
        self.verified_fingerprints: set[tuple[str, int]] = set()
        # `pm.set_data` replaces one column at a time, so the lengths can differ temporarily.
        # `_problem` then keeps describing the last consistent data.
        self._problem = problem
        self._has_consistent_data = True
        self.potentials = PotentialList()
        self.graphs = build_graphs(problem)
        # The dependence potential only turns the readings' pointwise log densities into their
        # joint one, so predictive draws are correct without it.
        self.potentials.ignored_potential = self.graphs.dependence_potential
        self.declared_names = frozenset(self.named_vars)
        self._reserved_names = set(list_result_names(problem))

    @property
    def problem(self) -> Problem:
        """The declaration, bound to the data that the model currently holds."""
        if not self._has_consistent_data:
            lengths = self._get_column_lengths()
            raise ValueError(f"pm.set_data left columns of different lengths: {lengths}")
        return self._problem

    @property
    def prior_terms(self) -> list[Variable]:
        """The variables and potentials other than the readings: priors, constraint, added terms."""
        likelihood_terms = (self.graphs.observed, self.graphs.dependence_potential)
        terms = [*self.basic_RVs, *self.potentials]
        return [term for term in terms if term not in likelihood_terms]

    def logp(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        jacobian: bool = True,
        sum: bool = True,
    ) -> Variable | list[Variable]:
        """
        Build the graph of the model's log density.

        The value is that of `pm.Model.logp`. The total is built from the joint density of the
        readings, which is cheaper than the sum of their pointwise terms.

        Parameters
        ----------
        vars : Variable or sequence of Variable, optional
            The random variables and potentials to include. By default, all of them.
        jacobian : bool, default True
            Whether to include the log Jacobians of the variables' transforms.
        sum : bool, default True
            Whether to add up all terms.

        Returns
        -------
        Variable or list of Variable
            A scalar graph of the value variables, or with `sum=False` one graph for each term.

        See Also
        --------
        pymc.Model.compile_logp : Compile this graph.

        Examples
        --------
        >>> data = {"x": [1.0, 2.0], "y": [0.9, 2.1]}
        >>> model = bmc.epistemic_model(
        ...     lambda x, k: k * x, data, observed="y", priors={"k": pm.Normal.dist()}
        ... )
        >>> model.logp().ndim
        0
        """
        if vars is not None or not sum:
            return super().logp(vars, jacobian, sum)
        log_likelihood = self.graphs.reading_distribution.build_logp(self.graphs.y)
        return self.build_total_logp(log_likelihood, jacobian)

    def build_total_logp(self, log_likelihood: Variable, jacobian: bool = True) -> Variable:
        """
        Add the log density of `prior_terms` to a log likelihood.

        Samplers use this to substitute an equivalent but cheaper form of the likelihood.

        Parameters
        ----------
        log_likelihood : Variable
            The scalar log density of the readings, as a graph of the random variables.
        jacobian : bool, default True
            Whether to include the log Jacobians of the variables' transforms.

        Returns
        -------
        Variable
            The total log density, as a scalar graph of the value variables.

        See Also
        --------
        CalibrationModel.logp : The total with the model's own likelihood.

        Examples
        --------
        >>> data = {"x": [1.0, 2.0], "y": [0.9, 2.1]}
        >>> model = bmc.epistemic_model(
        ...     lambda x, k: k * x, data, observed="y", priors={"k": pm.Normal.dist()}
        ... )
        >>> model.build_total_logp(-((model["k"] - 1) ** 2)).ndim
        0
        """
        log_prior = self.logp(self.prior_terms, jacobian)
        return log_prior + self.replace_rvs_by_values([log_likelihood])[0]

    def __getitem__(self, key: str) -> Variable:
        if key not in self.named_vars and key in self._problem.integrated_names:
            raise KeyError(
                f"{key!r} is integrated out of this model. To add terms that use its values, "
                "declare the model with centered=True"
            )
        return super().__getitem__(key)

    def add_named_variable(self, var: Variable, dims: tuple[str | None, ...] | None = None) -> None:
        """
        Register a variable under its name, unless the calibration's results use that name.

        PyMC calls this for each variable that is created in the model's context.

        Parameters
        ----------
        var : Variable
            The variable, which must have a name.
        dims : tuple of str, optional
            The names of its dimensions.

        Raises
        ------
        ValueError
            If a variable or a dimension of the results has the same name.

        See Also
        --------
        pymc.Model.add_named_variable : The method that this extends.

        Examples
        --------
        >>> data = {"x": [1.0, 2.0], "y": [0.9, 2.1]}
        >>> model = bmc.epistemic_model(
        ...     lambda x, k: k * x, data, observed="y", priors={"k": pm.Normal.dist()}
        ... )
        >>> pm.Deterministic("draw", model["k"], model=model)
        Traceback (most recent call last):
        ValueError: the name 'draw' is reserved for the calibration's results; use another name
        """
        if var.name in self._reserved_names and var.name != "eta":
            raise ValueError(
                f"the name {var.name!r} is reserved for the calibration's results; use another name"
            )
        super().add_named_variable(var, dims)

    def set_data(
        self, name: str, values: ArrayLike, coords: Mapping[str, Sequence[object]] | None = None
    ) -> None:
        """
        Replace the values of a data variable.

        `pm.set_data` calls this. The values are validated as they are in a declaration, and the
        default priors are rescaled to the new data. To change the number of rows, replace every
        column before you use the model again.

        Parameters
        ----------
        name : str
            A numeric column, the observed column, or `<column>_index` for a column of labels.
        values : array_like
            One value for each row. For labels, indices into the declared labels.
        coords : dict, optional
            New coordinates, as in `pm.set_data`. By default, resized rows are numbered from 0.

        Raises
        ------
        ValueError
            If the values are invalid, or the model's graph depends on the values they replace.

        See Also
        --------
        predict : Predict at new inputs without modifying the model.

        Examples
        --------
        >>> data = {"x": [1.0, 2.0], "y": [0.9, 2.1]}
        >>> model = bmc.epistemic_model(
        ...     lambda x, k: k * x, data, observed="y", priors={"k": pm.Normal.dist()}
        ... )
        >>> model.set_data("y", [1.9, 4.1])
        >>> model["y_observed"].get_value().tolist()
        [1.9, 4.1]
        """
        graphs = self.graphs
        self.verified_fingerprints.clear()
        outputs = self._problem.declaration.outputs
        if outputs and (name in outputs.names or name in self.declared_names):
            name, values = stack_replacement(self._problem, name, values)
        if name in (graphs.observed.name, self._problem.declaration.observed):
            name = graphs.y.name
        if name not in self.declared_names:
            super().set_data(name, values, coords)
            return
        variable = self[name]
        if variable not in list_row_variables(self._problem, graphs):
            raise ValueError(f"{name!r} is not a column of the data; declare the model again")
        new_values = read_replacement(self._problem, graphs, variable, values)
        if len(new_values) != len(self.coords["obs"]):
            coords = {"obs": range(len(new_values)), **(coords or {})}
        super().set_data(name, new_values, coords)
        self._has_consistent_data = False
        if len(set(self._get_column_lengths().values())) == 1:
            self._problem = rebuild_problem(self._problem, graphs, pd.Index(self.coords["obs"]))
            self._has_consistent_data = True
            for key, array in compute_derived_data(self._problem).items():
                graphs.derived_data[key].set_value(array.astype(graphs.derived_data[key].dtype))

    def _get_column_lengths(self) -> dict[str, int]:
        variables = list_row_variables(self._problem, self.graphs)
        return {variable.name: len(variable.get_value(borrow=True)) for variable in variables}

    def describe(self) -> Description:
        """
        List each variable's role and prior, including the defaults.

        This is what the model shows when it is printed, in a notebook, and in a report.

        Returns
        -------
        Description
            An object whose methods `format_text` and `format_html` return the list as a string.

        See Also
        --------
        report : Write the description and the results to an HTML file.

        Examples
        --------
        >>> data = {"x": [1.0, 2.0], "y": [0.9, 2.1]}
        >>> model = bmc.epistemic_model(
        ...     lambda x, k: k * x, data, observed="y", priors={"k": pm.Normal.dist()}
        ... )
        >>> model.describe().rows[0]
        ('k', 'epistemic', 'Normal(0, 1)')
        """
        added_variables = [
            variable
            for name, variable in self.named_vars.items()
            if name not in self.declared_names
        ]
        return describe_model(self._problem, self, added_variables)

    def __repr__(self) -> str:
        return self.describe().format_text()

    def _repr_pretty_(self, printer: _PrettyPrinter, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return self.describe().format_html()


def get_problem(model: object, caller: str) -> Problem:
    """Return the problem of `model`, or raise a `TypeError` that names the function `caller`."""
    if not isinstance(model, CalibrationModel):
        raise TypeError(
            f"{caller} needs a model from calibration_model or one of its presets, "
            f"not {type(model).__name__}"
        )
    return model.problem
