"""`bias`, `relu` and `residual`. The differential suite and test_torch_key.py cover them too."""

from itertools import product

import pytest
import torch
from helpers import KEY
from torch.testing import assert_close
from torch_helpers import count_saved_bytes, ignore_torch_warnings

import fastdrop.torch as fdt

pytestmark = [ignore_torch_warnings, pytest.mark.before_enable]


def apply_fused(x, bias, residual, **options):
    return fdt.dropout(x, 0.3, bias=bias, relu=True, residual=residual, key=KEY, **options)


def apply_unfused(x, bias, residual):
    return residual + fdt.dropout((x + bias).relu(), 0.3, key=KEY)


def make_operands(shape=(6, 7), dtype=torch.float64):
    shapes = shape, shape[-1:], shape
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("requires_grad", list(product([False, True], repeat=3))[1:], ids=str)
def test_fused_derivatives_match_finite_differences(requires_grad):
    operands = [
        x.requires_grad_(flag) for x, flag in zip(make_operands(), requires_grad, strict=True)
    ]
    options = dict(fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradcheck(apply_fused, operands, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(
        lambda *operands: apply_fused(*operands).sin(), operands, check_fwd_over_rev=True, **options
    )


def test_fused_dropout_keeps_one_bit_per_element():
    operands = make_operands((1000, 128), torch.float32)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = apply_fused(*operands)
    retained_bytes = sum(event.self_cpu_memory_usage for event in profile.events()) - y.nbytes
    assert y.numel() / 8 <= retained_bytes < y.numel() / 8 + 300


def test_compiled_fused_dropout_saves_one_bit_per_element(compile_function):
    operands, compiled = make_operands((1000, 128)), compile_function(apply_fused)
    element_count = compiled(*operands).numel()
    assert 0 < count_saved_bytes(lambda: compiled(*operands)) < element_count / 8 + 300


def test_fused_dropout_promotes_dtypes():
    x, bias, residual = make_operands(dtype=torch.float32)
    actual, expected = (
        function(x.bfloat16(), bias, residual) for function in (apply_fused, apply_unfused)
    )
    assert actual.dtype == torch.float32
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), (x, bias, residual)) for y in (actual, expected)))


def test_fused_inplace_dropout_with_aliased_operands():
    leaf = make_operands()[0]
    x, expected = leaf * 1, apply_unfused(leaf, leaf[0], leaf)
    assert apply_fused(x, x[0], x, inplace=True) is x
    assert_close(x, expected)
    assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (x, expected)))


def test_fused_dropout_with_sparse_gradient():
    operands, rows = make_operands(), torch.tensor([3, 5, 3])
    actual, expected = (
        torch.autograd.grad(
            torch.nn.functional.embedding(rows, function(*operands), sparse=sparse).sum(), operands
        )
        for function, sparse in [(apply_fused, True), (apply_unfused, False)]
    )
    assert_close([grad.to_dense() for grad in actual], list(expected))


@pytest.mark.parametrize("options", [dict(training=False), dict(p=0.0)], ids=str)
def test_fused_dropout_draws_nothing_when_nothing_drops(options):
    x, bias, residual = make_operands()
    state = torch.get_rng_state()
    y = fdt.dropout(x, bias=bias, relu=True, residual=residual, **options)
    assert torch.equal(y, residual + (x + bias).relu())
    assert torch.equal(state, torch.get_rng_state())
