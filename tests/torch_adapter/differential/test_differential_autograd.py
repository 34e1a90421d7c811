"""Higher-order and forward-mode derivatives, unusual gradient tensors, and hooks."""

import pytest
import torch
from modules_under_test import P, assert_matches_formula, compute_input_grad
from torch.autograd import forward_ad, grad
from torch.testing import assert_close
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def test_backward_repeated_and_to_third_order(module_under_test):
    x = module_under_test.make_input().requires_grad_()

    def compute_derivatives(output):
        derivatives = [output.pow(4)]
        for _ in range(3):
            derivatives.append(grad(derivatives[-1].sum(), x, create_graph=True)[0])
        return [*derivatives, grad(output.sum(), x, retain_graph=True), grad(output.sum(), x)]

    output = module_under_test(x)
    expected = module_under_test.build_reference_function(output)(x)
    assert_close(compute_derivatives(output), compute_derivatives(expected))


def test_forward_mode_tangent(module_under_test):
    x, x_tangent = module_under_test.make_input(), module_under_test.make_input()
    with forward_ad.dual_level():
        dual_output = module_under_test(forward_ad.make_dual(x, x_tangent))
        output, tangent = forward_ad.unpack_dual(dual_output)
    reference_function = module_under_test.build_reference_function(output)
    assert_close((output, tangent), torch.func.jvp(reference_function, (x,), (x_tangent,)))


def test_backward_with_dual_gradient(module_under_test):
    def backward(output, x, grad_output):
        with forward_ad.dual_level():
            dual_grad = forward_ad.make_dual(grad_output + 1, grad_output)
            return forward_ad.unpack_dual(compute_input_grad(output, x, dual_grad)).tangent

    assert_matches_formula(module_under_test, backward=backward)


def backward_batched(output, x, grad_output):
    return grad(output, x, torch.stack([-grad_output, grad_output]), is_grads_batched=True)[0][1]


def backward_under_vmap(output, x, grad_output):
    batch = torch.stack([-grad_output, grad_output])
    return torch.vmap(lambda row: compute_input_grad(output, x, row))(batch)[1]


def backward_transposed(output, x, grad_output):
    return compute_input_grad(output, x, grad_output.mT.contiguous().mT)


def backward_with_negative_bit(output, x, grad_output):
    return compute_input_grad(output, x, torch.complex(grad_output, -grad_output).conj().imag)


@pytest.mark.raw_memory
@pytest.mark.parametrize(
    "backward",
    [backward_batched, backward_under_vmap, backward_transposed, backward_with_negative_bit],
)
def test_backward_with_unusual_gradient(module_under_test, backward):
    assert_matches_formula(module_under_test, backward=backward)


@pytest.mark.parametrize("inplace", [False, True])
def test_backward_with_sparse_gradient(implementation, device, inplace):
    weight = torch.ones(50, 8, device=device, requires_grad=True)
    row_indices = torch.tensor([3, 7, 3], device=device)
    output = get_functional_namespace(implementation).dropout(weight.clone(), P, inplace=inplace)
    torch.nn.functional.embedding(row_indices, output, sparse=True).sum().backward()
    assert_close(weight.grad.to_dense(), output * row_indices.bincount(minlength=50)[:, None])


def test_backward_with_hooks_and_anomaly_detection(module_under_test):
    hook_calls = []
    module_under_test.register_full_backward_hook(lambda *arguments: hook_calls.append(arguments))
    with torch.autograd.detect_anomaly(), torch.autograd.graph.save_on_cpu():
        assert_matches_formula(module_under_test)
    assert len(hook_calls) == 1
