"""The noise of several observed columns, as terms over the rows of the stacked table.

An output is one observed column. The wide table is the user's, and the stacked table has one row
for each wide row and output.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.likelihood import Likelihood
from bmc_pymc.declarations.measurements import Measurements
from bmc_pymc.declarations.noise import (
    Noise,
    NoiseSpec,
    NoiseTerm,
    read_noise,
    require_covariance_size,
)
from bmc_pymc.declarations.outputs import (
    OUTPUT_COLUMN,
    OUTPUT_NUMBER_COLUMN,
    Outputs,
    require_output_keys,
)
from bmc_pymc.declarations.priors import Prior
from bmc_pymc.declarations.table import Table, find_blank_cells
from bmc_pymc.likelihood.protocol import ObservationModel
from bmc_pymc.model.output_priors import PriorByOutput, build_default_column_prior

type NoiseColumns = dict[str, list[float | str]]


def stack_noise(
    noise: Any, outputs: Outputs, input_columns: list[str], measurements: Measurements
) -> tuple[Any, NoiseColumns]:
    """Return the `noise` argument for the stacked table, and the `noise_columns` that it reads.

    `input_columns` are the simulator's columns, and `measurements` is the stacked table.
    """
    input_columns = [name for name in input_columns if name != OUTPUT_NUMBER_COLUMN]
    if isinstance(noise, Mapping):
        return _merge_noise_by_column(noise, outputs, input_columns, measurements.table)
    if not isinstance(noise, Noise) or isinstance(noise.sigma, Likelihood | ObservationModel):
        return noise, {}
    if noise.x_error is not None and len(outputs.names) > 1:
        raise ValueError(
            "one Noise(x_error=...) does not say whether the observed columns "
            f"{format_items(outputs.names)} share the error of a row's input. If each has an "
            "independent error, pass noise as a dict by column. If they share it, add an Aleatory "
            "parameter with mu=0 that varies by row to that input in the simulator"
        )
    if noise.cov is not None:
        noise = replace(noise, cov=_stack_covariance(np.asarray(noise.cov, dtype=float), outputs))
    return read_noise(noise, input_columns, _find_readings(outputs).ravel()), {}


def add_output_dim(spec: NoiseSpec) -> NoiseSpec:
    """Return `spec` with a separate value of each unknown term for each observed column."""
    if not spec.unknown_terms:
        return spec
    if spec.by in (None, OUTPUT_COLUMN):
        return replace(spec, by=OUTPUT_COLUMN)
    return replace(spec, output_dim=OUTPUT_COLUMN)


def _find_readings(outputs: Outputs) -> np.ndarray:
    """Return the mask of the cells that have a reading, over (wide row, output)."""
    return np.column_stack([~find_blank_cells(outputs.wide_frame[name]) for name in outputs.names])


def _stack_covariance(cov: np.ndarray, outputs: Outputs) -> np.ndarray:
    """Return a `cov` for all observed columns as a matrix over the stacked rows."""
    has_reading = _find_readings(outputs)
    require_covariance_size(has_reading.sum())
    row_count, output_count = has_reading.shape
    if cov.shape == (row_count, row_count):
        return np.kron(cov, np.eye(output_count))
    joint_shape = (row_count, output_count, row_count, output_count)
    if cov.shape != joint_shape:
        raise ValueError(
            f"the noise cov has shape {cov.shape}, but needs {(row_count, row_count)} to apply to "
            f"each observed column, or {joint_shape}, over (row, output, row, output)"
        )
    return cov.reshape(has_reading.size, has_reading.size)


def _merge_noise_by_column(
    noise: Mapping[str, Any], outputs: Outputs, input_columns: list[str], stacked: Table
) -> tuple[NoiseSpec, NoiseColumns]:
    """Return one specification from a dict by column. An omitted column has the default noise.

    The second result has an entry for each term that is known for every output. Its key names a new
    column of the stacked table, and its value lists each output's number or wide column.
    """
    names = outputs.names
    require_output_keys(noise, names, "noise")
    has_reading = _find_readings(outputs)
    specs = {
        name: _read_column_noise(noise.get(name), name, input_columns, has_reading[:, number])
        for number, name in enumerate(names)
    }
    forms = {name: _describe_form(spec) for name, spec in specs.items()}
    if len(set(forms.values())) > 1:
        raise ValueError(
            "the noise of all observed columns must have the same terms and the same `log`, but "
            + " and ".join(f"{name!r} has {form}" for name, form in forms.items())
        )
    merged = replace(
        specs[names[0]], by=_find_shared_by(specs), cov=_merge_covs(specs, has_reading)
    )
    coords = {} if merged.by is None else {merged.by: stacked.get_labels(merged.by).tolist()}
    terms = []
    noise_columns: NoiseColumns = {}
    for index, term in enumerate(merged.terms):
        sources = {name: spec.terms[index].source for name, spec in specs.items()}
        known_sources = [source for source in sources.values() if isinstance(source, float | str)]
        if len(known_sources) == len(names):
            column = f"{term.name}_by_output"
            noise_columns[column] = known_sources
            term = replace(term, source=column)
        elif any(source is not None for source in sources.values()):
            prior = PriorByOutput(_complete_sources(term, sources, outputs, merged.is_log), coords)
            term = replace(term, source=Prior(prior, f"the noise term {term.name!r}", prior.shape))
        terms.append(term)
    return replace(merged, terms=tuple(terms)), noise_columns


def _read_column_noise(
    noise: Any, name: str, input_columns: list[str], has_reading: np.ndarray
) -> NoiseSpec:
    if isinstance(noise, Likelihood | ObservationModel):
        raise TypeError(
            f"the noise of {name!r} is a {type(noise).__name__}, which cannot be given by column; "
            "pass one as noise=, which applies it to every observed column"
        )
    spec = read_noise(noise, input_columns, has_reading)
    return replace(spec, by=None) if spec.by == OUTPUT_COLUMN else spec


def _describe_form(spec: NoiseSpec) -> str:
    return f"{format_items([term.name for term in spec.terms])} with log={spec.is_log}"


def _find_shared_by(specs: Mapping[str, NoiseSpec]) -> str | None:
    """Return the `by` of the columns that have an unknown term, and raise if it differs."""
    by_column = {name: spec.by for name, spec in specs.items() if spec.unknown_terms}
    if len(set(by_column.values())) > 1:
        raise ValueError(
            "all observed columns with an unknown noise term must have the same `by`, but "
            + " and ".join(f"{name!r} has by={by!r}" for name, by in by_column.items())
        )
    return next(iter(by_column.values()), None)


def _merge_covs(specs: Mapping[str, NoiseSpec], has_reading: np.ndarray) -> np.ndarray | None:
    """Return the covariance over the stacked readings, or None if no column has a `cov`."""
    if all(spec.cov is None for spec in specs.values()):
        return None
    _, output_numbers = np.nonzero(has_reading)
    require_covariance_size(len(output_numbers))
    cov = np.zeros((len(output_numbers), len(output_numbers)))
    for number, spec in enumerate(specs.values()):
        if spec.cov is not None:
            cov[np.ix_(output_numbers == number, output_numbers == number)] = spec.cov
    return cov


def _complete_sources(
    term: NoiseTerm,
    sources: Mapping[str, float | str | Prior | None],
    outputs: Outputs,
    is_log: bool,
) -> dict[str, float | Prior]:
    """Return each output's value or prior of a term that is unknown for at least one of them."""
    elements: dict[str, float | Prior] = {}
    for name, source in sources.items():
        if isinstance(source, str):
            raise ValueError(
                f"the noise term {term.name!r} of {name!r} is the column {source!r}, so it must be "
                "a column or a number for every observed column"
            )
        if source is None:
            source = build_default_column_prior(outputs, name, is_log, "the noise sigma")
        elements[name] = source
    return elements
