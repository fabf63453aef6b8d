"""The user's declaration of censored readings, and the interval that each reading lies in."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.column_type import parse_booleans
from bmc_pymc.declarations.table import Table, find_blank_cells, parse_numbers


@dataclass(frozen=True)
class Censoring:
    """Readings that are known only to lie beyond a limit, or within an interval.

    Examples are a life test that was stopped before the specimen failed, a concentration below
    the detection limit, and a failure between two inspections. Such a row contributes the
    probability of its interval to the likelihood, in place of a density [1]_.

    Parameters
    ----------
    right : str, optional
        A boolean column. Where it is true, the reading is at least the observed column's value.
    left : str, optional
        A boolean column. Where it is true, the reading is at most the observed column's value.
    upper : str, optional
        A numeric column. Where it is not blank, the reading lies between the observed column's
        value and this one.

    See Also
    --------
    calibration_model : Declare a model with censored readings.
    Noise : Declare the distribution of the readings.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one.

    References
    ----------
    .. [1] Meeker, W. Q. and Escobar, L. A. (1998). Statistical Methods for Reliability Data. Wiley.

    Examples
    --------
    Synthetic lives, of which the last had not ended after 1,000 hours:

    >>> model = bmc.calibration_model(
    ...     lambda load, capacity: capacity / load,
    ...     {"load": [4.0, 2.0, 1.0], "hours": [310, 540, 1000], "run_out": [False, False, True]},
    ...     observed="hours",
    ...     params={"capacity": pm.LogNormal.dist(7, 1)},
    ...     noise=bmc.Noise(log=True),
    ...     censoring=bmc.Censoring(right="run_out"),
    ... )
    >>> model.describe().notes[-1]
    'censored readings: 1 right, 0 left, 0 in an interval'
    """

    right: str | None = None
    left: str | None = None
    upper: str | None = None

    @property
    def columns(self) -> list[str]:
        """The names of the columns that are given."""
        return [name for name in (self.right, self.left, self.upper) if name is not None]


@dataclass(frozen=True, eq=False)
class ReadingBounds:
    """The closed interval of each row's reading. The two ends are equal for an exact reading."""

    lower: np.ndarray
    upper: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> ReadingBounds:
        return ReadingBounds(self.lower[rows], self.upper[rows])

    @property
    def is_censored(self) -> np.ndarray:
        """The mask of the rows whose reading is not exact."""
        return self.lower < self.upper

    @property
    def is_right_censored(self) -> np.ndarray:
        """The mask of the rows without an upper end."""
        return self.upper == np.inf

    @property
    def is_left_censored(self) -> np.ndarray:
        """The mask of the rows without a lower end."""
        return self.lower == -np.inf

    @property
    def is_interval(self) -> np.ndarray:
        """The mask of the censored rows that have both ends."""
        return self.is_censored & np.isfinite(self.lower) & np.isfinite(self.upper)

    @property
    def typical_values(self) -> np.ndarray:
        """Each exact reading, the limit of a one-sided one, or the midpoint of an interval."""
        finite_lower = np.where(self.is_left_censored, self.upper, self.lower)
        finite_upper = np.where(self.is_right_censored, self.lower, self.upper)
        return finite_lower + (finite_upper - finite_lower) / 2

    def take_logarithm(self) -> ReadingBounds:
        """Return the bounds of the readings' logarithms. A lower end of zero becomes -inf."""
        with np.errstate(divide="ignore"):
            return ReadingBounds(np.log(self.lower.clip(0)), np.log(self.upper))


def require_column_names(censoring: Censoring) -> None:
    """Raise `TypeError` unless each argument of `censoring` is a string or None."""
    for argument, name in vars(censoring).items():
        if not isinstance(name, str | None):
            raise TypeError(
                f"Censoring's {argument} must be the name of a column, not a {type(name).__name__}"
            )


def validate_censoring(
    censoring: Censoring | None, frame: pd.DataFrame, has_reading: np.ndarray, observed: str
) -> None:
    """Raise unless `censoring` names distinct columns, which mark only rows that have a reading."""
    if censoring is None:
        return
    if not isinstance(censoring, Censoring):
        raise TypeError(f"censoring must be a bmc.Censoring(...), not {censoring!r}")
    require_column_names(censoring)
    columns = censoring.columns
    if not columns or len({*columns, observed}) <= len(columns):
        raise ValueError(
            "Censoring needs right=, left= or upper=, each naming a different column other than "
            f"the observed column {observed!r}, but is {censoring!r}"
        )
    table = Table(frame, None)
    for name in columns:
        column = table.get_column(name)
        is_upper = name == censoring.upper
        is_marked = ~find_blank_cells(column) if is_upper else parse_booleans(column) == 1
        if (lacks_limit := is_marked & ~has_reading).any():
            raise ValueError(
                f"column {name!r} marks rows {format_items(frame.index[lacks_limit], 3)} as "
                f"censored, but their {observed!r} is blank; it must hold the limit"
            )


def read_bounds(table: Table, observed: str, censoring: Censoring | None) -> ReadingBounds:
    """Return the interval of each reading of `table`, and raise if its columns are invalid."""
    values = table.read_numbers(observed)
    if censoring is None:
        return ReadingBounds(values, values)
    is_right = _read_flags(table, censoring.right)
    is_left = _read_flags(table, censoring.left)
    upper = _read_upper_ends(table, censoring.upper, observed)
    kind_counts = np.sum([is_right & (upper < np.inf), is_left, upper > values], axis=0)
    if (kind_counts > 1).any():
        raise ValueError(
            f"rows {format_items(table.frame.index[kind_counts > 1], 3)} are censored by more than "
            f"one of the columns {format_items(censoring.columns)}; a row can have only one kind"
        )
    return ReadingBounds(np.where(is_left, -np.inf, values), np.where(is_right, np.inf, upper))


def _read_flags(table: Table, name: str | None) -> np.ndarray:
    """Return the boolean column `name`, or False for every row if `name` is None."""
    if name is None:
        return np.zeros(len(table), dtype=bool)
    flags = parse_booleans(table.get_column(name))
    table.require_valid_cells(
        name, np.isnan(flags), "marks censored readings and must hold True or False, but holds"
    )
    return flags == 1


def _read_upper_ends(table: Table, name: str | None, observed: str) -> np.ndarray:
    """Return the column `name`, with the observed column's value in each blank cell."""
    lower = table.read_numbers(observed)
    if name is None:
        return lower
    column = table.get_column(name)
    upper = np.where(find_blank_cells(column), lower, parse_numbers(column))
    table.require_valid_cells(name, np.isnan(upper), "must hold numbers or blanks, but holds text")
    table.require_valid_cells(
        name, upper < lower, f"holds upper ends that are below the lower ends in {observed!r}"
    )
    return upper


def require_positive_readings(table: Table, observed: str, bounds: ReadingBounds) -> None:
    """Raise unless each reading has a logarithm. A finite interval may start at zero."""
    starts_at_zero = bounds.is_interval & (bounds.lower == 0)
    table.require_valid_cells(
        observed,
        (table.read_numbers(observed) <= 0) & ~starts_at_zero,
        "must be positive under Noise(log=True). Declare a reading below a detection limit with "
        "bmc.Censoring(left=...). These are not positive",
    )


def censor_readings(
    frame: pd.DataFrame,
    rows: np.ndarray,
    observed: str,
    censoring: Censoring,
    is_within_bounds: np.ndarray,
    recorded_values: np.ndarray,
) -> pd.DataFrame:
    """Return a copy of `frame`, a table of simulated readings, with its censoring updated.

    `rows` are indices into `frame`. For each of them, `is_within_bounds` says whether the simulated
    reading lies in the row's censoring interval, and `recorded_values` holds the original limit.
    Rows within their interval stay censored at that limit, and all others become exact readings.
    """
    stays_censored = np.zeros(len(frame), dtype=bool)
    stays_censored[rows] = is_within_bounds
    values = frame[observed].to_numpy(float, copy=True)
    values[stays_censored] = recorded_values[is_within_bounds]
    columns = {observed: values}
    for name in censoring.columns:
        if name == censoring.upper:
            columns[name] = np.where(stays_censored, parse_numbers(frame[name]), np.nan)
        else:
            columns[name] = stays_censored & (parse_booleans(frame[name]) == 1)
    censored_frame = frame.copy()
    for name, column in columns.items():
        censored_frame[name] = column
    return censored_frame
