"""What was fitted: the model's declaration, its data and its simulator's source."""

from collections.abc import Iterator

import pandas as pd

from bmc_pymc.model.problem import Problem
from bmc_pymc.reporting import page
from bmc_pymc.reporting.data_digest import compute_data_digest, restore_user_table
from bmc_pymc.reporting.sections.fit import Fit
from bmc_pymc.reporting.source_listing import collect_listings
from bmc_pymc.simulators.emulated_function import list_emulated_functions

# The maximum number of lines shown of one source listing, which is about three printed pages. A
# longer listing is usually a mesh, or a table of numbers.
_MAX_LISTING_LINE_COUNT = 200
# The maximum number of characters shown of one source listing, in case its lines are very long.
_MAX_LISTING_CHARACTER_COUNT = 20_000


def render_models(fits: list[Fit]) -> Iterator[str]:
    """Yield the declaration of each distinct model, and a summary of each distinct table."""
    yield page.render_heading("Model")
    distinct_fits = list({id(fit.model): fit for fit in fits}.values())
    fits_by_digest: dict[str, list[Fit]] = {}
    for fit in distinct_fits:
        if len(distinct_fits) > 1:
            yield page.render_heading(fit.name, 3)
        yield fit.model.describe().format_html()
        digest = compute_data_digest(restore_user_table(fit.model.problem))
        fits_by_digest.setdefault(digest, []).append(fit)
    yield page.render_heading("Data")
    for digest, table_fits in fits_by_digest.items():
        if len(fits_by_digest) > 1:
            yield page.render_heading(", ".join(fit.name for fit in table_fits), 3)
        yield from _render_data(table_fits[0].model.problem, digest)


def _render_data(problem: Problem, digest: str) -> Iterator[str]:
    table = restore_user_table(problem)
    yield page.render_paragraph(f"The model uses {len(table):,} rows, with these columns.", "lead")
    rows = [
        [name, problem.declaration.units.get(str(name), ""), *_summarize_column(column)]
        for name, column in table.items()
    ]
    header = ["column", "units", "distinct values", "missing", "minimum", "maximum"]
    yield page.render_table(header, rows, "numbers")
    yield page.render_listing("Fingerprint: the SHA-256 hash of the rows as CSV text", digest)


def _summarize_column(column: pd.Series) -> list[str]:
    """Return the counts of distinct and of missing values, and the range of a numeric column."""
    is_numeric = column.dtype.kind in "fiu"
    # A cell of another type, such as a list, may not be hashable.
    distinct_count = (column if is_numeric else column.dropna().astype(str)).nunique()
    counts = [f"{distinct_count:,}", f"{column.isna().sum():,}"]
    if is_numeric and distinct_count:
        return [*counts, f"{column.min():.6g}", f"{column.max():.6g}"]
    return [*counts, "", ""]


def render_sources(fits: list[Fit]) -> Iterator[str]:
    """Yield the source of the simulators, or nothing if they are all emulators."""
    problems = {id(fit.model): (fit.name, fit.model.problem) for fit in fits}.values()
    names_by_fragments: dict[tuple[str, ...], list[str]] = {}
    for name, problem in problems:
        if fragments := tuple(_render_listings(problem)):
            names_by_fragments.setdefault(fragments, []).append(name)
    if names_by_fragments:
        yield page.render_heading("Simulator source")
    for fragments, names in names_by_fragments.items():
        if len(names) < len(problems):
            yield page.render_heading(", ".join(names), 3)
        yield from fragments


def _render_listings(problem: Problem) -> Iterator[str]:
    functions = [
        function.function
        for function in dict.fromkeys(problem.simulator.call_plan.functions)
        if not list_emulated_functions(function)
    ]
    for listing in collect_listings(functions):
        lines = listing.text.splitlines()
        text = "\n".join(lines[:_MAX_LISTING_LINE_COUNT])[:_MAX_LISTING_CHARACTER_COUNT]
        caption = listing.caption
        if text != "\n".join(lines):
            caption += f" (only the start of its {len(lines):,} lines is shown)"
        yield page.render_listing(caption, text)
