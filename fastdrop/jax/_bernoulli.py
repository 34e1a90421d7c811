"""A replacement for `jax.random.bernoulli`."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ._primitive import (
    Float64Words,
    KernelConfig,
    Operands,
    as_typed_key,
    bind_primitive,
    define_primitive,
    encode_key,
    encode_rate,
    split_float64,
    widen_to_float32,
)

_builtin_bernoulli = jax.random.bernoulli  # `enable()` replaces the attribute.


def bernoulli(
    key: ArrayLike,
    p: ArrayLike = 0.5,
    shape: Sequence[int] | None = None,
    mode: str = "low",
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    **options: Any,
) -> Array:
    """Sample bools that are True with probability `p`, like `jax.random.bernoulli`.

    On the CPU the result equals `fastdrop.bernoulli` with the same key, under any sharding. Other
    platforms and `jax.export` use JAX's built-in sampler.

    Args:
        key: A single JAX PRNG key, typed or raw. Its uint32 words form the stream's 128-bit key,
            in little-endian order.
        p: The probability of True: a float, or a floating-point array that broadcasts to `shape`.
            As in JAX, NaN or a value below 0 gives False, and a value above 1 gives True.
        shape: The shape of the result. Default: the shape of `p`.
        mode: The precision of the built-in sampler, "low" or "high". The kernel always compares
            64 bits.
        out_sharding: The sharding of the result on a mesh with explicit axes.
        **options: Arguments that a later JAX adds. A call with any uses the built-in sampler.

    Returns:
        A bool array of shape `shape`.

    Raises:
        TypeError: If `p` is not floating-point, or `key` is not a key.
        ValueError: If `key` is batched, `mode` is unknown, or `p` does not broadcast to `shape`.

    Example:
        >>> import jax, fastdrop.jax
        >>> fastdrop.jax.bernoulli(jax.random.key(0), np.array([0.0, 1.0]), (2, 2)).tolist()
        [[False, True], [False, True]]
    """
    mask_shape = _get_static_shape(p, shape)
    if mask_shape is None or options:
        # The built-in sampler raises its usual error, or handles the symbolic shape of an export.
        return _builtin_bernoulli(key, p, shape, mode, out_sharding=out_sharding, **options)
    config = KernelConfig(
        mask_shape=mask_shape,
        rate_is_keep_prob=True,
        precision_mode=mode,
        out_sharding=out_sharding,
    )
    mask: Array = _sample_mask(config, key, p, split_float64(p))
    return mask


def _get_static_shape(p: Any, shape: Any) -> tuple[int, ...] | None:
    """Return the result's shape as ints, or None if `p` or `shape` has an unsupported type."""
    if not isinstance(p, float | np.generic | np.ndarray | Array):
        return None
    try:
        return tuple(map(operator.index, np.shape(p) if shape is None else shape))
    except TypeError:
        return None


def sample_builtin_mask(config: KernelConfig, key: Array, rate: Array) -> Array:
    """Return the mask from JAX's built-in sampler."""
    keep_prob = rate if config.rate_is_keep_prob else 1 - rate
    return _builtin_bernoulli(
        key, keep_prob, config.mask_shape, config.precision_mode, out_sharding=config.out_sharding
    )


def _compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **parameters: Any
) -> tuple[Array, ad.Zero]:
    """A bool has no derivative."""
    mask = bernoulli_primitive.bind(*primals, **parameters)
    return mask, ad.Zero(jax.typeof(mask).to_tangent_aval())


bernoulli_primitive = define_primitive(
    "fastdrop_bernoulli", lambda config, key, rate, _: sample_builtin_mask(config, key, rate)
)
ad.primitive_jvps[bernoulli_primitive] = _compute_jvp


@partial(jax.jit, static_argnums=0)
@jax.named_scope("fastdrop")
def _sample_mask(
    config: KernelConfig, key: Array, p: Array, float64_words: Float64Words | None
) -> Any:
    def sample_builtin() -> Array:
        return sample_builtin_mask(config, key, p)

    def sample_with_kernel() -> Array:
        typed_key, rate = as_typed_key(key), jnp.asarray(p)
        if rate.ndim:
            rate_words = jnp.zeros(1, jnp.uint32)  # The handler ignores them.
            is_float8_or_narrower = rate.dtype.itemsize == 1
            probabilities = widen_to_float32(rate) if is_float8_or_narrower else rate
        else:
            rate_words, probabilities = encode_rate(rate, float64_words), None
        operands = Operands(*encode_key(typed_key), rate, rate_words, probabilities)
        kernel_config = config._replace(key_dtype=typed_key.dtype)
        return bind_primitive(bernoulli_primitive, kernel_config, operands)

    jax.eval_shape(sample_builtin)  # Validates the arguments, with JAX's own errors.
    # Selects the branch during lowering. The primitive alone would do so too, but Pallas cannot
    # lower it for a TPU, and JAX's key reuse checker sees the key consumed only in `default`.
    return lax.platform_dependent(cpu=sample_with_kernel, default=sample_builtin)
