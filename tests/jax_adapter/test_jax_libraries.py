"""Unmodified Flax, Equinox and Keras models, after `enable()`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from jax_helpers import KEY, compute_reference_mask, create_mesh
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.filterwarnings("ignore")

# Imported during collection, so that Flax binds the built-in sampler before any `enable()`.
nnx = pytest.importorskip("flax.nnx")

X = np.ones((16, 8), "float32")


# Each builder returns `apply(parameters, x)`, the parameters, and the key of its dropout.
def build_linen_model():
    linen = pytest.importorskip("flax.linen")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dropout(0.25, deterministic=False)(linen.Dense(64)(x), rng=KEY)

    model = Model()
    return model.apply, model.init(KEY, X), KEY


def build_nnx_model():
    graph, parameters = nnx.split(nnx.Linear(8, 64, rngs=nnx.Rngs(0)))

    def apply(state, x):
        return nnx.Dropout(0.25, deterministic=False)(nnx.merge(graph, state)(x), rngs=KEY)

    return apply, parameters, KEY


def build_equinox_model():
    equinox = pytest.importorskip("equinox")

    def apply(linear, x):
        return equinox.nn.Dropout(0.25)(jax.vmap(linear)(x), key=KEY)

    return apply, equinox.nn.Linear(8, 64, key=KEY), KEY


def build_keras_model():
    keras = pytest.importorskip("keras")
    layers = [keras.Input((8,)), keras.layers.Dense(64), keras.layers.Dropout(0.25, seed=5)]
    model = keras.Sequential(layers)
    state = [variable.value for variable in model.non_trainable_variables]

    def apply(parameters, x):
        return model.stateless_call(parameters, state, x, training=True)[0]

    return apply, [variable.value for variable in model.trainable_variables], state[0]


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize(
    "build_model", [build_linen_model, build_nnx_model, build_equinox_model, build_keras_model]
)
def test_training_step_uses_fastdrop_mask(build_model):
    apply, parameters, key = build_model()

    def compute_loss(parameters):
        y = apply(parameters, jnp.asarray(X))
        return y.sum(), y

    grads, y = jax.jit(jax.grad(compute_loss, has_aux=True))(parameters)
    mask = compute_reference_mask(key, 0.75, (16, 64))
    assert_array_equal(y != 0, mask)
    (bias_grad,) = [leaf for leaf in jax.tree.leaves(grads) if leaf.shape == (64,)]
    assert_allclose(bias_grad, mask.sum(0) / 0.75, rtol=1e-5)


@pytest.mark.usefixtures("sampler")
def test_linen_dropout_under_vmap_keeps_explicit_sharding():
    layer = pytest.importorskip("flax.linen").Dropout(0.25, deterministic=False)
    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        keys, x = jax.device_put((jax.random.split(KEY, len(X)), X), PartitionSpec("a"))
        y = jax.jit(jax.vmap(lambda key, x: layer.apply({}, x, rng=key)))(keys, x)
    assert y.sharding.is_equivalent_to(x.sharding, x.ndim)


def test_enable_reaches_nnx_rngs_imported_earlier(request):
    expected = compute_reference_mask(nnx.Rngs(0)(), 0.3, (99,))
    assert not np.array_equal(nnx.Rngs(0).bernoulli(0.3, (99,)), expected)
    request.getfixturevalue("enabled")
    assert_array_equal(nnx.Rngs(0).bernoulli(0.3, (99,)), expected)
    assert_array_equal(nnx.Rngs(0).default.bernoulli(p=0.3, shape=(99,)), expected)
