"""`SurrogateFit`: a surrogate of stored runs around given draws, with its error covariance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from bmc_pymc.inference.surrogate.failures import fit_classifier
from bmc_pymc.inference.surrogate.frame import Frame
from bmc_pymc.inference.surrogate.layout import RunLayout, Site
from bmc_pymc.inference.surrogate.predictor import PatchArrays, Surrogate
from bmc_pymc.inference.surrogate.process import Process


@dataclass(frozen=True)
class SurrogateFit:
    """The processes and the failure classifiers of a surrogate, over (site, patch).

    Attributes
    ----------
    output_weights
        A result of `SplitDensity.compute_output_weights`.
    """

    layout: RunLayout
    output_weights: np.ndarray
    processes: Sequence[Sequence[Process]]
    classifier: PatchArrays | None

    @classmethod
    def from_runs(
        cls,
        layout: RunLayout,
        inputs: np.ndarray,
        outputs: np.ndarray,
        patch_draws: Sequence[np.ndarray],
        output_weights: np.ndarray,
    ) -> Self:
        """Fit one patch for each array of `patch_draws`, which are inputs around one mode."""
        processes = []
        for site in layout.sites:
            indices = site.input_indices
            runs = _select_successful_runs(site, inputs, outputs)
            frames = [
                Frame.from_draws(draws[:, indices], layout.input_scale[indices])
                for draws in patch_draws
            ]
            weights = output_weights[site.output_indices]
            processes.append([Process.from_runs(frame, *runs, weights) for frame in frames])
        classifier = _fit_classifiers(layout, processes, inputs, outputs)
        return cls(layout, output_weights, processes, classifier)

    def with_runs(self, inputs: np.ndarray, outputs: np.ndarray) -> Self:
        """Return the fit to these runs, with the same frames and hyperparameters."""
        processes = []
        for site, old_processes in zip(self.layout.sites, self.processes, strict=True):
            runs = _select_successful_runs(site, inputs, outputs)
            weights = self.output_weights[site.output_indices]
            processes.append(
                [
                    Process.from_runs(p.frame, *runs, weights, p.hyperparameters)
                    for p in old_processes
                ]
            )
        classifier = _fit_classifiers(self.layout, processes, inputs, outputs)
        return type(self)(self.layout, self.output_weights, processes, classifier)

    @cached_property
    def surrogate(self) -> Surrogate:
        patches = [[process.arrays for process in processes] for processes in self.processes]
        return Surrogate.from_layout(
            self.layout, PatchArrays.from_patches(patches), self.classifier
        )

    def compute_patch_distances(self, inputs: np.ndarray) -> np.ndarray:
        """Return each point's distance from each patch in radii, over (site, patch, point)."""
        return np.array(
            [
                [
                    p.frame.compute_distances(inputs[:, site.input_indices]) / p.frame.radius
                    for p in processes
                ]
                for site, processes in zip(self.layout.sites, self.processes, strict=True)
            ]
        )

    def compute_error_covariances(self, inputs: np.ndarray) -> np.ndarray:
        """Return the covariance of the weighted errors, over (site, point, point)."""
        patch_indices = self.compute_patch_distances(inputs).argmin(axis=1)
        covariances = np.zeros((len(self.processes), len(inputs), len(inputs)))
        for site_index, site in enumerate(self.layout.sites):
            for patch_index in np.unique(patch_indices[site_index]):
                indices = np.flatnonzero(patch_indices[site_index] == patch_index)
                process = self.processes[site_index][patch_index]
                covariance = process.compute_error_covariance(
                    inputs[indices][:, site.input_indices]
                )
                covariances[site_index][np.ix_(indices, indices)] = covariance
        return covariances


def _select_successful_runs(
    site: Site, inputs: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    site_outputs = outputs[:, site.output_indices]
    has_succeeded = np.isfinite(site_outputs).all(axis=1)
    return inputs[has_succeeded][:, site.input_indices], site_outputs[has_succeeded]


def _fit_classifiers(
    layout: RunLayout,
    processes: Sequence[Sequence[Process]],
    inputs: np.ndarray,
    outputs: np.ndarray,
) -> PatchArrays | None:
    """Return the classifiers of all patches, or None if no run near any of them has failed."""
    classifiers = []
    for site, site_processes in zip(layout.sites, processes, strict=True):
        has_failed = ~np.isfinite(outputs[:, site.output_indices]).all(axis=1)
        site_inputs = inputs[:, site.input_indices]
        classifiers.append(
            [fit_classifier(p.frame, site_inputs, has_failed) for p in site_processes]
        )
    stacked = PatchArrays.from_patches(classifiers)
    return stacked if stacked.weights.any() else None
