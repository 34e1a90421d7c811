"""The public attention function: it validates its arguments and selects an implementation."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from .._dispatch import (
    BUILTIN,
    COMPOSITE,
    DTENSOR,
    Implementation,
    has_known_type,
    is_tracing,
    select_implementation,
)
from .._private_api import assume_constant_result, disable_dynamo, is_forward_ad_active
from .._settings import DropoutSettings, draw_key
from ._operator import compute_blockwise_attention
from ._shapes import broadcast_batch_axes, infer_weights_shape, is_known_true
from ._unblocked import compute_unblocked_attention

# Up to this many weights, saving them is faster than recomputing them (bench/torch_attention.py).
UNBLOCKED_MAX_ELEMENTS = 2**17


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `dropout(softmax(query @ key.mT * scale + attn_mask)) @ value`.

    This replaces `torch.nn.functional.scaled_dot_product_attention`. On the CPU it computes the
    weights in blocks and does not save them. It calls PyTorch's function if `dropout_p` is 0, and
    for tensors that the kernel cannot read.

    Args:
        query: A tensor of shape `(..., num_heads, seqlen_q, head_dim)`.
        key: A tensor of shape `(..., num_heads_k, seqlen_k, head_dim)`.
        value: A tensor of shape `(..., num_heads_k, seqlen_k, head_dim_v)`.
        attn_mask: A tensor that broadcasts to `(..., num_heads, seqlen_q, seqlen_k)`. A bool
            mask is True where a query may attend. A floating-point mask is added to the scores.
        dropout_p: The drop probability of the weights, in [0, 1].
        is_causal: If True, query `i` attends only to keys 0 to `i`. Excludes `attn_mask`.
        scale: The factor of the scores. Default: `head_dim ** -0.5`.
        enable_gqa: If True, `num_heads_k` may be any divisor of `num_heads`.

    Returns:
        A tensor of shape `(..., num_heads, seqlen_q, head_dim_v)`. A row whose scores are all
        `-inf` is zero.

    Raises:
        TypeError: If an argument has the wrong type.
        RuntimeError: If shapes or dtypes do not match, or `dropout_p` is above 1.

    Example:
        >>> import torch, fastdrop.torch
        >>> x = torch.ones(1, 4, 512, 16)
        >>> fastdrop.torch.scaled_dot_product_attention(x, x, x, dropout_p=0.1).shape
        torch.Size([1, 4, 512, 16])
    """
    # PyTorch's function handles other subclasses, and raises the errors for wrong types.
    if (
        has_known_type(query)
        and has_known_type(key)
        and has_known_type(value)
        and (attn_mask is None or has_known_type(attn_mask))
        and _is_scalar(dropout_p)
        and (scale is None or _is_scalar(scale))
        and type(is_causal) is bool
        and type(enable_gqa) is bool
    ):
        attend = _try_autocast_attention if torch.is_autocast_enabled("cpu") else try_attention
        output = attend(
            query,
            key,
            value,
            attn_mask,
            float(dropout_p),
            is_causal,
            scale=None if scale is None else float(scale),
            enable_gqa=enable_gqa,
        )
        if output is not None:
            return output
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@disable_dynamo
def try_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute attention, or return None if PyTorch must compute or reject this call.

    Autocast must have been applied already, as it is in a kernel of the dispatcher.
    """
    if not 0 < dropout_p <= 1 or not _is_math_backend_enabled():
        return None
    implementation = select_implementation(query, key, value, attn_mask)
    if implementation is BUILTIN or implementation is COMPOSITE or not query.is_cpu:
        return None
    if not _are_dtypes_valid(query, key, value, attn_mask) or (is_causal and attn_mask is not None):
        return None
    weights_shape = infer_weights_shape(query, key, value, attn_mask, enable_gqa=enable_gqa)
    if weights_shape is None:
        return None
    if implementation is DTENSOR:
        operands = query, key, value, attn_mask
        return _try_sharded_attention(
            operands, weights_shape, dropout_p, is_causal=is_causal, scale=scale
        )
    settings = DropoutSettings(draw_key(implementation), dropout_p, weights_shape, multiplies=True)
    return _compute_attention(
        query, key, value, attn_mask, settings, implementation, is_causal=is_causal, scale=scale
    )


def _try_sharded_attention(
    operands: tuple[Any, ...],
    weights_shape: list[int],
    dropout_p: float,
    *,
    is_causal: bool,
    scale: float | None,
) -> Tensor | None:
    """Compute this rank's heads of DTensor operands, or return None if that needs other ranks."""
    from .._dtensor import select_local_implementation, select_shard_window
    from ._sharded import can_compute_locally, get_local_operand, wrap_output

    if not can_compute_locally(operands, weights_shape):
        return None
    query = operands[0]
    q, k, v, attn_mask = [get_local_operand(operand, query) for operand in operands]
    settings = DropoutSettings(draw_key(DTENSOR), dropout_p, weights_shape, multiplies=True)
    window = select_shard_window(settings, query, [*q.shape[:-1], weights_shape[-1]])
    implementation = select_local_implementation(q, k, v, attn_mask)
    local_output = _compute_attention(
        q, k, v, attn_mask, window, implementation, is_causal=is_causal, scale=scale
    )
    return wrap_output(local_output, query)


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    settings: DropoutSettings,
    implementation: Implementation,
    *,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    batch_shape = settings.mask_shape[:-2]
    q, k, v = [broadcast_batch_axes(x, batch_shape) for x in (query, key, value)]
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    # A checkpoint needs both of its passes to save the same tensors. So this choice must depend
    # on the operands alone, and not on a context that may cover only one pass.
    is_small = is_known_true(math.prod(settings.mask_shape) <= UNBLOCKED_MAX_ELEMENTS)
    if is_small or _may_have_tangent(q, k, v, attn_mask):
        return compute_unblocked_attention(
            q, k, v, attn_mask, settings, implementation, is_causal=is_causal, scale=scale
        )
    return compute_blockwise_attention(
        q, k, v, attn_mask, settings, is_causal=is_causal, scale=scale
    )


@disable_dynamo
def _try_autocast_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | None:
    """Cast the operands as autocast does for PyTorch's function, then call `try_attention`."""
    q, k, v = _cast_for_autocast(query), _cast_for_autocast(key), _cast_for_autocast(value)
    attn_mask = None if attn_mask is None else _cast_for_autocast(attn_mask)
    with torch.autocast("cpu", enabled=False):
        return try_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _cast_for_autocast(tensor: Tensor) -> Tensor:
    is_eligible = tensor.is_cpu and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype("cpu")) if is_eligible else tensor


def _is_scalar(value: object) -> bool:
    """Return whether PyTorch accepts `value` for a parameter of type float."""
    if type(value) is Tensor:
        return value.ndim == 0 and not value.requires_grad and not is_tracing()
    return isinstance(value, (float, int, np.floating))


@assume_constant_result
def _is_math_backend_enabled() -> bool:
    """Return whether `sdpa_kernel` allows PyTorch's only CPU backend that has dropout."""
    return torch.backends.cuda.math_sdp_enabled()  # type: ignore[no-any-return]


def _are_dtypes_valid(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> bool:
    return query.dtype == key.dtype == value.dtype and (
        attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype)
    )


def _may_have_tangent(*tensors: Tensor | None) -> bool:
    """Return whether a tensor has a forward-mode tangent. Dynamo knows only if a level is open."""
    if is_dynamo_compiling():
        return is_forward_ad_active()
    # Inference has no tangents, and `unpack_dual` can fail an internal assertion there.
    if torch.is_inference_mode_enabled():
        return False
    # A compiled graph opens the one possible level without updating PyTorch's current level.
    return any(
        x is not None and not x.is_inference() and unpack_dual(x, level=0).tangent is not None
        for x in tensors
    )
