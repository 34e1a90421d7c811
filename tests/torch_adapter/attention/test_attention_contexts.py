"""Attention under checkpointing, forward mode, dispatch modes, the compiler and global settings."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from attention_helpers import (
    P,
    compute_output_and_grads,
    get_attention,
    make_attn_mask,
    make_inputs,
    parametrize_seqlen,
)
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_helpers import ignore_torch_warnings

pytestmark = [ignore_torch_warnings, parametrize_seqlen]


@contextmanager
def use_thread_count(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    yield
    torch.set_num_threads(previous_count)


CONTEXTS = {
    "math_backend": partial(sdpa_kernel, SDPBackend.MATH),
    "dual_level": forward_ad.dual_level,
    "flop_counter": partial(FlopCounterMode, display=False),
    "three_threads": partial(use_thread_count, 3),
}


@pytest.mark.parametrize("mask_kind", [None, "bool", "learned"])
@pytest.mark.parametrize("covered_pass", ["forward", "backward"])
@pytest.mark.parametrize("context", CONTEXTS)
def test_checkpoint_with_context_around_one_pass(
    implementation, context, covered_pass, mask_kind, seqlen
):
    def enter_context(pass_name):
        return CONTEXTS[context]() if pass_name == covered_pass else nullcontext()

    def forward(*inputs):
        return get_attention(implementation)(*inputs, attn_mask, P).sinh()

    inputs, attn_mask = make_inputs(seqlen), mask_kind and make_attn_mask(mask_kind, seqlen)
    if attn_mask is not None:
        attn_mask.data[1] = False if mask_kind == "bool" else -torch.inf
    expected = compute_output_and_grads(forward, inputs)
    torch.manual_seed(1)
    with enter_context("forward"):
        output = checkpoint(forward, *inputs, use_reentrant=False)
    grad_output = torch.randn(output.shape)
    with enter_context("backward"):
        assert_close((output, *torch.autograd.grad(output, inputs, grad_output)), expected)


@pytest.mark.parametrize("mask_kind", ["bool", "learned"])
def test_selective_checkpoint_with_attn_mask(implementation, mask_kind, seqlen):
    inputs, attn_mask = make_inputs(seqlen), make_attn_mask(mask_kind, seqlen)
    forward = partial(get_attention(implementation), attn_mask=attn_mask, dropout_p=P)
    context_fn = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    checkpointed = partial(checkpoint, forward, use_reentrant=False, context_fn=context_fn)
    assert_close(
        compute_output_and_grads(checkpointed, inputs), compute_output_and_grads(forward, inputs)
    )


@pytest.mark.parametrize("dual_index", range(4), ids=["query", "key", "value", "attn_mask"])
def test_tangent_of_one_input_matches_finite_difference(implementation, dual_index, seqlen):
    inputs = [x.detach().double() for x in [*make_inputs(seqlen), make_attn_mask("", seqlen)]]
    primal, tangent, step = inputs[dual_index], torch.randn_like(inputs[dual_index]), 1e-6

    def forward(x):
        torch.manual_seed(1)
        return get_attention(implementation)(*inputs[:dual_index], x, *inputs[dual_index + 1 :], P)

    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(forward(forward_ad.make_dual(primal, tangent))).tangent
    expected = (forward(primal + step * tangent) - forward(primal - step * tangent)) / (2 * step)
    assert_close(actual, expected, atol=1e-6, rtol=1e-6)


def test_second_derivative_of_learned_mask_matches_finite_difference(implementation, seqlen):
    inputs = make_inputs(seqlen, torch.float64)
    attn_mask = make_attn_mask("learned", seqlen).double()
    direction, step = torch.randn_like(attn_mask), 1e-6

    def compute_grad(attn_mask):
        torch.manual_seed(1)
        output = get_attention(implementation)(*inputs, attn_mask, P)
        return torch.autograd.grad(output.square().sum(), attn_mask, create_graph=True)[0]

    actual = torch.autograd.grad(compute_grad(attn_mask), attn_mask, direction)[0]
    difference = compute_grad(attn_mask + step * direction) - compute_grad(
        attn_mask - step * direction
    )
    assert_close(actual, difference / (2 * step), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("frozen_count", [1, 2])
def test_flop_counter_skips_gradients_of_frozen_inputs(implementation, frozen_count, seqlen):
    query, key, value = inputs = make_inputs(seqlen)
    for frozen_input in inputs[:frozen_count]:
        frozen_input.requires_grad_(False)
    with FlopCounterMode(display=False) as actual:
        get_attention(implementation)(query, key, value, dropout_p=P).sum().backward()
    with FlopCounterMode(display=False) as expected:
        (query @ key.mT @ value).sum().backward()
    assert actual.get_total_flops() == expected.get_total_flops()


def test_attention_ignores_default_dtype_and_deterministic_fill(implementation, seqlen):
    forward = partial(get_attention(implementation), dropout_p=P, is_causal=True)
    inputs = make_inputs(seqlen)
    torch.manual_seed(1)
    expected = torch.autograd.grad(forward(*inputs).sum(), inputs)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)  # This fills `torch.empty` with NaN.
    try:
        torch.manual_seed(1)
        assert_close(torch.autograd.grad(forward(*inputs).sum(), inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


def test_compiled_attention_with_data_dependent_seqlen(implementation, compile_function, seqlen):
    attention = get_attention(implementation)

    def forward(x, is_selected):
        tokens = x[is_selected]
        torch._check(tokens.shape[0] > 1)
        return attention(tokens, tokens, tokens, dropout_p=P).sum()

    x = torch.ones(2 * seqlen, 8, requires_grad=True)
    output = compile_function(forward)(x, torch.arange(2 * seqlen) > 0)
    assert output.item() == pytest.approx(x[1:].numel(), rel=0.1)
    assert torch.autograd.grad(output, x)[0].any(1).tolist() == [False] + [True] * (len(x) - 1)
