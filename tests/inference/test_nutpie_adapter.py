"""Contract tests of the private behavior of nutpie that the adapter relies on."""

import dataclasses
import time

import numpy as np
import pytensor.tensor as pt
import pytest
from nutpie.compile_pymc import CompiledPyMCModel

from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.inference.samplers.nutpie_adapter import run_chains
from bmc_pymc.inference.targets.whitening import Whitening

# The first two coordinates are whitened, and the third is not.
WHITENING = Whitening(np.array([1.0, -2.0]), np.array([[2.0, 0.0], [0.5, 0.3]]))
MEAN = np.array([1.0, -2.0, 0.0])
POINT = pt.tensor(dtype="float64", shape=(3,))
NORMAL_LOGP = -0.5 * pt.sqr(POINT - MEAN).sum()
DRAW_COUNT = 500
WARMUP_COUNT = 100


def run_two_chains(
    logp, initial_points=(MEAN, MEAN), report_progress=lambda count: None, **options
):
    return run_chains(
        NativeFunction({POINT: (3,)}, [logp], gradient_input_count=1),
        WHITENING,
        np.array(initial_points),
        seeds=np.array([1, 2]),
        thread_count=2,
        report_progress=report_progress,
        **{"draws": DRAW_COUNT, "tune": WARMUP_COUNT} | options,
    )


def test_compiled_model_has_the_fields_that_the_adapter_sets():
    expected = (
        "dims compiled_logp_func compiled_expand_func initial_point_func shared_data "
        "shared_var_keys user_data n_expanded shape_info logp_func expand_func _n_dim _shapes "
        "_coords"
    )
    fields = dataclasses.fields(CompiledPyMCModel)
    assert {field.name for field in fields} >= set(expected.split())
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    assert required <= set(expected.split())


def test_raw_trace_has_the_expanded_draws_and_their_statistics():
    points, stats = run_two_chains(NORMAL_LOGP, maxdepth=2)
    assert points.shape == (2, DRAW_COUNT, 3)
    assert {values.shape for values in stats.values()} == {(2, DRAW_COUNT)}
    np.testing.assert_allclose(stats["lp"], -0.5 * ((points - MEAN) ** 2).sum(axis=2))
    assert stats["tree_depth"].max() == 2
    assert stats["reached_max_treedepth"].any()
    # With a wrong gradient, the adapted step would be far smaller.
    assert stats["step_size"].min() > 0.1


def test_each_chain_starts_at_its_initial_point():
    separation = 20.0
    logp = NORMAL_LOGP + separation * pt.abs(POINT[2])
    offset = np.array([0, 0, separation])
    points, _ = run_two_chains(logp, [MEAN + offset, MEAN - offset])
    assert (points[0, :, 2] > 0).all()
    assert (points[1, :, 2] < 0).all()


def test_return_code_separates_a_boundary_from_a_divergence():
    is_inside = POINT[2] < 0.5
    points, stats = run_two_chains(pt.switch(is_inside, NORMAL_LOGP, -np.inf))
    assert points[..., 2].max() < 0.5
    assert stats["hit_boundary"].any()
    assert not stats["diverging"].any()

    _, stats = run_two_chains(NORMAL_LOGP - 1e6 * (1 - is_inside.astype(float)))
    assert stats["diverging"].any()
    assert not stats["hit_boundary"].any()


def test_progress_adds_up_to_the_iteration_count():
    counts = []
    run_two_chains(NORMAL_LOGP, report_progress=counts.append)
    assert sum(counts) == 2 * (DRAW_COUNT + WARMUP_COUNT)


def test_running_chains_report_progress_and_can_be_cancelled():
    def interrupt_on_progress(count):
        if count:
            raise KeyboardInterrupt(count)

    draw_count = 5_000_000
    with pytest.raises(KeyboardInterrupt) as interrupt:
        run_two_chains(NORMAL_LOGP, report_progress=interrupt_on_progress, draws=draw_count)
    assert interrupt.value.args[0] < draw_count
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.1
