"""The demo and the studies run to their reports, and recover their synthetic truths."""

import re

import numpy as np
import pandas as pd
import pytest

from bmc_pymc.__main__ import main
from bmc_pymc.studies import aleatory
from bmc_pymc.studies.tantalum import repeats, study


def test_demo_flags_only_the_epistemic_model(tmp_path, capsys):
    main(["--output", str(tmp_path / "demo.html")])
    stdout = capsys.readouterr().out
    assert "The epistemic model fails hidden_aleatory" in stdout
    assert "The aleatory model passes every check" in stdout
    assert "synthetic" in (tmp_path / "demo.html").read_text()


@pytest.mark.broad
def test_aleatory_study_writes_seven_figures(tmp_path):
    aleatory.run_study(tmp_path / "paper.html", 1, sizes=(10, 100))
    assert (tmp_path / "paper.html").read_text().count("<img") == 7


def test_misspecified_model_converges_to_its_analytic_limit():
    areas = aleatory.run_exercise(aleatory.EXERCISES[2], [10_000], 1).areas.iloc[0]
    # The slopes have the sd 0.1 but the posterior tends to a point, so the area between the CDFs
    # tends to the slopes' mean absolute deviation.
    assert areas["theta"] == pytest.approx(0.1 * np.sqrt(2 / np.pi), rel=0.01)
    # The fitted noise variance absorbs that of the slopes: 0.1² E[x²] + 0.01², with E[x²] = 1/3.
    # The sample sd of these readings has a standard error of 1%.
    assert areas["mean of sigma"] == pytest.approx(np.sqrt(0.01 / 3 + 1e-4), rel=0.045)


@pytest.mark.broad
def test_quick_tantalum_study_recovers_b0_with_every_method(tmp_path, capsys):
    main(["tantalum", "--quick", "--no-missing-physics", "--output", str(tmp_path / "ta.html")])
    page = (tmp_path / "ta.html").read_text()
    stdout = capsys.readouterr().out
    assert all(f"Figure {number}." in page for number in range(1, 6))
    assert "synthetic" in page
    assert float(re.search(r"at most (\S+) of the noise", stdout)[1]) < 0.2
    # The table prints "mean (low to high)", and only B0 has three digits before the point.
    b0_estimates = re.findall(r"(\d{3}\.\d) \((\S+) to (\S+)\)", stdout)
    assert len(b0_estimates) == len(study.QUICK_METHODS) == 3
    for mean, low, high in b0_estimates:
        # The true B0 is 191 GPa, and the prior's 90% interval is 54 GPa wide.
        assert abs(float(mean) - 191) < float(high) - float(low) < 54 / 2


def test_summary_of_repeats_has_the_exact_bias_width_and_coverage():
    means = 191 + np.array([-3.0, -1.0, 1.0, 7.0])
    metadata = {"missing_physics": True, "parameter": "B0", "method": "standard", "converged": True}
    fits = pd.DataFrame(metadata | {"mean": means, "low": means - 4, "high": means + 4})
    row = repeats.summarize_fits(fits).iloc[0]
    assert row[["bias", "median width", "coverage", "converged"]].tolist() == [1, 8, 0.75, "4/4"]
    # The squared deviations of the 4 means sum to 56, with 3 degrees of freedom.
    assert row["bias error"] == pytest.approx(np.sqrt(56 / 3 / 4))
