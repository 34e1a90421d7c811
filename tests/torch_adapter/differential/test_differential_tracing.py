"""Derivatives where a tracer bypasses PyTorch's Python-level state."""

import pytest
import torch
from functorch.compile import aot_module, nop
from modules_under_test import assert_matches_formula
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def test_aot_autograd_without_dynamo(module_under_test):
    assert_matches_formula(module_under_test, aot_module(module_under_test, nop))


def test_compiled_wrapper_subclass_gradient(implementation, compile_function, device):
    dropout = get_functional_namespace(implementation).dropout
    x = TwoTensor(torch.ones(200, device=device), torch.ones(200, device=device)).requires_grad_()
    y = compile_function(lambda x: dropout(x, 0.5))(x)
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0].a, y.a)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_dual_level_inside_compiled_function(module_under_test, compiler, compile_function):
    def compute_jvp(x, tangent):
        with forward_ad.dual_level():
            return tuple(
                forward_ad.unpack_dual(module_under_test(forward_ad.make_dual(x, tangent)))
            )

    x, tangent = module_under_test.make_input(), module_under_test.make_input()
    output, output_tangent = compile_function(compute_jvp, backend=compiler)(x, tangent)
    reference_function = module_under_test.build_reference_function(output)
    assert_close((output, output_tangent), torch.func.jvp(reference_function, (x,), (tangent,)))
