"""Decides which implementation of dropout a tensor gets.

The kernel reads memory directly, which bypasses PyTorch's dispatcher. That is right only while
nothing needs to see the operation: no tracer, dispatch mode, transform or tensor subclass.
"""

import sys
from enum import Enum, auto
from typing import Any

import torch
import torch.compiler.config
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.compiler import is_dynamo_compiling

from .. import __version__
from .._core import MAX_AXES
from ._private_api import (
    are_transforms_active,
    assume_constant_result,
    get_tensor_dispatch_keys,
    get_thread_dispatch_keys,
    has_plain_local_tensor,
    is_compiling_without_export,
    is_tracing_mode_active,
    is_transform_wrapper,
)


class Implementation(Enum):
    """The ways to compute dropout. All but `BUILTIN` give the same mask for one key."""

    KERNEL = auto()  # The kernel, called directly on tensor memory.
    OPERATOR = auto()  # The kernel behind an operator, which modes and torch.compile can see.
    COMPOSITE = auto()  # The kernel generates a byte mask, and PyTorch's operations apply it.
    DTENSOR = auto()  # The kernel on each rank's shard, with that shard's window of the mask.
    BUILTIN = auto()  # PyTorch's own dropout.


KERNEL, OPERATOR, COMPOSITE, DTENSOR, BUILTIN = Implementation

BASE_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
DTYPE_NAMES = {
    torch.float32: "float32",
    torch.float64: "float64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}


_compile_cache_tag = f"+fastdrop-{__version__}"


def _encode_key_set(*keys: DispatchKey) -> int:
    key_set = DispatchKeySet(keys[0])
    for key in keys[1:]:
        key_set = key_set.add(key)
    return key_set.raw_repr()


# The dispatch keys of a dense CPU tensor, created inside and outside inference mode.
_INFERENCE_KEYS = DispatchKey.CPU, DispatchKey.AutocastCPU
_DENSE_TENSOR_KEY_SETS = {
    _encode_key_set(*_INFERENCE_KEYS),
    _encode_key_set(*_INFERENCE_KEYS, DispatchKey.ADInplaceOrView, DispatchKey.AutogradCPU),
}
# The dispatch keys of a thread in plain eager mode, inside and outside inference mode.
_EAGER_THREAD_KEY_SETS = {
    _encode_key_set(DispatchKey.BackendSelect),
    _encode_key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView),
}


def select_implementation(input: Tensor, *operands: Tensor | None) -> Implementation:
    """Return the implementation for an operation on `input` and `operands`, in this thread.

    Only the format of `input` is checked. An operand that is None is ignored.
    """
    if not has_kernel_format(input):
        return BUILTIN
    if type(input) is not Tensor and is_dtensor(input):
        return _select_for_dtensor(input, *operands)
    if is_dynamo_compiling():
        return _select_for_tracer(input, *operands)
    thread_keys = get_thread_dispatch_keys()
    if thread_keys.raw_repr() in _EAGER_THREAD_KEY_SETS:
        implementation = KERNEL
    elif _has_tracing_keys(thread_keys):
        return _select_for_tracer(input, *operands)
    elif are_transforms_active():
        return COMPOSITE if _are_strided_cpu_tensors(input, *operands) else BUILTIN
    else:
        implementation = OPERATOR
    for tensor in (input, *operands):
        if (
            tensor is not None
            and get_tensor_dispatch_keys(tensor).raw_repr() not in _DENSE_TENSOR_KEY_SETS
        ):
            return BUILTIN
    return implementation


def has_kernel_format(tensor: Tensor) -> bool:
    """Return whether the kernel supports the dtype and the number of axes of `tensor`."""
    return tensor.dtype in DTYPE_NAMES and tensor.ndim <= MAX_AXES


def has_known_type(tensor: Tensor) -> bool:
    """Return False for a subclass that might implement only PyTorch's own functions."""
    return type(tensor) in BASE_TENSOR_TYPES or is_dtensor(tensor)


def is_dtensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without the seconds that importing that class takes."""
    return _is_dtensor_type(type(tensor))


def are_dtensors(input: Any, *operands: Any) -> bool:
    """Return whether `input` and all operands other than None are DTensors on one mesh."""
    return is_dtensor(input) and all(
        operand is None or (is_dtensor(operand) and operand.device_mesh == input.device_mesh)
        for operand in operands
    )


def extend_compile_cache_tag(suffix: str) -> None:
    """Keep graphs that are compiled from now on apart from earlier ones, in the caches on disk."""
    global _compile_cache_tag
    _compile_cache_tag += suffix


def is_tracing() -> bool:
    """Return whether this thread records a graph, for the compiler or for an export."""
    return is_dynamo_compiling() or _has_tracing_keys(get_thread_dispatch_keys())


def is_exporting() -> bool:
    """Return whether this thread records a graph that must run without fastdrop."""
    return is_tracing() and not is_compiling_without_export()


def uses_python_dispatcher() -> bool:
    """Return whether this thread uses the Python dispatcher, as the compiler's tracers do."""
    return get_thread_dispatch_keys().has(DispatchKey.PythonDispatcher)


def is_empty(tensor: Tensor) -> bool:
    """Return whether `tensor` has no elements. It skips a symbolic size, which may be unknown."""
    return not is_dynamo_compiling() and type(count := tensor.numel()) is int and count == 0


def is_expanded(tensor: Tensor) -> bool:
    """Return whether a zero stride makes elements share memory. PyTorch rejects writes to those."""
    strides = tensor.stride()
    return 0 in strides and any(
        length > 1 and stride == 0 for length, stride in zip(tensor.shape, strides, strict=True)
    )


def _has_tracing_keys(thread_keys: DispatchKeySet) -> bool:
    return (
        torch.jit.is_tracing()
        or thread_keys.has(DispatchKey.PreDispatch)
        or thread_keys.has(DispatchKey.PythonDispatcher)
        or is_tracing_mode_active()
    )


@assume_constant_result
def _is_dtensor_type(tensor_type: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return tensor_type is getattr(module, "DTensor", None)


def _select_for_dtensor(input: Any, *operands: Tensor | None) -> Implementation:
    if not input.is_cpu or are_transforms_active():
        return BUILTIN
    if is_tracing():
        if not is_compiling_without_export():
            return BUILTIN
        if not is_dynamo_compiling():
            # The graph holds this rank's offset into the mask, so ranks must not share it.
            _tag_compile_caches(f"-rank-{torch.distributed.get_rank()};")
    elif not has_plain_local_tensor(input):
        return BUILTIN
    # Other placements, such as strided shards, give a rank more than one window.
    is_single_window = all(
        placement.is_shard() or placement.is_replicate() or placement.is_partial()
        for placement in input.placements
    )
    return DTENSOR if is_single_window and are_dtensors(input, *operands) else BUILTIN


def _select_for_tracer(*tensors: Tensor | None) -> Implementation:
    if not is_compiling_without_export() or not _are_strided_cpu_tensors(*tensors):
        return BUILTIN
    if is_dynamo_compiling():
        return COMPOSITE if are_transforms_active() else OPERATOR
    _tag_compile_caches()
    # A transform is inactive while it runs a kernel, but its wrappers still arrive there.
    has_wrappers = any(tensor is not None and is_transform_wrapper(tensor) for tensor in tensors)
    return COMPOSITE if has_wrappers or are_transforms_active() else OPERATOR


def _tag_compile_caches(suffix: str = "") -> None:
    """Add fastdrop's version and state to the keys of the compiler's caches on disk.

    One graph compiles to different code with and without fastdrop, and processes share the caches.
    Dynamo runs each operator once before any cache is consulted, so the tag is set in time.
    """
    tag = _compile_cache_tag + suffix
    if tag not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += tag


def _are_strided_cpu_tensors(*tensors: Tensor | None) -> bool:
    """Unlike a test of dispatch keys, this accepts the tensors of tracers and transforms."""
    for tensor in tensors:
        if tensor is None:
            continue
        is_wrapper_subclass = hasattr(tensor, "__tensor_flatten__")
        is_strided = tensor.layout == torch.strided and not tensor.is_nested
        if is_wrapper_subclass or not is_strided or not tensor.is_cpu:
            return False
    return True
