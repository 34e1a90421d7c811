"""JAX arrays on a GPU keep JAX's own sampler."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fastdrop as fd
import fastdrop.jax as fdj

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore", "error:::fastdrop")]


def test_jax_dropout_on_gpu_uses_builtin_sampler():
    key, x = jax.random.key(1), jnp.ones((100, 300))
    assert x.device.platform == "gpu"
    sample_mask = partial(jax.random.bernoulli, p=0.75, shape=x.shape)
    keep_mask = sample_mask(key)
    fdj.enable()
    for transform in (lambda function: function, jax.jit):
        for sharding in (None, jax.typeof(x).sharding):
            assert (transform(partial(sample_mask, out_sharding=sharding))(key) == keep_mask).all()
        y = transform(lambda x: fdj.dropout(key, x, 0.25))(x)
        gradient = transform(jax.grad(lambda x: fdj.dropout(key, x, 0.25).sum()))(x)
        assert y.device == gradient.device == x.device
        np.testing.assert_allclose([y, gradient], [keep_mask / 0.75] * 2, rtol=1e-6)


def test_jax_dropout_on_cpu_of_gpu_host_uses_stream():
    key, x = jax.device_put((jax.random.key(1), jnp.ones(1000)), jax.devices("cpu")[0])
    expected = fd.dropout(np.asarray(x), 0.25, key=1 << 32)
    np.testing.assert_array_equal(fdj.dropout(key, x, 0.25), expected)
