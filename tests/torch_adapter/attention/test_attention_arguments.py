"""Boundary and invalid arguments of attention."""

import numpy as np
import pytest
import torch
from attention_helpers import P, get_attention, make_inputs, parametrize_seqlen
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings

ONES = torch.ones(2, 300, 8)


@pytest.mark.parametrize(
    ("num_heads", "seqlen_q", "seqlen_k", "head_dim_v"),
    [(0, 5, 4, 4), (2, 0, 4, 4), (2, 5, 0, 4), (2, 5, 4, 0)],
)
def test_attention_accepts_empty_inputs(implementation, num_heads, seqlen_q, seqlen_k, head_dim_v):
    query = torch.ones(num_heads, seqlen_q, 8, requires_grad=True)
    key, value = torch.ones(num_heads, seqlen_k, 8), torch.ones(num_heads, seqlen_k, head_dim_v)
    output = get_attention(implementation)(query, key, value, dropout_p=0.5)
    assert torch.equal(output, torch.zeros(num_heads, seqlen_q, head_dim_v))


@pytest.mark.parametrize(
    "arguments",
    [
        dict(dropout_p=1.5),
        dict(key=ONES[..., :4]),
        dict(value=ONES[:, :5]),
        dict(key=ONES.double()),
        dict(key=torch.ones(3, 300, 8)),
        dict(query=ONES[0, 0]),
        dict(attn_mask=torch.ones(300, 7)),
        dict(attn_mask=torch.ones(300, 300, dtype=torch.int64)),
        dict(attn_mask=torch.ones(300, 300), is_causal=True),
        dict(query=torch.ones(3, 300, 8), enable_gqa=True),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_attention_rejects_invalid_values(implementation, arguments):
    valid_arguments = dict(query=ONES, key=ONES, value=ONES, dropout_p=0.5)
    with pytest.raises((RuntimeError, IndexError)):
        get_attention(implementation)(**valid_arguments | arguments)


@pytest.mark.parametrize(
    "arguments",
    [dict(key=None), dict(is_causal="no"), dict(scale="1"), dict(enable_gqa=None)],
    ids=lambda arguments: next(iter(arguments)),
)
def test_attention_rejects_invalid_types(implementation, arguments):
    valid_arguments = dict(query=ONES, key=ONES, value=ONES, dropout_p=0.5)
    with pytest.raises(TypeError):
        get_attention(implementation)(**valid_arguments | arguments)


@parametrize_seqlen
@pytest.mark.parametrize("scalar_type", [np.float64, np.float32, torch.tensor])
def test_attention_accepts_scalar_types_for_p_and_scale(implementation, scalar_type, seqlen):
    inputs, outputs = make_inputs(seqlen), []
    for convert in (float, scalar_type):
        torch.manual_seed(1)
        attention = get_attention(implementation)
        outputs.append(attention(*inputs, dropout_p=convert(0.5), scale=convert(0.25)))
    assert torch.equal(*outputs)


@parametrize_seqlen
def test_attention_raises_if_math_backend_is_disabled(implementation, seqlen):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="kernel"):
        get_attention(implementation)(*make_inputs(seqlen), dropout_p=P)
