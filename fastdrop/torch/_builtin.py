"""`fastdrop.torch.dropout` in terms of PyTorch's own dropout.

This is what exports and fx graphs contain, and what tensors get that the kernel cannot read.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .._core import Mode
from ._composite import apply_mask


def apply_builtin_dropout(
    input: Tensor,
    p: float,
    *,
    training: bool,
    inplace: bool,
    mode: Mode,
    shared_axes: tuple[int, ...],
    bias: Tensor | None,
    relu: bool,
    residual: Tensor | None,
) -> Tensor:
    """Take the arguments of `fastdrop.torch.dropout`, after validation."""
    if bias is not None or relu or residual is not None:
        values = input if bias is None else input + bias
        values = _apply_builtin_mode(
            values.relu() if relu else values, p, training, mode, shared_axes
        )
        output = values if residual is None else residual + values
    elif inplace and not shared_axes and mode == "inverted":
        return functional.dropout(input, p, training, inplace=True)
    else:
        output = _apply_builtin_mode(input, p, training, mode, shared_axes)
    return input.copy_(output) if inplace and output is not input else output


def sample_shared_factors(
    input: Tensor, shared_axes: tuple[int, ...], drop: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return `drop(ones)`, where `ones` has the shape of `input` but length 1 on `shared_axes`."""
    for axis in shared_axes:
        # Unlike `narrow`, a slice also works on an axis of length 0.
        input = input.transpose(0, axis)[:1].transpose(0, axis)
    return drop(torch.ones_like(input))


def _apply_builtin_mode(
    input: Tensor, p: float, training: bool, mode: Mode, shared_axes: tuple[int, ...]
) -> Tensor:
    # Under fx, `training` may be a Proxy, which has no truth value.
    is_evaluation = training is False
    if mode == "inverted" and (is_evaluation or not shared_axes):
        return functional.dropout(input, p, training)
    if mode == "alpha" and (is_evaluation or not shared_axes):
        return functional.alpha_dropout(input, p, training)
    if is_evaluation:
        return input * (1 - p) if mode == "classic" else input
    factors = sample_shared_factors(
        input, shared_axes, lambda ones: functional.dropout(ones, p, training)
    )
    if mode == "inverted":
        return input * factors
    return apply_mask(input, factors != 0, p=p, mode=mode, multiplies=True)
