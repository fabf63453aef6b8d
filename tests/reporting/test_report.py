"""The HTML report and its figures."""

import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from playwright.sync_api import sync_playwright
from reference import (
    make_black_box,
    sample_quietly,
    simulate_equation_4,
    simulate_grouped_data,
    simulate_line,
)
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.analysis.prediction.bands import compute_bands
from bmc_pymc.reporting.plots.densities import estimate_density
from bmc_pymc.reporting.sections.estimates import format_estimate

WIDE_PRIOR = pm.Normal.dist(0, 10)
# HTML markup and invalid mathtext, both of which must be displayed literally.
MARKUP_LABEL = "<script>$\\frac$"


def declare_model(data, simulator=simulate_line, **options):
    return bmc.aleatory_model(
        simulator, data, priors={"k": WIDE_PRIOR}, **{"observed": "y"} | options
    )


def test_report_escapes_labels_and_has_no_external_links(tmp_path):
    data = simulate_grouped_data(simulate_line).rename(columns={"y": f"{MARKUP_LABEL} (m/s)"})
    model = declare_model(
        data.assign(shot=MARKUP_LABEL + data.shot), observed=data.columns[2], experiment="shot"
    )
    idata = sample_quietly(model)
    page = bmc.report(
        model, {MARKUP_LABEL: idata, "_other": idata}, tmp_path / "r.html"
    ).read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {link[:5] for link in re.findall('(?:src|href)="([^"]*)', page)} == {"data:"}
    k_mu = idata.posterior["k_mu"].values
    for expected in (
        "R-hat",
        "Normal(0, 10)",
        "hidden_aleatory",
        "def simulate_line(",
        "SHA-256",
        format_estimate(k_mu.mean(), k_mu.std()),
    ):
        assert expected in page


def test_report_renders_in_a_browser_without_errors_or_requests(chromium_path, tmp_path):
    model = declare_model(
        simulate_grouped_data(simulate_line, experiments=60, readings=3), experiment="shot"
    )
    idata = sample_quietly(model)
    prediction = bmc.predict(model, idata, {"x": [1.0]}, random_seed=1)
    extras = {
        "Text": MARKUP_LABEL,
        "Table": bmc.exceedance(prediction, "y", above=1.3),
        "Figure": bmc.plots.pbox(bmc.pbox(prediction, "y")),
    }
    path = bmc.report(model, idata, tmp_path / "r.html", extras=extras)
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page()
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        overflow = page.evaluate("document.documentElement.scrollWidth - window.innerWidth")
        assert MARKUP_LABEL in page.inner_text("body")
    assert [event for event in events if not str(event).startswith("data:")] == [path.as_uri()]
    assert len(widths) > 5
    assert min(widths) > 300
    assert overflow <= 0


@pytest.mark.parametrize("row_count", [1, 3])
def test_report_of_a_black_box_with_few_rows_has_every_figure(row_count, tmp_path):
    model = bmc.epistemic_model(
        make_black_box(simulate_line),
        simulate_equation_4(row_count),
        observed="y",
        priors={"k": WIDE_PRIOR},
        noise=0.1,
    )
    path = bmc.report(model, sample_quietly(model), tmp_path / "r.html")
    assert path.read_text().count("<img") == 4


def test_reading_interval_has_90_percent_coverage():
    data = simulate_equation_4(3_000)
    model = declare_model(data)
    low, high = compute_bands(model, sample_quietly(model)).reading_interval
    assert ((low < data.y) & (data.y < high)).mean() == pytest.approx(0.9, abs=0.025)


def test_fit_plot_shows_each_reading_in_its_experiments_panel():
    data = simulate_grouped_data(simulate_line, experiments=3)
    model = declare_model(data, experiment="shot")
    figure = bmc.plots.fit(model, sample_quietly(model))
    for ax, (shot, rows) in zip(figure.axes, data.sort_values("x").groupby("shot"), strict=True):
        assert ax.get_title() == f"shot {shot}"
        np.testing.assert_array_equal(ax.lines[-1].get_xydata(), rows[["x", "y"]])


@pytest.mark.parametrize(
    ("value", "sd", "expected"),
    [
        (1.23456, 0.012, "1.235"),
        (12345.6, 230, "12350"),
        (1.2341e-7, 2e-9, "1.234e-07"),
        (-0.001, 5, "0.0"),
    ],
)
def test_estimate_is_rounded_to_two_digits_of_its_sd(value, sd, expected):
    assert format_estimate(value, sd) == expected


@pytest.mark.parametrize(
    "distribution", [stats.norm(2e-6, 1e-9), stats.uniform(3, 2), stats.halfnorm()]
)
def test_density_estimate_matches_the_exact_density_up_to_a_bound(distribution):
    grid, density = estimate_density(distribution.ppf((np.arange(4_000) + 0.5) / 4_000))
    expected = distribution.pdf(grid)
    # The quantiles have no Monte Carlo error. The smoothing bias is below 2% of the peak.
    np.testing.assert_allclose(density, expected, atol=0.03 * expected.max())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "draws", [[0.0] * 50, [7.0], [1.0, 2.0], [0] * 990 + [1] * 10, [*range(4_000), 1e15]]
)
def test_density_estimate_of_degenerate_draws_is_normalized(draws):
    grid, density = estimate_density(np.array(draws))
    bin_widths = np.gradient(grid)
    assert density @ bin_widths == pytest.approx(1, abs=0.02)
    assert grid.max() < 1e4


def test_pipe_friction_matches_the_blasius_correlation(shared_data_directory, tmp_path):
    data = pd.read_csv(shared_data_directory / "pipe-friction.csv").query("reynolds > 4000")
    model = bmc.calibration_model(
        lambda reynolds, a, b: a * reynolds**b,
        data,
        observed="friction",
        experiment="series",
        params={"a": bmc.Aleatory(pm.Normal.dist(0.3, 0.3)), "b": pm.Uniform.dist(-1, 0)},
    )
    idata = sample_quietly(model)
    assert data["series"].value_counts().min() == 1
    friction = bmc.predict(model, idata, {"reynolds": [2e4]}, random_seed=1).predictions["eta"]
    assert float(friction.mean()) == pytest.approx(0.3164 * 2e4**-0.25, rel=0.03)
    assert "a in each experiment" in bmc.report(model, idata, tmp_path / "r.html").read_text()
