"""Growth of time and memory with a tenfold problem size, and the time of each public function."""

import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pymc as pm
import ramp
from emulators import FIT_OPTIONS, build_input_table, simulate_pulse
from measure import measure_time, reference
from workloads import HierarchicalWorkload, LineWorkload

import bmc_pymc as bmc
from bmc_pymc.inference.targets.builder import build_target


def measure_cost(function, repeat_count=3):
    """Return the minimum CPU seconds of `function`, and its peak Python and NumPy bytes."""
    times = []
    for _ in range(repeat_count):
        with measure_time() as elapsed:
            function()
        times.append(elapsed.cpu)
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([min(times), peak_bytes])


def measure_gradient(model):
    """Return the CPU seconds and scratch bytes of one gradient of the log density."""
    target = build_target(model)
    points = np.tile(target.layout.pad_points(target.prior_center[None]), (200, 1))
    # tracemalloc cannot see the interpreter's scratch memory, so read its size from the bytecode.
    scratch_bytes = np.nan if target.function.is_compiled else 8 * target.function._arrays[0][2]
    return np.array([measure_cost(lambda: target.function(points), 9)[0] / 200, scratch_bytes])


def declare_workload_model(workload):
    return workload.declare_bmc_model(workload.simulate_data())


def measure_emulator_fit(run_count):
    x = np.random.default_rng(0).random((run_count, 6))
    grid = {"time": np.linspace(0, 1, 200)}
    return measure_cost(
        lambda: bmc.Emulator.fit(build_input_table(x), simulate_pulse(x), x=grid, **FIT_OPTIONS), 1
    )


def print_scaling():
    model = declare_workload_model(HierarchicalWorkload(50, 10, 0.05, is_linear=False))
    idata = reference.sample_quietly(model)
    # Each function multiplies the count in its label by `factor`, and returns (seconds, bytes).
    cases = {
        "gradient, equation 3, 10,000 rows": lambda factor: measure_gradient(
            declare_workload_model(LineWorkload(10_000 * factor))
        ),
        "gradient, equation 4, 1,000 rows": lambda factor: measure_gradient(
            declare_workload_model(HierarchicalWorkload(1_000 * factor, 1, 0.01))
        ),
        "gradient, 20 linear experiments": lambda factor: measure_gradient(
            declare_workload_model(HierarchicalWorkload(20 * factor, 10, 0.05))
        ),
        "gradient, 50 nonlinear experiments": lambda factor: measure_gradient(
            declare_workload_model(HierarchicalWorkload(50 * factor, 10, 0.05, is_linear=False))
        ),
        "gradient, discrepancy, 200 points": lambda factor: measure_gradient(
            ramp.declare_model(ramp.simulate_data(200 * factor))
        ),
        "prediction, 500 rows": lambda factor: measure_cost(
            lambda: bmc.predict(model, idata, {"x": np.linspace(0, 3, 500 * factor)}), 1
        ),
        "emulator fit, 5,000 runs": lambda factor: measure_emulator_fit(5_000 * factor),
    }
    for label, measure_case in cases.items():
        baseline = measure_case(1)
        time_ratio, memory_ratio = measure_case(10) / baseline
        print(
            f"{label:<36}{baseline[0]:10.2g} s; "
            f"tenfold: {time_ratio:.1f} in time, {memory_ratio:.1f} in memory",
            flush=True,
        )


def print_public_function_times(workload):
    data = workload.simulate_data()
    seconds = {}

    def call_timed(function, *arguments, **options):
        with measure_time() as elapsed:
            result = function(*arguments, **options)
        seconds[function.__name__] = elapsed.wall
        return result

    model = call_timed(workload.declare_bmc_model, data)
    idata = call_timed(bmc.sample, model, **FIT_OPTIONS)
    call_timed(bmc.check, model, idata)
    call_timed(bmc.simulate, model, {"k_mu": 1, "k_sigma": 0.1})
    predicted = call_timed(bmc.predict, model, idata, data[["x"]][: len(data) // 100 + 5])
    call_timed(bmc.tolerance_limit, predicted, "y")
    call_timed(bmc.variance_split, predicted, "y")
    call_timed(bmc.validate, model, idata, data)
    call_timed(bmc.compare, model, {"one": idata})
    result = call_timed(bmc.propagate, model, idata, lambda k: np.exp(k), **FIT_OPTIONS)
    call_timed(bmc.pbox, result)
    call_timed(bmc.exceedance, result, above=3.5)
    call_timed(
        bmc.sobol, lambda k, load: k * load, idata, {"load": pm.Normal.dist(1, 0.1)}, **FIT_OPTIONS
    )
    with tempfile.TemporaryDirectory() as directory:
        call_timed(bmc.report, model, idata, Path(directory, "report.html"))
        call_timed(bmc.save, idata, Path(directory, "fit.nc"))
    print(
        f"{len(data):,} rows:",
        ", ".join(f"{name} {wall:.2f}" for name, wall in seconds.items()),
        flush=True,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for shot_count, readings_per_shot in ((10, 8), (400, 25)):
        print_public_function_times(
            HierarchicalWorkload(shot_count, readings_per_shot, 0.05, is_linear=False)
        )
    print_scaling()
