"""Run nutpie on a compiled log density. This is the only module that uses nutpie's private API.

`nutpie.compile_pymc_model` spends seconds on every call compiling a wrapper around the model. The
wrappers here hold only addresses, so they are compiled once for each installation. They are passed
in `CompiledPyMCModel`, which is not public: nutpie's minor version is capped for that reason.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import nutpie
import pyarrow
from nutpie.compile_pymc import CompiledPyMCModel

from bmc_pymc.backend.allocation import allocate_empty
from bmc_pymc.backend.compiler import compile_callback
from bmc_pymc.backend.kernel import jit
from bmc_pymc.backend.native import NativeFunction
from bmc_pymc.backend.pointers import FLOAT64_BYTES, call_address, cast_to_typed_pointer
from bmc_pymc.inference.targets.whitening import Whitening

type ChainStats = dict[str, np.ndarray]

# nutpie treats a positive return code as a divergence, and ends its message with the code.
_NOT_FINITE_CODE = 3
_BOUNDARY_CODE = 7
# A trajectory that leaves the support within this many standard deviations has met a boundary.
# Beyond that, the integrator has diverged.
_MAX_BOUNDARY_DISTANCE = 30.0
# The fields of the callbacks' context, which is an array of integers.
_FUNCTION, _FUNCTION_TABLE, _SHARED_DIMENSION, _CENTER, _COVARIANCE_FACTOR = range(5)
_POLL_INTERVAL_SECONDS = 0.02
# The sd of the noise that is added to a whitened initial point. nutpie scales its first steps by
# the gradient, and refuses an initial point where the gradient is zero.
_INITIAL_JITTER = 1e-6
_ARVIZ_STAT_NAMES = {
    "logp": "lp",
    "energy": "energy",
    "diverging": "diverging",
    "step_size": "step_size",
    "n_steps": "n_steps",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
    "mean_tree_accept": "acceptance_rate",
}


@jit
def _unwhiten_point(whitened: Any, dimension: int, context: Any, point: Any) -> None:
    """Write the target's coordinates to `point`. The vectors are pointers."""
    size = context[_SHARED_DIMENSION]
    center = cast_to_typed_pointer(context[_CENTER], np.float64)
    factor = cast_to_typed_pointer(context[_COVARIANCE_FACTOR], np.float64)
    for i in range(size):
        offset = 0.0
        for j in range(size):
            offset += factor[i * size + j] * whitened[j]
        point[i] = center[i] + offset
    for i in range(size, dimension):
        point[i] = whitened[i]


def _compute_whitened_logp(
    unsigned_dimension: Any, whitened: Any, gradient: Any, logp: Any, context: Any
) -> int:
    """Write the log density and its gradient in whitened coordinates. Return 0 or an error code."""
    dimension = np.int64(unsigned_dimension)
    scratch = allocate_empty((2 * dimension + 1,), np.float64)
    point_address = np.int64(scratch.ctypes.data)
    point = cast_to_typed_pointer(point_address, np.float64)
    _unwhiten_point(whitened, dimension, context, point)
    # The function writes the log density and the gradient after the point.
    output_address = point_address + FLOAT64_BYTES * dimension
    has_failed = call_address(
        context[_FUNCTION], point_address, output_address, context[_FUNCTION_TABLE]
    )
    if has_failed or not np.isfinite(scratch[dimension]):
        distance = 0.0
        for i in range(dimension):
            distance = max(distance, abs(whitened[i]))
        return _BOUNDARY_CODE if distance < _MAX_BOUNDARY_DISTANCE else _NOT_FINITE_CODE
    logp[0] = scratch[dimension]
    size = context[_SHARED_DIMENSION]
    factor = cast_to_typed_pointer(context[_COVARIANCE_FACTOR], np.float64)
    gradient_sum = 0.0
    for i in range(dimension):
        slope = scratch[dimension + 1 + i]
        gradient[i] = 0.0 if i < size else slope
        gradient_sum += slope
    for i in range(size):
        slope = scratch[dimension + 1 + i]
        for j in range(size):
            gradient[j] += factor[i * size + j] * slope
    return 0 if np.isfinite(gradient_sum) else _NOT_FINITE_CODE


def _expand_draw(dimension: Any, output_size: Any, whitened: Any, point: Any, context: Any) -> int:
    """Write the values that nutpie stores for a draw, which are the target's coordinates."""
    _unwhiten_point(whitened, np.int64(dimension), context, point)
    return 0


@cache
def _compile_callbacks() -> tuple[Any, Any]:
    size = numba.uint64
    array = numba.types.CPointer(numba.float64)
    context = numba.types.CPointer(numba.int64)
    return (
        compile_callback(_compute_whitened_logp, numba.int64(size, array, array, array, context)),
        compile_callback(_expand_draw, numba.int64(size, size, array, array, context)),
    )


def run_chains(
    function: NativeFunction,
    whitening: Whitening,
    initial_points: np.ndarray,
    seeds: np.ndarray,
    thread_count: int,
    report_progress: Callable[[int], object],
    **options: Any,
) -> tuple[np.ndarray, ChainStats]:
    """Return points over (chain, draw, coordinate), and statistics over (chain, draw).

    `options` are keywords of `nutpie.sample`, and include `draws` and `tune`. Each chain is a
    separate run, because nutpie cannot assign an initial point to a particular chain.
    """
    center = np.ascontiguousarray(whitening.center, dtype=float)
    factor = np.ascontiguousarray(whitening.covariance_factor, dtype=float)
    context = np.array(
        [
            function.address,
            function.table_address,
            len(center),
            center.ctypes.data,
            factor.ctypes.data,
        ],
        dtype=np.int64,
    )
    whitened_points = whitening.to_whitened(initial_points)
    iteration_counts = [0] * len(initial_points)

    def start_chain(chain: int) -> Any:
        def record_progress(progress: list[Any]) -> None:
            iteration_counts[chain] = progress[0].finished_draws

        return nutpie.sample(
            _build_model(context, whitened_points[chain]),
            seed=int(seeds[chain]),
            chains=1,
            cores=1,
            blocking=False,
            return_raw_trace=True,
            save_warmup=False,
            progress_bar=False,
            progress_callback=record_progress,
            **options,
        )

    waiting = deque(range(len(initial_points)))
    running: dict[int, Any] = {}
    traces = {}
    reported_count = 0
    try:
        while waiting or running:
            while waiting and len(running) < thread_count:
                chain = waiting.popleft()
                running[chain] = start_chain(chain)
            for chain, sampler in running.items():
                with suppress(TimeoutError):
                    trace = sampler.wait(timeout=_POLL_INTERVAL_SECONDS)
                    traces[chain] = _read_trace(trace, options["draws"])
                    iteration_counts[chain] = options["draws"] + options["tune"]
                    del running[chain]
                    break
            iteration_count = sum(iteration_counts)
            report_progress(iteration_count - reported_count)
            reported_count = iteration_count
    finally:
        for sampler in running.values():
            with suppress(Exception):
                sampler.cancel()
        function.raise_errors()
    points, stats = zip(*(traces[chain] for chain in sorted(traces)), strict=True)
    return np.stack(points), {name: np.stack([s[name] for s in stats]) for name in stats[0]}


def _build_model(context: np.ndarray, initial_point: np.ndarray) -> CompiledPyMCModel:
    dimension = len(initial_point)

    def draw_initial_point(seed: int) -> np.ndarray:
        return initial_point + _INITIAL_JITTER * np.random.default_rng(seed).standard_normal(
            dimension
        )

    compute_logp, expand_draw = _compile_callbacks()
    return CompiledPyMCModel(
        dims={},
        compiled_logp_func=compute_logp,
        compiled_expand_func=expand_draw,
        initial_point_func=draw_initial_point,
        shared_data={},
        shared_var_keys={},
        user_data=context,
        n_expanded=dimension,
        shape_info=(["point"], [slice(dimension)], [(dimension,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=dimension,
        _shapes={"point": (dimension,)},
        _coords={},
    )


def _read_trace(trace: Any, draw_count: int) -> tuple[np.ndarray, ChainStats]:
    (draw_table,), (stat_table,) = trace.get_arrow_trace()
    draw_table = draw_table.slice(draw_table.num_rows - draw_count)
    stat_table = stat_table.slice(stat_table.num_rows - draw_count)
    stats = {new: stat_table.column(old).to_numpy() for old, new in _ARVIZ_STAT_NAMES.items()}
    # A trajectory that ends at a constraint, or where the simulator fails, has not diverged.
    hit_boundary = np.zeros(draw_count, dtype=bool)
    if stats["diverging"].any():
        messages = stat_table.column("divergence_message").to_pylist()
        hit_boundary = np.array([str(text).endswith(f" {_BOUNDARY_CODE}") for text in messages])
    stats |= {"diverging": stats["diverging"] & ~hit_boundary, "hit_boundary": hit_boundary}
    points = pyarrow.array(draw_table.column("point")).flatten().to_numpy()
    return points.reshape(draw_count, -1), stats
