"""The accuracy, speed and benefit of `rank_experiments`, and forecasts for fitted experiments.

Run it with the names of some studies, or with none for all. "virkler" and "speed" read measured
data. All other data are synthetic.
"""

import sys

import numpy as np
import pandas as pd
import pymc as pm
from measure import measure_time, reference
from scipy.special import softmax

import bmc_pymc as bmc

sys.path.insert(0, str(reference.ROOT / "tests" / "analysis"))
from design_problems import (
    DRAW_COUNT,
    NonlinearProblem,
    build_candidates,
    build_result,
    compute_linear_gain,
    declare_model,
)

NOISE_SD = 0.1
SEED_COUNT = 20
CANDIDATE_COUNT = 100
FOLD_COUNT = 4
INITIAL_CRACK_MM = 9.0
# The sequential study ends when the sd of the decay rate is this fraction of its prior sd.
TARGET_SD_FRACTION = 0.2
MAX_EXPERIMENT_COUNT = 500
STUDY_DRAW_COUNT = 1_000
REPEAT_COUNT = 10
RANDOM_SEQUENCE_COUNT = 10


def compute_decay(x, height, rate):
    return height * np.exp(-rate * x)


def compute_crack_length(kcyc, log_rate, m):
    """Integrate Paris' law, where `log_rate` is that of the initial growth in mm a kilocycle."""
    exponent = 1 - m / 2
    growth = np.exp(log_rate) * kcyc / INITIAL_CRACK_MM
    return INITIAL_CRACK_MM * (1 + exponent * growth) ** (1 / exponent)


def read_virkler():
    return pd.read_csv(reference.SHARED_DATA_DIRECTORY / "virkler.csv")


def fit_virkler(data, **options):
    params = {
        "log_rate": bmc.Aleatory(pm.Normal.dist(-3.3, 1), pm.HalfNormal.dist(0.5)),
        "m": bmc.Aleatory(pm.Normal.dist(3.5, 0.5), pm.HalfNormal.dist(0.5)),
    }
    model = bmc.calibration_model(
        compute_crack_length, data, observed="a", experiment="specimen", params=params, **options
    )
    return model, reference.sample_quietly(model, cores=1)


def study_closed_form():
    """Compare gains with a linear-Gaussian model's, over independent posterior samples."""
    params = dict.fromkeys("abc", pm.Normal.dist(0, 1))
    model = declare_model(lambda x, a, b, c: a * x + b * x**2 + c * x**3, params, noise=NOISE_SD)
    designs = [[0.02], [0.1], [0.3], [1], [0.3, 0.6], [0.5, 1, 2], np.linspace(-3, 3, 10)]
    matrices = [np.array(x, dtype=float)[:, None] ** [1, 2, 3] / NOISE_SD for x in designs]
    exact = np.array([compute_linear_gain(X @ X.T, np.eye(len(X))) for X in matrices])
    rankings = []
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        idata = build_result(**{name: rng.standard_normal(DRAW_COUNT) for name in params})
        ranking = bmc.rank_experiments(model, idata, build_candidates(designs), random_seed=rng)
        rankings.append(ranking.sort_index())
    gains, standard_errors = np.transpose(rankings, (2, 0, 1))
    summary = {
        "exact": exact,
        "bias %": 100 * (gains.mean(axis=0) / exact - 1),
        "rms error %": 100 * np.sqrt(np.mean((gains / exact - 1) ** 2, axis=0)),
        "standard error %": 100 * standard_errors.mean(axis=0) / exact,
    }
    print(pd.DataFrame(summary).round(2))


def study_nested_monte_carlo():
    """Compare gains with nested Monte Carlo, for a nonlinear aleatory parameter k."""
    problems = {
        "exp(-k x), noise 0.02": NonlinearProblem(lambda x, k: np.exp(-k * x), 0.02),
        "exp(-k x), noise 0.3": NonlinearProblem(lambda x, k: np.exp(-k * x), 0.3, mu_sd=0.6),
        "exp(-k x), Student-t": NonlinearProblem(lambda x, k: np.exp(-k * x), 0.1, nu=3.0),
        "x k², two modes": NonlinearProblem(lambda x, k: x * k**2, 0.05, mu_sd=0.3),
    }
    x = [0.5, 1, 2]
    for name, problem in problems.items():
        candidates = build_candidates([x])
        ranking = bmc.rank_experiments(problem.model, problem.idata, candidates, random_seed=1)
        gain, standard_error = ranking.iloc[0]
        expected, expected_error, _ = problem.compute_nested_monte_carlo(x, 4_000)
        print(f"{name}: {gain:.4f} ± {standard_error:.4f}, {expected:.4f} ± {expected_error:.4f}")


def study_speed():
    """Time the ranking of 100 candidates with 10 readings each."""

    def time_ranking(name, model, idata, experiment, column, durations):
        candidates = build_candidates([np.linspace(0.1, 1, 10) * end for end in durations])
        candidates = candidates.rename(columns={"shot": experiment, "x": column})
        with measure_time() as elapsed:
            ranking = bmc.rank_experiments(model, idata, candidates, random_seed=1)
        ends = ranking.iloc[[0, -1]].round(4).to_numpy().tolist()
        print(f"{name}: {elapsed.cpu:.1f} CPU s; best and worst gain, with error: {ends}")

    data = build_candidates([np.linspace(0, 5, 6)] * 6)
    rng = np.random.default_rng(0)
    heights = rng.normal(5, 0.5, 6)[data["shot"]]
    data["y"] = rng.normal(compute_decay(data["x"], heights, 0.3), NOISE_SD)
    height = bmc.Aleatory(pm.Normal.dist(4, 3))
    rates = {"affine": pm.Uniform.dist(0, 2), "nonlinear": bmc.Aleatory(pm.Normal.dist(0.3, 0.2))}
    for name, rate in rates.items():
        params = {"height": height, "rate": rate}
        model = bmc.calibration_model(
            compute_decay, data, observed="y", experiment="shot", params=params
        )
        idata = reference.sample_quietly(model, cores=1)
        time_ranking(name, model, idata, "shot", "x", np.linspace(1, 20, CANDIDATE_COUNT))
    model, idata = fit_virkler(read_virkler(), discrepancy=bmc.Discrepancy("kcyc"))
    durations = np.linspace(20, 200, CANDIDATE_COUNT)
    time_ranking("Virkler with a discrepancy", model, idata, "specimen", "kcyc", durations)


def study_sequential_design():
    """Count the readings that reach a target sd, when ranked and when chosen at random.

    The posterior is exact, on a grid. Each repeat draws the true values from the prior.
    """
    height_prior = pm.Uniform.dist(1, 3)
    rate_prior = pm.Uniform.dist(0.2, 1)
    model = declare_model(
        compute_decay, {"height": height_prior, "rate": rate_prior}, noise=NOISE_SD
    )
    heights, rates = np.reshape(
        np.meshgrid(np.linspace(1, 3, 80), np.linspace(0.2, 1, 160)), (2, -1)
    )
    times = np.linspace(0, 10, 21)
    outputs = compute_decay(times[:, None], heights, rates)

    def select_best(weights, rng):
        cells = rng.choice(len(weights), STUDY_DRAW_COUNT, p=weights)
        idata = build_result(height=heights[cells], rate=rates[cells])
        ranking = bmc.rank_experiments(
            model, idata, {"x": times}, lambda rate: rate, random_seed=rng
        )
        return ranking.index[0]

    def count_experiments(select_index, true_cell, rng):
        log_posterior = np.zeros(len(rates))
        for count in range(MAX_EXPERIMENT_COUNT):
            weights = softmax(log_posterior)
            if np.sqrt(weights @ (rates - weights @ rates) ** 2) < TARGET_SD_FRACTION * rates.std():
                return count
            index = select_index(weights, rng)
            reading = rng.normal(outputs[index, true_cell], NOISE_SD)
            log_posterior -= ((reading - outputs[index]) / NOISE_SD) ** 2 / 2
        return MAX_EXPERIMENT_COUNT

    counts = []
    for seed in range(REPEAT_COUNT):
        rng = np.random.default_rng(seed)
        true_cell = rng.integers(len(rates))
        random_counts = [
            count_experiments(lambda _, rng: rng.integers(len(times)), true_cell, rng)
            for _ in range(RANDOM_SEQUENCE_COUNT)
        ]
        counts.append((count_experiments(select_best, true_cell, rng), np.mean(random_counts)))
    ranked, random = np.transpose(counts)
    ratio = ranked.mean() / random.mean()
    error = np.std(ranked - ratio * random, ddof=1) / random.mean() / np.sqrt(REPEAT_COUNT)
    print(
        f"ranked {ranked.mean():.1f}, random {random.mean():.1f}: ratio {ratio:.2f} ± {error:.2f}"
    )
    print(f"ranked needed fewer in {np.sum(ranked < random)} of {REPEAT_COUNT} repeats")


def study_virkler():
    """Cut off 17 specimens half way, in each of four folds, and predict their later readings."""
    data = read_virkler()
    is_late = data["kcyc"] > data.groupby("specimen")["kcyc"].transform("max") / 2
    discrepancy = bmc.Discrepancy("kcyc")
    models = {
        "discrepancy": {"discrepancy": discrepancy},
        "discrepancy, log noise": {"discrepancy": discrepancy, "noise": bmc.Noise(log=True)},
    }
    for name, options in models.items():
        folds = []
        for fold in range(FOLD_COUNT):
            is_held_out = is_late & (data["specimen"] % FOLD_COUNT == fold)
            held_out = data[is_held_out]
            model, idata = fit_virkler(data[~is_held_out], **options)
            result = bmc.predict(
                model, idata, held_out, draws=1_000, aleatory_draws=4, random_seed=1
            )
            readings = result.predictions["a"].values.reshape(-1, len(held_out))
            lower, upper = np.nanquantile(readings, [0.05, 0.95], axis=0)
            folds.append(held_out.assign(fold=fold, covered=held_out["a"].between(lower, upper)))
        rows = pd.concat(folds)
        # The readings of one specimen are correlated, so the error comes from the specimens' means.
        error = rows.groupby("specimen")["covered"].mean().sem()
        by_fold = rows.groupby("fold")["covered"].mean().round(2).tolist()
        print(f"{name}: {rows['covered'].mean():.3f} ± {error:.3f}, by fold {by_fold}", flush=True)


STUDIES = {
    "closed_form": study_closed_form,
    "nested": study_nested_monte_carlo,
    "speed": study_speed,
    "sequential": study_sequential_design,
    "virkler": study_virkler,
}

if __name__ == "__main__":
    for study_name in sys.argv[1:] or STUDIES:
        print(f"\n{study_name}", flush=True)
        STUDIES[study_name]()
