"""One variable of a result, and estimates of its aleatory statistics with Monte Carlo errors.

The outer sample is the epistemic draws. The inner sample is the mixture components that represent
the aleatory distribution given each of them. Its Monte Carlo error is the inner error.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bmc_pymc.analysis.margins.aleatory_sample import (
    Components,
    Mixture,
    MixtureSource,
    get_attached_source,
)
from bmc_pymc.analysis.margins.extrapolation import split_extrapolated
from bmc_pymc.core.errors import format_items, warn_user
from bmc_pymc.declarations.units import UNITS_ATTRIBUTE

EPISTEMIC_DIMS = ("chain", "draw")
ALEATORY_DIM = "aleatory_draw"
# The largest inner error, relative to the epistemic sd. It inflates that sd by 2%.
MAX_RELATIVE_INNER_ERROR = 0.2
# An epistemic quantile needs this many draws beyond it, so that no single draw determines it.
_MIN_TAIL_DRAW_COUNT = 5
# The inner error doubles the cost of a statistic. With this many outputs or more, it is estimated
# from one chunk of draws in every few.
_MIN_THINNED_OUTPUT_COUNT = 250
_ERROR_CHUNK_STRIDE = 4

type Result = xr.DataTree | xr.Dataset | xr.DataArray
# Reduces a mixture to an array over (statistic, draw, output).
type StatisticFunction = Callable[[Mixture], np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """Aleatory statistics for each epistemic draw, from one inner sample.

    Attributes
    ----------
    values
        The statistics, over (statistic, draw, output).
    inner_error
        Their root mean square Monte Carlo error, over (statistic, output).
    epistemic_sd
        Their sd over the draws without the inner error, over (statistic, output).
    component_count
        The size of the inner sample of each draw.
    failed_fraction, extrapolated_fraction
        The fractions of failed and of extrapolated components, over (draw, output).
    """

    values: np.ndarray
    inner_error: np.ndarray
    epistemic_sd: np.ndarray
    component_count: int
    failed_fraction: np.ndarray
    extrapolated_fraction: np.ndarray


@dataclass(frozen=True)
class Quantity:
    """The variable that a summary describes.

    Attributes
    ----------
    name
        The name used in messages and labels.
    draws
        The stored values, over (draw, aleatory draw, output).
    outputs
        Has the dimensions and coordinates of the outputs. With a `source`, its values are the
        indices of these outputs among the source's.
    source
        Draws larger inner samples. It is None after arithmetic or saving.
    extrapolated
        A mask of the `draws` outside an emulator's runs, or None if there are none.
    advice
        Names the input ranges that the emulator's runs need to cover.
    """

    name: str
    draws: np.ndarray
    outputs: xr.DataArray
    source: MixtureSource | None
    extrapolated: np.ndarray | None
    advice: str

    @classmethod
    def from_result(cls, result: Result, var_name: str | None) -> Self:
        """Read the variable `var_name`, which must keep epistemic and aleatory draws apart."""
        array = _select_variable(result, var_name)
        if not set(EPISTEMIC_DIMS) <= set(array.dims):
            raise ValueError(
                f"{array.name!r} needs the dimensions chain and draw, but has "
                f"{format_items(array.dims)}"
            )
        source, output_indices = get_attached_source(array) or (None, None)
        # The posterior's `<name>_new` holds one new experiment's value for each posterior draw.
        has_one_aleatory_draw = ALEATORY_DIM in array.coords and array[ALEATORY_DIM].size == 1
        if str(array.name).endswith("_new") or (has_one_aleatory_draw and source is None):
            raise ValueError(
                f"{array.name!r} has one aleatory draw for each epistemic one, so the two cannot "
                "be told apart; summarize a result of propagate or predict as it was returned"
            )
        if ALEATORY_DIM not in array.dims:
            array = array.expand_dims(ALEATORY_DIM)
        sample_dims = [*EPISTEMIC_DIMS, ALEATORY_DIM]
        array, extrapolated, advice = split_extrapolated(array.transpose(*sample_dims, ...))
        outputs = array.isel(dict.fromkeys(sample_dims, 0), drop=True)
        if output_indices is not None:
            outputs = outputs.copy(data=output_indices.transpose(*outputs.dims).values)
        draws = array.values.reshape(-1, array.sizes[ALEATORY_DIM], outputs.size).astype(float)
        if extrapolated is not None:
            extrapolated = extrapolated.reshape(draws.shape)
            draws[extrapolated] = np.nan
        # Arithmetic keeps the attributes but drops the source, and `long_name` is then wrong.
        name = (source and array.attrs.get("long_name")) or array.name or "the variable"
        return cls(str(name), draws, outputs, source, extrapolated, advice)

    @property
    def draw_count(self) -> int:
        """The number of epistemic draws."""
        return len(self.draws)

    @property
    def is_exact(self) -> bool:
        """Whether the statistics have no inner error."""
        return self.source.is_exact if self.source else self.draws.shape[1] == 1

    def iterate_estimates(
        self, compute_statistics: StatisticFunction, min_component_count: float = 0
    ) -> Iterator[Estimate]:
        """Yield estimates from inner samples of increasing size, up to the largest available.

        Samples with fewer than `min_component_count` components may be skipped.
        """
        if self.source is None:
            mixture = Components(self.draws, extrapolated=self.extrapolated).to_mixture()
            yield self._build_estimate(compute_statistics, [mixture])
            return
        output_indices = self.outputs.values.ravel()
        for chunks in self.source.iterate_samples(min_component_count):
            selected = (mixture[..., output_indices] for mixture in chunks)
            yield self._build_estimate(compute_statistics, selected)

    def _build_estimate(
        self, compute_statistics: StatisticFunction, chunks: Iterable[Mixture]
    ) -> Estimate:
        """Evaluate one inner sample, given in chunks of the epistemic draws."""
        value_chunks = []
        difference_chunks = []
        unknown_chunks = []
        extrapolated_chunks = []
        stride = _ERROR_CHUNK_STRIDE if self.outputs.size >= _MIN_THINNED_OUTPUT_COUNT else 1
        for index, mixture in enumerate(chunks):
            with np.errstate(all="ignore"):
                values = compute_statistics(mixture)
                if self.is_exact or mixture.component_count == 1:
                    difference_chunks.append(np.full_like(values, 0 if self.is_exact else np.inf))
                elif index % stride == 0:
                    difference = _compute_half_sample_difference(compute_statistics, mixture)
                    difference_chunks.append(difference)
            value_chunks.append(values)
            unknown_chunks.append(np.isnan(mixture.mean).mean(axis=1))
            if mixture.extrapolated is None:
                extrapolated_chunks.append(np.zeros_like(unknown_chunks[-1]))
            else:
                extrapolated_chunks.append(mixture.extrapolated.mean(axis=1))

        values = np.concatenate(value_chunks, axis=1)
        # The difference of two independent halves has four times the variance of their mean.
        inner_variance = (np.concatenate(difference_chunks, axis=1) ** 2).mean(axis=1) / 4
        total_variance = np.ma.masked_invalid(values).var(axis=1).filled(0)
        extrapolated_fraction = np.concatenate(extrapolated_chunks)
        return Estimate(
            values=values,
            inner_error=np.sqrt(inner_variance),
            epistemic_sd=np.sqrt((total_variance - inner_variance).clip(0)),
            component_count=mixture.component_count,
            failed_fraction=np.concatenate(unknown_chunks) - extrapolated_fraction,
            extrapolated_fraction=extrapolated_fraction,
        )

    def label_outputs(self, values: np.ndarray, *leading_dims: str) -> xr.DataArray:
        """Return `values`, whose last axis is the flattened outputs, with their coordinates."""
        shape = (*values.shape[:-1], *self.outputs.shape)
        dims = [*leading_dims, *self.outputs.dims]
        return xr.DataArray(values.reshape(shape), self.outputs.coords, dims)

    def broadcast_to_outputs(self, argument: ArrayLike, argument_name: str) -> np.ndarray:
        """Return `argument`, a number or one number per output, over the flattened outputs."""
        if isinstance(argument, xr.DataArray):
            aligned, _ = xr.align(argument, self.outputs, join="exact")
            argument = aligned.broadcast_like(self.outputs)
        values = np.asarray(argument, dtype=float)
        if values.shape not in ((), self.outputs.shape) or not np.isfinite(values).all():
            raise ValueError(
                f"{argument_name} must be a finite number, or finite numbers with the outputs' "
                f"shape {self.outputs.shape}, not {values}"
            )
        return np.broadcast_to(values, self.outputs.shape).ravel()

    def require_tail_draws(self, levels: float | np.ndarray) -> None:
        """Raise if there are too few epistemic draws to estimate the quantiles at `levels`."""
        tail_probability = np.minimum(levels, 1 - np.asarray(levels)).min()
        # The offset stops rounding error in 1 - level from adding a draw.
        required_count = int(np.ceil(_MIN_TAIL_DRAW_COUNT / tail_probability - 1e-6))
        if required_count > self.draw_count:
            raise ValueError(
                f"an epistemic tail probability of {tail_probability:.6g} needs "
                f"draws={required_count:,} or more, but {self.name!r} has {self.draw_count:,}; if "
                "runs are expensive, see wilks_sample_size"
            )

    def compute_epistemic_quantiles(
        self, values: np.ndarray, levels: float | np.ndarray, axis: int = 0
    ) -> np.ndarray:
        """Return the quantiles of `values` along `axis`, which holds the epistemic draws."""
        self.require_tail_draws(levels)
        # With Weibull's ranks, a new draw falls below a quantile with exactly its probability.
        return np.quantile(values, levels, axis=axis, method="weibull")

    def build_units_attrs(self) -> dict[str, str]:
        """Return the units attribute, unless arithmetic may have changed the values' units."""
        units = self.source and self.outputs.attrs.get(UNITS_ATTRIBUTE)
        return {UNITS_ATTRIBUTE: units} if units else {}

    def build_sample_size_attrs(self, estimate: Estimate) -> dict[str, int]:
        """Return the attribute that records the inner sample size, unless the result is exact."""
        return {} if self.is_exact else {"aleatory_draws": estimate.component_count}

    def describe_unresolved(self, estimate: Estimate, statistic_name: str) -> str:
        """Return the message for a statistic whose inner error is too large, with the remedy."""
        if self.source is None:
            remedy = (
                "raise aleatory_draws (a 95% quantile usually needs several thousand), or "
                "summarize the result as it was returned, so that its sample can be enlarged"
            )
        elif self.source.black_box_runs is None:
            remedy = "fewer outputs or a lower value of draws would allow more aleatory draws"
        else:
            remedy = "raise aleatory_draws"
        return (
            f"{estimate.component_count:,} aleatory draws cannot resolve {statistic_name} of "
            f"{self.name!r}; {remedy}"
        )

    def describe_extrapolation(self, estimate: Estimate, consequence: str) -> str:
        """Return the fraction of extrapolated draws, its `consequence`, and the ranges to run."""
        log = self.source.extrapolation if self.source else None
        fraction = estimate.extrapolated_fraction.mean(axis=0).max()
        return (
            f"{100 * fraction:.3g}% of the draws of {self.name!r} lie outside the emulator's runs, "
            f"and {consequence}. {log.format_advice() if log else self.advice}"
        )

    def warn_of_unknown_draws(self, estimate: Estimate, treatment: str) -> None:
        """Warn of failed and of extrapolated draws, and state their `treatment` in the summary."""
        if failed_fraction := estimate.failed_fraction.mean():
            percentage = f"{100 * failed_fraction:.3g}%"
            warn_user(f"{percentage} of the runs of {self.name!r} failed, and {treatment}")
        if estimate.extrapolated_fraction.any():
            warn_user(self.describe_extrapolation(estimate, treatment))


def _compute_half_sample_difference(
    compute_statistics: StatisticFunction, mixture: Mixture
) -> np.ndarray:
    """Return the difference between the statistics of the two halves, or 0 if it is not finite."""
    half = mixture.component_count // 2
    difference = compute_statistics(mixture[:, :half]) - compute_statistics(mixture[:, half:])
    return np.where(np.isfinite(difference), difference, 0)


def _select_variable(result: Result, var_name: str | None) -> xr.DataArray:
    """Return the variable `var_name` of `result`, or its only variable."""
    if isinstance(result, xr.DataArray):
        return result
    if isinstance(result, xr.DataTree) and "predictions" in result.children:
        result = result["predictions"]
    if not isinstance(result, xr.DataTree | xr.Dataset) or not result.data_vars:
        raise TypeError(
            "expected the result of bmc.predict or bmc.propagate, or a variable of one, but got "
            f"a {type(result).__name__} without predictions"
        )
    variables = {str(name): variable for name, variable in result.data_vars.items()}
    if var_name is None and len(variables) == 1:
        return next(iter(variables.values()))
    if var_name not in variables:
        message = f"var_name is {var_name!r}, but must be one of {format_items(variables)}"
        if "eta" in variables:
            message += ". eta is the simulator alone, without noise or discrepancy"
        raise ValueError(message)
    return variables[var_name]


def require_probability(**arguments: object) -> None:
    """Raise unless every keyword argument is a float strictly between 0 and 1."""
    for name, value in arguments.items():
        if not (isinstance(value, float | np.floating) and 0 < value < 1):
            raise ValueError(f"{name} must lie between 0 and 1, such as 0.95, not {value!r}")
