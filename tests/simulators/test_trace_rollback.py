"""After a failed or successful trace, the user's objects are in their original state."""

import contextvars
import ctypes
import functools
import sys
import threading
import types

import numpy as np
import pymc as pm
import pytest
from reference import simulate_equation_4, simulate_line
from scipy.integrate import ode

import bmc_pymc as bmc
from bmc_pymc.analysis.margins.downstream import DownstreamFunction

DATA = simulate_equation_4(6)  # Synthetic.
GLOBAL_CACHE = {}
last_gain = None


def compute_cached(cache, x, k):
    """A tracer left under "k" makes every later call fail at the comparison."""
    previous = cache.get("k", -1.0)
    cache["k"] = k
    if previous != k:
        cache["square"] = k**2
    return cache["square"] * x


class Solver:
    def __init__(self):
        self.lock = threading.Lock()
        self.library = ctypes.CDLL(None)

    def __call__(self, x, k):
        return compute_cached(vars(self), x, k)


class SlottedSolver:
    __slots__ = ("k",)

    def run(self, x, k):
        previous = getattr(self, "k", -1.0)
        self.k = k
        return k**2 * x if previous != k else previous**2 * x


class ClassLevelSolver:
    @classmethod
    def run(cls, x, k):
        previous = getattr(cls, "k", -1.0)
        cls.k = k
        return k**2 * x if previous != k else previous**2 * x


def create_closure():
    stored = -1.0

    def simulate(x, k):
        nonlocal stored
        previous = stored
        stored = k
        return k**2 * x if previous != k else previous**2 * x

    return simulate


def use_global_name(x, k):
    global last_gain
    previous = last_gain
    last_gain = k
    return k**2 * x if previous is None or previous != k else previous**2 * x


@functools.lru_cache(maxsize=4)
def get_workspace(key):
    return {}


def create_simulator_with_module_cache():
    helper = types.ModuleType("helper")
    helper.cache = {}
    return lambda x, k: compute_cached(helper.cache, x, k)


def create_simulator_with_nested_cache():
    state = types.SimpleNamespace(levels=[({},)])
    return lambda x, k: compute_cached(state.levels[0][0], x, k)


SIMULATOR_FACTORIES = {
    "callable object that cannot be copied": Solver,
    "bound method with slots": lambda: SlottedSolver().run,
    "class attribute": lambda: ClassLevelSolver.run,
    "closure": create_closure,
    "partial": lambda: functools.partial(compute_cached, {}),
    "default argument": lambda: lambda x, k, cache={}: compute_cached(cache, x, k),
    "global dict": lambda: lambda x, k: compute_cached(GLOBAL_CACHE, x, k),
    "global name": lambda: use_global_name,
    "lru_cache": lambda: lambda x, k: compute_cached(get_workspace("fixed key"), x, k),
    "module attribute": create_simulator_with_module_cache,
    "nested containers": create_simulator_with_nested_cache,
}


def declare_model(simulator, **options):
    priors = {"k": pm.Uniform.dist(0, 2)}
    return bmc.epistemic_model(simulator, DATA, observed="y", priors=priors, noise=0.1, **options)


@pytest.mark.parametrize("name", SIMULATOR_FACTORIES)
def test_simulator_works_after_a_failed_trace(name):
    simulator = SIMULATOR_FACTORIES[name]()
    model = declare_model(simulator)
    np.testing.assert_allclose(model.problem.compute_eta({"k": np.array([1.5])})[0], 2.25 * DATA.x)
    np.testing.assert_allclose(simulator(DATA.x.to_numpy(), 3.0), 9 * DATA.x)


def test_successful_trace_leaves_only_plain_values():
    history = []
    outputs = {}

    def simulate(x, k):
        history.append(k)
        outputs["y"] = k * x
        return outputs["y"]

    assert not declare_model(simulate).problem.simulator.is_black_box
    assert {type(k) for k in history} == {np.float64}
    assert type(outputs["y"]) is np.ndarray


def test_scipy_solver_and_context_variable_hold_no_tracer():
    solver = ode(lambda time, state, k: k)
    gain = contextvars.ContextVar("gain")

    def simulate(x, k):
        solver.set_f_params(k)
        gain.set(k)
        return k * x

    model = declare_model(simulate)
    DownstreamFunction(lambda k: simulate(1.0, k), ["k"], {}, None, False)._trace_graph()
    assert not model.problem.simulator.is_black_box
    assert type(solver.f_params[0]) is type(gain.get()) is np.float64


def test_constraint_and_propagated_function_leave_only_plain_values():
    history = []
    declare_model(simulate_line, constraint=lambda k: history.append(k) or k < 1 or k > 1.5)
    function = DownstreamFunction(lambda k: history.append(k) or 2 * k, ["k"], {}, None, False)
    function.trace_and_verify({"k": np.linspace(0, 1, 10)})
    assert function.is_traced
    assert {type(k) for k in history} == {np.float64}


@pytest.mark.broad
def test_plain_state_of_an_interrupted_call_is_rolled_back():
    state = types.SimpleNamespace(is_running=False, workspace=np.zeros(len(DATA)))

    def simulate(x, k):
        assert not state.is_running
        state.is_running = True
        state.workspace += 1
        output = float(k) * x * state.workspace
        state.workspace -= 1
        state.is_running = False
        return output

    model = declare_model(simulate)
    np.testing.assert_allclose(model.problem.compute_eta({"k": np.array([1.5])})[0], 1.5 * DATA.x)


def test_file_that_a_trace_reopened_stays_open(tmp_path):
    state = types.SimpleNamespace(log=(tmp_path / "log").open("w"))

    def simulate(x, k):
        state.log.write("end of call\n")
        state.log.close()
        state.log = (tmp_path / "log").open("a")
        return float(k) * x

    declare_model(simulate)
    assert not state.log.closed
    state.log.close()


def test_monitoring_ends_with_the_trace():
    declare_model(lambda x, k: float(k) * x)
    assert "bmc_pymc" not in map(sys.monitoring.get_tool, range(6))
