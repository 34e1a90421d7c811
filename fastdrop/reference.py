"""The definition of stream version 1 and of every result, in slow and simple NumPy.

It shares no code with the kernel, which must match it bit for bit, apart from NaN payloads. The
functions do not validate their arguments.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# The limit of SELU at minus infinity.
SELU_SATURATION = -1.7580993408473766

_AES_ROUNDS = 7
_BLOCK_BITS = 128
_PLANE_COUNT = 64


def _multiply_by_two(byte: Any) -> Any:
    """Multiply an int or a uint8 array by 2 in the field of AES."""
    return (byte << 1 & 0xFF) ^ (byte >> 7) * 0x1B


@cache
def _get_sbox() -> NDArray[np.uint8]:
    """Return the S-box of AES: the inverse in its field, followed by an affine map."""
    powers_of_3 = [1]
    while len(powers_of_3) < 255:
        powers_of_3.append(powers_of_3[-1] ^ _multiply_by_two(powers_of_3[-1]))
    inverse = np.zeros(256, np.uint8)
    inverse[powers_of_3] = [powers_of_3[-exponent] for exponent in range(255)]
    sbox = inverse ^ np.uint8(0x63)
    for rotation in range(1, 5):
        sbox ^= inverse << rotation | inverse >> (8 - rotation)
    return sbox


def _get_round_key(key: int, round_index: int) -> NDArray[np.uint8]:
    low = key + round_index * 0x9E3779B97F4A7C15
    high = (key >> 64) + round_index * 0xBB67AE8584CAA73B
    return np.array([low % 2**64, high % 2**64], "<u8").view(np.uint8)


def ars(key: int, low: ArrayLike, high: int) -> NDArray[np.uint8]:
    """Encrypt the counters `low + high * 2**64` with the cipher ARS-7.

    Args:
        key: An int in `[0, 2**128)`.
        low: The low 64 bits of each of `n` counters. In the stream, these are block indices.
        high: The high 64 bits of all counters. In the stream, this is the bit plane.

    Returns:
        An array of shape `(n, 16)`: the little-endian bytes of each result.

    Raises:
        OverflowError: If `low` or `high` does not fit in an unsigned 64-bit integer.

    Example:
        >>> fd.reference.ars(key=7, low=[0, 1, 2], high=0).shape
        (3, 16)
    """
    low_words = np.array(low, "<u8").ravel()
    counters = np.stack([low_words, np.full_like(low_words, high)], axis=1)
    state = counters.view(np.uint8) ^ _get_round_key(key, 0)
    for round_index in range(1, _AES_ROUNDS + 1):
        state = _get_sbox()[state][:, np.arange(16) * 5 % 16]  # SubBytes, ShiftRows
        if round_index < _AES_ROUNDS:  # MixColumns
            a, b, c, d = (np.roll(state.reshape(-1, 4, 4), -row, axis=2) for row in range(4))
            state = (_multiply_by_two(a ^ b) ^ b ^ c ^ d).reshape(-1, 16)
        state = state ^ _get_round_key(key, round_index)
    return state


def uniforms(key: int, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Return the 64-bit uniform integers of consecutive elements of a key's stream.

    Args:
        key: An int in `[0, 2**128)`.
        count: The number of elements.
        start: The flat index of the first element.

    Returns:
        An array of shape `(count,)`.

    Raises:
        ValueError: If `count` is negative.

    Example:
        >>> np.array_equal(fd.reference.uniforms(7, 10)[4:], fd.reference.uniforms(7, 6, start=4))
        True
    """
    block_indices = range(start // _BLOCK_BITS, (start + count) // _BLOCK_BITS + 1)
    result = np.zeros(count, np.uint64)
    for plane in range(_PLANE_COUNT):
        bits = np.unpackbits(ars(key, block_indices, plane), bitorder="little")
        plane_bits = bits[start % _BLOCK_BITS :][:count].astype(np.uint64)
        result |= plane_bits << np.uint64(_PLANE_COUNT - 1 - plane)
    return result


def kept(key: int, p: float, shape: int | tuple[int, ...], start: int = 0) -> NDArray[np.bool_]:
    """Return the dropout mask: True where an element's uniform is at least `floor(p * 2**64)`.

    Args:
        key: An int in `[0, 2**128)`.
        p: The drop probability, in [0, 1].
        shape: The shape of the mask, whose elements are numbered in C order.
        start: The flat index of the first element.

    Returns:
        A bool array of shape `shape`, which is True for the kept elements.

    Raises:
        ValueError: If `p` is NaN.

    Example:
        >>> np.array_equal(fd.reference.kept(7, 0.25, (3, 50)), fd.Mask((3, 50), 0.25, key=7))
        True
    """
    if p == 1:
        return np.zeros(shape, bool)
    threshold = np.uint64(math.floor(p * 2**64))
    return (uniforms(key, int(np.prod(shape)), start) >= threshold).reshape(shape)


def bernoulli(
    key: int, p: ArrayLike, shape: int | tuple[int, ...], start: int = 0
) -> NDArray[np.bool_]:
    """Return True where an element's uniform is at least `floor((1 - p) * 2**64)`.

    Args:
        key: An int in `[0, 2**128)`.
        p: The probabilities of True, in [0, 1]. They are converted to float64, and broadcast to
            `shape`.
        shape: The shape of the result, whose elements are numbered in C order.
        start: The flat index of the first element.

    Returns:
        A bool array of shape `shape`.

    Raises:
        ValueError: If `p` does not broadcast to `shape`.

    Example:
        >>> p = np.linspace(0, 1, 50)
        >>> np.array_equal(fd.reference.bernoulli(7, p, (3, 50)), fd.bernoulli(p, (3, 50), key=7))
        True
    """
    drop_probabilities = 1 - np.broadcast_to(np.asarray(p, np.float64), shape).ravel()
    can_be_true = drop_probabilities < 1  # Otherwise the threshold needs 65 bits.
    thresholds = (np.where(can_be_true, drop_probabilities, 0) * 2.0**64).astype(np.uint64)
    return (can_be_true & (uniforms(key, thresholds.size, start) >= thresholds)).reshape(shape)


def _get_constants(p: float, mode: str, training: bool) -> tuple[float | None, float | None, float]:
    """Return the scale and the shift of kept values, or None for either, and the dropped value."""
    if not training:
        return (1 - p if mode == "classic" else None), None, 0.0
    if p == 1 or mode in ("classic", "unscaled"):
        return None, None, 0.0
    if mode == "inverted":
        return 1 / (1 - p), None, 0.0
    scale = 1 / math.sqrt((1 - p) * (1 + p * SELU_SATURATION * SELU_SATURATION))
    shift = -scale * SELU_SATURATION * p
    return scale, shift, SELU_SATURATION * scale + shift


def _get_compute_type(x: NDArray[Any]) -> type[np.floating[Any]]:
    return np.float64 if x.dtype.itemsize == 8 else np.float32


def forward(
    x: NDArray[Any],
    kept: ArrayLike,
    p: float,
    *,
    mode: str = "inverted",
    training: bool = True,
    bias: NDArray[Any] | None = None,
    relu: bool = False,
    residual: NDArray[Any] | None = None,
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Compute `residual + dropout(relu(x + bias))`, in float32 unless `x` is float64.

    Args:
        x: A float16, bfloat16, float32 or float64 array.
        kept: A bool mask that broadcasts to the shape of `x`.
        p: The drop probability, which determines the scale.
        mode: "inverted", "classic", "unscaled" or "alpha".
        training: If False, no element is dropped.
        bias: An array of shape `x.shape[-1:]`.
        relu: Whether to apply ReLU before dropout.
        residual: An array of shape `x.shape`.

    Returns:
        The output, with the shape and dtype of `x`, and the mask for `backward`.

    Raises:
        ValueError: If the shapes do not broadcast.

    Example:
        >>> fd.reference.forward(np.array([1.0, 2.0, -3.0]), [True, False, True], 0.5, relu=True)
        (array([2., 0., 0.]), array([ True, False, False]))
    """
    scale, shift, dropped_value = _get_constants(p, mode, training)
    compute_type = _get_compute_type(x)
    mask = np.array(kept, bool) if training else np.ones_like(kept, bool)
    with np.errstate(all="ignore"):
        value = x.astype(compute_type)
        if bias is not None:
            value = value + bias.astype(compute_type)
        if relu:
            mask = mask & ~(value <= 0)
        if scale is not None:
            value = value * compute_type(scale)
        if shift is not None:
            value = value + compute_type(shift)
        value = np.where(mask, value, compute_type(dropped_value))
        if residual is not None:
            value = residual.astype(compute_type) + value
        return np.asarray(value).astype(x.dtype.type), mask


def backward(
    grad: NDArray[Any], kept: ArrayLike, p: float, *, mode: str = "inverted", training: bool = True
) -> NDArray[Any]:
    """Compute the gradient with respect to the input `x` of `forward`.

    Args:
        grad: The gradient with respect to the output.
        kept: The mask that `forward` returned.
        p: The drop probability.
        mode: "inverted", "classic", "unscaled" or "alpha".
        training: The value that `forward` was called with.

    Returns:
        An array with the shape and dtype of `grad`.

    Raises:
        ValueError: If the shapes do not broadcast.

    Example:
        >>> fd.reference.backward(np.ones(3), [True, False, True], 0.5)
        array([2., 0., 2.])
    """
    scale, _, _ = _get_constants(p, mode, training)
    compute_type = _get_compute_type(grad)
    with np.errstate(all="ignore"):
        value = grad.astype(compute_type)
        if scale is not None:
            value = value * compute_type(scale)
        return np.where(kept, value, compute_type(0)).astype(grad.dtype.type)
