"""Compares `fastdrop.torch.predict` with a plain loop in training mode."""

import copy
import pickle
import random

import numpy as np
import torch
from torch import nn

import fastdrop.torch as fdt

X = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))


class FunctionModule(nn.Module):
    """A module that computes `function(module, x)`, and has the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def get_generator_states():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()  # noqa: NPY002


def set_generator_states(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])  # noqa: NPY002


def copy_in_training_mode(model):
    """Return a copy of `model` after `train()`, with batch normalization in evaluation."""
    model = copy.deepcopy(model)
    model.train()
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.training = False
    return model


def assert_equals_training_loop(model, x=X, call=None, sample_count=4):
    """Assert that the samples equal training-mode passes from the same generator states.

    The model's masks must be too small for fastdrop's kernels, whose random stream differs.
    `call(model, x)` runs the model and returns a tensor. By default `predict` gets the module.
    """
    loop_model = copy_in_training_mode(model)
    states = []

    def record_states(*_):
        states.append(get_generator_states())

    def call_model(x):
        record_states()
        return call(model, x)

    with model.register_forward_pre_hook(record_states if call is None else lambda *_: None):
        initial_state = get_state(model)
        prediction = fdt.predict(
            call_model if call else model, x, samples=sample_count, rng=0, keep_samples=True
        )
        assert get_state(model) == initial_state
    assert prediction.var.any()
    # The first sample is a pass of mode selection. The last passes are the other samples.
    for sample, state in zip(prediction.samples[1:], states[1 - sample_count :], strict=True):
        set_generator_states(state)
        with torch.no_grad():
            loop_input = copy.deepcopy(x)
            expected = call(loop_model, loop_input) if call else loop_model(loop_input)
        np.testing.assert_allclose(sample, expected, rtol=1e-5, atol=1e-6)


def compute_evaluation_output(model, x=X):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(x.clone())


def get_state(model):
    """Return a comparable value for all that `predict` must leave unchanged."""
    modules = [
        (module.training, list(vars(module)), len(module._forward_hooks))
        for module in model.modules()
    ]
    tensors = {
        name: (tensor.data_ptr(), tensor.requires_grad, tensor.detach().numpy().tobytes())
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]
    }
    torch_state, *other_states = get_generator_states()
    global_state = (
        torch_state.tolist(),
        pickle.dumps(other_states),
        nn.modules.module._has_any_global_hook(),
        torch.overrides.has_torch_function((X,)),
        torch.is_grad_enabled(),
    )
    return modules, tensors, global_state, X.tolist()
