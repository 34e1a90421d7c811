"""The values of `fastdrop.jax.bernoulli`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES
from jax_helpers import KEY, builtin_bernoulli, compute_reference_mask, eager_and_jit, key_to_int
from numpy.testing import assert_array_equal

from fastdrop import reference
from fastdrop.jax import bernoulli

pytestmark = pytest.mark.raw_memory


def make_probabilities(shape, dtype="float32"):
    return np.random.default_rng(0).random(shape).astype(dtype)


@eager_and_jit
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (70, 70)], ids=str)
@pytest.mark.parametrize("p", [0.0, 0.1, 1.0])
def test_bernoulli_scalar_p_equals_reference(wrap, shape, p):
    mask = wrap(partial(bernoulli, p=p, shape=shape))(KEY)
    assert_array_equal(mask, compute_reference_mask(KEY, p, shape), strict=True)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(jnp.float8_e4m3fn)], ids=str)
def test_bernoulli_array_p_equals_reference(dtype, backend):
    p = make_probabilities((9, 250), dtype)
    assert_array_equal(bernoulli(KEY, p), compute_reference_mask(KEY, p, p.shape), strict=True)


@pytest.mark.parametrize("p_shape", [(1,), (50,), (7, 1), (3, 1, 50), (0, 1, 1)], ids=str)
def test_bernoulli_broadcasts_array_p(p_shape):
    p, shape = make_probabilities(p_shape), np.broadcast_shapes(p_shape, (1, 7, 50))
    assert_array_equal(bernoulli(KEY, p, shape), compute_reference_mask(KEY, p, shape), strict=True)


@pytest.mark.parametrize("p", [np.nan, -np.inf, -0.1, -0.0, 1.1, np.inf])
def test_bernoulli_invalid_p_equals_builtin(p):
    for argument in (p, jnp.float32(p), jnp.full(99, p)):
        assert_array_equal(bernoulli(KEY, argument, (99,)), builtin_bernoulli(KEY, argument, (99,)))


@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("p_shape", [(), (20,)], ids=str)
def test_bernoulli_under_vmap_equals_loop(in_axes, p_shape):
    batches = jax.random.split(KEY, 5), make_probabilities((5, *p_shape))
    arguments = [
        batch if axis == 0 else batch[0] for batch, axis in zip(batches, in_axes, strict=True)
    ]
    masks = jax.vmap(partial(bernoulli, shape=(3, 20)), in_axes)(*arguments)
    for index, mask in enumerate(masks):
        key, p = (
            batch[index if axis == 0 else 0] for batch, axis in zip(batches, in_axes, strict=True)
        )
        assert_array_equal(mask, compute_reference_mask(key, p, (3, 20)))


def test_bernoulli_does_not_round_python_float():
    """The two probabilities round to one float32, and lie on both sides of the first uniform."""
    boundary = 1 - float(reference.uniforms(key_to_int(KEY), 1)[0]) / 2**64
    below, above = boundary - 1e-12, boundary + 1e-12
    assert np.float32(below) == np.float32(above)
    assert not bernoulli(KEY, below)
    assert bernoulli(KEY, above)
