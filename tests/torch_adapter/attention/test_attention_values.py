"""Outputs and gradients, against the definition of attention with the same mask."""

import math

import pytest
import torch
from attention_helpers import (
    NUM_HEADS,
    P,
    compute_reference_attention,
    get_attention,
    make_attn_mask,
    make_inputs,
    parametrize_seqlen,
    peek_keep_mask,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings


def draw_memory_layout(draw, tensor):
    """Return `tensor` with its axes in a random memory order."""
    order = draw(st.permutations(range(tensor.ndim)))
    inverse_order = [order.index(axis) for axis in range(tensor.ndim)]
    return tensor.permute(order).contiguous().permute(inverse_order)


def draw_broadcastable_shape(draw, shape):
    shape = [draw(st.sampled_from([length, length, 1])) for length in shape]
    return shape[draw(st.integers(0, max(0, len(shape) - 2))) :]


@pytest.mark.raw_memory
@settings(max_examples=120)
@given(st.data())
def test_attention_matches_reference_for_any_arguments(fastdrop_implementation, data):
    draw = data.draw

    def draw_choice(*options):
        return draw(st.sampled_from(options))

    torch.manual_seed(0)
    torch.set_num_threads(draw_choice(1, 2, 3))
    dtype = draw_choice(torch.float64, torch.float64, torch.float32)
    batch_shape = draw_choice((2, 4), (3, 6), (4,), (), (2, 1, 2), (23, 2))
    long_seqlens = [(370, 1100)] if len(batch_shape) < 2 else []
    seqlen_q, seqlen_k = draw_choice(
        (150, 150), (300, 70), (61, 301), (1, 2000), (5, 7), *long_seqlens
    )
    weights_shape = *batch_shape, seqlen_q, seqlen_k
    enable_gqa = bool(batch_shape) and draw_choice(False, True)
    if enable_gqa:
        kv_batch_shape = *batch_shape[:-1], batch_shape[-1] // 2
    else:
        kv_batch_shape = draw_choice(batch_shape, draw_broadcastable_shape(draw, batch_shape))
    query, key, value = (
        draw_memory_layout(draw, torch.randn(shape, dtype=dtype)).requires_grad_()
        for shape in [
            (*batch_shape, seqlen_q, 8),
            (*kv_batch_shape, seqlen_k, 8),
            (*kv_batch_shape, seqlen_k, draw_choice(8, 3)),
        ]
    )
    inputs = [query, key, value]
    mask_kind, attn_mask = draw_choice("none", "causal", "bool", "additive", "learned"), None
    if mask_kind not in ("none", "causal"):
        attn_mask = torch.randn(draw_broadcastable_shape(draw, weights_shape), dtype=dtype)
        attn_mask = draw_memory_layout(draw, attn_mask).masked_fill(attn_mask < -1, -math.inf)
        attn_mask[..., 1:2, :] = -math.inf
        attn_mask = attn_mask > -1 if mask_kind == "bool" else attn_mask
        attn_mask = draw_choice(attn_mask, attn_mask.expand(weights_shape))
        if mask_kind == "learned":
            inputs.append(attn_mask.requires_grad_())
    frozen_index = draw_choice(None, None, *range(len(inputs)))
    if frozen_index is not None:
        inputs.pop(frozen_index).requires_grad_(False)
    p = draw_choice(0.1, 0.5, 1.0)
    options = dict(
        is_causal=mask_kind == "causal", scale=draw_choice(None, 0.7, -0.3), enable_gqa=enable_gqa
    )

    keep_mask = peek_keep_mask(p, weights_shape)
    actual = get_attention(fastdrop_implementation)(query, key, value, attn_mask, p, **options)
    expected = compute_reference_attention(query, key, value, attn_mask, keep_mask, p, **options)
    expected = expected.to(dtype)
    grad_output = draw_choice(torch.randn_like(actual), actual.new_ones(()).expand_as(actual))
    tolerance = 1e-10 if dtype == torch.float64 else 2e-4
    assert actual.is_contiguous()
    assert_close(
        (actual, torch.autograd.grad(actual, inputs, grad_output)),
        (expected, torch.autograd.grad(expected, inputs, grad_output)),
        atol=tolerance,
        rtol=tolerance,
    )


@parametrize_seqlen
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_rounds_half_types_once(fastdrop_implementation, dtype, seqlen):
    inputs = make_inputs(seqlen, dtype)
    grad_output = torch.randn_like(inputs[0])
    exact_inputs = [x.double() for x in inputs]
    keep_mask = peek_keep_mask(P, (1, NUM_HEADS, seqlen, seqlen))
    exact_output = compute_reference_attention(*exact_inputs, None, keep_mask, P, is_causal=True)
    output = get_attention(fastdrop_implementation)(*inputs, dropout_p=P, is_causal=True)
    for actual, exact in zip(
        (output, *torch.autograd.grad(output, inputs, grad_output)),
        (exact_output, *torch.autograd.grad(exact_output, exact_inputs, grad_output.double())),
        strict=True,
    ):
        assert actual.dtype == dtype
        assert (actual - exact).norm() < 1.01 * (exact.to(dtype) - exact).norm()


@parametrize_seqlen
@pytest.mark.parametrize("cause", ["causal_key", "bool_mask_key", "query", "overflow"])
def test_attention_gives_zero_where_all_scores_are_negative_infinity(implementation, cause, seqlen):
    query, key, value = (x.detach().abs() + 0.5 for x in make_inputs(seqlen))
    options, row = {}, 0
    if cause in ("causal_key", "bool_mask_key"):
        key[0, 0, 0] = -math.inf
        lower_triangle = torch.ones(seqlen, seqlen, dtype=torch.bool).tril()
        options = dict(is_causal=True) if cause == "causal_key" else dict(attn_mask=lower_triangle)
    elif cause == "query":
        row = seqlen - 1
        query[0, 0, row] = -math.inf
    else:  # The mask and the scores are finite, but their sum is not.
        query[0, 0, row] = -1e36
        options = dict(attn_mask=torch.zeros(seqlen, seqlen))
        options["attn_mask"][row] = torch.finfo(torch.float32).min
    output = get_attention(implementation)(
        query, key, value.requires_grad_(), dropout_p=P, **options
    )
    assert (output[0, 0, row] == 0).all()
    assert output.isfinite().all()
    assert torch.autograd.grad(output.sum(), value)[0].isfinite().all()


@parametrize_seqlen
@pytest.mark.parametrize("mask_kind", [None, "bool", "additive"])
@pytest.mark.parametrize("special_value", [math.nan, math.inf])
def test_attention_gives_nan_only_in_row_of_nonfinite_query(
    implementation, special_value, mask_kind, seqlen
):
    query, key, value = (x.detach().abs() for x in make_inputs(seqlen))
    query[0, 1, 3, 0] = special_value
    attn_mask = mask_kind and make_attn_mask(mask_kind, seqlen)
    output = get_attention(implementation)(query, key, value, attn_mask, P)
    assert output[0, 1, 3].isnan().all()
    assert output.isnan().sum() == output.shape[-1]
