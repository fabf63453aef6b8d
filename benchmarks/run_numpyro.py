"""Sample an ODE model with NumPyro and diffrax, in their virtual environment.

    run_numpyro.py job.json result.npz

`ode_peers.py` writes the job. The result holds the draws over (chain, draw), and the timings.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value


def solve_ode(compute_rates, initial_state, data):
    """Return the states over (time, state). Forward mode suits a model with few parameters."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, state, _: compute_rates(t, state)),
        diffrax.Dopri5(),
        t0=0.0,
        t1=data["time"][-1],
        dt0=None,
        y0=initial_state,
        saveat=diffrax.SaveAt(ts=jnp.array(data["time"], dtype=float)),
        stepsize_controller=diffrax.PIDController(rtol=data["rtol"], atol=data["atol"]),
        adjoint=diffrax.ForwardMode(),
        max_steps=data["max_step_count"],
        throw=False,
    ).ys


def observe_lognormal(name, median, sigma, data):
    distribution = dist.LogNormal(jnp.log(median), sigma, validate_args=False)
    numpyro.sample(name, distribution, obs=jnp.array(data[name]))


def define_lynx_hare(data):
    rate_prior = dist.TruncatedNormal(1.0, 0.5, low=0.0)
    interaction_prior = dist.TruncatedNormal(0.05, 0.05, low=0.0)
    alpha, gamma = (numpyro.sample(name, rate_prior) for name in ("alpha", "gamma"))
    beta, delta = (numpyro.sample(name, interaction_prior) for name in ("beta", "delta"))
    initial_prior = dist.LogNormal(np.log(10), 1)
    initial_state = jnp.stack(
        [numpyro.sample(name, initial_prior) for name in ("hare_0", "lynx_0")]
    )

    def compute_rates(t, state):
        hare, lynx = state
        return jnp.stack([(alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx])

    states = solve_ode(compute_rates, initial_state, data)
    for index, name in enumerate(("hare", "lynx")):
        sigma = numpyro.sample(f"sigma_{name}", dist.LogNormal(-1, 1))
        observe_lognormal(name, states[:, index], sigma, data)


def define_one_compartment(data):
    names = ("k_a", "K_m", "V_m", "sigma")
    k_a, K_m, V_m, sigma = (numpyro.sample(name, dist.HalfCauchy(1.0)) for name in names)

    def compute_rate(t, state):
        return 15 * k_a * jnp.exp(-k_a * t) - V_m / 2 * state / (K_m + state)

    states = solve_ode(compute_rate, jnp.zeros(1), data)
    observe_lognormal("concentration", states[:, 0], sigma, data)


MODELS = {"lynx-hare": define_lynx_hare, "one-compartment": define_one_compartment}


def main():
    numpyro.enable_x64()
    job_path, result_path = sys.argv[1:]
    job = json.loads(Path(job_path).read_text())

    def run_chain(key):
        kernel = NUTS(
            lambda: MODELS[job["problem"]](job["data"]),
            dense_mass=job["metric"] == "dense",
            init_strategy=init_to_value(values=job["initial_values"]),
            forward_mode_differentiation=True,
        )
        length = job["iteration_count"]
        mcmc = MCMC(kernel, num_warmup=length, num_samples=length, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    keys = list(jax.random.split(jax.random.PRNGKey(job["seed"]), job["chain_count"]))
    compile_start = time.perf_counter()
    compiled_chain = jax.jit(run_chain).lower(keys[0]).compile()
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    with ThreadPoolExecutor(job["core_count"]) as executor:
        chains = list(executor.map(lambda key: jax.device_get(compiled_chain(key)), keys))
    np.savez(
        result_path,
        compile_seconds=wall_start - compile_start,
        wall_seconds=time.perf_counter() - wall_start,
        cpu_seconds=time.process_time() - cpu_start,
        **{name: np.array([chain[name] for chain in chains]) for name in chains[0]},
    )


if __name__ == "__main__":
    main()
