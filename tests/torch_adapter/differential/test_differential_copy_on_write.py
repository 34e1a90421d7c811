"""Reading a copy-on-write tensor must not materialize it."""

import pytest
import torch
from torch.testing import assert_close
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = [ignore_torch_warnings, pytest.mark.raw_memory]


def test_dropout_keeps_input_and_gradient_lazy(implementation, device):
    x, grad = (torch.ones(110, device=device)._lazy_clone()[10:] for _ in range(2))
    y = get_functional_namespace(implementation).dropout(x.requires_grad_())
    assert_close(torch.autograd.grad(y, x, grad)[0], y)
    assert torch._C._is_cow_tensor(x)
    assert torch._C._is_cow_tensor(grad)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: torch.native_dropout(x, 0.5, True),
        lambda x, mask: torch.ops.aten.native_dropout_backward(x, mask, 2.0),
        lambda x, mask: torch.nn.functional.alpha_dropout(x, training=True),
        lambda x, mask: torch.nn.functional.dropout1d(x),
        lambda x, mask: torch.bernoulli(x),
    ],
    ids=["native_dropout", "native_dropout_backward", "alpha", "channel", "bernoulli"],
)
def test_operator_keeps_inputs_lazy(function, device):
    x = torch.ones(9, 9, device=device)._lazy_clone()
    mask = torch.ones(9, 9, dtype=torch.bool, device=device)._lazy_clone()
    function(x, mask)
    assert torch._C._is_cow_tensor(x)
    assert torch._C._is_cow_tensor(mask)


@pytest.mark.parametrize("length", [12, 400], ids=["unblocked", "blockwise"])
def test_attention_keeps_inputs_lazy(implementation, length, device):
    inputs = [torch.randn(1, length, 4, device=device)._lazy_clone() for _ in range(4)]
    mask = torch.ones(length, length, dtype=torch.bool, device=device)._lazy_clone()
    *operands, grad = inputs
    attention = get_functional_namespace(implementation).scaled_dot_product_attention
    attention(*(x.requires_grad_() for x in operands), mask, 0.1).backward(grad)
    assert all(map(torch._C._is_cow_tensor, [*inputs, mask]))
