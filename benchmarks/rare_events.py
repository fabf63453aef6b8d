"""The accuracy and the cost of rare-event probabilities.

    python benchmarks/rare_events.py problems [SEED_COUNT]   # eight known probabilities
    python benchmarks/rare_events.py peers [SEED_COUNT]      # the same, beside OpenTURNS
    python benchmarks/rare_events.py draws                   # the calls for 1,000 posterior draws
    python benchmarks/rare_events.py virkler                 # a probability near 1e-6 on real data
    python benchmarks/rare_events.py coverage [DATA_SET_COUNT]  # 90% intervals for a true 1e-6
    python benchmarks/rare_events.py rows                    # a limit for 1,000 predicted rows

All data except Virkler's are synthetic. `peers` accepts the names of OpenTURNS's methods after the
seed count, and uses the interpreter in OPENTURNS_PYTHON if that is set.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import virkler_report
import xarray as xr
from measure import BENCHMARK_DIRECTORY, measure_time, prepare_peer_python, reference
from rare_problems import PROBLEMS
from scipy import stats

import bmc_pymc as bmc

QUIET = {"progressbar": False}
TARGET_PROBABILITY = 1e-6
# The number of observed values that determine each population's posterior in the command `draws`.
OBSERVED_COUNT = 100
# The number of synthetic experiments in the commands `coverage` and `rows`. Each has its own slope.
EXPERIMENT_COUNT = 30
SLOPES = stats.norm(1, 0.1)
NOISE_SD = 0.02


def build_fit(problem, draw_count, rng=None):
    """Return a model whose parameters are standard normal, and a synthetic posterior for it.

    With `rng`, the mean and the sd of each population are uncertain.
    """

    def simulate_reading(**parameters):
        return sum(parameters.values())

    simulate_reading.__signature__ = problem.build_black_box([]).__signature__
    names = problem.input_names
    params = {name: bmc.Aleatory(pm.Normal.dist(), pm.HalfNormal.dist()) for name in names}
    model = bmc.calibration_model(
        simulate_reading, {"y": [0.0, 1.0]}, observed="y", params=params, noise=1, correlated=False
    )
    shape = (1, draw_count)
    variables = {}
    for name in names:
        mu = np.zeros(shape)
        sigma = np.ones(shape)
        if rng is not None:
            sigma = np.sqrt((OBSERVED_COUNT - 1) / rng.chisquare(OBSERVED_COUNT - 1, shape))
            mu = rng.normal(0, sigma / np.sqrt(OBSERVED_COUNT))
        variables[f"{name}_mu"] = (("chain", "draw"), mu)
        variables[f"{name}_sigma"] = (("chain", "draw"), sigma)
    return model, xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def estimate_probability(problem, fit, seed, draws=100):
    """Return the estimate for `problem`, and its calls in `propagate` and `exceedance` together."""
    calls = []
    function = problem.build_black_box(calls)
    result = bmc.propagate(*fit, function, draws=draws, aleatory_draws=2, random_seed=seed, **QUIET)
    summary = bmc.exceedance(result, above=0, max_runs=500_000)
    return {
        "estimate": summary["median"].item(),
        "mcse": summary["median_mcse"].item(),
        "lower": summary["lower"].item(),
        "upper": summary["upper"].item(),
        "calls": len(calls),
    }


def run_problems(seed_count):
    """Return one record for each problem and seed, with known inputs."""
    records = []
    for name, problem in PROBLEMS.items():
        fit = build_fit(problem, 100)
        for seed in range(seed_count):
            record = estimate_probability(problem, fit, seed)
            records.append({"problem": name, "method": "bmc_pymc"} | record)
    return pd.DataFrame(records)


def add_relative_errors(records):
    truth = records["problem"].map({name: case.probability for name, case in PROBLEMS.items()})
    return records.assign(error=records["estimate"] / truth - 1, mcse=records["mcse"] / truth)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def print_accuracy(records):
    table = records.groupby("problem", sort=False).agg(
        bias=("error", "mean"),
        bias_error=("error", "sem"),
        actual_error=("error", compute_rms),
        reported_error=("mcse", compute_rms),
        lowest_error=("error", "min"),
        calls=("calls", "mean"),
    )
    table["smallest_region"] = [PROBLEMS[name].smallest_region_share for name in table.index]
    print(table.round(3).to_string())
    z_scores = records["error"] / records["mcse"]
    print(f"errors in reported errors: mean {z_scores.mean():.2f}, rms {compute_rms(z_scores):.2f}")


def print_problems(seed_count=20):
    print_accuracy(add_relative_errors(run_problems(int(seed_count))))


def print_peers(seed_count=20, *method_names):
    python = os.environ.get("OPENTURNS_PYTHON") or prepare_peer_python("openturns")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "results.json")
        script = BENCHMARK_DIRECTORY / "run_openturns.py"
        subprocess.run([python, script, str(seed_count), path, *method_names], check=True)
        peer_records = pd.read_json(path, precise_float=True)
    records = add_relative_errors(pd.concat([run_problems(int(seed_count)), peer_records]))
    print_accuracy(records[records["method"] == "bmc_pymc"])
    # A method that raised has estimated nothing, which counts as an error of 100%.
    groups = records.fillna({"error": -1}).groupby(["problem", "method"], sort=False)
    errors = groups["error"].agg(compute_rms).unstack()
    calls = groups["calls"].mean().unstack()
    print("rms relative error", errors.round(3).to_string(), sep="\n")
    print("calls", calls.round().to_string(), sep="\n")
    # The error of an unbiased estimate falls with the square root of the calls.
    costs = calls * errors**2
    ratios = costs.rdiv(costs["bmc_pymc"], axis=0)
    ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    print("our calls over each method's, at equal error", ratios.round(4).to_string(), sep="\n")


def print_draw_costs():
    rng = np.random.default_rng(1)
    for name, problem in PROBLEMS.items():
        known = estimate_probability(problem, build_fit(problem, 100), 1)
        fit = build_fit(problem, 1_000, rng)
        uncertain = estimate_probability(problem, fit, 1, draws=1_000)
        print(
            f"{name:<16}{known['calls']:>8,} calls for known inputs, {uncertain['calls']:>8,} for "
            f"1,000 draws: {uncertain['calls'] / known['calls']:.1f} times; interval "
            f"{uncertain['lower']:.2g} to {uncertain['upper']:.2g}",
            flush=True,
        )


def print_virkler():
    model = virkler_report.declare_model()
    idata = reference.sample_quietly(model, cores=1)
    for draws in (200, 1_000):
        with measure_time() as propagation:
            life = bmc.propagate(
                model, idata, virkler_report.compute_life, draws=draws, random_seed=1
            )
        with measure_time() as limit_time:
            limit = bmc.tolerance_limit(
                life, coverage=1 - TARGET_PROBABILITY, confidence=0.5, side="lower"
            )
        service_life = round(limit.item())
        with measure_time() as elapsed:
            summary = bmc.exceedance(life, below=service_life)
        print(f"{draws} draws, P(life < {service_life} kilocycles), {summary.attrs}")
        print(summary.to_pandas().to_string(float_format="{:.3g}".format))
        print(
            f"CPU s: propagate {propagation.cpu:.2f}, exceedance {elapsed.cpu:.2f}, "
            f"tolerance_limit {limit_time.cpu:.2f}"
        )


def compute_interval(seed):
    """Fit one synthetic data set, and return the 90% interval of a probability that is 1e-6."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.5, 1.5, EXPERIMENT_COUNT)
    y = x * SLOPES.rvs(EXPERIMENT_COUNT, rng) + rng.normal(0, NOISE_SD, EXPERIMENT_COUNT)
    model = bmc.calibration_model(
        lambda x, k: k * x,
        {"x": x, "y": y},
        observed="y",
        params={"k": bmc.Aleatory(pm.Normal.dist(0, 10))},
        noise=NOISE_SD,
    )
    idata = reference.sample_quietly(model, seed, cores=1)
    result = bmc.propagate(model, idata, lambda k: np.exp(3 * k), random_seed=seed)
    summary = bmc.exceedance(result, above=np.exp(3 * SLOPES.isf(TARGET_PROBABILITY)))
    return summary["lower"].item(), summary["upper"].item()


def print_coverage(data_set_count=200):
    lower, upper = np.transpose([compute_interval(seed) for seed in range(int(data_set_count))])
    is_covered = (lower <= TARGET_PROBABILITY) & (upper >= TARGET_PROBABILITY)
    print(
        f"{is_covered.mean():.1%} of {len(lower)} intervals cover, with a standard error of "
        f"{np.sqrt(0.9 * 0.1 / len(lower)):.1%}; {np.sum(upper < TARGET_PROBABILITY)} are too low, "
        f"{np.sum(lower > TARGET_PROBABILITY)} too high, and {np.isnan(upper).sum()} unresolved"
    )


def print_row_time():
    params = {"rate": bmc.Aleatory(pm.Normal.dist(1, 1), pm.HalfNormal.dist(0.5))}
    rng = np.random.default_rng(1)
    x = rng.uniform(0.5, 2, EXPERIMENT_COUNT)
    y = np.exp(-SLOPES.rvs(EXPERIMENT_COUNT, rng) * x) + rng.normal(0, 0.01, EXPERIMENT_COUNT)
    model = bmc.calibration_model(
        lambda x, rate: np.exp(-rate * x), {"x": x, "y": y}, observed="y", params=params, noise=0.01
    )
    idata = reference.sample_quietly(model, cores=1)
    prediction = bmc.predict(model, idata, {"x": np.linspace(0.5, 2, 1_000)}, random_seed=1)
    for name in ("y", "y", "eta"):
        with measure_time() as elapsed:
            bmc.tolerance_limit(prediction, name)
        print(f"tolerance_limit of {name} on 1,000 rows: {elapsed.cpu:.2f} CPU s", flush=True)


COMMANDS = {
    "problems": print_problems,
    "peers": print_peers,
    "draws": print_draw_costs,
    "virkler": print_virkler,
    "coverage": print_coverage,
    "rows": print_row_time,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    warnings.filterwarnings("ignore", "this margin of|the mean probability")
    COMMANDS[sys.argv[1]](*sys.argv[2:])
