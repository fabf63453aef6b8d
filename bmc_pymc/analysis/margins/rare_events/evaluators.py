"""Runs of the function at given standard normals, for each draw separately or shared by all.

The search for regions works on an evaluator's *search draws*. A weighted sample has a row for each
search draw and for each epistemic draw, and `search_rows` and `posterior_rows` select them.
`tail_scales` gives, for each normal, how many times farther the widest epistemic draw's tail
reaches than a search draw's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bmc_pymc.analysis.margins.aleatory_sample import Components, Mixture, MixtureSource
from bmc_pymc.analysis.margins.component_noise import ComponentNoise
from bmc_pymc.analysis.margins.rare_events.events import Events, WeightedSample
from bmc_pymc.analysis.margins.rare_events.proposal import GaussianMixture
from bmc_pymc.analysis.margins.rare_events.reference_population import ReferencePopulation
from bmc_pymc.backend.batched import iterate_chunks

# A normal lies beyond this value with a probability of 1e-17, so clipping there changes no
# reported probability. It keeps the function's arguments finite.
_MAX_NORMAL = 8.5
# The number of points in a pilot sample, over all draws. It is enough to estimate a proposal's mean
# in 50 dimensions.
_PILOT_POINT_COUNT = 4_096
# With fewer points, a draw's normalized weights would not move the proposal.
_MIN_PILOT_POINTS_PER_DRAW = 32
# A shared pilot sample is reweighted for about this many draws, which represent the rest.
_SHARED_PILOT_DRAW_COUNT = 100
# The size of each draw's first final sample, which gives a half-space an error of 10%.
_PER_DRAW_POINT_COUNT = 256
# The size of the first final sample that all draws share, which gives a half-space an error of 2%.
_SHARED_POINT_COUNT = 8_192
# A traced function's runs are nearly free, so a shared sample for probabilities grows until points
# × draws × events reaches this number, which takes about 0.2 s.
_TRACED_WEIGHT_COUNT = 8_000_000


class RunBudgetError(Exception):
    """The next batch of runs would exceed the budget."""


@dataclass
class RunBudget:
    """Counts the runs of one summary, and refuses those beyond `max_run_count`."""

    max_run_count: int
    run_count: int = 0
    is_exhausted: bool = False

    @property
    def remaining_count(self) -> int:
        return self.max_run_count - self.run_count

    def reserve_runs(self, run_count: int) -> None:
        """Count a batch of runs before it starts, or raise `RunBudgetError`."""
        if run_count > self.remaining_count:
            self.is_exhausted = True
            raise RunBudgetError
        self.run_count += run_count


class PerDrawEvaluator:
    """Runs the function separately for each draw. The search draws are the epistemic draws."""

    is_shared = False
    search_rows = slice(None)
    posterior_rows = slice(None)
    # The limit on the number of points in each draw's final sample.
    max_point_count = 16_384
    # There is no limit on the events that reuse one event's final sample.
    max_event_count = None

    def __init__(self, source: MixtureSource, budget: RunBudget, rng: np.random.Generator) -> None:
        self.source = source
        self.budget = budget
        self.rng = rng
        self.dimension = source.populations.dimension
        self.tail_scales = np.ones(self.dimension)
        self.search_draw_count = source.populations.draw_count
        self.pilot_point_count = max(
            _PILOT_POINT_COUNT // self.search_draw_count, _MIN_PILOT_POINTS_PER_DRAW
        )

    def select_point_count(self, events: Events) -> int:
        """Return the number of points for each draw in the first final sample."""
        return _PER_DRAW_POINT_COUNT

    def evaluate_normals(self, draws: slice, normals: np.ndarray) -> Mixture:
        """Return the outputs of the search `draws` at `normals`, over (draw, point, normal)."""
        self.budget.reserve_runs(normals.shape[0] * normals.shape[1])
        clipped = normals.clip(-_MAX_NORMAL, _MAX_NORMAL)
        values = self.source.populations.compute_values(draws, clipped)
        components = self.source.compute_components(draws, normals.shape[1], values, self.rng)
        return components.to_mixture()

    def iterate_samples(
        self, proposal: GaussianMixture, output_indices: np.ndarray, point_count: int | None
    ) -> Iterator[WeightedSample]:
        """Yield a sample in chunks of its rows. Without `point_count`, it is a pilot sample."""
        point_count = point_count or self.pilot_point_count
        values_per_draw = point_count * max(self.source.output_count, self.dimension)
        for draws in iterate_chunks(self.search_draw_count, values_per_draw):
            normals = proposal.draw_points((draws.stop - draws.start, point_count), self.rng)
            mixture = self.evaluate_normals(draws, normals)[..., output_indices]
            weights = np.exp(proposal.compute_log_weights(normals)) / point_count
            yield WeightedSample(normals, mixture, weights)


class SharedEvaluator:
    """Runs the function once at each point, and reweights that run for every draw.

    The only search draw is the reference population, with the noise of the first epistemic draw.
    """

    is_shared = True
    search_draw_count = 1
    search_rows = slice(0, 1)
    posterior_rows = slice(1, None)
    pilot_point_count = _PILOT_POINT_COUNT
    # The limit on the number of points in the final sample.
    max_point_count = 65_536
    # The limit on the events that reuse one event's final sample. Each reweights all points.
    max_event_count = 32

    def __init__(
        self,
        source: MixtureSource,
        reference: ReferencePopulation,
        budget: RunBudget,
        rng: np.random.Generator,
    ) -> None:
        self.source = source
        self.budget = budget
        self.rng = rng
        self.dimension = source.populations.dimension
        self.tail_scales = reference.compute_tail_scales()
        self._reference = reference
        # One run for each draw, all at the same values, gives the draws' offsets and noise.
        draw_count = source.populations.draw_count
        budget.reserve_runs(draw_count)
        central_values = reference.compute_values(np.zeros((1, self.dimension)))
        values = {name: array.repeat(draw_count, 0) for name, array in central_values.items()}
        self._central = source.compute_components(slice(0, draw_count), 1, values, rng).to_mixture()
        with np.errstate(invalid="ignore"):
            self._offsets = self._central.mean - self._central.mean[0]

    @property
    def has_finite_offsets(self) -> bool:
        """Whether the runs that give the draws' offsets all succeeded."""
        return bool(np.isfinite(self._offsets).all())

    def select_point_count(self, events: Events) -> int:
        """Return the number of points in the first final sample."""
        if self.source.black_box_runs is not None or events.limits is None:
            return _SHARED_POINT_COUNT
        point_count = _TRACED_WEIGHT_COUNT // (self.source.populations.draw_count * len(events))
        return min(max(point_count, _SHARED_POINT_COUNT), self.max_point_count)

    def evaluate_normals(self, draws: slice, normals: np.ndarray) -> Mixture:
        """Return the outputs of the search draw at `normals`, over (1, point, normal)."""
        return self._run_function(self._reference.compute_values(normals[0]))

    def iterate_samples(
        self, proposal: GaussianMixture, output_indices: np.ndarray, point_count: int | None
    ) -> Iterator[WeightedSample]:
        """Yield a sample in chunks of its rows. Without `point_count`, it is a pilot sample."""
        draw_indices = np.arange(self.source.populations.draw_count)
        if point_count is None:
            point_count = self.pilot_point_count
            draw_indices = draw_indices[:: max(len(draw_indices) // _SHARED_PILOT_DRAW_COUNT, 1)]
        normals = proposal.draw_points((1, point_count), self.rng)
        values = self._reference.compute_values(normals[0])
        mixture = self._run_function(values)[..., output_indices]
        log_weights = proposal.compute_log_weights(normals) - np.log(point_count)
        yield WeightedSample(normals, mixture, np.exp(log_weights))
        values_per_draw = point_count * max(len(output_indices), self.dimension)
        for chunk in iterate_chunks(len(draw_indices), values_per_draw):
            indices = draw_indices[chunk]
            log_ratios = self._reference.compute_log_ratios(indices, normals[0], values)
            draw_mixture = self._apply_draws(mixture, indices, output_indices)
            yield WeightedSample(normals, draw_mixture, np.exp(log_weights + log_ratios))

    def _run_function(self, values: dict[str, np.ndarray]) -> Mixture:
        point_count = next(iter(values.values())).shape[1]
        self.budget.reserve_runs(point_count)
        return self.source.compute_components(
            slice(0, 1), point_count, values, self.rng
        ).to_mixture()

    def _apply_draws(
        self, mixture: Mixture, draw_indices: np.ndarray, output_indices: np.ndarray
    ) -> Mixture:
        """Return the search draw's `mixture` with the offsets and the noise of other draws."""
        central = self._central[draw_indices][..., output_indices]
        offsets = self._offsets[draw_indices][..., output_indices]
        if central.noise is None and not central.sd.any() and not offsets.any():
            return mixture
        mean = mixture.mean + offsets
        components = Components(mean, central.sd**2, is_log=mixture.is_log)
        if mixture.extrapolated is not None:
            extrapolated = np.broadcast_to(mixture.extrapolated, mean.shape)
            components = replace(components, extrapolated=extrapolated)
        if central.noise is not None:
            params = central.noise.params
            params = {name: np.broadcast_to(array, mean.shape) for name, array in params.items()}
            components = replace(components, noise=ComponentNoise(central.noise.model, params))
        return components.to_mixture()


type Evaluator = PerDrawEvaluator | SharedEvaluator


def iterate_evaluators(
    source: MixtureSource, event_count: int, budget: RunBudget, rng: np.random.Generator
) -> Iterator[Evaluator]:
    """Yield the evaluators that apply to `source`, the one with the fewest runs first."""
    # For many events, reweighting costs more than separate runs of a traced function.
    saves_time = source.black_box_runs is not None or event_count <= SharedEvaluator.max_event_count
    may_share = source.is_function_shared and saves_time
    if may_share and (reference := ReferencePopulation.build_if_close(source, rng)):
        evaluator = SharedEvaluator(source, reference, budget, rng)
        if evaluator.has_finite_offsets:
            yield evaluator
    yield PerDrawEvaluator(source, budget, rng)
