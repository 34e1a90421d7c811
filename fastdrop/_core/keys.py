"""The sources of a call's 128-bit key: the `key` argument, `rng`, or the default generator."""

import os
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.random import BitGenerator, Generator, SeedSequence

from .validation import as_int

KEY_LIMIT = 2**128  # Exclusive.

Seed = Generator | BitGenerator | SeedSequence | int | np.integer | Sequence[int] | None


@cache
def get_default_generator() -> Generator:
    """Return the generator for `rng=None`, which the operating system seeds once per process."""
    return np.random.default_rng()


if sys.platform != "win32":
    # A forked child that inherited the generator would repeat its parent's masks.
    os.register_at_fork(after_in_child=get_default_generator.cache_clear)


def as_generator(rng: Seed) -> Generator:
    """Convert the `rng` argument to a generator. A generator is returned as is."""
    if rng is None:
        return get_default_generator()
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        message = f"rng is {rng!r}; pass a numpy.random.Generator, a seed of 0 or more, or None."
        raise type(error)(message) from error


def as_key(value: object, rng: Seed = None) -> int:
    """Convert the `key` argument to an int. It is mutually exclusive with `rng`."""
    if rng is not None:
        raise TypeError(f"Got both rng={rng!r} and key={value!r}; pass only one.")
    key = as_int(value, "key")
    if not 0 <= key < KEY_LIMIT:
        raise ValueError(f"key is {key}; pass an int from 0 to 2**128 - 1.")
    return key
