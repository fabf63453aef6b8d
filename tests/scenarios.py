"""Calibrations with any choice of role, noise and discrepancy, and explicit priors.

True values, synthetic data and densities are computed in NumPy, independently of the library.
"""

import functools
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from reference import compute_gp_covariance, make_black_box
from scipy import stats

import bmc_pymc as bmc

SHOT_COUNT = 5
READINGS_PER_SHOT = 4
OFFSET_SD = 0.1
REGULARIZERS = ("hierarchical", "moment", "horseshoe")
NUISANCE_ROLES = ("nuisance", "shared nuisance", *REGULARIZERS)
ALEATORY_NAMES_BY_ROLE = {
    "by row": ("a",),
    "aleatory": ("a",),
    "lognormal": ("a",),
    "nonlinear": ("b",),
    "correlated": ("a", "b"),
    "copula": ("a", "b"),
    "nested": ("a", "b"),
    "nested family": ("a",),
}
# In these roles `a` has a Weibull population, and `b`, if it is aleatory, a normal one.
WEIBULL_ROLES = ("copula", "nested family")
# In these roles the shots are nested in labs. Under "nested", `b` varies by lab alone.
NESTED_ROLES = ("nested", "nested family")
LAB_BY_SHOT = np.array([0, 0, 1, 1, 2])
ROLES = ("epistemic", "joint", *ALEATORY_NAMES_BY_ROLE, *NUISANCE_ROLES)
KERNELS = ("matern52", "matern32", "expquad")
NOISES = ("number", "column", "unknown", "by", "relative", "x_error", "cov")
DISCREPANCIES = (None, *KERNELS, "shared", "two columns", "orthogonal")
SIMULATORS = ("traced", "pytensor", "black box", "vectorized", "dict", "emulator")
# "weibull" is a `Likelihood` with the shape 1 / sigma, and replaces the scenario's `noise`.
FAMILIES = ("normal", "log", "student", "weibull")
CENSORINGS = (None, "censored")
# In a censored scenario, a quarter of the rows are right-censored above RIGHT_LIMIT, a quarter are
# left-censored below LEFT_LIMIT, and a quarter are recorded as intervals of the width RESOLUTION.
RIGHT_LIMIT = 1.3
LEFT_LIMIT = 1.2
RESOLUTION = 0.25
SAMPLERS = ("auto", "nuts", "dram", "gibbs", "smc", "step")
# Every positive unknown has a lognormal prior, with one of these medians and the log sd `LOG_SD`.
PRIOR_MEDIANS = {
    "a_sigma": 0.2,
    "b_sigma": 0.2,
    "a_alpha": 8.0,
    "a_beta": 1.0,
    "a_sigma_lab": 0.15,
    "a_sigma_shot": 0.15,
    "b_sigma_lab": 0.15,
    "sigma": 0.08,
    "noise_nu": 4.0,
    "noise_relative": 0.06,
    "noise_x_error_x": 0.06,
    "discrepancy_sigma": 0.1,
    "discrepancy_lengthscale": 0.4,
}
LOG_SD = 0.4
NOISE_NAMES = ("sigma", "noise_nu", "noise_relative", "noise_x_error_x")
# The scales that may differ between rows: by gauge, or by observed column.
ROW_SCALE_NAMES = (*NOISE_NAMES, "discrepancy_sigma")
PRIOR_MEANS = {"a": 1.0, "b": 0.5}
PRIOR_SD = 0.25
JOINT_PRIOR_COV = PRIOR_SD**2 * np.array([[1, 0.6], [0.6, 1]])


def simulate_exponential(x, a, b, c):
    return a * np.exp(b * x) + c


def simulate_line(x, a, b, c):
    return a + b * x + c


def simulate_exponential_in_pytensor(x, a, b, c):
    return a * pt.exp(b * x) + c


@functools.cache
def train_emulator(is_reflected=False):
    """Return an emulator of `simulate_exponential` at `x`, or at `1 - x` if `is_reflected`."""
    ranges = {"a": (-0.5, 3), "b": (-1, 2), "c": (-0.6, 0.6), "x": (0, 1)}
    runs = bmc.run_design(simulate_exponential, ranges, 60, random_seed=1, progressbar=False)
    inputs = runs["inputs"].to_pandas()
    if is_reflected:
        inputs = inputs.assign(x=1 - inputs.x)
    return bmc.Emulator.fit(inputs, runs["outputs"], random_seed=1, progressbar=False)


def create_scale_prior(name):
    return pm.LogNormal.dist(np.log(PRIOR_MEDIANS[name]), LOG_SD)


def draw_standardized_nuisance(role, rng):
    """Draw nuisance values, in units of their stated sd, from the prior that `role` names."""
    z = rng.standard_normal(SHOT_COUNT)
    if role == "hierarchical":
        return z + rng.normal(0, SHOT_COUNT**-0.5)
    if role == "moment":
        variances = np.linspace(1e-4, 8, 80_000)
        weights = variances ** ((SHOT_COUNT - 3) / 2) * np.exp(
            -(SHOT_COUNT - 1) * (variances - 1) ** 2 / 4
        )
        sample_sd = np.sqrt(rng.choice(variances, p=weights / weights.sum()))
        return rng.normal(0, SHOT_COUNT**-0.5) + sample_sd * (z - z.mean()) / z.std(ddof=1)
    if role == "horseshoe":
        scales = np.abs(rng.standard_cauchy(SHOT_COUNT) * rng.standard_cauchy()) / (SHOT_COUNT - 1)
        return z * 3 * scales / np.hypot(3, scales)
    return z[0] if role == "shared nuisance" else z


def split_new_value(name, values):
    """Return the variables of a parameter whose first value is that of a new experiment."""
    return {f"{name}_new": values[0], name: values[1:]}


def compute_weibull_values(values, scores):
    population = stats.weibull_min(values["a_alpha"], scale=values["a_beta"])
    return split_new_value("a", population.ppf(stats.norm.cdf(scores)))


def record_readings(y, censoring):
    """Return the columns of a table that records the true readings `y`."""
    if censoring is None:
        return {"y": y}
    kinds = np.arange(len(y)) % 4
    run_out = (kinds == 1) & (y > RIGHT_LIMIT)
    below = (kinds == 2) & (y < LEFT_LIMIT)
    lower = RESOLUTION * np.floor(y / RESOLUTION)
    return {
        "y": np.select([run_out, below, kinds == 3], [RIGHT_LIMIT, LEFT_LIMIT, lower], y),
        "run_out": run_out,
        "below": below,
        "upper": np.where(kinds == 3, lower + RESOLUTION, np.nan),
    }


@dataclass(frozen=True)
class ReadingDistribution:
    """Draws uncensored readings, and evaluates the log density at their values after censoring."""

    distribution: object
    is_log: bool
    censoring: str | None

    def rvs(self, random_state):
        values = self.distribution.rvs(random_state=random_state)
        return np.exp(values) if self.is_log else values

    def logpdf(self, y):
        """Return the log density at the recorded values, which for censored rows are limits."""
        columns = record_readings(y, self.censoring)
        values = np.fmax(columns["y"], columns.get("upper", np.nan))
        return np.sum(self.distribution.logpdf(np.log(values) if self.is_log else values))


@dataclass(frozen=True)
class Scenario:
    """One combination of modeling choices.

    `noise_sd_factor` multiplies the known noise sd that the model is given, to misspecify it.
    """

    role: str = "epistemic"
    noise: str = "number"
    discrepancy: str | None = None
    simulator: str = "traced"
    sampler: str = "auto"
    noise_sd_factor: float = 1.0
    family: str = "normal"
    censoring: str | None = None

    def __str__(self):
        changed = [field for field in fields(self) if getattr(self, field.name) != field.default]
        return ", ".join(str(getattr(self, field.name)) for field in changed)

    @property
    def aleatory_names(self):
        return ALEATORY_NAMES_BY_ROLE.get(self.role, ())

    @property
    def has_normal_population(self):
        """Whether the scenario has one level, and its populations are all normal or lognormal."""
        return self.role not in (*WEIBULL_ROLES, *NESTED_ROLES)

    @property
    def spread_names(self):
        """The hyperparameters of the populations that have lognormal priors."""
        if self.role == "nested":
            return ["a_sigma_lab", "a_sigma_shot", "b_sigma_lab"]
        names = [f"{name}_sigma" for name in self.aleatory_names]
        return ["a_alpha", "a_beta", *names[1:]] if self.role in WEIBULL_ROLES else names

    @property
    def experiment(self):
        if self.role in NESTED_ROLES:
            return ["lab", "shot"]
        return None if self.role == "by row" else "shot"

    @property
    def population_mean_shift(self):
        """A lognormal population has the log-scale mean 0, so that its median stays near 1."""
        return -1 if self.role == "lognormal" else 0

    @property
    def has_nuisance(self):
        return self.role in NUISANCE_ROLES

    @property
    def kernel(self):
        return self.discrepancy if self.discrepancy in KERNELS else "matern52"

    @property
    def function(self):
        return simulate_line if self.discrepancy == "orthogonal" else simulate_exponential

    @property
    def sample_options(self):
        """The keyword arguments of `bmc.sample`."""
        return {"step": pm.Metropolis} if self.sampler == "step" else {"method": self.sampler}

    @functools.cached_property
    def table(self):
        rng = np.random.default_rng(0)
        shot = np.arange(SHOT_COUNT * READINGS_PER_SHOT) % SHOT_COUNT
        x, w, sd = rng.uniform([0.05, 0, 0.04], [0.95, 1, 0.12], (len(shot), 3)).T
        table = pd.DataFrame(
            {"shot": shot, "x": x, "w": w, "sd": sd, "gauge": (w > 0.5).astype(int)}
        )
        return table.assign(lab=LAB_BY_SHOT[shot]) if self.role in NESTED_ROLES else table

    @property
    def known_cov(self):
        """An AR(1) covariance of the readings."""
        row_indices = np.arange(len(self.table))
        return 0.08**2 * 0.6 ** np.abs(np.subtract.outer(row_indices, row_indices))

    def draw_truth(self, rng):
        """Draw from the prior. The keys are the posterior's variable names.

        A family of positive readings has no likelihood at a negative output, so that is redrawn.
        """
        while True:
            values = self.draw_prior(rng)
            eta, _ = self.compute_output(values)
            if self.family not in ("log", "weibull") or (eta > 0).all():
                return values

    def draw_prior(self, rng):
        values = {name: rng.normal(mean, PRIOR_SD) for name, mean in PRIOR_MEANS.items()}
        if self.role == "joint":
            pairs = rng.multivariate_normal(list(PRIOR_MEANS.values()), JOINT_PRIOR_COV, 100)
            values = dict(zip("ab", pairs[pairs[:, 0] - pairs[:, 1] > 0.4][0], strict=True))
        scales = self.spread_names
        if self.noise == "relative":
            scales.append("noise_relative")
        if self.noise == "x_error":
            scales.append("noise_x_error_x")
        if self.noise in ("unknown", "by", "cov"):
            scales.append("sigma")
        if self.family == "student":
            scales.append("noise_nu")
        if self.family == "weibull":
            scales = [*self.spread_names, "sigma"]
        if self.discrepancy:
            scales += ["discrepancy_sigma", "discrepancy_lengthscale"]
        for name in scales:
            size = self.get_scale_shape(name) or None
            values[name] = PRIOR_MEDIANS[name] * rng.lognormal(0, LOG_SD, size)
        # Column 0 is for a new experiment.
        z = rng.standard_normal((2, 1 + len(np.unique(self.unit_indices))))
        correlation = 0.0
        if len(self.aleatory_names) > 1:
            correlation = 2 * rng.beta(2, 2) - 1
            values["aleatory_corr"] = np.array([[1, correlation], [correlation, 1]])
            z[1] = correlation * z[0] + np.sqrt(1 - correlation**2) * z[1]
        if self.has_normal_population:
            values |= self.compute_normal_values(values, self.aleatory_names, z)
        elif self.role in NESTED_ROLES:
            values |= self.draw_nested_values(values, z[0], correlation, rng)
        else:
            values |= compute_weibull_values(values, z[0])
            values |= self.compute_normal_values(values, self.aleatory_names[1:], z[1:])
        if self.has_nuisance:
            values["c"] = OFFSET_SD * draw_standardized_nuisance(self.role, rng)
        return values

    @property
    def has_noise_by_gauge(self):
        return self.noise == "by" and self.family != "weibull"

    def get_scale_shape(self, name):
        """Return the shape of the unknown scale `name` in the posterior."""
        if name == "discrepancy_lengthscale" and self.discrepancy == "two columns":
            return (2,)
        return (2,) if name in NOISE_NAMES and self.has_noise_by_gauge else ()

    def expand_to_rows(self, values):
        """Return each row's value of the unknown noise terms and the discrepancy's sd."""
        row_values = {name: values[name] for name in ROW_SCALE_NAMES if name in values}
        for name in row_values.keys() & NOISE_NAMES if self.has_noise_by_gauge else ():
            row_values[name] = values[name][self.table.gauge]
        return row_values

    @property
    def output_indices(self):
        return np.zeros(len(self.table), dtype=int)

    def compute_normal_values(self, values, names, z):
        """Return the variables of normal populations, whose means are drawn in `values`."""
        variables = {}
        for name, z_scores in zip(names, z, strict=False):
            variables[f"{name}_mu"] = values[name] + self.population_mean_shift
            latent = variables[f"{name}_mu"] + values[f"{name}_sigma"] * z_scores
            latent = np.exp(latent) if self.role == "lognormal" else latent
            variables |= split_new_value(name, latent)
        return variables

    def draw_nested_values(self, values, shot_scores, correlation, rng):
        """Return the variables of nested populations. Index 0 is a new shot in a new lab."""
        lab_scores = rng.standard_normal((2, 2 + LAB_BY_SHOT.max()))
        lab_scores[1] = correlation * lab_scores[0] + np.sqrt(1 - correlation**2) * lab_scores[1]
        lab_index = np.append(0, 1 + LAB_BY_SHOT)
        if self.role == "nested family":
            share = rng.random()
            scores = np.sqrt(share) * lab_scores[0, lab_index] + np.sqrt(1 - share) * shot_scores
            return {"a_share_lab": share} | compute_weibull_values(values, scores)
        a_lab = values["a"] + values["a_sigma_lab"] * lab_scores[0]
        b_lab = values["b"] + values["b_sigma_lab"] * lab_scores[1]
        return {
            "a_mu": values["a"],
            "b_mu": values["b"],
            "a_lab": a_lab[1:],
            **split_new_value("a", a_lab[lab_index] + values["a_sigma_shot"] * shot_scores),
            **split_new_value("b", b_lab[lab_index]),
        }

    @property
    def unit_indices(self):
        return np.arange(len(self.table)) if self.role == "by row" else self.table.shot.to_numpy()

    def compute_output(self, values):
        """Return the simulator's output over the rows, and its slope in x."""
        x = self.table.x.to_numpy()
        parameters = [values.get(name, 0.0) for name in "abc"]
        a, b, c = (value[self.unit_indices] if np.ndim(value) else value for value in parameters)
        slope = b * np.ones_like(x) if self.function is simulate_line else a * b * np.exp(b * x)
        return self.function(x, a, b, c), slope

    def build_reading_distribution(self, values):
        """Return the distribution of the readings, given `values` of every unknown."""
        distribution = self.build_noise_distribution(values)
        if self.family == "normal" and self.censoring is None:
            return distribution
        return ReadingDistribution(distribution, self.family == "log", self.censoring)

    def build_noise_distribution(self, values):
        """Return the distribution of the uncensored readings, or of their logarithms."""
        table = self.table
        x = table.x.to_numpy()
        unit_indices = self.unit_indices
        eta, slope = self.compute_output(values)
        values = values | self.expand_to_rows(values)
        if self.family == "weibull":
            return stats.weibull_min(1 / values["sigma"], scale=eta)
        if self.family == "log":
            slope = slope / eta
            eta = np.log(eta)
        sigma = values.get("sigma", table.sd if self.noise == "column" else 0.08)
        variance = sigma**2
        variance += (values.get("noise_relative", 0) * eta) ** 2
        variance += (values.get("noise_x_error_x", 0) * slope) ** 2
        if self.family == "student":
            return stats.t(values["noise_nu"], eta, np.sqrt(variance))
        cov = np.diag(variance)
        if self.noise == "cov":
            cov += self.known_cov
        if discrepancy_kind := self.discrepancy:
            points = table[["x", "w"] if discrepancy_kind == "two columns" else ["x"]]
            lengthscale = values["discrepancy_lengthscale"]
            sd = np.broadcast_to(values["discrepancy_sigma"], len(table))
            process_covariance = compute_gp_covariance(self.kernel, points, 1.0, lengthscale)
            process_covariance *= np.outer(sd, sd)
            process_covariance *= np.equal.outer(self.output_indices, self.output_indices)
            if discrepancy_kind != "shared" and self.role != "by row":
                process_covariance *= np.equal.outer(unit_indices, unit_indices)
            if discrepancy_kind == "orthogonal" and len(self.aleatory_names) < 2:
                gradients = np.column_stack(
                    [
                        {"a": np.ones_like(x), "b": x}[name]
                        for name in "ab"
                        if name not in self.aleatory_names
                    ]
                )
                cross_covariance = process_covariance @ gradients
                process_covariance -= cross_covariance @ np.linalg.solve(
                    gradients.T @ cross_covariance, cross_covariance.T
                )
            cov += process_covariance
        return stats.multivariate_normal(eta, cov)

    def build_aleatory(self, name):
        if self.role in WEIBULL_ROLES and name == "a":
            return bmc.Aleatory.from_distribution(
                pm.Weibull, alpha=create_scale_prior("a_alpha"), beta=create_scale_prior("a_beta")
            )
        mu = pm.Normal.dist(PRIOR_MEANS[name] + self.population_mean_shift, PRIOR_SD)
        if self.role != "nested":
            return bmc.Aleatory(mu, create_scale_prior(f"{name}_sigma"), self.role == "lognormal")
        levels = ["lab", "shot"] if name == "a" else ["lab"]
        sigma = {level: create_scale_prior(f"{name}_sigma_{level}") for level in levels}
        return bmc.Aleatory(mu, sigma, levels=levels)

    def build_params(self):
        params = {name: pm.Normal.dist(mean, PRIOR_SD) for name, mean in PRIOR_MEANS.items()}
        if self.role == "joint":
            params = {("a", "b"): pm.MvNormal.dist(list(PRIOR_MEANS.values()), JOINT_PRIOR_COV)}
        for name in self.aleatory_names:
            params[name] = self.build_aleatory(name)
        regularize = self.role if self.role in REGULARIZERS else None
        offset = bmc.Nuisance(
            pm.Normal.dist(0, OFFSET_SD), self.role == "shared nuisance", regularize
        )
        return params | {"c": offset if self.has_nuisance else 0.0}

    def build_noise(self):
        if self.family == "weibull":
            return bmc.Likelihood(
                lambda eta, sigma: pm.Weibull.dist(1 / sigma, eta),
                {"sigma": create_scale_prior("sigma")},
            )
        noise = {
            "number": bmc.Noise(0.08 * self.noise_sd_factor),
            "column": bmc.Noise("sd"),
            "unknown": bmc.Noise(create_scale_prior("sigma")),
            "by": bmc.Noise(create_scale_prior("sigma"), by="gauge"),
            "relative": bmc.Noise(0.08, relative=create_scale_prior("noise_relative")),
            "x_error": bmc.Noise(0.08, x_error={"x": create_scale_prior("noise_x_error_x")}),
            "cov": bmc.Noise(create_scale_prior("sigma"), cov=self.known_cov),
        }[self.noise]
        nu = create_scale_prior("noise_nu") if self.family == "student" else None
        return replace(noise, log=self.family == "log", nu=nu)

    def declare_model(self, y):
        return bmc.calibration_model(**self.build_model_arguments(y))

    def build_model_arguments(self, y):
        discrepancy_kind = self.discrepancy
        function = self.function
        discrepancy = discrepancy_kind and bmc.Discrepancy(
            ["x", "w"] if discrepancy_kind == "two columns" else "x",
            create_scale_prior("discrepancy_sigma"),
            create_scale_prior("discrepancy_lengthscale"),
            kernel=self.kernel,
            shared=discrepancy_kind == "shared",
            orthogonal=discrepancy_kind == "orthogonal",
        )
        labels = list(range(SHOT_COUNT))
        if self.role in NESTED_ROLES:
            labels = list(zip(LAB_BY_SHOT.tolist(), labels, strict=True))
        simulator = {
            "traced": lambda: function,
            "pytensor": lambda: simulate_exponential_in_pytensor,
            "black box": lambda: make_black_box(function),
            "vectorized": lambda: make_black_box(function),
            "dict": lambda: (
                dict.fromkeys(labels, function) | {labels[0]: functools.partial(function)}
            ),
            "emulator": train_emulator,
        }[self.simulator]()
        return {
            "simulator": simulator,
            "data": self.table.assign(**record_readings(y, self.censoring)),
            "observed": "y",
            "params": self.build_params(),
            "experiment": self.experiment,
            "noise": self.build_noise(),
            "censoring": self.censoring and bmc.Censoring("run_out", "below", "upper"),
            "discrepancy": discrepancy,
            "constraint": (lambda a, b: a - b > 0.4) if self.role == "joint" else None,
            "vectorized": self.simulator == "vectorized",
        }


def wrap_simulator(simulator, wrap_function):
    """Apply `wrap_function` to a simulator, or to each distinct one of a dict."""
    if not isinstance(simulator, dict):
        return wrap_function(simulator)
    wrappers = {function: wrap_function(function) for function in simulator.values()}
    return {label: wrappers[function] for label, function in simulator.items()}


@dataclass(frozen=True)
class TwoOutputScenario(Scenario):
    """The observed columns `y` and `z` are the function at `x` and at `1 - x`.

    `table` holds the rows of `y` and then those of `z`. The reference density of an orthogonal
    discrepancy is approximate, because it gives both columns the same weight.
    """

    noise: str = "unknown"

    def __str__(self):
        return f"two outputs, {super().__str__()}"

    @functools.cached_property
    def wide_table(self):
        return Scenario(self.role).table

    @functools.cached_property
    def table(self):
        wide = self.wide_table
        return pd.concat([wide, wide.assign(x=1 - wide.x)], ignore_index=True)

    @property
    def unit_indices(self):
        return np.tile(Scenario(self.role).unit_indices, 2)

    @property
    def output_indices(self):
        return np.repeat([0, 1], len(self.wide_table))

    def get_scale_shape(self, name):
        shape = super().get_scale_shape(name)
        return (*shape, 2) if name in ROW_SCALE_NAMES else shape

    def expand_to_rows(self, values):
        indices = (np.arange(len(self.table)), self.output_indices)
        return {
            name: np.broadcast_to(by_output, (len(self.table), 2))[indices]
            for name, by_output in super().expand_to_rows(values).items()
        }

    def build_noise(self):
        noise = super().build_noise()
        if self.family == "weibull":
            return noise
        if self.noise == "cov":
            row_count = len(self.wide_table)
            by_output_and_row = self.known_cov.reshape(2, row_count, 2, row_count)
            return replace(noise, cov=by_output_and_row.transpose(1, 0, 3, 2))
        return {"y": noise, "z": noise} if self.noise == "x_error" else noise

    def build_model_arguments(self, y):
        def add_output(function):
            if isinstance(function, bmc.Emulator):
                return {"y": function, "z": train_emulator(is_reflected=True)}
            return lambda x, a, b, c: {
                "z": function(x=1 - x, a=a, b=b, c=c),
                "y": function(x=x, a=a, b=b, c=c),
            }

        arguments = super().build_model_arguments(y)
        y_readings, z_readings = np.split(y, 2)
        z_columns = {
            "z" if name == "y" else f"z_{name}": column
            for name, column in record_readings(z_readings, self.censoring).items()
        }
        z_censoring = bmc.Censoring("z_run_out", "z_below", "z_upper")
        y_columns = record_readings(y_readings, self.censoring)
        return arguments | {
            "simulator": wrap_simulator(arguments["simulator"], add_output),
            "data": self.wide_table.assign(**y_columns, **z_columns),
            "observed": ["y", "z"],
            "censoring": self.censoring and {"y": arguments["censoring"], "z": z_censoring},
        }


@dataclass(frozen=True)
class VectorScenario(Scenario):
    """The epistemic parameters are the elements of one vector, `v`.

    If `a` or `b` is aleatory, the offset `c` is epistemic, and is the vector's last element.
    """

    def __str__(self):
        return f"vector, {super().__str__()}"

    @property
    def element_names(self):
        names = [name for name in PRIOR_MEANS if name not in self.aleatory_names]
        return [*names, "c"] if self.aleatory_names else names

    def draw_prior(self, rng):
        values = super().draw_prior(rng)
        if "c" in self.element_names:
            values["c"] = rng.normal(0, OFFSET_SD)
        elements = [values.pop(name) for name in self.element_names]
        return values | {"v": np.array(elements)}

    def compute_output(self, values):
        elements = dict(zip(self.element_names, values["v"], strict=True))
        return super().compute_output(values | elements)

    def build_params(self):
        params = super().build_params()
        if self.role == "joint":
            return {"v": params["a", "b"], "c": params["c"]}
        means = [PRIOR_MEANS.get(name, 0.0) for name in self.element_names]
        sds = [OFFSET_SD if name == "c" else PRIOR_SD for name in self.element_names]
        scalars = {name: role for name, role in params.items() if name not in self.element_names}
        return scalars | {"v": pm.Normal.dist(np.array(means), np.array(sds))}

    def build_model_arguments(self, y):
        indices = {name: index for index, name in enumerate(self.element_names)}

        def unpack_vector(function):
            if isinstance(function, bmc.Emulator):
                inputs = [
                    f"v[{indices[name]}]" if name in indices else name for name in function.inputs
                ]
                return bmc.Emulator(function.state.assign_coords(input=inputs))
            return lambda x, v, **scalars: function(
                x=x, **scalars, **{name: v[index] for name, index in indices.items()}
            )

        arguments = super().build_model_arguments(y)
        return arguments | {
            "simulator": wrap_simulator(arguments["simulator"], unpack_vector),
            "constraint": (lambda v: v[0] - v[1] > 0.4) if self.role == "joint" else None,
        }


@dataclass(frozen=True)
class TwoOutputVectorScenario(VectorScenario, TwoOutputScenario):
    """Two observed columns, and a vector parameter."""


POPULATION_SCENARIOS = (
    Scenario("copula", "unknown", censoring="censored"),
    Scenario("copula", "relative"),
    Scenario("nested", "unknown"),
    Scenario("nested", family="student"),
    Scenario("nested family", discrepancy="matern52"),
)
# For simulation-based calibration. The last two have correlated censored readings.
OBSERVATION_SCENARIOS = (
    Scenario("lognormal", "x_error", "matern52", family="log"),
    Scenario("nonlinear", "by", family="student", censoring="censored"),
    Scenario("nuisance", family="weibull", censoring="censored"),
    Scenario("by row", "unknown", censoring="censored"),
    Scenario("aleatory", "unknown", "matern32", censoring="censored"),
    Scenario("epistemic", "cov", family="log", censoring="censored"),
)
