"""Copies a model's input, and converts and compares its outputs."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core import Shape
from ..._predict import LeafFunction, Path, SampleBatch, get_leaves, map_leaves

# A nondeterministic kernel can change an output by this much, relative to its largest value.
_RELATIVE_TOLERANCE = 1e-4


def _clone_tensor(tensor: Tensor) -> Tensor:
    clone = tensor.detach().clone()
    return clone.requires_grad_() if tensor.requires_grad else clone


class _CloneOnDeepcopy(TorchFunctionMode):
    """PyTorch's own deep copy rejects non-leaf tensors, and copies a view's entire storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and type(args[0]) is Tensor:
            return _clone_tensor(args[0])
        return func(*args, **(kwargs or {}))


def copy_input(x: object) -> Any:
    """Return a deep copy of `x`, which one pass may modify."""
    if type(x) is Tensor:
        return _clone_tensor(x)
    try:
        with _CloneOnDeepcopy():
            return copy.deepcopy(x)
    except TypeError as error:
        raise TypeError(
            f"Each pass needs its own copy of x, but copying this {type(x).__name__} raised "
            f"{error!r}. Leave that part out of x, and let the model's closure refer to it."
        ) from error


def compute_input_signature(x: object) -> int:
    """Return a hash of the structure of `x`: the types and shapes of its leaves, and its bools."""
    leaves = get_leaves(x).items()
    return hash(
        tuple(
            (path, leaf if isinstance(leaf, bool) else type(leaf), str(getattr(leaf, "shape", "")))
            for path, leaf in leaves
        )
    )


def _get_array_shape(value: Any) -> Shape | None:
    """Return None unless `value` is an array, a number, or a rectangular list of those."""
    if isinstance(value, list):
        shapes = set(map(_get_array_shape, value))
        item_shape = shapes.pop() if len(shapes) == 1 else None
        return None if item_shape is None else (len(value), *item_shape)
    if isinstance(value, Tensor):
        return tuple(value.shape)
    if isinstance(value, int | float):
        return ()
    is_numeric = hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biufc"
    return np.shape(value) if is_numeric else None


def is_array_list(node: object) -> bool:
    """Return whether `node` is a list that stacks to one array. Any other list is a container."""
    return isinstance(node, list) and _get_array_shape(node) is not None


def map_output(function: LeafFunction, output: object) -> Any:
    """Apply `function` to each array or opaque object in a model's output."""
    return map_leaves(function, output, is_array_list)


def convert_to_tensor(leaf: Any) -> Tensor | None:
    """Convert a leaf of `map_output`. Return None if it is no array, such as a key-value cache."""
    if isinstance(leaf, Tensor):
        return leaf
    if _get_array_shape(leaf) is None:
        return None
    if isinstance(leaf, list) and isinstance(leaf[0], Tensor | list):
        return torch.stack([convert_to_tensor(item) for item in leaf])  # type: ignore[misc]
    return torch.from_numpy(np.array(leaf))


def convert_to_sample_batch(leaf: Any, *, has_sample_axis: bool) -> SampleBatch | None:
    """Like `convert_to_tensor`, but return NumPy values. bfloat16 becomes float32."""
    if (tensor := convert_to_tensor(leaf)) is None:
        return None
    values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return SampleBatch(values if has_sample_axis else values[None], dtype_name)


class OutputSummary:
    """A copy of the arrays and strings in an output, for comparison with another pass."""

    def __init__(self, output: object) -> None:
        self.tensors: dict[Path, Tensor] = {}
        self.strings: list[str] = []
        # The number of axes of each array. Lists are omitted, since their lengths may be random.
        self.structure: dict[Path, int | None] = {}
        map_output(self._add_leaf, output)
        map_leaves(
            lambda leaf, path: self.structure.update({path: getattr(leaf, "ndim", None)}),
            output,
            lambda node: isinstance(node, list),
        )

    def _add_leaf(self, leaf: object, path: Path) -> None:
        if isinstance(leaf, str):
            self.strings.append(leaf)
        elif (tensor := convert_to_tensor(leaf)) is not None and _is_dense(tensor):
            self.tensors[path] = tensor.detach().clone()

    def has_floating_point(self) -> bool:
        """Return whether equal outputs are strong evidence of equal computations."""
        return any(tensor.is_floating_point() for tensor in self.tensors.values())

    def is_close(self, other: "OutputSummary") -> bool:
        """Return whether the outputs are equal, up to the rounding of nondeterministic kernels."""
        return (
            self.strings == other.strings
            and self.tensors.keys() == other.tensors.keys()
            and all(_is_close(tensor, other.tensors[path]) for path, tensor in self.tensors.items())
        )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if torch.equal(first, second):
        return True
    if not first.is_floating_point():
        return False
    magnitude = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, 0, _RELATIVE_TOLERANCE * magnitude, equal_nan=True)
