"""Boundary and invalid values of dropout's arguments."""

import pytest
import torch
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


@pytest.mark.raw_memory
@pytest.mark.parametrize("p", [0, 1, 0.5, torch.tensor(0.5)], ids=repr)
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (99,)], ids=str)
def test_dropout_with_boundary_p_and_shape(implementation, device, p, shape):
    x = torch.ones(shape, device=device, requires_grad=True)
    output = get_functional_namespace(implementation).dropout(x, p)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)
    allowed_values = {0: {1}, 1: {0}, 0.5: {0, 2}}[float(p)]
    assert set(output.unique().tolist()) <= allowed_values


@pytest.mark.parametrize("training", [False, True])
def test_dropout_rejects_invalid_p(implementation, device, training):
    dropout, x = get_functional_namespace(implementation).dropout, torch.ones(9, device=device)
    with pytest.raises(TypeError):
        dropout(x, torch.nn.Parameter(torch.tensor(0.5)), training)
    for p in (-0.1, 1.1, torch.nan):
        with pytest.raises((ValueError, RuntimeError)):
            dropout(x, p, training)


def test_dropout_with_more_axes_than_the_kernel_supports(implementation):
    x = torch.ones((1,) * 69 + (99,), requires_grad=True)
    output = get_functional_namespace(implementation).dropout(x)
    assert set(output.flatten().tolist()) == {0, 2}
    assert torch.equal(torch.autograd.grad(output, x, x.detach())[0].flatten(), output.flatten())
