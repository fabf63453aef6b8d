"""Coverage and width of 90% intervals for a parameter, under candidate default priors.

Each synthetic problem has a linear simulator and a smooth model error that is not drawn from
the prior. The posterior is by quadrature over the discrepancy's scales, without a sampler.
"""

from itertools import product

import numpy as np
from measure import reference
from scipy import special, stats

ROW_COUNT = 30
PROBLEM_COUNT = 400
TRUE_PARAMETER = 1
X = np.linspace(0, 1, ROW_COUNT)
# The quadrature grid of the discrepancy's sd, relative to sd(y), and of its length scale.
SIGMAS = np.geomspace(1e-4, 30, 40)
LENGTHSCALES = np.geomspace(0.01, 20, 28)


def draw_problem(rng):
    """Return (sensitivity, y, noise sd), with a model error of 1% to 30% of the signal's sd.

    The simulator's output at `X` is its parameter times `sensitivity`.
    """
    sensitivity = [X, X**2, np.tanh(8 * (X - 0.4)), np.exp(-3 * X), np.sin(5 * X)][rng.integers(5)]
    center = rng.random()
    width = rng.uniform(0.05, 0.4)
    phase = rng.uniform(0, 7)
    error_shape = [
        np.exp(-(((X - center) / width) ** 2)),
        np.tanh((X - center) / width),
        np.sin(X / width + phase),
        (X - center) ** 2,
        sensitivity * X,
    ][rng.integers(5)]
    signal_sd = sensitivity.std()
    sign = rng.choice([-1, 1])
    error_rms = signal_sd * np.exp(rng.uniform(np.log(0.01), np.log(0.3)))
    model_error = sign * error_rms * error_shape / np.sqrt(np.mean(error_shape**2))
    noise_sd = signal_sd * np.exp(rng.uniform(np.log(0.005), np.log(0.05)))
    return sensitivity, rng.normal(TRUE_PARAMETER * sensitivity + model_error, noise_sd), noise_sd


def compute_conditionals(sensitivity, y, noise_sd, eigenvalues, eigenvectors):
    """Return the parameter's mean and sd under a flat prior, and the log marginal likelihood.

    Each has the shape (length scale, sigma). The eigensystems are those of the correlation
    matrices, in whose bases the covariance is diagonal.
    """
    variance = (SIGMAS[:, None] * y.std()) ** 2 * eigenvalues[:, None] + noise_sd**2
    rotated_sensitivity = (sensitivity @ eigenvectors)[:, None]
    rotated_y = (y @ eigenvectors)[:, None]
    precision = (rotated_sensitivity**2 / variance).sum(axis=2)
    mean = (rotated_sensitivity * rotated_y / variance).sum(axis=2) / precision
    residuals = rotated_y - mean[..., None] * rotated_sensitivity
    deviance = (residuals**2 / variance + np.log(variance)).sum(axis=2)
    return mean, precision**-0.5, -0.5 * (deviance + np.log(precision))


def compute_mixture_interval(mean, sd, log_weights):
    """Return the 5% and 95% quantiles of a mixture of normals, by bisection."""
    weights = special.softmax(log_weights)
    is_significant = weights > 1e-5
    mean, sd, weights = mean[is_significant], sd[is_significant], weights[is_significant]
    low = np.full(2, (mean - 5 * sd).min())
    high = np.full(2, (mean + 5 * sd).max())
    for _ in range(25):
        middle = (low + high) / 2
        is_below = special.ndtr((middle[:, None] - mean) / sd) @ weights < [0.05, 0.95]
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    return low


def main():
    correlations = [
        reference.compute_gp_covariance("matern52", X[:, None], 1, lengthscale)
        for lengthscale in LENGTHSCALES
    ]
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    rng = np.random.default_rng(0)
    conditionals = [
        compute_conditionals(*draw_problem(rng), eigenvalues.clip(0), eigenvectors)
        for _ in range(PROBLEM_COUNT)
    ]
    print("sigma / sd(y)  length / range  coverage  median width  mean log interval score")
    for sigma_scale, median_lengthscale in product((0.02, 0.1, 0.5, 2), (0.1, 0.2, 0.4, 0.8)):
        sigma_logp = stats.t.logpdf(SIGMAS, 3, scale=sigma_scale) + np.log(SIGMAS)
        length_logp = stats.norm.logpdf(np.log(LENGTHSCALES[:, None] / median_lengthscale), 0, 0.75)
        log_prior = sigma_logp + length_logp
        low, high = np.transpose(
            [
                compute_mixture_interval(mean, sd, logp + log_prior)
                for mean, sd, logp in conditionals
            ]
        )
        distance_outside = np.maximum(low - TRUE_PARAMETER, TRUE_PARAMETER - high).clip(0)
        # The interval score penalizes that distance by 2 / (1 - 0.9).
        score = np.log(high - low + 20 * distance_outside).mean()
        print(
            f"{sigma_scale:13} {median_lengthscale:15} {np.mean(distance_outside == 0):9.3f} "
            f"{np.median(high - low):13.3f} {score:10.3f}"
        )


if __name__ == "__main__":
    main()
