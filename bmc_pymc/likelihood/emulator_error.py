"""The covariance of the emulators' errors over a table's rows, as diagonal plus low rank.

An emulator makes the same error whenever it is given the same inputs, so repeated experiments do
not average it away. A site is one setting of the emulator's inputs, at which it predicts one or
more rows. The error's covariance between two rows is the product of a covariance between their
outputs, from cross-validation, and a correlation that decays with the distance between their sites.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from bmc_pymc.declarations.roles import Roles
from bmc_pymc.declarations.spread import ONE_SD_PROBABILITIES
from bmc_pymc.likelihood.absorbed_error import (
    compute_absorbed_loadings,
    compute_sensitivities,
    list_unknown_spread_names,
)
from bmc_pymc.likelihood.extrapolation_error import compute_likelihood_variance
from bmc_pymc.simulators.emulated import EmulatedRows
from bmc_pymc.simulators.emulated_function import EmulatedFunction

# The likelihood's cost for each row is quadratic in the number of factors of a group.
_MAX_FACTOR_COUNT = 64
# Factors are added until at most this fraction of each site's variance is left to the diagonal.
_MAX_UNEXPLAINED_FRACTION = 0.02
# An output factor with a smaller variance, relative to the known noise's, goes to the diagonal.
_MIN_SIGNAL_TO_NOISE = 0.03
# The sd assumed for a population whose sd is unknown, as a fraction of the training range.
_DEFAULT_POPULATION_SD = 0.1
# The variance inflation is estimated from at most this many blocks, which bounds its cost.
_MAX_SAMPLED_BLOCK_COUNT = 500
# The number of held-out outputs from which the error of interpolating between outputs is estimated.
_INTERPOLATION_RUN_COUNT = 20


@dataclass(frozen=True)
class EmulatorErrorCovariance:
    """The covariance of the error, after dividing the error by its scale at each row.

    Attributes
    ----------
    loadings
        The loadings on standard normal factors, over (factor, row).
    variance
        The independent variance, over (row,).
    group_index
        Each row's group. Each group has its own factors.
    extrapolation_variance
        A further variance over (row,), in the outputs' units. `draw_errors` excludes it.
    fully_inflated_loadings
        Loadings that compensate in every direction for the correlation omitted between groups.
        They give the error of a population's mean, but would bias its spread in a likelihood.
        They equal `loadings` unless those are inflated and a population's spread is unknown.
    """

    loadings: np.ndarray
    variance: np.ndarray
    group_index: np.ndarray
    extrapolation_variance: np.ndarray
    fully_inflated_loadings: np.ndarray

    @property
    def sparse_loadings(self) -> scipy.sparse.csr_array:
        """The loadings over (group * factor, row), which are zero outside each row's group."""
        rank, row_count = self.loadings.shape
        factor_indices = (rank * self.group_index + np.arange(rank)[:, None]).ravel()
        row_indices = np.tile(np.arange(row_count), rank)
        shape = (rank * (self.group_index.max() + 1), row_count)
        return scipy.sparse.csr_array((self.loadings.ravel(), (factor_indices, row_indices)), shape)

    def draw_errors(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return draws of the error, over (draw, row)."""
        loadings = self.sparse_loadings
        correlated = rng.standard_normal((draw_count, loadings.shape[0])) @ loadings
        return correlated + np.sqrt(self.variance) * rng.standard_normal(correlated.shape)


@dataclass(frozen=True)
class _SiteCorrelation:
    """The squared-exponential correlation of one emulator's error between its sites.

    Attributes
    ----------
    points
        The inputs over (site, input), in units of the error's length scales.
    unit_index
        The index of each site's unit: the experiment or row that has its own parameter values.
    between_unit_correlation
        The factor for sites of different units, whose parameter values differ.
    """

    points: np.ndarray
    unit_index: np.ndarray
    between_unit_correlation: float

    def compute_matrix(self, row_sites: np.ndarray, column_sites: np.ndarray) -> np.ndarray:
        """Return the correlation between two arrays of site indices."""
        squared_distances = cdist(self.points[row_sites], self.points[column_sites], "sqeuclidean")
        is_same_unit = self.unit_index[row_sites, None] == self.unit_index[column_sites]
        unit_correlation = np.where(is_same_unit, 1, self.between_unit_correlation)
        return np.exp(-0.5 * squared_distances) * unit_correlation

    def compute_loadings(self, sites: np.ndarray, max_rank: int) -> np.ndarray:
        """Return a truncated, pivoted Cholesky factor of the correlation, over (factor, site)."""
        loadings = np.empty((0, len(sites)))
        unexplained = np.ones(len(sites))
        while len(loadings) < max_rank and unexplained.max() > _MAX_UNEXPLAINED_FRACTION:
            pivot = unexplained.argmax()
            column = self.compute_matrix(sites[[pivot]], sites)[0] - loadings[:, pivot] @ loadings
            loadings = np.vstack([loadings, column / np.sqrt(unexplained[pivot])])
            unexplained -= loadings[-1] ** 2
        return loadings

    def compute_block_loadings(self, block_index: np.ndarray, max_rank: int) -> np.ndarray:
        """Return loadings over (factor, site), factoring each block of sites separately."""
        sites_by_block = _split_indices(block_index)
        loadings_by_block = [self.compute_loadings(sites, max_rank) for sites in sites_by_block]
        loadings = np.zeros((max(map(len, loadings_by_block)), len(block_index)))
        for sites, block_loadings in zip(sites_by_block, loadings_by_block, strict=True):
            loadings[: len(block_loadings), sites] = block_loadings
        return loadings

    def estimate_variance_inflation(self, block_index: np.ndarray) -> np.ndarray:
        """Return the effective number of blocks that share each site's error.

        Treating the blocks as independent would average the error over them. Multiplying its
        variance by this number compensates for that.
        """
        all_sites = np.arange(len(block_index))
        block_count = block_index.max() + 1
        sampled_blocks = np.unique(
            np.linspace(0, block_count - 1, _MAX_SAMPLED_BLOCK_COUNT).astype(int)
        )
        correlation_sum = np.zeros(len(block_index))
        for block in sampled_blocks:
            is_in_block = block_index == block
            max_correlation = self.compute_matrix(all_sites, all_sites[is_in_block]).max(axis=1)
            correlation_sum += np.where(is_in_block, 0, max_correlation)
        return 1 + correlation_sum * block_count / len(sampled_blocks)

    def estimate_unshared_inflation(
        self, block_index: np.ndarray, inflation: np.ndarray
    ) -> np.ndarray:
        """Return the factor on each site's variance that gives the error's scatter between units.

        It is the number of blocks that share the error within the site's unit, minus the mean
        number in another unit. If each unit is one block, that is 1 minus the mean correlation
        between units. `inflation` is the result of `estimate_variance_inflation`.
        """
        sites_by_unit = _split_indices(self.unit_index)
        within_unit = np.ones(len(block_index))
        for sites in sites_by_unit:
            blocks, unit_block_index = np.unique(block_index[sites], return_inverse=True)
            if len(blocks) > 1:
                unit = replace(self, points=self.points[sites], unit_index=self.unit_index[sites])
                within_unit[sites] = unit.estimate_variance_inflation(unit_block_index)
        per_other_unit = (inflation - within_unit) / max(1, len(sites_by_unit) - 1)
        return (within_unit - per_other_unit).clip(0, inflation)


def _split_indices(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices at which each distinct value of `labels` occurs, in order of value."""
    counts = np.unique(labels, return_counts=True)[1]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])


def build_emulator_error_covariance(
    emulated: EmulatedRows,
    roles: Roles,
    prior_draws: dict[str, np.ndarray],
    noise_variance: np.ndarray,
    keep_experiments_whole: bool,
    inflate_variance: bool,
) -> EmulatorErrorCovariance:
    """Return the covariance of the emulators' errors over the rows of `emulated`.

    The rows of an emulator form one group. If that needs too many factors, they are split into
    independent groups: by experiment, and then by site unless `keep_experiments_whole` is set.
    With `inflate_variance`, the variance is increased to compensate for the correlation that the
    split omits. The part that aleatory parameters of unknown spread absorb is the exception: it
    gets only the variance by which it differs between units, so that their spread is not biased.
    `noise_variance` is the known part of each row's noise variance, and may be zero.
    """
    row_count = len(emulated.function_index)
    variance = np.zeros(row_count)
    group_index = np.zeros(row_count, dtype=np.int64)
    rows_and_loadings = []
    for function in emulated.functions:
        rows = emulated.get_rows(function)
        if not len(rows):
            continue
        output_loadings, variance[rows] = _split_output_covariance(
            emulated, function, noise_variance[rows]
        )
        if not len(output_loadings):
            continue

        _, first_indices, site_index = np.unique(
            emulated.site_index[rows], return_index=True, return_inverse=True
        )
        site_rows = rows[first_indices]
        correlation = _build_site_correlation(emulated, function, site_rows, roles, prior_draws)
        partitions = [np.zeros(len(site_rows), dtype=np.int64)]
        if function.emulator.grid is not None:
            site_experiments = emulated.experiment_index[site_rows]
            # A split by experiment requires that no site is shared between experiments.
            if (site_experiments[site_index] == emulated.experiment_index[rows]).all():
                partitions.append(np.unique(site_experiments, return_inverse=True)[1])
            if not keep_experiments_whole:
                partitions.append(np.arange(len(site_rows)))

        max_rank = max(1, _MAX_FACTOR_COUNT // len(output_loadings))
        for block_index in partitions:  # The coarsest one that suffices, or else the finest.
            site_loadings = correlation.compute_block_loadings(block_index, max_rank)
            unexplained = (1 - (site_loadings**2).sum(axis=0)).clip(0)
            if unexplained.max() <= _MAX_UNEXPLAINED_FRACTION:
                break
        variance[rows] += unexplained[site_index] * (output_loadings**2).sum(axis=0)
        group_index[rows] = group_index.max() + 1 + block_index[site_index]
        row_loadings = (site_loadings[:, None, site_index] * output_loadings).reshape(-1, len(rows))
        if not inflate_variance or not block_index.any():
            rows_and_loadings.append((rows, row_loadings, row_loadings))
            continue

        inflation = correlation.estimate_variance_inflation(block_index)
        inflated = row_loadings * np.sqrt(inflation[site_index])
        excess = np.zeros(inflated.shape)
        if names := list_unknown_spread_names(function, roles):
            absorbed = _compute_absorbed_loadings_by_block(
                row_loadings,
                compute_sensitivities(emulated, function, names, prior_draws),
                block_index[site_index],
                variance[rows],
                noise_variance[rows],
            )
            unshared = correlation.estimate_unshared_inflation(block_index, inflation)
            excess = absorbed * (np.sqrt(inflation) - np.sqrt(unshared))[site_index]
        rows_and_loadings.append((rows, inflated - excess, inflated))

    rank = max((len(row_loadings) for _, row_loadings, _ in rows_and_loadings), default=0)
    loadings = np.zeros((rank, row_count))
    fully_inflated_loadings = np.zeros((rank, row_count))
    for rows, row_loadings, inflated in rows_and_loadings:
        loadings[: len(row_loadings), rows] = row_loadings
        fully_inflated_loadings[: len(inflated), rows] = inflated
    group_index = np.unique(group_index, return_inverse=True)[1]
    extrapolation_variance = compute_likelihood_variance(emulated)
    return EmulatorErrorCovariance(
        loadings, variance, group_index, extrapolation_variance, fully_inflated_loadings
    )


def _compute_absorbed_loadings_by_block(
    loadings: np.ndarray,
    sensitivities: np.ndarray,
    block_index: np.ndarray,
    error_variance: np.ndarray,
    noise_variance: np.ndarray,
) -> np.ndarray:
    """Apply `compute_absorbed_loadings` to each block. Rows are each argument's last axis.

    Where `noise_variance` is zero the noise is unknown, and is taken to be as large as the error.
    """
    factor_variance = (loadings**2).sum(axis=0)
    variance = error_variance + np.where(noise_variance > 0, noise_variance, factor_variance)
    absorbed = np.empty(loadings.shape)
    for rows in _split_indices(block_index):
        absorbed[:, rows] = compute_absorbed_loadings(
            loadings[:, rows], sensitivities[:, rows], variance[rows]
        )
    return absorbed


def _split_output_covariance(
    emulated: EmulatedRows, function: EmulatedFunction, noise_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error's loadings over (factor, row), and its independent variance over (row,).

    The rows are those of `function`. A factor that is negligible against `noise_variance` is
    moved to the independent variance.
    """
    state = function.emulator.state
    interpolator = emulated.build_interpolator(function)
    loadings = interpolator.interpolate_values(state["error_loadings"].values)
    with np.errstate(all="ignore"):  # A row without known noise makes its factors significant.
        signal_to_noise = np.nan_to_num(loadings**2 / noise_variance, posinf=1).sum(axis=1)
    is_significant = signal_to_noise > _MIN_SIGNAL_TO_NOISE
    held_out_outputs = state["held_out"].values[:_INTERPOLATION_RUN_COUNT]
    variance = (
        interpolator.interpolate_variances(state["error_variance"].values)
        + (loadings[~is_significant] ** 2).sum(axis=0)
        + interpolator.estimate_interpolation_variance(held_out_outputs)
    )
    return loadings[is_significant], variance


def _build_site_correlation(
    emulated: EmulatedRows,
    function: EmulatedFunction,
    site_rows: np.ndarray,
    roles: Roles,
    prior_draws: dict[str, np.ndarray],
) -> _SiteCorrelation:
    """Return the correlation between the sites of `site_rows`, at the priors' medians.

    A parameter with sd s between units and the length scale l multiplies the expected correlation
    between units by `(1 + 2 s² / l²)^(-1/2)`.
    """
    emulator = function.emulator
    region = emulator.region
    lengthscales = emulator.state["error_length"].values[region.is_varying]
    medians = {name: np.median(prior_draws[name]) for name in function.parameter_names}
    site_columns = {name: emulated.columns[name][site_rows] for name in function.column_names}
    first_site = {name: values[0] for name, values in site_columns.items()} | medians
    varying_names = [name for name in emulator.inputs if name not in emulator.constants]

    between_unit_sd = np.zeros(len(lengthscales))  # In inputs that are scaled to [0, 1].
    for name in set(varying_names) & set(roles.per_unit_names):
        input_index = varying_names.index(name)
        population = roles.aleatory.get(name)
        if population is None:
            interval = np.quantile(prior_draws[name], ONE_SD_PROBABILITIES)[[0, -1]]
        elif population.known_sd is not None:
            offsets = population.known_sd * np.array([-1, 1])
            interval = (
                medians[name] * np.exp(offsets) if population.is_log else medians[name] + offsets
            )
        else:
            between_unit_sd[input_index] = _DEFAULT_POPULATION_SD
            continue
        endpoints = function.build_inputs(first_site | {name: interval}, len(interval))
        between_unit_sd[input_index] = (
            np.ptp(region.scale_to_unit_cube(endpoints)[:, input_index]) / 2
        )

    inputs = function.build_inputs(site_columns | medians, len(site_rows))
    return _SiteCorrelation(
        points=region.scale_to_unit_cube(inputs) / lengthscales,
        unit_index=emulated.unit_index[site_rows],
        between_unit_correlation=float(
            np.prod(1 + 2 * (between_unit_sd / lengthscales) ** 2) ** -0.5
        ),
    )
