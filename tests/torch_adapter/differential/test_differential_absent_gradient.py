"""An optimizer skips a parameter whose gradient is None, but decays one whose gradient is zero."""

import torch
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings


class StopGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def test_absent_gradient_stays_none(module_under_test):
    x = module_under_test.make_input().requires_grad_()
    StopGradient.apply(module_under_test(x)).sum().backward()
    assert x.grad is None
