"""The kernels that `enable()` registers for PyTorch's operators.

Each returns None to leave a call to PyTorch's own kernel. A dropout call that is left to PyTorch
still gets its mask from `native_dropout` or `bernoulli_`, which draw the same key.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import MAX_AXES, Mode
from . import _cpu
from ._autograd import apply_keyed_dropout
from ._composite import generate_mask_like
from ._dispatch import (
    BUILTIN,
    COMPOSITE,
    DTENSOR,
    DTYPE_NAMES,
    KERNEL,
    has_kernel_format,
    is_empty,
    is_expanded,
    select_implementation,
)
from ._private_api import shares_storage
from ._settings import DropoutSettings, draw_key

# Below this keep probability, the drop probability would round to 1.
_MIN_KEEP_PROBABILITY = 1e-16
_INTEGER_DTYPES = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_SAMPLE_DTYPES = {torch.bool, *_INTEGER_DTYPES, *DTYPE_NAMES}


class DropoutVariant(NamedTuple):
    """What distinguishes `aten::dropout` from its alpha, feature and in-place forms."""

    mode: Mode
    per_channel: bool
    inplace: bool


def dropout(variant: DropoutVariant, input: Tensor, p: float, train: bool) -> Tensor | None:
    """Override one variant of `aten::dropout`."""
    mode, per_channel, inplace = variant
    if not train and type(input) is Tensor and 0 <= p <= 1:
        return input
    if not train or not 0 < p < 1:
        return None
    implementation = select_implementation(input)
    if implementation is BUILTIN or implementation is COMPOSITE or is_empty(input):
        return None
    mask_shape = tuple(input.shape)
    if per_channel:
        if input.ndim < 2:
            return None
        mask_shape = mask_shape[:2] + (1,) * (input.ndim - 2)
    settings = DropoutSettings(draw_key(implementation), p, mask_shape, mode, multiplies=True)
    return apply_keyed_dropout(input, settings, implementation, out=input if inplace else None)


def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor] | None:
    """Override the CPU kernel of `aten::native_dropout`, which also returns its mask."""
    if train is False or not 0 <= p <= 1 or not has_kernel_format(input) or is_empty(input):
        return None
    settings = DropoutSettings(draw_key(KERNEL), p, input.shape, multiplies=True)
    output, mask = torch.empty_like(input), torch.empty_like(input, dtype=torch.bool)
    return _cpu.apply_dropout(input, output, settings, byte_mask_out=mask), mask


def traced_native_dropout(
    input: Tensor, p: float, train: bool | None
) -> tuple[Tensor, Tensor] | None:
    """Override `aten::native_dropout` in torch.compile, where Inductor's generator is slow."""
    if train is False or not 0 < p < 1:
        return None
    implementation = select_implementation(input)
    if implementation is BUILTIN:
        return None
    settings = DropoutSettings(draw_key(implementation), p, input.shape, multiplies=True)
    # The compiler removes the mask from the graph if nothing reads it.
    if implementation is DTENSOR:
        mask = apply_keyed_dropout(torch.ones_like(input), settings, implementation) > 0
    else:
        mask = generate_mask_like(input, settings) > 0
    return apply_keyed_dropout(input, settings, implementation), mask


def native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor | None:
    """Override the CPU kernel of `aten::native_dropout_backward`."""
    if not has_kernel_format(grad) or mask.dtype != torch.bool or grad.shape != mask.shape:
        return None
    # The gradient of a sum is expanded from one value, so the mask determines the memory order.
    out = torch.empty_like(mask if 0 in grad.stride() else grad, dtype=grad.dtype)
    return _cpu.apply_byte_mask(grad, out, mask, scale=scale, multiplies=True)


def bernoulli_scalar(
    out: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None
) -> Tensor | None:
    """Override the CPU kernel of `aten::bernoulli_.float`. `p` is the probability of 1."""
    if not _MIN_KEEP_PROBABILITY <= p <= 1 or not _can_sample_into(out):
        return None
    settings = DropoutSettings(draw_key(KERNEL, generator), 1.0 - p, out.shape, "unscaled")
    if out.dtype in DTYPE_NAMES:
        return _cpu.fill_factors(out, settings)
    return _store_samples(_cpu.fill_mask(_get_sample_buffer(out), settings), out)


def bernoulli_tensor(
    out: Tensor, p: Tensor, *, generator: torch.Generator | None = None
) -> Tensor | None:
    """Override the CPU kernel of `aten::bernoulli_.Tensor`, which `torch.bernoulli` calls."""
    if not has_kernel_format(p) or not _can_sample_into(out):
        return None
    probabilities = (p.clone() if shares_storage(p, out) else p).expand_as(out)
    if not _cpu.are_valid_probabilities(p):
        return None  # No key has been drawn, and PyTorch's kernel raises the error.
    samples = _get_sample_buffer(out)
    _cpu.sample_bernoulli(probabilities, samples, draw_key(KERNEL, generator))
    return _store_samples(samples, out)


def bernoulli_out(
    p: Tensor, *, generator: torch.Generator | None = None, out: Tensor
) -> Tensor | None:
    """Override the CPU kernel of `aten::bernoulli.out`."""
    if is_empty(out):
        out.resize_(p.shape)
    # PyTorch's kernel warns about any other change of shape.
    return bernoulli_tensor(out, p, generator=generator) if out.shape == p.shape else None


def _can_sample_into(out: Tensor) -> bool:
    """PyTorch's kernel raises for an expanded tensor, and draws nothing for an empty one."""
    has_supported_format = out.dtype in _SAMPLE_DTYPES and out.ndim <= MAX_AXES
    return has_supported_format and not is_empty(out) and not is_expanded(out)


def _get_sample_buffer(out: Tensor) -> Tensor:
    """Return `out`, or a bool tensor if its dtype is one that the kernel cannot write."""
    return torch.empty_like(out, dtype=torch.bool) if out.dtype in _INTEGER_DTYPES else out


def _store_samples(samples: Tensor, out: Tensor) -> Tensor:
    return out if samples is out else out.copy_(samples)
