"""Dropout for Dask arrays. For any chunking, results equal those of the NumPy functions.

Each bit of a mask is a function of the key and the element's index. So each task generates only
the window of the mask that covers its block, and no bits are stored or transferred.
"""

import math
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._core import (
    Ints,
    Mask,
    Mode,
    Probability,
    Seed,
    apply_mask,
    as_float_array,
    as_shape,
    check_broadcast,
    check_mask,
    create_keyed_view,
    create_mask,
    get_mask_shape,
    import_optional,
    parse_config,
)

import_optional("dask.array", "dask", "fastdrop.dask")

import dask.array as da
from dask.base import normalize_token
from dask.layers import ArraySliceDep

__all__ = ["dropout", "dropout_backward", "dropout_forward"]


def dropout(
    x: da.Array,
    p: Probability = None,
    *,
    keep_prob: Probability = None,
    training: bool = True,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
    rng: Seed = None,
    key: int | None = None,
) -> da.Array:
    """Apply dropout to a Dask array, lazily.

    This call draws the key, so a task that is retried or recomputed gives the same result.

    Args:
        x: A floating-point Dask array of any shape, with known chunk sizes.
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        training: If False, no element is dropped and `rng` does not advance.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `fastdrop.dropout`.
        shared_axes: Axes along which the mask is broadcast.
        rng: The source of the key, as in `fastdrop.dropout`.
        key: An int in [0, 2**128) that determines the mask. Mutually exclusive with `rng`.

    Returns:
        A Dask array with the shape, chunks and dtype of `x`, in native byte order.

    Raises:
        ValueError: As in `fastdrop.dropout`, or if a chunk size is unknown.
        TypeError: As in `fastdrop.dropout`, or if `x` is not a Dask array.

    Example:
        >>> import dask.array as da, fastdrop.dask
        >>> y = fastdrop.dask.dropout(da.ones(100, chunks=30), 0.1, key=7)
        >>> np.array_equal(y.compute(), fd.dropout(np.ones(100), 0.1, key=7))
        True
    """
    y, _ = dropout_forward(
        x,
        p,
        keep_prob=keep_prob,
        training=training,
        mode=mode,
        shared_axes=shared_axes,
        rng=rng,
        key=key,
    )
    return y


def dropout_forward(
    x: da.Array,
    p: Probability = None,
    *,
    keep_prob: Probability = None,
    training: bool = True,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
    rng: Seed = None,
    key: int | None = None,
) -> tuple[da.Array, Mask]:
    """Apply dropout as `dropout` does, and also return the mask for `dropout_backward`.

    Args:
        x: A floating-point Dask array of any shape, with known chunk sizes.
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        training: If False, no element is dropped and `rng` does not advance.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `fastdrop.dropout`.
        shared_axes: Axes along which the mask is broadcast.
        rng: The source of the key, as in `fastdrop.dropout`.
        key: An int in [0, 2**128) that determines the mask. Mutually exclusive with `rng`.

    Returns:
        `(y, mask)`, where `y` is the result of `dropout`. The mask stores only its key. It has
        the shape of `x`, with length 1 on the shared axes.

    Raises:
        ValueError: As in `dropout`.
        TypeError: As in `dropout`.

    Example:
        >>> import dask.array as da, fastdrop.dask
        >>> y, mask = fastdrop.dask.dropout_forward(da.ones((40, 50), chunks=20), 0.1)
        >>> mask.shape, mask.nbytes
        ((40, 50), 0)
    """
    config = parse_config(p, keep_prob, mode, training)
    _check_dask_array(x, "x")
    mask_shape = get_mask_shape(as_shape(x.shape), shared_axes)
    mask = create_mask(create_keyed_view(mask_shape, config, rng, key))
    return _apply_blockwise(x, mask, backward=False), mask


def dropout_backward(grad: da.Array, mask: Mask) -> da.Array:
    """Compute the gradient with respect to the input of `dropout_forward`, lazily.

    Args:
        grad: The gradient with respect to the output: a floating-point Dask array, to whose
            shape `mask` must broadcast. Its chunks need not match those of the input.
        mask: The mask of the forward pass. It may also come from the NumPy functions.

    Returns:
        A Dask array with the shape, chunks and dtype of `grad`, in native byte order.

    Raises:
        ValueError: If `mask` does not broadcast to `grad`, or a chunk size is unknown.
        TypeError: If `mask` is not a `Mask`, or `grad` is not a floating-point Dask array.

    Example:
        >>> import dask.array as da, fastdrop.dask
        >>> mask = fd.Mask.from_array([True, False, True], 0.5)
        >>> fastdrop.dask.dropout_backward(da.ones(3, chunks=2), mask).compute()
        array([2., 0., 2.])
    """
    check_mask(mask)
    _check_dask_array(grad, "grad")
    check_broadcast(mask.shape, as_shape(grad.shape), "grad")
    if mask.nbytes and mask.key is not None:  # Send the key to the workers instead of the bits.
        mask = Mask(mask.shape, mask.p, mode=mask.mode, key=mask.key)
    return _apply_blockwise(grad, mask, backward=True)


def _check_dask_array(array: object, name: str) -> None:
    """Raise unless the argument `name` is a floating-point Dask array with known chunk sizes."""
    if not isinstance(array, da.Array):
        raise TypeError(
            f"{name} is a {type(array).__name__}; pass a Dask array, or use the function of the "
            "same name in fastdrop for NumPy arrays."
        )
    as_float_array(da.utils.meta_from_array(array), name)  # Checks the blocks' type and dtype.
    if any(map(math.isnan, array.shape)):
        raise ValueError(
            f"{name} has unknown chunk sizes, but the mask depends on each element's index; "
            f"call {name}.compute_chunk_sizes() first."
        )


class _MaskWindowDep(ArraySliceDep):
    """A `blockwise` argument that passes each task only the mask window of its block."""

    def __init__(self, mask: Mask, array: da.Array) -> None:
        super().__init__(array.chunks)
        self.mask = mask.broadcast_to(array.shape)

    def __getitem__(self, block_index: tuple[int, ...]) -> Any:
        return self.mask[super().__getitem__(block_index)]


@normalize_token.register(_MaskWindowDep)  # type: ignore[untyped-decorator]
def _normalize_mask_windows(windows: _MaskWindowDep) -> object:
    """Include the mask in task names. Dask tokenizes an `ArraySliceDep` by its chunks alone."""
    return windows.chunks, pickle.dumps(windows.mask)


def _apply_blockwise(array: da.Array, mask: Mask, *, backward: bool) -> da.Array:
    """Build the graph that applies `mask` to `array`, with one task per block."""
    axes = tuple(range(array.ndim))
    return da.blockwise(  # type: ignore[no-any-return]
        _apply_to_block,
        axes,
        # Each argument is followed by its axes, or by None if it is a constant.
        *(array, axes),
        *(_MaskWindowDep(mask, array), axes),
        *(backward, None),
        token="dropout_backward" if backward else "dropout",
        align_arrays=False,
        meta=da.utils.meta_from_array(array, dtype=array.dtype.newbyteorder("=")),
    )


def _apply_to_block(block: NDArray[Any], window: Mask, backward: bool) -> NDArray[Any]:
    # Require equal shapes: a window of length 1 would silently broadcast over a longer block.
    if np.shape(block) != window.shape:
        raise ValueError(
            f"A block has shape {np.shape(block)}, but the array's chunks specify {window.shape}, "
            "and the mask depends on each element's index; correct the chunks, for example with "
            "x.compute_chunk_sizes()."
        )
    # Dask already runs one task on each core.
    return apply_mask(window, block, None, backward, max_threads=1)
