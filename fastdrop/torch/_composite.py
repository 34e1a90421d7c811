"""Applies a mask with PyTorch's own operations, which work on any tensor and under any transform.

The arithmetic is that of the kernel, step by step, so the results have the same bits.
"""

import torch
from torch import Tensor

from .._core import Mode, parse_config
from ._ops import generate_mask
from ._private_api import assume_constant_result
from ._settings import DropoutSettings


def generate_mask_like(input: Tensor, settings: DropoutSettings) -> Tensor:
    """Return the mask as uint8, on the device of `input`, and channels-last if `input` is."""
    axis_order = list(range(len(settings.mask_shape)))
    if len(axis_order) > 3 and input.layout == torch.strided and input.stride(1) == 1:
        axis_order.append(axis_order.pop(1))
    return generate_mask(axis_order, *settings).to(input.device)  # type: ignore[no-any-return]


def apply_mask(
    input: Tensor,
    mask: Tensor,
    *,
    p: float,
    mode: Mode = "inverted",
    training: bool = True,
    multiplies: bool = False,
    backward: bool = False,
    bias: Tensor | None = None,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Return `residual + dropout(relu(input + bias))` for a `mask` of zeros and ones."""
    scale, shift, fill = _get_constants(p, mode, training, backward)
    compute_dtype = torch.promote_types(input.dtype, torch.float32)
    values, mask = input.to(compute_dtype), mask.to(compute_dtype)
    if bias is not None:
        values = values + bias
    # A gradient may be sparse, which `where` does not support.
    if multiplies or input.layout != torch.strided:
        values = values * mask * scale
        if fill:
            values = values + torch.full_like(mask, fill).masked_fill(mask > 0, shift)
    else:
        is_kept = (mask > 0) & ~(values <= 0) if relu else mask > 0
        values = torch.where(is_kept, values * scale + shift if shift else values * scale, fill)
    if residual is not None:
        values = residual + values
    return values.to(input.dtype)


def apply_composite(
    input: Tensor,
    settings: DropoutSettings,
    *,
    backward: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Generate the mask of `settings`, and apply it to `input`."""
    return apply_mask(
        input,
        generate_mask_like(input, settings),
        p=settings.p,
        mode=settings.mode,
        training=settings.training,
        multiplies=settings.multiplies,
        backward=backward,
        bias=bias,
        relu=settings.relu,
        residual=residual,
    )


@assume_constant_result
def _get_constants(
    p: float, mode: Mode, training: bool, backward: bool
) -> tuple[float, float, float]:
    """Return (scale, shift, fill). Dynamo cannot trace the extension, so it stores the result."""
    return parse_config(p, None, mode, training).get_constants(backward)
