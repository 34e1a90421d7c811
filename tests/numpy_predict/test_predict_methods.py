"""The three methods of `fd.predict`: exact, sample and scale."""

from itertools import product

import numpy as np
import pytest
from helpers import assert_same_bits, make_normal
from scipy.special import entr, softmax
from small_network import W1, W2, X, run_network

import fastdrop as fd


def test_predict_exact_equals_explicit_sum():
    weights, outputs = [], []
    for a, b, c, d in product([0, 1], repeat=4):
        weights.append(0.8 ** (a + b) * 0.2 ** (2 - a - b) * 0.6 ** (c + d) * 0.4 ** (2 - c - d))
        outputs.append(softmax(np.maximum(X * [a, b] / 0.8 @ W1, 0) * [c, d] / 0.6 @ W2))
    weights, outputs = np.array(weights), np.array(outputs)
    mean, geometric = weights @ outputs, softmax(weights @ np.log(outputs))
    for average, expected in [("arithmetic", mean), ("geometric", geometric)]:
        result = fd.predict(run_network, X, method="exact", average=average)
        assert result.networks == 16
        np.testing.assert_allclose(result.mean, expected, rtol=1e-13)
        np.testing.assert_allclose(result.var, weights @ (outputs - mean) ** 2, rtol=1e-13)
        np.testing.assert_allclose(result.entropy, entr(mean).sum(), rtol=1e-13)
        information = entr(mean).sum() - weights @ entr(outputs).sum(axis=1)
        np.testing.assert_allclose(result.mutual_information, information, rtol=1e-12)


@pytest.mark.parametrize("samples", [100, 10_000])
def test_predict_sample_converges_to_exact_mean(samples):
    exact = fd.predict(run_network, X, method="exact")
    sampled = fd.predict(run_network, X, samples=samples, rng=0)
    assert sampled.networks == samples
    assert (abs(sampled.mean - exact.mean) < 3 * np.sqrt(exact.var / samples)).all()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (300, 200)])
def test_predict_sample_draws_one_key_per_call(shape):
    def model(x, rng=None):
        return 1e6 + fd.dropout_forward(fd.dropout(x, 0.3, rng=rng), rng=rng)[0]

    x, rng = make_normal(shape, "float64"), np.random.default_rng(1)
    outputs = [model(x, rng) for _ in range(70)]
    result = fd.predict(model, x, samples=70, rng=1)
    np.testing.assert_allclose(result.mean, np.mean(outputs, axis=0), rtol=1e-14)
    np.testing.assert_allclose(result.var, np.var(outputs, axis=0), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("mode", ["inverted", "classic", "unscaled"])
def test_predict_scale_equals_geometric_mean_only_without_hidden_layer(mode):
    weights, x = make_normal((6, 3), "float64"), make_normal((4, 6), "float64", 1)

    def measure_difference(model, x):
        exact = fd.predict(model, x, method="exact", average="geometric", batch_axis=0)
        scaled = fd.predict(model, x, method="scale")
        assert (scaled.networks, scaled.var.max()) == (1, 0)
        return abs(exact.mean - scaled.mean).max()

    assert (
        measure_difference(lambda x: softmax(fd.dropout(x, 0.3, mode=mode) @ weights, axis=-1), x)
        < 1e-12
    )
    assert measure_difference(lambda x: run_network(x, mode), X[None]) > 1e-3


def test_predict_exact_counts_only_random_mask_elements():
    def model(x):
        return fd.dropout(fd.dropout(x, 0), shared_axes=(0, 2)) + fd.dropout(x, 1)

    result = fd.predict(model, np.ones((9, 3, 9)), method="exact", batch_axis=0)
    assert result.networks == 8
    np.testing.assert_allclose([result.mean, result.var], 1)


def test_predict_exact_handles_weight_underflow():
    result = fd.predict(lambda x: fd.dropout(x, 1e-200), np.ones(6), method="exact")
    assert (result.networks, result.mean.tolist()) == (64, [1] * 6)


def test_predict_provides_mask_of_fused_call():
    def model(x):
        y, mask = fd.dropout_forward(x, relu=True, residual=x, training=False)
        assert_same_bits(mask.apply(x) + x, y)
        return y

    np.testing.assert_allclose(fd.predict(model, np.array([-1.0, 2]), method="exact").mean, [-1, 4])


def test_predict_shows_progress(capsys):
    fd.predict(run_network, X, method="exact", progress=True)
    assert "16/16" in capsys.readouterr().err
