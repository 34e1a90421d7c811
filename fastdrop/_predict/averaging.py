"""Reduces a stream of forward passes to a tree of `Prediction`s, for every framework."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import import_optional
from .prediction import Prediction
from .statistics import OutputAccumulator, SampleBatch, StatisticsOptions
from .trees import LeafFunction, Path, format_output_path

# Fewer samples are identical by chance too often for that to be reported as an error.
MIN_SAMPLES_FOR_VARIANCE_CHECK = 10

# Averaging identical float64 values can leave a standard deviation of this relative size.
_ROUNDING_TOLERANCE = 1e-14


class ForwardPass(NamedTuple):
    """One run of a model, which yields one sample or, if vectorized, several."""

    output: Any
    weights: Sequence[float]  # One for each sample in `output`.
    total_samples: int  # In all passes together.


def average_passes(
    passes: Iterator[ForwardPass],
    options: StatisticsOptions,
    *,
    map_output: Callable[[LeafFunction, Any], Any],
    convert_leaf: Callable[[Any, str], SampleBatch | None],
    progress: bool,
    get_variance_hint: Callable[[], str | None] = lambda: None,
) -> Any:
    """Return a tree like the passes' outputs, with a `Prediction` in place of each array.

    Args:
        passes: The forward passes, of which there must be at least one.
        options: Which statistics to compute.
        map_output: Maps a function over the leaves of an output, as `map_leaves` does.
        convert_leaf: Converts a leaf, given its name, or returns None to omit it.
        progress: Whether to show a progress bar.
        get_variance_hint: Called after the last pass. If it returns a string, identical samples
            raise a ValueError that ends with it.
    """
    accumulators: dict[Path, OutputAccumulator] = {}
    visited_paths: list[Path] = []
    is_first_pass = True

    def add_leaf(leaf: Any, path: Path) -> OutputAccumulator | None:
        accumulator = accumulators.get(path)
        name = accumulator.name if accumulator else format_output_path(path)
        if (batch := convert_leaf(leaf, name)) is None:
            return None
        visited_paths.append(path)
        if is_first_pass:
            accumulator = OutputAccumulator(batch, name, options, total_samples)
            accumulators[path] = accumulator
        if accumulator:
            accumulator.add_samples(batch.values, weights)
        return accumulator

    for output, weights, total_samples in _show_progress(passes) if progress else passes:  # noqa: B007
        accumulator_tree = map_output(add_leaf, output)
        if not accumulators:
            raise TypeError(
                f"The model returned a {type(output).__name__} with no array in it; it must "
                "return an array, or tuples, dicts and dataclasses of arrays. For other outputs "
                "of a PyTorch model, use fastdrop.torch.sample."
            )
        if accumulators.keys() != set(visited_paths):
            raise ValueError(
                f"The model returned {', '.join(map(format_output_path, accumulators))} and then "
                f"{', '.join(map(format_output_path, visited_paths))}; it must return one "
                "structure in all samples."
            )
        visited_paths.clear()
        is_first_pass = False
        del output  # The next pass can reuse its memory.

    predictions = {
        accumulator: Prediction(*accumulator.compute_statistics())
        for accumulator in accumulators.values()
    }
    if total_samples >= MIN_SAMPLES_FOR_VARIANCE_CHECK and (hint := get_variance_hint()):
        _check_variance(predictions, hint)
    return map_output(lambda accumulator, _: predictions[accumulator], accumulator_tree)


def _check_variance(predictions: dict[OutputAccumulator, Prediction], hint: str) -> None:
    """Raise ValueError if no output varies. Integer outputs alone, such as labels, need not."""
    if not any(output.is_floating_point and all(output.shape) for output in predictions):
        return
    for prediction in predictions.values():
        # NaN compares unequal, and an infinite mean has a NaN variance: neither raises.
        if not np.all(np.sqrt(prediction.var) <= _ROUNDING_TOLERANCE * abs(prediction.mean)):
            return
    raise ValueError(
        f"All {prediction.networks} samples are identical, so no random draw affected the "
        f"model's output. {hint}"
    )


def import_progress_bar() -> Any:
    """Return the `tqdm` class, or raise ImportError with the command that installs it."""
    return import_optional("tqdm.auto", "progress", "progress=True").tqdm


def _show_progress(passes: Iterator[ForwardPass]) -> Iterator[ForwardPass]:
    with import_progress_bar()(unit="sample") as progress_bar:
        for forward_pass in passes:
            progress_bar.total = forward_pass.total_samples
            yield forward_pass
            progress_bar.update(len(forward_pass.weights))
