"""Joins the predictions for the batches of a data set along their first axis."""

from typing import Any

import numpy as np

from .prediction import Prediction
from .statistics import StatisticsOptions
from .trees import Path, format_output_path, get_leaves, map_leaves


class PredictionConcatenator:
    """Collects one tree of `Prediction`s per batch, and validates each as it arrives."""

    def __init__(self, options: StatisticsOptions) -> None:
        self.options = options
        self.batch_count = 0
        self._first_tree: Any = None
        self._predictions: dict[Path, list[Prediction]] = {}

    def add_batch(self, tree: Any) -> None:
        """Append the rows of `tree`, or raise ValueError if they do not match earlier rows."""
        leaves = get_leaves(tree)
        if self.batch_count == 0:
            self._first_tree, self._predictions = tree, {path: [] for path in leaves}
        elif leaves.keys() != self._predictions.keys():
            raise ValueError(
                f"The model returned {', '.join(map(format_output_path, self._predictions))} for "
                f"batch 0 and {', '.join(map(format_output_path, leaves))} for batch "
                f"{self.batch_count}; it must return one structure for all batches."
            )
        for path, prediction in leaves.items():
            self._predictions[path].append(prediction)
            self._check_shape(path, prediction.mean.shape)
        self.batch_count += 1

    def concatenate_batches(self) -> Any:
        """Return one tree whose `Prediction`s hold the rows of all batches."""
        return map_leaves(
            lambda _, path: self._concatenate_rows(self._predictions[path]), self._first_tree
        )

    def _check_shape(self, path: Path, shape: tuple[int, ...]) -> None:
        name, first_shape = format_output_path(path), self._predictions[path][0].mean.shape
        if not shape:
            raise ValueError(
                f"The model's {name} is a scalar, so it has no rows to concatenate; return only "
                "arrays whose first axis is the batch."
            )
        if shape[1:] != first_shape[1:]:
            raise ValueError(
                f"The model's {name} has shape {first_shape} for batch 0 and {shape} for batch "
                f"{self.batch_count}, but only the first axis may differ. Pad all batches to one "
                "length, or call predict on each batch."
            )
        needs_classes = self.options.from_logits or self.options.is_geometric
        if needs_classes and self._is_class_axis_first(len(shape)):
            raise ValueError(
                f"class_axis={self.options.class_axis} is the batch axis of the model's {name}, "
                f"which has shape {shape}; for binary labels, pass class_axis=None."
            )

    def _is_class_axis_first(self, ndim: int) -> bool:
        return self.options.class_axis in (0, -ndim)

    def _concatenate_rows(self, batches: list[Prediction]) -> Prediction:
        entropies = samples = None
        has_entropies = all(batch._entropies is not None for batch in batches)
        if has_entropies and not self._is_class_axis_first(batches[0].mean.ndim):
            entropies = (
                np.concatenate([batch.entropy for batch in batches]),
                np.concatenate([batch.mutual_information for batch in batches]),
            )
        if sample_arrays := [batch.samples for batch in batches if batch.samples is not None]:
            samples = np.concatenate(sample_arrays, axis=1)
        mean = np.concatenate([batch.mean for batch in batches])
        var = np.concatenate([batch.var for batch in batches])
        return Prediction(mean, var, batches[0].networks, entropies, samples)
