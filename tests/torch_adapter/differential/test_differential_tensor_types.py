"""Tensor subclasses, the meta device and nested tensors."""

import pytest
import torch
from modules_under_test import assert_matches_formula
from torch.testing import assert_close
from torch_helpers import get_functional_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def test_subclass_type_is_preserved(module_under_test):
    class TaggedTensor(torch.Tensor):
        pass

    def forward(x):
        return module_under_test(x.as_subclass(TaggedTensor))

    assert type(assert_matches_formula(module_under_test, forward)) is TaggedTensor


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_wrapper_subclass_matches_formula(module_under_test, grad_mode):
    from torch.testing._internal.two_tensor import TwoTensor

    x = module_under_test.make_input()
    with grad_mode():
        output = module_under_test(TwoTensor(x, x.clone())).a
    assert_close(output, module_under_test.build_reference_function(output)(x))


def test_meta_as_default_device_and_as_input_device(module_under_test):
    x = module_under_test.make_input()
    with torch.device("meta"):
        output = module_under_test(x)
    assert_close(output, module_under_test.build_reference_function(output)(x))
    assert module_under_test.to("meta")(x.to("meta")).shape == output.shape


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensor_forward_and_backward(implementation, device, layout):
    components = [torch.ones(length, 2, device=device, requires_grad=True) for length in (50, 70)]
    nested = torch.nested.as_nested_tensor(components, layout=layout)
    output = get_functional_namespace(implementation).dropout(nested)
    padded = torch.nested.to_padded_tensor(output, 0.0)
    assert padded.unique().tolist() == [0, 2]
    assert_close(torch.autograd.grad(padded.sum(), components), (padded[0, :50], padded[1]))
