"""The figure of a ranking of candidate experiments."""

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from bmc_pymc.reporting.plots.canvas import COLORS, Figure, create_panels
from bmc_pymc.reporting.plots.labels import TICK_FONT_SIZE, format_label

# The maximum number of candidates shown. More labels would be too small to read on one page.
_MAX_BAR_COUNT = 25
# The height of one bar with its gap.
_BAR_HEIGHT_INCHES = 0.25
# The height that the axis labels add to the figure.
_MARGIN_INCHES = 0.6


def ranking(table: pd.DataFrame) -> Figure:
    """Plot the best candidate experiments as bars, with the best at the top.

    The first panel shows each information gain, with one standard error on either side. A second
    panel shows any variance reduction. Only the first 25 candidates are shown.

    Parameters
    ----------
    table : pandas.DataFrame
        A result of `bmc.rank_experiments`, or some of its rows.

    Returns
    -------
    Figure
        The matplotlib figure.

    Raises
    ------
    TypeError
        If `table` is not a result of `bmc.rank_experiments` with at least one row.

    See Also
    --------
    bmc_pymc.rank_experiments : Compute the ranking.

    Examples
    --------
    >>> data = {"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.0]}  # Synthetic.
    >>> params = {"k": pm.Normal.dist(2, 1)}
    >>> model = bmc.calibration_model(
    ...     lambda x, k: k * x, data, observed="y", params=params, noise=0.1
    ... )
    >>> idata = bmc.sample(model, random_seed=1, progressbar=False)
    >>> table = bmc.rank_experiments(model, idata, {"x": [1.0, 9.0, 4.0]}, random_seed=1)
    >>> bmc.plots.ranking(table).savefig("ranking.png")
    """
    required_columns = {"information_gain", "standard_error"}
    if not isinstance(table, pd.DataFrame) or table.empty or not required_columns <= set(table):
        raise TypeError(
            "table must be a result of bmc.rank_experiments, with at least one row and the columns "
            f"information_gain and standard_error, but is {table!r:.80}"
        )
    shown = table.head(_MAX_BAR_COUNT)
    has_quantity = "variance_reduction" in shown
    height = _BAR_HEIGHT_INCHES * len(shown) + _MARGIN_INCHES
    figure, axes = create_panels(2 if has_quantity else 1, row_height=height)
    positions = np.arange(len(shown))
    axes[0].barh(
        positions, shown["information_gain"], xerr=shown["standard_error"], color=COLORS[0]
    )
    axes[0].set_xlabel("information gain (nats) ± standard error")
    labels = [
        format_label(label, font_size=TICK_FONT_SIZE, max_line_count=1) for label in shown.index
    ]
    axes[0].set_yticks(positions, labels)
    axes[0].set_ylabel(format_label(shown.index.name or "candidate"))
    if has_quantity:
        axes[1].barh(positions, shown["variance_reduction"], color=COLORS[1])
        axes[1].set_xlabel("epistemic variance removed")
        axes[1].xaxis.set_major_formatter(PercentFormatter(1))
        axes[1].set_yticks([])
    for ax in axes:
        ax.set_xlim(left=0)
        ax.set_ylim(len(shown) - 0.5, -0.5)
    if len(shown) < len(table):
        figure.suptitle(f"The first {len(shown)} of {len(table):,} candidates", fontsize=10)
    return figure
