"""Calls the kernel on the memory of dense CPU tensors, on PyTorch's threads.

No function here checks its tensors: `select_implementation` or the dispatcher must have done so.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import (
    MaskView,
    apply_to_buffers,
    are_probabilities_valid,
    create_view_from_words,
    fill_mask_buffer,
    parse_config,
    sample_bernoulli_buffers,
    select_from_buffers,
)
from ._dispatch import DTYPE_NAMES
from ._private_api import (
    ProfilerEvent,
    get_parallel_for_address,
    get_read_only_address,
    is_profiler_enabled,
)
from ._settings import DropoutSettings

# PyTorch's threads spin between operations, so fastdrop's own pool would wait for their cores.
_PARALLEL_FOR_ADDRESS = get_parallel_for_address()
_ONES = {dtype: torch.ones((), dtype=dtype, device="cpu") for dtype in DTYPE_NAMES}


def apply_dropout(
    input: Tensor,
    out: Tensor,
    settings: DropoutSettings,
    *,
    backward: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    packed_mask_out: Tensor | None = None,
    byte_mask_out: Tensor | None = None,
) -> Tensor:
    """Write the forward or backward pass of `input` to `out`, which may be `input`. Return it."""
    kernel = apply_to_buffers
    if is_profiler_enabled():
        kernel = _add_profiler_event(kernel, "backward_kernel" if backward else "forward_kernel")
    packed_mask = settings.packed_mask
    # The helpers below are inlined for the usual arguments, as a small call is all overhead.
    kernel(
        _create_view(settings),
        out.shape,
        DTYPE_NAMES[input.dtype],
        (torch.get_num_threads(), _PARALLEL_FOR_ADDRESS),
        # `out` comes first, because `data_ptr()` moves the data of a copy-on-write tensor.
        out=(out.data_ptr(), out.stride()),
        x=(get_read_only_address(input), input.stride()),
        bias=None if bias is None else _describe_input(bias),
        residual=None if residual is None else _describe_input(residual),
        byte_mask_out=None if byte_mask_out is None else _describe_output(byte_mask_out),
        packed_mask=0 if packed_mask is None else get_read_only_address(packed_mask),
        packed_mask_out=0 if packed_mask_out is None else packed_mask_out.data_ptr(),
        relu=settings.relu,
        backward=backward,
        multiplies=settings.multiplies,
    )
    return out


def fill_factors(out: Tensor, settings: DropoutSettings) -> Tensor:
    """Write the dropout of a tensor of ones to `out`. Return it."""
    return apply_dropout(_ONES[out.dtype], out, settings)


def fill_mask(out: Tensor, settings: DropoutSettings) -> Tensor:
    """Write the mask to `out`, a bool or uint8 tensor. Return it."""
    packed_mask = settings.packed_mask
    _add_profiler_event(fill_mask_buffer, "mask_kernel")(
        _create_view(settings),
        out.shape,
        _get_threads(),
        out=_describe_output(out),
        packed_mask=0 if packed_mask is None else get_read_only_address(packed_mask),
    )
    return out


def apply_byte_mask(
    input: Tensor,
    out: Tensor,
    byte_mask: Tensor,
    *,
    scale: float = 1.0,
    fill: float = 0.0,
    multiplies: bool = False,
) -> Tensor:
    """Write `where(byte_mask, input * scale, fill)` to `out`. Return it. All have one shape."""
    _add_profiler_event(select_from_buffers, "select_kernel")(
        out.shape,
        DTYPE_NAMES[input.dtype],
        _get_threads(),
        out=_describe_output(out),
        x=_describe_input(input),
        byte_mask=_describe_input(byte_mask),
        scale=scale,
        fill=fill,
        multiplies=multiplies,
    )
    return out


def are_valid_probabilities(probabilities: Tensor) -> bool:
    """Return whether all elements are in [0, 1]."""
    return are_probabilities_valid(
        probabilities.shape,
        probabilities=_describe_input(probabilities),
        probability_dtype=DTYPE_NAMES[probabilities.dtype],
        threads=_get_threads(),
    )


def sample_bernoulli(probabilities: Tensor, out: Tensor, key: Tensor) -> None:
    """Write 1 to `out` with the valid `probabilities`, which have its shape, and otherwise 0."""
    _add_profiler_event(sample_bernoulli_buffers, "bernoulli_kernel")(
        _create_view(DropoutSettings(key, 0.0, out.shape)),
        out.shape,
        out=_describe_output(out),
        out_dtype=DTYPE_NAMES.get(out.dtype, "bool"),
        probabilities=_describe_input(probabilities),
        probability_dtype=DTYPE_NAMES[probabilities.dtype],
        threads=_get_threads(),
        validate=False,
    )


def _create_view(settings: DropoutSettings) -> MaskView:
    config = parse_config(settings.p, None, settings.mode, settings.training)
    view = create_view_from_words(tuple(settings.mask_shape), config, settings.key.tolist())
    if settings.mask_strides is None:
        return view
    return view.view(view.shape, tuple(settings.mask_strides), settings.mask_offset)


def _describe_input(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    return get_read_only_address(tensor), tensor.stride()


def _describe_output(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.stride()


def _get_threads() -> tuple[int, int]:
    """Return PyTorch's thread count, and the address of its parallel loop."""
    return torch.get_num_threads(), _PARALLEL_FOR_ADDRESS


def _add_profiler_event[**Parameters, Result](
    kernel: Callable[Parameters, Result], name: str
) -> Callable[Parameters, Result]:
    """Return `kernel`, wrapped in the event `fastdrop::<name>` if the profiler is running."""
    if not is_profiler_enabled():
        return kernel

    def run_in_event(*arguments: Parameters.args, **options: Parameters.kwargs) -> Any:
        with ProfilerEvent(f"fastdrop::{name}"):
            return kernel(*arguments, **options)

    return run_in_event
