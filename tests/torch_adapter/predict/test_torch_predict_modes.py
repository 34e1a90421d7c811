"""Every draw of training mode is sampled, and all else runs as in evaluation."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
from predict_helpers import (
    FunctionModule,
    X,
    assert_equals_training_loop,
    compute_evaluation_output,
    get_state,
)
from stochastic_models import MODELS, Block, DropPath, create_bart, create_patch_dropout
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt
from fastdrop.torch._predict.handlers import MIN_KERNEL_ELEMENTS

TINY_P = 1e-12


@pytest.mark.parametrize("name", MODELS)
def test_predict_equals_training_loop(name):
    assert_equals_training_loop(MODELS[name](0.3).eval())


@pytest.mark.parametrize(
    "create_layer",
    [create_bart, create_patch_dropout, Block]
    + [MODELS[name] for name in ["edge dropout", "Gaussian dropout", "masked_fill", "attention"]],
)
def test_predict_variance_with_second_dropout_matches_builtin_loop(create_layer):
    model = nn.Sequential(create_layer(0.3), nn.Dropout(0.01))
    assert_equals_training_loop(model.eval())
    with torch.no_grad():
        expected = torch.stack([model.train()(X) for _ in range(300)]).var(0).mean()
    prediction = fdt.predict(model.eval(), X, samples=300, rng=0)
    assert prediction.networks == 300
    assert prediction.var.mean() == pytest.approx(expected.item(), rel=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_predict_with_tiny_rate_equals_evaluation(name):
    model = MODELS[name](TINY_P).train()
    initial_state = get_state(model)
    prediction = fdt.predict(model, X, samples=3, rng=0)
    assert get_state(model) == initial_state
    np.testing.assert_allclose(prediction.mean, compute_evaluation_output(model), atol=1e-4)


def add_offset_in_training(m, x):
    return m.dropout(x) + (1 if m.training else 0)


def add_offset_beside_dropout_call(m, x):
    return F.dropout(x, TINY_P, m.training) + (1 if m.training else 0)


def add_offset_beside_zero_rate(m, x):
    return m.dropout(F.dropout(x, 0.0, m.training)) + (1 if m.training else 0)


def add_offset_around_drop_path(m, x):
    return m.dropout(m.drop_path(x)) + (1 if m.training else 0)


def write_parameters_in_training(m, x):
    if m.training:
        m.linear.weight.data.mul_(2)
        m.norm.running_mean += 1
    return m.dropout(m.norm(m.linear(x)))


def return_auxiliary_head(m, x):
    return (m.dropout(x), m.head(x)) if m.training else m.dropout(x)


def require_targets(m, x):
    assert not m.training, "targets are missing"
    return F.dropout(m.dropout(x), TINY_P, m.training)


def normalize_beside_attention(m, x):
    x = F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=m.training)
    x = F.instance_norm(x, m.norm.running_mean, m.norm.running_var, use_input_stats=m.training)
    return F.scaled_dot_product_attention(x, x, x, dropout_p=TINY_P if m.training else 0.0)


def switch_norm_to_training(m, x):
    return m.dropout(m.norm.train(m.training)(x))


def switch_head_to_evaluation(m, x):
    return m.dropout(m.head.eval()(x))


def catch_error_of_callee(m, x):
    try:
        m.linear(x[..., :3])
    except RuntimeError:
        x = x + 1
    return add_offset_in_training(m, x)


def create_model(function):
    return FunctionModule(
        function,
        linear=nn.Linear(8, 8),
        norm=nn.BatchNorm1d(6),
        dropout=nn.Dropout(TINY_P),
        drop_path=DropPath(TINY_P),
        head=nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8)),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.dropout(m.norm(x)),
        add_offset_in_training,
        add_offset_beside_dropout_call,
        add_offset_beside_zero_rate,
        add_offset_around_drop_path,
        write_parameters_in_training,
        return_auxiliary_head,
        require_targets,
        normalize_beside_attention,
        switch_norm_to_training,
        switch_head_to_evaluation,
        catch_error_of_callee,
    ],
)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("call_forward", [False, True])
def test_predict_runs_modules_without_draws_in_evaluation(function, training, call_forward):
    if call_forward and function is switch_head_to_evaluation:
        model = nn.Sequential(create_model(function))  # `eval()` acts only in a called module.
    else:
        model = create_model(function)
    initial_state = get_state(model.train(training))
    prediction = fdt.predict(model.forward if call_forward else model, X)
    assert get_state(model) == initial_state
    np.testing.assert_allclose(prediction.mean, compute_evaluation_output(model), atol=1e-5)


def test_predict_pins_auxiliary_head_that_breaks_its_caller():
    model = nn.Sequential(create_model(return_auxiliary_head), nn.Identity(), nn.Softmax(-1))
    np.testing.assert_allclose(fdt.predict(model, X).mean, X.softmax(-1), atol=1e-6)


def test_predict_keeps_training_structure_of_module_with_guarded_draw():
    model = FunctionModule(lambda m, x: (F.dropout(x), x) if m.training else x)
    dropped, unchanged = fdt.predict(model, X)
    assert dropped.var.all()
    np.testing.assert_allclose(unchanged.mean, X)


def test_predict_promotes_parent_that_unpacks_training_output():
    def add_noise(m, x):
        return (x + torch.randn_like(x), 0.0) if m.training else x

    def create_block():
        return FunctionModule(
            lambda m, x: m.noise(x)[0] if m.training else m.noise(x).abs(),
            noise=FunctionModule(add_noise),
        )

    assert_equals_training_loop(nn.Sequential(create_block(), nn.Linear(8, 8), create_block()))


def test_predict_samples_normalization_subclass_with_running_statistics():
    class NoisyNorm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + (1e-3 * torch.randn_like(x) if self.training else 0)

    prediction = fdt.predict(NoisyNorm(6), X)
    assert prediction.var.all()
    np.testing.assert_allclose(prediction.mean, X, atol=1e-2)


def test_predict_samples_dropout_that_is_empty_in_first_pass():
    def route(m, x):
        row_count = m.row_counts.pop() if m.row_counts else len(x)
        return torch.cat([m.dropout(x[:row_count]), x[row_count:]])

    model = FunctionModule(route, dropout=nn.Dropout(), row_counts=[0])
    assert fdt.predict(model, X, samples=40, rng=0).var.all()


class FrozenBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), Block(0.5))
        self.dropout = nn.Dropout(0.1)

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, x):
        return F.dropout(self.dropout(self.backbone(x)), 0.1, self.training)

    def encode(self, x):
        self.eval()
        return self.forward(x)


def test_predict_keeps_frozen_backbone_frozen():
    assert_equals_training_loop(FrozenBackbone())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.encode,
        lambda model: lambda x: model.encode(x),
        lambda model: lambda x: model.eval()(x),
        lambda model: partial(FrozenBackbone.encode, model),
        lambda model: lambda x, models={"main": [model]}: models["main"][0].encode(x),
    ],
    ids=["method", "closure", "eval in closure", "partial", "nested container"],
)
def test_predict_ignores_eval_in_callable(wrap):
    model = FrozenBackbone()
    initial_state = get_state(model)
    expected = fdt.predict(model, X, rng=0)
    np.testing.assert_array_equal(fdt.predict(wrap(model), X, rng=0).var, expected.var)
    assert get_state(model) == initial_state


@pytest.mark.parametrize("name", ["F.dropout", "guarded call", "DropPath", "GPT-2 sdpa"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda x: model(x),
        lambda model: lambda x: model.forward(x),
        lambda model: model.forward,
        partial(torch.compile, backend="eager"),
    ],
    ids=["closure", "closure of method", "method", "compiled"],
)
def test_predict_gives_same_samples_for_any_callable(name, wrap):
    model = MODELS[name](0.3).eval()
    expected = fdt.predict(model, X, samples=4, rng=0)
    np.testing.assert_array_equal(fdt.predict(wrap(model), X, samples=4, rng=0).var, expected.var)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("name", ["DistilBERT", "GPT-2 eager", "guarded call"])
def test_predict_samples_all_models_in_list(name):
    models = [MODELS[name](0.3).eval() for _ in range(5)]
    predictions = fdt.predict(lambda x: tuple(model(x) for model in models), X, samples=3)
    assert [prediction.var.max() > 1e-6 for prediction in predictions] == [True] * 5
    assert not any(module.training for model in models for module in model.modules())


def test_predict_samples_model_that_is_first_called_in_later_pass():
    layers = [Block(0.5).eval() for _ in range(5)]
    prediction = fdt.predict(
        lambda x: layers[torch.randint(5, ())](x), X, samples=30, keep_samples=True, rng=0
    )
    assert (prediction.samples == 0).any(axis=(1, 2, 3)).all()


def test_predict_samples_model_that_callable_loads_on_demand():
    load_model = cache(lambda: nn.Sequential(create_model(add_offset_in_training)).eval())
    np.testing.assert_allclose(fdt.predict(lambda x: load_model()(x), X).mean, X, atol=1e-6)
    assert not load_model().training
    np.testing.assert_array_equal(copy.deepcopy(load_model())(X), X)


def test_predict_accepts_modules_created_in_each_pass():
    def forward(m, x):
        return nn.ReLU()(m.layers[:2](DropPath(0.0).forward(x)))

    layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8))
    assert_equals_training_loop(FunctionModule(forward, layers=layers))


def test_predict_applies_side_effects_of_custom_train():
    class MergedAdapter(nn.Linear):
        """Adds its adapter to the weight in evaluation, as LoRA layers do."""

        is_merged = False

        def train(self, mode=True):
            if self.is_merged == mode:
                self.weight.data += -1 if mode else 1
                self.weight.requires_grad = self.is_merged
                self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            adapter = 0 if self.is_merged else F.dropout(x, 0.5, self.training).sum(-1, True)
            return super().forward(x) + adapter

    assert_equals_training_loop(MergedAdapter(8, 8).eval())


@pytest.mark.parametrize(
    ("create_generator", "draw"),
    [
        (torch.Generator, lambda generator: torch.rand(8, generator=generator)),
        (np.random.default_rng, lambda generator: torch.tensor(generator.random(8))),
        (np.random.RandomState, lambda generator: torch.tensor(generator.rand(8))),
    ],
)
@pytest.mark.parametrize("is_attribute", [False, True])
def test_predict_samples_private_generator(create_generator, draw, is_attribute):
    generator = create_generator()
    noise = FunctionModule(
        lambda m, x: x + draw(generator) if m.training else x,
        generator=generator if is_attribute else None,
    )
    model = nn.Sequential(noise, nn.BatchNorm1d(6), nn.Dropout(TINY_P)).double().eval()
    next_draw = draw(copy.deepcopy(generator))
    prediction = fdt.predict(model, X.double(), samples=300, rng=0)
    assert prediction.var.mean() == pytest.approx(1 / 12, rel=0.2)
    if is_attribute:
        assert torch.equal(draw(generator), next_draw)
        repeated = fdt.predict(model, X.double(), samples=300, rng=0)
        np.testing.assert_array_equal(repeated.var, prediction.var)


def test_predict_replaces_explicit_keys_and_keeps_equal_keys_equal():
    def forward(m, x):
        return tuple(fdt.dropout(x, training=m.training, key=key) for key in (1, 1, 2))

    first, second, third = fdt.predict(FunctionModule(forward), X, keep_samples=True, rng=0)
    assert first.var.all()
    np.testing.assert_array_equal(first.samples, second.samples)
    assert (first.samples != third.samples).any()


@pytest.mark.parametrize("name", ["Dropout", "LSTM", "Python generator", "NumPy generator"])
def test_predict_samples_depend_only_on_rng(name):
    model = MODELS[name](0.3)

    def draw_samples(seed):
        torch.rand(1)
        return fdt.predict(model, X, samples=3, rng=seed, keep_samples=True).samples

    samples = draw_samples(1)
    np.testing.assert_array_equal(draw_samples(1), samples)
    assert not np.array_equal(draw_samples(2), samples)
    assert len({sample.tobytes() for sample in samples}) == 3


def test_predict_uses_fastdrop_kernel_for_large_tensors():
    x, states = torch.randn(MIN_KERNEL_ELEMENTS), []
    model = nn.Dropout(0.3)
    model.register_forward_pre_hook(lambda *_: states.append(torch.get_rng_state()))
    last_sample = fdt.sample(model, x, samples=3)[-1]
    torch.set_rng_state(states[-1])
    assert torch.equal(last_sample, fdt.dropout(x, 0.3))


def test_predict_uses_running_statistics_in_randomly_skipped_module():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x)

    model = FunctionModule(lambda m, x: m.norm(x) if torch.rand(()) < 0.1 else x, norm=Norm(6, 3.0))
    samples = fdt.predict(model, X, samples=100, rng=0, keep_samples=True).samples
    np.testing.assert_array_equal(samples[0], X)
    assert set((samples / X.numpy()).round(4).flat) == {0.5, 1.0}


def test_predict_avoids_fused_path_of_transformer_subclass():
    class ScaledLayer(nn.TransformerEncoderLayer):
        def forward(self, x):
            return 2 * super().forward(x)

    assert_equals_training_loop(nn.Sequential(ScaledLayer(8, 2, 16, batch_first=True)))


def test_predict_selects_modes_of_all_layers_in_one_step():
    pass_count = 0

    def count_pass(*_):
        nonlocal pass_count
        pass_count += 1

    model = nn.Sequential(*(MODELS[name](0.1) for name in ["guarded call", "guarded layer"] * 6))
    model.register_forward_pre_hook(count_pass)
    fdt.predict(model, X, samples=2)
    assert pass_count == 4  # The reference, two candidates and the second sample.
