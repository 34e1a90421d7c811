"""`fastdrop.jax.dropout` under differentiation, `vmap` and `scan`."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_normal
from jax_helpers import KEY, X, assert_bitwise_equal, compute_numpy_dropout, key_to_int
from numpy.testing import assert_allclose

import fastdrop as fd
from fastdrop.jax import dropout
from fastdrop.reference import SELU_SATURATION

KEY_BATCH_BITS = 1024  # MAX_KEY_BATCH_MASK_BITS in src_c/xla/handler.c.


def apply_inverted_formula(mask, x, p):
    return x * mask / (1 - p)


def apply_alpha_formula(mask, x, p):
    centered = jnp.where(mask, x, SELU_SATURATION) - SELU_SATURATION * p
    return centered / jnp.sqrt((1 - p) * (1 + p * SELU_SATURATION**2))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("mode", "apply_formula"),
    [("inverted", apply_inverted_formula), ("alpha", apply_alpha_formula)],
    ids=["inverted", "alpha"],
)
@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        jax.hessian,
        lambda function: jax.grad(jax.checkpoint(function)),
        lambda function: lambda point: jax.jvp(function, (point,), (point,))[1],
        lambda function: jax.jacrev(jax.jacrev(jax.jit(function))),
    ],
    ids=["grad", "hessian", "checkpoint", "jvp", "jacrev_twice"],
)
def test_dropout_derivatives_in_x_and_p_equal_formula(transform, mode, apply_formula):
    x, scale_and_p = X.astype(float), jnp.array([0.7, 0.25])

    def differentiate(function):
        derivative = transform(lambda point: jnp.sin(function(x * point[0], point[1])).sum())
        return jax.jit(derivative)(scale_and_p)

    mask = compute_numpy_dropout(KEY, x, 0.25) != 0
    expected = differentiate(partial(apply_formula, mask))
    assert_allclose(differentiate(partial(dropout, KEY, mode=mode)), expected)


@pytest.mark.usefixtures("x64")
def test_dropout_derivative_in_p_under_vmap_equals_loop():
    keys, rates, x = jax.random.split(KEY, 3), jnp.array([0.1, 0.5, 0.7]), X.astype(float)
    actual = jax.grad(lambda rates: jax.vmap(dropout, (0, None, 0))(keys, x, rates).sum())(rates)
    expected = [
        compute_numpy_dropout(key, x, p).sum() / (1 - p)
        for key, p in zip(keys, rates.tolist(), strict=True)
    ]
    assert_allclose(actual, expected)


@pytest.mark.parametrize("options", [{}, dict(mode="classic"), dict(shared_axes=0)], ids=str)
def test_dropout_linear_transpose_equals_backward(options):
    (actual,) = jax.linear_transpose(partial(dropout, KEY, p=0.3, **options), X)(X)
    _, mask = fd.dropout_forward(X, 0.3, key=key_to_int(KEY), **options)
    assert_bitwise_equal(actual, fd.dropout_backward(X, mask))


def test_dropout_under_scan_equals_loop():
    keys = jax.random.split(KEY, 3)
    y, pullback = jax.vjp(
        lambda x: jax.lax.scan(lambda x, key: (dropout(key, x), None), x, keys)[0], X
    )
    expected = X
    for key in keys:
        expected = compute_numpy_dropout(key, expected)
    assert_bitwise_equal(y, expected)
    assert_bitwise_equal(pullback(X)[0], expected)


@pytest.mark.raw_memory
@pytest.mark.parametrize(
    "in_axes", [axes for axes in product([0, None], repeat=3) if 0 in axes], ids=str
)
@pytest.mark.parametrize(
    "shape", [(), (5, 41), (KEY_BATCH_BITS,), (3, KEY_BATCH_BITS // 3 + 1)], ids=str
)
def test_dropout_under_vmap_equals_loop(in_axes, shape, backend):
    batch_size = 70
    batches = (
        np.asarray(jax.random.key_data(jax.random.split(KEY, batch_size))),
        make_normal((batch_size, *shape)),
        np.linspace(0.1, 0.9, batch_size, dtype="float32"),
    )

    def select_arguments(index):
        return [
            batch[index if axis == 0 else 0] for batch, axis in zip(batches, in_axes, strict=True)
        ]

    expected = [
        fd.dropout(x, p, key=int(key.view("uint64")[0]))
        for key, x, p in map(select_arguments, range(batch_size))
    ]
    y, x_grad = jax.vmap(compute_output_and_gradient, in_axes)(*select_arguments(slice(None)))
    assert_bitwise_equal(y, expected)
    assert_bitwise_equal(x_grad, expected)


@jax.jit
def compute_output_and_gradient(key, x, p):
    y, pullback = jax.vjp(lambda x: dropout(key, x, p), x)
    return y, pullback(x)[0]


def test_dropout_under_vmap_is_one_custom_call():
    program = jax.jit(jax.vmap(dropout)).lower(jax.random.split(KEY, len(X)), X).as_text()
    assert program.count("custom_call @fastdrop") == 1
    assert "while" not in program


def test_dropout_gradient_of_vmap_sums_over_keys():
    keys, ones = jax.random.split(KEY, (2, 3)), np.ones_like(X)
    sample = jax.vmap(jax.vmap(dropout, (0, None)), (1, None))
    expected = sum(compute_numpy_dropout(key, ones) for key in keys.ravel())
    assert_bitwise_equal(jax.grad(lambda x: sample(keys, x).sum())(X), expected)


@pytest.mark.raw_memory
def test_dropout_under_nested_vmaps_equals_loop():
    keys, batch = jax.random.split(KEY, (2, 3)), make_normal((4, 6, 5))
    map_over_inputs = jax.vmap(partial(dropout, shared_axes=0), (None, 0))
    actual = jax.vmap(jax.vmap(map_over_inputs, (0, None)), (0, None))(keys, batch)
    expected = [
        [[compute_numpy_dropout(key, x, shared_axes=0) for x in batch] for key in row]
        for row in keys
    ]
    assert_bitwise_equal(actual, expected)


def test_dropout_under_vmap_over_last_axis_equals_loop():
    keys = jax.random.split(KEY, len(X))
    expected = [compute_numpy_dropout(key, x) for key, x in zip(keys, X, strict=True)]
    assert_bitwise_equal(jax.vmap(dropout, (0, 1))(keys, X.T), expected)


def test_dropout_under_empty_vmap_is_empty():
    assert jax.vmap(dropout, (0, None))(jax.random.split(KEY, 0), X).shape == (0, *X.shape)


def test_dropout_without_jit_equals_numpy():
    with jax.disable_jit():
        y, pullback = jax.vjp(partial(dropout, KEY), X)
        assert_bitwise_equal(y, compute_numpy_dropout(KEY, X))
        assert_bitwise_equal(pullback(X)[0], y)


def test_dropout_consumes_key_once():
    def apply_twice(first_key, second_key, x):
        return dropout(second_key, dropout(first_key, x)).sum()

    with jax.debug_key_reuse(True):
        jax.jit(jax.grad(apply_twice, 2))(jax.random.key(0), jax.random.key(1), X)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: apply_twice(key, key, X))(jax.random.key(0))
