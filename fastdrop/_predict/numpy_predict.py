"""`predict` for models that use fastdrop's NumPy dropout."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import numpy as np

from .._core import (
    DropoutConfig,
    MaskView,
    Seed,
    Shape,
    as_count,
    as_generator,
    as_int,
    check_choice,
    prediction_context,
)
from .averaging import ForwardPass, average_passes
from .batch_axes import BatchAxisFinder
from .mask_providers import (
    ExhaustiveMaskProvider,
    MaskProvider,
    RandomMaskProvider,
    WeightScalingProvider,
)
from .statistics import Average, convert_to_sample_batch, parse_options
from .trees import is_list, map_leaves

Method = Literal["sample", "exact", "scale"]


def predict[Input](
    model: Callable[[Input], object],
    x: Input,
    *,
    method: Method = "sample",
    samples: int = 20,
    average: Average = "arithmetic",
    batch_axis: int | None = None,
    class_axis: int | None = -1,
    logits: bool = False,
    keep_samples: bool = False,
    rng: Seed = None,
    progress: bool = False,
) -> Any:
    """Average `model(x)` over the sub-networks that its dropout defines.

    Until it returns, `predict` provides the mask of every `dropout`, `dropout_forward` and
    `Dropout` call in this thread, regardless of their `training`, `rng` and `key`.

    Args:
        model: Any callable that uses fastdrop's NumPy dropout.
        x: The model's argument. An ndarray is passed as a read-only view.
        method: "sample" runs random sub-networks. "exact" runs all `2**n` of them, for up to 20
            mask elements. "scale" runs the full network once, with weight scaling.
        samples: The number of sub-networks for `method="sample"`.
        average: "arithmetic", or "geometric" for class probabilities.
        batch_axis: The batch axis of `x`, if all rows should get the same masks.
        class_axis: The output's class axis, or None if each value belongs to its own binary label.
        logits: Whether to apply softmax along `class_axis` (sigmoid for None) to each sample.
        keep_samples: Whether to store every sample in the result.
        rng: A seed or generator for `method="sample"`.
        progress: Whether to show a tqdm progress bar.

    Returns:
        A `Prediction`. If the model returns nested tuples, dicts or dataclasses, the same
        structure with a `Prediction` for each array.

    Raises:
        ValueError: If the model runs no dropout, its output changes shape or structure,
            `method="exact"` does not apply, or an argument is out of range.
        TypeError: If the output holds no real numbers, or `model` is a PyTorch module.
        RuntimeError: If called inside another `predict`.

    Example:
        >>> prediction = fd.predict(fd.Dropout(0.5), np.array([1.0, 2.0]), method="exact")
        >>> prediction.networks, prediction.mean, prediction.var
        (4, array([1., 2.]), array([1., 4.]))
    """
    check_choice(method, "method", get_args(Method))
    sample_count = as_count(samples, "samples")
    options = parse_options(
        average=average, class_axis=class_axis, logits=logits, keep_samples=keep_samples
    )
    if batch_axis is not None:
        batch_axis = as_int(batch_axis, "batch_axis")
    if prediction_context.mask_provider is not None:
        raise RuntimeError("predict was called inside predict; call the inner model directly.")
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a PyTorch {type(model).__name__}; use fastdrop.torch.predict.")

    provider: MaskProvider
    if method == "sample":
        provider = RandomMaskProvider(sample_count, as_generator(rng))
    else:
        provider = ExhaustiveMaskProvider() if method == "exact" else WeightScalingProvider()
    model_input, axis_finder = _make_read_only(x), None
    if batch_axis is not None and method != "scale":
        axis_finder = BatchAxisFinder(
            model_input,
            batch_axis,
            lambda probe: _run_model(model, probe, WeightScalingProvider(), None)[1],
        )
    return average_passes(
        _generate_passes(model, model_input, provider, axis_finder),
        options,
        map_output=lambda function, output: map_leaves(function, output, is_list),
        convert_leaf=convert_to_sample_batch,
        progress=progress,
    )


def _make_read_only(x: object) -> object:
    if isinstance(x, np.ndarray):
        x = x.view()
        x.setflags(write=False)
    return x


def _run_model(
    model: Callable[[Any], object],
    x: object,
    provider: MaskProvider,
    axis_finder: BatchAxisFinder | None,
) -> tuple[object, list[Shape]]:
    """Return the output of one pass, and the mask shape of each dropout call in it."""
    mask_shapes: list[Shape] = []

    def get_mask(shape: Shape, config: DropoutConfig) -> MaskView:
        mask_shapes.append(shape)
        if axis_finder is not None:
            shape = axis_finder.share_batch_axis(len(mask_shapes) - 1, shape)
        return provider.get_mask(shape, config)

    prediction_context.mask_provider, prediction_context.saved_states = get_mask, {}
    try:
        return model(x), mask_shapes
    finally:
        prediction_context.mask_provider = prediction_context.saved_states = None


def _generate_passes(
    model: Callable[[Any], object],
    x: object,
    provider: MaskProvider,
    axis_finder: BatchAxisFinder | None,
) -> Iterator[ForwardPass]:
    pass_index = 0
    while pass_index < provider.pass_count:
        output, mask_shapes = _run_model(model, x, provider, axis_finder)
        if pass_index == 0 and not mask_shapes:
            raise ValueError(
                "The model ran no dropout in this thread; it must call fd.dropout, "
                "fd.dropout_forward or an fd.Dropout layer, in evaluation too. For a PyTorch "
                "model, use fastdrop.torch.predict, and for JAX, fastdrop.jax.predict."
            )
        weight = provider.finish_pass()
        yield ForwardPass(output, [weight], provider.pass_count)
        del output  # The next pass can reuse its memory.
        pass_index += 1
