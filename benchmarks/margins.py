"""How often a 95/95 limit exceeds the true 95th percentile.

A 95/95 limit bounds 95% of the population with 95% confidence. The data are synthetic, from
equation 4 of Porter and Mousseau: `y = slope * x + noise`, where each row's slope is normal with
mean `theta` and sd `psi`. Each data set is fitted with the correct aleatory model, and with a model
that treats the slope as epistemic.
"""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
from measure import reference
from scipy.special import ndtri

import bmc_pymc as bmc
from bmc_pymc.studies.equations import EQUATION_4, declare

DATA_SET_COUNT = 200
ROW_COUNT = 100
PREDICTED_X = np.array([0.05, 0.5, 1.0])


def compute_margin_ratios(seed):
    """Return each limit's distance from the true mean, over that of the true 95th percentile."""
    data = EQUATION_4.synthetic(ROW_COUNT, seed)
    rows = []
    for model_name in ("aleatory", "epistemic"):
        model = declare(data, model_name == "aleatory")
        idata = reference.sample_quietly(model, seed, cores=1)
        prediction = bmc.predict(
            model, idata, {"x": PREDICTED_X}, draws=1_000, aleatory_draws=1, random_seed=seed
        )
        for var_name, noise_label, noise_sd in (
            ("y", "with noise", EQUATION_4.sigma),
            ("eta", "without", 0.0),
        ):
            limits = bmc.tolerance_limit(prediction, var_name).values
            true_sd = np.hypot(EQUATION_4.psi * PREDICTED_X, noise_sd)
            ratios = (limits - EQUATION_4.theta * PREDICTED_X) / (ndtri(0.95) * true_sd)
            for x, ratio in zip(PREDICTED_X, ratios, strict=True):
                rows.append((model_name, noise_label, x, ratio))
    return pd.DataFrame(rows, columns=["model", "noise", "x", "margin_ratio"])


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        results = pd.concat(pool.map(compute_margin_ratios, range(DATA_SET_COUNT)))
    grouped_ratios = results.groupby(["model", "noise", "x"])["margin_ratio"]
    print("fraction of limits above the true percentile")
    print(grouped_ratios.agg(lambda ratios: (ratios > 1).mean()).unstack())
    print("median ratio of the margin to the true margin")
    print(grouped_ratios.median().unstack().round(2))
