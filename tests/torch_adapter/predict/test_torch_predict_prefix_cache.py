"""The work before the first draw runs once, and the samples do not change."""

import numpy as np
import pytest
import torch
from helpers import measure_peak_resident_bytes, measures_memory
from predict_helpers import FunctionModule, X, assert_equals_training_loop
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt
from fastdrop.torch._predict import sampler


@pytest.fixture(autouse=True)
def always_try_cache(monkeypatch):
    """Make the use of the cache independent of timing."""
    monkeypatch.setattr(sampler, "_MIN_CACHE_GAIN", 0.0)


def create_trunk(calls):
    return FunctionModule(lambda m, x: calls.append(None) or m.linear(x), linear=nn.Linear(8, 8))


def use_functions_in_prefix(m, x):
    y = F.relu(m.trunk(x), inplace=True)
    maximum = y.max(-1, keepdim=True).values
    y[..., 0] = 1
    with torch.enable_grad():
        assert torch.is_grad_enabled()
    if y.sum() > 0 and y.shape[0] == len(x):
        y = y.view(y.size()) / (1 + maximum.max().item())
    return F.dropout(F.dropout(y, 0.0), 0.5, m.training) + maximum + x


def call_trunk_again_after_draw(m, x):
    return m.trunk.linear(m.dropout(m.trunk.linear(m.trunk(x))))


def add_gaussian_noise(m, x):
    mean = m.trunk(x)
    return mean + torch.randn_like(mean) if m.training else mean


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.dropout(m.trunk(x)),
        lambda m, x: F.dropout(nn.ReLU()(m.trunk(x)), 0.5, m.training, inplace=True),
        lambda m, x: F.scaled_dot_product_attention(*[m.trunk(x)] * 3, dropout_p=0.5),
        use_functions_in_prefix,
        call_trunk_again_after_draw,
        add_gaussian_noise,
    ],
)
def test_prefix_runs_only_in_mode_selection(function):
    calls = []
    model = FunctionModule(function, trunk=create_trunk(calls), dropout=nn.Dropout())
    fdt.predict(model, X)
    assert len(calls) == 2
    assert_equals_training_loop(model)


def test_prefix_runs_once_per_later_batch():
    calls = []
    model = nn.Sequential(create_trunk(calls), nn.Dropout(1e-12))
    prediction = fdt.predict_batches(model, X.split(1))
    assert len(calls) == 1 + len(X)
    np.testing.assert_allclose(prediction.mean, model[0](X).detach(), atol=1e-6)


def append_to_argument(m, x):
    m.collect((features := [], x))
    return m.dropout(features[0])


def modify_input(m, x):
    m.scale(x)
    return m.dropout(x)


def modify_view_after_draw(m, x):
    y = x + 1
    view = y[0]
    F.dropout(y, 0.5, m.training, inplace=True)
    return view


def modify_numpy_array(m, x):
    array = (x + 1).numpy()
    array *= F.dropout(torch.ones(8), 0.5, m.training).numpy()
    return array


def compute_input_gradient(m, x):
    with torch.enable_grad():
        y = m.dropout(x.requires_grad_().sin()) + x.square()
        return torch.autograd.grad(y.sum(), x)[0]


@pytest.mark.parametrize(
    "function",
    [
        append_to_argument,
        modify_input,
        modify_view_after_draw,
        modify_numpy_array,
        compute_input_gradient,
    ],
)
def test_prefix_with_side_effects_gives_samples_of_loop(function):
    model = FunctionModule(
        function,
        dropout=nn.Dropout(),
        collect=FunctionModule(lambda m, arguments: arguments[0].append(2 * arguments[1])),
        scale=FunctionModule(lambda m, x: x.mul_(2).sum()),
    )
    assert_equals_training_loop(model)


def test_prefix_is_not_trusted_for_integer_output():
    def forward(m, x):
        m.scale(x)
        return (m.dropout(x) > 3).long()

    model = FunctionModule(
        forward, dropout=nn.Dropout(0.9), scale=FunctionModule(lambda m, x: x.mul_(2).sum())
    )
    # Only a kept element shows whether the input was scaled, and the first sample drops it.
    samples = fdt.predict(model, torch.tensor([0.2]), samples=60, rng=0, keep_samples=True).samples
    assert (samples[0], samples.max()) == (0, 1)


def test_prefix_hooks_get_real_values_in_every_pass():
    model, sums = nn.Sequential(nn.Sequential(nn.Tanh(), nn.ReLU()), nn.Dropout()), []
    model[0][0].register_forward_hook(lambda _, inputs, y: sums.append(y.sum().item()))
    fdt.predict(model, X)
    assert len(sums) > 20
    assert set(sums) == {X.tanh().sum().item()}


def test_prefix_that_changes_in_later_pass_is_recomputed():
    passes = []

    def forward(x):
        passes.append(None)
        return F.dropout(x.neg() if len(passes) > 10 else x.abs(), 1e-12)

    samples = fdt.predict(forward, X, keep_samples=True).samples
    np.testing.assert_allclose(samples[[0, -1]], [X.abs(), -X])


@measures_memory
def test_prefix_cache_does_not_keep_intermediate_activations():
    model = nn.Sequential(*(nn.Tanh() for _ in range(30)), nn.AdaptiveAvgPool1d(2), nn.Dropout())
    x = torch.randn(2, 1_000_000)
    fdt.predict(model, X)
    assert measure_peak_resident_bytes(lambda: fdt.predict(model, x)) < 8 * x.nbytes
