"""Run the chains of `pm.sample` in this process, or in new interpreters if they are slow."""

import os
import time
from functools import partial
from math import ceil
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
from loky.backend.context import LokyContext
from loky.backend.process import LokyProcess
from loky.backend.utils import kill_process_tree
from pymc.step_methods.arraystep import PopulationArrayStepShared
from pymc.step_methods.compound import CompoundStep

from bmc_pymc.backend.evaluation import evaluate_graphs
from bmc_pymc.core.errors import SimulatorError
from bmc_pymc.core.processes import (
    PICKLING_MODES,
    WORKER_DEATH_MESSAGE,
    can_start_processes,
    start_pool,
    warn_of_serial_fallback,
)
from bmc_pymc.core.worker_runtime import export_warning_filters, run_calls, run_process

type Point = dict[str, np.ndarray]

# Seconds for a probe process and then the chains' processes to import PyMC and load the model.
_STARTUP_DURATION = 10.0
# Seconds of sampling from which the duration of the run is extrapolated.
_MIN_TIMED_DURATION = 1.0
# Seconds that an aborted chain has to exit before it is killed.
_ABORT_TIMEOUT = 0.5
# A worker is verified at up to this many points. Each evaluation of the log density may be slow.
_MAX_PROBE_COUNT = 8
# The relative shift of the points at which a worker is verified. It is large enough to miss a black
# box's cache of recent calls, and too small to leave the support.
_PROBE_JITTER = 1e-9
# A worker's error may be this multiple of the largest difference between two local evaluations.
_MAX_ERROR_TO_NOISE_RATIO = 10.0


class _DeferredPickle:
    """A wrapper that pickles `value` when it is itself pickled, and unpickles as those bytes.

    PyMC's pipes and shared arrays can be pickled only while a process starts.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(ForkingPickler.dumps(self._value)),)


class _ChainProcess(LokyProcess):
    def join(self, timeout: float | None = None) -> None:
        """PyMC passes a `timeout` when it aborts a run, and doubles it for each busy process."""
        super().join(None if timeout is None else min(timeout, _ABORT_TIMEOUT))


class _ChainContext(LokyContext):
    """A multiprocessing context for `pm.sample`, which records the processes that it creates."""

    def __init__(self) -> None:
        self.processes: list[Any] = []

    def Process(self, target: Any, args: tuple[Any, ...], **options: Any) -> Any:
        fastmath_flag = f"numba__fastmath={pytensor.config.numba__fastmath}"
        process = _ChainProcess(
            target=run_process,
            args=(os.getpid(), _DeferredPickle((target, args)), export_warning_filters()),
            env={"PYTENSOR_FLAGS": f"{os.environ.get('PYTENSOR_FLAGS', '')},{fastmath_flag}"},
            **options,
        )
        self.processes.append(process)
        return process

    def kill_processes(self) -> None:
        for process in self.processes:
            if process.is_alive():
                kill_process_tree(process)


class _RestartInWorkers(Exception):
    """Ends a sequential run whose chains will finish sooner in worker processes."""


class _ChainInterrupted(Exception):
    """Replaces a `KeyboardInterrupt`, which PyMC's loop over the chains would catch."""


class _SequentialRunMonitor:
    """A `pm.sample` callback that raises `_RestartInWorkers` once that would save time."""

    def __init__(self, verifier: _WorkerVerifier, step_count: int, chains: int, cores: int) -> None:
        self._verifier = verifier
        self._total_step_count = step_count * chains
        self._parallel_step_count = step_count * ceil(chains / cores)
        self._points: list[Point] = []
        self._start_time = 0.0
        self._is_decided = False

    def __call__(self, trace: Any, draw: Any) -> None:
        if self._is_decided:
            return
        timed_step_count = len(self._points)
        self._points.append(draw.point)
        if not timed_step_count:
            # The first step includes the compilation.
            self._start_time = time.perf_counter()
            return
        elapsed = time.perf_counter() - self._start_time
        if elapsed < _MIN_TIMED_DURATION:
            return
        self._is_decided = True
        saved_step_count = self._total_step_count - timed_step_count - self._parallel_step_count
        saves_time = saved_step_count * elapsed / timed_step_count > _STARTUP_DURATION
        stride = ceil(len(self._points) / _MAX_PROBE_COUNT)
        if saves_time and self._verifier.verify_workers(self._points[::stride]):
            raise _RestartInWorkers


def _evaluate_log_density(logp: Any, value_vars: list[Any], points: list[Point]) -> np.ndarray:
    inputs = [{variable: point[variable.name] for variable in value_vars} for point in points]
    return np.array([evaluate_graphs([logp], values)[0] for values in inputs])


def _jitter_point(point: Point) -> Point:
    return {
        name: value + _PROBE_JITTER * (1 + abs(value)) if value.dtype.kind == "f" else value
        for name, value in point.items()
    }


class _WorkerVerifier:
    """Finds the `pickling_mode` with which a new process reproduces the model's log density."""

    def __init__(self, model: pm.Model, steps: list[Any]) -> None:
        self._model = model
        self._steps = steps
        self.pickling_mode = PICKLING_MODES[0]

    def verify_workers(self, points: list[Point]) -> bool:
        """Return whether a worker reproduces the log density near `points`, and warn if not."""
        points = [_jitter_point(point) for point in points]
        function = partial(_evaluate_log_density, self._model.logp(), self._model.value_vars)
        payloads: dict[bytes, Any] = {}
        for pickling_mode in PICKLING_MODES:
            try:
                with pickling_mode():
                    # The steps are included to check that a worker can load them.
                    contents = ([function, self._steps], export_warning_filters())
                    payloads.setdefault(cloudpickle.dumps(contents), pickling_mode)
            except Exception:
                continue
        reason = "the model cannot be pickled"
        expected = function(points) if payloads else np.empty(0)
        for payload, pickling_mode in payloads.items():
            if self._reproduces_log_density(payload, points, expected):
                self.pickling_mode = pickling_mode
                return True
            reason = "a worker process did not reproduce the log density"
        warn_of_serial_fallback(reason)
        return False

    def _reproduces_log_density(
        self, payload: bytes, points: list[Point], expected: np.ndarray
    ) -> bool:
        """Return whether the pickled function in `payload` gives `expected` in a new process."""
        pool = start_pool(1)
        try:
            (result,) = pool.submit(run_calls, payload, [(0, (points,), {})]).result()
        except Exception:
            return False
        finally:
            pool.shutdown(kill_workers=True)
        if isinstance(result, str) or not np.isfinite(expected).any():
            return False
        if np.array_equal(result, expected, equal_nan=True):
            return True
        # The copy's cache lacks these points, so it shows how closely local calls repeat.
        (local_copy, _), _ = cloudpickle.loads(payload)
        noise = np.abs(local_copy(points) - expected).max()
        return bool(np.abs(result - expected).max() <= _MAX_ERROR_TO_NOISE_RATIO * noise)


def _flatten_steps(step: Any) -> list[Any]:
    """Return the step methods in `step`, which may be None, a sequence or a `CompoundStep`."""
    if isinstance(step, list | tuple):
        return [method for member in step for method in _flatten_steps(member)]
    if isinstance(step, CompoundStep):
        return _flatten_steps(step.methods)
    return [] if step is None else [step]


def _call_pymc_sample(options: dict[str, Any]) -> Any:
    """Return `pm.sample(**options)`, and raise `KeyboardInterrupt` if tuning was interrupted."""
    try:
        return pm.sample(**options)
    except ValueError as error:
        # PyMC catches Ctrl-C, and raises this if no chain had finished tuning.
        if str(error).startswith("Not enough samples"):
            raise KeyboardInterrupt from None
        raise


def _sample_sequentially(monitor: Any, step_count: int, options: dict[str, Any]) -> Any:
    """Run the chains one after another, and leave the step methods in their initial state."""
    steps = _flatten_steps(options.get("step"))
    initial_states = [step.sampling_state for step in steps]
    completed_step_count = 0

    def handle_draw(trace: Any, draw: Any) -> None:
        nonlocal completed_step_count
        # PyMC handles Ctrl-C by going on to the next chain.
        if completed_step_count < draw.chain * step_count:
            raise _ChainInterrupted
        completed_step_count += 1
        if monitor is not None:
            monitor(trace=trace, draw=draw)

    try:
        return _call_pymc_sample(options | {"cores": 1, "callback": handle_draw})
    except _ChainInterrupted:
        raise KeyboardInterrupt from None
    finally:
        for step, state in zip(steps, initial_states, strict=True):
            if hasattr(step, "reset_tuning"):
                step.reset_tuning()
            step.sampling_state = state


def sample_without_forking(**options: Any) -> Any:
    """Return `pm.sample(**options)`, whose draws do not depend on where the chains run.

    `options` must include `model`, `draws`, `tune`, `chains`, `cores` and an integer `random_seed`.
    """
    context = _ChainContext()
    # With `blas_cores` set, a threaded solver's thread count would depend on the process.
    options = {"blas_cores": None, "mp_ctx": context} | options
    model = options["model"]
    steps = _flatten_steps(options.get("step"))
    if any(isinstance(step, PopulationArrayStepShared) for step in steps):
        # PyMC ignores `mp_ctx` for these, and its processes would run the user's script again.
        return _call_pymc_sample(options | {"cores": 1})

    step_count = options["draws"] + options["tune"]
    cores = min(options["cores"], options["chains"]) if can_start_processes() else 1
    verifier = _WorkerVerifier(model, steps)
    if cores == 1 or "callback" in options or "trace" in options:
        # A restart would repeat draws that the user's callback or trace has already received.
        if cores == 1 or not verifier.verify_workers([model.initial_point()]):
            return _sample_sequentially(options.get("callback"), step_count, options)
    else:
        monitor = _SequentialRunMonitor(verifier, step_count, options["chains"], cores)
        try:
            return _sample_sequentially(monitor, step_count, options)
        except _RestartInWorkers:
            pass
    try:
        with verifier.pickling_mode():
            return _call_pymc_sample(options)
    except (EOFError, ConnectionError) as error:
        raise SimulatorError(WORKER_DEATH_MESSAGE) from error
    finally:
        context.kill_processes()
