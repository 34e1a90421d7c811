"""A small NumPy network with dropout on its input and hidden layers."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

import fastdrop as fd

MOMENTUM = 0.9


class MLP:
    """Each layer is dropout, a linear map and ReLU. The last layer has softmax instead of ReLU."""

    def __init__(
        self, widths: Sequence[int], dropouts: Sequence[fd.Dropout], rng: np.random.Generator
    ) -> None:
        self.dropouts = dropouts
        self.weights = [
            rng.standard_normal((fan_in, fan_out), dtype="float32") * (2 / fan_in) ** 0.5
            for fan_in, fan_out in pairwise(widths)
        ]
        self.biases = [np.zeros(width, "float32") for width in widths[1:]]
        self.velocities = [np.zeros_like(parameter) for parameter in self.weights + self.biases]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return class probabilities, and save the input of each linear map for `train_step`."""
        self.linear_inputs = []
        for dropout, weight, bias in zip(self.dropouts, self.weights, self.biases, strict=True):
            self.linear_inputs.append(dropout(np.maximum(x, 0) if self.linear_inputs else x))
            x = self.linear_inputs[-1] @ weight + bias
        exponentials = np.exp(x - x.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def train_step(self, x: np.ndarray, labels: np.ndarray, learning_rate: float) -> None:
        """Take one step of momentum SGD on the mean log-loss."""
        grad = self(x)
        grad[np.arange(len(x)), labels] -= 1
        grad /= len(x)
        weight_grads, bias_grads = [], []
        for layer in reversed(range(len(self.weights))):
            weight_grads.insert(0, self.linear_inputs[layer].T @ grad)
            bias_grads.insert(0, grad.sum(axis=0))
            if layer:
                grad = self.dropouts[layer].backward(grad @ self.weights[layer].T)
                grad *= self.linear_inputs[layer] > 0  # The gradient of ReLU.
        parameters, grads = self.weights + self.biases, weight_grads + bias_grads
        for parameter, velocity, grad in zip(parameters, self.velocities, grads, strict=True):
            velocity *= MOMENTUM
            velocity += grad
            parameter -= learning_rate * velocity
