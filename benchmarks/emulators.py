"""The emulator's accuracy, coverage and speed. Pass keys of `BENCHMARKS`, or none to run all."""

import sys
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from measure import compute_min_ess, measure_time, reference, run_peer
from memory import read_peak_memory_gb
from scipy.stats import gmean, qmc

import bmc_pymc as bmc

FIT_OPTIONS = {"random_seed": 1, "progressbar": False}


def build_input_table(x):
    """Return `x` as a table with the columns x0, x1 and so on."""
    return pd.DataFrame(x).add_prefix("x")


def score_emulator(emulator, inputs, truth):
    """Return the residuals at `inputs`, and the coverage of the 95% intervals."""
    predicted = emulator.predict(inputs)
    residuals = predicted["mean"].values - truth
    return residuals, np.mean(np.abs(residuals) <= 1.96 * predicted["sd"].values)


def benchmark_flyer_accuracy():
    """800 runs to train and 200 to test: the last 200, and three random splits."""
    for name in ("al5083", "copper"):
        inputs, outputs, x = reference.read_flyer_table(name)
        for split in range(4):
            order = np.random.default_rng(split).permutation(1_000) if split else np.arange(1_000)
            train_indices, test_indices = order[:800], order[800:]
            with measure_time() as elapsed:
                emulator = bmc.Emulator.fit(
                    inputs.iloc[train_indices], outputs[train_indices], x=x, **FIT_OPTIONS
                )
            residuals, coverage = score_emulator(
                emulator, inputs.iloc[test_indices], outputs[test_indices]
            )
            error = reference.compute_flyer_error(name, residuals, outputs)
            label = "random" if split else "last"
            print(
                f"{name} {label}: error {error:.3f}, coverage {coverage:.3f}, {elapsed.wall:.1f} s"
            )


# The standard test functions below take inputs in the unit cube, over (run, input).
def compute_borehole(unit_inputs):
    """Return the water flow through a borehole between two aquifers."""
    low = np.array([0.05, 100, 63_070, 990, 63.1, 700, 1_120, 9_855])
    high = np.array([0.15, 50_000, 115_600, 1_110, 116, 820, 1_680, 12_045])
    inputs = (low + (high - low) * unit_inputs).T
    radius, influence_radius = inputs[:2]
    upper_transmissivity, upper_head, lower_transmissivity, lower_head = inputs[2:6]
    length, conductivity = inputs[6:]
    log_ratio = np.log(influence_radius / radius)
    borehole_term = 2 * length * upper_transmissivity / (log_ratio * radius**2 * conductivity)
    resistance = log_ratio * (1 + borehole_term + upper_transmissivity / lower_transmissivity)
    return 2 * np.pi * upper_transmissivity * (upper_head - lower_head) / resistance


def compute_branin(unit_inputs):
    x1 = 15 * unit_inputs[:, 0] - 5
    x2 = 15 * unit_inputs[:, 1]
    quadratic_term = (x2 - 5.1 * x1**2 / (4 * np.pi**2) + 5 * x1 / np.pi - 6) ** 2
    return quadratic_term + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x1)


def compute_ishigami(unit_inputs):
    a, b, c = np.pi * (2 * unit_inputs.T - 1)
    return np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2


def compute_friedman(unit_inputs):
    a, b, c, d, e = unit_inputs.T[:5]
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def compute_sobol_g(unit_inputs):
    weights = np.array([0, 1, 4.5, 9])
    return ((np.abs(4 * unit_inputs - 2) + weights) / (1 + weights)).prod(axis=1)


# The emulator's settings were not tuned on the following functions.
def compute_six_hump_camel(unit_inputs):
    a, b = (np.array([4, 2]) * (unit_inputs - 0.5)).T
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def compute_dette_pepelyshev(unit_inputs):
    a, b, c = unit_inputs.T
    return (
        4 * (a - 2 + 8 * b - 8 * b**2) ** 2
        + (3 - 4 * b) ** 2
        + 16 * np.sqrt(c + 1) * (2 * c - 1) ** 2
    )


def compute_park(unit_inputs):
    a, b, c, d = unit_inputs.T
    return (np.sqrt(a**2 + (b + c**2) * d) - a) / 2 + (a + 3 * d) * np.exp(1 + np.sin(c))


def compute_gaussian_peak(unit_inputs):
    """Return Genz's Gaussian peak, with a different width along each of five inputs."""
    return np.exp(-(((unit_inputs - 0.4) * np.array([3, 2.5, 2, 1.5, 1])) ** 2).sum(axis=1))


def compute_piston(unit_inputs):
    """Return the cycle time of a piston in a cylinder."""
    low = np.array([30, 0.005, 0.002, 1_000, 90_000, 290, 340])
    high = np.array([60, 0.02, 0.01, 5_000, 110_000, 296, 360])
    inputs = (low + (high - low) * unit_inputs).T
    mass, area, initial_volume, stiffness, pressure, ambient_temperature, gas_temperature = inputs
    force = pressure * area + 19.62 * mass - stiffness * initial_volume / area
    energy = pressure * initial_volume * ambient_temperature / gas_temperature
    volume = area / (2 * stiffness) * (np.sqrt(force**2 + 4 * stiffness * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (stiffness + area**2 * energy / volume**2))


def compute_wing_weight(unit_inputs):
    """Return the weight of a light aircraft's wing."""
    low = np.array([150, 220, 6, -10, 16, 0.5, 0.08, 2.5, 1_700, 0.025])
    high = np.array([200, 300, 10, 10, 45, 1, 0.18, 6, 2_500, 0.08])
    inputs = (low + (high - low) * unit_inputs).T
    area, fuel_weight, aspect_ratio, sweep, pressure, taper, thickness = inputs[:7]
    load_factor, gross_weight, paint_weight = inputs[7:]
    cosine = np.cos(np.radians(sweep))
    shape_factor = (
        (aspect_ratio / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    )
    load_term = fuel_weight**0.0035 * pressure**0.006 * (load_factor * gross_weight) ** 0.49
    return 0.036 * area**0.758 * shape_factor * load_term + area * paint_weight


def compare_with_gaussian_process(input_counts, seeds_by_run_count):
    """Print the test error relative to scikit-learn's, as a geometric mean over the designs.

    `input_counts` maps each test function to its number of inputs.
    """
    ratios = []
    for function, input_count in input_counts.items():
        test_inputs = qmc.Sobol(input_count, rng=0).random(1_024)
        cells = []
        for run_count, seeds in seeds_by_run_count.items():
            design_ratios = []
            coverages = []
            for seed in seeds:
                x = qmc.LatinHypercube(input_count, rng=seed).random(run_count)
                emulator = bmc.Emulator.fit(build_input_table(x), function(x), **FIT_OPTIONS)
                residuals, coverage = score_emulator(
                    emulator, build_input_table(test_inputs), function(test_inputs)
                )
                peer_result = run_peer("gaussian_process", x=x, y=function(x), new=test_inputs)
                peer_residuals = peer_result["mean"] - function(test_inputs)
                design_ratios.append(np.linalg.norm(residuals) / np.linalg.norm(peer_residuals))
                coverages.append(coverage)
            ratios.append(gmean(design_ratios))
            cells.append(f"{run_count}: {ratios[-1]:.2f} (coverage {np.mean(coverages):.2f})")
        name = function.__name__.removeprefix("compute_")
        print(f"{name:<17}", "; ".join(cells), flush=True)
    print(f"geometric mean {gmean(ratios):.2f}")


def benchmark_test_functions():
    """Compare the error with scikit-learn's, over three designs (one at 500 runs)."""
    input_counts = {
        compute_branin: 2,
        compute_ishigami: 3,
        compute_sobol_g: 4,
        compute_friedman: 7,
        compute_borehole: 8,
    }
    compare_with_gaussian_process(input_counts, {30: range(3), 100: range(3), 500: range(1)})


def benchmark_held_out_functions():
    """Make the same comparison on functions and seeds that the emulator was not tuned on."""
    input_counts = {
        compute_six_hump_camel: 2,
        compute_dette_pepelyshev: 3,
        compute_park: 4,
        compute_gaussian_peak: 5,
        compute_piston: 7,
        compute_wing_weight: 10,
    }
    compare_with_gaussian_process(input_counts, {30: range(10, 13), 100: range(10, 13)})


def simulate_pulse(unit_inputs):
    """Synthetic traces with a moving front and a damped oscillation, which need many components."""
    time = np.linspace(0, 1, 200)
    delay, delay_gain, steepness, height, damping, frequency = unit_inputs.T[:, :, None]
    time_since_arrival = time - 0.2 - 0.2 * delay * (1 + 0.3 * delay_gain)
    front = 1 / (1 + np.exp(-time_since_arrival * (40 + 40 * steepness)))
    oscillation = 0.2 * np.exp(-3 * damping * time) * np.sin((20 + 10 * frequency) * time)
    return (1 + height) * front * (1 + oscillation)


def benchmark_large_design():
    """Compare the cost and the error of a fit to 5,000 runs with pyBASS."""
    x, test_inputs = np.split(qmc.LatinHypercube(6, rng=0).random(5_300), [5_000])
    with measure_time() as elapsed:
        emulator = bmc.Emulator.fit(
            build_input_table(x),
            simulate_pulse(x),
            x={"time": np.linspace(0, 1, 200)},
            **FIT_OPTIONS,
        )
    peak = read_peak_memory_gb()
    error = np.sqrt(
        np.mean(
            score_emulator(emulator, build_input_table(test_inputs), simulate_pulse(test_inputs))[0]
            ** 2
        )
    )
    print(
        f"ours: {elapsed.cpu:.0f} CPU s ({elapsed.wall:.0f} s), {peak:.2f} GB, RMSE {error:.4f}",
        flush=True,
    )
    peer_result = run_peer("bass", x=x, y=simulate_pulse(x), new=test_inputs)
    error = np.sqrt(np.mean((peer_result["mean"] - simulate_pulse(test_inputs)) ** 2))
    print(f"pyBASS: {peer_result['seconds']:.0f} CPU s, RMSE {error:.4f}")


def load_al5083():
    """Return the Al-5083 runs' inputs, outputs and `x`, and the table of measured features.

    The inputs are scaled to 0 to 1, as impala needs. As in SEPIA's example, the benchmarks give
    each measured feature a noise variance of 0.01 times its value.
    """
    inputs, outputs, x = reference.read_flyer_table("al5083")
    measured = pd.read_csv(reference.SHARED_DATA_DIRECTORY / "al5083-flyer" / "measured.csv")
    return (inputs - inputs.min()) / (inputs.max() - inputs.min()), outputs, x, measured


def build_al5083_model(emulator, data):
    priors = {name: pm.Uniform.dist(0, 1) for name in emulator.inputs}
    return bmc.epistemic_model(emulator, data, observed="velocity", priors=priors, noise="sd")


def benchmark_al5083_calibration():
    """Compare the effective draws per CPU second, and the posterior, with impala."""
    inputs, outputs, x, measured = load_al5083()
    emulator = bmc.Emulator.fit(inputs, outputs, x=x, **FIT_OPTIONS)
    model = build_al5083_model(emulator, measured.assign(sd=np.sqrt(0.01 * measured.velocity)))
    ess_and_seconds = []
    # The first fit compiles. Chains stay long in some modes, so the ESS varies with the seed.
    for seed in range(4):
        with measure_time() as elapsed:
            idata = reference.sample_quietly(model, seed)
        ess_and_seconds.append((compute_min_ess(idata, inputs), elapsed.cpu))
        print(f"ESS {ess_and_seconds[-1][0]:.0f} in {elapsed.cpu:.0f} CPU s", flush=True)
    ess_rate = np.divide(*np.sum(ess_and_seconds[1:], axis=0))
    with measure_time() as report_time:
        path = bmc.report(model, idata, "al5083.html")
    print(f"converged {idata.posterior.attrs['converged']} in {elapsed.wall:.0f} s")
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB in {report_time.wall:.1f} s", flush=True)
    peer_result = run_peer(
        "impala", x=inputs.to_numpy(), y=outputs, measured=measured.velocity, steps=10_000
    )
    peer_ess = min(float(az.ess(chains)) for chains in np.moveaxis(peer_result["draws"], 2, 0))
    peer_ess_rate = peer_ess / peer_result["seconds"]
    print(
        f"{ess_rate:.0f} against {peer_ess_rate:.2f} effective draws a CPU second: "
        f"{ess_rate / peer_ess_rate:.0f} times"
    )
    for i, name in enumerate(inputs):
        samples = (idata.posterior[name], peer_result["draws"][..., i])
        cells = (f"{draws.mean():.2f} ± {draws.std():.2f}" for draws in samples)
        print(f"{name:<7}", "   impala ".join(cells))


def benchmark_copper_calibration():
    """Time a constrained Kennedy-O'Hagan calibration to the copper flyer data."""
    inputs, outputs, x = reference.read_flyer_table("copper")
    emulator = bmc.Emulator.fit(inputs, outputs, x=x, **FIT_OPTIONS)
    priors = {name: pm.Uniform.dist(column.min(), column.max()) for name, column in inputs.items()}
    model = bmc.kennedy_ohagan_model(
        emulator,
        pd.read_csv(reference.SHARED_DATA_DIRECTORY / "copper-flyer" / "measured.csv"),
        observed="velocity",
        priors=priors,
        constraint=lambda yinf, sinf, s0, y1, y0: yinf < sinf < s0 < y1 and yinf < y0 < s0,
    )
    with measure_time() as elapsed:
        idata = reference.sample_quietly(model)
    attrs = idata.posterior.attrs
    print(f"copper: converged {attrs['converged']} by {attrs['method']} in {elapsed.wall:.0f} s")
    print(bmc.report(model, idata, "copper.html"))


def benchmark_posterior_coverage():
    """Calibrate to each of 100 held-out runs, with the noise that the likelihood assumes."""
    inputs, outputs, x, measured = load_al5083()
    rng = np.random.default_rng(0)
    test_indices, train_indices = np.split(rng.permutation(1_000), [100])
    emulator = bmc.Emulator.fit(
        inputs.iloc[train_indices], outputs[train_indices], x=x, **FIT_OPTIONS
    )
    coverages = []
    min_ess_values = []
    for run_index in test_indices:
        sd = np.sqrt(0.01 * outputs[run_index])
        model = build_al5083_model(
            emulator, measured.assign(velocity=rng.normal(outputs[run_index], sd), sd=sd)
        )
        with warnings.catch_warnings(action="ignore", category=bmc.ConvergenceWarning):
            idata = reference.sample_quietly(model, draws=250, tune=250)
        posterior = idata.posterior
        low, high = np.transpose([np.quantile(posterior[name], [0.05, 0.95]) for name in inputs])
        coverages.append(
            ((low <= inputs.iloc[run_index]) & (inputs.iloc[run_index] <= high)).mean()
        )
        min_ess_values.append(compute_min_ess(idata, inputs))
    print(f"90% intervals cover {np.mean(coverages):.3f} ± {np.std(coverages) / 10:.3f}")
    print(f"the worst ESS of these short fits has the median {np.median(min_ess_values):.0f}")


BENCHMARKS = {
    "large": benchmark_large_design,
    "flyers": benchmark_flyer_accuracy,
    "functions": benchmark_test_functions,
    "held_out": benchmark_held_out_functions,
    "calibration": benchmark_al5083_calibration,
    "copper": benchmark_copper_calibration,
    "coverage": benchmark_posterior_coverage,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the emulator extrapolates")
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
