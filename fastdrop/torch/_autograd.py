"""Dropout under a given key, differentiable to any order.

For a fixed mask, the derivative of dropout is a linear map that is its own transpose. So every
higher derivative is that same map, and needs only the key, or after a ReLU one bit per element.

These are attributes of `ctx`, not saved tensors. Saved-tensor hooks therefore cannot round them,
and a checkpoint may recompute its forward pass with another implementation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _cpu, _ops
from ._composite import apply_composite
from ._dispatch import (
    KERNEL,
    OPERATOR,
    Implementation,
    are_dtensors,
    is_expanded,
    select_implementation,
)
from ._private_api import disable_dynamo, is_forward_ad_active
from ._settings import SETTINGS_SCHEMA, DropoutSettings


@disable_dynamo
def apply_keyed_dropout(
    input: Tensor,
    settings: DropoutSettings,
    implementation: Implementation,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `residual + dropout(relu(input + bias))`. The operands have the dtype of `input`.

    `implementation` comes from `select_implementation`. PyTorch's own dropout takes no key, so
    `BUILTIN` acts as `COMPOSITE` or `DTENSOR`. `out` receives the result, and may be `input`.
    """
    if implementation is not KERNEL and is_dynamo_compiling():
        output: Tensor = _keyed_dropout(input, bias, residual, *settings)
    elif implementation is KERNEL or implementation is OPERATOR:
        is_fused = settings.relu or bias is not None or residual is not None
        # Writing to an expanded tensor is left to `copy_`, which raises PyTorch's error.
        if out is input and implementation is KERNEL and not is_fused and not is_expanded(input):
            _InplaceDropout.apply(input, settings)
            return _cpu.apply_dropout(input, input, settings)
        # Even without `requires_grad`, an operand may have a tangent.
        output = _Dropout.apply(input, bias, residual, settings, implementation)
    elif are_dtensors(input, bias, residual):
        from ._dtensor import apply_sharded_dropout

        output = apply_sharded_dropout(input, settings, bias=bias, residual=residual)
    else:
        output = apply_composite(input, settings, bias=bias, residual=residual)
    return output if out is None else out.copy_(output)


def run_forward(
    input: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: DropoutSettings,
    implementation: Implementation,
) -> tuple[Tensor, DropoutSettings]:
    """Return the output, and the settings of the backward pass."""
    if implementation is OPERATOR:
        output, packed_mask = _ops.dropout_forward(input, bias, residual, *settings)
    else:
        output = torch.empty_like(input)
        packed_mask = _ops.allocate_packed_mask(input, settings) if settings.relu else None
        _cpu.apply_dropout(
            input, output, settings, bias=bias, residual=residual, packed_mask_out=packed_mask
        )
    if not settings.relu:
        return output, settings
    # The packed mask includes the ReLU's, and has the memory order of the output.
    return output, settings._replace(
        relu=False,
        packed_mask=packed_mask,
        mask_shape=output.shape,
        mask_strides=output.stride(),
        mask_offset=0,
    )


def apply_derivative(grad: Tensor, settings: DropoutSettings) -> Tensor:
    """Apply the derivative of dropout to a gradient or a tangent, differentiably."""
    # The gradient may be traced, batched or sparse although the input was not.
    implementation = select_implementation(grad)
    if implementation is not KERNEL and implementation is not OPERATOR:
        return apply_composite(grad, settings, backward=True)
    if (grad.requires_grad and torch.is_grad_enabled()) or is_forward_ad_active():
        return _DropoutDerivative.apply(grad, settings, implementation)  # type: ignore[no-any-return]
    return _run_backward(grad, settings, implementation)


def _run_backward(
    grad: Tensor, settings: DropoutSettings, implementation: Implementation
) -> Tensor:
    if implementation is OPERATOR:
        return _ops.dropout_backward(grad, *settings)  # type: ignore[no-any-return]
    return _cpu.apply_dropout(grad, torch.empty_like(grad), settings, backward=True)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: DropoutSettings,
        implementation: Implementation,
    ) -> Tensor:
        ctx.set_materialize_grads(False)  # An absent gradient must stay None, as in PyTorch.
        output, ctx.settings = run_forward(input, bias, residual, settings, implementation)
        if bias is not None:
            ctx.input_shape = input.shape
        return output

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_input_grad, needs_bias_grad, needs_residual_grad, _, _ = ctx.needs_input_grad
        grad_input = grad_bias = None
        if grad is not None and (needs_input_grad or needs_bias_grad):
            grad_input = apply_derivative(grad, ctx.settings)
            if needs_bias_grad:
                dense_grad = grad_input if grad.layout == torch.strided else grad_input.to_dense()
                grad_bias = dense_grad.sum_to_size(grad.shape[-1])
        return grad_input, grad_bias, grad if needs_residual_grad else None, None, None

    @staticmethod
    def jvp(
        ctx: Any,
        tangent: Tensor | None,
        bias_tangent: Tensor | None,
        residual_tangent: Tensor | None,
        *_: None,
    ) -> Tensor | None:
        if bias_tangent is not None:
            bias_tangent = bias_tangent.expand(ctx.input_shape)
            tangent = bias_tangent if tangent is None else tangent + bias_tangent
        if tangent is None:
            return None if residual_tangent is None else residual_tangent.clone()
        tangent = apply_derivative(tangent, ctx.settings)
        return tangent if residual_tangent is None else residual_tangent + tangent


class _InplaceDropout(torch.autograd.Function):
    """Records in-place dropout, but leaves the write to the caller.

    Autograd validates `mark_dirty` after `forward` returns. If it raises, the input is unchanged.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, settings: DropoutSettings) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        ctx.mark_dirty(input)
        return input

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else apply_derivative(grad, ctx.settings), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.copy_(apply_derivative(tangent, ctx.settings))


class _DropoutDerivative(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, settings: DropoutSettings, implementation: Implementation
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return _run_backward(grad, settings, implementation)

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else apply_derivative(grad, ctx.settings), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return apply_derivative(tangent, ctx.settings)


@disable_dynamo
def _decompose_keyed_dropout(
    input: Tensor, bias: Tensor | None, residual: Tensor | None, *fields: Any
) -> Tensor:
    settings = DropoutSettings(*fields)
    implementation = select_implementation(input, bias, residual, settings.key)
    return apply_keyed_dropout(input, settings, implementation, bias=bias, residual=residual)


# Dynamo cannot trace an autograd function that has `jvp`. It records this operator instead, which
# the next stage of the compiler decomposes by running `apply_keyed_dropout`.
_ops.library.define(
    f"keyed_dropout(Tensor input, Tensor? bias, Tensor? residual, {SETTINGS_SCHEMA}) -> Tensor"
)
_ops.library.impl("keyed_dropout", _decompose_keyed_dropout, "CompositeImplicitAutograd")
_ops.library.impl("keyed_dropout", _decompose_keyed_dropout, "FuncTorchBatchedDecomposition")
_keyed_dropout = torch.ops.fastdrop.keyed_dropout.default
