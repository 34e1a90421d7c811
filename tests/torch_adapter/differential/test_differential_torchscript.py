"""PyTorch's own dropout works in TorchScript after `enable()`, in the versions that have it."""

import pytest
import torch
from modules_under_test import assert_matches_formula, create_module
from torch_helpers import ignore_torch_warnings, needs_torchscript, save_and_load

pytestmark = [ignore_torch_warnings, needs_torchscript, pytest.mark.needs_enable]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["layer", "inplace", "channel", "alpha"])
def test_scripted_layer_follows_train_and_eval(device, name, training):
    module = create_module(name, "enabled", device).train(training)
    scripted = save_and_load(torch.jit.script(module), torch.jit.save, torch.jit.load)
    x = module.make_input()
    assert torch.equal(scripted.eval()(x), x)
    for _ in range(3):  # The executor optimizes the graph after two calls.
        assert_matches_formula(module, scripted.train())


def test_jit_trace_has_only_builtin_operators(module_under_test):
    traced = torch.jit.trace(module_under_test, module_under_test.make_input(), check_trace=False)
    traced = save_and_load(traced, torch.jit.save, torch.jit.load)
    assert "fastdrop::" not in str(traced.inlined_graph)
    outputs = [assert_matches_formula(module_under_test, traced) for _ in range(3)]
    assert not torch.equal(*map(module_under_test.extract_mask, outputs[1:]))
