"""Expected values from the NumPy API, for JAX keys."""

import jax
import numpy as np
import pytest
from helpers import assert_same_bits, make_normal

import fastdrop as fd

KEY = jax.random.split(jax.random.key(7))[1]
X = make_normal((8, 300))
builtin_bernoulli = jax.random.bernoulli

eager_and_jit = pytest.mark.parametrize(
    "wrap", [lambda function: function, jax.jit], ids=["eager", "jit"]
)


def key_to_int(key):
    """Return the stream's key for a JAX key."""
    words = np.asarray(jax.random.key_data(key)).ravel()
    return sum(int(word) << 32 * index for index, word in enumerate(words))


def compute_numpy_dropout(key, x, *arguments, **options):
    return fd.dropout(np.asarray(x), *arguments, key=key_to_int(key), **options)


def compute_reference_mask(key, keep_prob, shape):
    """Return the stream's mask for a scalar or an array of keep probabilities."""
    return fd.reference.bernoulli(key_to_int(key), np.asarray(keep_prob), shape)


def assert_bitwise_equal(actual, expected):
    assert_same_bits(np.asarray(actual), np.asarray(expected))


def create_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2)
