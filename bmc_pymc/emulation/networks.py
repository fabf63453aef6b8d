"""Small tanh networks on learned warps of the inputs, fitted by L-BFGS.

A warp is a nonlinear transform of one input. The networks predict scores, which are the
coefficients of the outputs' principal components.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from scipy.optimize import minimize

from bmc_pymc.emulation.kernels import NETWORK
from bmc_pymc.emulation.parts import Part

# The networks are small because a calibration evaluates them at every gradient.
_HIDDEN_LAYER_COUNT = 3
_NARROW_WIDTH = 24
_WIDE_WIDTH = 32
_MIN_RUN_COUNT_FOR_WIDE_LAYERS = 2_000
# The maximum number of leading scores that a network predicts. Later scores are too small to learn.
_MAX_SCORE_COUNT = 40
# Added to the residual variances as a fraction of the largest, which bounds the whitening weights.
_WHITENING_RIDGE = 0.03
# The weight of the first layer's L1 penalty, relative to the weight decay. The layer has that
# penalty because most inputs affect few of its neurons.
_L1_WEIGHT = 2.0
# The smoothing constant that makes the L1 penalty differentiable at zero.
_L1_SMOOTHING = 1e-3
# The initial sd of a neuron's input, which starts tanh in its nearly linear range.
_INITIAL_GAIN = 0.7
# The number of L-BFGS's stored updates. Each adds to the cost of an iteration.
_HISTORY_LENGTH = 8


def compute_whitening(residuals: np.ndarray, is_curve: bool) -> np.ndarray:
    """Return a matrix that weights the scores, from held-out `residuals` over (run, score).

    Outputs that are hard to predict get less weight, or they would dominate the loss. The points
    of a curve share their physical units, so they all get the same weight.
    """
    residuals = residuals[:, :_MAX_SCORE_COUNT]
    if is_curve:
        return np.eye(residuals.shape[1])
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    weights = (eigenvalues + _WHITENING_RIDGE * eigenvalues.max()) ** -0.5
    return eigenvectors * weights * np.sqrt(eigenvalues.sum() / (weights**2 @ eigenvalues))


@dataclass(frozen=True)
class Network:
    """A network that predicts the leading scores times `whitening`.

    `parameters` holds the weights of each input's two logarithmic warps, and then each layer's
    matrix with its biases as the last row.
    """

    layer_sizes: tuple[int, ...]
    parameters: np.ndarray
    whitening: np.ndarray

    @classmethod
    def initialize_randomly(
        cls, run_count: int, input_count: int, whitening: np.ndarray, rng: np.random.Generator
    ) -> Self:
        """Return an untrained network with linear warps and Gaussian weights."""
        width = _NARROW_WIDTH if run_count < _MIN_RUN_COUNT_FOR_WIDE_LAYERS else _WIDE_WIDTH
        layer_sizes = (input_count, *[width] * _HIDDEN_LAYER_COUNT, len(whitening))
        layers = [
            rng.normal(0, _INITIAL_GAIN / np.sqrt(fan_in + 1), (fan_in + 1) * fan_out)
            for fan_in, fan_out in pairwise(layer_sizes)
        ]
        return cls(layer_sizes, np.concatenate([np.zeros(2 * input_count), *layers]), whitening)

    def _split_parameters(self, parameters: np.ndarray) -> list[np.ndarray]:
        """Return views of the warp weights and of each layer's matrix."""
        shapes = [(2, self.layer_sizes[0])]
        shapes += [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(self.layer_sizes)]
        arrays = []
        offset = 0
        for row_count, column_count in shapes:
            size = row_count * column_count
            arrays.append(parameters[offset : offset + size].reshape(row_count, column_count))
            offset += size
        return arrays

    def fit_scores(
        self, features: np.ndarray, scores: np.ndarray, weight_decay: float, iteration_count: int
    ) -> Self:
        """Return the network after further training on `scores`, whose variances sum to one.

        `features` is the warp basis over (warp, run, input). The loss is computed in single
        precision, which is twice as fast.
        """
        linear, log_distance_from_low, log_distance_from_high = features.astype("f4")
        targets = (scores[:, : self.layer_sizes[-1]] @ self.whitening).astype("f4")
        ones = np.ones(len(targets), "f4")

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            warp_weights, *layers = self._split_parameters(parameters.astype("f4"))
            activations = [
                linear
                + log_distance_from_low * warp_weights[0]
                + log_distance_from_high * warp_weights[1]
            ]
            for layer in layers[:-1]:
                activations.append(np.tanh(activations[-1] @ layer[:-1] + layer[-1]))
            residuals = activations[-1] @ layers[-1][:-1] + layers[-1][-1] - targets
            squared_error = np.einsum("ij,ij->i", residuals, residuals).sum(dtype=float)

            gradient = weight_decay * parameters
            d_warp_weights, *d_layers = self._split_parameters(gradient)
            cotangent = residuals
            for index in reversed(range(len(layers))):
                d_layers[index][:-1] += activations[index].T @ cotangent
                d_layers[index][-1] += ones @ cotangent
                cotangent = cotangent @ layers[index][:-1].T
                if index > 0:
                    cotangent *= 1 - activations[index] * activations[index]
            d_warp_weights += [
                ones @ (cotangent * log_distance_from_low),
                ones @ (cotangent * log_distance_from_high),
            ]

            first_layer = self._split_parameters(parameters)[1][:-1]
            magnitudes = np.sqrt(first_layer**2 + _L1_SMOOTHING)
            d_layers[0][:-1] += weight_decay * _L1_WEIGHT * first_layer / magnitudes
            penalty = 0.5 * parameters @ parameters + _L1_WEIGHT * magnitudes.sum()
            return 0.5 * squared_error + weight_decay * penalty, gradient

        options = {"maxiter": iteration_count, "ftol": 0, "gtol": 0, "maxcor": _HISTORY_LENGTH}
        result = minimize(
            compute_loss_and_gradient, self.parameters, jac=True, method="L-BFGS-B", options=options
        )
        return replace(self, parameters=result.x)

    def build_part(self, ensemble_weight: float) -> Part:
        """Return the network as a part that predicts `ensemble_weight` times the scores."""
        logarithmic_warp_weights, *layers = self._split_parameters(self.parameters)
        layers[-1] = ensemble_weight * layers[-1] @ np.linalg.inv(self.whitening)
        return Part(
            kind=NETWORK,
            first_score=0,
            last_score=self.layer_sizes[-1],
            size=self.layer_sizes[1],
            warp_weights=np.vstack([np.ones(self.layer_sizes[0]), logarithmic_warp_weights]),
            weights=np.concatenate([layer.ravel() for layer in layers]),
        )
