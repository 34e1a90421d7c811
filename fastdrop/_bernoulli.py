"""Bernoulli samples from the dropout stream, with one probability or with one per element."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _core
from ._core import Ints, Seed, Shape


def bernoulli(
    p: ArrayLike,
    shape: Ints | None = None,
    *,
    rng: Seed = None,
    key: int | None = None,
    out: NDArray[np.bool_] | None = None,
) -> NDArray[np.bool_]:
    """Return independent bools, each of which is True with probability `p`.

    The result is the keep mask of dropout with the same key and `keep_prob=p`. An array whose
    values all equal `p` gives the same result as the scalar. The call draws one key from `rng`.

    Args:
        p: The probability of True, in [0, 1]: a scalar, or an array that broadcasts to `shape`.
            An array may be float16, bfloat16, float32, float64 or integer, in any layout.
        shape: The shape of the result. Default: the shape of `out`, or else of `p`.
        rng: Any argument of `np.random.default_rng`. An int gives the same result on each call.
        key: An int in `[0, 2**128)` that selects the stream. Mutually exclusive with `rng`.
        out: A bool array of shape `shape` that receives the result.

    Returns:
        A bool array of shape `shape`. It is `out` if that is given.

    Raises:
        ValueError: If `p` has a NaN or a value outside [0, 1], or if the shapes do not match.
            Nothing is written to `out`, and `rng` does not advance.
        TypeError: If `p` or `out` has an unsupported dtype, or both `rng` and `key` are given.

    Example:
        >>> fd.bernoulli([0.0, 1.0], shape=(2, 2))
        array([[False,  True],
               [False,  True]])
        >>> mask = fd.Mask(100, keep_prob=0.75, key=7)
        >>> np.array_equal(fd.bernoulli(np.full(100, 0.75), key=7), mask)
        True
    """
    probabilities = _core.as_base_array(p, "p")
    out_array = None if out is None else _core.as_writable_array(out)
    default_shape = probabilities.shape if out_array is None else out_array.shape
    result_shape = _core.as_shape(default_shape if shape is None else shape)
    if out_array is None:
        out_array = np.empty(result_shape, bool)
    else:
        _check_output(out_array, result_shape)

    if probabilities.ndim == 0:
        drop_probability = 1.0 - _core.as_probability(probabilities.item(), "p")
        config = _core.parse_config(drop_probability, None, "unscaled")
        _core.create_keyed_view(result_shape, config, rng, key).unpack(out_array)
    else:
        if probabilities.dtype.kind in "iu":
            probabilities = probabilities.astype(np.float64)
        _core.check_probability_array(probabilities, result_shape)
        if np.may_share_memory(probabilities, out_array):
            probabilities = probabilities.copy("K")
        config = _core.parse_config(None, None, "unscaled")
        view = _core.create_keyed_view(result_shape, config, rng, key)
        _core.sample_bernoulli(view, probabilities, out_array)
    return out_array if out is None else out


def _check_output(out: NDArray[Any], shape: Shape) -> None:
    if out.dtype != bool:
        raise TypeError(f"out has dtype {out.dtype}; pass a bool array, or None.")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but shape is {shape}; pass equal shapes.")
