"""Attention on the full weight matrices, in operations that PyTorch differentiates to any order."""

import math

import torch
from torch import Tensor

from .. import _cpu
from .._autograd import apply_keyed_dropout
from .._dispatch import KERNEL, Implementation, is_tracing
from .._private_api import safe_softmax, unsafe_view
from .._settings import DropoutSettings


def compute_unblocked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    settings: DropoutSettings,
    implementation: Implementation,
    *,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Compute attention on operands that all have the batch axes of `settings.mask_shape`.

    As in PyTorch, autograd saves only tensors derived from `q`, `k` and `attn_mask`, so the caller
    may modify those before backward.
    """
    *batch_shape, seqlen_q, seqlen_k = weights_shape = settings.mask_shape
    dtype = q.dtype
    is_half_precision = dtype.itemsize == 2
    is_traced = implementation is not KERNEL and is_tracing()
    if not is_traced:
        k = k.clone(memory_format=torch.contiguous_format)
    # With one batch axis, `bmm` records fewer autograd nodes than `matmul` would.
    q, k, v = [x.flatten(0, -3) if batch_shape else x[None] for x in (q, k, v)]
    if is_half_precision:
        q, k, v = q.float(), k.float(), v.float()
    if is_traced:
        # A compiler would remove a clone, so a product derives the saved tensor from `k`.
        k, scale = k * 0.5, scale * 2

    if is_causal:
        scores = torch.baddbmm(create_causal_mask(seqlen_q, seqlen_k, q.dtype), q * scale, k.mT)
    else:
        scores = torch.bmm(q * scale, k.mT)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, q.new_zeros(()), -math.inf)
        scores = (scores.view(weights_shape) + attn_mask).reshape(scores.shape)

    # `softmax` is faster, but turns a row of -inf into NaN. Without a mask such rows are rare.
    if attn_mask is not None or is_traced or _has_nan_row(weights := scores.softmax(-1)):
        weights = safe_softmax(scores, -1)

    # Multiplying by saved factors keeps Python out of backward, which is faster at these sizes.
    dropout_factors = _generate_dropout_factors(weights, settings, implementation)
    flat_output = torch.bmm(weights * dropout_factors, v)
    output: Tensor = unsafe_view(flat_output, [*batch_shape, seqlen_q, v.shape[-1]])
    return output.to(dtype) if is_half_precision else output


def create_causal_mask(seqlen_q: int, seqlen_k: int, dtype: torch.dtype) -> Tensor:
    """Return an additive mask that is `-inf` above the diagonal and 0 elsewhere."""
    return torch.full((seqlen_q, seqlen_k), -math.inf, dtype=dtype, device="cpu").triu_(1)


def _has_nan_row(weights: Tensor) -> bool:
    """Return whether a softmax contains NaN, which always fills a whole row."""
    first_column = weights.select(-1, 0)
    return not torch.equal(first_column, first_column)  # NaN is unequal to itself.


def _generate_dropout_factors(
    weights: Tensor, settings: DropoutSettings, implementation: Implementation
) -> Tensor:
    """Return the dropout of ones, in the shape of `weights`, which has one batch axis."""
    if implementation is not KERNEL:
        ones = weights.new_ones(settings.mask_shape)
        return apply_keyed_dropout(ones, settings, implementation).view(weights.shape)
    factors = torch.empty_like(weights)
    _cpu.fill_factors(factors.view(settings.mask_shape), settings)
    return factors
