"""The signatures and docstrings of the NumPy functions, which the extension implements."""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from numpy.typing import ArrayLike, NDArray

from . import _core
from ._core import Ints, Mask, Mode, Probability, Seed


def _implemented_by[Function: Callable[..., Any]](
    compiled_function: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Replace the decorated declaration with `compiled_function`, which takes over its metadata.

    A Python wrapper would spend a quarter of a small call on forwarding the arguments.
    """
    return partial(update_wrapper, compiled_function)  # type: ignore[return-value]


@_implemented_by(_core.dropout)
def dropout(
    x: ArrayLike,
    p: Probability = None,
    *,
    keep_prob: Probability = None,
    training: bool = True,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
    bias: ArrayLike | None = None,
    relu: bool = False,
    residual: ArrayLike | None = None,
    rng: Seed = None,
    key: int | None = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Apply dropout to `x`, without storing the mask.

    With the fused arguments, this computes `residual + dropout(relu(x + bias))` in one pass.

    `np.random.seed` does not affect this function. For reproducible masks, pass
    `rng=np.random.default_rng(seed)` or `key`.

    Args:
        x: A float16, bfloat16, float32 or float64 array of any shape and memory layout.
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        training: If False, no element is dropped and `rng` does not advance.
        mode: "inverted" divides kept elements by `1 - p` in training. "classic" multiplies by
            `1 - p` in evaluation. "unscaled" never scales. "alpha" preserves zero mean and unit
            variance, for SELU networks.
        shared_axes: Axes along which the mask is broadcast.
        bias: An array of shape `(x.shape[-1],)` and the dtype of `x`, which is added first.
        relu: If True, apply ReLU before dropout.
        residual: An array with the shape and dtype of `x`, which is added last.
        rng: Anything that `np.random.default_rng` accepts. A `Generator` gives a new mask on each
            call, and an int the same mask. None uses a generator that the operating system seeds.
        key: An int in [0, 2**128) that determines the mask. Mutually exclusive with `rng`.
        out: An array with the shape and dtype of `x` for the result. It may be `x` or `residual`.

    Returns:
        An array with the shape, dtype and memory order of `x`, or `out` if that is given. If
        `training` is False and there is nothing to compute, it is `x` itself.

    Raises:
        ValueError: If a probability, `key` or an axis is out of range, `mode` is unknown, a shape
            does not match, `out` is read-only or overlaps itself, or `relu` is combined with
            `mode="alpha"`.
        TypeError: If mutually exclusive arguments are both set, `x` is not floating-point, or
            another array has a different dtype.

    Example:
        >>> fd.dropout(np.ones(8), 0.5, rng=np.random.default_rng(0))
        array([2., 2., 2., 0., 2., 0., 2., 0.])
    """


@_implemented_by(_core.dropout_forward)
def dropout_forward(
    x: ArrayLike,
    p: Probability = None,
    *,
    keep_prob: Probability = None,
    training: bool = True,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
    bias: ArrayLike | None = None,
    relu: bool = False,
    residual: ArrayLike | None = None,
    rng: Seed = None,
    key: int | None = None,
    out: NDArray[Any] | None = None,
    recompute: bool = False,
) -> tuple[NDArray[Any], Mask]:
    """Apply dropout as `dropout` does, and also return the mask for `dropout_backward`.

    Args:
        x: A float16, bfloat16, float32 or float64 array of any shape and memory layout.
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        training: If False, no element is dropped and `rng` does not advance.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `dropout`.
        shared_axes: Axes along which the mask is broadcast.
        bias: An array of shape `(x.shape[-1],)` and the dtype of `x`, which is added first.
        relu: If True, apply ReLU before dropout.
        residual: An array with the shape and dtype of `x`, which is added last.
        rng: The source of the key, as in `dropout`.
        key: An int in [0, 2**128) that determines the mask. Mutually exclusive with `rng`.
        out: An array with the shape and dtype of `x` for the result. It may be `x` or `residual`.
        recompute: If True, the mask stores only its key, and the backward pass generates the
            bits again. Otherwise it stores one bit per element.

    Returns:
        `(y, mask)`, where `y` is the result of `dropout`. The mask has the shape of `x`, with
        length 1 on the shared axes. With `relu`, it has the full shape of `x` and is also False
        where `x + bias <= 0`, so that one backward pass differentiates both steps.

    Raises:
        ValueError: As in `dropout`, or if `relu` is combined with `recompute`.
        TypeError: As in `dropout`.

    Example:
        >>> y, mask = fd.dropout_forward(np.ones((4, 100)), 0.1, key=7)
        >>> mask.shape, mask.nbytes
        ((4, 100), 50)
    """


@_implemented_by(_core.dropout_backward)
def dropout_backward(
    grad: ArrayLike, mask: Mask, *, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Compute the gradient with respect to the input of `dropout_forward`.

    Args:
        grad: The gradient with respect to the output: a floating-point array, to whose shape
            `mask` must broadcast.
        mask: The mask of the forward pass.
        out: An array with the shape and dtype of `grad` for the result. It may be `grad`.

    Returns:
        An array with the shape and dtype of `grad`, which is `out` if that is given.

    Raises:
        ValueError: If a shape does not match, or `out` is read-only or overlaps itself.
        TypeError: If `mask` is not a `Mask`, `grad` is not floating-point, or `out` has another
            dtype.

    Example:
        >>> mask = fd.Mask.from_array([True, False, True], 0.5)
        >>> fd.dropout_backward([1.0, 2.0, 3.0], mask)
        array([2., 0., 6.])
    """
