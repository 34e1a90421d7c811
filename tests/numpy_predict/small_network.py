"""A 2-2-2 network with dropout on both layers, which has 16 sub-networks."""

import numpy as np
from scipy.special import softmax

import fastdrop as fd

W1, W2 = np.array([[1.0, -1.5], [-0.5, 2.0]]), np.array([[1.0, -1.0], [-0.5, 0.5]])
X = np.array([1.5, 1.0])


def run_network(x, mode="inverted"):
    hidden = np.maximum(fd.dropout(x, 0.2, mode=mode) @ W1, 0)
    return softmax(fd.dropout(hidden, 0.4, mode=mode) @ W2, axis=-1)
