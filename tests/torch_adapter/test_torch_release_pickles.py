"""`fastdrop.torch.Dropout` modules that an earlier release pickled."""

import pytest
import torch
from pickle_contents import load_pickle, take_snapshot

import fastdrop.torch


@pytest.mark.parametrize("name", ["shared axes", "evaluation"])
def test_module_from_release_loads_completely(name):
    module, snapshot = load_pickle("release-0.2.0-torch.pickle")[name]
    assert take_snapshot(module) == snapshot

    new_module = fastdrop.torch.Dropout(module.p, module.inplace, shared_axes=module.shared_axes)
    new_module.train(module.training)
    outputs = []
    for candidate in (module, new_module):
        torch.manual_seed(0)
        outputs.append(candidate(torch.ones(4, 50, 3)))
    assert torch.equal(*outputs)
    assert (outputs[0] == 0).any() == module.training
