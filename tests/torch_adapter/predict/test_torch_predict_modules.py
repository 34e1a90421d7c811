"""The `modules` argument, and `find_stochastic_modules`."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from predict_helpers import FunctionModule, X, get_state
from stochastic_models import MODELS, Block, create_bart
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt


class Branches(nn.Module):
    """Returns one output for each kind of draw."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Dropout()
        self.noise = Block(0.5)
        self.head = nn.Sequential(OrderedDict(disabled=nn.Dropout(0.0), dropout=nn.Dropout()))
        self.always_on = FunctionModule(lambda m, x: F.dropout(x))
        self.guard = MODELS["guarded layer"](0.5)

    def forward(self, x):
        outputs = {name: getattr(self, name)(x) for name in ["head", "noise", "always_on", "guard"]}
        return outputs | {"root": x + torch.randn_like(x) if self.training else x}


def get_sampled_outputs(model, modules):
    predictions = fdt.predict(model, X, modules=modules, rng=0)
    return [name for name, prediction in predictions.items() if prediction.var.any()]


def test_find_stochastic_modules_lists_drawing_modules_in_call_order():
    model = Branches().eval()
    initial_state = get_state(model)
    modules = fdt.find_stochastic_modules(model, X)
    assert get_state(model) == initial_state
    assert list(modules) == ["", "head.dropout", "noise", "always_on", "guard.dropout"]
    assert all(model.get_submodule(name) is module for name, module in modules.items())
    assert fdt.find_stochastic_modules(lambda x: model(x), X) == modules
    assert fdt.find_stochastic_modules(lambda x: model.forward(x), X) == modules


def test_find_stochastic_modules_is_empty_without_draws():
    assert fdt.find_stochastic_modules(MODELS["DistilBERT"](0.0), X) == {}


def test_find_stochastic_modules_includes_layers_that_layerdrop_skips():
    names = list(fdt.find_stochastic_modules(create_bart(0.5, dropout=0.1), X))
    assert names == ["encoder", *(f"encoder.layers.{index}" for index in range(3))]


def test_find_stochastic_modules_names_several_roots():
    first, second = nn.Dropout(), nn.Sequential(nn.Identity(), nn.Dropout())
    modules = fdt.find_stochastic_modules(lambda x: second(first(x)), X)
    assert modules == {"Dropout#1": first, "1": second[1]}
    outputs = fdt.predict(lambda x: (first(x), second(x)), X, modules="Dropout#1")
    assert [output.var.any() for output in outputs] == [True, False]


def test_find_stochastic_modules_attributes_temporary_module_to_caller():
    model = nn.Sequential(MODELS["temporary layer"](0.5), nn.Dropout())
    assert list(fdt.find_stochastic_modules(model, X)) == ["0", "1"]


def test_find_stochastic_modules_rejects_unobservable_generator():
    model = FunctionModule(lambda m, x: x + np.random.default_rng().random() * m.training)
    with pytest.raises(ValueError, match="cannot be observed"):
        fdt.find_stochastic_modules(model, X)


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ("head", ["head"]),
        (["head.dropout", "noise"], ["head", "noise"]),
        (["always_on", "unused"], ["always_on"]),
        (["guard.dropout"], ["guard"]),
        ([""], ["head", "noise", "always_on", "guard", "root"]),
    ],
)
def test_predict_samples_only_listed_modules(modules, expected):
    model = Branches()
    initial_state = get_state(model)
    assert get_sampled_outputs(model, modules) == expected
    assert get_sampled_outputs(lambda x: model(x), modules) == expected
    assert get_state(model) == initial_state


def test_predict_accepts_module_instances_and_mapping():
    model = Branches()
    assert get_sampled_outputs(model, model.head) == ["head"]
    assert get_sampled_outputs(model, iter([model.noise])) == ["noise"]
    assert get_sampled_outputs(model, {"noise": model.noise}) == ["noise"]


def test_predict_excludes_temporary_module_with_its_caller():
    model = nn.Sequential(MODELS["temporary layer"](0.5), nn.Dropout(1e-12))
    np.testing.assert_allclose(fdt.predict(model, X, modules="1").mean, X)
    assert fdt.predict(model, X, modules="0").var.all()


def test_predict_scales_excluded_classic_dropout():
    model = nn.Sequential(fdt.Dropout(0.25, mode="classic"), nn.Dropout(1e-12))
    np.testing.assert_allclose(fdt.predict(model, X, modules="1").mean, 0.75 * X, rtol=1e-6)


def test_predict_raises_if_listed_modules_do_not_draw():
    with pytest.raises(ValueError, match="`modules` made no random draw"):
        fdt.predict(Branches(), X, modules="head.disabled")


def test_predict_raises_if_excluded_noise_guards_listed_module():
    model = FunctionModule(
        lambda m, x: m.dropout(x + torch.rand(1)) if m.training else x, dropout=nn.Dropout()
    )
    with pytest.raises(ValueError, match="'dropout', which runs only if an excluded module"):
        fdt.predict(model, X, modules="dropout")
