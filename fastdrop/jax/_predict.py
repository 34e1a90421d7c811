"""Monte Carlo dropout for JAX functions that take a PRNG key."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core import as_count
from .._predict import (
    Average,
    ForwardPass,
    LeafFunction,
    SampleBatch,
    average_passes,
    parse_options,
)


def predict[Input](
    model: Callable[[jax.Array, Input], object],
    x: Input,
    *,
    key: jax.Array,
    samples: int = 20,
    average: Average = "arithmetic",
    class_axis: int | None = -1,
    logits: bool = False,
    keep_samples: bool = False,
    progress: bool = False,
) -> Any:
    """Average `model(sample_key, x)` over the keys of `jax.random.split(key, samples)`.

    Args:
        model: A function of a PRNG key and the input, which returns a pytree of arrays. It must
            enable its dropout, and run batch normalization in inference mode. It is called once
            per sample, so apply `jax.jit` to it for speed.
        x: The model's input, of any type.
        key: A single JAX PRNG key, typed or raw.
        samples: The number of samples.
        average: "arithmetic", or "geometric" for class probabilities.
        class_axis: The output's class axis, or None if each value belongs to its own binary label.
        logits: Whether to apply softmax along `class_axis` (sigmoid for None) to each sample.
        keep_samples: Whether to store every sample in the result.
        progress: Whether to show a tqdm progress bar.

    Returns:
        The output's pytree with a `fastdrop.Prediction` of NumPy arrays for each leaf.

    Raises:
        ValueError: If ten or more samples are all identical, as when dropout is disabled, if the
            output changes shape or structure, or if an argument is out of range.
        TypeError: If `key` is not a PRNG key, or the output holds no real numbers.

    Example:
        >>> import jax, fastdrop.jax
        >>> def model(key, x):
        ...     return fastdrop.jax.dropout(key, x, 0.1)
        >>> x = jax.numpy.ones((4, 3))
        >>> fastdrop.jax.predict(model, x, key=jax.random.key(0), logits=True).entropy.shape
        (4,)
    """
    sample_count = as_count(samples, "samples")
    options = parse_options(
        average=average, class_axis=class_axis, logits=logits, keep_samples=keep_samples
    )
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key is {key!r}; pass a JAX PRNG key, such as jax.random.key(0).")
    sample_keys = jax.random.split(key, sample_count)
    return average_passes(
        (ForwardPass(model(sample_key, x), [1.0], sample_count) for sample_key in sample_keys),
        options,
        map_output=_map_pytree,
        convert_leaf=lambda leaf, _: SampleBatch.from_sample(np.asarray(leaf)),
        progress=progress,
        get_variance_hint=lambda: "Enable the model's dropout, and derive its keys from `key`.",
    )


def _map_pytree(function: LeafFunction, tree: Any) -> Any:
    def apply_with_path(key_path: tuple[Any, ...], leaf: Any) -> Any:
        path = tuple(jax.tree_util.keystr((entry,), simple=True) for entry in key_path)
        return function(leaf, path)

    return jax.tree.map_with_path(apply_with_path, tree)
