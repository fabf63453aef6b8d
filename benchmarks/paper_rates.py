"""Convergence rate of the area metric in Porter and Mousseau's exercises, on synthetic data."""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

from bmc_pymc.studies.aleatory import EXERCISES, run_exercise

SIZES = (300, 1_000, 3_000, 10_000)


def fit_log_log_slope(areas):
    """Return the log-log slope of the mean area metric against the row counts in `SIZES`.

    `areas` is over (data set, row count).
    """
    return np.polyfit(np.log(SIZES), np.log(areas.mean(axis=0)), 1)[0]


if __name__ == "__main__":
    data_set_count = int(sys.argv[1]) if sys.argv[1:] else 40
    rng = np.random.default_rng(0)
    for exercise in EXERCISES:
        with ProcessPoolExecutor() as pool:
            tables = [
                result.areas
                for result in pool.map(
                    partial(run_exercise, exercise, SIZES), range(data_set_count)
                )
            ]
        print(f"\n{exercise.title}, by {exercise.method}, mean of {data_set_count} data sets")
        print(pd.concat(tables).groupby("N").mean().to_string())
        for name in ("theta", "sigma"):
            areas = np.array([table[name] for table in tables])
            bootstrap_error = np.std(
                [fit_log_log_slope(rng.choice(areas, data_set_count)) for _ in range(1_000)]
            )
            estimate = fit_log_log_slope(areas)
            print(f"log-log slope of {name}: {estimate:.3f} ± {bootstrap_error:.3f}", flush=True)
