"""The statistics in a `Prediction`, and the structure of the result."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import BFLOAT16, make_normal, measure_peak_bytes
from scipy.special import entr, expit, logit, softmax
from small_network import X, run_network

import fastdrop as fd


def test_predict_accepts_reused_output_buffer():
    out = np.empty(2)
    result = fd.predict(lambda x: fd.dropout(x, out=out), X, method="exact")
    np.testing.assert_allclose([result.mean, result.var], [X, X**2])


@pytest.mark.parametrize("rows", [10, 10_000])
def test_predict_memory_is_independent_of_sample_count(rows):
    x = np.ones((rows, 2))
    few_samples, many_samples = (
        measure_peak_bytes(lambda n=n: fd.predict(run_network, x, samples=n)) for n in (40, 200)
    )
    assert many_samples < 1.1 * few_samples + 5000


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float16"), BFLOAT16], ids=str)
def test_statistics_of_saturated_softmax_are_finite(dtype):
    def model(x):
        return softmax(1000 * (fd.dropout(x, 0.25) - 0.5) * np.float32([1, -1])).astype(dtype)

    result = fd.predict(model, np.ones(1, "float32"), method="exact")
    np.testing.assert_allclose([result.mean, result.var], [[0.75, 0.25], [0.1875, 0.1875]])
    np.testing.assert_allclose(
        [result.entropy, result.mutual_information], entr([0.75, 0.25]).sum()
    )
    floor = 2.0**-14 if dtype == "float16" else 2.0**-126
    geometric = fd.predict(model, np.ones(1, "float32"), method="exact", average="geometric").mean
    np.testing.assert_allclose(geometric, softmax(np.log(floor) * np.array([0.25, 0.75])))


def test_statistics_of_float16_do_not_overflow():
    x = np.full(3, 30_000, "float16")
    result = fd.predict(fd.dropout, x, method="exact")
    assert result.mean.dtype == result.var.dtype == np.float64
    np.testing.assert_allclose([result.mean, result.var], [[3e4] * 3, [9e8] * 3])


def test_predict_keeps_output_structure():
    Pair = namedtuple("Pair", "twice absent")

    def model(x):
        y = fd.dropout(x)
        return {"pair": Pair(2 * y, None), "nested": (y.sum(), {"list": [y, -y]})}

    result = fd.predict(model, X, method="exact")
    assert (list(result), result["pair"].absent) == (["pair", "nested"], None)
    np.testing.assert_allclose(result["pair"].twice.mean, 2 * X)
    np.testing.assert_allclose(result["nested"][0].var, (X * X).sum())
    np.testing.assert_allclose(result["nested"][1]["list"].mean, [X, -X])


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 30_000), (30_000, 3, 2), (0, 3, 2), (2, 3, 0)])
@pytest.mark.parametrize("class_axis", [1, -2, None])
@pytest.mark.parametrize("average", ["arithmetic", "geometric"])
def test_statistics_match_samples_for_any_class_axis(shape, class_axis, average):
    def model(x):
        y = fd.dropout(x)
        return expit(y) if class_axis is None else np.exp(y) / np.exp(y).sum(1, keepdims=True)

    def compute_entropy(p):
        return entr(p) + entr(1 - p) if class_axis is None else entr(p).sum(-2)

    options = dict(class_axis=class_axis, average=average, keep_samples=True, samples=5)
    result = fd.predict(model, make_normal(shape), **options)
    assert (result.samples.shape, result.samples.dtype) == ((5, *shape), np.float32)
    samples = result.samples.astype(float)
    mean = expected = samples.mean(0)
    if average == "geometric" and class_axis is None:
        expected = expit(logit(samples).mean(0))
    elif average == "geometric":
        expected = softmax(np.log(samples).mean(0), 1) if samples.size else mean
    information = compute_entropy(mean) - compute_entropy(samples).mean(0)
    np.testing.assert_allclose(result.mean, expected, atol=1e-12)
    np.testing.assert_allclose(result.var, samples.var(0), atol=1e-12)
    np.testing.assert_allclose(result.entropy, compute_entropy(mean), atol=1e-12)
    np.testing.assert_allclose(result.mutual_information, information, atol=1e-12)


@pytest.mark.parametrize("shape", [(2_000_000,), (200_000, 10)])
def test_predict_memory_is_bounded_for_large_output(shape):
    x = np.full(shape, 0.1, "float32")
    assert (
        measure_peak_bytes(lambda: fd.predict(lambda x: fd.dropout(x, 0), x, samples=3))
        < 5.6 * x.nbytes
    )


def test_predict_traverses_dataclass_output():
    @dataclass(frozen=True)
    class Output:
        values: np.ndarray
        absent: None = None

    result = fd.predict(lambda x: Output(fd.dropout(x)), X, method="exact")
    assert (type(result), result.absent) == (Output, None)
    np.testing.assert_allclose(result.values.mean, X)


@pytest.mark.parametrize("class_axis", [0, -1, None])
@pytest.mark.parametrize("average", ["arithmetic", "geometric"])
@pytest.mark.parametrize("scale", [1, 1000])
def test_predict_with_logits_equals_activation_in_model(class_axis, average, scale):
    def compute_probabilities(x):
        return expit(fd.dropout(x)) if class_axis is None else softmax(fd.dropout(x), class_axis)

    x = scale * make_normal((3, 5), "float64")
    options = dict(class_axis=class_axis, average=average, keep_samples=True, rng=0)
    actual = fd.predict(fd.dropout, x, logits=True, **options)
    expected = fd.predict(compute_probabilities, x, **options)
    for name in ["mean", "var", "entropy", "mutual_information", "samples"]:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16, np.dtype("int8")], ids=str)
def test_from_samples_converts_narrow_logits_without_modifying_them(dtype):
    logits = np.array([[100, 90], [-3, 4]], dtype)
    result = fd.Prediction.from_samples(logits, logits=True)
    np.testing.assert_allclose(result.mean, softmax(logits.astype(float), -1).mean(0), rtol=1e-6)
    assert logits.tolist() == [[100, 90], [-3, 4]]


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, iter])
@pytest.mark.parametrize("average", ["arithmetic", "geometric"])
def test_from_samples_equals_predict(convert, average):
    options = dict(class_axis=0, average=average)
    x = make_normal((3, 5), "float64")
    expected = fd.predict(fd.dropout, x, logits=True, keep_samples=True, samples=40, **options)
    actual = fd.Prediction.from_samples(convert(expected.samples), **options)
    assert (actual.networks, actual.samples) == (40, None)
    for name in ["mean", "var", "entropy", "mutual_information"]:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
