"""The figures of the poster by Rumsey et al. that `bmc.plots` does not draw by itself."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

import bmc_pymc as bmc
from bmc_pymc.studies.tantalum.experiments import TRUTH

Figure = bmc.plots.Figure

# The label, fill color and drawn width of each layer.
_LAYERS = (
    ("aluminium\nelectrode", "0.85", 2.0),
    ("tantalum\nsample", "#9db4cc", 2.5),
    ("lithium fluoride\nwindow", "#e4f3ee", 3.5),
)


def plot_setup() -> Figure:
    """Draw a diagram of the experiment: the pressure drive, the layers and the measurement."""
    figure = Figure((9, 2.8), layout="constrained")
    ax = figure.subplots()
    left_edge = 0.0
    for name, color, width in _LAYERS:
        ax.barh(0, width, 2, left_edge, color=color, edgecolor="0.3")
        ax.text(left_edge + width / 2, 0.55, name, ha="center", va="center")
        left_edge += width
    for arrow_y in (-0.6, 0, 0.6):
        ax.annotate("", (0, arrow_y), (-1, arrow_y), arrowprops={"arrowstyle": "-|>", "color": "k"})
    ax.text(-1.1, 0, "ramp of\nmagnetic\npressure", ha="right", va="center")
    laser_arrow_style = {"arrowstyle": "<|-|>", "color": "#D55E00"}
    ax.annotate(
        "velocity of\nthe interface",
        (4.5, -0.4),
        (8.5, -0.4),
        va="center",
        arrowprops=laser_arrow_style,
    )
    ax.set(xlim=(-2.4, 10), ylim=(-1.1, 1.1))
    ax.set_axis_off()
    return figure


def traces(data: pd.DataFrame) -> Figure:
    """Plot each shot's velocity against time."""
    figure = Figure((9, 4), layout="constrained")
    ax = figure.subplots()
    for label, rows in data.groupby("shot"):
        ax.plot(rows["time"], rows["v"], lw=1, label=label)
    ax.set(xlabel="time (ns)", ylabel="synthetic velocity (m/s)")
    ax.legend(frameon=False, ncols=3)
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_joint_posteriors(fits: Mapping[str, xr.DataTree]) -> Figure:
    """Plot each fit's joint posterior of the bulk modulus B0 and its pressure derivative B0′.

    A star marks the true values.
    """
    figure = bmc.plots.pairs(fits, list(TRUTH))
    figure.set_size_inches(9, 5)
    figure.axes[0].plot(*TRUTH.values(), "k*", ms=12)
    figure.axes[0].set(xlabel="B0 (GPa)", ylabel="B0′")
    return figure
