"""`vectorize=True` gives the distribution of a loop, or raises."""

import numpy as np
import pytest
import torch
from predict_helpers import FunctionModule, X, get_state
from stochastic_models import UNVECTORIZABLE_MODELS, VECTORIZABLE_MODELS
from torch import nn

import fastdrop.torch as fdt


@pytest.mark.parametrize("name", VECTORIZABLE_MODELS)
def test_vectorize_variance_matches_builtin_loop(name):
    model = VECTORIZABLE_MODELS[name](0.3)
    with torch.no_grad():  # The copies of X get independent masks, as separate passes do.
        x = X[:1].repeat(640, 1, 1)
        expected = model.train()(x).var(0).mean().item()
    initial_state = get_state(model.eval())
    prediction = fdt.predict(model, X[:1], samples=640, rng=0, vectorize=True, keep_samples=True)
    assert get_state(model) == initial_state
    assert prediction.var.mean() == pytest.approx(expected, rel=0.15)
    # A mask that the samples of one pass share would leave the total variance right.
    assert prediction.samples[1:33].var(0).mean() > 0.4 * expected


@pytest.mark.parametrize("name", UNVECTORIZABLE_MODELS)
def test_vectorize_rejects_unsupported_model(name):
    model = UNVECTORIZABLE_MODELS[name](0.3)
    initial_state = get_state(model)
    with pytest.raises(ValueError, match="pass vectorize=False"):
        fdt.predict(model, X, vectorize=True)
    assert get_state(model) == initial_state


@pytest.mark.parametrize(
    "function",
    [lambda m, x: fdt.dropout(x, key=1), lambda m, x: x + np.random.default_rng().random()],
    ids=["explicit key", "unobservable generator"],
)
def test_vectorize_rejects_draw_that_samples_would_share(function):
    with pytest.raises(ValueError, match="pass vectorize=False"):
        fdt.predict(FunctionModule(function), X, vectorize=True)


@pytest.mark.parametrize("sample_count", [1, 33, 34])
def test_vectorize_is_reproducible_for_any_sample_count(sample_count):
    options = dict(samples=sample_count, vectorize=True, keep_samples=True, rng=0)
    samples = fdt.predict(nn.Dropout(), X, **options).samples
    assert len({sample.tobytes() for sample in samples}) == sample_count
    np.testing.assert_array_equal(fdt.predict(nn.Dropout(), X, **options).samples, samples)
