"""Random shapes with about a given element count, and input data for them."""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

type Shape = tuple[int, ...]


def draw_log_uniform(rng: Generator, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def prepend_batch_axis(size: int, *trailing_lengths: int) -> Shape:
    """Return `(batch, *trailing_lengths)` with at least `size` elements and a batch of 2 or more.

    While the trailing axes hold more than `size / 2` elements, the longest of them is halved.
    """
    lengths = list(trailing_lengths)
    while math.prod(lengths) * 2 > size:
        lengths[lengths.index(max(lengths))] //= 2
    return math.ceil(size / math.prod(lengths)), *lengths


def draw_last_axis_length(rng: Generator) -> int:
    """Return a short length, an odd length or a power of two, with equal probability."""
    short_length = draw_log_uniform(rng, 3, 32)
    odd_length = draw_log_uniform(rng, 33, 3000) | 1
    power_of_two = 2 ** rng.integers(6, 12)
    return int(rng.choice([short_length, odd_length, power_of_two]))


def draw_matrix_shape(rng: Generator, size: int) -> Shape:
    return prepend_batch_axis(size, draw_last_axis_length(rng))


def draw_narrow_matrix_shape(rng: Generator, size: int) -> Shape:
    return prepend_batch_axis(size, int(rng.integers(25, 36)))


def draw_sequence_shape(rng: Generator, size: int) -> Shape:
    """Return (batch, length, features)."""
    return prepend_batch_axis(size, draw_log_uniform(rng, 5, 512), draw_last_axis_length(rng))


def draw_image_shape(rng: Generator, size: int) -> Shape:
    """Return (batch, channels, height, width)."""
    channel_count = int(rng.choice([3, 64, 256, draw_log_uniform(rng, 4, 500)]))
    side_length = int(rng.choice([7, 14, 28, 56, draw_log_uniform(rng, 5, 120)]))
    return prepend_batch_axis(size, channel_count, side_length, side_length)


def create_input(shape: Shape, dtype: DTypeLike = "float32") -> np.ndarray:
    """Return normal values, so that a ReLU sees both signs. Repeating a few makes this fast."""
    return np.resize(np.random.default_rng(0).standard_normal(1009).astype(dtype), shape)


def create_probabilities(shape: Shape) -> np.ndarray:
    """Return float32 values that are uniform in [0, 1)."""
    return np.resize(np.random.default_rng(0).random(1009, dtype="float32"), shape)


def draw_matrix(rng: Generator, size: int) -> np.ndarray:
    return create_input(draw_matrix_shape(rng, size))
