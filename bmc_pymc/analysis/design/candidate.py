"""Each candidate's simulator outputs at the posterior draws, and the errors of its readings."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from bmc_pymc.analysis.design.errors import VARIANCE, GaussianErrors, IndependentErrors, Outputs
from bmc_pymc.analysis.design.latent import LatentNormal, build_latent_normals
from bmc_pymc.analysis.design.simulator import BoundSimulator, ElementwiseFunction
from bmc_pymc.analysis.design.table import CandidateTable, find_noise_labels
from bmc_pymc.analysis.draws import Draws
from bmc_pymc.analysis.margins.populations import Populations
from bmc_pymc.analysis.prediction.model_error import ModelError, find_aleatory_rows
from bmc_pymc.analysis.prediction.posterior_error import draw_prediction_error
from bmc_pymc.analysis.prediction.predict import validate_prediction_size
from bmc_pymc.analysis.prediction.row_model import find_extrapolated_rows
from bmc_pymc.core.errors import format_items
from bmc_pymc.core.matern import MATERN_52_COEFFICIENT, evaluate_matern
from bmc_pymc.declarations.discrepancy import DiscrepancySpec
from bmc_pymc.emulation.extrapolation_log import ExtrapolationLog
from bmc_pymc.model.calibration import CalibrationModel
from bmc_pymc.model.problem import Problem

# The minimum number of posterior draws. The estimators of the gain need several groups of 16.
MIN_DRAW_COUNT = 64
# The limit on a candidate's total number of covariance elements, if each posterior draw has its own
# dense covariance. It limits the draws that are used. This many take about 10 ms to factorize.
_MAX_COVARIANCE_ELEMENT_COUNT = 200_000
# `_MAX_COVARIANCE_ELEMENT_COUNT` never reduces a candidate's posterior draws below this number.
_MIN_CORRELATED_DRAW_COUNT = 512
# The maximum number of readings of a candidate with correlated errors. Its covariances for
# `_MIN_CORRELATED_DRAW_COUNT` draws then take 160 MB.
_MAX_CORRELATED_ROW_COUNT = 200
# The outputs count as affine in the latent values if they are to within this many noise sds.
_AFFINE_TOLERANCE = 1e-3
# The lower limit of a scrambled Sobol coordinate. It could be 0, whose normal quantile is infinite.
_MIN_PROBABILITY = 1e-10


def draw_sobol_normals(count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
    """Return quasi-random standard normals over (count, dimension)."""
    if not 0 < dimension <= qmc.Sobol.MAXDIM:
        return rng.standard_normal((count, dimension))
    points = qmc.Sobol(dimension, rng=rng).random_base2((count - 1).bit_length())
    return ndtri(points[:count].clip(_MIN_PROBABILITY))


@dataclass(frozen=True)
class Candidate:
    """One candidate experiment. The first axis of its arrays is its `posterior_indices`.

    Attributes
    ----------
    index
        The index of its label.
    posterior_indices
        The posterior draws that it uses, which exclude those at which the simulator failed.
    failed_fraction
        The fraction of the posterior draws at which an output is NaN or infinite.
    sample
        Its outputs over (draw, row), each at random latent values.
    shared_delta
        The discrepancy that all experiments share, over (draw, row). The outputs include it.
    affine_mean, loadings
        The outputs are `affine_mean + normals @ loadings` for the latent values' standard normals,
        and the errors do not depend on those normals. A candidate for which this holds has an
        *affine form*. For any other, both attributes are None.
    has_latent_variance
        Whether the variance of Gaussian noise depends on the latent values.
    """

    index: int
    batch: CandidateBatch
    posterior_indices: np.ndarray
    failed_fraction: float
    latent: LatentNormal
    errors: GaussianErrors | IndependentErrors
    sample: Outputs
    shared_delta: np.ndarray
    affine_mean: np.ndarray | None
    loadings: np.ndarray | None
    has_latent_variance: bool

    @property
    def draw_count(self) -> int:
        return len(self.posterior_indices)

    @property
    def row_count(self) -> int:
        return self.sample.mean.shape[1]

    @cached_property
    def _is_reading(self) -> np.ndarray:
        return self.batch.rows.is_reading[self.batch.rows.candidate_index == self.index]

    @cached_property
    def _simulator(self) -> BoundSimulator:
        return self.batch.bind_candidate(self.index)

    def compute_outputs(self, draws: np.ndarray, latent: np.ndarray) -> Outputs:
        """Run the simulator at `latent`, which is over (*draws.shape, ..., latent)."""
        flat_draws = draws.ravel()
        samples = latent.reshape(len(flat_draws), -1, 1, latent.shape[-1])
        arguments = self._simulator.build_arguments(self.posterior_indices[flat_draws], samples)
        outputs = self._simulator.compute_outputs(arguments)
        if not self._is_reading.all():
            outputs = outputs[:, self._is_reading]
        outputs = outputs.reshape_leading_axes(len(flat_draws), -1)
        mean = outputs.mean + self.shared_delta[flat_draws, None]
        return Outputs(mean, outputs.params).reshape_leading_axes(*latent.shape[:-1])


@dataclass(frozen=True)
class CandidateBatch:
    """Several candidates, whose outputs at the posterior draws are computed together.

    All candidates have the same `latent_normals`, over (draw, latent), so that the differences
    between their estimates have little Monte Carlo error.
    """

    model: CalibrationModel
    draws: Draws
    populations: Populations
    latent_normals: np.ndarray
    rows: CandidateTable
    extrapolation_log: ExtrapolationLog

    def _bind_rows(self, rows: CandidateTable) -> BoundSimulator:
        fitted = self.model.problem
        noise_label_indices = find_noise_labels(fitted, rows.table)
        problem = fitted.with_table(rows.table)
        return BoundSimulator(problem, self.draws.values, self.populations, noise_label_indices)

    @cached_property
    def _simulator(self) -> BoundSimulator:
        return self._bind_rows(self.rows)

    @cached_property
    def _elementwise_function(self) -> ElementwiseFunction:
        return ElementwiseFunction(self._simulator.problem)

    def bind_candidate(self, index: int) -> BoundSimulator:
        """Return the simulator of the rows of candidate `index`."""
        mask = self.rows.candidate_index == index
        simulator = self._simulator.problem.simulator
        if not (simulator.is_elementwise and simulator.is_portable):
            return self._bind_rows(self.rows.select_rows(mask))
        rows = np.flatnonzero(mask)
        return replace(self._simulator, function=self._elementwise_function, rows=rows)

    def iterate_candidates(self, rng: np.random.Generator) -> Iterator[Candidate]:
        """Yield the candidates, except those at which nearly every run fails."""
        simulator = self._simulator
        problem = simulator.problem
        draw_count = len(self.draws)
        dimension = self.populations.dimension
        validate_prediction_size(draw_count, dimension + 2, len(problem.table))
        latents = build_latent_normals(
            self.model, self.draws.values, self.populations, problem.table
        )

        def build_arguments(normals: np.ndarray) -> dict[str, np.ndarray]:
            latent = np.stack([unit.transform_normals(normals) for unit in latents], axis=1)
            return simulator.build_arguments(np.arange(draw_count), latent[:, None])

        arguments = build_arguments(self.latent_normals)
        sample = simulator.compute_outputs(arguments)
        # The outputs at the latent mean, and at one sd along each axis, give the affine form.
        axis_outputs = [sample]
        if dimension and problem.observation_model.get_gaussian_form():
            axis_normals = np.vstack([np.zeros(dimension), np.eye(dimension)])
            axis_outputs = [simulator.compute_outputs(build_arguments(z)) for z in axis_normals]

        new_units = np.full(problem.table.unit_count, -1)
        error = draw_prediction_error(self.model, self.draws, problem, new_units, rng)
        emulator_error = None
        if error.emulator is not None:
            find_extrapolated_rows(problem, arguments, draw_count, self.extrapolation_log)
            unscaled = error.compute_emulator_error(problem, arguments, slice(None))
            emulator_error = problem.compute_scale_slope(sample.mean) * unscaled
        runs = _BatchRuns(problem, sample, axis_outputs, error, emulator_error)
        for index in np.unique(self.rows.candidate_index[self.rows.is_reading]):
            rows = np.flatnonzero((self.rows.candidate_index == index) & self.rows.is_reading)
            latent = latents[problem.table.unit_index[rows[0]]]
            if candidate := self._build_candidate(int(index), rows, latent, runs):
                yield candidate

    def _build_candidate(
        self, index: int, rows: np.ndarray, latent: LatentNormal, runs: _BatchRuns
    ) -> Candidate | None:
        """Return the candidate with the readings `rows`, or None if too few runs succeeded."""
        problem = runs.problem
        draws = np.flatnonzero(np.isfinite(runs.sample.mean[:, rows]).all(axis=1))
        if len(draws) < MIN_DRAW_COUNT:
            return None
        failed_fraction = 1 - len(draws) / len(self.draws)
        if runs.has_varying_covariance:
            limit = max(_MAX_COVARIANCE_ELEMENT_COUNT // len(rows) ** 2, _MIN_CORRELATED_DRAW_COUNT)
            draws = draws[np.linspace(0, len(draws) - 1, min(limit, len(draws))).astype(int)]
        cells = np.ix_(draws, rows)
        delta = np.zeros((len(draws), 1)) if runs.error.delta is None else runs.error.delta[cells]
        sample = runs.sample[cells]
        center, *shifted = (outputs[cells] for outputs in runs.axis_outputs)
        loadings = np.empty((len(draws), len(shifted), len(rows)))
        for axis, outputs in enumerate(shifted):
            loadings[:, axis] = outputs.mean - center.mean

        errors: GaussianErrors | IndependentErrors
        if problem.observation_model.get_gaussian_form():
            variance = sample.params[VARIANCE]
            if not (variance > 0).all():
                raise ValueError(
                    f"the noise variance of candidate {format_items(self.rows.labels[[index]])} "
                    "is zero in some row, so its information is unbounded; add a sigma to Noise"
                )
            errors = GaussianErrors(variance, runs.build_correlated(self.draws, draws, rows))
            has_latent_variance = not np.allclose(variance, center.params[VARIANCE], atol=0)
            affine = center.mean + np.vecmat(self.latent_normals[draws], loadings)
            is_close = np.abs(affine - sample.mean) <= _AFFINE_TOLERANCE * np.sqrt(variance)
            is_affine = is_close.all() and not has_latent_variance
        else:
            errors = IndependentErrors(problem.observation_model, tuple(sample.params))
            has_latent_variance = False
            is_affine = not latent.dimension
        return Candidate(
            index=index,
            batch=self,
            posterior_indices=draws,
            failed_fraction=failed_fraction,
            latent=latent[draws],
            errors=errors,
            sample=Outputs(sample.mean + delta, sample.params),
            shared_delta=delta,
            affine_mean=center.mean + delta if is_affine else None,
            loadings=loadings if is_affine else None,
            has_latent_variance=has_latent_variance,
        )


@dataclass(frozen=True)
class _BatchRuns:
    """The outputs and the model error of a batch, over (draw, row)."""

    problem: Problem
    sample: Outputs
    axis_outputs: list[Outputs]
    error: ModelError
    emulator_error: np.ndarray | None

    @cached_property
    def has_new_discrepancy(self) -> bool:
        new_units = np.full(self.problem.table.unit_count, -1)
        return bool(find_aleatory_rows(self.problem, new_units).any())

    @property
    def has_varying_covariance(self) -> bool:
        """Whether the errors are correlated, with a covariance that differs between draws."""
        discrepancy = self.problem.discrepancy
        if self.has_new_discrepancy and discrepancy and discrepancy.unknown_names:
            return True
        is_correlated = self.has_new_discrepancy or self.emulator_error is not None
        return is_correlated and bool(self.problem.noise.unknown_terms)

    def build_correlated(
        self, posterior: Draws, draws: np.ndarray, rows: np.ndarray
    ) -> np.ndarray | None:
        """Return the field `correlated` of `GaussianErrors`, for one candidate's `rows`."""
        if not self.has_new_discrepancy and self.emulator_error is None:
            return None
        if len(rows) > _MAX_CORRELATED_ROW_COUNT:
            raise ValueError(
                f"with a Discrepancy or an Emulator, a candidate may have at most "
                f"{_MAX_CORRELATED_ROW_COUNT} readings, but one has {len(rows):,}"
            )
        covariance = np.zeros((1, len(rows), len(rows)))
        if self.emulator_error is not None:
            covariance += np.cov(self.emulator_error[np.ix_(draws, rows)], rowvar=False)
        if self.has_new_discrepancy and (discrepancy := self.problem.discrepancy):
            sigmas, lengthscales = discrepancy.get_scale_draws(posterior.values, len(posterior))
            selected = draws if discrepancy.unknown_names else draws[:1]
            points = discrepancy.read_points(self.problem.table)[:, rows]
            correlation = _compute_correlation(discrepancy, points, lengthscales[selected])
            # Each observed column has an independent discrepancy, with its own sigma.
            output_index = self.problem.output_index[rows]
            correlation *= output_index[:, None] == output_index
            row_sigmas = sigmas.reshape(len(posterior), -1)[np.ix_(selected, output_index)]
            covariance = covariance + row_sigmas[..., None] ** 2 * correlation
        return covariance


def _compute_correlation(
    discrepancy: DiscrepancySpec, points: np.ndarray, lengthscales: np.ndarray
) -> np.ndarray:
    """Return the correlation over (draw, row, row), for `points` over (column, row)."""
    squared_differences = (points[:, :, None] - points[:, None]) ** 2
    inverse_squares = np.broadcast_to(lengthscales**-2.0, (len(lengthscales), len(points)))
    squared_distances = np.tensordot(inverse_squares, squared_differences, axes=1)
    if discrepancy.kernel == "expquad":
        return np.exp(-squared_distances / 2)
    is_matern_32 = discrepancy.kernel == "matern32"
    distances = np.sqrt((3 if is_matern_32 else 5) * squared_distances)
    coefficient = 0.0 if is_matern_32 else MATERN_52_COEFFICIENT
    return evaluate_matern(distances, np.exp(-distances), coefficient)[0]
