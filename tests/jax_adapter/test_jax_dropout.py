"""The values and errors of `fastdrop.jax.dropout`."""

from functools import partial

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DTYPES, MODES, make_normal, make_special_values
from jax_helpers import (
    KEY,
    X,
    assert_bitwise_equal,
    compute_numpy_dropout,
    eager_and_jit,
    key_to_int,
)

import fastdrop as fd
from fastdrop.jax import dropout


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.usefixtures("x64")
def test_dropout_forward_and_backward_equal_numpy(dtype, mode, backend):
    x, grad = make_special_values((3, 50, 21), dtype), make_normal((3, 50, 21), dtype)
    for training, shared_axes in [(True, ()), (True, (0, -1)), (False, ())]:
        options = dict(mode=mode, training=training, shared_axes=shared_axes)
        expected, mask = fd.dropout_forward(x, 0.3, key=key_to_int(KEY), **options)
        y, pullback = jax.vjp(partial(dropout, KEY, p=0.3, **options), x)
        assert_bitwise_equal(y, expected)
        assert_bitwise_equal(pullback(grad)[0], fd.dropout_backward(grad, mask))


@pytest.mark.raw_memory
@eager_and_jit
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (2_500_000,)], ids=str)
@pytest.mark.parametrize("p", [0, 0.1, 1])
def test_dropout_handles_any_size_and_rate(wrap, shape, p):
    x = make_normal(shape)
    assert_bitwise_equal(wrap(partial(dropout, p=p))(KEY, x), compute_numpy_dropout(KEY, x, p))


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_dropout_accepts_typed_and_raw_keys(implementation):
    with jax.default_prng_impl(implementation):
        key = jax.random.split(jax.random.key(2**31 - 5))[1]
        for argument in (key, jax.random.key_data(key), np.asarray(jax.random.key_data(key))):
            assert_bitwise_equal(dropout(argument, X), compute_numpy_dropout(key, X))


def test_dropout_distinguishes_keys_wider_than_128_bits():
    threefry = jax.extend.random.threefry_prng_impl
    repeated_threefry = jax.extend.random.define_prng_impl(
        key_shape=(8,),
        seed=lambda seed: jnp.tile(threefry.seed(seed), 4),
        split=None,
        fold_in=None,
        random_bits=lambda key, bit_width, shape: threefry.random_bits(key[:2], bit_width, shape),
    )
    first, second = (dropout(jax.random.key(seed, impl=repeated_threefry), X) for seed in (1, 2))
    assert np.mean((first == 0) == (second == 0)) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", ["p", "keep_prob"])
@pytest.mark.parametrize(
    "rate", [np.float32(0.3), np.float16(0.3), jnp.bfloat16(0.3), jnp.float8_e4m3fn(0.3), 1]
)
def test_dropout_traced_rate_equals_concrete_rate(name, rate):
    expected = compute_numpy_dropout(KEY, X, **{name: float(rate)})
    apply_dropout = jax.jit(lambda rate, x: dropout(KEY, x, **{name: rate}))
    y, pullback = jax.vjp(partial(apply_dropout, rate), X)
    assert_bitwise_equal(y, expected)
    assert_bitwise_equal(pullback(X)[0], expected)


@pytest.mark.parametrize("training", [True, False])
def test_dropout_invalid_traced_rate_gives_nan(training):
    compute_loss = jax.jit(
        jax.value_and_grad(lambda x, p: dropout(KEY, x, p, training=training).sum())
    )
    for p in (np.nan, -0.1, 1.1):
        assert all(np.isnan(result).all() for result in compute_loss(X, p))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("mode", ["inverted", "alpha"])
def test_dropout_works_under_strict_promotion(dtype, mode):
    x, p = jnp.asarray(X, dtype), jnp.asarray(0.25, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y, pullback = jax.vjp(partial(dropout, KEY, mode=mode), x, p)
        x_grad, p_grad = pullback(x)
    assert_bitwise_equal(y, compute_numpy_dropout(KEY, x, 0.25, mode=mode))
    assert x_grad.dtype == p_grad.dtype == dtype


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, r"\bp .*1\.5", dict(p=1.5)),
        (TypeError, "both p", dict(p=0.5, keep_prob=0.5)),
        (TypeError, r"\bp ", dict(p=jnp.ones(3))),
        (ValueError, "mode .*other", dict(mode="other")),
        (ValueError, "axis 2", dict(shared_axes=2)),
        (TypeError, "int32", dict(x=X.astype("int32"))),
        (ValueError, "single key", dict(key=jax.random.split(KEY))),
    ],
)
def test_dropout_rejects_invalid_arguments_during_tracing(error, message, options):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: dropout(**{"key": KEY, "x": X, **options}))


def test_dropout_rejects_both_traced_rates():
    with pytest.raises(TypeError, match="both p"):
        jax.eval_shape(lambda rate: dropout(KEY, X, rate, keep_prob=rate), 0.5)


def test_numpy_dropout_refers_tracers_to_jax_adapter():
    with pytest.raises(TypeError, match=r"Tracer from jax.*fastdrop\.jax\.dropout"):
        jax.jit(fd.dropout)(X)
