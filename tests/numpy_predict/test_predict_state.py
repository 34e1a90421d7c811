"""`fd.predict` changes no layer, input or other thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_bits
from small_network import X

import fastdrop as fd


def test_predict_leaves_layer_unchanged():
    layer = fd.Dropout(rng=0)
    layer(X)
    saved_mask, state = layer.mask, layer.eval().rng.bit_generator.state
    assert fd.predict(layer, np.ones(50), rng=1).var.all()
    assert layer.mask is saved_mask
    assert (layer.training, layer.rng.bit_generator.state) == (False, state)


def test_predict_leaves_dropout_of_other_thread_unchanged():
    x = np.ones(100)
    expected = fd.dropout(x, key=1)

    def model(x):
        with ThreadPoolExecutor() as pool:
            assert_same_bits(pool.submit(fd.dropout, x, key=1).result(), expected)
        return fd.dropout(x, key=1)

    assert_same_bits(fd.predict(model, x, method="scale").mean, x)


def test_predict_restores_state_after_error():
    x = np.ones(100)
    with pytest.raises(ValueError, match="read-only"):
        fd.predict(lambda x: fd.dropout(x, out=x), x)
    assert x.flags.writeable
    assert fd.dropout(x, training=False) is x


@pytest.mark.parametrize("training", [False, True])
def test_layer_backward_in_predict_uses_mask_of_same_pass(training):
    layer = fd.Dropout(rng=0).train(training)
    before = layer(np.ones(7))

    def compute_saliency(x):
        assert layer.mask is None
        return layer(x), layer.backward(x)

    y, gradient = fd.predict(compute_saliency, np.ones(50), keep_samples=True, rng=1)
    assert y.var.all()
    assert_same_bits(gradient.samples, y.samples)
    assert_same_bits(layer.backward(np.ones(7)), before)
