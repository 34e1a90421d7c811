"""Basic indexing and broadcasting of masks.

A `MaskView` addresses bits as an ndarray addresses elements: index `i` is bit
`offset + sum(i[axis] * strides[axis])` of the stream or of the packed storage. Indexing and
broadcasting only compute a new shape, strides and offset. For example, a mask of shape (4, 6)
has strides (6, 1), and `mask[1:, ::2]` has shape (3, 3), strides (6, 2) and offset 6.
"""

import math
from types import EllipsisType
from typing import SupportsIndex

from ._fastdrop import MAX_AXES, MaskView, check_broadcast
from .validation import Ints, Shape, as_int, as_ints

IndexItem = SupportsIndex | slice | EllipsisType | None
Index = IndexItem | tuple[IndexItem, ...]

# The kernel holds bit indices in int64. This bound is exclusive.
BIT_INDEX_LIMIT = 2**63


def as_shape(value: Ints) -> Shape:
    """Convert the `shape` argument to a shape that the kernel supports."""
    shape = as_ints(value, "shape")
    if len(shape) > MAX_AXES or min(shape, default=0) < 0:
        raise ValueError(f"shape is {shape}; pass up to {MAX_AXES} lengths of 0 or more.")
    # The strides of an empty mask are products of its nonzero lengths, and must not overflow.
    if math.prod(filter(None, shape)) >= BIT_INDEX_LIMIT:
        raise ValueError(f"shape is {shape}; a mask needs fewer than 2**63 elements, so split it.")
    return shape


def check_view_layout(shape: Shape, strides: tuple[int, ...], offset: int) -> None:
    """Raise ValueError for a layout that no sequence of indexing and broadcasting can produce."""
    fits_int64 = all(abs(value) < BIT_INDEX_LIMIT for value in (*strides, offset))
    if len(strides) != len(shape) or not fits_int64:
        raise ValueError(f"strides {strides} and offset {offset} are invalid for shape {shape}.")
    if 0 in shape:
        return
    # Going from the smallest stride up, each must step over all bits that the smaller ones span.
    min_bit_index, span_bits = offset, 1
    for stride, length in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        if stride == 0 or length == 1:
            continue
        if abs(stride) < span_bits:
            raise ValueError(f"strides {strides} make elements of shape {shape} overlap.")
        min_bit_index += min(0, stride * (length - 1))
        span_bits += abs(stride) * (length - 1)
    if min_bit_index < 0 or min_bit_index + span_bits >= BIT_INDEX_LIMIT:
        raise ValueError(f"strides {strides} and offset {offset} address bits outside [0, 2**63).")


def broadcast_view(view: MaskView, shape: Shape) -> MaskView:
    """Broadcast `view` to `shape`, as `np.broadcast_to` does."""
    check_broadcast(view.shape, shape, "a target")
    if shape == view.shape:
        return view
    # Axes of length 1 already have stride 0.
    new_axis_strides = (0,) * (len(shape) - len(view.shape))
    return view.view(shape, new_axis_strides + view.strides, view.offset)


def remove_broadcast(view: MaskView) -> MaskView:
    """Reduce each broadcast axis of `view` to length 1, so that no bit is repeated."""
    shape = tuple(
        length if stride else min(length, 1)
        for length, stride in zip(view.shape, view.strides, strict=True)
    )
    return view.view(shape, view.strides, view.offset)


def index_view(view: MaskView, index: Index) -> MaskView:
    """Apply NumPy's basic indexing to `view`: ints, slices, `...` and None."""
    base_shape, base_strides = view.shape, view.strides
    shape, strides, offset, axis = [], [], view.offset, 0
    for item in _expand_ellipsis(index, base_shape):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        if isinstance(item, slice):
            selected = range(base_shape[axis])[item]
            shape.append(len(selected))
            strides.append(base_strides[axis] * selected.step if len(selected) > 1 else 0)
            offset += base_strides[axis] * selected.start if selected else 0
        else:
            offset += base_strides[axis] * _normalize_index(item, base_shape[axis])
        axis += 1
    if len(shape) > MAX_AXES:
        raise IndexError(f"Index {index!r} would give a mask more than {MAX_AXES} axes.")
    layout = tuple(shape), tuple(strides), offset
    return view if layout == (base_shape, base_strides, view.offset) else view.view(*layout)


def _expand_ellipsis(index: Index, shape: Shape) -> list[IndexItem]:
    """Replace `...` with one full slice per unindexed axis. A missing `...` counts as last."""
    items = list(index) if isinstance(index, tuple) else [index]
    unindexed_axis_count, ellipsis_positions = len(shape), []
    for position, item in enumerate(items):
        if item is ...:
            ellipsis_positions.append(position)
        elif item is not None:
            unindexed_axis_count -= 1
    if unindexed_axis_count < 0 or len(ellipsis_positions) > 1:
        raise IndexError(f"Index {index!r} has too many entries for a mask of shape {shape}.")
    position = ellipsis_positions[0] if ellipsis_positions else len(items)
    items[position : position + 1] = [slice(None)] * unindexed_axis_count
    return items


def _normalize_index(item: object, length: int) -> int:
    """Convert an int index, which may be negative, to one in `range(length)`."""
    try:
        index = as_int(item, "index")
    except TypeError:
        raise TypeError(
            f"A mask takes ints, slices and ... as indices, not {item!r}; "
            "index np.asarray(mask) instead."
        ) from None
    if not -length <= index < length:
        raise IndexError(f"Index {index} is out of range for an axis of length {length}.")
    return index % length
