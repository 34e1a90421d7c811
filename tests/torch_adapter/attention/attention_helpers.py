import math

import pytest
import torch
from torch_helpers import get_functional_namespace, peek_key

import fastdrop as fd

P = 0.1
NUM_HEADS = 2
HEAD_DIM = 8

# With NUM_HEADS heads, these lengths lie on both sides of UNBLOCKED_MAX_ELEMENTS.
UNBLOCKED_SEQLEN = 16
BLOCKWISE_SEQLEN = 300
parametrize_seqlen = pytest.mark.parametrize(
    "seqlen", [UNBLOCKED_SEQLEN, BLOCKWISE_SEQLEN], ids=["unblocked", "blockwise"]
)


def get_attention(implementation):
    return get_functional_namespace(implementation).scaled_dot_product_attention


def make_inputs(seqlen, dtype=torch.float32):
    """Return query, key and value as leaf tensors."""
    shape = 1, NUM_HEADS, seqlen, HEAD_DIM
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3)]


def make_attn_mask(kind, seqlen):
    """Return a mask of the kind "bool", "additive" or "learned"."""
    values = torch.randn(seqlen, seqlen)
    return values > -1 if kind == "bool" else values.requires_grad_(kind == "learned")


def compute_output_and_grads(forward, inputs):
    """Return `forward(*inputs)` and its gradients, always under the same seed."""
    torch.manual_seed(1)
    output = forward(*inputs)
    grad_output = torch.randn(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, grad_output)


def peek_keep_mask(p, shape):
    """Return the next call's mask. `fastdrop.reference` would take seconds at these sizes."""
    return torch.from_numpy(fd.Mask(shape, p, key=peek_key()).__array__())


def compute_reference_attention(
    query, key, value, attn_mask, keep_mask, p, *, is_causal=False, scale=None, enable_gqa=False
):
    """Evaluate the definition of attention in float64."""
    query, key, value = query.double(), key.double(), value.double()
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores + (attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask)
    is_masked_row = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_masked_row, 0).softmax(-1) * ~is_masked_row
    return weights * keep_mask * (1 / (1 - p) if p < 1 else 0) @ value
