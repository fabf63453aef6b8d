"""Every form of the discrepancy, against SciPy's multivariate normal. The data are synthetic."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import compute_gp_covariance, compute_log_likelihood, simulate_line
from scipy import stats

import bmc_pymc as bmc
from bmc_pymc.backend.evaluation import evaluate_graphs

KERNELS = ["matern32", "matern52", "expquad"]
RNG = np.random.default_rng(0)
# The experiments are interleaved and have 14, 9 and 1 rows. Their inputs are unsorted and repeated.
DATA = pd.DataFrame(
    {
        "shot": RNG.permutation(["a"] * 14 + ["b"] * 9 + ["c"]),
        "x": RNG.random(24).round(1),
        "t": RNG.random(24) * 50,
        "y": RNG.normal(size=24),
        "sd": RNG.uniform(0.05, 0.2, 24),
    }
)
X = DATA.x.to_numpy()
Y = DATA.y.to_numpy()
COV = 0.01 * np.exp(-np.abs(X[:, None] - X))
FORMS = {
    "independent": {},
    "shared": {"shared": True},
    "orthogonal": {"orthogonal": True},
    "two columns": {"over": ["x", "t"]},
    "two columns, shared, orthogonal": {"over": ["x", "t"], "shared": True, "orthogonal": True},
}


def build_case(kernel, form, aleatory=None, cov=None):
    """Return a model, values of its free variables, and a function from those to the covariance."""
    options = {"over": ["x"], "kernel": kernel} | FORMS[form]
    experiment = None if aleatory == "by row" else "shot"
    model = bmc.calibration_model(
        lambda x, k, c: k * x + c * x**2,
        DATA,
        observed="y",
        params={"k": pm.Normal.dist(), "c": bmc.Aleatory(0, 0.7) if aleatory else 0},
        experiment=experiment,
        noise=bmc.Noise("sd", relative=None, cov=cov),
        discrepancy=bmc.Discrepancy(**options),
    )
    lengthscales = np.squeeze([0.3, 20.0][: len(options["over"])])
    values = {"k": 0.8, "discrepancy_sigma": 1.3, "discrepancy_lengthscale": lengthscales}
    is_same_shot = np.equal.outer(DATA.shot.to_numpy(), DATA.shot.to_numpy())

    def compute_covariance(discrepancy_sigma, discrepancy_lengthscale, k):
        covariance = compute_gp_covariance(
            kernel, DATA[options["over"]], discrepancy_sigma, discrepancy_lengthscale
        )
        if experiment and not options.get("shared"):
            covariance = covariance * is_same_shot
        if options.get("orthogonal"):
            covariance = covariance - np.outer(covariance @ X, covariance @ X) / (
                X @ covariance @ X
            )
        if aleatory:
            covariance = covariance + 0.49 * np.outer(X**2, X**2) * (
                is_same_shot if experiment else np.eye(24)
            )
        return covariance + np.diag(DATA.sd**2) + (0 if cov is None else cov)

    return model, values, compute_covariance


def compute_dense_logp(values, compute_covariance):
    return stats.multivariate_normal(values["k"] * X, compute_covariance(**values)).logpdf(Y)


@pytest.mark.parametrize("aleatory", [None, "by experiment"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_logp_and_gradient_match_the_dense_normal(kernel, form, aleatory):
    model, values, compute_covariance = build_case(kernel, form, aleatory)
    assert compute_log_likelihood(model, **values) == pytest.approx(
        compute_dense_logp(values, compute_covariance), rel=1e-7
    )
    inputs = {model[name]: np.asarray(value) for name, value in values.items()}
    logp = model.graphs.reading_distribution.build_logp(model.graphs.y)
    gradients = evaluate_graphs(pt.grad(logp, list(inputs), consider_constant=list(inputs)), inputs)
    for (name, value), gradient in zip(values.items(), gradients, strict=True):
        step = 1e-4 * value * np.linspace(1, 2, np.size(value)).squeeze()
        logp_above = compute_dense_logp(values | {name: value + step}, compute_covariance)
        logp_below = compute_dense_logp(values | {name: value - step}, compute_covariance)
        assert np.sum(gradient * step) == pytest.approx((logp_above - logp_below) / 2, rel=1e-4), (
            name
        )


@pytest.mark.parametrize("cov", [None, COV], ids=["", "cov"])
@pytest.mark.parametrize("aleatory", [None, "by experiment", "by row"])
@pytest.mark.parametrize("form", FORMS)
def test_pointwise_density_matches_explicit_conditioning(form, aleatory, cov):
    model, values, compute_covariance = build_case("matern52", form, aleatory, cov)
    covariance = compute_covariance(**values)
    mean = values["k"] * X
    expected = []
    for i in range(24):
        is_other = np.arange(24) != i
        weights = np.linalg.solve(covariance[np.ix_(is_other, is_other)], covariance[is_other, i])
        sd = np.sqrt(covariance[i, i] - weights @ covariance[is_other, i])
        expected.append(stats.norm.logpdf(Y[i], mean[i] + weights @ (Y - mean)[is_other], sd))
    inputs = {model[name]: np.asarray(value) for name, value in values.items()}
    np.testing.assert_allclose(
        evaluate_graphs([pm.logp(model["y"], Y)], inputs)[0], expected, rtol=1e-6
    )
    assert compute_log_likelihood(model, **values) == pytest.approx(
        compute_dense_logp(values, compute_covariance), rel=1e-7
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_prior_draws_have_the_covariance(kernel, form):
    """Draws are linear in the normals, so unit vectors give a factor of their covariance."""
    model, values, compute_covariance = build_case(kernel, form)
    inputs = {model[name]: np.asarray(value) for name, value in values.items()}
    normals = pt.dvector()
    draw = model.graphs.reading_distribution.process.draw_prior(normals)
    factor = np.array(
        [
            evaluate_graphs([draw], inputs | {normals: basis_vector})[0]
            for basis_vector in np.eye(24)
        ]
    )
    np.testing.assert_allclose(
        factor.T @ factor + np.diag(DATA.sd**2), compute_covariance(**values), atol=1e-6
    )


@pytest.mark.parametrize("lengthscale", [1e-4, 0.003, 0.05, 1, 30])
@pytest.mark.parametrize("noise", [1e-1, 1e-4])
@pytest.mark.parametrize("kernel", KERNELS)
def test_logp_is_accurate_at_low_noise_and_extreme_length_scales(kernel, noise, lengthscale):
    rng = np.random.default_rng(1)
    x = rng.random(300)
    covariance = compute_gp_covariance(kernel, x[:, None], 1.0, lengthscale) + noise**2 * np.eye(
        300
    )
    cholesky = np.linalg.cholesky(covariance)
    normals = rng.standard_normal(300)
    model = bmc.epistemic_model(
        simulate_line,
        {"x": 1e6 + x * 1e3, "y": cholesky @ normals},
        observed="y",
        priors={"k": pm.Normal.dist()},
        noise=noise,
        discrepancy=bmc.Discrepancy("x", 1.0, lengthscale * 1e3, kernel),
    )
    expected = stats.norm.logpdf(normals).sum() - np.log(np.diag(cholesky)).sum()
    assert compute_log_likelihood(model, k=0) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("discrepancy", "message"),
    [
        ("x", "must be a bmc.Discrepancy"),
        (bmc.Discrepancy("z"), "no column 'z'"),
        (bmc.Discrepancy("shot"), "must hold numbers"),
        (bmc.Discrepancy("y"), "distinct input columns"),
        (bmc.Discrepancy("x", kernel="rbf"), "must be one of 'matern32'"),
        (bmc.Discrepancy("x", sigma=-1), "must be positive"),
        (bmc.Discrepancy(["x", "t"], lengthscale=[1]), "one number for each"),
    ],
)
def test_invalid_discrepancy_is_rejected(discrepancy, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bmc.epistemic_model(
            simulate_line,
            DATA,
            observed="y",
            priors={"k": pm.Normal.dist()},
            discrepancy=discrepancy,
        )


def test_dense_process_rejects_more_than_2000_rows():
    data = DATA.sample(2_001, replace=True, random_state=0)
    with pytest.raises(ValueError, match="at most 2,000 rows"):
        bmc.kennedy_ohagan_model(
            lambda x, t, k: k * x * t, data, observed="y", priors={"k": pm.Normal.dist()}
        )
