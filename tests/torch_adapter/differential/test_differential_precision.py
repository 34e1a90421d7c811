"""Autocast, quantization, and dtypes that the kernel does not handle."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_helpers import get_functional_namespace, get_module_namespace, ignore_torch_warnings

pytestmark = ignore_torch_warnings


def test_autocast_lowers_only_attention(module_under_test, device):
    x = module_under_test.make_input().float().requires_grad_()
    with torch.autocast(device, dtype=torch.bfloat16):
        output = module_under_test(x)
        grad_input = torch.autograd.grad(output.sum(), x)
    assert output.dtype == (torch.bfloat16 if module_under_test.is_attention else torch.float32)
    expected = module_under_test.build_reference_function(output)(x)
    assert_close(
        (output.float(), grad_input),
        (expected, torch.autograd.grad(expected.sum(), x)),
        atol=0.05,
        rtol=0.03,
    )


def test_quantization_aware_training(implementation):
    quantization = torch.ao.quantization
    model = nn.Sequential(
        quantization.QuantStub(),
        nn.Linear(8, 8),
        get_module_namespace(implementation).Dropout(),
        quantization.DeQuantStub(),
    )
    model.qconfig = quantization.get_default_qat_qconfig()
    x = torch.randn(64, 8)
    expected = model.eval()(x)
    prepared = quantization.prepare_qat(model.train())
    assert 0.4 < (prepared(x) == 0).float().mean() < 0.6
    assert_close(quantization.convert(prepared.eval())(x), expected, atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64], ids=str)
def test_non_float_dtype_behaves_as_builtin(implementation, dtype):
    is_supported = dtype.is_complex and torch.__version__ >= "2.15"
    with nullcontext() if is_supported else pytest.raises(RuntimeError):
        output = get_functional_namespace(implementation).dropout(torch.ones(99, dtype=dtype))
        assert set(output.tolist()) == {0, 2}
