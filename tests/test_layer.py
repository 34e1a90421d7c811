"""The `Dropout` layer."""

import copy
import pickle

import numpy as np
import pytest
from helpers import assert_same_bits, make_normal

import fastdrop as fd

X = make_normal((8, 50))
COPY_FUNCTIONS = [
    pytest.param(copy.deepcopy, id="deepcopy"),
    pytest.param(lambda value: pickle.loads(pickle.dumps(value)), id="pickle"),
]


def test_layer_matches_functions_with_same_generator():
    options = dict(keep_prob=0.7, mode="alpha", shared_axes=0)
    layer, rng = fd.Dropout(**options, rng=1), np.random.default_rng(1)
    for call in (layer, layer.forward):
        y, mask = fd.dropout_forward(X, **options, rng=rng)
        assert_same_bits(call(X), y)
        assert layer.mask.key == mask.key
        assert_same_bits(layer.backward(X), fd.dropout_backward(X, mask))


def test_layer_in_classic_evaluation_scales_both_passes():
    layer = fd.Dropout(0.25, mode="classic")
    assert layer.eval() is layer
    assert_same_bits(layer(X), X * 0.75)
    assert_same_bits(layer.backward(X), X * 0.75)
    assert layer.train().training


def test_layer_shares_given_generator():
    rng = np.random.default_rng(0)
    assert fd.Dropout(rng=rng).rng is rng


def test_layer_setters_do_not_affect_saved_mask():
    layer = fd.Dropout(0.5)
    y = layer(X)
    layer.keep_prob, layer.rng = 0.1, 5
    assert (layer.p, layer.keep_prob) == (0.9, 0.1)
    assert_same_bits(layer.backward(X), y)
    layer.p = 0.25
    assert_same_bits(layer(X), fd.dropout(X, 0.25, rng=5))
    with pytest.raises(ValueError):
        layer.p = 2
    with pytest.raises(AttributeError):
        layer.mask = None
    assert (layer.p, layer.keep_prob) == (0.25, 0.75)


def test_layer_repr_shows_both_probabilities():
    assert repr(fd.Dropout(keep_prob=0.8)).startswith("Dropout(p=0.2, keep_prob=0.8, ")


def test_layer_backward_releases_saved_mask():
    layer = fd.Dropout()
    layer(X)
    y = layer(X)
    assert_same_bits(layer.backward(X), y)
    assert layer.mask is None
    with pytest.raises(RuntimeError, match="dropout_forward"):
        layer.backward(X)


def test_layer_keeps_saved_mask_after_error():
    layer = fd.Dropout(shared_axes=0)
    y = layer(X)
    with pytest.raises(TypeError):
        layer(np.arange(3))
    with pytest.raises(ValueError, match=r"\(4, 50\).*\(8, 50\)"):
        layer.backward(X[:4])
    with pytest.raises(TypeError):
        layer.backward(X, out=np.zeros(X.shape))
    with pytest.raises(RuntimeError, match="training"):
        layer.eval().backward(X)
    assert_same_bits(layer.train().backward(X), y)


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
def test_layer_copy_continues_mask_sequence_without_saved_mask(copy_function):
    layer = fd.Dropout(keep_prob=0.1, mode="classic", shared_axes=0, rng=3)
    layer(X)
    layer.name = "first"
    layer_copy = copy_function(layer)
    assert (layer_copy.mask, layer_copy.name, layer_copy.keep_prob, repr(layer_copy)) == (
        None,
        "first",
        0.1,
        repr(layer),
    )
    for _ in range(3):
        assert_same_bits(layer_copy(X), layer(X))


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
def test_layers_copied_together_still_share_generator(copy_function):
    rng = np.random.default_rng(0)
    first, second = copy_function([fd.Dropout(rng=rng), fd.Dropout(rng=rng)])
    assert first.rng is second.rng is not rng


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
def test_layer_copies_are_independent_without_rng(copy_function):
    layer = fd.Dropout()
    assert not np.array_equal(copy_function(layer)(X), copy_function(layer)(X))
