"""Validation of scalar arguments: ints, choices, probabilities and axes.

Dynamo traces these functions, so they must not call NumPy's C helpers, such as
`normalize_axis_tuple`. They are also on the hot path of small calls, so they test for the common
type first.
"""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any, Literal, SupportsFloat, SupportsIndex

import numpy as np

# For type checkers only. At run time, the extension's MODE_NAMES defines the modes.
Mode = Literal["inverted", "classic", "unscaled", "alpha"]
Probability = SupportsFloat | None
Shape = tuple[int, ...]
Ints = SupportsIndex | Iterable[SupportsIndex]

DEFAULT_DROP_PROBABILITY = 0.5


def as_int(value: Any, name: str) -> int:
    """Convert the argument `name` to an int. Bools and floats are rejected."""
    if type(value) is int:  # Under Dynamo, `operator.index` would recompile for each value.
        return value
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; pass an int.")
    return operator.index(value)


def as_count(value: Any, name: str) -> int:
    """Convert the argument `name` to a positive int."""
    count = as_int(value, name)
    if count < 1:
        raise ValueError(f"{name} is {count}; pass 1 or more.")
    return count


def as_ints(value: Any, name: str) -> tuple[int, ...]:
    """Convert the argument `name`, an int or an iterable of ints, to a tuple of ints."""
    if type(value) is int:
        return (value,)
    try:
        items = tuple(value)
    except TypeError:
        items = (value,)
    for item in items:
        if type(item) is not int:
            return tuple([as_int(item, f"An entry of {name}") for item in items])
    return items


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    """Raise ValueError unless the argument `name` is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}.")


def as_probability(value: Any, name: str) -> float:
    """Convert the argument `name` to a float in [0, 1]."""
    probability = value if type(value) is float else _as_float(value, name)
    if not 0.0 <= probability <= 1.0:
        raise ValueError(f"{name} is {value!r}; pass a probability from 0 to 1.")
    return probability


def _as_float(value: Any, name: str) -> float:
    """Like `float(value)`, but reject bools, strings, complex numbers and trainable tensors."""
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} is a {type(value).__name__} that requires a gradient, and dropout has no "
            f"derivative in {name}; pass {name}.item()."
        )
    scalar = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(scalar, bool | np.bool_ | str | bytes | np.complexfloating):
        try:
            return float(scalar)
        except OverflowError:
            return math.inf
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; pass a number from 0 to 1.")


def parse_drop_probability(p: Probability, keep_prob: Probability) -> float:
    """Return the drop probability for the mutually exclusive arguments `p` and `keep_prob`."""
    if keep_prob is None:
        return DEFAULT_DROP_PROBABILITY if p is None else as_probability(p, "p")
    if p is not None:
        raise TypeError(f"Got both p={p!r} and keep_prob={keep_prob!r}; pass only one.")
    keep_probability = as_probability(keep_prob, "keep_prob")
    drop_probability = 1.0 - keep_probability
    if keep_probability > 0 and drop_probability == 1.0:
        raise ValueError(
            f"keep_prob is {keep_probability!r}, which rounds to p = 1 and would keep nothing; "
            "pass 0, or 1e-16 or more."
        )
    return drop_probability


def as_axes(value: Ints) -> tuple[int, ...]:
    """Convert `shared_axes` to a tuple of distinct ints, before the input's rank is known."""
    axes = as_ints(value, "shared_axes")
    if len(set(axes)) < len(axes):
        raise ValueError(f"shared_axes is {axes}; name each axis only once.")
    return axes


def get_mask_shape(shape: Shape, shared_axes: Ints, name: str = "shared_axes") -> Shape:
    """Return `shape` with length 1 on each of `shared_axes`, which errors refer to as `name`."""
    mask_shape, ndim, seen_axes_bitset = list(shape), len(shape), 0
    for axis in as_ints(shared_axes, name):
        if not -ndim <= axis < ndim:
            raise ValueError(
                f"{name} is {shared_axes}, but an input of shape {shape} has no axis {axis}; "
                "name only axes that it has."
            )
        axis_bit = 1 << (axis % ndim)
        if seen_axes_bitset & axis_bit:
            raise ValueError(f"{name} is {shared_axes}; name axis {axis % ndim} only once.")
        seen_axes_bitset |= axis_bit
        mask_shape[axis] = 1
    return tuple(mask_shape)
