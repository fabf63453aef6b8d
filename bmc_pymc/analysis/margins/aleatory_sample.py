"""The aleatory distribution of a result, as one mixture for each epistemic draw.

A result is a plain DataTree. The `encoding` of each of its variables holds a `MixtureSource`,
from which the summaries draw larger mixtures. xarray keeps the encoding through selection, and
drops it on arithmetic and on saving.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from bmc_pymc.analysis.margins.component_noise import ComponentNoise
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.backend.batched import iterate_chunks
from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.repeatability import outputs_repeat
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog

_ENCODING_KEY = "bmc_pymc_source"
# The number of mixture components in the first sample. Component counts are powers of two, at which
# Sobol' points are balanced.
_INITIAL_COMPONENT_COUNT = 64
# A result is small if draws × outputs is at most this. Its first sample can then be larger.
_MAX_SMALL_RESULT_SIZE = 2_000
_SMALL_RESULT_COMPONENT_COUNT = 1_024
# A refinement multiplies the component count by this factor, which halves the Monte Carlo error of
# independent draws.
_GROWTH_FACTOR = 4
# The limit on draws × outputs × components, which bounds the time of one refinement.
_MAX_VALUE_COUNT = 60_000_000
# A result of any size may be refined to this many components.
_MIN_COMPONENT_LIMIT = 256
# Black-box calls are expensive, so their sample is at most this multiple of `aleatory_draws`.
MAX_BLACK_BOX_GROWTH = 16
# Keeps the normal quantile of a uniform number finite.
_MIN_UNIFORM = 1e-17
# A black box is timed on batches of these sizes, until one takes this long. The overhead of a call
# or of an executor would dominate a shorter batch.
_TIMED_RUN_COUNTS = (2, 32, 512)
_MIN_TIMED_SECONDS = 0.1


@dataclass(frozen=True)
class Mixture:
    """Components of equal weight, in arrays over (draw, component, output).

    They are Gaussian, unless `noise` gives their distribution. `mean` is then the simulator's
    output, and `sd` is 0. With `is_log`, they describe the logarithm of the value.

    The mean of an unknown component is NaN: its run failed, or the mask `extrapolated` shows that
    it lies outside an emulator's training runs. An infinite mean is a valid value. The two halves
    of the component axis are independent samples.
    """

    mean: np.ndarray
    sd: np.ndarray
    extrapolated: np.ndarray | None = None
    noise: ComponentNoise | None = None
    is_log: bool = False

    def __getitem__(self, index: Any) -> Mixture:
        extrapolated = None if self.extrapolated is None else self.extrapolated[index]
        noise = None if self.noise is None else self.noise[index]
        return Mixture(self.mean[index], self.sd[index], extrapolated, noise, self.is_log)

    @property
    def component_count(self) -> int:
        return self.mean.shape[1]

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def compute_tail_probabilities(self, limit: np.ndarray, sign: int) -> np.ndarray:
        """Return each component's P(sign * (value - limit) > 0), which is 1 if it is unknown."""
        if self.is_log:
            # No value is below a limit that is not positive.
            is_positive = limit > 0
            log_limit = np.log(np.where(is_positive, limit, 1.0))
            probabilities = replace(self, is_log=False).compute_tail_probabilities(log_limit, sign)
            is_above = (self.mean > -np.inf) | (limit < 0)
            return np.where(
                is_positive, probabilities, np.isnan(self.mean) | (is_above & (sign > 0))
            )
        if self.noise is not None:
            return self.noise.compute_tail_probabilities(self.mean, limit, sign)
        excess = sign * (self.mean - limit)
        is_past_limit = ~(excess <= 0)  # True for NaN.
        if not self.sd.any():
            return is_past_limit.astype(float)
        return np.where(self.sd > 0, ndtr(excess / self.sd), is_past_limit)


def concatenate_components(mixtures: Sequence[Mixture]) -> Mixture:
    """Join mixtures of the same draws and outputs along the component axis."""
    first = mixtures[0]
    mean = np.hstack([mixture.mean for mixture in mixtures])
    sd = np.hstack([mixture.sd for mixture in mixtures])
    masks = [
        np.zeros(mixture.mean.shape, bool) if mixture.extrapolated is None else mixture.extrapolated
        for mixture in mixtures
    ]
    noise = None
    if first.noise is not None:
        all_params = [mixture.noise.params for mixture in mixtures if mixture.noise]
        params = {name: np.hstack([item[name] for item in all_params]) for name in all_params[0]}
        noise = ComponentNoise(first.noise.model, params)
    return Mixture(mean, sd, np.hstack(masks), noise, first.is_log)


@dataclass(frozen=True)
class Components:
    """Means and variances as evaluated, and a mask of where an emulator was `extrapolated`.

    `noise` is the distribution of a reading about each mean, if `variance` does not describe it.
    With `is_log`, all of these describe the logarithm of the value.
    """

    mean: np.ndarray
    variance: np.ndarray | float = 0.0
    extrapolated: np.ndarray | None = None
    noise: ComponentNoise | None = None
    is_log: bool = False

    def to_mixture(self) -> Mixture:
        """Return the mixture, in which failed and extrapolated components have the mean NaN."""
        sd = np.broadcast_to(np.sqrt(self.variance), self.mean.shape)
        is_finite = np.isfinite(self.mean) & np.isfinite(sd)
        if self.extrapolated is None and is_finite.all():
            return Mixture(self.mean, sd, None, self.noise, self.is_log)
        is_known = is_finite | np.isinf(self.mean)
        if self.extrapolated is not None:
            is_known &= ~self.extrapolated
        mean = np.where(is_known, self.mean, np.nan)
        sd = np.where(is_known & is_finite, sd, 0)
        return Mixture(mean, sd, self.extrapolated, self.noise, self.is_log)


# Takes a slice of the epistemic draws, the component count, the values of the aleatory parameters
# over (draw, component), and a random generator.
type ComponentFunction = Callable[
    [slice, int, dict[str, np.ndarray], np.random.Generator], Components
]


@dataclass
class MixtureSource:
    """Draws mixtures of increasing size for one result.

    Attributes
    ----------
    compute_components
        Evaluates the outputs at given values of the aleatory parameters.
    populations
        The distribution of those parameters.
    integrated_names
        Gaussian parameters in which the mean is jointly affine. They add to the variance of each
        component, and are not sampled.
    output_count
        The length of the output axis.
    seed
        Makes every summary of the result use the same mixtures.
    black_box_runs
        The runs that the result itself holds, if the function is a black box.
    is_stochastic
        Whether `compute_components` draws random numbers itself.
    extrapolation
        The log to which `compute_components` adds inputs outside an emulator's runs.
    is_function_shared
        Whether every draw has the same function of the aleatory values, apart from an offset and
        from noise that do not depend on those values. One run then serves all draws.
    """

    compute_components: ComponentFunction
    populations: Populations
    integrated_names: Sequence[str]
    output_count: int
    seed: int
    black_box_runs: Mixture | None = None
    is_stochastic: bool = False
    extrapolation: ExtrapolationLog = field(default_factory=ExtrapolationLog)
    is_function_shared: bool = False
    _cached_mixtures: dict[int, list[Mixture]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        may_call_again = self.black_box_runs is not None and not self.is_exact
        self._probe_outputs = self._evaluate_probes() if may_call_again else None

    @property
    def is_exact(self) -> bool:
        """Whether the aleatory distribution is a single component, with nothing to sample."""
        return len(self.integrated_names) == self.populations.dimension and not self.is_stochastic

    @property
    def max_component_count(self) -> int:
        """The limit on the size of each draw's sample."""
        if self.black_box_runs is not None:
            return MAX_BLACK_BOX_GROWTH * self.black_box_runs.component_count
        result_size = self.populations.draw_count * self.output_count
        return max(_MAX_VALUE_COUNT // result_size, _MIN_COMPONENT_LIMIT)

    def measure_run_seconds(self) -> float:
        """Return the wall time of a black-box run, and raise if the function has changed.

        The time is for messages only, so that seeded results do not depend on it.
        """
        self._require_unchanged_function()
        rng = np.random.default_rng(self.seed)
        first_draw = slice(0, 1)
        for run_count in _TIMED_RUN_COUNTS:
            values = self.populations.draw_values(first_draw, run_count, rng)
            start_time = time.perf_counter()
            self.compute_components(first_draw, run_count, values, rng)
            if (seconds := time.perf_counter() - start_time) > _MIN_TIMED_SECONDS:
                break
        return seconds / run_count

    def iterate_samples(self, min_component_count: float = 0) -> Iterator[Iterator[Mixture]]:
        """Yield samples of increasing size, each as an iterator over chunks of the draws.

        A large traced result skips the sizes below `min_component_count`, except the largest.
        """
        if self.black_box_runs is not None:
            yield from self._iterate_black_box_samples(self.black_box_runs)
            return
        if self.is_exact:
            yield self._draw_mixtures(1)
            return
        result_size = self.populations.draw_count * self.output_count
        is_small = result_size <= _MAX_SMALL_RESULT_SIZE
        component_count = _SMALL_RESULT_COMPONENT_COUNT if is_small else _INITIAL_COMPONENT_COUNT
        while component_count <= self.max_component_count:
            is_largest = _GROWTH_FACTOR * component_count > self.max_component_count
            if is_small or is_largest or component_count >= min_component_count:
                yield self._draw_mixtures(component_count)
            component_count *= _GROWTH_FACTOR

    def _iterate_black_box_samples(self, runs: Mixture) -> Iterator[Iterator[Mixture]]:
        """Yield the result's `runs`, and then larger samples, which later summaries reuse."""
        yield iter([runs])
        if self.is_exact:
            return
        component_count = 2 ** int(np.log2(_GROWTH_FACTOR * runs.component_count))
        while component_count <= self.max_component_count:
            if component_count not in self._cached_mixtures:
                self._require_unchanged_function()
                self._cached_mixtures[component_count] = list(self._draw_mixtures(component_count))
            yield iter(self._cached_mixtures[component_count])
            component_count *= _GROWTH_FACTOR

    def _draw_mixtures(self, component_count: int) -> Iterator[Mixture]:
        """Yield mixtures for chunks of the draws, by randomized quasi-Monte Carlo."""
        populations = self.populations.select_parameters(
            self.populations.names, self.integrated_names
        )
        rng = np.random.default_rng([self.seed, component_count])
        dimension = populations.dimension
        integrated_indices = [populations.get_index(name) for name in self.integrated_names]
        sampled_indices = [index for index in range(dimension) if index not in integrated_indices]
        sampled_count = len(sampled_indices)

        def evaluate_normals(draws: slice, normals: np.ndarray) -> Components:
            values = populations.compute_values(draws, normals)
            return self.compute_components(draws, component_count, values, rng)

        if sampled_indices:
            sobol_points = qmc.Sobol(sampled_count, rng=rng).random(component_count // 2)
        if self.black_box_runs is None:
            values_per_draw = component_count * self.output_count
            chunks = list(iterate_chunks(populations.draw_count, values_per_draw))
        else:
            chunks = [slice(0, populations.draw_count)]
        for draws in chunks:
            chunk_size = draws.stop - draws.start
            normals = np.zeros((chunk_size, component_count, dimension))
            if sampled_indices:
                # Each half of each draw has its own random shift, so their errors are independent.
                shifts = rng.random((chunk_size, 2, 1, sampled_count))
                uniforms = ((sobol_points + shifts) % 1).reshape(-1, component_count, sampled_count)
                normals[..., sampled_indices] = ndtri(uniforms.clip(_MIN_UNIFORM))
            components = evaluate_normals(draws, normals)
            variance = components.variance
            for unit_step in np.eye(dimension)[integrated_indices]:
                shifted_mean = evaluate_normals(draws, normals + unit_step).mean
                with np.errstate(invalid="ignore"):  # The slope of an infinite mean is not used.
                    variance = variance + (shifted_mean - components.mean) ** 2
            yield replace(components, variance=variance).to_mixture()

    def _evaluate_probes(self) -> np.ndarray:
        """Return the flat outputs of the first draw, with all standard normals at -1 and at 1."""
        first_draw = slice(0, 1)
        normals = np.array([-1.0, 1.0])[None, :, None].repeat(self.populations.dimension, axis=2)
        values = self.populations.compute_values(first_draw, normals)
        components = self.compute_components(first_draw, 2, values, np.random.default_rng(0))
        return np.ravel(components.mean)

    def _has_function_changed(self, expected: np.ndarray) -> bool:
        """Return whether `_evaluate_probes` no longer gives the `expected` outputs."""
        current = self._evaluate_probes()
        if not outputs_repeat(expected, current):
            return True
        # Outputs may have different units, so a small one is compared on its own scale as well.
        # A difference there is solver error unless the function repeats itself exactly.
        by_output = (values.reshape(2, -1).T for values in (expected, current))
        if all(map(outputs_repeat, *by_output, strict=True)):
            return False
        return np.array_equal(current, self._evaluate_probes(), equal_nan=True)

    def _require_unchanged_function(self) -> None:
        """Raise if state that the black box reads has changed since the result was created."""
        assert self._probe_outputs is not None
        if self._has_function_changed(self._probe_outputs):
            raise SimulatorError(
                "this summary needs more runs, but the function no longer gives the outputs that "
                "it gave for this result. Compute the summary before changing a variable or file "
                "that the function reads"
            )


@dataclass(frozen=True)
class _SourceAttachment:
    """Links a variable to its source. Copies share it, and pickling replaces it with None.

    `output_indices` gives the index of each element of the variable among the source's outputs.
    `reference_values` are the variable's first aleatory draws, which reveal in-place changes.
    """

    source: MixtureSource
    output_indices: xr.DataArray
    reference_values: xr.DataArray

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


def _select_first_aleatory_draw(array: xr.DataArray) -> xr.DataArray:
    return array.isel(aleatory_draw=0, drop=True, missing_dims="ignore")


def attach_source(array: xr.DataArray, source: MixtureSource, first_output_index: int = 0) -> None:
    """Store `source` in the encoding of `array`, whose elements are consecutive outputs of it."""
    template = _select_first_aleatory_draw(array).isel(chain=0, draw=0)
    indices = first_output_index + np.arange(template.size).reshape(template.shape)
    attach_indexed_source(array, source, indices)


def attach_indexed_source(array: xr.DataArray, source: MixtureSource, indices: np.ndarray) -> None:
    """Store `source` in the encoding of `array`, whose elements are its outputs at `indices`."""
    reference_values = _select_first_aleatory_draw(array).reset_coords(drop=True).copy()
    template = reference_values.isel(chain=0, draw=0, drop=True)
    attachment = _SourceAttachment(source, template.copy(data=indices), reference_values)
    array.encoding[_ENCODING_KEY] = attachment


def get_attached_source(array: xr.DataArray) -> tuple[MixtureSource, xr.DataArray] | None:
    """Return the source of `array`, and the index of each element among the source's outputs.

    Return None if there is no source, or if the values or the selection of draws have changed.
    """
    attachment = array.encoding.get(_ENCODING_KEY)
    if not isinstance(attachment, _SourceAttachment):
        return None
    try:
        labels = {dim: array[dim] for dim in attachment.output_indices.dims}
        expected = attachment.reference_values.sel(labels)
        output_indices = attachment.output_indices.sel(labels)
        actual = _select_first_aleatory_draw(array).transpose(*expected.dims)
    except KeyError, ValueError:
        return None
    is_single_aleatory_draw = "aleatory_draw" in array.coords and "aleatory_draw" not in array.dims
    if is_single_aleatory_draw or not np.array_equal(actual, expected, equal_nan=True):
        return None
    return attachment.source, output_indices
