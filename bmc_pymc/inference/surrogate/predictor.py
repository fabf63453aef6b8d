"""`Surrogate`: the fitted arrays that predict a run's outputs, in NumPy and as a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from bmc_pymc.inference.surrogate.frame import Frame
from bmc_pymc.inference.surrogate.kernel import PatchOp
from bmc_pymc.inference.surrogate.layout import RunLayout

# The axes of each field of `PatchArrays` after (site, patch), in the order that `PatchOp` takes.
_FIELD_DIMS = {
    "centers": ("input",),
    "whitening": ("axis", "input"),
    "inverse_lengths": ("axis",),
    "nodes": ("axis", "node"),
    "weights": ("score", "node"),
    "score_offsets": ("score",),
    "basis": ("feature", "output"),
}


@dataclass(frozen=True)
class PatchArrays:
    """The coefficients of one patch, or of all over (site, patch, ...). See `kernel.py`."""

    centers: np.ndarray
    whitening: np.ndarray
    inverse_lengths: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    score_offsets: np.ndarray
    basis: np.ndarray

    @classmethod
    def from_expansion(
        cls,
        frame: Frame,
        inverse_lengths: np.ndarray,
        nodes: np.ndarray,
        weights: np.ndarray,
        trend_coefficients: np.ndarray,
        components: np.ndarray,
    ) -> Self:
        """Return the patch that is a kernel expansion within the radius of `frame`.

        The expansion is `[1, z] @ trend_coefficients + correlations @ weights @ components`, for
        the whitened inputs z, and `nodes` over (node, axis). A node is a training run's z times
        `inverse_lengths`, the reciprocal length scales, and an axis is a coordinate of z. The
        correlation with a node is `1 / (1 + |z * inverse_lengths - node|²)`. `weights` is over
        (node, score), and `components` holds the principal components over (score, output).
        """
        score_offsets = 1 / (1 + (nodes**2).sum(axis=1)) @ weights
        constant = trend_coefficients[0] + score_offsets @ components
        return cls(
            centers=frame.center,
            whitening=frame.whitening / frame.radius,
            inverse_lengths=inverse_lengths * frame.radius,
            nodes=nodes.T,
            weights=weights.T,
            score_offsets=score_offsets,
            basis=np.vstack([constant, trend_coefficients[1:] * frame.radius, components]),
        )

    @classmethod
    def from_patches(cls, patches_by_site: Sequence[Sequence[Self]]) -> Self:
        """Stack single patches, after padding them with zeros to a common shape."""
        patches = [patch for site_patches in patches_by_site for patch in site_patches]
        dimension = max(len(patch.centers) for patch in patches)
        fields = {name: [getattr(patch, name) for patch in patches] for name in _FIELD_DIMS}
        # The rows of `basis` are the features: the constant, each coordinate of z, and each score.
        # So the zero rows for padded inputs are inserted before the scores, and not appended.
        fields["basis"] = [
            np.insert(
                patch.basis, [1 + len(patch.centers)] * (dimension - len(patch.centers)), 0, 0
            )
            for patch in patches
        ]
        stacks = {name: _stack_padded(arrays) for name, arrays in fields.items()}
        leading_shape = (len(patches_by_site), len(patches_by_site[0]))
        return cls(**{k: v.reshape(*leading_shape, *v.shape[1:]) for k, v in stacks.items()})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, prefix: str) -> Self:
        return cls(**{name: dataset[f"{prefix}_{name}"].values for name in _FIELD_DIMS})

    def to_dataset(self, prefix: str) -> xr.Dataset:
        """Return the arrays with `prefix` in the names of the variables and of their own axes."""
        variables = {}
        for name, dims in _FIELD_DIMS.items():
            all_dims = ["site", "patch", *(f"{prefix}_{dim}" for dim in dims)]
            variables[f"{prefix}_{name}"] = (all_dims, getattr(self, name))
        return xr.Dataset(variables)

    def compute_values(self, site_inputs: np.ndarray) -> np.ndarray:
        """Map inputs over (point, site, input) to values over (point, site, output)."""
        arrays = [getattr(self, name)[None] for name in _FIELD_DIMS]
        return PatchOp().perform_batch([site_inputs, *arrays])[0]

    def build_graph(self, site_inputs: Variable) -> Variable:
        """Map inputs over (site, input) to values over (site, output)."""
        # Unlike constants, shared variables give every surrogate one graph structure.
        arrays = [pytensor.shared(getattr(self, name)) for name in _FIELD_DIMS]
        return PatchOp()(site_inputs, *arrays)


@dataclass(frozen=True)
class Surrogate:
    """A differentiable prediction of the outputs of a run, which are NaN where a run would fail.

    Attributes
    ----------
    patches
        The patches that predict the outputs.
    classifier
        Patches with one output, which is positive where runs succeed, or None if none has failed.
    input_indices
        The index of each site's inputs in a run's input vector, over (site, input), zero-padded.
    output_positions
        The position of each output in the flattened values of `patches`.
    is_log_input
        Whether each input is the logarithm of the simulator's argument.
    """

    patches: PatchArrays
    classifier: PatchArrays | None
    input_indices: np.ndarray
    output_positions: np.ndarray
    is_log_input: np.ndarray

    @classmethod
    def from_layout(
        cls, layout: RunLayout, patches: PatchArrays, classifier: PatchArrays | None
    ) -> Self:
        input_indices = _stack_padded([site.input_indices for site in layout.sites])
        positions = np.empty(layout.output_count, dtype=int)
        for site_index, site in enumerate(layout.sites):
            start = site_index * patches.basis.shape[-1]
            positions[site.output_indices] = start + np.arange(len(site.output_indices))
        return cls(patches, classifier, input_indices, positions, layout.is_log_input)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        has_classifier = "classifier_basis" in dataset
        return cls(
            PatchArrays.from_dataset(dataset, "patch"),
            PatchArrays.from_dataset(dataset, "classifier") if has_classifier else None,
            dataset["input_indices"].values,
            dataset["output_positions"].values,
            dataset["is_log_input"].values.astype(bool),
        )

    def to_dataset(self) -> xr.Dataset:
        dataset = self.patches.to_dataset("patch").assign(
            input_indices=(["site", "patch_input"], self.input_indices),
            output_positions=("output", self.output_positions),
            is_log_input=("input", self.is_log_input.astype("int8")),
        )
        return (
            dataset.merge(self.classifier.to_dataset("classifier")) if self.classifier else dataset
        )

    def compute_margins(self, inputs: np.ndarray) -> np.ndarray:
        """Return the classifier's lowest value over the sites, for inputs over (point, input).

        It is at least 1 at runs that have succeeded, and at most -1 at those that have failed.
        """
        if self.classifier is None:
            return np.full(len(inputs), np.inf)
        return self.classifier.compute_values(inputs[:, self.input_indices]).min(axis=(1, 2))

    def predict_outputs(self, inputs: np.ndarray, min_margin: float = 0.0) -> np.ndarray:
        """Return outputs over (point, output), or NaN at a margin of `min_margin` or less."""
        values = self.patches.compute_values(inputs[:, self.input_indices])
        outputs = values.reshape(len(inputs), -1)[:, self.output_positions]
        outputs[self.compute_margins(inputs) <= min_margin] = np.nan
        return outputs

    def build_graph(self, inputs: Variable, min_margin: float = 0.0) -> Variable:
        """Return `predict_outputs` for one vector of inputs, as a graph."""
        site_inputs = inputs[self.input_indices]
        values = self.patches.build_graph(site_inputs)
        if self.classifier is not None:
            margins = self.classifier.build_graph(site_inputs)
            values = pt.switch(margins[:, 0, None] > min_margin, values, np.nan)
        return values.ravel()[self.output_positions]


def _stack_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays with the same number of axes, after appending zeros to the shorter axes."""
    shape = np.max([array.shape for array in arrays], axis=0)
    stack = np.zeros((len(arrays), *shape), dtype=arrays[0].dtype)
    for index, array in enumerate(arrays):
        stack[index][tuple(slice(length) for length in array.shape)] = array
    return stack
