"""One run of a simulator: its arguments and its outcome."""

# Evaluated annotations would be pickled with the closures, and make workers import this package.
from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bmc_pymc.core.errors import format_items
from bmc_pymc.core.signatures import get_parameters
from bmc_pymc.declarations.vectors import Vectors, list_element_names

# The output (None if the run failed), the failure reason (or ""), and the duration in seconds.
# It is a plain tuple, because a class would make workers import this package.
type Outcome = tuple[np.ndarray | None, str, float]
type RunFunction = Callable[[Sequence[float]], Outcome]

# An exception's message can contain a program's whole log.
_MAX_REASON_LENGTH = 1000


def bind_simulator(
    simulator: Callable[..., Any], input_names: list[str], x: dict[str, np.ndarray]
) -> RunFunction:
    """Return a function that runs `simulator` at the values of `input_names`.

    It is a closure that refers to nothing in this package, which takes a worker seconds to import.
    """
    vectors = _find_vector_arguments(simulator, input_names)
    element_names = {element for elements in vectors.values() for element in elements}
    argument_names = [*(name for name in input_names if name not in element_names), *vectors]
    positional_defaults, grid_arguments = _match_arguments(simulator, argument_names, x)
    grid = next(iter(x.values()), None)

    def validate_result(result: Any) -> tuple[np.ndarray | None, str]:
        if grid is not None and grid.dtype.kind == "U" and hasattr(result, "keys"):
            labels = grid.tolist()
            if all(label in result for label in labels):
                result = [result[label] for label in labels]
            elif any(isinstance(key, str) for key in list(result.keys())):
                return None, f"returned the labels {list(result.keys())}, not {labels}"
        output = np.asarray(result)
        if output.dtype.kind not in "fiub":
            type_name = output.dtype if isinstance(result, np.ndarray) else type(result).__name__
            return None, f"returned {type_name}, not real numbers"
        if grid is not None and output.shape != grid.shape:
            return None, f"returned shape {output.shape}, not the shape of x, {grid.shape}"
        if output.ndim > 1 or not output.size:
            return None, f"returned shape {output.shape}, not a scalar or a 1-D array of values"
        if np.ma.is_masked(result) or np.isnan(output).any():
            return None, "returned non-finite values (NaN or masked)"
        return output.astype(float), ""

    def run_simulator(values: Sequence[float]) -> Outcome:
        start_time = time.perf_counter()
        kwargs: dict[str, Any] = {name: points.copy() for name, points in grid_arguments.items()}
        kwargs.update(zip(input_names, values, strict=True))
        for vector_name, elements in vectors.items():
            kwargs[vector_name] = np.array([kwargs.pop(element) for element in elements])
        args = [kwargs.pop(name, default) for name, default in positional_defaults.items()]
        try:
            with np.errstate(all="ignore"):
                result = simulator(*args, **kwargs)
            output, reason = validate_result(result)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            output = None
            # The file name is omitted: cloudpickle drops it, so it would depend on the executor.
            reason = f"{type(error).__name__}: {error} (in {frame.name}, line {frame.lineno})"
            if getattr(error, "is_failed_run", False):
                reason = str(error)  # An `ExternalSimulator`'s message ends with its stderr.
        # netCDF and SQLite cannot store null characters or lone surrogates.
        reason = reason[:_MAX_REASON_LENGTH].replace("\0", " ").encode(errors="replace").decode()
        return output, reason, time.perf_counter() - start_time

    return run_simulator


def _find_vector_arguments(simulator: Callable[..., Any], input_names: list[str]) -> Vectors:
    """Return each argument `c` of `simulator` that the inputs `c[0]`, `c[1]` and so on supply."""
    vectors = {}
    for name in get_parameters(simulator, "simulator"):
        length = sum(input_name.startswith(f"{name}[") for input_name in input_names)
        element_names = list_element_names(name, length)
        if length and name not in input_names and set(element_names) <= set(input_names):
            vectors[name] = element_names
    return vectors


def _match_arguments(
    simulator: Callable[..., Any], input_names: list[str], x: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the defaults of the positional-only parameters, and `x` if `simulator` takes it."""
    parameters = get_parameters(simulator, "simulator").values()
    named = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    required = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in (*input_names, *x)]:
        raise ValueError(
            f"nothing supplies {format_items(missing)}, which the simulator takes. Its arguments "
            f"can be the names in ranges ({format_items(input_names)}) or in x ({format_items(x)})"
        )
    unused = [name for name in input_names if name not in named]
    if unused and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(
            f"ranges has {format_items(unused)}, which the simulator does not take. "
            f"It takes {format_items(named)}"
        )
    positional_defaults = {
        name: parameter.default
        for name, parameter in named.items()
        if parameter.kind is parameter.POSITIONAL_ONLY
    }
    return positional_defaults, {name: grid for name, grid in x.items() if name in named}
