"""`Emulator`: a fast surrogate of a slow simulator, with an error model from cross-validation."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.tensor.variable import TensorVariable
from scipy.spatial import KDTree

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.core.netcdf import read_netcdf, write_netcdf
from bmc_pymc.emulation import extrapolation, kernels
from bmc_pymc.emulation.consistency import find_inconsistency
from bmc_pymc.emulation.extrapolation_log import report_inputs
from bmc_pymc.emulation.fitting import FORMAT_VERSION, fit_state
from bmc_pymc.emulation.folds import LEVEL_TOLERANCE
from bmc_pymc.emulation.region import TrainingRegion
from bmc_pymc.emulation.training import (
    InputTable,
    TrainingData,
    read_input_table,
    read_input_values,
)

# Predicting the mean output has a relative error of 1, so an error near that gets a warning.
_MAX_RELATIVE_ERROR = 0.8
# The error floor is a lower bound of the relative error variance. It applies to designs with fewer
# runs than this, for which a Gaussian process's posterior variance is unreliable.
_MIN_RUN_COUNT_WITHOUT_FLOOR = 50
# The sharpness of the transition at the error floor, which must be smooth for NUTS.
_FLOOR_SHARPNESS = 4
# A point within this distance of a level of a design factor (see `folds`) counts as on that level.
# The distance is in the unit cube, and allows for rounding in several inputs.
_MAX_LEVEL_DISTANCE = 10 * LEVEL_TOLERANCE


def apply_smooth_floor(
    log_variance: TensorVariable, log_floor: np.ndarray | float
) -> TensorVariable:
    """Return a smooth maximum of the log relative error variance and `log_floor`."""
    return log_floor + pt.softplus(_FLOOR_SHARPNESS * (log_variance - log_floor)) / _FLOOR_SHARPNESS


class Emulator:
    """A fast statistical surrogate of a slow simulator, with an estimate of its own error.

    Create one with `Emulator.fit` or `Emulator.load`. Pass it to a model factory instead of a
    simulator, and its error enters the likelihood. Printing it shows its training ranges and its
    cross-validated accuracy.

    Parameters
    ----------
    state : xarray.Dataset
        The fitted weights and error model, in the layout that `save` writes.

    Attributes
    ----------
    inputs : list of str
        The names of the inputs.
    grid_column : str or None
        The data column that the output points lie along.
    grid : numpy.ndarray or None
        The coordinate of each output point, or None for a scalar output.

    See Also
    --------
    run_design : Run a simulator to produce the training data.

    Examples
    --------
    >>> stiffness = np.linspace(1, 3, 12)
    >>> emulator = bmc.Emulator.fit({"stiffness": stiffness}, stiffness**2, progressbar=False)
    >>> priors = {"stiffness": pm.Uniform.dist(1, 3)}
    >>> model = bmc.epistemic_model(emulator, {"y": [3.9, 4.1]}, observed="y", priors=priors)
    >>> emulator.inputs
    ['stiffness']
    """

    def __init__(self, state: xr.Dataset) -> None:
        self.state = state
        self.inputs: list[str] = state["input"].values.tolist()
        self.grid_column: str | None = state.attrs["along"] or None
        self.grid: np.ndarray | None = state["point"].values if "point" in state.coords else None
        self.region = TrainingRegion(
            state["runs"].values, state["logarithmic"].values.astype(bool), state["failed"].values
        )

    @classmethod
    def fit(
        cls,
        inputs: InputTable,
        outputs: ArrayLike,
        *,
        x: Mapping[str, ArrayLike] | None = None,
        tolerance: float = 0.0,
        random_seed: int | np.random.Generator | None = None,
        progressbar: bool = True,
    ) -> Self:
        """Fit an emulator to a table of simulator runs.

        The outputs are reduced to principal components [1]_. Cross-validation selects Gaussian
        processes [2]_ or neural networks to predict them, and its residuals set the error model.

        Parameters
        ----------
        inputs : pandas.DataFrame, dict or xarray.DataArray
            One row for each run and one column for each input, or the `inputs` of `run_design`.
        outputs : array_like
            Of shape (runs,) or (runs, points). Runs with a NaN or infinite output are excluded,
            and predictions nearest to them count as extrapolation.
        x : dict, optional
            The data column that the points lie along, such as ``{"time": grid}``. Numbers are
            interpolated and labels are matched. The `outputs` of `run_design` include it.
        tolerance : float, default 0
            A negligible error, in the units of the outputs, such as a hundredth of the
            measurement noise. A larger value gives a smaller and faster emulator.
        random_seed : int or numpy.random.Generator, optional
            The seed of the folds and of the networks' initial weights.
        progressbar : bool, default True
            Whether to show a progress bar.

        Returns
        -------
        Emulator
            The fitted emulator.

        Raises
        ------
        TypeError
            If `inputs` is not a table with named columns.
        ValueError
            If the shapes of the arguments disagree, an input is not a finite number, or fewer
            than five distinct runs have finite outputs.

        Warns
        -----
        UserWarning
            If runs are excluded, or the held-out error exceeds 80% of the outputs' sd.

        See Also
        --------
        run_design : Run a simulator to produce the training data.

        References
        ----------
        .. [1] Higdon, D., Gattiker, J., Williams, B. and Rightley, M. (2008). Computer model
           calibration using high-dimensional output. JASA 103, 570-583.
        .. [2] Rasmussen, C. E. and Williams, C. K. I. (2006). Gaussian Processes for Machine
           Learning. MIT Press.

        Examples
        --------
        >>> rate, time = np.linspace(0.5, 2, 12), np.linspace(0, 1, 5)
        >>> curves = np.exp(-np.outer(rate, time))
        >>> emulator = bmc.Emulator.fit({"rate": rate}, curves, x={"time": time}, progressbar=False)
        >>> emulator.grid_column
        'time'
        """
        if not 0 <= tolerance < np.inf:
            raise ValueError(f"tolerance must be zero or a positive number, not {tolerance!r}")
        data = TrainingData.from_arguments(inputs, outputs, x)
        emulator = cls(fit_state(data, tolerance, random_seed, progressbar))
        if (error := emulator.validation.attrs["error"]) > _MAX_RELATIVE_ERROR:
            warn_user(
                f"the emulator's held-out error is {error:.0%} of the outputs' sd, so it is little "
                "better than their mean; check that inputs and outputs match, or make more runs"
            )
        return emulator

    def predict(self, inputs: InputTable) -> xr.Dataset:
        """Predict the simulator's output, with the standard deviation of the emulator's error.

        Outside the training ranges and in gaps of the design, the standard deviation grows with
        the distance from the runs.

        Parameters
        ----------
        inputs : pandas.DataFrame, dict or xarray.DataArray
            One row for each prediction. Scalars in a dict are broadcast, and an input that was
            constant in the training runs may be omitted.

        Returns
        -------
        xarray.Dataset
            The variables `mean` and `sd`, over `run` and the output grid.

        Raises
        ------
        ValueError
            If an input is missing or is not a finite number.

        Warns
        -----
        UserWarning
            If a row lies outside the training ranges or in a gap of the design.

        See Also
        --------
        Emulator.graph : The same prediction as PyTensor variables.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> emulator.predict({"load": [1.5, 2.0]})["mean"].round(2).values.tolist()
        [2.25, 4.0]
        """
        table = read_input_table(inputs)
        omitted = {name: value for name, value in self.constants.items() if name not in table}
        table = table.assign(**omitted)
        self._require_inputs(table.columns)
        values = read_input_values(table, self.inputs)
        if not report_inputs(self.region, self.inputs, values):
            self.warn_if_outside(values, "rows")
            self._warn_if_in_gaps(values)
        weights = self.pack_weights(self.inputs)
        output = kernels.evaluate_emulator(values, weights, self.kernel_output_size)
        mean = self.state["centre"].values + output[:, 1:] @ self.state["basis"].values
        (log_variance,) = evaluate_graphs([self._apply_error_floor(pt.constant(output[:, 0]))])
        error_fraction = self.compute_error_fraction(values, self.inputs)
        relative_sd = np.exp(log_variance / 2) * np.sqrt(error_fraction)
        extrapolation_factor = self.compute_extrapolation_factor(values, self.inputs)
        sd = np.maximum(
            relative_sd[:, None] * self._error_sd, extrapolation_factor[:, None] * self.output_scale
        )
        prediction = xr.Dataset({"mean": (("run", "point"), mean), "sd": (("run", "point"), sd)})
        return self._label_points(prediction.assign_coords(run=table.index.to_numpy()))

    def graph(self, **inputs: float | TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Build the prediction at one point as differentiable PyTensor variables.

        Use this to include the emulator in a PyMC model that you write yourself.

        Parameters
        ----------
        **inputs : float or TensorVariable
            A scalar value of each input, by name.

        Returns
        -------
        mean : TensorVariable
            The predicted output: a scalar, or a vector over the output grid.
        sd : TensorVariable
            The standard deviation of the emulator's error, with the same shape.

        Raises
        ------
        ValueError
            If an input is missing.

        See Also
        --------
        Emulator.predict : The same prediction as arrays.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> with pm.Model():
        ...     mean, sd = emulator.graph(load=pm.Uniform("load", 1, 3))
        ...     y = pm.Normal("y", mean, pm.math.sqrt(sd**2 + 0.1**2), observed=4.0)
        >>> mean.ndim
        0
        """
        inputs = self.constants | inputs
        self._require_inputs(list(inputs))
        values = [inputs[name] for name in self.inputs]
        if all(isinstance(value, Real) for value in values):
            report_inputs(self.region, self.inputs, np.array([values], dtype=float))
        site = pt.stack([pt.as_tensor(value, ndim=0).astype("float64") for value in values])[None]
        weights = pytensor.shared(self.pack_weights(self.inputs))
        output = kernels.EmulateOp()(site, weights, [0], np.zeros(self.kernel_output_size))[0]
        mean = self.state["centre"].values + output[1:] @ self.state["basis"].values

        factor = extrapolation.compute_relative_sd(self.region, site)
        if self.region.gaps:
            varying_indices = np.flatnonzero(self.region.is_varying)
            unit_site = extrapolation.scale_to_unit_range(self.region, site)[:, varying_indices]
            factor = pt.maximum(factor, extrapolation.compute_gap_sd(self.region.gaps, unit_site))
        validated_sd = pt.exp(self._apply_error_floor(output[0]) / 2) * self._error_sd
        sd = pt.maximum(validated_sd, factor[0] * self.output_scale)
        return (mean[0], sd[0]) if self.grid is None else (mean, sd)

    @cached_property
    def validation(self) -> xr.Dataset:
        """The accuracy on the held-out runs of cross-validation.

        At each output point, the dataset has the `rmse`, the `relative_error` (the RMSE over the
        output's sd), and the `coverage` of 95% intervals. Its attributes give the relative
        `error` and the `coverage` over all points, and the number of held-out `runs`.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> emulator.validation.attrs["error"] < 0.01
        True
        """
        state = self.state
        varying = state[["rmse", "spread", "coverage"]].where(state["spread"] > 0)
        relative_error = (varying["rmse"] / varying["spread"]).fillna(0)
        total_variance = float((state["spread"] ** 2).sum()) or 1
        pooled_error = np.sqrt((state["rmse"] ** 2).sum() / total_variance)
        attrs = {
            "error": float(pooled_error if state.attrs["is_curve"] else relative_error.mean()),
            "coverage": float(varying["coverage"].mean().fillna(1)),
            "runs": int(state.attrs["held_out_runs"]),
        }
        variables = {
            "rmse": state["rmse"],
            "relative_error": relative_error,
            "coverage": state["coverage"],
        }
        return self._label_points(xr.Dataset(variables, attrs=attrs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the emulator to a netCDF file with a checksum.

        An existing file is replaced atomically, so an interrupted call leaves it intact.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write.

        See Also
        --------
        Emulator.load : Read the file.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> bmc.Emulator.fit({"load": load}, load**2, progressbar=False).save("emulator.nc")
        """
        write_netcdf(self.state, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read an emulator from a file that `save` wrote.

        The checksum is verified. A file without one is tested for internal consistency.

        Parameters
        ----------
        path : str or os.PathLike
            The file to read.

        Returns
        -------
        Emulator
            The stored emulator.

        Raises
        ------
        ValueError
            If the file is damaged, is not an emulator, or has a newer format.

        See Also
        --------
        Emulator.save : Write such a file.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> bmc.Emulator.fit({"load": load}, load**2, progressbar=False).save("emulator.nc")
        >>> bmc.Emulator.load("emulator.nc").inputs
        ['load']
        """
        state = read_netcdf(path, cls._find_damage).to_dataset()
        if "bmc_pymc_emulator" not in state.attrs:
            raise ValueError(f"{path} is not a saved emulator")
        if (version := state.attrs["bmc_pymc_emulator"]) > FORMAT_VERSION:
            raise ValueError(f"{path} is in format {version}, which needs a newer bmc_pymc")
        return cls(state)

    @classmethod
    def _find_damage(cls, tree: xr.DataTree) -> str | None:
        """Describe an inconsistency in a file that has no checksum."""
        if tree.attrs.get("bmc_pymc_emulator") != FORMAT_VERSION:
            return None
        try:
            return find_inconsistency(cls(tree.to_dataset()))
        except (KeyError, ValueError) as error:
            return f"a variable or attribute is missing or invalid: {error}"

    def __repr__(self) -> str:
        region = self.region
        lines = [f"Emulator {self.summary}"]
        for index, name in enumerate(self.inputs):
            suffix = ", on a log scale" if region.logarithmic[index] else ""
            lines.append(f"  {name}: {region.low[index]:.6g} to {region.high[index]:.6g}{suffix}")
        return "\n".join(lines)

    @property
    def summary(self) -> str:
        """One line on the outputs, model family and accuracy, to follow the word "emulator"."""
        outputs = "one output" if self.grid is None else f"{len(self.grid)} points"
        if self.grid_column:
            outputs += f" along {self.grid_column}"
        return (
            f"of {outputs}, by {self.state.attrs['family']} on {len(self.region.runs):,} runs; "
            f"held-out error {self.percent_error} of the outputs' sd, "
            f"95% intervals cover {self.validation.attrs['coverage']:.0%}"
        )

    @property
    def percent_error(self) -> str:
        """The held-out relative error, formatted as a percentage with two significant digits."""
        percentage = 100 * self.validation.attrs["error"]
        rounded = float(f"{percentage:.2g}")
        return f"{rounded:g}%"

    @property
    def constants(self) -> dict[str, float]:
        """The inputs that have the same value in every run, with that value."""
        indices = np.flatnonzero(~self.region.is_varying)
        return {self.inputs[index]: float(self.region.low[index]) for index in indices}

    @property
    def kernel_output_size(self) -> int:
        """One for the log error variance, plus the number of principal component scores."""
        return 1 + self.state.sizes["score"]

    @cached_property
    def output_scale(self) -> np.ndarray:
        """The scale of the outputs' variation, over (point,)."""
        return extrapolation.compute_output_scale(self.state)

    def pack_weights(self, columns: Sequence[str]) -> np.ndarray:
        """Pack the emulator into the flat array that the kernels evaluate.

        Models use this array to evaluate the emulator in compiled code. Its layout is internal.

        Parameters
        ----------
        columns : sequence of str
            The names of the columns of the kernels' input. They include every varying input.

        Returns
        -------
        numpy.ndarray
            The weights, over one dimension.

        See Also
        --------
        Emulator.predict : Evaluate the emulator.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> emulator.pack_weights(["load"]).ndim
        1
        """
        region = self.region
        attrs = self.state.attrs
        column_indices = [columns.index(name) if name in columns else 0 for name in self.inputs]
        trend = self.state["error_trend"].values
        records = np.column_stack(
            [np.array(column_indices), region.low, region.high, region.logarithmic, trend]
        )
        return kernels.pack_weights(
            records[region.is_varying],
            attrs["error_level"],
            attrs["error_power"],
            attrs["part_count"],
            self.state["parts"].values,
        )

    def warn_if_outside(self, values: np.ndarray, row_description: str) -> None:
        """Warn if any values lie outside the training ranges.

        The message names each input that is out of range, with its training range.

        Parameters
        ----------
        values : numpy.ndarray
            The inputs, over (row, input).
        row_description : str
            The plural noun for the rows in the message.

        See Also
        --------
        Emulator.predict : Issues this warning.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> emulator.warn_if_outside(np.array([[2.0]]), "rows")  # In range, so no warning.
        """
        is_outside = self.region.find_out_of_range(values)
        ranges = [
            f"{name!r} ({self.region.low[index]:.6g} to {self.region.high[index]:.6g})"
            for index, name in enumerate(self.inputs)
            if is_outside[:, index].any()
        ]
        if ranges:
            warn_user(
                f"the emulator extrapolates: {is_outside.any(axis=1).sum():,} of {len(values):,} "
                f"{row_description} lie outside the training range of {', '.join(ranges)}"
            )

    def _warn_if_in_gaps(self, values: np.ndarray) -> None:
        is_in_range = ~self.region.find_out_of_range(values).any(axis=1)
        if count := self.region.find_in_gaps(values[is_in_range]).sum():
            warn_user(
                f"the emulator extrapolates: {count:,} of {len(values):,} rows lie in a gap of "
                "the training design, or nearest to a failed run"
            )

    def compute_extrapolation_factor(
        self, values: np.ndarray, known_inputs: Sequence[str] = ()
    ) -> np.ndarray:
        """Compute the sd of the extrapolation error, in units of `output_scale`.

        The factor grows with the distance from the training runs.

        Parameters
        ----------
        values : numpy.ndarray
            The inputs, over (..., input).
        known_inputs : sequence of str, optional
            The inputs whose `values` are actual values and not placeholders. A gap of the design
            counts only if it depends on these inputs alone.

        Returns
        -------
        numpy.ndarray
            The factor, over the leading dimensions of `values`. It is zero among the runs.

        See Also
        --------
        Emulator.predict : Includes this error in `sd`.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> (emulator.compute_extrapolation_factor(np.array([[2.0], [5.0]])) > 0).tolist()
        [False, True]
        """
        symbolic_points, symbolic_factor = self._extrapolation_graph
        points = values.reshape(-1, len(self.inputs))
        (factors,) = evaluate_graphs([symbolic_factor], {symbolic_points: points})
        if gaps := self.region.gaps.select_axes(self._build_axis_mask(known_inputs)):
            scaled_points = self.region.scale_to_unit_cube(points)
            factors = np.maximum(factors, extrapolation.compute_gap_sd(gaps, scaled_points))
        return factors.reshape(values.shape[:-1])

    @cached_property
    def _extrapolation_graph(self) -> tuple[TensorVariable, TensorVariable]:
        points = pt.dmatrix()
        return points, extrapolation.compute_relative_sd(self.region, points)

    def compute_error_fraction(self, values: np.ndarray, known_inputs: Sequence[str]) -> np.ndarray:
        """Compute the fraction of the error variance that applies at each row.

        A factor of a grid design is a set of inputs whose values (its levels) repeat together.
        Each factor contributes an interpolation error, which does not apply where the factor's
        inputs are known and equal one of its levels.

        Parameters
        ----------
        values : numpy.ndarray
            The inputs, over (row, input).
        known_inputs : sequence of str
            The inputs whose `values` are actual values and not placeholders.

        Returns
        -------
        numpy.ndarray
            The fraction, over (row,).

        See Also
        --------
        Emulator.predict : Applies this fraction to the error variance.

        Examples
        --------
        >>> load = np.linspace(1, 3, 12)
        >>> emulator = bmc.Emulator.fit({"load": load}, load**2, progressbar=False)
        >>> emulator.compute_error_fraction(np.array([[1.5], [2.0]]), ["load"]).shape
        (2,)
        """
        region = self.region
        run_fraction, *factor_fractions = self.state["error_share"].values
        input_schemes = self.state["factor_of"].values[region.is_varying]
        is_known = self._build_axis_mask(known_inputs)
        fractions = np.full(len(values), run_fraction)
        for scheme, factor_fraction in enumerate(factor_fractions, 1):
            is_in_factor = input_schemes == scheme
            is_on_level = np.zeros(len(values), bool)
            if is_known[is_in_factor].all():
                levels = np.unique(region.scale_to_unit_cube(region.runs)[:, is_in_factor], axis=0)
                unit_values = region.scale_to_unit_cube(values)[:, is_in_factor]
                is_on_level = KDTree(levels).query(unit_values)[0] < _MAX_LEVEL_DISTANCE
            fractions[~is_on_level] += factor_fraction
        return fractions

    def _build_axis_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return which of the varying inputs, the axes of the unit cube, are in `names`."""
        return np.isin(self.inputs, list(names))[self.region.is_varying]

    def _apply_error_floor(self, log_variance: TensorVariable) -> TensorVariable:
        """Apply the floor to the log relative error variance, if the design has few runs."""
        if self._distinct_run_count >= _MIN_RUN_COUNT_WITHOUT_FLOOR:
            return log_variance
        return apply_smooth_floor(log_variance, np.log(self.state.attrs["error_floor"]))

    @cached_property
    def _distinct_run_count(self) -> int:
        scaled_runs = self.region.scale_to_unit_cube(self.region.runs)
        return len(np.unique(np.round(scaled_runs / LEVEL_TOLERANCE), axis=0))

    @property
    def _error_sd(self) -> np.ndarray:
        """The error's sd over (point,), where the relative error variance is 1."""
        correlated_variance = (self.state["error_loadings"].values ** 2).sum(axis=0)
        return np.sqrt(correlated_variance + self.state["error_variance"].values)

    def _require_inputs(self, names: Sequence[str]) -> None:
        if missing := [name for name in self.inputs if name not in names]:
            raise ValueError(
                f"the emulator needs the inputs {format_items(missing)}, but got "
                f"{format_items(names)}"
            )

    def _label_points(self, dataset: xr.Dataset) -> xr.Dataset:
        """Replace the dimension `point` with the output grid, or drop it for a scalar output."""
        if self.grid is None:
            return dataset.squeeze("point")
        return dataset.assign_coords(point=self.grid).rename(point=self.grid_column or "point")
