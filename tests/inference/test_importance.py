"""The mixture proposal, against densities whose normalizing constants are known."""

import numpy as np
import pytest
from reference import MAX_STANDARD_ERRORS
from scipy import stats

from bmc_pymc.inference.importance.proposal import Proposal
from bmc_pymc.inference.importance.sample import MAX_BATCH_COUNT, ImportanceSample
from bmc_pymc.inference.search.newton import LaplaceApproximation
from bmc_pymc.inference.targets.bounds import Bounds

UNBOUNDED = Bounds(np.full(3, -np.inf), np.full(3, np.inf))
MIXED_BOUNDS = Bounds(np.array([-np.inf, 0.0, -1.0]), np.array([np.inf, np.inf, 3.0]))
STANDARD_MODE = LaplaceApproximation(np.zeros(3), 0.0, np.eye(3))

# Each shape maps standard normals to points, and points back to normals and the log Jacobian.
SHAPES = {
    "thin ridge": (
        lambda u, v, w: (np.exp(u / 4) + 1e-4 * v, u, w + u**2),
        lambda a, b, c: ((b, 1e4 * (a - np.exp(b / 4)), c - b**2), np.log(1e4)),
    ),
    "funnel": (
        lambda u, v, w: (v * np.exp(u), w * np.exp(u), u),
        lambda a, b, c: ((c, a * np.exp(-c), b * np.exp(-c)), -2 * c),
    ),
}


def draw_shape(name, point_count, rng):
    return np.transpose(SHAPES[name][0](*rng.standard_normal((3, point_count))))


def compute_shape_logpdf(name, points):
    with np.errstate(all="ignore"):
        normals, log_jacobian = SHAPES[name][1](*points.T)
        return np.nan_to_num(stats.norm.logpdf(normals).sum(axis=0) + log_jacobian, nan=-np.inf)


def fit_proposal(points, bounds):
    proposal = Proposal.from_modes([STANDARD_MODE], bounds)
    return proposal.fit_points(points, np.ones(len(points)), len(points))


def compute_weights(proposal, compute_logpdf, rng):
    points = proposal.draw_points(40_000, rng)
    is_valid = np.isfinite(points).all(axis=1)
    weights = np.zeros(len(points))
    valid_points = points[is_valid]
    weights[is_valid] = np.exp(compute_logpdf(valid_points) - proposal.compute_logpdf(valid_points))
    return weights


def assert_mean_is_one(weights):
    assert abs(weights.mean() - 1) < MAX_STANDARD_ERRORS * stats.sem(weights)


@pytest.mark.parametrize("name", SHAPES)
def test_one_component_covers_a_curved_shape_with_a_normalized_density(name):
    rng = np.random.default_rng(0)
    proposal = fit_proposal(draw_shape(name, 2_000, rng), UNBOUNDED)
    weights = compute_weights(proposal, lambda points: compute_shape_logpdf(name, points), rng)
    assert_mean_is_one(weights)
    # A normal proposal has an efficiency below 0.001 for the ridge, and below 0.1 for the funnel.
    assert weights.mean() ** 2 / (weights**2).mean() > 0.5


def test_density_is_normalized_with_bounds_and_a_moved_component():
    rng = np.random.default_rng(0)
    normal = stats.multivariate_normal([0, 0.3, -0.5], [[1, 0.3, 0], [0.3, 0.2, 0], [0, 0, 0.5]])
    constrained_proposal = Proposal.from_modes(
        [STANDARD_MODE], MIXED_BOUNDS, np.array([False, True, True])
    )
    proposal = fit_proposal(normal.rvs(500, rng), MIXED_BOUNDS).merge_with(
        constrained_proposal, 0.5
    )
    assert_mean_is_one(compute_weights(proposal.add_component(np.ones(3)), normal.logpdf, rng))


def test_pooled_weights_sum_to_the_integral_after_old_batches_are_dropped():
    rng = np.random.default_rng(0)
    sample = ImportanceSample.create_empty(3)
    for shift in np.linspace(-1, 1, MAX_BATCH_COUNT + 2):
        mode = LaplaceApproximation(np.full(3, shift), 0.0, np.eye(3))
        proposal = Proposal.from_modes([mode], UNBOUNDED)
        points = proposal.draw_points(2_000, rng)
        logp = np.where(points[:, 0] > 0, stats.norm.logpdf(points).sum(axis=1), -np.inf)
        sample = sample.add_batch(proposal, points, logp)
    weights = np.exp(sample.compute_log_weights())
    assert len(sample.proposals) == MAX_BATCH_COUNT
    assert abs(weights.sum() - 0.5) < MAX_STANDARD_ERRORS * np.linalg.norm(weights)
