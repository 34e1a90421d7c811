"""The public dropout function: it validates its arguments and selects an implementation."""

from typing import cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core import (
    MODE_NAMES,
    Ints,
    Mode,
    Probability,
    as_ints,
    as_key,
    check_choice,
    get_mask_shape,
    parse_drop_probability,
)
from ._autograd import apply_keyed_dropout
from ._builtin import apply_builtin_dropout
from ._dispatch import (
    BASE_TENSOR_TYPES,
    BUILTIN,
    DTYPE_NAMES,
    has_known_type,
    is_empty,
    is_exporting,
    select_implementation,
)
from ._ops import create_key
from ._settings import DropoutSettings, draw_key

_NO_AXES = ()


def dropout(
    input: Tensor,
    p: Probability = None,
    training: bool = True,
    inplace: bool = False,
    *,
    keep_prob: Probability = None,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
    bias: Tensor | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
    key: int | None = None,
) -> Tensor:
    """Return `residual + dropout(relu(input + bias))`, computed in one pass.

    This replaces `torch.nn.functional.dropout`. It saves no mask for backward, or one bit per
    element with `relu`. Without `key`, exports and tensors that the kernel cannot read get
    PyTorch's own dropout.

    Args:
        input: A tensor of any shape `(..., features)`.
        p: The drop probability, in [0, 1]. Default: 0.5.
        training: If False, no element is dropped.
        inplace: Whether to write the result to `input`.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        mode: "inverted" divides by `1 - p` in training, "classic" multiplies by it in
            evaluation, "unscaled" does neither, and "alpha" preserves SELU's mean and variance.
        shared_axes: Axes along which the mask is broadcast.
        bias: A tensor of shape `(features,)` that is added first.
        relu: Whether to apply ReLU before dropout.
        residual: A tensor with the shape of `input` that is added last.
        key: An int in [0, 2**128) that determines the mask. The result then equals that of
            `fastdrop.dropout` bit for bit, and no generator advances. By default, a key is
            drawn from PyTorch's generator.

    Returns:
        A tensor with the shape of `input`, and the promoted dtype of `input`, `bias` and
        `residual`.

    Raises:
        TypeError: If both `p` and `keep_prob` are set, an argument has the wrong type, or `key`
            is set and `input` is not a strided floating-point tensor.
        ValueError: If `p`, `mode`, `shared_axes` or `key` is out of range, `bias` or `residual`
            has the wrong shape, or `relu` is combined with `mode="alpha"`.
        RuntimeError: If `key` is set during an export, which cannot contain fastdrop's masks.

    Example:
        >>> import torch, fastdrop.torch
        >>> fastdrop.torch.dropout(torch.ones(6), 0.5, key=7)
        tensor([0., 0., 0., 0., 2., 2.])
    """
    is_function_mode_active = type(input) in BASE_TENSOR_TYPES and has_torch_function_unary(input)
    if is_function_mode_active:
        return handle_torch_function(
            dropout,
            (input,),
            input,
            p=p,
            training=training,
            inplace=inplace,
            keep_prob=keep_prob,
            mode=mode,
            shared_axes=shared_axes,
            bias=bias,
            relu=relu,
            residual=residual,
            key=key,
        )

    # A small call is all overhead, so arguments that are plainly valid skip their parsers.
    if type(p) is not float or keep_prob is not None or not 0 <= p <= 1:
        p = _parse_traceable_probability(p, keep_prob)
    axes = () if shared_axes is _NO_AXES else as_ints(shared_axes, "shared_axes")
    is_fused = relu or bias is not None or residual is not None
    if mode != "inverted":
        check_mode(mode, relu=relu)
    if (axes or is_fused) and not isinstance(input, torch.fx.Proxy):
        _check_operands(input, axes, bias, residual)
    if key is not None:
        key = as_key(key)
        _check_key_support(input, training)

    # Under fx, `p` or `training` may be a Proxy, which only PyTorch's dropout can record.
    is_concrete = type(training) is bool and isinstance(p, float)
    changes_values = is_concrete and (is_fused or (p > 0 if training else mode == "classic"))
    implementation = BUILTIN
    if changes_values and _have_known_types(input, bias, residual):
        implementation = select_implementation(input, bias, residual)
    if changes_values and (key is not None or implementation is not BUILTIN):
        draws_key = key is None and training and p > 0 and not is_empty(input)
        settings = DropoutSettings(
            draw_key(implementation) if draws_key else create_key(key or 0, implementation),
            p,
            get_mask_shape(tuple(input.shape), axes) if axes else input.shape,
            mode,
            training=training,
            relu=relu,
        )
        out = input if inplace else None
        if is_fused:
            input, bias, residual = _promote_operands(input, bias, residual)
        return apply_keyed_dropout(
            input, settings, implementation, bias=bias, residual=residual, out=out
        )
    return apply_builtin_dropout(
        input,
        p,
        training=training,
        inplace=inplace,
        mode=mode,
        shared_axes=axes,
        bias=bias,
        relu=relu,
        residual=residual,
    )


def check_mode(mode: Mode, *, relu: bool = False) -> None:
    """Raise ValueError if `mode` is unknown, or cannot be combined with `relu`."""
    check_choice(mode, "mode", MODE_NAMES)
    if relu and mode == "alpha":
        raise ValueError("relu=True cannot be combined with mode='alpha', which is for SELU.")


def _parse_traceable_probability(p: Probability, keep_prob: Probability) -> float:
    """Return the drop probability. An fx Proxy takes the role of a float."""
    if isinstance(p, torch.fx.Proxy) and keep_prob is None:
        return cast(float, p)
    return parse_drop_probability(p, keep_prob)


def _check_operands(
    input: Tensor, axes: tuple[int, ...], bias: Tensor | None, residual: Tensor | None
) -> None:
    _check_is_tensor(input, "input")
    shape = tuple(input.shape)
    get_mask_shape(shape, axes)
    if bias is not None and not shape:
        raise ValueError("bias is added along the last axis, but input is 0-d; add it beforehand.")
    for name, operand, expected_shape in ("bias", bias, shape[-1:]), ("residual", residual, shape):
        if operand is None or isinstance(operand, torch.fx.Proxy):
            continue
        _check_is_tensor(operand, name)
        if operand.is_complex():
            raise TypeError(f"{name} has dtype {operand.dtype}; pass a real tensor.")
        if tuple(operand.shape) != expected_shape:
            raise ValueError(
                f"{name} has shape {tuple(operand.shape)}, but an input of shape {shape} requires "
                f"{expected_shape}."
            )


def _check_is_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; pass a tensor.")


def _check_key_support(input: Tensor, training: bool) -> None:
    if isinstance(input, torch.fx.Proxy) or is_exporting():
        raise RuntimeError(
            "key cannot be used in an export or trace, which contains PyTorch's own dropout; "
            "pass key=None there."
        )
    _check_is_tensor(input, "input")
    if input.dtype not in DTYPE_NAMES or input.layout != torch.strided or input.is_nested:
        raise TypeError(
            f"key requires a strided floating-point input that is not nested, but input has dtype "
            f"{input.dtype} and layout {input.layout}; convert it, or pass key=None."
        )
    if type(training) is not bool:
        raise TypeError(f"training is {training!r}; pass True or False.")


def _have_known_types(input: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    return (
        has_known_type(input)
        and (bias is None or has_known_type(bias))
        and (residual is None or has_known_type(residual))
    )


def _promote_operands(
    input: Tensor, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Convert the operands to the dtype of their sum. Under autocast, their dtypes often differ."""
    dtype = input.dtype
    if (bias is None or bias.dtype == dtype) and (residual is None or residual.dtype == dtype):
        return input, bias, residual
    for operand in bias, residual:
        dtype = dtype if operand is None else torch.promote_types(dtype, operand.dtype)
    return (
        input.to(dtype),
        None if bias is None else bias.to(dtype),
        None if residual is None else residual.to(dtype),
    )
