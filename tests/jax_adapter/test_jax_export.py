"""An export, or a program for another platform, holds JAX's built-in sampler."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MODES
from jax_helpers import KEY, X, builtin_bernoulli, compute_numpy_dropout
from numpy.testing import assert_allclose, assert_array_equal

from fastdrop import reference
from fastdrop.jax import dropout

static_and_symbolic = pytest.mark.parametrize("shape_spec", ["8, 300", "rows, 300"])


def export_function(function, key, shape_spec, **options):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape_spec), X.dtype)
    exported = jax.export.export(jax.jit(function), **options)(key, x)
    assert "@fastdrop" not in exported.mlir_module()
    return exported


@static_and_symbolic
@pytest.mark.usefixtures("sampler")
@pytest.mark.parametrize(
    "p", [0.3, np.linspace(0, 1, 300, dtype="float32")], ids=["scalar", "array"]
)
def test_bernoulli_export_equals_builtin(shape_spec, p):
    def sample_mask(key, x):
        return jax.random.bernoulli(key, p, x.shape, "high")

    exported = export_function(sample_mask, KEY, shape_spec, platforms=["cpu", "cuda"])
    assert_array_equal(exported.call(KEY, X), builtin_bernoulli(KEY, p, X.shape, "high"))


@pytest.mark.usefixtures("sampler")
def test_bernoulli_export_with_symbolic_vmap_equals_builtin():
    def sample_masks(sample, key, x):
        return jax.vmap(lambda key: sample(key, 0.3, (9,)))(jax.random.split(key, x.shape[0]))

    exported = export_function(partial(sample_masks, jax.random.bernoulli), KEY, "rows, 300")
    assert_array_equal(exported.call(KEY, X), sample_masks(builtin_bernoulli, KEY, X))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options", [dict(p=0.25), dict(p=1), dict(p=0.25, training=False)], ids=str
)
def test_dropout_export_equals_reference_with_builtin_mask(mode, options):
    exported = export_function(partial(dropout, mode=mode, **options), KEY, "8, 300")
    mask = np.asarray(builtin_bernoulli(KEY, 1.0 - options["p"], X.shape))
    expected, _ = reference.forward(X, mask, mode=mode, **options)
    assert_allclose(exported.call(KEY, X), expected, atol=1e-6)


@static_and_symbolic
def test_dropout_export_gradient_uses_forward_mask(shape_spec):
    exported = export_function(partial(dropout, p=0.25, shared_axes=1), KEY, shape_spec)
    y, pullback = jax.vjp(partial(exported.call, KEY), jnp.asarray(X))
    assert_allclose(y, X * builtin_bernoulli(KEY, 0.75, (8, 1)) / 0.75, rtol=1e-6)
    assert_allclose(pullback(X)[0], y, rtol=1e-6)


def test_dropout_export_leaves_jitted_function_unchanged():
    jitted = jax.jit(dropout)
    jax.export.export(jitted)(KEY, X)
    assert_array_equal(jitted(KEY, X), compute_numpy_dropout(KEY, X))


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_other_platform_omits_handler(platform):
    def sample(key, x):
        return dropout(key, x), jax.random.bernoulli(key, 0.3, (9,))

    traced = jax.jit(sample).trace(KEY, X)
    assert traced.lower().as_text().count("custom_call @fastdrop") == 2
    assert "@fastdrop" not in traced.lower(lowering_platforms=(platform,)).as_text()
