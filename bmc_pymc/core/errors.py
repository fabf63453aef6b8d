"""The library's exception and warning types, and helpers that format its messages."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# The default number of items that `format_items` lists. About this many short names fit on one line
# of an error message.
_MAX_LISTED_ITEM_COUNT = 12


class SimulatorError(RuntimeError):
    """The simulator raised an exception, or no longer reproduces its earlier outputs.

    The message shows the parameter values of the call. If the simulator raised, its exception is
    the `__cause__` of this one.

    See Also
    --------
    sample : Stops with this error if a simulator call fails.

    Examples
    --------
    >>> def simulate(x, stiffness):
    ...     raise ZeroDivisionError("singular stiffness matrix")
    >>> data = pd.DataFrame({"x": [1.0, 2.0, 3.0], "y": [2.1, 3.9, 6.2]})
    >>> params = {"stiffness": pm.Uniform.dist(1, 3)}
    >>> try:
    ...     model = bmc.calibration_model(simulate, data, observed="y", params=params)
    ... except bmc.SimulatorError as error:
    ...     print(repr(error.__cause__))
    ZeroDivisionError('singular stiffness matrix')
    """


class ConvergenceWarning(UserWarning):
    """Sampling ended before the draws passed the convergence diagnostics.

    The message names each diagnostic that failed. Do not base a decision on such draws.

    See Also
    --------
    sample : Issues this warning.

    Examples
    --------
    Turn the warning into an exception, so that a script cannot continue with such draws:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", bmc.ConvergenceWarning)
    ...     try:
    ...         warnings.warn("R-hat is 1.2", bmc.ConvergenceWarning)
    ...     except bmc.ConvergenceWarning as warning:
    ...         print(warning)
    R-hat is 1.2
    """


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the line of the user's code that called the library."""
    package_directory = str(Path(__file__).parents[1])
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(package_directory,))


def format_items(items: Iterable[Any], max_count: int = _MAX_LISTED_ITEM_COUNT) -> str:
    """Return the `repr` of up to `max_count` items and the count of the rest, or "none"."""
    texts = [repr(item.item() if isinstance(item, np.generic) else item) for item in items]
    if not texts:
        return "none"
    listed = ", ".join(texts[:max_count])
    omitted_count = len(texts) - max_count
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def format_assignments(values: Mapping[str, Any]) -> str:
    """Return text such as `a=1.5, b=2.0`, in full precision so that a call can be reproduced."""
    return ", ".join(
        f"{name}={np.asarray(value).item()!r}" if np.ndim(value) == 0 else f"{name}={value!r}"
        for name, value in values.items()
    )
