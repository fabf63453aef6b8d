"""A sampler that is defined outside the library. The development page includes its code."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from reference import assert_moments, sample_quietly, simulate_line

import bmc_pymc as bmc

# isort: split
# --8<-- [start:sampler]
from dataclasses import dataclass, replace

from bmc_pymc.protocols import Block, Sampler, SamplerState, Transition, UnsupportedModelError


@dataclass(frozen=True, kw_only=True)
class RandomWalkState(SamplerState):
    points: np.ndarray


class RandomWalkSampler(Sampler[RandomWalkState]):
    """Random-walk Metropolis, whose proposal has the covariance at the largest mode."""

    name = "random_walk"
    state_type = RandomWalkState

    @classmethod
    def check_support(cls, target):
        if target.dimension > target.shared_dimension:
            raise UnsupportedModelError("random_walk does not support sampled aleatory values")

    def initialize_state(self, rng):
        settings = self.context.settings
        points = self.context.search.draw_initial_points(settings.chains, rng)
        return RandomWalkState(draw_count=settings.draws or 200, points=points)

    def draw_block(self, state, request):
        target = self.context.target
        factor = self.context.modes[0].covariance_factor
        points = state.points
        draws = []
        for _ in range(min(100, request.max_draw_count)):
            proposals = points + 2 * request.rng.standard_normal(points.shape) @ factor.T
            log_ratio = target.compute_logp(proposals) - target.compute_logp(points)
            is_accepted = log_ratio > -request.rng.standard_exponential(len(points))
            points = np.where(is_accepted[:, None], proposals, points)
            draws.append(points)
        return Transition(replace(state, points=points), Block(np.stack(draws, axis=1), stats={}))

    def adapt_state(self, state, draws, diagnostics, rng):
        if state.draw_count > 10_000:
            return None
        return Transition(replace(state, draw_count=2 * state.draw_count))


# --8<-- [end:sampler]

X = np.array([1.0, 2.0, 3.0])
Y = np.array([1.1, 1.9, 3.2])


def declare_model():
    priors = {"k": pm.Uniform.dist(0, 3)}
    return bmc.epistemic_model(
        simulate_line, {"x": X, "y": Y}, observed="y", priors=priors, noise=0.2
    )


def test_driver_extends_the_run_until_it_converges():
    idata = sample_quietly(declare_model(), method=RandomWalkSampler)
    assert idata.posterior.attrs["method"] == "random_walk"
    assert idata.posterior.sizes["draw"] > 200
    assert_moments(idata.posterior["k"], X @ Y / (X @ X), 0.2 / np.linalg.norm(X))


def test_interrupted_run_resumes_from_the_state_in_its_checkpoint(tmp_path):
    class InterruptedSampler(RandomWalkSampler):
        def adapt_state(self, *arguments):
            raise KeyboardInterrupt

    class ResumedSampler(RandomWalkSampler):
        initialize_state = None

    path = tmp_path / "run.db"
    with pytest.raises(KeyboardInterrupt):
        sample_quietly(declare_model(), method=InterruptedSampler, checkpoint=path)
    resumed = sample_quietly(declare_model(), method=ResumedSampler, checkpoint=path)
    expected = sample_quietly(declare_model(), method=RandomWalkSampler)
    xr.testing.assert_equal(resumed.posterior, expected.posterior)


def test_block_with_missing_coordinates_is_refused():
    class TruncatingSampler(RandomWalkSampler):
        def draw_block(self, state, request):
            return Transition(state, Block(np.zeros((4, 10, 0)), stats={}))

    with pytest.raises(ValueError, match="0 coordinates, but the target has 1"):
        sample_quietly(declare_model(), method=TruncatingSampler)
