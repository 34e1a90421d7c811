"""Replaces `jax.random.bernoulli`, from which Flax, Equinox and Keras draw their masks."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from ._bernoulli import bernoulli


def enable() -> None:
    """Replace `jax.random.bernoulli` with `fastdrop.jax.bernoulli` for the rest of the process.

    A key then gives a different mask than with JAX's built-in sampler. Call this at startup: a
    function that JAX has already traced keeps the built-in sampler, and so does a name that was
    bound by `from jax.random import bernoulli`.
    """
    jax.random.bernoulli = bernoulli
    # Flax binds `jax.random.bernoulli` to these methods when it is imported.
    if nnx := sys.modules.get("flax.nnx"):
        nnx.Rngs.bernoulli = nnx.RngStream.bernoulli = _sample_with_next_key


def is_enabled() -> bool:
    """Return True if `jax.random.bernoulli` is fastdrop's, as it is after `enable()`."""
    return jax.random.bernoulli is bernoulli


def _sample_with_next_key(rngs: Callable[[], Array], /, *args: Any, **kwargs: Any) -> Array:
    """Call `jax.random.bernoulli` with the next key of this `Rngs` or `RngStream`."""
    return jax.random.bernoulli(rngs(), *args, **kwargs)
