"""The Gaussian log density of nested groups, its gradient, and conditional draws of the groups.

The groups of all levels are the nodes of a tree. Node 0 is the root, and the nodes of level `l` are
`level_starts[l]` up to `level_starts[l + 1]`. A node's deviation is that of its parent plus
`factors[l] @ scores`, for independent standard normal scores, and the root's deviation is zero. The
model of row `i` is `residual[i] = slopes[:, i] @ deviation[row_nodes[i]] + noise[i]`, where the
noise is independent, with the given `variance`.

The upward pass integrates out one score of every node of a level at a time. The downward pass
visits the scores in the opposite order, and knows the conditional of each, given those before it
and the readings. The cost is linear in the numbers of rows and nodes.

The node is the last axis of each array, and its index `n` is unsigned, so that the innermost loops
use SIMD. `a` and `b` index the parameters, and `size` is the number of parameters. An output `d_x`
is the gradient with respect to x.
"""

import numpy as np

from bmc_pymc.backend.allocation import allocate_zeros
from bmc_pymc.backend.kernel import KernelOp, jit
from bmc_pymc.backend.small_matrices import sum_logs
from bmc_pymc.likelihood.gaussian_kernels import LOG_2PI, LogDensityOp, finish_row_gradients

type Array = np.ndarray
# `(information, gradient)`, over (a, b, node) and (a, node). The log likelihood of a node's
# deviation x is `gradient @ x - x @ information @ x / 2`, plus a constant.
type Likelihoods = tuple[Array, Array]
# `(offsets, gains, precisions)`, each with the score as its first axis. Let x be the parent's
# deviation plus the terms of the node's earlier scores. Given x and the readings, a score is
# normal, with the mean `offset - gain @ x` and the variance `1 / precision`.
type Conditionals = tuple[Array, Array, Array]
# `(parent_nodes, level_starts)`: each node's parent, and each level's first node.
type Tree = tuple[Array, Array]


@jit
def _get_level_nodes(tree: Tree, level: int) -> range:
    _, level_starts = tree
    return range(np.uint64(level_starts[level]), np.uint64(level_starts[level + 1]))


@jit
def _sum_row_likelihoods(
    residual: Array, variance: Array, slopes: Array, row_nodes: Array, node_count: int
) -> Likelihoods:
    """Return each node's likelihood from the rows that belong to it directly."""
    size, row_count = slopes.shape
    information = allocate_zeros((size, size, node_count), np.float64)
    gradient = allocate_zeros((size, node_count), np.float64)
    for a in range(size):
        for i in range(row_count):
            n = np.uint64(row_nodes[i])
            weighted_slope = slopes[a, i] / variance[i]
            gradient[a, n] += weighted_slope * residual[i]
            for b in range(size):
                information[a, b, n] += weighted_slope * slopes[b, i]
    return information, gradient


@jit
def _add_score_term(
    likelihoods: Likelihoods, conditionals: Conditionals, score: int, nodes: range, sign: float
) -> None:
    """Integrate `score` out of `likelihoods` if `sign` is -1, or undo that if it is 1."""
    information, gradient = likelihoods
    offsets, gains, precisions = conditionals
    for a in range(len(gradient)):
        for n in nodes:
            gradient[a, n] += sign * precisions[score, n] * gains[score, a, n] * offsets[score, n]
        for b in range(len(gradient)):
            for n in nodes:
                coupling = precisions[score, n] * gains[score, a, n]
                information[a, b, n] += sign * coupling * gains[score, b, n]


@jit
def _run_upward_pass(likelihoods: Likelihoods, factors: Array, tree: Tree) -> Conditionals:
    """Return the conditionals. `likelihoods` become those of each node's parent's deviation."""
    information, gradient = likelihoods
    parent_nodes, _ = tree
    size, node_count = gradient.shape
    offsets = allocate_zeros((size, node_count), np.float64)
    gains = allocate_zeros((size, size, node_count), np.float64)
    precisions = allocate_zeros((size, node_count), np.float64)
    conditionals = (offsets, gains, precisions)
    for level in range(len(factors) - 1, -1, -1):
        nodes = _get_level_nodes(tree, level)
        for score in range(size - 1, -1, -1):
            for a in range(size):
                for b in range(size):
                    for n in nodes:
                        gains[score, a, n] += information[a, b, n] * factors[level, b, score]
                for n in nodes:
                    precisions[score, n] += gains[score, a, n] * factors[level, a, score]
                    offsets[score, n] += gradient[a, n] * factors[level, a, score]
            for n in nodes:
                # Rounding can make the information slightly indefinite.
                precisions[score, n] = 1.0 + abs(precisions[score, n])
                offsets[score, n] /= precisions[score, n]
            for a in range(size):
                for n in nodes:
                    gains[score, a, n] /= precisions[score, n]
            _add_score_term(likelihoods, conditionals, score, nodes, -1.0)
        for a in range(size):
            for n in nodes:
                parent = np.uint64(parent_nodes[n])
                gradient[a, parent] += gradient[a, n]
                for b in range(size):
                    information[a, b, parent] += information[a, b, n]
    return conditionals


@jit
def _run_downward_pass(
    conditionals: Conditionals, factors: Array, tree: Tree, scores: Array, deviations: Array
) -> None:
    """Add each score's conditional mean to `scores`, and write the resulting `deviations`.

    With zeros in `scores` on entry, the results are the posterior means.
    """
    offsets, gains, _ = conditionals
    parent_nodes, _ = tree
    size = len(scores)
    for level in range(len(factors)):
        nodes = _get_level_nodes(tree, level)
        for a in range(size):
            for n in nodes:
                deviations[a, n] = deviations[a, np.uint64(parent_nodes[n])]
        for score in range(size):
            for n in nodes:
                scores[score, n] += offsets[score, n]
            for a in range(size):
                for n in nodes:
                    scores[score, n] -= gains[score, a, n] * deviations[a, n]
            for a in range(size):
                for n in nodes:
                    deviations[a, n] += factors[level, a, score] * scores[score, n]


@jit
def _add_mean_gradient(
    likelihoods: Likelihoods, tree: Tree, scores: Array, deviations: Array, d_factors: Array
) -> None:
    """Add the gradient of the quadratic form. `scores` and `deviations` are posterior means."""
    information, gradient = likelihoods
    parent_nodes, _ = tree
    size = len(scores)
    for level in range(len(d_factors)):
        nodes = _get_level_nodes(tree, level)
        for a in range(size):
            for score in range(size):
                total = 0.0
                for n in nodes:
                    total += gradient[a, n] * scores[score, n]
                for b in range(size):
                    for n in nodes:
                        parent_mean = deviations[b, np.uint64(parent_nodes[n])]
                        total -= information[a, b, n] * parent_mean * scores[score, n]
                d_factors[level, a, score] += total


@jit
def _propagate_covariances(
    likelihoods: Likelihoods,
    conditionals: Conditionals,
    factors: Array,
    tree: Tree,
    d_factors: Array,
) -> Array:
    """Return the posterior covariance of each deviation, and add the log determinant's gradient.

    This restores `likelihoods` to those of each node's own deviation.
    """
    information, _ = likelihoods
    _, gains, precisions = conditionals
    parent_nodes, _ = tree
    size, node_count = precisions.shape
    covariances = allocate_zeros((size, size, node_count), np.float64)
    for level in range(len(factors)):
        nodes = _get_level_nodes(tree, level)
        for a in range(size):
            for b in range(size):
                for n in nodes:
                    covariances[a, b, n] = covariances[a, b, np.uint64(parent_nodes[n])]
        for score in range(size):
            # The covariance between the score and the deviation that precedes it.
            cross_covariance = allocate_zeros((size, node_count), np.float64)
            score_variance = allocate_zeros((node_count,), np.float64)
            for n in nodes:
                score_variance[n] = 1.0 / precisions[score, n]
            for a in range(size):
                for b in range(size):
                    for n in nodes:
                        cross_covariance[a, n] -= covariances[a, b, n] * gains[score, b, n]
                for n in nodes:
                    score_variance[n] -= gains[score, a, n] * cross_covariance[a, n]
            for a in range(size):
                total = 0.0
                for n in nodes:
                    total += gains[score, a, n]
                for b in range(size):
                    factor_a = factors[level, a, score]
                    factor_b = factors[level, b, score]
                    for n in nodes:
                        total += information[a, b, n] * cross_covariance[b, n]
                        covariances[a, b, n] += (
                            factor_a * cross_covariance[b, n]
                            + factor_b * cross_covariance[a, n]
                            + factor_a * factor_b * score_variance[n]
                        )
                d_factors[level, a, score] -= total
            _add_score_term(likelihoods, conditionals, score, nodes, 1.0)
    return covariances


@jit
def _compute_nested_logp(
    residual: Array,
    variance: Array,
    slopes: Array,
    factors: Array,
    row_nodes: Array,
    parent_nodes: Array,
    level_starts: Array,
    logp: Array,
    d_residual: Array,
    d_variance: Array,
    d_slopes: Array,
    d_factors: Array,
) -> None:
    """The kernel of `NestedNormal`. Inputs of unequal lengths give NaN.

    As in `LowRankNormal`, the quadratic form is a sum of squares at the posterior mean, which keeps
    its precision when the noise is small.
    """
    size, row_count = slopes.shape
    if not len(residual) == len(variance) == len(row_nodes) == row_count:
        logp[()] = np.nan
        return
    node_count = len(parent_nodes)
    tree = (parent_nodes, level_starts)
    likelihoods = _sum_row_likelihoods(residual, variance, slopes, row_nodes, node_count)
    conditionals = _run_upward_pass(likelihoods, factors, tree)
    scores = allocate_zeros((size, node_count), np.float64)
    deviations = allocate_zeros((size, node_count), np.float64)
    _run_downward_pass(conditionals, factors, tree, scores, deviations)
    _add_mean_gradient(likelihoods, tree, scores, deviations, d_factors)
    covariances = _propagate_covariances(likelihoods, conditionals, factors, tree, d_factors)
    # Two outputs serve as work arrays until `finish_row_gradients` overwrites them.
    noise_mean = d_residual
    signal_variance = d_variance  # The posterior variance of `slopes[:, i] @ deviation`.

    _, _, precisions = conditionals
    deviance = sum_logs(variance) + row_count * LOG_2PI
    for i in range(row_count):
        noise_mean[i] = residual[i]
    for a in range(size):
        precisions[a, 0] = 1.0  # The root has no scores.
        deviance += sum_logs(precisions[a])
        for n in range(node_count):
            deviance += scores[a, n] * scores[a, n]
        for i in range(row_count):
            noise_mean[i] -= slopes[a, i] * deviations[a, np.uint64(row_nodes[i])]
    for a in range(size):
        for b in range(size):  # d_slopes first accumulates `covariance @ slopes`.
            for i in range(row_count):
                d_slopes[a, i] += covariances[a, b, np.uint64(row_nodes[i])] * slopes[b, i]
        for i in range(row_count):
            signal_variance[i] += d_slopes[a, i] * slopes[a, i]
            mean_product = noise_mean[i] * deviations[a, np.uint64(row_nodes[i])]
            d_slopes[a, i] = (mean_product - d_slopes[a, i]) / variance[i]
    deviance += finish_row_gradients(variance, d_residual, d_variance)
    logp[()] = -0.5 * deviance


@jit
def _draw_nested_scores(
    residual: Array,
    variance: Array,
    slopes: Array,
    factors: Array,
    row_nodes: Array,
    parent_nodes: Array,
    level_starts: Array,
    normals: Array,
    scores: Array,
    deviations: Array,
) -> None:
    """The kernel of `DrawNestedScores`."""
    size, node_count = normals.shape
    tree = (parent_nodes, level_starts)
    likelihoods = _sum_row_likelihoods(residual, variance, slopes, row_nodes, node_count)
    conditionals = _run_upward_pass(likelihoods, factors, tree)
    _, _, precisions = conditionals
    for score in range(size):
        for n in range(1, node_count):
            scores[score, n] = normals[score, n] / np.sqrt(precisions[score, n])
    _run_downward_pass(conditionals, factors, tree, scores, deviations)


class NestedNormal(LogDensityOp):
    """The log density of the residuals, with the scores of all levels integrated out.

    The inputs are `(residual, variance, slopes, factors, row_nodes, parent_nodes, level_starts)`.
    `slopes` is over (parameter, row), and `factors` is over (level, parameter, score), with as many
    scores as parameters.
    """

    kernel = _compute_nested_logp
    input_types = (*(("float64", ndim) for ndim in (1, 1, 2, 3)), *[("int64", 1)] * 3)
    output_shape_specs = ((), ((0, 0),), ((1, 0),), ((2, 0), (2, 1)), ((3, 0), (3, 1), (3, 2)))


class DrawNestedScores(KernelOp):
    """A draw of the scores and of the deviations given the readings, both over (parameter, node).

    The inputs are those of `NestedNormal`, followed by standard normals over (score, node).
    """

    kernel = _draw_nested_scores
    input_types = (*NestedNormal.input_types, ("float64", 2))
    output_shape_specs = (((7, 0), (7, 1)), ((7, 0), (7, 1)))
