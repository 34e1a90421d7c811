"""Blockwise attention holds no memory of the size of the weights."""

import pytest
import torch
from attention_helpers import P, get_attention, make_attn_mask, make_inputs
from helpers import measure_peak_resident_bytes, measures_memory
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch_helpers import count_saved_bytes, ignore_torch_warnings

pytestmark = ignore_torch_warnings

SEQLEN = 1000


def measure_retained_bytes(function):
    """Return the size of the tensors that `function` allocates and its result keeps alive."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    del result
    return sum(event.self_cpu_memory_usage for event in profile.events())


def test_attention_saves_only_its_inputs(fastdrop_implementation):
    inputs, attention = make_inputs(SEQLEN), get_attention(fastdrop_implementation)
    input_bytes = sum(x.nbytes for x in inputs)
    assert count_saved_bytes(lambda: attention(*inputs, dropout_p=P)) == input_bytes
    with sdpa_kernel(SDPBackend.MATH):
        assert count_saved_bytes(lambda: attention(*inputs, dropout_p=P)) == input_bytes


def test_attention_without_dropout_uses_builtin_flash_kernel(fastdrop_implementation):
    assert "Flash" in get_attention(fastdrop_implementation)(*make_inputs(SEQLEN)).grad_fn.name()


def test_compiled_attention_saves_only_its_inputs(fastdrop_implementation, compile_function):
    x, attention = make_inputs(SEQLEN)[0], get_attention(fastdrop_implementation)
    compiled = compile_function(lambda x: attention(x, x, x, dropout_p=P))
    compiled(x)
    assert 0 < count_saved_bytes(lambda: compiled(x)) < 4 * x.nbytes


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("mask_kind", ["additive", "learned"])
def test_layers_share_one_copy_of_attn_mask(
    fastdrop_implementation, compile_function, mask_kind, compiles
):
    attention = get_attention(fastdrop_implementation)
    masks = [make_attn_mask(mask_kind, SEQLEN) for _ in range(2)]

    def run_layers(x):
        for attn_mask in masks * 2:
            x = attention(x, x, x, attn_mask, P)
        return x

    x, model = make_inputs(SEQLEN)[0], compile_function(run_layers) if compiles else run_layers
    model(x)
    assert 0 < measure_retained_bytes(lambda: model(x)) < 2.5 * masks[0].nbytes


def test_copy_of_expanded_attn_mask_stays_expanded(fastdrop_implementation):
    inputs, attn_mask = make_inputs(SEQLEN), torch.randn(SEQLEN).expand(SEQLEN, -1)
    attention = get_attention(fastdrop_implementation)
    retained_bytes = measure_retained_bytes(lambda: attention(*inputs, attn_mask, P))
    assert 0 < retained_bytes < 5 * inputs[0].nbytes


def test_backward_frees_copy_of_attn_mask(fastdrop_implementation):
    inputs, attn_mask = make_inputs(SEQLEN), make_attn_mask("additive", SEQLEN)

    def run_step():
        loss = get_attention(fastdrop_implementation)(*inputs, attn_mask, P).sum()
        loss.backward()
        return loss

    assert 0 < measure_retained_bytes(run_step) < attn_mask.nbytes / 4


def test_checkpoint_frees_copy_of_learned_mask(fastdrop_implementation):
    inputs, attn_mask = make_inputs(SEQLEN), make_attn_mask("learned", SEQLEN)
    attention = get_attention(fastdrop_implementation)
    retained_bytes = measure_retained_bytes(
        lambda: checkpoint(attention, *inputs, attn_mask, P, use_reentrant=False)
    )
    assert 0 < retained_bytes < attn_mask.nbytes / 4


@measures_memory
def test_peak_memory_is_far_below_size_of_weights(fastdrop_implementation):
    seqlen, attention = 4096, get_attention(fastdrop_implementation)
    inputs = make_inputs(seqlen)

    def run_step():
        attention(*inputs, dropout_p=P, is_causal=True).sum().backward()

    run_step()
    weight_bytes = inputs[0].shape[1] * seqlen**2 * inputs[0].itemsize
    assert measure_peak_resident_bytes(run_step) < weight_bytes / 4
