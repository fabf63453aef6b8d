"""A forward model that is defined outside the library. The development page includes its code."""

import numpy as np
import pymc as pm
import pytest
from reference import assert_posterior_moments, compute_grid_moments, sample_quietly
from scipy import stats

import bmc_pymc as bmc

# isort: split
# --8<-- [start:forward_model]
from scipy.special import lambertw

from bmc_pymc.protocols import ForwardModel


class SubstrateDecay(ForwardModel):
    """The solution of dc/dt = -rate * c / (1 + c) from c = 2, with its sensitivity."""

    argument_names = ("time", "rate")

    def evaluate_batch(self, arguments):
        return lambertw(2 * np.exp(2 - arguments["rate"] * arguments["time"])).real

    def compute_jacobian(self, arguments):
        concentration = self.evaluate_batch(arguments)
        return {"rate": -arguments["time"] * concentration / (1 + concentration)}


# --8<-- [end:forward_model]


class SubstrateDecayWithoutJacobian(ForwardModel):
    argument_names = ("time", "rate")
    evaluate_batch = SubstrateDecay.evaluate_batch


TIME = np.tile([0.5, 1.0, 2.0, 3.0], 3)
NOISE_SD = 0.05
# The data are synthetic.
READINGS = np.random.default_rng(0).normal(SubstrateDecay()(time=TIME, rate=1.2), NOISE_SD)
DATA = {"run": np.repeat(list("abc"), 4), "time": TIME, "y": READINGS}


def declare_model(simulator, **options):
    priors = {"rate": pm.Uniform.dist(0.5, 2)}
    return bmc.epistemic_model(
        simulator, DATA, observed="y", priors=priors, noise=NOISE_SD, **options
    )


def compute_exact_moments():
    def compute_logp(rate):
        mean = lambertw(2 * np.exp(2 - rate[:, None] * TIME)).real
        return stats.norm.logpdf(READINGS, mean, NOISE_SD).sum(axis=1)

    return compute_grid_moments(compute_logp, rate=(0.5, 2, 3_000))


@pytest.mark.parametrize("experiment", [None, pytest.param("run", marks=pytest.mark.broad)])
def test_jacobian_enables_nuts(experiment):
    model = declare_model(SubstrateDecay(), experiment=experiment)
    idata = sample_quietly(model, draws=400, tune=200)
    assert idata.posterior.attrs["method"] == "nuts"
    assert_posterior_moments(idata, compute_exact_moments())
    assert bmc.check(model, idata)["passed"].all()


def test_model_without_a_jacobian_is_a_black_box():
    model = declare_model(SubstrateDecayWithoutJacobian())
    assert "defines neither compute_jacobian nor build_graph" in repr(model)
    assert_posterior_moments(sample_quietly(model), compute_exact_moments())


def test_prediction_evaluates_draws_in_batches():
    class RecordingDecay(SubstrateDecay):
        max_draw_count = 0

        def evaluate_batch(self, arguments):
            self.max_draw_count = max(self.max_draw_count, len(arguments["rate"]))
            return super().evaluate_batch(arguments)

    idata = sample_quietly(declare_model(SubstrateDecayWithoutJacobian()))
    simulator = RecordingDecay()
    predicted = bmc.predict(declare_model(simulator), idata, {"time": [4.0]}, random_seed=1)
    rate = idata.posterior["rate"].values
    expected = lambertw(2 * np.exp(2 - 4 * rate)).real
    eta = predicted.predictions["eta"].values
    assert eta.mean() == pytest.approx(expected.mean(), abs=4 * expected.std() / np.sqrt(400))
    assert simulator.max_draw_count >= 100


def test_missing_derivative_is_named():
    class IncompleteDecay(SubstrateDecay):
        def compute_jacobian(self, arguments):
            return {}

    with pytest.raises(bmc.SimulatorError, match="no derivative in 'rate'"):
        sample_quietly(declare_model(IncompleteDecay()))


def test_fixed_parameter_has_one_value_for_each_draw():
    class OffsetDecay(SubstrateDecay):
        argument_names = ("time", "rate", "offset")

        def evaluate_batch(self, arguments):
            assert arguments["offset"].shape == arguments["rate"].shape
            return super().evaluate_batch(arguments) + arguments["offset"]

    priors = {"rate": pm.Uniform.dist(0.5, 2), "offset": 3.0}
    model = bmc.epistemic_model(OffsetDecay(), DATA, observed="y", priors=priors, noise=NOISE_SD)
    rates = np.array([0.7, 1.5])
    expected = lambertw(2 * np.exp(2 - rates[:, None] * TIME)).real + 3
    np.testing.assert_allclose(model.problem.compute_eta({"rate": rates}), expected)
