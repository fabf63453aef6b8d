"""Effective draws per CPU second on synthetic data, against hand-written PyMC.

The data follow Porter and Mousseau's equation 4: `y = k x + noise`, where each row has its own
slope `k` from a normal population.
"""

import resource
import subprocess
import sys
import warnings
from functools import partial

import nutpie
import pymc as pm
from measure import compute_min_ess, measure_time, reference

import bmc_pymc as bmc

VAR_NAMES = ("k_mu", "k_sigma", "sigma")
SAMPLE_OPTIONS = {"draws": 5_000, "chains": 4}


def declare_bmc_model(data):
    params = {"k": bmc.Aleatory(pm.Normal.dist(0, 10), pm.HalfNormal.dist(1))}
    return bmc.calibration_model(
        reference.simulate_line, data, observed="y", params=params, noise=pm.HalfNormal.dist(1)
    )


def declare_pymc_model(data, is_centered):
    with pm.Model() as model:
        mu = pm.Normal("k_mu", 0, 10)
        slope_sd = pm.HalfNormal("k_sigma", 1)
        if is_centered:
            k = pm.Normal("k", mu, slope_sd, shape=len(data))
        else:
            k = mu + slope_sd * pm.Normal("z", shape=len(data))
        pm.Normal("y", k * data.x.to_numpy(), pm.HalfNormal("sigma", 1), observed=data.y)
    return model


def measure_ess_rate(label, sample):
    """Return the median over three seeds of the smallest ESS per CPU second of `sample(seed)`."""
    rates = []
    for seed in (1, 2, 3):
        with measure_time() as elapsed:
            idata = sample(seed)
        ess = compute_min_ess(idata, VAR_NAMES)
        rates.append(ess / elapsed.cpu)
        means = ", ".join(f"{float(idata.posterior[name].mean()):.4f}" for name in VAR_NAMES)
        print(f"{label:<14} ESS {ess:7.0f} in {elapsed.cpu:6.2f} CPU s; means {means}", flush=True)
    return sorted(rates)[1]


def sample_with_nutpie(compiled, seed):
    return nutpie.sample(compiled, seed=seed, progress_bar=False, **SAMPLE_OPTIONS)


def compare_ess_rates():
    data = reference.simulate_equation_4(1_000)
    model = declare_bmc_model(data)
    reference.sample_quietly(model)
    bmc_rate = measure_ess_rate(
        "bmc.sample", lambda seed: reference.sample_quietly(model, seed, **SAMPLE_OPTIONS)
    )
    pymc_rates = []
    for label, is_centered in (("centered", True), ("non-centered", False)):
        # Compilation is not timed, and only the compared variables are stored.
        compiled = nutpie.compile_pymc_model(
            declare_pymc_model(data, is_centered), var_names=VAR_NAMES
        )
        sample = partial(sample_with_nutpie, compiled)
        pymc_rates.append(measure_ess_rate(label, sample))
    best_pymc_rate = max(pymc_rates)
    print(
        f"{bmc_rate:,.0f} against {best_pymc_rate:,.0f} ESS per CPU second: "
        f"{bmc_rate / best_pymc_rate:.0f} times"
    )


def measure_large_fit():
    with (
        measure_time() as elapsed,
        warnings.catch_warnings(action="error", category=bmc.ConvergenceWarning),
    ):
        reference.sample_quietly(declare_bmc_model(reference.simulate_equation_4(100_000)))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"100,000 rows: converged in {elapsed.wall:.1f} s, with a peak of {peak_gb:.2f} GB")


if __name__ == "__main__":
    if sys.argv[1:] == ["large"]:
        measure_large_fit()
    else:
        subprocess.run([sys.executable, __file__, "large"], check=True)
        compare_ess_rates()
