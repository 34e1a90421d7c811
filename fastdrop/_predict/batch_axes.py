"""Finds the batch axis of each dropout call, for the `batch_axis` argument of `predict`.

A length alone does not identify it, since a weight may have as many rows as the batch. So the model
runs once on a probe batch of another length. If a call has the mask shape (8, 5) for a batch of 8
and (2, 5) for a batch of 2, its axis 0 is the batch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import Shape, get_mask_shape
from .trees import is_list, map_leaves


class BatchAxisFinder:
    """Shares each mask of a pass along the axis that depends on the batch length."""

    def __init__(
        self, x: object, batch_axis: int, collect_mask_shapes: Callable[[Any], list[Shape]]
    ) -> None:
        """`collect_mask_shapes` runs the model on an input, and returns the shape of each mask."""
        self.batch_axis = batch_axis
        input_shapes: list[Shape] = []
        map_leaves(lambda leaf, _: input_shapes.append(self._get_shape(leaf)), x, is_list)
        input_shape = next(filter(None, input_shapes), ())
        get_mask_shape(input_shape, batch_axis, "batch_axis")  # Validates the axis.
        self.batch_length = input_shape[batch_axis]
        self.probe_length = 3 if self.batch_length == 2 else 2
        self.probe_shapes: list[Shape] = []
        if self.batch_length > 1:
            try:
                probe = map_leaves(lambda leaf, _: self._resize_batch(leaf), x, is_list)
                self.probe_shapes = collect_mask_shapes(probe)
            except Exception as error:
                raise ValueError(
                    f"batch_axis={batch_axis} needs one pass on a batch of {self.probe_length} to "
                    f"distinguish the batch from weights, and that pass raised {error!r}. Let the "
                    "model accept any batch length, or use shared_axes in its dropout calls."
                ) from error
        self.probe_shape_set = set(self.probe_shapes)

    def share_batch_axis(self, call_index: int, shape: Shape) -> Shape:
        """Return the mask `shape` of a dropout call, with length 1 on its batch axis, if any."""
        for axis, length in enumerate(shape):
            probe_shape = (*shape[:axis], self.probe_length, *shape[axis + 1 :])
            if length != self.batch_length or probe_shape not in self.probe_shape_set:
                continue
            # If the probe pass has `shape` too, a weight has it, and only the call index decides.
            is_ambiguous = shape in self.probe_shape_set
            if not is_ambiguous or self.probe_shapes[call_index : call_index + 1] == [probe_shape]:
                return get_mask_shape(shape, axis)
        return shape

    def _resize_batch(self, leaf: Any) -> Any:
        """Return `leaf` with `probe_length` rows, or unchanged if it has no batch axis."""
        shape, axis = self._get_shape(leaf), self.batch_axis
        if not -len(shape) <= axis < len(shape) or shape[axis] != self.batch_length:
            return leaf
        rows = [row % self.batch_length for row in range(self.probe_length)]
        if isinstance(leaf, list):
            return np.take(leaf, rows, axis).tolist() if axis else [leaf[row] for row in rows]
        if hasattr(leaf, "iloc"):  # pandas indexes by label.
            return leaf.take(rows, axis)
        return leaf[(slice(None),) * (axis % len(shape)) + (rows,)]

    def _get_shape(self, leaf: Any) -> Shape:
        if isinstance(leaf, list):  # It may be ragged, which matters only beyond axis 0.
            return np.shape(leaf) if self.batch_axis else (len(leaf),)
        return tuple(getattr(leaf, "shape", ()))
