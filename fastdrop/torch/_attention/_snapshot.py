"""Private copies of the operands that blockwise attention needs in backward.

PyTorch's attention saves derived values. So its callers may modify a query, key or mask after the
call, or pass inference tensors, which autograd refuses to save. Copies allow the same here.

A copy of the mask in each layer would take quadratic memory per layer. So calls whose masks are
equal share one copy, for as long as an autograd graph references it.
"""

import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._ops import define_operator, library
from ._shapes import is_known_true

# Models alternate between few masks, such as a sliding window and a full causal mask.
MAX_SHARED_COPIES = 4

_shared_copies: deque[tuple[torch.dtype, weakref.ref[UntypedStorage]]] = deque(
    maxlen=MAX_SHARED_COPIES
)


def copy_operand(operand: Tensor, *, is_traced: bool) -> Tensor:
    """Return a differentiable copy that a compiler does not optimize away."""
    if is_traced:
        return snapshot(operand, shared=False)  # type: ignore[no-any-return]
    return operand.clone(memory_format=torch.contiguous_format)


def copy_attn_mask(attn_mask: Tensor, *, is_traced: bool) -> Tensor:
    """Return a differentiable copy, which may share memory with those of other calls.

    A compiled graph may overwrite its buffers, so it cannot share. There the compiler itself
    merges the copies of one mask.
    """
    return snapshot(attn_mask, shared=not is_traced)  # type: ignore[no-any-return]


def _remove_broadcast(tensor: Tensor) -> Tensor:
    """Return the view in which each axis of stride 0 has length 1."""
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _get_snapshot_strides(input: Tensor) -> list[int]:
    """Return strides in C order, except that a broadcast axis stays broadcast."""
    strides, element_count = [], 1
    for length, stride in zip(input.shape[::-1], input.stride()[::-1], strict=True):
        is_broadcast = is_known_true(stride == 0)
        strides.append(0 if is_broadcast else element_count)
        element_count *= 1 if is_broadcast else length
    return strides[::-1]


def _allocate_snapshot(input: Tensor, shared: bool) -> Tensor:
    return input.new_empty_strided(input.shape, _get_snapshot_strides(input))


def _find_shared_copy(input: Tensor) -> Tensor | None:
    """Compare values, since version counters miss writes through `.data` or NumPy."""
    values = _remove_broadcast(input)
    for dtype, storage_reference in _shared_copies.copy():  # Other threads may append.
        storage = storage_reference()
        if storage is not None and dtype == input.dtype and storage.nbytes() == values.nbytes:
            copy = input.new_empty(0).set_(storage, 0, input.shape, _get_snapshot_strides(input))
            if torch.equal(_remove_broadcast(copy), values):
                return copy
    return None


def _create_snapshot(input: Tensor, shared: bool) -> Tensor:
    if shared and (copy := _find_shared_copy(input)) is not None:
        return copy
    copy = _allocate_snapshot(input, shared)
    _remove_broadcast(copy).copy_(_remove_broadcast(input))
    if shared:
        _shared_copies.append((copy.dtype, weakref.ref(copy.untyped_storage())))
    return copy


def _setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.set_materialize_grads(False)


def _pass_gradient(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
    return grad, None


# Returns a copy of `input`. With `shared`, that may alias an earlier copy with equal values.
snapshot = define_operator(
    "snapshot(Tensor input, bool shared) -> Tensor",
    cpu_kernel=_create_snapshot,
    fake_kernel=_allocate_snapshot,
)
torch.library.register_autograd(snapshot, _pass_gradient, setup_context=_setup_context, lib=library)
