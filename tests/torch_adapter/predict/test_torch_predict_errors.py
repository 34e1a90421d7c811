"""Models and arguments that `predict` must reject."""

import threading
from importlib.util import find_spec
from itertools import count

import pytest
import torch
from helpers import run_script
from predict_helpers import FunctionModule, X
from stochastic_models import MODELS
from torch import nn
from torch.nn import functional as F
from torch_helpers import ignore_torch_warnings, needs_torchscript

import fastdrop as fd
import fastdrop.torch as fdt


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: nn.Linear(8, 8),
        lambda: torch.sin,
        lambda: torch.export.export(nn.Dropout().eval(), (X,)).module(),
        *(lambda name=name: MODELS[name](0.0) for name in ["Dropout", "attention", "DistilBERT"]),
    ],
)
@pytest.mark.parametrize("function", [fdt.predict, fdt.sample])
def test_predict_raises_without_random_draw(create_model, function):
    with pytest.raises(ValueError, match=r"no random draw.*every dropout rate is 0"):
        function(create_model(), X)


def test_predict_raises_if_layerdrop_draws_at_rate_zero():
    with pytest.raises(ValueError, match=r"All 20 samples are identical.*rate above 0"):
        fdt.predict(FunctionModule(lambda m, x: 0 * x if torch.rand([]) < 0.0 else x), X)


def test_predict_names_pinned_module_that_holds_only_draw():
    def forward(m, x):
        if m.training:
            raise ValueError(f"targets are missing for {F.dropout(x).shape}")
        return x

    with pytest.raises(ValueError, match=r"stayed in evaluation.*'1'"):
        fdt.predict(nn.Sequential(nn.Identity(), FunctionModule(forward)), X)


def test_predict_raises_error_of_model_unchanged():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fdt.predict(nn.Sequential(nn.Dropout(), nn.Linear(3, 3)), X)


@pytest.mark.parametrize("failing_pass", [0, 3])
def test_predict_raises_transient_error(failing_pass):
    pass_indices = count()

    def forward(m, x):
        if next(pass_indices) == failing_pass:
            raise OSError("transient")
        return x + torch.rand(1) * m.training

    with pytest.raises(OSError, match="transient"):
        fdt.predict(FunctionModule(forward), X, samples=2 if failing_pass == 0 else 20)


def raise_device_out_of_memory():
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("allocate", [raise_device_out_of_memory, lambda: torch.empty(2**60)])
def test_predict_raises_out_of_memory_in_training(allocate):
    def forward(m, x):
        if m.training:
            allocate()
        return F.dropout(x)

    with pytest.raises(RuntimeError, match="memory"):
        fdt.predict(FunctionModule(forward), X)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "samples is 0", dict(samples=0)),
        (ValueError, "average is 'median'", dict(average="median")),
        (ValueError, r"class_axis=5.*shape \(4, 6, 8\)", dict(logits=True, class_axis=5)),
        (ValueError, "rng is -1", dict(rng=-1)),
        (ValueError, "modules is empty", dict(modules=[])),
        (TypeError, "instances or their names", dict(modules=nn.Dropout)),
        (ValueError, "'head', which is not part", dict(modules=["head"])),
        (ValueError, "a ReLU, which is not part", dict(modules=[nn.ReLU()])),
    ],
)
def test_predict_rejects_invalid_argument(error, message, options):
    with pytest.raises(error, match=message):
        fdt.predict(nn.Dropout(), X, **options)


def test_predict_rejects_input_that_cannot_be_copied():
    with pytest.raises(TypeError, match=r"own copy of x.*dict"):
        fdt.predict(lambda x: F.dropout(x["x"]), {"x": X, "lock": threading.Lock()})


def test_predict_points_to_sample_for_output_without_arrays():
    with pytest.raises(TypeError, match=r"a str with no array.*fastdrop\.torch\.sample"):
        fdt.predict(lambda x: str(F.dropout(x)), X)


def test_predict_rejects_nested_call():
    layer = nn.Dropout()
    with pytest.raises(RuntimeError, match="inside predict"):
        fdt.predict(lambda x: fdt.predict(layer, x).mean, X)
    assert fdt.predict(layer, X).var.any()


@needs_torchscript
@ignore_torch_warnings
def test_predict_rejects_torchscript_module():
    model = nn.Sequential(nn.Dropout(), torch.jit.trace(nn.Dropout().eval(), X))
    with pytest.raises(ValueError, match="Dropout is a TorchScript module"):
        fdt.predict(model, X)


@pytest.mark.slow
@pytest.mark.before_enable
@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_predict_rejects_keras_model_before_it_changes():
    source = """
        import keras, torch, fastdrop.torch
        layers = [keras.Input((8,)), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        model = keras.Sequential(layers)
        try:
            fastdrop.torch.predict(lambda x: model(x, training=True), torch.ones(4, 8))
        except ValueError as error:
            print("from_samples" in str(error), bool(layers[1].moving_mean.value.any()))
    """
    assert run_script(source, KERAS_BACKEND="torch") == "True False"


def test_numpy_predict_points_to_torch_predict():
    for model in (nn.Dropout(), lambda x: F.dropout(x)):
        with pytest.raises((TypeError, ValueError), match=r"fastdrop\.torch\.predict"):
            fd.predict(model, X)
