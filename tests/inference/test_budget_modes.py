"""`sample(max_calls=...)` on posteriors with several maxima: it finds the modes, or says so."""

from contextlib import closing, contextmanager

import numpy as np
import pymc as pm
import pytest
from hard_posteriors import PROBLEMS
from reference import make_black_box, sample_quietly

import bmc_pymc as bmc
from bmc_pymc.inference.surrogate.density import SplitDensity
from bmc_pymc.inference.surrogate.dispatch import CallDispatcher
from bmc_pymc.inference.surrogate.exploration import Exploration
from bmc_pymc.inference.surrogate.layout import RunLayout
from bmc_pymc.inference.surrogate.linear_model import SearchSpace
from bmc_pymc.inference.surrogate.runs import RunTable
from bmc_pymc.inference.surrogate.stopping import SearchEvidence
from bmc_pymc.inference.surrogate.store import CallStore
from bmc_pymc.inference.surrogate.trust_region import TrustRegionSearch
from bmc_pymc.inference.targets.builder import build_target

# More calls than any search below makes.
MAX_CALL_COUNT = 1_000


def build_search_space(model):
    target = build_target(model)
    return SearchSpace.from_density(SplitDensity(target, RunLayout.from_target(target)))


@contextmanager
def open_run_table(space):
    layout = space.density.layout
    dispatcher = CallDispatcher(layout.call_groups, None)
    with closing(CallStore(None, {}, 0, 1)) as store:
        yield RunTable(layout, MAX_CALL_COUNT, 1, dispatcher, store, lambda call_count: None)


def generate_explorations(model, run_limit, seed_count):
    """Yield the search of `model` for each seed, without the surrogate and the sampler."""
    space = build_search_space(model)
    for seed in range(seed_count):
        with open_run_table(space) as runs:
            exploration = Exploration(space, runs, np.random.default_rng(seed))
            exploration.search_modes(run_limit, run_limit)
        yield exploration


def test_local_search_is_not_diverted_by_the_runs_at_a_known_mode():
    def find_end(start, runs):
        search = TrustRegionSearch(space, runs, start)
        for _ in range(5):
            search.take_step()
        return search.center.point

    space = build_search_space(PROBLEMS["two_peaks"].build_model(is_black_box=True))
    with open_run_table(space) as used_runs, open_run_table(space) as new_runs:
        exploration = Exploration(space, used_runs, np.random.default_rng(0))
        exploration.search_modes(100, 100)
        start = exploration.design[0]
        new_runs.add_runs(start.inputs[None])
        np.testing.assert_allclose(find_end(start, used_runs), find_end(start, new_runs))


@pytest.mark.parametrize(
    ("name", "mode_count"),
    [
        ("two_peaks", 2),
        pytest.param("three_peaks", 6, marks=pytest.mark.broad),
        pytest.param("aliased_frequency", 8, marks=pytest.mark.broad),
        pytest.param("grating_lobes", 16, marks=pytest.mark.broad),
    ],
)
def test_search_with_a_missing_mode_is_not_accepted(name, mode_count):
    model = PROBLEMS[name].build_model(is_black_box=True)
    for exploration in generate_explorations(model, run_limit=300, seed_count=3):
        message = exploration.collect_evidence().diagnose_search()
        assert message or len(exploration.modes) == mode_count


def test_searches_find_a_mirror_mode_that_is_not_an_image():
    """The two modes have equal basins, and no exchange or sign change maps one to the other."""

    def simulate_response(x, position):
        return np.exp(-((x - np.abs(position - 5)) ** 2))

    x = np.linspace(0, 5, 20)
    data = {"x": x, "y": np.random.default_rng(0).normal(simulate_response(x, 7.0), 0.05)}
    priors = {"position": pm.Uniform.dist(0, 10)}
    model = bmc.epistemic_model(
        make_black_box(simulate_response), data, observed="y", priors=priors, noise=0.05
    )
    for exploration in generate_explorations(model, run_limit=200, seed_count=4):
        positions = sorted(mode.model.center.inputs[0] for mode in exploration.modes)
        np.testing.assert_allclose(positions, [3, 7], atol=0.1)


def test_image_reveals_a_sign_symmetry_after_one_search():
    def simulate_response(x, gain, load):
        return gain * load * x + load**2

    x = np.linspace(0, 1, 10)
    data = {"x": x, "y": np.random.default_rng(0).normal(simulate_response(x, 1.0, 1.0), 0.02)}
    priors = {"gain": pm.Normal.dist(1, 1), "load": pm.Normal.dist(1, 1.5)}
    model = bmc.epistemic_model(
        make_black_box(simulate_response), data, observed="y", priors=priors, noise=0.02
    )
    for exploration in generate_explorations(model, run_limit=40, seed_count=3):
        assert sorted(np.sign(mode.model.center.inputs[0]) for mode in exploration.modes) == [-1, 1]


@pytest.mark.parametrize(
    ("fields", "is_sufficient", "message"),
    [
        ({"search_count": 2, "hit_counts": [2]}, True, ""),
        ({"hit_counts": [5], "has_similar_maximum": True}, True, ""),
        ({"hit_counts": [4], "has_similar_maximum": True}, False, "which 4 reached"),
        ({"hit_counts": [2], "change_ratio": 0.1}, False, "which 2 reached"),
        ({"hit_counts": [3], "change_ratio": 0.1}, False, ""),
        ({"hit_counts": [5, 4]}, True, ""),
        ({"hit_counts": [5, 5], "quality": "fair"}, False, "found 2 modes"),
        ({"hit_counts": [4, 4]}, False, "found 2 modes"),
        ({"hit_counts": [12], "has_unfinished_rival": True}, False, "possible further mode"),
    ],
)
def test_stopping_rule(fields, is_sufficient, message):
    defaults = {
        "search_count": 12,
        "quality": "good",
        "has_similar_maximum": False,
        "has_unfinished_rival": False,
        "change_ratio": 1.0,
    }
    evidence = SearchEvidence(**defaults | fields)
    assert evidence.is_sufficient == is_sufficient
    assert message in evidence.diagnose_search()
    assert bool(evidence.diagnose_search()) == bool(message)


@pytest.mark.broad
def test_unresolved_modes_give_an_unconverged_result():
    model = PROBLEMS["aliased_frequency"].build_model(is_black_box=True)
    with pytest.warns(bmc.ConvergenceWarning, match="increase max_calls=200"):
        attrs = sample_quietly(model, max_calls=200, cores=1).posterior.attrs
    assert attrs["converged"] == 0
    assert "rule out" in attrs["surrogate_problem"]
