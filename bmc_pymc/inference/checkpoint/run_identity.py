"""What must be the same for a checkpoint to belong to a run: data, model, settings and seed."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, Self

import numpy as np
from pymc.backends.arviz import find_constants, find_observations

from bmc_pymc.inference.settings import SamplingSettings
from bmc_pymc.inference.targets.black_box import BlackBoxTarget
from bmc_pymc.inference.targets.model_target import ModelTarget
from bmc_pymc.model.probes import (
    NEGLIGIBLE_CHANGE,
    estimate_solver_error,
    log_densities_match,
    measure_jitter,
    select_spread_indices,
)

# The number of a step's draws, at quantiles of the first coordinate, whose log density is stored to
# detect a changed model. Probes cost a small fraction of the step's evaluations.
_SPREAD_PROBE_COUNT = 16
# The maximum number of coordinates whose smallest and largest draws are probed as well.
_MAX_PROBED_COORDINATE_COUNT = 64
# Prior draws are probed until this many have a finite density. Each may cost a simulator call.
_FINITE_PROBE_COUNT = 2
# The maximum number of prior draws that are probed.
_MAX_PRIOR_PROBE_COUNT = 100


@dataclass(frozen=True)
class DensityProbe:
    """Log densities at some points, and the error that a black box's solver can add to each."""

    logp: np.ndarray
    solver_error: np.ndarray

    @classmethod
    def evaluate_target(cls, target: ModelTarget, points: np.ndarray) -> Self:
        if not target.runners:
            return cls(target.compute_logp(points), np.zeros(len(points)))
        outputs = target.run_simulator(points)
        error = estimate_solver_error(lambda values: target.compute_logp(points, values), outputs)
        return cls(target.compute_logp(points, outputs), error)

    @classmethod
    def evaluate_strictly(
        cls, target: ModelTarget, points: np.ndarray, allow_nondeterminism: bool
    ) -> Self:
        """Accept only a solver error that cannot change the posterior, or that is measured.

        With `allow_nondeterminism`, a black box is called several more times at the first point.
        """
        if not isinstance(target, BlackBoxTarget):
            return cls.evaluate_target(target, points)
        outputs = target.run_simulator(points)
        compute_logp = partial(target.compute_logp, points)
        error = np.minimum(estimate_solver_error(compute_logp, outputs), NEGLIGIBLE_CHANGE)
        if allow_nondeterminism:
            (arguments,) = target.compute_arguments(points[:1])
            jitter = [measure_jitter(runner.call_groups, arguments) for runner in target.runners]
            error += estimate_solver_error(compute_logp, outputs, np.concatenate(jitter))
        return cls(compute_logp(outputs), error)

    def matches_logp(self, stored: np.ndarray) -> bool:
        if stored.shape != self.logp.shape:
            return False
        return bool(log_densities_match(stored, self.logp, self.solver_error).all())


def select_probe_points(draws: np.ndarray) -> np.ndarray:
    """Return the extremes and some quantiles of `draws`, which are over (..., coordinate)."""
    points = draws.reshape(-1, draws.shape[-1]) if draws.size else np.empty((0, 1))
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return points
    leading = points[:, :_MAX_PROBED_COORDINATE_COUNT]
    spread = select_spread_indices(points[:, 0], _SPREAD_PROBE_COUNT)
    return points[np.unique([*leading.argmin(axis=0), *leading.argmax(axis=0), *spread])]


def probe_points(target: ModelTarget, points: np.ndarray) -> DensityProbe:
    """Evaluate `target` at `points` without calling a black box.

    The black box's outputs are replaced by the readings. The result therefore detects a change of
    the priors or the constraint, and `CallProbes` detects a change of the simulator.
    """
    if not len(points):
        return DensityProbe(np.zeros(0), np.zeros(0))
    outputs = None
    if isinstance(target, BlackBoxTarget):
        assert target.problem is not None
        outputs = np.resize(target.problem.readings, (len(points), target.output_size))
    return DensityProbe(target.compute_logp(points, outputs), np.zeros(len(points)))


@dataclass(frozen=True)
class RunIdentity:
    """The data, model, settings and seed of a run, for comparison with those of a checkpoint.

    A Python function has no identity across processes, so the model is identified by its
    variables and by its log density at some prior draws, which is `prior_probe`.

    A `seed` of None matches any stored seed.
    """

    target: ModelTarget
    settings: str
    seed: int | None
    prior_probe: DensityProbe

    @classmethod
    def from_target(
        cls, target: ModelTarget, method_name: str, settings: SamplingSettings, seed: int | None
    ) -> Self:
        probes: list[DensityProbe] = []
        candidates = target.prior_points[:_MAX_PRIOR_PROBE_COUNT]
        for points in np.split(candidates, _MAX_PRIOR_PROBE_COUNT // _FINITE_PROBE_COUNT):
            probes.append(DensityProbe.evaluate_target(target, points))
            if sum(np.isfinite(probe.logp).sum() for probe in probes) >= _FINITE_PROBE_COUNT:
                break
        logp = np.concatenate([probe.logp for probe in probes])
        solver_error = np.concatenate([probe.solver_error for probe in probes])
        description = _describe_settings(method_name, settings)
        return cls(target, description, seed, DensityProbe(logp, solver_error))

    def build_metadata(self) -> dict[str, Any]:
        """Return the JSON object of a new checkpoint, with a random seed if there is none."""
        seed = int(np.random.default_rng().integers(2**62)) if self.seed is None else self.seed
        return {
            "inputs": _hash_arrays(self._collect_inputs()),
            "model": f"{self._describe_variables()} {[str(v) for v in self.prior_probe.logp]}",
            "source_digests": self._get_source_digests(),
            "settings": self.settings,
            "random_seed": seed,
        }

    def find_differences(self, metadata: Mapping[str, Any]) -> list[str]:
        """Return the names of the parts that differ from a checkpoint's `metadata`."""
        variables, _, logp_text = metadata["model"].rpartition(" [")
        logp = np.array(ast.literal_eval(f"[{logp_text}"), dtype=float)
        matches = {
            "data": self._has_same_data(metadata),
            "model": variables == self._describe_variables()
            and self.prior_probe.matches_logp(logp)
            and self._has_same_sources(metadata),
            "settings": _flatten_nuts_options(metadata["settings"]) == self.settings,
            "random_seed": self.seed in (None, int(metadata["random_seed"])),
        }
        return [name for name, is_same in matches.items() if not is_same]

    def _get_source_digests(self) -> list[str]:
        return self.target.problem.simulator.source_digests if self.target.problem else []

    def _has_same_sources(self, metadata: Mapping[str, Any]) -> bool:
        """Return False if both runs have external programs, with other commands or templates."""
        digests = self._get_source_digests()
        stored_digests = metadata.get("source_digests")
        return not (digests and stored_digests) or digests == stored_digests

    def _has_same_data(self, metadata: Mapping[str, Any]) -> bool:
        if "inputs" in metadata:
            return bool(metadata["inputs"] == _hash_arrays(self._collect_inputs()))
        # The hash of format 1 includes an orthogonal discrepancy's gradients, whose last digits
        # are not reproducible. Changed data are then detected by the probed log densities.
        problem = self.target.problem
        if problem and problem.discrepancy and problem.discrepancy.orthogonal:
            return True
        return bool(metadata["data"] == _hash_arrays(self._collect_model_data()))

    def _describe_variables(self) -> str:
        shapes = {variable.name: shape for variable, shape in self.target.layout.shapes.items()}
        return f"{shapes} {sorted(self.target.model.named_vars)}"

    def _collect_model_data(self) -> dict[str, np.ndarray]:
        return find_constants(self.target.model) | find_observations(self.target.model)

    def _collect_inputs(self) -> dict[str, np.ndarray]:
        """Return the user's data, including text columns and the rows without a reading."""
        arrays = self._collect_model_data()
        if (problem := self.target.problem) is None:
            return arrays
        # Derived data can change in the last digit, so only the probed log densities verify them.
        for variable in self.target.model.graphs.derived_data.values():
            arrays.pop(variable.name, None)
        for name, column in problem.simulator.columns.items():
            # The bytes of an object array are addresses.
            is_numeric = column.dtype.kind in "biuf"
            arrays[f"column {name}"] = column if is_numeric else np.array(list(map(str, column)))
        return arrays


def _describe_settings(method_name: str, settings: SamplingSettings) -> str:
    """Return the settings that affect the draws, as the text that a checkpoint stores."""
    sampler = f"cut {settings.cut_names}" if settings.cut_names else method_name
    counts = (settings.draws, settings.tune, settings.chains)
    return f"{sampler} {counts} {settings.var_names} {sorted(settings.nuts_options.items())}"


def _flatten_nuts_options(description: str) -> str:
    """Format 1 stores options as they were given, which may be inside the keyword `nuts`."""
    if "('nuts', {" not in description:
        return description
    start = description.rindex(" [(") + 1
    options = dict(ast.literal_eval(description[start:]))
    options |= options.pop("nuts")
    return f"{description[:start]}{sorted(options.items())}"


def _hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    digest = sha256()
    for name, values in arrays.items():
        digest.update(name.encode() + np.ascontiguousarray(values).tobytes())
    return digest.hexdigest()
