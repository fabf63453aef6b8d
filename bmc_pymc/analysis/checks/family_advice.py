"""Find the common family that fits a population's values best, and write its declaration."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy import stats

from bmc_pymc.declarations.populations import FamilyPopulation, Population

# A larger sample is reduced to this many evenly spaced order statistics, which bounds the time.
_MAX_VALUE_COUNT = 2_000
# The sd of the logarithm of a Weibull variable, times its shape.
_WEIBULL_LOG_SD = np.pi / np.sqrt(6)
# The degrees of freedom at which the search for a Student-t distribution starts.
_INITIAL_NU = 5.0
# The likelihood of a skewed sample often rises without limit in the skew-normal's alpha. The limit
# is a half-normal that ends at the most extreme value, and so has no tail on that side. At these
# bounds the skewness is already 96% of that limit's.
_SKEW_NORMAL_ALPHA_BOUNDS = (-10.0, 10.0)
# As nu falls to 0, a Student-t distribution can collapse onto a few nearly equal values.
_NU_BOUNDS = (1.0, np.inf)


class _FamilyFit(NamedTuple):
    """A maximum likelihood fit. `arguments` has the keywords of the PyMC class."""

    arguments: dict[str, float]
    log_densities: np.ndarray

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, which is lowest for the best family."""
        penalty = len(self.arguments) * np.log(len(self.log_densities))
        return float(penalty - 2 * self.log_densities.sum())


def _fit_normal(values: np.ndarray) -> _FamilyFit:
    mu, sigma = stats.norm.fit(values)
    return _FamilyFit({"mu": mu, "sigma": sigma}, stats.norm.logpdf(values, mu, sigma))


def _fit_lognormal(values: np.ndarray) -> _FamilyFit:
    log_fit = _fit_normal(np.log(values))
    return _FamilyFit(log_fit.arguments, log_fit.log_densities - np.log(values))


def _fit_weibull(values: np.ndarray) -> _FamilyFit:
    mean = values.mean()
    initial_alpha = _WEIBULL_LOG_SD / np.log(values).std()
    alpha, _, scale = stats.weibull_min.fit(values / mean, initial_alpha, floc=0, scale=1)
    log_densities = stats.weibull_min.logpdf(values, alpha, scale=scale * mean)
    return _FamilyFit({"alpha": alpha, "beta": scale * mean}, log_densities)


def _fit_gamma(values: np.ndarray) -> _FamilyFit:
    alpha, _, scale = stats.gamma.fit(values, floc=0)
    log_densities = stats.gamma.logpdf(values, alpha, scale=scale)
    return _FamilyFit({"alpha": alpha, "beta": 1 / scale}, log_densities)


def _fit_gumbel(values: np.ndarray) -> _FamilyFit:
    mu, beta = _fit_standardized(stats.gumbel_r, values)
    return _FamilyFit({"mu": mu, "beta": beta}, stats.gumbel_r.logpdf(values, mu, beta))


def _fit_student_t(values: np.ndarray) -> _FamilyFit:
    nu, mu, sigma = _fit_standardized(stats.t, values, _INITIAL_NU, shape_bounds=_NU_BOUNDS)
    return _FamilyFit({"nu": nu, "mu": mu, "sigma": sigma}, stats.t.logpdf(values, nu, mu, sigma))


def _fit_skew_normal(values: np.ndarray) -> _FamilyFit:
    alpha, mu, sigma = _fit_standardized(
        stats.skewnorm, values, shape_bounds=_SKEW_NORMAL_ALPHA_BOUNDS
    )
    log_densities = stats.skewnorm.logpdf(values, alpha, mu, sigma)
    return _FamilyFit({"alpha": alpha, "mu": mu, "sigma": sigma}, log_densities)


def _fit_uniform(values: np.ndarray) -> _FamilyFit:
    log_densities = np.full(len(values), -np.log(np.ptp(values)))
    return _FamilyFit({"lower": values.min(), "upper": values.max()}, log_densities)


def _fit_standardized(
    distribution: stats.rv_continuous,
    values: np.ndarray,
    *initial_shapes: float,
    shape_bounds: tuple[float, float] | None = None,
) -> tuple[float, ...]:
    """Return the shapes, location and scale, with the first shape within `shape_bounds`."""
    standardized = stats.zscore(values)  # SciPy's tolerances assume values of order 1.
    *shapes, location, scale = distribution.fit(standardized, *initial_shapes)
    if shape_bounds and not shape_bounds[0] <= shapes[0] <= shape_bounds[1]:
        nearest_bound = np.clip(shapes[0], *shape_bounds)
        *shapes, location, scale = distribution.fit(standardized, f0=nearest_bound)
    return *shapes, values.mean() + location * values.std(), scale * values.std()


type _Fitter = Callable[[np.ndarray], _FamilyFit]

# By the name of the PyMC class.
_FITTERS: dict[str, _Fitter] = {
    "Normal": _fit_normal,
    "Gumbel": _fit_gumbel,
    "StudentT": _fit_student_t,
    "SkewNormal": _fit_skew_normal,
    "Uniform": _fit_uniform,
}
_POSITIVE_FITTERS: dict[str, _Fitter] = {
    "LogNormal": _fit_lognormal,
    "Weibull": _fit_weibull,
    "Gamma": _fit_gamma,
}


def format_family_advice(population: Population, values: np.ndarray) -> str:
    """Return the remedy for a `population` whose fitted `values` have another shape."""
    fits = _fit_families(values)
    best_name = min(fits, key=lambda name: fits[name].bic)
    if best_name == _get_family_name(population):
        return (
            "No other common family fits better. Check the extreme values for errors, and see "
            "whether hidden_grouping finds that they come from several populations."
        )
    arguments = fits[best_name].arguments
    keywords = ", ".join(f"{keyword}=..." for keyword in arguments)
    declaration = {
        "Normal": f"bmc.Aleatory({keywords})",
        "LogNormal": f"bmc.Aleatory({keywords}, log=True)",
    }.get(best_name, f"bmc.Aleatory.from_distribution(pm.{best_name}, {keywords})")
    estimates = ", ".join(f"{keyword} = {value:.4g}" for keyword, value in arguments.items())
    return (
        f"Of {len(fits)} common families, {best_name} fits best, near {estimates}. Declare "
        f"{population.name} as {declaration}, with a prior for each argument."
    )


def _get_family_name(population: Population) -> str:
    if isinstance(population, FamilyPopulation):
        return population.family.name
    return "LogNormal" if population.is_log else "Normal"


@np.errstate(all="ignore")
def _fit_families(values: np.ndarray) -> dict[str, _FamilyFit]:
    """Fit each family whose support contains `values`, and omit those whose fit fails."""
    if len(values) > _MAX_VALUE_COUNT:
        probabilities = (np.arange(_MAX_VALUE_COUNT) + 0.5) / _MAX_VALUE_COUNT
        values = np.quantile(values, probabilities, method="nearest")
    fitters = _FITTERS | _POSITIVE_FITTERS if values.min() > 0 else _FITTERS
    fits = {}
    for name, fit_family in fitters.items():
        with suppress(ValueError, RuntimeError):
            fits[name] = fit_family(values)
    return {name: fit for name, fit in fits.items() if np.isfinite(fit.bic)}
