"""The user's declaration of a discrepancy, and its validated form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from bmc_pymc.core.errors import format_items
from bmc_pymc.declarations.outputs import read_output_numbers
from bmc_pymc.declarations.priors import Prior, PriorLike
from bmc_pymc.declarations.roles import read_scale
from bmc_pymc.declarations.table import Table

type KernelName = Literal["matern32", "matern52", "expquad"]

# The names of the result's variables, and of the dimension over the discrepancy's columns.
DISCREPANCY_SIGMA = "discrepancy_sigma"
DISCREPANCY_LENGTHSCALE = "discrepancy_lengthscale"
DISCREPANCY_OVER_DIM = "discrepancy_over"
# A block is the rows that share one discrepancy function. Each gradient of the log density
# factorizes the covariance of every dense block, at a cost that is cubic in its row count.
_MAX_DENSE_BLOCK_ROW_COUNT = 2_000
_KERNEL_NAMES = get_args(KernelName.__value__)


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """A Gaussian process for the difference between the simulator and reality.

    The readings are modeled as ``y = eta(x, theta) + delta(x) + noise``, where ``eta`` is the
    simulator, ``x`` its inputs, ``theta`` its parameters, and ``delta`` a zero-mean Gaussian
    process [1]_. The process is integrated out of the likelihood, and `predict` draws it given the
    readings.

    Parameters
    ----------
    over : str or sequence of str
        The numeric columns along which the discrepancy varies smoothly. Over one column the cost
        is linear in the row count. Over several, at most 2,000 rows may share one function.
    sigma : float, prior or dict, optional
        The standard deviation of the process. The default prior scales with the readings. Each of
        several observed columns has an independent process with its own `sigma`, which a dict
        gives by column.
    lengthscale : float, prior, sequence of float or dict of str to float, optional
        The length scale, in the units of each column. A sequence or a dict gives a known value for
        each column. The default prior scales with each column's range.
    kernel : {"matern52", "matern32", "expquad"}, default "matern52"
        The covariance function, parametrized as in ``pm.gp.cov``.
    shared : bool, default False
        Whether all experiments have the same function. By default each has an independent one,
        with the same `sigma` and `lengthscale`.
    orthogonal : bool, default False
        Whether to constrain the process to be orthogonal to the simulator's gradients at the best
        fit [2]_. The parameters then estimate the best-fitting values, which need not be the
        physical ones.

    See Also
    --------
    kennedy_ohagan_model : Declare a model that has a discrepancy by default.
    Noise : Declare the measurement noise.

    Notes
    -----
    The arguments are validated when the model is declared, which raises `ValueError` or
    `TypeError` for an invalid one.

    References
    ----------
    .. [1] Kennedy, M. C. and O'Hagan, A. (2001). Bayesian calibration of computer models.
       Journal of the Royal Statistical Society B, 63(3), 425-464.
    .. [2] Plumlee, M. (2017). Bayesian calibration of inexact computer models. Journal of the
       American Statistical Association, 112(519), 1274-1285.

    Examples
    --------
    Synthetic readings, a known length scale, and a prior for the size of the discrepancy:

    >>> model = bmc.calibration_model(
    ...     lambda time, speed: speed * time,
    ...     {"time": [1.0, 2.0, 3.0], "distance": [2.1, 3.9, 5.5]},
    ...     observed="distance",
    ...     params={"speed": pm.Normal.dist(2, 1)},
    ...     noise=0.1,
    ...     discrepancy=bmc.Discrepancy("time", sigma=pm.HalfNormal.dist(0.5), lengthscale=2.0),
    ... )
    >>> sorted(rv.name for rv in model.free_RVs)
    ['discrepancy_sigma', 'speed']
    """

    over: str | Sequence[str]
    sigma: float | PriorLike | Mapping[str, float | PriorLike] | None = None
    lengthscale: float | PriorLike | Sequence[float] | np.ndarray | Mapping[str, float] | None = (
        None
    )
    kernel: KernelName = "matern52"
    shared: bool = False
    orthogonal: bool = False


@dataclass(frozen=True)
class DiscrepancySpec:
    """A validated `Discrepancy`.

    A `sigma` or `lengthscale` of None has the default prior. Known length scales are an array with
    one value for each column of `over`.

    With several observed columns, `output_names` lists them, and `sigma` is a vector over them.
    """

    over: list[str]
    sigma: float | np.ndarray | Prior | None
    lengthscale: np.ndarray | Prior | None
    kernel: KernelName
    shared: bool
    orthogonal: bool
    output_names: tuple[str, ...] = ()

    @property
    def sigma_shape(self) -> tuple[int, ...]:
        """The shape of one value of `sigma`."""
        return (len(self.output_names),) if self.output_names else ()

    @property
    def is_dense(self) -> bool:
        """Whether the process is over several columns, and so needs a dense covariance matrix."""
        return len(self.over) > 1

    @property
    def unknown_names(self) -> list[str]:
        """The names of the scales that are inferred."""
        sources = {DISCREPANCY_SIGMA: self.sigma, DISCREPANCY_LENGTHSCALE: self.lengthscale}
        return [name for name, source in sources.items() if isinstance(source, Prior | None)]

    def read_points(self, table: Table) -> np.ndarray:
        """Return the process's inputs, over (column, row)."""
        return np.array([table.read_numbers(column) for column in self.over])

    def get_block_index(
        self, table: Table, experiment_index: np.ndarray | None = None
    ) -> np.ndarray:
        """Return, for each row, the index of the independent function that applies to it.

        If `experiment_index` is given, it is used instead of `table.experiment_index`.
        """
        if experiment_index is None:
            experiment_index = table.experiment_index
        block_index = np.zeros_like(experiment_index) if self.shared else experiment_index
        return self.split_blocks_by_output(block_index, table)

    def split_blocks_by_output(self, block_index: Any, table: Table) -> Any:
        """Return `block_index`, an array or a graph, with one block for each observed column."""
        if not self.output_names:
            return block_index
        return block_index * len(self.output_names) + read_output_numbers(table.frame)

    def select_row_sigmas(self, sigma: Any, block_index: Any) -> Any:
        """Return the sd of each row's process, or `sigma` itself if that is a scalar."""
        return sigma[block_index % len(self.output_names)] if self.output_names else sigma

    def get_first_scales(self, draws: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return sigma and the length scales, taking unknown ones from the first of `draws`."""
        sigmas, lengthscales = self.get_scale_draws(draws, 1)
        return np.asarray(sigmas[0]), lengthscales[0]

    def get_scale_draws(
        self, draws: Mapping[str, np.ndarray], draw_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return sigma over (draw, *sigma_shape) and the length scales over (draw, column).

        Unknown scales are the first `draw_count` of `draws`, and known ones are repeated.
        """

        def get_draws(name: str, source: object) -> np.ndarray:
            if name in self.unknown_names:
                return draws[name][:draw_count]
            return np.array([source] * draw_count)

        sigmas = get_draws(DISCREPANCY_SIGMA, self.sigma)
        lengthscales = get_draws(DISCREPANCY_LENGTHSCALE, self.lengthscale)
        return sigmas, lengthscales.reshape(draw_count, -1)

    def validate_block_sizes(self, block_index: np.ndarray, limit_multiplier: int = 1) -> None:
        """Raise `ValueError` if a dense block has too many rows.

        `limit_multiplier` multiplies the limit. Predictions can afford larger blocks, because they
        factorize a block once for each draw and not for each gradient.
        """
        max_row_count = limit_multiplier * _MAX_DENSE_BLOCK_ROW_COUNT
        if self.is_dense and (row_count := np.bincount(block_index).max()) > max_row_count:
            raise ValueError(
                "a discrepancy over several columns has a dense covariance, and allows at most "
                f"{max_row_count:,} rows that share one function, but {row_count:,} rows do; "
                "give `over` one column, or use fewer rows"
            )


def read_discrepancy(
    discrepancy: Discrepancy | None, table: Table, observed: str
) -> DiscrepancySpec | None:
    """Validate `discrepancy` against `table`, whose readings are in the column `observed`."""
    if discrepancy is None:
        return None
    if not isinstance(discrepancy, Discrepancy):
        raise TypeError(f"discrepancy must be a bmc.Discrepancy(column), not {discrepancy!r}")
    over: Any = discrepancy.over
    columns = list(over) if isinstance(over, list | tuple) else [over]
    if not columns or len(set(columns)) < len(columns) or observed in columns:
        raise ValueError(
            "the discrepancy's `over` must name one or more distinct input columns, other than "
            f"the observed column {observed!r}, but is {over!r}"
        )
    if discrepancy.kernel not in _KERNEL_NAMES:
        raise ValueError(
            f"the discrepancy's kernel is {discrepancy.kernel!r}, but must be one of "
            f"{format_items(_KERNEL_NAMES)}"
        )
    sigma = discrepancy.sigma
    if isinstance(sigma, Mapping):
        raise TypeError(
            "the discrepancy's sigma is a dict, so observed must be a list of columns, not "
            f"{observed!r}"
        )
    spec = DiscrepancySpec(
        over=columns,
        sigma=None if sigma is None else read_scale(sigma, "the discrepancy's sigma"),
        lengthscale=_read_lengthscale(discrepancy.lengthscale, columns),
        kernel=discrepancy.kernel,
        shared=bool(discrepancy.shared),
        orthogonal=bool(discrepancy.orthogonal),
    )
    spec.read_points(table)  # Raises unless the columns exist and are numeric.
    return spec


def _read_lengthscale(lengthscale: Any, columns: list[str]) -> np.ndarray | Prior | None:
    """Return one known length scale for each of `columns`, a prior, or None for the default."""
    if lengthscale is None:
        return None
    label = "the discrepancy's lengthscale"
    if isinstance(lengthscale, Mapping):
        if set(lengthscale) != set(columns):
            raise ValueError(
                f"{label} has the keys {format_items(lengthscale)}, but needs the columns of "
                f"`over`: {format_items(columns)}"
            )
        lengthscale = [lengthscale[column] for column in columns]
    is_vector = bool(getattr(lengthscale, "ndim", 0))
    if isinstance(lengthscale, list | tuple) or (isinstance(lengthscale, np.ndarray) and is_vector):
        scales = [read_scale(value, label) for value in lengthscale]
        if len(scales) != len(columns) or not all(isinstance(scale, float) for scale in scales):
            raise ValueError(
                f"{label} is [{', '.join(map(str, scales))}], but needs one number for each of "
                f"{format_items(columns)}. For a prior on each, give one distribution with a list "
                "of parameters, such as pm.Gamma.dist(4, [1, 20])"
            )
        return np.array(scales)
    scale = read_scale(lengthscale, label, (len(columns),) if is_vector else ())
    return np.full(len(columns), scale) if isinstance(scale, float) else scale
