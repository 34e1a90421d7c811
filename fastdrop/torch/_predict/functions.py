"""The public functions for Monte Carlo dropout in PyTorch."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..._core import Seed, as_count, as_generator
from ..._predict import (
    Average,
    Path,
    PredictionConcatenator,
    StatisticsOptions,
    average_passes,
    format_output_path,
    import_progress_bar,
    parse_options,
)
from .module_search import list_stochastic_modules
from .sampler import Sampler
from .session import open_runner
from .values import convert_to_sample_batch, map_output

Modules = Iterable[nn.Module | str] | Mapping[str, nn.Module] | nn.Module | str | None


def predict[Input](
    model: Callable[[Input], object],
    x: Input,
    *,
    samples: int = 20,
    average: Average = "arithmetic",
    class_axis: int | None = -1,
    logits: bool = False,
    keep_samples: bool = False,
    modules: Modules = None,
    vectorize: bool = False,
    rng: Seed = None,
    progress: bool = False,
) -> Any:
    """Average `model(x)` over random sub-networks: Monte Carlo dropout.

    Every random draw that the model makes in training is sampled. A module that takes no part in
    a draw runs as in evaluation, and normalization layers use their running statistics. The
    model's flags, parameters and buffers, `x` and all global generators are unchanged afterwards,
    also after an exception.

    Args:
        model: A module in either mode, or any callable that uses modules.
        x: The model's argument, of any type. Each pass gets a deep copy.
        samples: The number of samples.
        average: "arithmetic", or "geometric" for class probabilities.
        class_axis: The output's class axis, or None if each value belongs to its own binary label.
        logits: Whether to apply softmax along `class_axis` (sigmoid for None) to each sample.
        keep_samples: Whether to store every sample in the result.
        modules: Modules or qualified names. If set, only these and their descendants are sampled.
        vectorize: Whether to run up to 32 samples at once under `torch.vmap`. This is faster for
            small inputs, and requires a model without side effects.
        rng: A seed or NumPy generator, which determines all samples.
        progress: Whether to show a tqdm progress bar.

    Returns:
        A `fastdrop.Prediction` of NumPy arrays with the output's shape. If the model returns
        nested tuples, dicts or dataclasses, the same structure with a `Prediction` for each
        tensor, and None for any other object.

    Raises:
        ValueError: If the model makes no random draw, contains a Keras or TorchScript module,
            cannot be vectorized, or changes its output's shape, or if an argument is out of range.
        TypeError: If the output holds no real numbers, or `x` cannot be copied.
        RuntimeError: If called inside another `predict`.

    Example:
        >>> import torch, fastdrop.torch
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(6, 3))
        >>> prediction = fastdrop.torch.predict(model, torch.ones(4, 6), logits=True, rng=0)
        >>> prediction.mean.shape, prediction.mutual_information.shape
        ((4, 3), (4,))
    """
    sample_count = as_count(samples, "samples")
    options = parse_options(
        average=average, class_axis=class_axis, logits=logits, keep_samples=keep_samples
    )
    with open_runner(model) as runner:
        sampler = Sampler(runner, _parse_modules(modules), as_generator(rng))
        return _predict_batch(
            sampler, x, sample_count, options, vectorize=vectorize, progress=progress
        )


def predict_batches[Input](
    model: Callable[[Input], object],
    batches: Iterable[Input],
    *,
    samples: int = 20,
    average: Average = "arithmetic",
    class_axis: int | None = -1,
    logits: bool = False,
    keep_samples: bool = False,
    modules: Modules = None,
    vectorize: bool = False,
    rng: Seed = None,
    progress: bool = False,
) -> Any:
    """Run `predict` on each batch of a data set, and concatenate the rows.

    It iterates over `batches` once, and selects the modules' modes once for each shape of batch.

    Args:
        model: A module or callable that takes one item of `batches`. Each tensor that it returns
            must have the shape `(batch_size, ...)`.
        batches: Any iterable, such as a `DataLoader`.
        samples: The number of samples per batch.
        average: "arithmetic", or "geometric" for class probabilities.
        class_axis: The output's class axis, or None if each value belongs to its own binary label.
        logits: Whether to apply softmax along `class_axis` (sigmoid for None) to each sample.
        keep_samples: Whether to store every sample in the result.
        modules: Modules or qualified names. If set, only these and their descendants are sampled.
        vectorize: Whether to run up to 32 samples at once under `torch.vmap`.
        rng: A seed or NumPy generator, which determines all samples.
        progress: Whether to show a tqdm progress bar over the batches.

    Returns:
        What `predict` returns, with the rows of all batches in iteration order.

    Raises:
        ValueError: If `batches` is empty, an output is a scalar or changes in any axis but the
            first, or for any reason that `predict` has.
        TypeError: If the output contains a list of tensors, or for any reason that `predict` has.
        RuntimeError: If called inside another `predict`.

    Example:
        >>> import torch, fastdrop.torch
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(6, 3))
        >>> loader = torch.utils.data.DataLoader(torch.ones(10, 6), batch_size=4)
        >>> fastdrop.torch.predict_batches(model, loader, logits=True).entropy.shape
        (10,)
    """
    sample_count = as_count(samples, "samples")
    options = parse_options(
        average=average, class_axis=class_axis, logits=logits, keep_samples=keep_samples
    )
    concatenator = PredictionConcatenator(options)
    with ExitStack() as stack:
        runner = stack.enter_context(open_runner(model))
        sampler = Sampler(runner, _parse_modules(modules), as_generator(rng), _reject_array_lists)
        if progress:
            batches = stack.enter_context(import_progress_bar()(batches, unit="batch"))
        sampler.seed_generators()  # A loader that shuffles or augments then follows `rng` too.
        for batch in batches:
            concatenator.add_batch(
                _predict_batch(
                    sampler, batch, sample_count, options, vectorize=vectorize, progress=False
                )
            )
    if concatenator.batch_count == 0:
        raise ValueError("batches is empty; pass an iterable that yields one or more inputs.")
    return concatenator.concatenate_batches()


def sample[Input, Output](
    model: Callable[[Input], Output],
    x: Input,
    *,
    samples: int = 20,
    modules: Modules = None,
    rng: Seed = None,
) -> list[Output]:
    """Return the raw outputs of `model(x)` for random sub-networks.

    It samples as `predict` does. Use it for outputs that have no mean, such as generated text.

    Args:
        model: A module in either mode, or any callable that uses modules.
        x: The model's argument, of any type. Each pass gets a deep copy.
        samples: The number of samples.
        modules: Modules or qualified names. If set, only these and their descendants are sampled.
        rng: A seed or NumPy generator, which determines all samples.

    Returns:
        A list of `samples` outputs, of any type.

    Raises:
        ValueError: If the model makes no random draw or contains a Keras or TorchScript module,
            or if an argument is out of range.
        TypeError: If `x` cannot be copied.
        RuntimeError: If called inside another `predict`.

    Example:
        >>> import torch, fastdrop.torch
        >>> layer = torch.nn.Dropout(0.5)
        >>> def classify(x):
        ...     return "kept" if layer(x) else "dropped"
        >>> sorted(set(fastdrop.torch.sample(classify, torch.ones(1), rng=0)))
        ['dropped', 'kept']
    """
    sample_count = as_count(samples, "samples")
    with open_runner(model) as runner:
        sampler = Sampler(runner, _parse_modules(modules), as_generator(rng))
        return list(sampler.generate_outputs(x, sample_count, use_cache=False))


def find_stochastic_modules[Input](
    model: Callable[[Input], object], x: Input
) -> dict[str, nn.Module]:
    """Return the modules whose random draws `predict(model, x)` samples.

    Args:
        model: A module in either mode, or any callable that uses modules.
        x: The model's argument, of any type. Each pass gets a deep copy.

    Returns:
        A dict from qualified name to module, in call order. It is empty if no module draws. Pass
        it, or some of its keys, as `modules`.

    Raises:
        ValueError: If the model contains a Keras or TorchScript module, or draws from a generator
            that cannot be observed.
        TypeError: If `x` cannot be copied.
        RuntimeError: If called inside `predict`.

    Example:
        >>> import torch, fastdrop.torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Dropout(0.2))
        >>> fastdrop.torch.find_stochastic_modules(model, torch.ones(4, 6))
        {'1': Dropout(p=0.2, inplace=False)}
    """
    with open_runner(model) as runner:
        return list_stochastic_modules(runner, x)


def _parse_modules(modules: Modules) -> list[nn.Module | str] | None:
    if modules is None:
        return None
    if isinstance(modules, Mapping):
        modules = modules.values()
    is_collection = isinstance(modules, Iterable) and not isinstance(modules, nn.Module | str)
    entries = list(modules) if is_collection else [modules]  # type: ignore[arg-type]
    if not entries:
        raise ValueError("modules is empty; pass one or more modules, or None to sample all.")
    for entry in entries:
        if not isinstance(entry, nn.Module | str):
            raise TypeError(f"modules includes {entry!r}; pass module instances or their names.")
    return entries  # type: ignore[return-value]


def _reject_array_lists(output: object) -> None:
    """`predict` stacks such a list along axis 0, which `predict_batches` takes for the batch."""

    def check_leaf(leaf: object, path: Path) -> None:
        if isinstance(leaf, list) and hasattr(leaf[0], "shape"):
            raise TypeError(
                f"The model's {format_output_path(path)} is a list of arrays, so its batch axis is "
                "ambiguous. Return a tuple of batches, or stack a list of rows."
            )

    map_output(check_leaf, output)


def _predict_batch(
    sampler: Sampler,
    x: object,
    sample_count: int,
    options: StatisticsOptions,
    *,
    vectorize: bool,
    progress: bool,
) -> Any:
    generate_passes = sampler.generate_vectorized_passes if vectorize else sampler.generate_passes
    return average_passes(
        generate_passes(x, sample_count),
        options,
        map_output=map_output,
        convert_leaf=lambda leaf, _: convert_to_sample_batch(leaf, has_sample_axis=vectorize),
        progress=progress,
        get_variance_hint=sampler.get_variance_hint,
    )
