"""The report's section on fits with `max_calls`: their error against the calls used."""

from collections.abc import Iterator, Mapping

import xarray as xr
from matplotlib.ticker import MaxNLocator

from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.inference.surrogate.result import HISTORY_GROUP
from bmc_pymc.reporting import page
from bmc_pymc.reporting.plots.canvas import Figure, add_legend, create_panels, get_color

_LABELS = {"error": "at the posterior", "tail_error": "in its tails"}
_CAPTION = (
    "Each point is the error at one round of runs, before the surrogate learned from them. The "
    "errors in the tails are divided by the larger tolerance that applies there."
)


def render_surrogates(results: Mapping[str, xr.DataTree]) -> Iterator[str]:
    """Yield the section's fragments, or none if no result has a surrogate."""
    budgeted = {name: idata for name, idata in results.items() if HISTORY_GROUP in idata.children}
    if budgeted:
        yield page.render_heading("Simulator calls")
    for name, idata in budgeted.items():
        attrs = get_posterior(idata).attrs
        yield page.render_heading(name, 3)
        yield page.render_paragraph(
            f"The draws are those of a surrogate of the simulator. The fit made "
            f"{attrs['simulator_calls']:,} of the {attrs['max_calls']:,} calls allowed, and "
            f"{attrs['simulator_failures']:,} of them failed. {attrs['prior_search']}"
        )
        yield page.render_figure(draw_error_history(idata[HISTORY_GROUP].to_dataset()), _CAPTION)


def draw_error_history(history: xr.Dataset) -> Figure:
    """Plot the errors of each round of `history` against the number of calls."""
    figure, (ax,) = create_panels(1, row_height=2.9)
    handles = {}
    for index, (name, label) in enumerate(_LABELS.items()):
        (handles[label],) = ax.plot(history["calls"], history[name], "o-", color=get_color(index))
    handles["limit"] = ax.axhline(history.attrs["limit"], color="gray", linestyle="--")
    ax.set(xlabel="simulator calls", ylabel="rms error of the log likelihood", yscale="log")
    ax.update_datalim([(0, history.attrs["limit"])])  # Start the x axis at zero calls.
    ax.autoscale_view()
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, handles)
    return figure
