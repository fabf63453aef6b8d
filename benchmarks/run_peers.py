"""Run a peer package in its virtual environment: `run_peers.py JOB inputs.npz results.npz`."""

import sys
import time
import warnings

import numpy as np
from memory import read_peak_memory_gb

# With this many training runs or more, scikit-learn's optimizer is not restarted, since it is slow.
MAX_RESTARTED_RUN_COUNT = 200
# Above this many rows, emcee's density loops over the walkers, which avoids a large array.
MAX_VECTORIZED_ROW_COUNT = 5_000


def run_gaussian_process(x, y, new):
    """Predict at `new` with the ARD kernel, Matérn 5/2 or RBF, of higher marginal likelihood."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    fits = []
    for nu in (2.5, np.inf):
        kernel = kernels.ConstantKernel(1, (1e-3, 1e6)) * kernels.Matern(
            np.ones(x.shape[1]), (1e-2, 1e3), nu
        )
        kernel += kernels.WhiteKernel(1e-4, (1e-10, 1))
        restart_count = 2 if len(x) < MAX_RESTARTED_RUN_COUNT else 0
        fits.append(
            GaussianProcessRegressor(
                kernel, normalize_y=True, n_restarts_optimizer=restart_count, random_state=0
            ).fit(x, y)
        )
    return {"mean": max(fits, key=lambda fit: fit.log_marginal_likelihood_value_).predict(new)}


def run_bass(x, y, new):
    """Train a Bayesian adaptive spline surface on principal components, and predict at `new`."""
    import pyBASS

    start_time = time.process_time()
    fit = pyBASS.bassPCA(x, y)
    seconds = time.process_time() - start_time
    return {
        "seconds": seconds,
        "mean": fit.predict(new, mcmc_use=np.arange(0, 1_000, 50)).mean(axis=0),
    }


def run_impala(x, y, measured, steps):
    """Pooled calibration with the noise fixed, tempered because there are several modes."""
    import pyBASS
    from impala import superCal

    names = [f"x{i}" for i in range(x.shape[1])]
    model = superCal.ModelBassPca_mult(pyBASS.bassPCA(x, y), names, s2="fix")
    setup = superCal.CalibSetup(dict.fromkeys(names, np.array([0.0, 1.0])))
    feature_count = len(measured)
    setup.addVecExperiments(
        measured, model, np.sqrt(0.01 * measured), [100] * feature_count, np.arange(feature_count)
    )
    setup.setTemperatureLadder(1.2 ** np.arange(16))
    setup.setMCMC(int(steps))
    start_time = time.process_time()
    chains = [superCal.calibPool(setup).theta[int(steps) // 4 :, 0] for _ in range(2)]
    return {"seconds": time.process_time() - start_time, "draws": np.array(chains)}


def compute_sum_of_squares(x, y, k, scratch):
    """Compute in `scratch`, so that a peer's time does not include allocating long arrays."""
    np.subtract(y, np.multiply(x, k, out=scratch), out=scratch)
    return scratch @ scratch


def run_emcee(x, y, steps):
    """Differential evolution on 16 walkers, which start around the least-squares fit."""
    import emcee

    def compute_logp(points):
        k, sigma = np.transpose(points)
        if len(x) > MAX_VECTORIZED_ROW_COUNT:
            squares = np.array([compute_sum_of_squares(x, y, slope, scratch) for slope in k])
        else:
            squares = ((y - k[:, None] * x) ** 2).sum(axis=1)
        # The priors are uniform on (-10, 10) for k, and InverseGamma(1, 0.01) for sigma².
        logp = -(len(x) + 3) * np.log(np.abs(sigma)) - (squares / 2 + 0.01) / sigma**2
        return np.where((sigma > 0) & (np.abs(k) < 10), logp, -np.inf)

    start_time = time.process_time()
    k = x @ y / (x @ x)
    scratch = np.empty_like(x)
    initial_positions = [k, np.std(y - k * x)] * (
        1 + 0.3 / np.sqrt(len(x)) * np.random.default_rng(0).normal(size=(16, 2))
    )
    sampler = emcee.EnsembleSampler(16, 2, compute_logp, moves=emcee.moves.DEMove(), vectorize=True)
    sampler.run_mcmc(initial_positions, int(steps))
    draws = sampler.get_chain(discard=int(steps) // 10).swapaxes(0, 1)
    return {"seconds": time.process_time() - start_time, "draws": draws}


def run_pymcmcstat(x, y, steps):
    """DRAM from the least-squares fit and its variance, with conjugate updates of the noise."""
    from pymcmcstat.MCMC import MCMC

    start_time = time.process_time()
    k = x @ y / (x @ x)
    scratch = np.empty_like(x)
    sampler = MCMC(rngseed=0)
    variance = np.var(y - k * x)
    sampler.data.add_data_set(x, y)
    sampler.parameters.add_model_parameter("k", k, -10, 10)
    sampler.model_settings.define_model_settings(
        sos_function=lambda theta, _: compute_sum_of_squares(x, y, theta[0], scratch),
        sigma2=variance,
        N0=2,
        S20=0.01,
    )
    sampler.simulation_options.define_simulation_options(
        nsimu=int(steps),
        method="dram",
        updatesigma=True,
        # 5.7 is about 2.38², the optimal scaling of a random-walk proposal's variance.
        qcov=np.array([[5.7 * variance / (x @ x)]]),
        waitbar=False,
        verbosity=0,
    )
    sampler.run_simulation()
    results = sampler.simulation_results.results
    draws = np.hstack([results["chain"], np.sqrt(results["s2chain"])])[None, int(steps) // 10 :]
    return {"seconds": time.process_time() - start_time, "draws": draws}


def run_impala_hierarchy(x, y, shot, noise, steps):
    """Hierarchical calibration without tempering.

    impala scales the slope's bounds, 0 to 2, to the unit interval. Its priors and its draws are
    therefore those of half the slope.
    """
    from impala import superCal

    shot_count = shot.max() + 1

    class Line(superCal.ModelF):
        def eval(self, parmat, pool=None, nugget=False):
            """Override the base method, which computes every row for every experiment."""
            return parmat["k"].reshape(-1, shot_count)[:, shot] * x

    start_time = time.process_time()
    setup = superCal.CalibSetup({"k": np.array([0.0, 2.0])})
    model = Line(None, ["k"], exp_ind=shot, s2="fix")
    setup.addVecExperiments(
        y, model, [float(noise)] * shot_count, [100] * shot_count, shot, theta_ind=shot
    )
    setup.setTemperatureLadder(np.ones(1))
    setup.setMCMC(int(steps), start_var_theta=1e-4, start_adapt_iter=100)
    setup.setHierPriors(np.array([0.5]), np.eye(1), 4, np.eye(1) * 0.01)
    setup.theta0_start = np.array([[0.5]])
    result = superCal.calibHier(setup)
    draws = 2 * np.column_stack([result.theta0[:, 0, 0], np.sqrt(result.Sigma0[:, 0, 0, 0])])
    return {"seconds": time.process_time() - start_time, "draws": draws[None, int(steps) // 5 :]}


JOBS = {
    "gaussian_process": run_gaussian_process,
    "bass": run_bass,
    "impala": run_impala,
    "emcee": run_emcee,
    "pymcmcstat": run_pymcmcstat,
    "impala_hierarchy": run_impala_hierarchy,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    np.random.seed(0)  # noqa: NPY002 (the peers draw from the global generator)
    job_name, input_path, result_path = sys.argv[1:]
    result = JOBS[job_name](**np.load(input_path))
    np.savez(result_path, **result, peak_memory_gb=read_peak_memory_gb())
