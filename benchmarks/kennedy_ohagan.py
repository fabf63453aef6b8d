"""Time from declaration to a converged answer on `ramp.py`, against dense MvNormals in PyMC.

The baselines would take many minutes, so part of their work is timed and extrapolated.
"""

import os
import subprocess
import sys
import tempfile
import warnings

import numpy as np
import nutpie
import pymc as pm
import ramp
from measure import compute_min_ess, measure_time, reference

from bmc_pymc.inference.targets.builder import build_target
from bmc_pymc.model.default_priors import LENGTHSCALE_LOG_SD

CHAIN_COUNT = 4
CORE_COUNT = 2
TARGET_ESS = 400
SCALE_NAMES = ("sigma", "discrepancy_sigma", "discrepancy_lengthscale")
QUIET_OPTIONS = {"random_seed": 1, "progressbar": False}


def declare_dense_pymc_model(data, bmc_model):
    """Declare the same model and priors, with one dense MvNormal an experiment."""
    scale = {name: bmc_model[f"{name}_prior_scale"].get_value() for name in SCALE_NAMES}
    with pm.Model() as model:
        physical = {
            name: pm.Uniform(name, *bounds) for name, bounds in ramp.PHYSICAL_BOUNDS.items()
        }
        physical["density"] = pm.Normal("density", 1, ramp.NUISANCE_SDS["density"])
        nuisance = {
            name: pm.Normal(name, 1, sd, shape=ramp.SHOT_COUNT)
            for name, sd in ramp.NUISANCE_SDS.items()
            if name != "density"
        }
        noise, discrepancy_sigma = (
            pm.HalfStudentT(name, nu=3, sigma=scale[name]) for name in SCALE_NAMES[:2]
        )
        lengthscale = pm.LogNormal(
            SCALE_NAMES[2], np.log(scale[SCALE_NAMES[2]]), LENGTHSCALE_LOG_SD
        )
        kernel = discrepancy_sigma**2 * pm.gp.cov.Matern52(
            1, ls=lengthscale
        ) + pm.gp.cov.WhiteNoise(noise)
        for j, shot in data.groupby("shot"):
            time = shot.time.to_numpy()
            shot_values = {name: values[j] for name, values in nuisance.items()}
            mean = ramp.simulate_velocity(time, shot.drive.to_numpy(), **physical, **shot_values)
            pm.MvNormal(f"v{j}", mean, kernel(time[:, None]), observed=shot.v)
    return model


def print_bmc_seconds():
    """In a subprocess, print the seconds to an ESS of 400, for a default fit, and for a cut."""
    data = ramp.simulate_data()
    with measure_time() as elapsed, warnings.catch_warnings(action="ignore"):
        idata = reference.sample_quietly(ramp.declare_model(data), draws=150, cores=CORE_COUNT)
    assert (
        compute_min_ess(idata, [*ramp.PHYSICAL_BOUNDS, *ramp.NUISANCE_SDS, *SCALE_NAMES])
        >= TARGET_ESS
    )
    print(elapsed.wall)
    for cut in (None, list(ramp.NUISANCE_SDS)):
        with measure_time() as elapsed:
            idata = reference.sample_quietly(ramp.declare_model(data), cut=cut, cores=CORE_COUNT)
        assert idata.posterior.attrs["converged"]
        print(elapsed.wall)


def measure_bmc_seconds(label, **cache_variables):
    """Time the fits in a new process, and return the seconds of the default fit and the cut."""
    environment = os.environ | cache_variables
    command = [sys.executable, __file__, "bmc"]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True)
    first_seconds, standard_seconds, cut_seconds = map(float, output.stdout.split())
    print(
        f"{label}: ESS {TARGET_ESS} in {first_seconds:.1f} s; "
        f"then by default {standard_seconds:.1f} s, cut {cut_seconds:.1f} s"
    )
    return standard_seconds, cut_seconds


def estimate_dense_seconds(data):
    """Estimate the dense model's time as compilation plus gradient count times gradient time.

    The count comes from the bmc model in plain nutpie, which has the same density and coordinates.
    """
    model = ramp.declare_model(data)
    idata = nutpie.sample(
        nutpie.compile_pymc_model(model), chains=CHAIN_COUNT, seed=1, progress_bar=False
    )
    ess = compute_min_ess(idata, [*ramp.PHYSICAL_BOUNDS, *ramp.NUISANCE_SDS, *SCALE_NAMES])
    sampling_steps = idata.sample_stats["n_steps"].sum()
    gradient_count = idata.warmup_sample_stats["n_steps"].sum() + sampling_steps * TARGET_ESS / ess
    dense_model = declare_dense_pymc_model(data, model)
    with measure_time() as compile_time:
        compiled = nutpie.compile_pymc_model(dense_model)
    with measure_time() as elapsed:
        short_idata = nutpie.sample(
            compiled, chains=CORE_COUNT, draws=20, tune=20, maxdepth=5, seed=1, progress_bar=False
        )
    seconds_per_gradient = elapsed.wall / float(
        short_idata.warmup_sample_stats["n_steps"].sum() + short_idata.sample_stats["n_steps"].sum()
    )
    total_seconds = compile_time.wall + seconds_per_gradient * float(gradient_count)
    print(
        f"dense: {compile_time.wall:.0f} s to compile, "
        f"{float(gradient_count):,.0f} gradients "
        f"at {1e3 * seconds_per_gradient:.1f} ms: {total_seconds:.0f} s"
    )
    return total_seconds


def estimate_imputation_loop_seconds(data, timed_count=3):
    """Estimate the time of a cut that calls `pm.sample` on the bmc model for each imputation.

    An imputation is one prior draw of the nuisance parameters, on which the others are conditioned.
    `timed_count` of them are timed, after a first one that also compiles.
    """
    rng = np.random.default_rng(0)
    seconds = []
    # A user would hold the imputation as data, so that compiled code is found in the cache.
    conditional_model = pm.do(
        ramp.declare_model(data),
        {name: np.ones(() if name == "density" else ramp.SHOT_COUNT) for name in ramp.NUISANCE_SDS},
    )
    for _ in range(timed_count + 1):
        for name, sd in ramp.NUISANCE_SDS.items():
            pm.set_data(
                {name: rng.normal(1, sd, conditional_model[name].shape.eval())},
                model=conditional_model,
            )
        with measure_time() as elapsed:
            pm.sample(
                20,
                tune=200,
                chains=1,
                model=conditional_model,
                compute_convergence_checks=False,
                **QUIET_OPTIONS,
            )
        seconds.append(elapsed.wall)
    total_seconds = seconds[0] + TARGET_ESS * np.mean(seconds[1:]) / CORE_COUNT
    print(
        f"pm.sample: {np.mean(seconds[1:]):.1f} s an imputation, "
        f"{total_seconds:.0f} s for {TARGET_ESS}"
    )
    return total_seconds


def measure_gradient_seconds(*point_counts):
    """Return the minimum seconds of a gradient for each of `point_counts`, the readings a shot.

    The repetitions alternate between the counts, so that machine load affects them equally.
    """
    targets = {
        point_count: build_target(ramp.declare_model(ramp.simulate_data(point_count)))
        for point_count in point_counts
    }

    def time_gradient(point_count):
        positions = np.tile(targets[point_count].prior_center, (100_000 // point_count, 1))
        with measure_time() as elapsed:
            targets[point_count].function(positions)
        return elapsed.wall / len(positions)

    return np.min([list(map(time_gradient, point_counts)) for _ in range(20)], axis=0)


def compare_times():
    with tempfile.TemporaryDirectory() as directory:
        pytensor_flags = [f"base_compiledir={directory}/{name}" for name in "ab"]
        measure_bmc_seconds(
            "new installation",
            PYTENSOR_FLAGS=pytensor_flags[0],
            NUMBA_CACHE_DIR=f"{directory}/kernels",
        )
        measure_bmc_seconds("empty PyTensor cache", PYTENSOR_FLAGS=pytensor_flags[1])
        warm_seconds, cut_seconds = measure_bmc_seconds(
            "warm cache", PYTENSOR_FLAGS=pytensor_flags[1]
        )
        command = [sys.executable, __file__, "dense"]
        subprocess.run(
            command,
            env=os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={directory}/c"},
            check=True,
        )
    print(f"the cut takes {cut_seconds / warm_seconds:.1f} times the warm standard fit")
    speedup = estimate_imputation_loop_seconds(ramp.simulate_data()) / cut_seconds
    print(f"and is {speedup:.0f} times faster than one pm.sample for each imputation")
    small_seconds, large_seconds = measure_gradient_seconds(200, 2_000)
    print(
        f"a gradient: {1e6 * small_seconds:.0f} µs at 200 points, "
        f"{large_seconds / small_seconds:.1f} times that at 2,000"
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["bmc"]:
            print_bmc_seconds()
        case ["dense"]:
            estimate_dense_seconds(ramp.simulate_data())
        case []:
            compare_times()
        case arguments:
            sys.exit(f"the arguments are {arguments}; pass none, 'bmc' or 'dense'")
