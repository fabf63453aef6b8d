"""Estimate how much the emulators' error changes each parameter's posterior, without a simulator.

The linearized model gives a parameter's posterior variance twice: with the emulators' error in the
readings' covariance, and without it, as the simulator itself would. By the law of total variance,
the difference is also the expected squared distance between the two posterior means.
"""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from bmc_pymc.analysis.checks.identifiability import collect_slope_draws, estimate_prior_sd
from bmc_pymc.analysis.checks.linearized_model import LinearizedModel, VarianceComponent
from bmc_pymc.analysis.draws import get_posterior
from bmc_pymc.declarations.spread import MIN_DIVISOR
from bmc_pymc.likelihood.covariance import Covariance
from bmc_pymc.model.calibration import CalibrationModel

# The number of random vectors that estimate the information about a variance. Both covariances use
# the same vectors, so the ratio of the two estimates is accurate to a few percent.
_PROBE_COUNT = 64
# A prior is taken as at most this many posterior sds wide, which makes an improper one proper.
_MAX_PRIOR_WIDTH = 1e3
# A row keeps at least this fraction of its variance, so that it is positive despite rounding.
_MIN_VARIANCE_FRACTION = 1e-12
# A censored row keeps at least this fraction of its information, so that its variance is finite.
_MIN_INFORMATION_FRACTION = 1e-8


@dataclass(frozen=True)
class EmulatorEffect:
    """The effect of the emulators' error on the posterior of the variable `name`.

    `variance_ratio` is its posterior variance over the one that the simulator itself would give.
    """

    name: str
    variance_ratio: float

    @property
    def sd_ratio(self) -> float:
        return float(np.sqrt(self.variance_ratio))

    @property
    def mean_shift(self) -> float:
        """The root mean square error of the posterior mean, in sds of the simulator's posterior."""
        return float(np.sqrt(max(self.variance_ratio - 1, 0)))


def estimate_emulator_effects(
    model: CalibrationModel, idata: xr.DataTree, linearized: LinearizedModel
) -> list[EmulatorEffect]:
    """Return the effect on each shared parameter, population mean and unknown scale."""
    posterior = get_posterior(idata)
    emulated = linearized.covariance
    exact_variance = emulated.variance - linearized.emulator_variance
    exact_variance = exact_variance.clip(_MIN_VARIANCE_FRACTION * emulated.variance)
    # Censoring loses information as additional noise would.
    information_fraction = linearized.information_fraction.clip(_MIN_INFORMATION_FRACTION)
    censoring_variance = exact_variance * (1 / information_fraction - 1)
    emulated = replace(emulated, variance=emulated.variance + censoring_variance)
    exact = replace(emulated, variance=exact_variance + censoring_variance, global_loadings=None)
    # The likelihood omits some correlation of the emulators' error, which shifts a population's
    # mean. The `fully_inflated_loadings` are factor loadings that are enlarged to compensate.
    error = linearized.problem.emulator_error
    assert error is not None
    inflated_loadings = replace(error, loadings=error.fully_inflated_loadings).sparse_loadings
    inflated_loadings = inflated_loadings.multiply(linearized.emulator_scale)
    inflated = replace(emulated, global_loadings=inflated_loadings.toarray())
    return [
        *_estimate_location_effects(model, posterior, linearized, inflated, exact),
        *_estimate_scale_effects(posterior, linearized, emulated, exact),
    ]


def _estimate_location_effects(
    model: CalibrationModel,
    posterior: xr.Dataset,
    linearized: LinearizedModel,
    emulated: Covariance,
    exact: Covariance,
) -> list[EmulatorEffect]:
    """Return the effects on the parameters of the mean, except nuisance parameters."""
    problem = linearized.problem
    names = list(linearized.slopes)
    if not names:
        return []
    posterior_sds = np.std(collect_slope_draws(posterior, linearized, names), axis=1).clip(
        MIN_DIVISOR
    )
    prior_sds = np.array([estimate_prior_sd(model, name) for name in names])
    prior_sds = prior_sds.clip(posterior_sds, _MAX_PRIOR_WIDTH * posterior_sds)
    jacobian = np.array(list(linearized.slopes.values())) * prior_sds[:, None]

    def compute_variances(covariance: Covariance) -> np.ndarray:
        """Return each parameter's posterior variance, relative to its prior variance."""
        if problem.discrepancy and problem.discrepancy.orthogonal:
            # Such a discrepancy cannot imitate a change of the parameters, nor widen them.
            noise_matrix = problem.require_gaussian_noise("a discrepancy").cov
            covariance = replace(covariance, dense=noise_matrix, whiten_with_discrepancy=None)
        # The identity is the priors' precision. The SVD avoids squaring the condition number.
        factor = np.hstack([covariance.whiten_arrays(jacobian), np.eye(len(names))])
        directions, singular_values, _ = np.linalg.svd(factor, full_matrices=False)
        return ((directions / singular_values) ** 2).sum(axis=1)

    ratios = compute_variances(emulated) / compute_variances(exact)
    return [
        EmulatorEffect(name, float(ratio))
        for name, ratio in zip(names, ratios, strict=True)
        if name not in problem.roles.nuisance
    ]


def _estimate_scale_effects(
    posterior: xr.Dataset, linearized: LinearizedModel, emulated: Covariance, exact: Covariance
) -> list[EmulatorEffect]:
    """Return the effects on the unknown scales of the noise and of the populations."""
    problem = linearized.problem
    noise_names = [term.name for term in problem.noise.unknown_terms]
    components = dict(linearized.variance_components)
    if problem.observation_model.get_gaussian_form() is None:
        # Each unknown of any other observation model is treated as the scale of its noise.
        noise_component = VarianceComponent(np.sqrt(exact.variance))
        components |= dict.fromkeys(noise_names, noise_component)
    effects = []
    for name, component in components.items():
        emulated_information = _estimate_variance_information(component, emulated)
        exact_information = _estimate_variance_information(component, exact)
        posterior_variance = 1 / max(emulated_information, MIN_DIVISOR)
        # The spread of a population that is not normal has no variable in the posterior.
        if name in posterior:
            squared_draws = posterior[name] ** 2
            if name in noise_names:
                # The loading of a noise term includes its scale.
                squared_draws = squared_draws / squared_draws.median(["chain", "draw"])
            # An informative prior leaves less variance than the readings alone would.
            sampled_variance = float(squared_draws.var(["chain", "draw"]).max())
            posterior_variance = min(posterior_variance, sampled_variance)
        lost_information = exact_information - emulated_information
        effects.append(EmulatorEffect(name, 1 + posterior_variance * lost_information))
    return effects


def _estimate_variance_information(component: VarianceComponent, covariance: Covariance) -> float:
    """Return the Fisher information about the variance that multiplies `component`.

    If the component adds `L Lᵀ` to the covariance C, this is half the squared Frobenius norm of
    `Lᵀ C⁻¹ L`. That is the mean square of `uᵀ Lᵀ C⁻¹ L v` for independent random signs u and v.
    """
    unit_index = component.group_index
    if unit_index is None:
        unit_index = np.arange(len(component.loading))
    signs = np.random.default_rng(0).choice([-1, 1], (_PROBE_COUNT, unit_index.max() + 1))
    whitened = covariance.whiten_arrays(signs[:, unit_index] * component.loading)
    products = (whitened @ whitened.T)[np.triu_indices(_PROBE_COUNT, 1)]
    return float(np.mean(products**2) / 2)
