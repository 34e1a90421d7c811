"""Dropout on a DTensor: each rank applies its own window of the whole tensor's mask.

All ranks draw the same key, so the result equals that of one process without any communication.
For example, with `Shard(1)` of a 2 x 8 tensor on two ranks, rank 1 holds columns 4 to 7. It uses
bits 4 to 7 and 12 to 15 of the key's stream.

Importing DTensor takes seconds, so this module is imported only when one arrives.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ._autograd import apply_derivative, run_forward
from ._dispatch import KERNEL, OPERATOR, Implementation, select_implementation
from ._private_api import disable_dynamo, wrap_like_dtensor
from ._settings import DropoutSettings, select_window

Placements = tuple[Placement, ...]


def apply_sharded_dropout(
    input: Any, settings: DropoutSettings, *, bias: Any, residual: Any
) -> Tensor:
    """Like `apply_keyed_dropout`, for DTensor operands. `settings` describes the whole mask."""
    is_fused = settings.relu or bias is not None or residual is not None
    is_linear = not is_fused and settings.mode != "alpha"
    input = redistribute(input, _get_supported_placements(input.placements, is_linear=is_linear))
    return _ShardedDropout.apply(input, bias, residual, settings)  # type: ignore[no-any-return]


def select_local_implementation(
    local_input: Tensor, *local_operands: Tensor | None
) -> Implementation:
    """Return `KERNEL` or `OPERATOR`. The latter also waits for a pending collective's result."""
    is_direct = select_implementation(local_input, *local_operands) is KERNEL
    return KERNEL if is_direct else OPERATOR


def select_shard_window(
    settings: DropoutSettings, tensor: DTensor, local_shape: Sequence[int]
) -> DropoutSettings:
    """Return the window for this rank's shard, of a mask that is sharded like `tensor`."""
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:  # A rank outside the mesh holds an empty 1-D tensor.
        return settings._replace(mask_shape=local_shape)

    starts, lengths = [0] * len(local_shape), list(settings.mask_shape)
    for mesh_dim, placement in enumerate(tensor.placements):
        if isinstance(placement, Shard):
            # As in `torch.chunk`, all shards but the last ones have the rounded-up length.
            axis, rank_count = placement.dim, mesh.size(mesh_dim)
            chunk_length = (lengths[axis] + rank_count - 1) // rank_count
            start = min(chunk_length * coordinates[mesh_dim], lengths[axis])
            starts[axis] += start
            lengths[axis] = min(chunk_length, lengths[axis] - start)

    shape = list(local_shape)
    for axis, mask_length in enumerate(settings.mask_shape):
        if mask_length == 1 and shape[axis] > 0:  # The mask is broadcast along this axis.
            starts[axis], shape[axis] = 0, 1
    return select_window(settings, starts, shape)


def align_placements(operand: DTensor, target: DTensor) -> Placements:
    """Return the placements under which `operand` broadcasts to `target`, shard by shard."""
    aligned: list[Placement] = []
    for placement in target.placements:
        if isinstance(placement, Shard):
            axis = placement.dim - target.ndim + operand.ndim
            is_broadcast = axis < 0 or operand.shape[axis] == 1 < target.shape[placement.dim]
            aligned.append(Replicate() if is_broadcast else Shard(axis))
        else:
            aligned.append(Replicate())
    return tuple(aligned)


def redistribute(tensor: DTensor, placements: Placements) -> DTensor:
    """Like `DTensor.redistribute`, but adds no autograd node if nothing changes."""
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


def _is_linear_partial(placement: Placement) -> bool:
    """Return whether the pending reduction commutes with a linear map. Subclasses' do not."""
    return type(placement) is Partial and placement.reduce_op in ("sum", "avg")


def _get_supported_placements(placements: Placements, *, is_linear: bool) -> Placements:
    """Return `placements`, with `Replicate` wherever a rank cannot work on its own values."""
    return tuple(
        placement
        if type(placement) is Shard or (is_linear and _is_linear_partial(placement))
        else Replicate()
        for placement in placements
    )


def _match_placements(grad_placements: Placements, placements: Placements) -> Placements:
    """Return placements for a gradient under which it has the same local shape as the input."""
    matched: list[Placement] = []
    for grad_placement, placement in zip(grad_placements, placements, strict=True):
        if isinstance(placement, Shard):
            matched.append(placement)
        else:
            matched.append(grad_placement if _is_linear_partial(grad_placement) else Replicate())
    return tuple(matched)


def _wrap_result(local_result: Tensor, local_input: Tensor, input: DTensor) -> DTensor:
    """Return the DTensor of an elementwise result, which `empty_like(local_input)` allocated."""
    has_input_layout = local_result.stride() == local_input.stride()
    if has_input_layout and not local_result.requires_grad:
        return wrap_like_dtensor(local_result, input)
    # An input that is expanded or has gaps gives a result with other strides.
    meta_input = torch.empty_strided(input.shape, input.stride(), device="meta")
    strides = input.stride() if has_input_layout else torch.empty_like(meta_input).stride()
    return DTensor.from_local(
        local_result, input.device_mesh, input.placements, shape=input.shape, stride=strides
    )


class _ShardedDropout(torch.autograd.Function):
    """Unlike `to_local` and `from_local`, this accepts a gradient in the placements it has."""

    @staticmethod
    def forward(
        ctx: Any,
        input: DTensor,
        bias: DTensor | None,
        residual: DTensor | None,
        settings: DropoutSettings,
    ) -> DTensor:
        local_input, local_bias, local_residual = input.to_local(), None, None
        if bias is not None:
            local_bias = redistribute(bias, align_placements(bias, input)).to_local()
        if residual is not None:
            local_residual = redistribute(residual, input.placements).to_local()

        ctx.set_materialize_grads(False)
        ctx.settings, ctx.placements = settings, input.placements
        local_output, ctx.local_settings = run_forward(
            local_input,
            local_bias,
            local_residual,
            select_shard_window(settings, input, local_input.shape),
            select_local_implementation(local_input, local_bias, local_residual),
        )
        return _wrap_result(local_output, local_input, input)

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, ...]:
        needs_input_grad, needs_bias_grad, needs_residual_grad, _ = ctx.needs_input_grad
        grad_input = grad_bias = None
        if grad is not None and (needs_input_grad or needs_bias_grad):
            grad_input = _apply_sharded_derivative(ctx, grad)
            if needs_bias_grad:
                grad_bias = grad_input.sum_to_size(grad.shape[-1])
        return grad_input, grad_bias, grad if needs_residual_grad else None, None


def _apply_sharded_derivative(ctx: Any, grad: DTensor) -> DTensor:
    # A key can generate any window, but stored bits cover only the shard of the forward pass.
    has_stored_mask = ctx.local_settings.packed_mask is not None
    if has_stored_mask:
        grad = redistribute(grad, _match_placements(grad.placements, ctx.placements))
    else:
        grad = redistribute(grad, _get_supported_placements(grad.placements, is_linear=True))

    # In a second derivative, the gradient of a partial value is replicated.
    local_grad = grad.to_local(
        grad_placements=_get_supported_placements(grad.placements, is_linear=False)
    )
    settings = ctx.local_settings
    if not has_stored_mask and grad.placements != ctx.placements:
        settings = select_shard_window(ctx.settings, grad, local_grad.shape)
    return _wrap_result(apply_derivative(local_grad, settings), local_grad, grad)
