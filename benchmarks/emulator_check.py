"""True and false positives of the `emulator` check, against fits of the simulator itself.

Pass keys of `PROBLEMS`, or none to run all. All data but the lynx and hare pelts are synthetic.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from measure import reference
from scipy.integrate import odeint

import bmc_pymc as bmc

SEEDS = (1, 2)
# The shift of a posterior mean, in exact posterior sds, above which emulation changed the answer.
CHANGED_SHIFT = 0.5
# The ratio of an emulated and an exact posterior sd, larger over smaller, above which it did too.
CHANGED_SD_FACTOR = 1.25
# The answer is unchanged if every shift is below `UNCHANGED_SHIFT` and every sd ratio is below
# `UNCHANGED_SD_FACTOR`. An answer that is neither changed nor unchanged is borderline.
UNCHANGED_SHIFT = 0.25
UNCHANGED_SD_FACTOR = 1.15
TIME = np.linspace(0.2, 4, 20)
ODE_DIRECTORY = reference.SHARED_DATA_DIRECTORY / "ode"


def simulate_decay(time, height, rate):
    return height * np.exp(-rate * time) * (1 + 0.3 * np.sin(3 * height * rate + time))


def simulate_oscillator(time, height, rate, frequency):
    return height * (1.2 + np.exp(-rate * time) * np.cos(frequency * time))


def simulate_growth(time, height, rate, delay):
    return 0.3 + height / (1 + np.exp(-4 * rate * (time - delay)))


def simulate_yielding(time, height, rate):
    """Return a bilinear curve, whose kink gives the emulator an error with heavy tails."""
    stress = 2 * rate * time
    return np.minimum(stress, height + 0.1 * (stress - height))


DECAY_RANGES = {"height": (1, 3), "rate": (0.3, 0.9)}
OSCILLATOR_RANGES = DECAY_RANGES | {"frequency": (1, 5)}
GROWTH_RANGES = DECAY_RANGES | {"delay": (0.5, 3.5)}


@dataclass(frozen=True)
class SyntheticProblem:
    """A simulator of curves over `TIME`, whose readings `draw_readings(eta, rng)` draws.

    `eta` is the simulator's output, and `run_counts` lists the sizes of the emulator's training
    designs. A shot is one experiment. With several shots, `height` is aleatory.
    """

    simulator: Callable
    ranges: dict
    run_counts: tuple
    noise: object
    draw_readings: Callable
    shot_count: int = 1
    discrepancy: object = None

    def run_design(self, run_count, seed):
        options = {"x": {"time": TIME}, "random_seed": seed, "progressbar": False}
        return bmc.run_design(self.simulator, self.ranges, run_count, **options)

    def declare_model(self, simulator, seed):
        rng = np.random.default_rng(seed)
        truth = {
            name: low + (high - low) * rng.uniform(0.3, 0.7)
            for name, (low, high) in self.ranges.items()
        }
        params = {name: pm.Uniform.dist(*bounds) for name, bounds in self.ranges.items()}
        shot = np.repeat(np.arange(self.shot_count), len(TIME))
        time = np.tile(TIME, self.shot_count)
        if self.shot_count > 1:
            truth["height"] = rng.normal(truth["height"], 0.15, self.shot_count)[shot]
            params["height"] = bmc.Aleatory(pm.Normal.dist(2, 0.3), pm.HalfNormal.dist(0.2))
        readings = self.draw_readings(self.simulator(time, **truth), rng)
        return bmc.calibration_model(
            simulator,
            {"shot": shot, "time": time, "y": readings},
            observed="y",
            experiment="shot",
            params=params,
            noise=self.noise,
            discrepancy=self.discrepancy,
        )

    def compute_exact_moments(self, seed):
        """Return the `mean` and `sd` of each variable in a fit of the simulator itself."""
        idata = reference.sample_quietly(self.declare_model(self.simulator, seed), seed)
        return compute_moments(idata)


class LynxHareProblem:
    """The Lotka-Volterra model of the pelts, with ranges that cover the reference posterior."""

    run_counts = (150,)

    def __init__(self):
        self.ranges = {
            "alpha": (0.3, 1.0),
            "beta": (0.01, 0.06),
            "gamma": (0.4, 1.3),
            "delta": (0.01, 0.06),
            "hare_0": (20, 50),
            "lynx_0": (3, 10),
        }

    def run_design(self, run_count, seed):
        def simulate_log_pelts(alpha, beta, gamma, delta, hare_0, lynx_0):
            def compute_rates(log_pelts, time):
                hare, lynx = np.exp(log_pelts)
                return alpha - beta * lynx, delta * hare - gamma

            return odeint(compute_rates, np.log([hare_0, lynx_0]), np.arange(21.0)).T.ravel()

        options = {"random_seed": seed, "progressbar": False}
        return bmc.run_design(simulate_log_pelts, self.ranges, run_count, **options)

    def declare_model(self, simulator, seed):
        pelts = pd.read_csv(ODE_DIRECTORY / "lynx-hare.csv").melt("time", var_name="species")
        # The emulator's ranges truncate these priors, so they need no truncation at zero.
        params = {name: pm.Normal.dist(1, 0.5) for name in ("alpha", "gamma")}
        params |= {name: pm.Normal.dist(0.05, 0.05) for name in ("beta", "delta")}
        params |= {name: pm.LogNormal.dist(np.log(10), 1) for name in ("hare_0", "lynx_0")}
        return bmc.calibration_model(
            simulator,
            pelts.assign(log_pelts=np.log(pelts["value"])),
            observed="log_pelts",
            params=params,
            noise=bmc.Noise(pm.LogNormal.dist(-1, 1), by="species"),
        )

    def compute_exact_moments(self, seed):
        table = pd.read_csv(ODE_DIRECTORY / "reference.csv").query("problem == 'lynx-hare'")
        return table.set_index("parameter")[["mean", "sd"]]


def add_normal_noise(sd):
    return lambda eta, rng: rng.normal(eta, sd)


PROBLEMS = {
    "known_noise": SyntheticProblem(
        simulate_decay, DECAY_RANGES, (15, 25, 35, 50, 80), 0.02, add_normal_noise(0.02)
    ),
    "unknown_noise": SyntheticProblem(
        simulate_oscillator, OSCILLATOR_RANGES, (20, 35, 60, 90), None, add_normal_noise(0.15)
    ),
    "kink": SyntheticProblem(
        simulate_yielding, DECAY_RANGES, (10, 20, 40, 80), 0.03, add_normal_noise(0.03)
    ),
    "log": SyntheticProblem(
        simulate_growth,
        GROWTH_RANGES,
        (20, 40, 90),
        bmc.Noise(log=True),
        lambda eta, rng: rng.lognormal(np.log(eta), 0.08),
    ),
    "student_t": SyntheticProblem(
        simulate_decay,
        DECAY_RANGES,
        (25, 35, 50),
        bmc.Noise(nu=4),
        lambda eta, rng: eta + 0.03 * rng.standard_t(4, len(eta)),
    ),
    "poisson": SyntheticProblem(
        simulate_oscillator,
        OSCILLATOR_RANGES,
        (15, 40, 90),
        bmc.Likelihood(lambda eta: pm.Poisson.dist(100 * eta)),
        lambda eta, rng: rng.poisson(100 * eta),
    ),
    "aleatory": SyntheticProblem(
        simulate_decay, DECAY_RANGES, (25, 35, 50), 0.05, add_normal_noise(0.05), shot_count=6
    ),
    "discrepancy": SyntheticProblem(
        simulate_growth,
        GROWTH_RANGES,
        (15, 35, 80),
        0.03,
        lambda eta, rng: rng.normal(eta + 0.1 * np.sin(2 * TIME), 0.03),
        discrepancy=bmc.Discrepancy("time", 0.1, 1.0),
    ),
    "lynx_hare": LynxHareProblem(),
}


def compute_moments(idata):
    """Return the `mean` and `sd` of each scalar variable, except the values of new experiments."""
    posterior = idata.posterior.to_dataset()
    draws = {
        name: array.values.ravel()
        for name, array in posterior.items()
        if array.ndim == 2 and not name.endswith("_new")
    }
    return pd.DataFrame(draws).agg(["mean", "std"]).T.rename(columns={"std": "sd"})


def score_emulated_fit(model, idata, exact_moments):
    """Return the check's outcome, and the largest actual changes from `exact_moments`."""
    findings = bmc.check(model, idata).query("check == 'emulator'").set_index("variable")
    moments = compute_moments(idata)
    shift = ((moments["mean"] - exact_moments["mean"]) / exact_moments["sd"]).abs().max()
    sd_factor = np.exp(np.log(moments["sd"] / exact_moments["sd"]).abs().max())
    answer = "borderline"
    if shift > CHANGED_SHIFT or sd_factor > CHANGED_SD_FACTOR:
        answer = "changed"
    elif shift < UNCHANGED_SHIFT and sd_factor < UNCHANGED_SD_FACTOR:
        answer = "unchanged"
    return {
        "shift": round(float(shift), 2),
        "sd_factor": round(float(sd_factor), 2),
        "answer": answer,
        "estimated_shift": round(float(findings.loc["error", "value"]), 2),
        "fails": not findings.loc["error", "passed"],
        "other_findings_fail": not findings.drop("error")["passed"].all(),
    }


def iterate_scores(name, seeds=SEEDS):
    """Yield the score of each emulated fit of the problem `name`."""
    problem = PROBLEMS[name]
    for seed in seeds:
        exact_moments = problem.compute_exact_moments(seed)
        for run_count in problem.run_counts:
            runs = problem.run_design(run_count, seed)
            emulator = bmc.Emulator.fit(
                runs["inputs"], runs["outputs"], random_seed=seed, progressbar=False
            )
            model = problem.declare_model(emulator, seed)
            score = score_emulated_fit(model, reference.sample_quietly(model, seed), exact_moments)
            yield {"problem": name, "runs": run_count, "error": emulator.percent_error} | score


if __name__ == "__main__":
    warnings.simplefilter("ignore", bmc.ConvergenceWarning)
    scores = pd.DataFrame(
        score for name in sys.argv[1:] or PROBLEMS for score in iterate_scores(name)
    )
    print(scores.to_string(index=False))
    print(pd.crosstab(scores["answer"], scores["fails"]))
