"""The user's declaration of the measurement noise, and the validated terms of its variance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.priors import Prior, PriorLike, is_number
from bmc_pymc.declarations.roles import read_scale
from bmc_pymc.declarations.table import Table

# A standard deviation: a known number, the name of a column, or a prior.
type NoiseScale = float | str | PriorLike

# The name of the degrees of freedom of Student-t noise in the posterior.
NU_NAME = "noise_nu"

# A dense covariance of this size takes 200 MB, and its factorization has a cubic cost.
_MAX_COVARIANCE_ROW_COUNT = 5_000
# The largest accepted asymmetry of the correlation matrix of `cov`, which allows for rounding.
_MAX_ASYMMETRY = 1e-8
# The correlation matrix counts as positive semidefinite if no eigenvalue is below this value.
_MIN_SEMIDEFINITE_EIGENVALUE = -1e-9
# The correlation matrix counts as singular if an eigenvalue is below this value.
_MIN_DEFINITE_EIGENVALUE = 1e-12


@dataclass(frozen=True, eq=False)
class Noise:
    """Normal, lognormal or Student-t measurement noise.

    A reading has the variance ``sigma² + (relative * eta)² + (x_error * d eta / dx)²``, where
    ``eta`` is the simulator's output. An omitted term is zero. If every term and `cov` are omitted,
    the noise is one unknown `sigma`, with a default prior that scales with the readings.

    Parameters
    ----------
    sigma : float, str or prior, optional
        The standard deviation in the readings' units: a known number, the name of a column, or a
        prior. If unknown, it is ``sigma`` in the posterior.
    relative : float, str or prior, optional
        The standard deviation as a fraction of the simulator's output. If unknown, it is
        ``noise_relative`` in the posterior.
    x_error : dict of str to float, str or prior, optional
        The standard deviation of the independent error in each named input column, which is
        propagated to first order. If unknown, it is ``noise_x_error_<column>`` in the posterior.
        If the simulator reads one column, the value may be given without a dict.
    by : str, optional
        A column of labels. Each label has its own value of every unknown term.
    cov : array_like, optional
        A known covariance matrix over the table's rows, which is added to the other terms. It may
        have at most 5,000 rows. With several observed columns it applies to each of them, and an
        array over (row, output, row, output) also correlates them.
    log : bool, default False
        Whether the noise, and any discrepancy, are added to the logarithm of the reading. The
        simulator still returns the median of the reading, not its logarithm. `sigma` and `cov`
        then describe the natural logarithm, so a `sigma` of 0.1 is about 10%.
    nu : float or prior, optional
        The degrees of freedom of Student-t noise, whose heavy tails tolerate outliers. The terms
        above then give the square of its scale. If unknown, it is ``noise_nu`` in the posterior.
        It cannot be combined with `cov` or a discrepancy.

    See Also
    --------
    calibration_model : Declare a model with this noise.
    Likelihood : Declare any other distribution of the readings.
    Discrepancy : Declare a systematic error of the simulator.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one.

    Examples
    --------
    Synthetic readings with a known standard deviation each, and an unknown relative error:

    >>> model = bmc.calibration_model(
    ...     lambda time, speed: speed * time,
    ...     {"time": [1.0, 2.0, 3.0], "distance": [2.1, 3.9, 6.2], "sd": [0.1, 0.1, 0.2]},
    ...     observed="distance",
    ...     params={"speed": pm.Normal.dist(2, 1)},
    ...     noise=bmc.Noise(sigma="sd", relative=pm.HalfNormal.dist(0.05)),
    ... )
    >>> sorted(rv.name for rv in model.free_RVs)
    ['noise_relative', 'speed']
    """

    sigma: NoiseScale | None = None
    relative: NoiseScale | None = None
    x_error: Mapping[str, NoiseScale] | NoiseScale | None = None
    by: str | None = None
    cov: ArrayLike | None = None
    log: bool = False
    nu: float | PriorLike | None = None


@dataclass(frozen=True)
class NoiseTerm:
    """One scale of the noise, or another parameter of the observation model.

    Attributes
    ----------
    name
        Its name in the posterior, if it is unknown.
    kind
        The argument of `Noise` that declared it, or "parameter" if it is not a scale.
    source
        A known number, the name of a column, a prior, or None for the default prior.
    input_column
        For an `x_error`, the column that has the error.
    """

    name: str
    kind: Literal["sigma", "relative", "x_error", "parameter"]
    source: float | str | Prior | None
    input_column: str = ""

    @property
    def is_unknown(self) -> bool:
        """Whether the term is inferred."""
        return not isinstance(self.source, float | str)

    @property
    def is_scale(self) -> bool:
        """Whether the term is a standard deviation, or a scale of Student-t noise."""
        return self.kind != "parameter"

    def find_invalid_values(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the negative standard deviations. A `sigma` must not be zero either."""
        if not self.is_scale:
            return np.zeros(values.shape, dtype=bool)
        return values <= 0 if self.kind == "sigma" else values < 0

    def read_column(self, table: Table) -> np.ndarray:
        """Return the validated column that `source` names."""
        assert isinstance(self.source, str)
        values = table.read_numbers(self.source)
        is_invalid = self.find_invalid_values(values)
        if is_invalid.any():
            raise ValueError(
                f"the noise in column {self.source!r} must be positive, but is "
                f"{format_items(values[is_invalid], 3)} in rows "
                f"{format_items(table.frame.index[is_invalid], 3)}"
            )
        return values


@dataclass(frozen=True)
class NoiseSpec:
    """The validated terms of the `noise` argument. `cov` is over the rows that have a reading.

    Each unknown term is over `dims`, which are `by` and then `output_dim`. With several observed
    columns, the dimension over them is stored in `by` if the user gave no `by`, and otherwise in
    `output_dim`.
    """

    terms: tuple[NoiseTerm, ...]
    by: str | None
    cov: np.ndarray | None
    is_log: bool = False
    is_student_t: bool = False
    output_dim: str | None = None

    @property
    def dims(self) -> tuple[str, ...]:
        """The label columns that are the dimensions of each unknown term."""
        return tuple(name for name in (self.by, self.output_dim) if name is not None)

    @property
    def unknown_terms(self) -> list[NoiseTerm]:
        """The terms that are inferred."""
        return [term for term in self.terms if term.is_unknown]

    @property
    def scale_terms(self) -> list[NoiseTerm]:
        """The terms that are standard deviations of Gaussian noise."""
        return [term for term in self.terms if term.is_scale and not self.is_student_t]

    @property
    def unknown_scale_names(self) -> list[str]:
        """The names of the inferred ones among `scale_terms`."""
        return [term.name for term in self.scale_terms if term.is_unknown]

    @property
    def x_error_columns(self) -> list[str]:
        """The input columns that have an `x_error`, which is propagated by the slope of `eta`."""
        return [term.input_column for term in self.terms if term.kind == "x_error"]

    @property
    def is_relative(self) -> bool:
        """Whether a term is proportional to the simulator's output."""
        return any(term.kind == "relative" for term in self.terms)


def read_noise(
    noise: Noise | NoiseScale | None, input_columns: list[str], has_reading: np.ndarray
) -> NoiseSpec:
    """Validate the `noise` argument of a model. Any value other than a `Noise` is its `sigma`.

    `input_columns` are the simulator's columns, and `has_reading` is a mask over the user's rows.
    """
    if not isinstance(noise, Noise):
        noise = Noise(sigma=noise)
    _require_compatible_options(noise)
    terms = []
    if noise.sigma is not None:
        source = _read_source(noise.sigma, "the noise sigma")
        terms.append(NoiseTerm("sigma", "sigma", source))
    if noise.relative is not None:
        source = _read_source(noise.relative, "the relative noise")
        terms.append(NoiseTerm("noise_relative", "relative", source))
    for column, scale in _read_x_errors(noise.x_error, input_columns).items():
        source = _read_source(scale, f"the x_error of {column!r}")
        terms.append(NoiseTerm(f"noise_x_error_{column}", "x_error", source, column))
    if not terms and noise.cov is None:
        terms.append(NoiseTerm("sigma", "sigma", None))
    if noise.nu is not None:
        terms.append(NoiseTerm(NU_NAME, "parameter", read_scale(noise.nu, "the noise nu")))
    if noise.by is not None and not any(term.is_unknown for term in terms):
        raise ValueError(
            f"Noise(by={noise.by!r}) gives each label its own unknown terms, but every term is "
            "known; give a prior for one, or omit `by`"
        )
    cov = None
    if noise.cov is not None:
        cov = _read_covariance(noise.cov, has_reading, allow_singular=bool(terms))
    return NoiseSpec(tuple(terms), noise.by, cov, bool(noise.log), noise.nu is not None)


def _require_compatible_options(noise: Noise) -> None:
    if not isinstance(noise.log, bool | np.bool_):
        raise TypeError(f"Noise's log must be True or False, but is {noise.log!r}")
    if noise.log and noise.relative is not None:
        raise ValueError(
            "Noise(log=True) cannot take `relative`, because its `sigma` is already a relative "
            "error; give that value as `sigma`"
        )
    if noise.nu is not None and noise.cov is not None:
        raise ValueError("Noise(cov=...) needs Gaussian noise, so it cannot take `nu`; omit one")


def read_observation_parameters(
    params: Mapping[str, float | str | PriorLike], input_columns: list[str]
) -> NoiseSpec:
    """Validate the `params` of an observation model. `input_columns` are the simulator's."""
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise TypeError(
            "the params of an observation model must be a dict from a name to a number, a column "
            f"name or a prior, but are {params!r}"
        )
    terms = []
    for name, value in params.items():
        label = f"the observation model's parameter {name!r}"
        source: float | str | Prior
        if isinstance(value, str):
            source = value
        elif is_number(value):
            source = np.asarray(value, dtype=float).item()
            if not np.isfinite(source):
                raise ValueError(f"{label} must be finite, but is {value}")
        elif name in input_columns:
            raise ValueError(f"{label} has the name of a column of the simulator; rename one")
        else:
            source = Prior(value, label)
        terms.append(NoiseTerm(name, "parameter", source))
    return NoiseSpec(tuple(terms), by=None, cov=None)


def _read_source(scale: NoiseScale, label: str) -> float | str | Prior:
    """Validate one standard deviation. `label` names it in error messages."""
    is_array = isinstance(scale, np.ndarray | list) and np.ndim(scale) > 0
    is_pandas_object = hasattr(scale, "iloc")
    if is_array or is_pandas_object:
        raise TypeError(f"{label} is an array; put it in the table, and give the column's name")
    return scale if isinstance(scale, str) else read_scale(scale, label)


def _read_x_errors(
    x_error: Mapping[str, NoiseScale] | NoiseScale | None, input_columns: list[str]
) -> Mapping[str, NoiseScale]:
    """Return `x_error` as a mapping from input column to standard deviation."""
    if x_error is None:
        return {}
    if not isinstance(x_error, Mapping):
        if len(input_columns) != 1:
            raise ValueError(
                "x_error must be a dict from a column to its error unless the simulator reads "
                f"exactly one column, but it reads {format_items(input_columns)}"
            )
        return {input_columns[0]: x_error}
    if unknown_columns := [column for column in x_error if column not in input_columns]:
        raise ValueError(
            f"x_error names {format_items(unknown_columns)}, but the simulator's columns are "
            f"{format_items(input_columns)}"
        )
    return x_error


def require_covariance_size(reading_count: int) -> None:
    """Raise `ValueError` if a dense covariance of `reading_count` readings is too large."""
    if reading_count > _MAX_COVARIANCE_ROW_COUNT:
        raise ValueError(
            f"Noise(cov=...) is dense and takes at most {_MAX_COVARIANCE_ROW_COUNT:,} rows, "
            f"but the table has {reading_count:,}"
        )


def _read_covariance(cov: ArrayLike, has_reading: np.ndarray, allow_singular: bool) -> np.ndarray:
    """Validate `cov`, and return it for the rows that have a reading, exactly symmetric."""
    require_covariance_size(has_reading.sum())
    expected_shape = (len(has_reading), len(has_reading))
    if np.shape(cov) != expected_shape:
        raise ValueError(
            f"the noise cov has shape {np.shape(cov)}, but the table needs {expected_shape}"
        )
    matrix = np.asarray(cov, dtype=float)[np.ix_(has_reading, has_reading)]
    if not (is_finite := np.isfinite(matrix)).all():
        raise ValueError(f"the noise cov must be finite, but contains {matrix[~is_finite][0]}")

    sd = np.sqrt(np.abs(np.diag(matrix)))
    nonzero_sd = np.where(sd > 0, sd, 1.0)
    correlation = matrix / np.outer(nonzero_sd, nonzero_sd)
    asymmetry = np.abs(correlation - correlation.T).max()
    if not asymmetry <= _MAX_ASYMMETRY:
        raise ValueError(
            "the noise cov must be symmetric, but its correlation matrix differs from its "
            f"transpose by up to {asymmetry:.3g}"
        )
    min_eigenvalue = np.linalg.eigvalsh(correlation)[0]
    if min_eigenvalue < _MIN_SEMIDEFINITE_EIGENVALUE:
        raise ValueError(
            "the noise cov must be positive semi-definite, but its correlation matrix has the "
            f"negative eigenvalue {min_eigenvalue:.3g}"
        )
    if not allow_singular and min_eigenvalue < _MIN_DEFINITE_EIGENVALUE:
        raise ValueError(
            "the noise cov must be positive definite unless a `sigma` is given, but its "
            f"correlation matrix has the eigenvalue {min_eigenvalue:.3g}"
        )
    return (matrix + matrix.T) / 2
