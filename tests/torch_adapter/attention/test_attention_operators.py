"""Schemas, fake kernels and autograd registrations of the attention operators."""

import pytest
import torch
from attention_helpers import (
    BLOCKWISE_SEQLEN,
    NUM_HEADS,
    P,
    compute_output_and_grads,
    get_attention,
    make_attn_mask,
    make_inputs,
    parametrize_seqlen,
)
from torch.testing import assert_close
from torch_helpers import ignore_torch_warnings

from fastdrop.torch._settings import DropoutSettings

pytestmark = ignore_torch_warnings

SEQLEN = 6
SETTINGS = DropoutSettings(
    torch.tensor([1, 2, 3, 4]).view(torch.uint8), P, [1, NUM_HEADS, SEQLEN, SEQLEN]
)


def assert_opcheck_passes(operator, *arguments):
    assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.before_enable
@pytest.mark.parametrize("mask_kind", [None, "bool", "learned"])
def test_attention_forward_passes_opcheck(mask_kind):
    q, k, v = (x.detach().mT.contiguous().mT.requires_grad_() for x in make_inputs(SEQLEN))
    attn_mask = mask_kind and make_attn_mask(mask_kind, SEQLEN)
    assert_opcheck_passes(
        torch.ops.fastdrop.attention_forward, q, k, v, attn_mask, not mask_kind, 0.3, *SETTINGS
    )


@pytest.mark.before_enable
@pytest.mark.parametrize("needs_grad", [[True] * 4, [False, True, False, False]], ids=str)
def test_attention_backward_passes_opcheck(needs_grad):
    q, k, v = (x.detach().mT.contiguous().mT for x in make_inputs(SEQLEN, torch.bfloat16))
    operands = q, k, v, make_attn_mask("additive", SEQLEN)
    assert_opcheck_passes(
        torch.ops.fastdrop.attention_backward, q * 2, needs_grad, *operands, False, 0.3, *SETTINGS
    )


@pytest.mark.before_enable
def test_snapshot_passes_opcheck():
    source = torch.randn(3, 1, 5, requires_grad=True)
    assert_opcheck_passes(torch.ops.fastdrop.snapshot, source.transpose(0, 2) * 1, False)


@pytest.mark.slow
def test_inductor_matches_eager_with_expanded_learned_mask(
    fastdrop_implementation, compile_function
):
    attention = get_attention(fastdrop_implementation)

    def forward(query, key, value, bias):
        attn_mask = (bias * 2).expand(1, NUM_HEADS, BLOCKWISE_SEQLEN, -1)
        return attention(query, key, value, attn_mask, P)

    inputs = [*make_inputs(BLOCKWISE_SEQLEN), torch.randn(BLOCKWISE_SEQLEN, requires_grad=True)]
    with torch._inductor.config.patch(fallback_random=True):
        actual = compute_output_and_grads(compile_function(forward, backend="inductor"), inputs)
    assert_close(actual, compute_output_and_grads(forward, inputs), atol=1e-4, rtol=1e-4)


@parametrize_seqlen
def test_compiled_graph_accepts_another_seqlen(fastdrop_implementation, compile_function, seqlen):
    attention = get_attention(fastdrop_implementation)

    def forward(query, key, value, attn_mask):
        return attention(query, key, value, attn_mask, P)

    compiled = compile_function(forward, dynamic=True)
    for stance, length in [("default", seqlen + 1), ("fail_on_recompile", seqlen + 7)]:
        inputs = [*make_inputs(length), make_attn_mask("learned", length)]
        with torch.compiler.set_stance(stance):
            actual = compute_output_and_grads(compiled, inputs)
        assert_close(actual, compute_output_and_grads(forward, inputs))
