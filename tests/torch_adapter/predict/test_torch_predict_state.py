"""The model, its input and all global state are unchanged after a prediction."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from predict_helpers import FunctionModule, X, get_state
from stochastic_models import MODELS
from torch import nn
from torch.nn import functional as F

import fastdrop.torch as fdt

ENTRY_POINTS = {
    "predict": lambda model: fdt.predict(model, X, samples=8),
    "predict_batches": lambda model: fdt.predict_batches(model, [X, X], samples=4),
    "sample": lambda model: fdt.sample(model, X, samples=8),
}


def modify_state(m, x):
    m.norm.num_batches_tracked += 1
    m.norm.running_var = m.norm.running_var * 2
    m.norm.weight.data = m.norm.weight.data + 1
    m.norm.bias[0] = 5
    m.norm.bias.requires_grad_(False)
    nn.init.ones_(m.linear.weight)
    torch.add(m.linear.bias, 1, out=m.linear.bias)
    m.embedding(torch.tensor([0]))
    m.counter.add_(1)
    m.last_input = x
    m.history.append(x)
    m.register_buffer("added_buffer", x)
    return m.noise(x)


def create_stateful_model(function):
    return FunctionModule(
        function,
        norm=nn.BatchNorm1d(6).eval(),
        linear=nn.Linear(8, 8),
        embedding=nn.Embedding(2, 8, max_norm=0.1),
        noise=nn.Sequential(*(MODELS[f"{name} generator"](0.3) for name in ["Python", "NumPy"])),
        counter=torch.zeros(()),
        history=[],
    )


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_state_unchanged_after_return(entry_point):
    model = create_stateful_model(modify_state)
    initial_state = get_state(model)
    ENTRY_POINTS[entry_point](model)
    assert get_state(model) == initial_state
    assert (model.counter, model.history) == (0, [])


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("first_failing_pass", [1, 3, 8])
def test_state_unchanged_after_error(entry_point, error, first_failing_pass):
    passes = []

    def fail(m, x):
        passes.append(output := modify_state(m, x))
        if len(passes) >= first_failing_pass:
            raise error
        return output

    model = create_stateful_model(fail)
    initial_state = get_state(model)
    with pytest.raises(error):
        ENTRY_POINTS[entry_point](lambda x: model(x))
    assert get_state(model) == initial_state


def test_predict_between_forward_and_backward_keeps_gradients():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(8, 8))
    loss = model(X).square().sum()
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0]
    fdt.predict(model, X)
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_predict_allows_model_to_compute_gradients(context):
    layer = nn.Dropout()

    def compute_saliency(x):
        with torch.enable_grad():
            y = layer(x.requires_grad_())
            return y, torch.autograd.grad(y.sum(), x)[0]

    with context():
        y, gradient = fdt.predict(compute_saliency, torch.ones(50), keep_samples=True)
    np.testing.assert_array_equal(y.samples, gradient.samples)


def test_predict_restores_parameter_gradients():
    model = nn.Sequential(nn.Dropout(), nn.Linear(8, 8))
    model[1].weight.grad = gradient = torch.ones(8, 8)

    def run_backward(x):
        with torch.enable_grad():
            (y := model(x)).sum().backward()
        return y

    fdt.predict(run_backward, X)
    assert model[1].weight.grad is gradient
    assert (gradient == 1).all()
    assert model[1].bias.grad is None


def test_predict_accepts_model_created_in_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())
    assert fdt.predict(model, X).var.all()


def test_predict_initializes_lazy_modules():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(1e-12)).eval()
    prediction = fdt.predict(model, X, rng=0)
    assert (type(model[0]), model[0].in_features, model[0].training) == (nn.Linear, 8, False)
    assert 0 < model[0].weight.abs().min() < model[0].weight.abs().max() <= 8**-0.5
    np.testing.assert_allclose(prediction.mean, copy.deepcopy(model)(X).detach(), atol=1e-6)
    assert all(module.training for module in model.train().modules())
    assert list(fdt.find_stochastic_modules(nn.Sequential(nn.LazyLinear(8), model[2]), X)) == ["1"]


def test_predict_copies_input_object_for_each_pass():
    def overwrite_input(m, data):
        data.x = m.dropout(data.x)
        data.arrays[0] += 1
        return data.x.mul_(data.arrays[0].item())

    features = (X.clone().requires_grad_() * 1)[:2]  # A view that is no leaf.
    data = SimpleNamespace(x=features, arrays=[np.zeros(1)])
    model = FunctionModule(overwrite_input, dropout=nn.Dropout())
    samples = fdt.predict(model, data, keep_samples=True).samples
    assert data.x is features
    assert data.arrays[0] == 0
    assert ((samples == 0) | (samples == 2 * X[:2].numpy())).all()


@pytest.mark.parametrize("vectorize", [False, True])
def test_predict_removes_tensors_that_model_stores(vectorize):
    def store_output(m, x):
        m.last_output = m.outputs["last"] = m.dropout(x)
        return m.last_output

    model = FunctionModule(store_output, dropout=nn.Dropout(), last_output=X, outputs={})
    fdt.predict(model, X, vectorize=vectorize)
    assert model.last_output is X
    assert copy.deepcopy(model).outputs == {}


def test_predict_passes_real_values_to_hooks_and_flags():
    model, outputs = nn.Dropout(), []

    def record_output(module, _, output):
        assert type(module.training) is bool
        outputs.append(output)

    model.register_forward_hook(record_output)
    prediction = fdt.predict(model, X, keep_samples=True)
    np.testing.assert_array_equal(torch.stack(outputs[-20:]), prediction.samples)


def test_predict_concurrent_calls_are_reproducible():
    model = MODELS["TransformerEncoder"](0.3).eval()
    compiled_graphs = []

    @torch.compile(backend=lambda graph, _: compiled_graphs.append(graph) or graph)
    def increment(x):
        return x + 1

    def compute_variance(seed):
        return fdt.predict(model, X, samples=5, rng=seed).var

    expected = [compute_variance(seed) for seed in range(4)]
    initial_state = get_state(model)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(compute_variance, range(4))), expected)
    assert get_state(model) == initial_state
    increment(X)
    assert len(compiled_graphs) == 1


def test_predict_leaves_model_of_another_thread_in_evaluation():
    other_model, outputs = nn.Dropout().eval(), []

    def run_with_thread(x):
        thread = threading.Thread(target=lambda: outputs.append(other_model(X)))
        thread.start()
        thread.join()
        return F.dropout(x)

    fdt.predict(run_with_thread, X, samples=2)
    assert [torch.equal(output, X) for output in outputs] == [True] * 3


def test_predict_releases_temporary_modules_and_model():
    references, live_counts = [], []

    def forward(m, x):
        live_counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(activation := nn.ReLU()))
        return activation(m.dropout(x))

    model = FunctionModule(forward, dropout=nn.Dropout(), linear=nn.Linear(8, 8))
    fdt.predict(model, X)
    assert max(live_counts) == 0
    weight = weakref.ref(model.linear.weight)
    del model
    gc.collect()
    assert weight() is None
