"""Generate docs/fit.png, the figure in the README, from synthetic data."""

from pathlib import Path

import bmc_pymc as bmc
from bmc_pymc.studies.equations import EQUATION_4, declare

model = declare(EQUATION_4.synthetic(60, 1), aleatory=True)
figure = bmc.plots.fit(model, bmc.sample(model, random_seed=1))
figure.set_size_inches(7, 3.2)
figure.savefig(Path(__file__).parents[1] / "docs" / "fit.png", dpi=100)
