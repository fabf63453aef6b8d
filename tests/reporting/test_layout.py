"""Long labels, tails and counts, as a reviewer sees them in figures and sections."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from matplotlib.cbook import is_math_text
from reference import simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.reporting.plots.curves import Curves
from bmc_pymc.reporting.plots.labels import format_label, measure_width
from bmc_pymc.reporting.sections.diagnostics import render_verdict
from bmc_pymc.reporting.sections.extras import render_extra_section

LONG_LABEL = r"Wright-Patterson $\frac$ <b>Materials</b> Directorate_Fig4-873K"


def assert_legible(figure, texts):
    """Assert that `texts` are inside the figure and disjoint, and that no panel is flattened."""
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in texts]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert min(min(ax.bbox.size) for ax in figure.axes) > figure.dpi  # One inch.


@pytest.mark.parametrize(("prefix", "count"), [("", 68), (LONG_LABEL, 100), (5 * LONG_LABEL, 30)])
def test_experiment_labels_are_legible_and_distinct(prefix, count):
    draws = np.random.default_rng(0).normal(size=(1, 20, count))
    labels = [f"{prefix}{index}" for index in range(count)]
    posterior = xr.Dataset({"k": (("chain", "draw", "shot"), draws)}, {"shot": labels})
    result = xr.DataTree.from_dict({"posterior": posterior})
    figure = bmc.plots.experiments({LONG_LABEL: result, "_b": result}, "k")
    (ax,) = figure.axes
    texts = ax.get_yticklabels() if prefix else ax.get_xticklabels()
    assert_legible(figure, [*texts, *figure.legends[0].get_texts()])
    assert len({text.get_text() for text in texts}) == len(texts) > 20


def test_nested_titles_name_each_level_and_are_legible():
    data = pd.DataFrame({"curve": np.arange(32) // 4, "x": np.arange(32.0) % 4, "y": range(32)})
    data["lab"] = LONG_LABEL + (data["curve"] % 2).astype(str)
    params = {"k": bmc.Aleatory(pm.Normal.dist(0, 10))}
    problem = bmc.calibration_model(
        simulate_line, data, observed="y", experiment=["lab", "curve"], params=params
    ).problem
    figure, axes = Curves.from_rows(problem, np.arange(32), "x", ["x"]).create_panels(LONG_LABEL)
    assert_legible(figure, [ax.title for ax in axes])
    assert axes[0].get_title().startswith("lab Wright")
    assert axes[0].get_title().endswith("873K0\ncurve 0")


@pytest.mark.parametrize("text", ["$a$", r"\$a$ and $b\$", "$$", "W" * 300 + "$x$"])
def test_label_fits_its_width_and_is_not_mathtext(text):
    label = format_label(text, width=1.5)
    assert not any(map(is_math_text, label.splitlines()))
    assert measure_width(label.replace(r"\$", "$")) <= 1.5


def test_pbox_shows_both_tails_on_logarithmic_axes():
    values = np.linspace(-5, 4, 30)
    shifts = {"lower": -0.2, "median": 0, "upper": 0.2}
    bounds = {name: ("point", stats.norm.cdf(values + shift)) for name, shift in shifts.items()}
    attrs = {"name": "life", "ci_prob": 0.9}
    box = xr.Dataset(bounds | {"value": ("point", values, {"units": "$"})}, attrs=attrs)
    _, lower_ax, upper_ax = bmc.plots.pbox(box).axes
    assert lower_ax.get_xlabel() == r"life (\$)"
    for ax, expected in ((lower_ax, stats.norm.cdf(values)), (upper_ax, stats.norm.sf(values))):
        assert ax.get_yscale() == "log"
        np.testing.assert_allclose(ax.lines[0].get_ydata(), expected)
        assert expected.min() / 100 < ax.get_ylim()[0] <= expected.min()


def test_banner_counts_the_findings_below_it():
    findings = pd.DataFrame({"check": list("aabbc"), "passed": [False, False, False, True, True]})
    fit = SimpleNamespace(name="", findings=findings.assign(variable="k", advice="The same."))
    text = "".join(render_verdict([fit]))
    assert "2 of 3 checks failed, with 3 findings: 2 from a, 1 from b." in text
    assert text.count("The same.") == 3


def test_margin_is_described_with_its_name_and_units():
    attrs = {"coverage": 0.999999, "confidence": 0.95, "side": "lower", "units": "<h>"}
    text = "".join(render_extra_section("Limit", xr.DataArray(120.0, name="life", attrs=attrs)))
    assert "With 95% confidence, life is above this limit in at least 99.9999% of" in text
    assert "<th>life (&lt;h&gt;)</th>" in text
