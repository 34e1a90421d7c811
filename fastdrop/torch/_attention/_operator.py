"""Blockwise attention as a pair of operators, with fake kernels, autograd and FLOP formulas."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from ..._core import Shape
from .._dispatch import is_tracing, select_implementation
from .._ops import define_operator, library
from .._private_api import (
    are_transforms_active,
    disable_dynamo,
    is_forward_ad_active,
    is_graph_retained,
    is_legacy_batched,
)
from .._settings import SETTINGS_SCHEMA, DropoutSettings
from ._blockwise import BlockwiseAttention, allocate_gradients, allocate_output
from ._snapshot import copy_attn_mask, copy_operand
from ._unblocked import compute_unblocked_attention

# Here the key of the settings is a uint8 view, which `_parse_settings` converts back.
_INPUTS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, bool is_causal, float scale, "
    + SETTINGS_SCHEMA
)


def compute_blockwise_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    settings: DropoutSettings,
    *,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Compute attention on operands that all have the batch axes of `settings.mask_shape`."""
    key_bytes = settings.key.view(torch.uint8)
    needs_scores_grad = any(x is not None and x.requires_grad for x in (q, k, attn_mask))
    if torch.is_grad_enabled() and (needs_scores_grad or v.requires_grad):
        is_traced = is_tracing()
        q, k = copy_operand(q, is_traced=is_traced), copy_operand(k, is_traced=is_traced)
        if attn_mask is not None:
            attn_mask = copy_attn_mask(attn_mask, is_traced=is_traced)
        builtin_saves_v = needs_scores_grad and v.is_contiguous() and v.itemsize > 2
        if not builtin_saves_v:
            v = copy_operand(v, is_traced=is_traced)
        if is_traced:
            # A compiled graph passes even the key through saved-tensor hooks. The copy makes it
            # save bytes, which survive a round trip through bfloat16 where words would not.
            key_bytes = copy_operand(key_bytes, is_traced=is_traced)
    return attention_forward(q, k, v, attn_mask, is_causal, scale, key_bytes, *settings[1:])  # type: ignore[no-any-return]


def _parse_settings(key_bytes: Tensor, *other_fields: Any) -> DropoutSettings:
    return DropoutSettings(key_bytes.view(torch.int64), *other_fields)


def _run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float,
    *settings_fields: Any,
) -> Tensor:
    settings = _parse_settings(*settings_fields)
    attention = BlockwiseAttention(q, k, v, attn_mask, settings, is_causal=is_causal, scale=scale)
    return attention.run_forward()


def _allocate_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return allocate_output(q, v)


attention_forward = define_operator(
    f"attention_forward({_INPUTS_SCHEMA}) -> Tensor",
    cpu_kernel=_run_forward,
    fake_kernel=_allocate_forward,
)


def _run_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float,
    *settings_fields: Any,
) -> list[Tensor]:
    settings = _parse_settings(*settings_fields)
    attention = BlockwiseAttention(q, k, v, attn_mask, settings, is_causal=is_causal, scale=scale)
    return [grad for grad in attention.run_backward(grad_output, needs_grad) if grad is not None]


def _allocate_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    grads = allocate_gradients((q, k, v, attn_mask), needs_grad)
    return [grad for grad in grads if grad is not None]


# `needs_grad` refers to q, k, v and attn_mask. The result holds only the gradients that it selects.
attention_backward = define_operator(
    f"attention_backward(Tensor grad_output, bool[4] needs_grad, {_INPUTS_SCHEMA}) -> Tensor[]",
    cpu_kernel=_run_backward,
    fake_kernel=_allocate_backward,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Keep the key and a constant mask out of saved-tensor hooks, which may round what they get."""
    q, k, v, attn_mask, ctx.is_causal, ctx.scale, *settings_fields = inputs
    ctx.settings_fields = settings_fields
    ctx.set_materialize_grads(False)
    is_learned_mask = attn_mask is not None and attn_mask.requires_grad
    ctx.constant_mask = None if is_learned_mask else attn_mask
    ctx.save_for_backward(q, k, v, attn_mask if is_learned_mask else None)


@disable_dynamo
def _compute_gradients(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    q, k, v, learned_mask = ctx.saved_tensors
    operands = q, k, v, ctx.constant_mask if learned_mask is None else learned_mask
    needs_grad = list(ctx.needs_input_grad[: len(operands)])
    if grad_output.layout != torch.strided:
        grad_output = grad_output.to_dense()

    if is_dynamo_compiling() or not _needs_differentiable_backward(grad_output):
        grads = attention_backward(
            grad_output, needs_grad, *operands, ctx.is_causal, ctx.scale, *ctx.settings_fields
        )
    else:
        grads = _compute_unblocked_gradients(ctx, grad_output, operands, needs_grad)
    if not is_tracing() and not is_graph_retained():
        ctx.constant_mask = None  # Autograd frees only the saved tensors.
    # `grads` has one entry for each input that needs one. All other inputs get None.
    remaining_grads = list(grads)
    return tuple(remaining_grads.pop(0) if needed else None for needed in ctx.needs_input_grad)


def _needs_differentiable_backward(grad_output: Tensor) -> bool:
    """`attention_backward` has no derivative and no batching rule."""
    return (
        torch.is_grad_enabled()
        or is_forward_ad_active()
        or are_transforms_active()
        or is_legacy_batched(grad_output)
    )


def _compute_unblocked_gradients(
    ctx: Any, grad_output: Tensor, operands: Sequence[Any], needs_grad: Sequence[bool]
) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients separate if one tensor was passed twice.
        views: list[Any] = [None if x is None else x.view_as(x) for x in operands]
        q, k, v, attn_mask = views
        output = compute_unblocked_attention(
            q,
            k,
            v,
            attn_mask,
            _parse_settings(*ctx.settings_fields),
            select_implementation(q, k, v, attn_mask),
            is_causal=ctx.is_causal,
            scale=ctx.scale,
        )
    inputs = list(compress(views, needs_grad))
    return torch.autograd.grad(output, inputs, grad_output, create_graph=create_graph)


torch.library.register_autograd(
    attention_forward, _compute_gradients, setup_context=_setup_context, lib=library
)


def _count_product_flops(q_shape: Shape, operand_shape: Shape) -> int:
    """Count one matrix product between the weights' shape and that of k or v."""
    return 2 * math.prod(q_shape[:-1]) * math.prod(operand_shape[-2:])


@register_flop_formula(attention_forward.overloadpacket)
def _count_forward_flops(q_shape: Shape, k_shape: Shape, v_shape: Shape, *_: Any, **__: Any) -> int:
    return _count_product_flops(q_shape, k_shape) + _count_product_flops(q_shape, v_shape)


@register_flop_formula(attention_backward.overloadpacket)
def _count_backward_flops(
    grad_shape: Shape,
    needs_grad: Sequence[bool],
    q_shape: Shape,
    k_shape: Shape,
    v_shape: Shape,
    *_: Any,
    **__: Any,
) -> int:
    """Count as for PyTorch's attention, which does not recompute the scores."""
    needs_q_grad, needs_k_grad, needs_v_grad, needs_mask_grad = needs_grad
    needs_weights_grad = needs_q_grad or needs_k_grad or needs_mask_grad
    k_flops = (needs_q_grad + needs_k_grad) * _count_product_flops(q_shape, k_shape)
    return k_flops + (needs_weights_grad + needs_v_grad) * _count_product_flops(q_shape, v_shape)
