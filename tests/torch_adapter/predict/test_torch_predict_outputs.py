"""The types and structures that a model may return, and `sample`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import measure_peak_resident_bytes, measures_memory
from predict_helpers import FunctionModule, X
from stochastic_models import MODELS
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt


def create_language_model():
    import transformers

    sizes = dict(n_embd=8, n_head=2, n_layer=1, vocab_size=9, initializer_range=0.5)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=None, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("vectorize", [False, True])
def test_predict_keeps_model_output_class(vectorize):
    model = create_language_model()
    tokens = {"input_ids": torch.tensor([[1, 2, 3]]), "output_hidden_states": True}
    prediction = fdt.predict(lambda inputs: model(**inputs), tokens, vectorize=vectorize)
    output = model(**tokens)
    assert type(prediction) is type(output)
    assert len(prediction.hidden_states) == len(output.hidden_states) == 2
    assert prediction.logits.var.shape == (1, 3, 9)
    assert prediction.hidden_states[-1].var.all()
    assert prediction.past_key_values is None


@pytest.mark.parametrize("vectorize", [False, True])
def test_predict_traverses_dataclasses_and_lists(vectorize):
    @dataclass(frozen=True, slots=True)
    class Output:
        stacked: list
        ragged: list
        maximum: tuple
        label: str

    def forward(x):
        y = F.dropout(x)
        return Output([y, -y], [{"rows": y[:1]}, y], y.max(-1), "text")

    result = fdt.predict(forward, X, vectorize=vectorize)
    assert (type(result), result.label) == (Output, None)
    mean = result.ragged[1].mean
    np.testing.assert_allclose(result.stacked.mean, [mean, -mean])
    np.testing.assert_allclose(result.ragged[0]["rows"].mean, mean[:1])
    assert result.maximum.values.mean.shape == result.maximum.indices.var.shape == (4, 6)


def test_predict_converts_python_and_numpy_numbers():
    def forward(x):
        y = F.dropout(x.double()) / 3
        return y, y.numpy(), y.tolist(), y[0, 0, 0].item()

    tensor, array, nested_list, scalar = fdt.predict(forward, X)
    np.testing.assert_array_equal([array.mean, nested_list.mean], [tensor.mean] * 2)
    np.testing.assert_allclose(scalar.mean, tensor.mean[0, 0, 0], rtol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_predict_computes_entropies_in_half_precision(dtype):
    model = nn.Sequential(nn.Dropout(), nn.Softmax(1))
    prediction = fdt.predict(model, X.to(dtype), class_axis=1, average="geometric")
    assert (prediction.mutual_information > 0).all()
    assert prediction.entropy.shape == (4, 8)


@pytest.mark.parametrize(("class_axis", "activation"), [(1, nn.Softmax(1)), (None, nn.Sigmoid())])
def test_predict_with_logits_equals_activation_in_model(class_axis, activation):
    model, options = MODELS["Dropout"](0.3), dict(class_axis=class_axis, rng=0)
    actual = fdt.predict(model, X, logits=True, **options)
    expected = fdt.predict(nn.Sequential(model, activation), X, **options)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=1e-6)
    np.testing.assert_allclose(actual.mutual_information, expected.mutual_information, atol=1e-6)


def test_sample_returns_samples_of_predict():
    model = MODELS["TransformerEncoder"](0.3)
    outputs = fdt.sample(model, X, samples=5, rng=0)
    expected = fdt.predict(model, X, samples=5, rng=0, keep_samples=True).samples
    np.testing.assert_array_equal(torch.stack(outputs), expected)


def test_sample_varies_greedy_generation():
    model = create_language_model()

    def generate_text(tokens):
        return str(model.generate(tokens, max_new_tokens=4, do_sample=False).tolist())

    tokens = torch.tensor([[1, 2, 3]])
    texts = fdt.sample(generate_text, tokens, samples=8, rng=0)
    assert len(texts) == 8
    assert len(set(texts)) > 1
    assert fdt.sample(generate_text, tokens, samples=8, rng=0) == texts
    assert generate_text(tokens) == generate_text(tokens)


@measures_memory
@pytest.mark.parametrize(
    "create_layers",
    [lambda: [nn.Linear(8, 200_000)], lambda: [nn.Upsample(scale_factor=2) for _ in range(15)]],
    ids=["one wide layer", "growing layers"],
)
def test_predict_holds_activations_of_one_sample(create_layers):
    model = nn.Sequential(nn.Dropout(), *create_layers(), nn.AdaptiveAvgPool1d(1))
    fdt.predict(model, X, samples=2)
    assert measure_peak_resident_bytes(lambda: fdt.predict(model, X, samples=8)) < 80e6


@measures_memory
def test_predict_attention_memory_is_linear():
    model = MODELS["attention"](0.1)
    fdt.predict(model, X, samples=2)
    x = torch.randn(1, 4, 2048, 8)  # The attention weights alone would take 67 MB.
    assert measure_peak_resident_bytes(lambda: fdt.predict(model, x, samples=2)) < 30e6


@measures_memory
def test_predict_does_not_copy_parameters():
    model = FunctionModule(lambda m, x: F.dropout(x), weight=nn.Parameter(torch.ones(20_000_000)))
    assert measure_peak_resident_bytes(lambda: fdt.predict(model, X)) < 20e6
