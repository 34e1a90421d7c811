"""Dropout in one pass over the input. The backward pass regenerates the mask from the key."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from .._core import Ints, Mode, Shape, as_float_array, get_mask_shape, parse_config
from ..reference import SELU_SATURATION
from ._bernoulli import bernoulli_primitive, sample_builtin_mask
from ._primitive import (
    Float64Words,
    KernelConfig,
    Operands,
    VmapAxes,
    apply_vmaps,
    as_typed_key,
    bind_primitive,
    define_primitive,
    encode_key,
    encode_rate,
    split_float64,
    widen_to_float32,
)


def dropout(
    key: ArrayLike,
    x: ArrayLike,
    p: ArrayLike | None = None,
    *,
    keep_prob: ArrayLike | None = None,
    training: bool = True,
    mode: Mode = "inverted",
    shared_axes: Ints = (),
) -> Array:
    """Apply dropout to `x` with a mask derived from `key`.

    On the CPU the result equals `fastdrop.dropout` with the same key bit for bit, under any
    sharding. Other platforms and `jax.export` draw the mask from JAX's built-in sampler.

    Args:
        key: A single JAX PRNG key, typed or raw. Its uint32 words form the stream's 128-bit key,
            in little-endian order.
        x: A float16, bfloat16, float32 or float64 array of any shape.
        p: The drop probability, in [0, 1]. Default: 0.5. May be a traced scalar.
        keep_prob: `1 - p`. Mutually exclusive with `p`. May be a traced scalar.
        training: If False, no element is dropped.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `fastdrop.dropout`.
        shared_axes: The axes along which the mask is broadcast.

    Returns:
        An array with the shape, dtype and sharding of `x`. All elements are NaN if a traced `p` or
        `keep_prob` is outside [0, 1].

    Raises:
        TypeError: If both `p` and `keep_prob` are set, or `x` is not floating-point.
        ValueError: If a concrete `p` or `keep_prob` is outside [0, 1], `key` is batched, `mode` is
            unknown, or `x` lacks one of `shared_axes`.

    Example:
        >>> import jax, fastdrop.jax
        >>> y = fastdrop.jax.dropout(jax.random.key(0), np.ones(100, "float32"), 0.5)
        >>> np.unique(y).tolist()
        [0.0, 2.0]
    """
    x = jnp.asarray(x)
    as_float_array(np.empty(0, x.dtype), "x")  # Validates the dtype.
    rate: Any = p if keep_prob is None else keep_prob
    is_traced = _is_traced_real_scalar(rate)
    has_both_rates = p is not None and keep_prob is not None
    if is_traced and not has_both_rates:
        parsed = parse_config(None, None, mode, training)  # The handler validates the rate.
    else:
        parsed = parse_config(p, keep_prob, mode, training)  # type: ignore[arg-type]
    config = KernelConfig(
        mask_shape=get_mask_shape(x.shape, shared_axes),
        rate_is_keep_prob=is_traced and keep_prob is not None,
        mode=parsed.mode,
        training=parsed.training,
    )
    if not is_traced:
        scale, _, _ = parsed.get_constants(backward=False)
        if not parsed.training and scale == 1:
            return x
        rate = parsed.p
    y: Array = _apply_dropout(config, key, rate, split_float64(rate), x)
    return y


def _is_traced_real_scalar(value: object) -> bool:
    return isinstance(value, Tracer) and not value.shape and value.dtype.kind not in "bc"


@partial(jax.jit, static_argnums=0)
@jax.named_scope("fastdrop")
def _apply_dropout(
    config: KernelConfig, key: Array, rate: Array, float64_words: Float64Words | None, x: Array
) -> Any:
    key = as_typed_key(key)
    if key.shape:
        raise ValueError(f"key has shape {key.shape}; pass a single key, or use jax.vmap.")
    rate = widen_to_float32(rate)
    config = config._replace(
        key_dtype=key.dtype, out_sharding=_get_mask_sharding(x, config.mask_shape)
    )

    def apply_kernel() -> Array:
        rate_words = encode_rate(rate, float64_words)
        operands = Operands(*encode_key(key), rate, rate_words, _cast_to_varying(x, key, rate))
        return bind_primitive(dropout_primitive, config, operands)

    # Selects the branch during lowering, for the same reasons as in `bernoulli`.
    return lax.platform_dependent(
        cpu=apply_kernel, default=lambda: _apply_builtin_dropout(config, key, rate, x)
    )


def _get_mask_sharding(x: Array, mask_shape: Shape) -> NamedSharding | None:
    """Return the explicit sharding of `x` without its shared axes, or None if that is empty."""
    sharding = jax.typeof(x).sharding
    partitions = [
        None if extent == 1 else mesh_axes
        for extent, mesh_axes in zip(mask_shape, sharding.spec, strict=True)
    ]
    return NamedSharding(sharding.mesh, PartitionSpec(*partitions)) if any(partitions) else None


def _cast_to_varying(x: Array, *others: Array) -> Any:
    """Under `shard_map`, mark `x` as varying like `others`, so that its gradient is summed."""
    x_axes, *other_axes = (jax.typeof(array).manual_axis_type.varying for array in (x, *others))
    missing_axes = frozenset().union(*other_axes) - x_axes
    return lax.pcast(x, tuple(sorted(missing_axes, key=str)), to="varying")


def _apply_builtin_dropout(config: KernelConfig, key: Array, rate: Array, x: Array) -> Array:
    return _apply_mask_composite(config, sample_builtin_mask(config, key, rate), rate, x)


def _apply_mask_composite(config: KernelConfig, mask: Array, rate: Array, x: Array) -> Array:
    """Compute each mode with JAX's own operations, which are differentiable in `rate`."""
    y = widen_to_float32(x)
    p = (1 - rate if config.rate_is_keep_prob else rate).astype(y.dtype)
    nonzero_keep_prob = jnp.where(p < 1, 1 - p, 1)
    if not config.training:
        y = y * (1 - p) if config.mode == "classic" else y
    elif config.mode == "alpha":
        scale = lax.rsqrt(nonzero_keep_prob * (1 + p * SELU_SATURATION**2))
        if config.backward:
            centered = jnp.where(mask, y, 0)
        else:
            centered = jnp.where(mask, y, SELU_SATURATION) - SELU_SATURATION * p
        y = jnp.where(p < 1, centered * scale, 0)
    else:
        y = jnp.where(mask, y / nonzero_keep_prob if config.mode == "inverted" else y, 0)
    return (y * jnp.where((p >= 0) & (p <= 1), 1, jnp.nan)).astype(x.dtype)


def _compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, config: KernelConfig, vmap_axes: VmapAxes
) -> tuple[Array, Any]:
    """The kernel computes the derivative in `x`, and the composite form that in the rate."""
    operands, operand_tangents = Operands(*primals), Operands(*tangents)
    y = bind_primitive(dropout_primitive, config, operands, vmap_axes)

    def differentiate_in_rate(rate_tangent: Array, *arrays: Array) -> Any:
        unbatched = Operands(*arrays)
        mask = bind_primitive(bernoulli_primitive, config, unbatched._replace(values=None))
        apply_mask = partial(_apply_mask_composite, config, mask, x=jnp.asarray(unbatched.values))
        return jax.jvp(apply_mask, [unbatched.rate], [rate_tangent])[1]

    y_tangent: Any = ad.Zero(jax.typeof(y).to_tangent_aval())
    if not isinstance(operand_tangents.values, ad.Zero):
        linear_config = config._replace(backward=True)
        linear_operands = operands._replace(values=operand_tangents.values)
        y_tangent = bind_primitive(dropout_primitive, linear_config, linear_operands, vmap_axes)
    if not isinstance(operand_tangents.rate, ad.Zero):
        rate_index = Operands._fields.index("rate")
        extended_axes = tuple((in_axes[rate_index], *in_axes) for in_axes in vmap_axes)
        rate_term = apply_vmaps(differentiate_in_rate, extended_axes)(
            operand_tangents.rate, *operands
        )
        y_tangent = ad.add_tangents(y_tangent, rate_term)
    return y, y_tangent


def _compute_transpose(
    cotangent: Any, *arrays: Array, config: KernelConfig, vmap_axes: VmapAxes
) -> Sequence[Array | None]:
    """The linear part of dropout is diagonal, so it is its own transpose."""
    operands = Operands(*arrays)._replace(values=ad.instantiate_zeros(cotangent))
    # Every `vmap` maps the cotangent. One that did not map `x` broadcast it, so it needs a sum.
    broadcast_axes = tuple(axis for axis, in_axes in enumerate(vmap_axes) if in_axes[-1] is None)
    cotangent_axes: VmapAxes = tuple((*in_axes[:-1], 0) for in_axes in vmap_axes)
    linear_config = config._replace(backward=True)
    x_cotangent = bind_primitive(dropout_primitive, linear_config, operands, cotangent_axes)
    if broadcast_axes:
        x_cotangent = x_cotangent.sum(broadcast_axes)
    return [None] * (len(arrays) - 1) + [x_cotangent]


dropout_primitive = define_primitive("fastdrop_dropout", _apply_builtin_dropout)
ad.primitive_jvps[dropout_primitive] = _compute_jvp
ad.primitive_transposes[dropout_primitive] = _compute_transpose
