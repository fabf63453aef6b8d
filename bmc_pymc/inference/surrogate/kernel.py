"""The Numba kernel that evaluates the patches of a surrogate, and its pullback.

With `z = whitening @ (x - center)`, a patch's outputs are `features @ basis`. The features are 1,
`z`, and the scores `weights @ correlations - score_offsets`, where the correlation with a node is
`1 / (1 + |z * inverse_lengths - node|²)`. Each site uses the patch in which `|z|` is smallest.

The scores are 0 at the center. Outside the unit ball of `z` they grow in proportion to `|z|`, so
the outputs move along a straight line, and an extrapolation cannot give the posterior a false mode.

In the pullback, `d_name` is the cotangent of `name`.
"""

from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from bmc_pymc.backend.allocation import allocate_zeros
from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.vector_kernels import add_scaled, compute_dot

type Array = np.ndarray


@jit
def _whiten_inputs(x: Array, center: Array, whitening: Array, z: Array) -> None:
    for i in range(len(z)):
        z[i] = 0.0
        for j in range(len(z)):
            z[i] += whitening[i, j] * (x[j] - center[j])


@jit
def _select_patch(x: Array, centers: Array, whitening: Array, z: Array) -> int:
    """Return the index of the nearest patch, and set `z` for that patch."""
    nearest_patch = 0
    min_squared_length = np.inf
    for patch in range(len(centers)):
        _whiten_inputs(x, centers[patch], whitening[patch], z)
        squared_length = compute_dot(z, z)
        if squared_length < min_squared_length:
            nearest_patch = patch
            min_squared_length = squared_length
    _whiten_inputs(x, centers[nearest_patch], whitening[nearest_patch], z)
    return nearest_patch


@jit
def _correlate_nodes(z: Array, inverse_lengths: Array, nodes: Array, correlations: Array) -> float:
    """Set the `correlations` at `z / stretch`, and return `stretch`, which is `max(1, |z|)`."""
    stretch = max(1.0, np.sqrt(compute_dot(z, z)))
    for node in range(len(correlations)):
        correlations[node] = 1.0
    for i in range(len(z)):
        position = z[i] * inverse_lengths[i] / stretch
        coordinates = nodes[i]
        for node in range(len(correlations)):
            offset = position - coordinates[node]
            correlations[node] += offset * offset
    for node in range(len(correlations)):
        correlations[node] = 1.0 / correlations[node]
    return stretch


@jit
def _evaluate_sites(
    x: Array,
    centers: Array,
    whitening: Array,
    inverse_lengths: Array,
    nodes: Array,
    weights: Array,
    score_offsets: Array,
    basis: Array,
    outputs: Array,
) -> None:
    dimension = x.shape[1]
    z = allocate_zeros((dimension,), np.float64)
    correlations = allocate_zeros((nodes.shape[3],), np.float64)
    for site in range(len(x)):
        patch = _select_patch(x[site], centers[site], whitening[site], z)
        stretch = _correlate_nodes(
            z, inverse_lengths[site, patch], nodes[site, patch], correlations
        )
        add_scaled(outputs[site], 1.0, basis[site, patch, 0])
        for i in range(dimension):
            add_scaled(outputs[site], z[i], basis[site, patch, 1 + i])
        for k in range(weights.shape[2]):
            score = compute_dot(weights[site, patch, k], correlations)
            score -= score_offsets[site, patch, k]
            add_scaled(outputs[site], stretch * score, basis[site, patch, 1 + dimension + k])


@jit
def _backpropagate_sites(
    x: Array,
    centers: Array,
    whitening: Array,
    inverse_lengths: Array,
    nodes: Array,
    weights: Array,
    score_offsets: Array,
    basis: Array,
    d_outputs: Array,
    d_x: Array,
) -> None:
    dimension = x.shape[1]
    z = allocate_zeros((dimension,), np.float64)
    d_z = allocate_zeros((dimension,), np.float64)
    correlations = allocate_zeros((nodes.shape[3],), np.float64)
    for site in range(len(x)):
        patch = _select_patch(x[site], centers[site], whitening[site], z)
        stretch = _correlate_nodes(
            z, inverse_lengths[site, patch], nodes[site, patch], correlations
        )
        # The factor `stretch` of the scores cancels against the division of `z` by it.
        d_nodes = allocate_zeros((len(correlations),), np.float64)
        d_stretch = 0.0
        for k in range(weights.shape[2]):
            d_score = compute_dot(d_outputs[site], basis[site, patch, 1 + dimension + k])
            add_scaled(d_nodes, d_score, weights[site, patch, k])
            d_stretch -= d_score * score_offsets[site, patch, k]
        d_stretch += compute_dot(d_nodes, correlations)
        # This turns the cotangent of each correlation into twice that of its squared distance.
        d_node_total = 0.0
        for node in range(len(correlations)):
            d_nodes[node] *= -2.0 * correlations[node] * correlations[node]
            d_node_total += d_nodes[node]
        for i in range(dimension):
            inverse_length = inverse_lengths[site, patch, i]
            d_position = d_node_total * z[i] * inverse_length / stretch
            d_z[i] = inverse_length * (d_position - compute_dot(d_nodes, nodes[site, patch, i]))
        if stretch > 1.0:
            add_scaled(d_z, (d_stretch - compute_dot(d_z, z) / stretch) / stretch, z)
        for i in range(dimension):
            d_z[i] += compute_dot(d_outputs[site], basis[site, patch, 1 + i])
            add_scaled(d_x[site], d_z[i], whitening[site, patch, i])


class PatchOp(KernelOp):
    """Maps `x` over (site, input) and the fields of `PatchArrays` to values over (site, output)."""

    kernel = _evaluate_sites
    input_types = tuple(("float64", ndim) for ndim in (2, 3, 4, 3, 4, 4, 3, 4))
    output_shape_specs = (((0, 0), (7, 3)),)

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        return [[index == 0] for index in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        d_x = _PatchBackward()(*inputs, cotangents[0])
        return [d_x, *(disconnected_type() for _ in inputs[1:])]


class _PatchBackward(KernelOp):
    """The pullback of `PatchOp` with respect to its first input."""

    kernel = _backpropagate_sites
    input_types = (*PatchOp.input_types, ("float64", 2))
    output_shape_specs = (((0, 0), (0, 1)),)
