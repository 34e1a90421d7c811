"""Attention on DTensors equals attention on the full tensors. Each `check_*` runs on four ranks."""

from functools import partial

import pytest
import torch
from helpers import linux_only
from rank_pool import (
    forbid_communication,
    gather_tensors,
    needs_builtin_head_sharding,
    run_forward_and_backward,
    shard_tensor,
)
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from torch_helpers import count_saved_bytes, get_functional_namespace

pytestmark = [linux_only, pytest.mark.slow]

BLOCKWISE_SEQLEN = 270  # Two heads of this length exceed UNBLOCKED_MAX_ELEMENTS.
parametrize_seqlen = pytest.mark.parametrize(
    "seqlen", [12, BLOCKWISE_SEQLEN], ids=["unblocked", "blockwise"]
)


@pytest.fixture
def attention(fastdrop_implementation):
    namespace = get_functional_namespace(fastdrop_implementation)
    return partial(namespace.scaled_dot_product_attention, dropout_p=0.3)


def make_operand(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compare_with_full_tensors(attention, operands, operand_placements):
    grad_output = torch.randn_like(operands[0])
    expected = run_forward_and_backward(attention, operands, grad_output)
    sharded = list(map(shard_tensor, operands, operand_placements))
    grad = shard_tensor(grad_output, operand_placements[0])
    actual = run_forward_and_backward(attention, sharded, grad)
    assert_close(gather_tensors(actual), expected, atol=1e-10, rtol=1e-10)
    return sharded, grad


def check_batch_and_head_placements(attention, seqlen):
    # On four ranks, the batch has an empty shard and the heads have a short one.
    operands = [make_operand(3, 7, seqlen, 4) for _ in range(3)]
    for placements in ([Shard(0)], [Shard(1)], [Shard(0), Shard(1)], [Shard(1), Replicate()]):
        sharded, grad = compare_with_full_tensors(attention, operands, [placements] * 3)
        with forbid_communication():
            output, *_ = run_forward_and_backward(attention, sharded, grad)
        assert output.placements == tuple(placements)


@parametrize_seqlen
def test_attention_equals_full_tensors_without_communication(ranks, attention, seqlen):
    ranks.run(check_batch_and_head_placements, partial(attention, is_causal=True), seqlen)


def check_sharded_axis_of_length_one(attention):
    operands = [make_operand(1, 2, 12, 4) for _ in range(3)]
    for kv_placement in (Shard(0), Replicate()):
        compare_with_full_tensors(attention, operands, [[Shard(0)], [kv_placement], [kv_placement]])


def test_attention_with_one_sharded_batch_element(ranks, attention):
    ranks.run(check_sharded_axis_of_length_one, attention)


def check_attn_masks(attention, seqlen):
    operands = [make_operand(2, 4, seqlen, 4) for _ in range(3)]
    placements, replicated = [Shard(0), Shard(1)], [Replicate(), Replicate()]
    for attn_mask, mask_placements in [
        (make_operand(seqlen, seqlen), replicated),
        (make_operand(4, 1, seqlen), replicated),
        (make_operand(4, seqlen, seqlen), [Replicate(), Shard(0)]),
        (make_operand(2, 1, 1, seqlen) > -1, [Shard(0), Replicate()]),
    ]:
        compare_with_full_tensors(
            attention, [*operands, attn_mask], [*[placements] * 3, mask_placements]
        )


@parametrize_seqlen
def test_attention_with_broadcast_and_learned_masks(ranks, attention, seqlen):
    ranks.run(check_attn_masks, attention, seqlen)


def check_grouped_heads(attention, seqlen):
    for num_heads_k, kv_placement in [(4, Shard(1)), (4, Replicate()), (1, Replicate())]:
        operands = [make_operand(1, heads, seqlen, 4) for heads in (8, num_heads_k, num_heads_k)]
        compare_with_full_tensors(attention, operands, [[Shard(1)], [kv_placement], [kv_placement]])


@parametrize_seqlen
def test_attention_with_grouped_heads(ranks, attention, seqlen):
    ranks.run(check_grouped_heads, partial(attention, enable_gqa=True), seqlen)


def check_saved_bytes(attention):
    x = shard_tensor(make_operand(1, 8, BLOCKWISE_SEQLEN, 4), [Shard(1)])
    assert count_saved_bytes(lambda: attention(x, x, x)) == 3 * x.to_local().nbytes


def test_attention_saves_only_local_inputs(ranks, attention):
    ranks.run(check_saved_bytes, attention)


def check_fallback(attention, num_heads_k, query_placement, kv_placement):
    operands = [make_operand(4, heads, 12, 4) for heads in (4, num_heads_k, num_heads_k)]
    placements = [[query_placement], [kv_placement], [kv_placement]]
    compare_with_full_tensors(partial(attention, enable_gqa=True), operands, placements)


@pytest.mark.needs_enable
@pytest.mark.parametrize(
    ("num_heads_k", "query_placement", "kv_placement"),
    [
        pytest.param(4, Shard(2), Replicate(), id="sharded_sequence"),
        pytest.param(4, Replicate(), Shard(0), id="different_placements"),
        pytest.param(2, Shard(1), Replicate(), id="split_group", marks=needs_builtin_head_sharding),
    ],
)
def test_fallback_to_builtin_attention_gets_the_same_mask(
    ranks, attention, num_heads_k, query_placement, kv_placement
):
    ranks.run(check_fallback, attention, num_heads_k, query_placement, kv_placement)


def check_inference_mode(attention):
    x = torch.randn(2, 4, 12, 4)
    with torch.inference_mode():
        sharded = shard_tensor(x, [Shard(1)])
        torch.manual_seed(1)
        actual = attention(sharded, sharded, sharded).full_tensor()
    torch.manual_seed(1)
    assert_close(actual, attention(x, x, x))


def test_attention_in_inference_mode(ranks, attention):
    ranks.run(check_inference_mode, attention)


def check_compiled(attention, seqlen):
    torch.compiler.reset()
    compiled = torch.compile(lambda *xs: attention(*xs), backend="aot_eager", fullgraph=True)

    def run_compiled_if_sharded(*operands):
        return (attention if type(operands[0]) is torch.Tensor else compiled)(*operands)

    operands = [make_operand(1, 8, seqlen, 4) for _ in range(3)]
    compare_with_full_tensors(run_compiled_if_sharded, operands, [[Shard(1)]] * 3)


@parametrize_seqlen
def test_compiled_attention_equals_full_tensors(ranks, attention, seqlen):
    ranks.run(check_compiled, attention, seqlen)
