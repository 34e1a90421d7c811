"""JAX primitives that run the kernel on the CPU, and JAX's built-in sampler elsewhere.

A primitive takes the `Operands` below and two parameters: a `KernelConfig`, and `vmap_axes`, which
records the enclosing `vmap`s. Its built-in equivalent, written with JAX's own operations, defines
the type of its result (including the sharding), and replaces it in an export.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from .._core import MAX_AXES, MODE_NAMES, Mode, Shape
from ._ffi import HandlerInput, IrValue, emit_handler_call, get_shape

STREAM_KEY_WORDS = 4

# For each enclosing `vmap`, outermost first, its `in_axes`. An operand's leading axes are those of
# the `vmap`s that map it, in the same order.
type VmapAxes = tuple[tuple[Literal[0] | None, ...], ...]

# The low and high 32 bits of a float64.
type Float64Words = tuple[np.uint32, np.uint32]


class KernelConfig(NamedTuple):
    """The arguments that are static during tracing."""

    mask_shape: Shape
    rate_is_keep_prob: bool  # The operand `rate` is a keep probability, or else a drop probability.
    mode: Mode = "unscaled"
    training: bool = True
    backward: bool = False
    # Arguments of the built-in sampler.
    key_dtype: Any = None
    precision_mode: str = "low"
    out_sharding: NamedSharding | PartitionSpec | None = None


class Operands(NamedTuple):
    """A primitive's inputs. The handler reads the words, and the built-in equivalent the rest."""

    key_data: Array  # Not a typed key, whose use in the backward pass would count as key reuse.
    key_words: Array
    rate: Array
    rate_words: Array
    # The input of dropout, or one keep probability per element. It broadcasts to the result.
    values: Array | None = None


def split_float64(rate: Any) -> Float64Words | None:
    """Return the bits of a scalar that is not a JAX array, which JAX would round to float32.

    They are two scalars because a Pallas kernel cannot capture an array constant.
    """
    if isinstance(rate, float) or (isinstance(rate, np.generic | np.ndarray) and not rate.ndim):
        words = np.array([rate], np.float64).view(np.uint32)
        return words[0], words[1]
    return None


def widen_to_float32(values: ArrayLike) -> Array:
    """Convert `values` to float32 unless it is float64. Unlike promotion, this accepts float8."""
    array = jnp.asarray(values)
    return array.astype(array.dtype if array.dtype == jnp.float64 else jnp.float32)


def as_typed_key(key: Any) -> Array:
    """Convert a raw key to a typed key of the default implementation."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return key if is_typed else jax.random.wrap_key_data(key)


def encode_key(key: Array) -> tuple[Array, Array]:
    """Return the data of `key`, and the uint32 words that form the stream's key."""
    key_data = jax.random.key_data(key)
    if key_data.size > STREAM_KEY_WORDS:
        return key_data, jax.random.bits(key, (STREAM_KEY_WORDS,), jnp.uint32)
    return key_data, key_data.reshape(-1)


def encode_rate(rate: Array, float64_words: Float64Words | None) -> Array:
    """Return the bits of the scalar `rate`: one uint32 word for a float32, or two for a float64."""
    if float64_words is not None:
        return jnp.stack(float64_words)
    return lax.bitcast_convert_type(widen_to_float32(rate), jnp.uint32).reshape(-1)


def bind_primitive(
    primitive: Primitive, config: KernelConfig, operands: Operands, vmap_axes: VmapAxes = ()
) -> Array:
    """Apply `primitive` to `operands`."""
    arrays = (operand for operand in operands if operand is not None)
    result: Array = primitive.bind(*arrays, config=config, vmap_axes=vmap_axes)
    return result


def apply_vmaps(function: Callable[..., Any], vmap_axes: VmapAxes) -> Callable[..., Any]:
    """Wrap `function` in one `jax.vmap` per entry of `vmap_axes`."""
    for in_axes in reversed(vmap_axes):
        function = jax.vmap(function, in_axes)
    return function


def define_primitive(name: str, compute_builtin: Callable[..., Array]) -> Primitive:
    """Create a primitive with all rules except those for differentiation.

    `compute_builtin(config, key, rate, values)` is its built-in equivalent.
    """
    primitive = Primitive(name)

    def compute_batched_builtin(*arrays: Array, config: KernelConfig, vmap_axes: VmapAxes) -> Any:
        def compute_example(*example: Array) -> Array:
            operands = Operands(*example)
            key = jax.random.wrap_key_data(operands.key_data, dtype=config.key_dtype)
            return compute_builtin(config, key, operands.rate, operands.values)

        return apply_vmaps(compute_example, vmap_axes)(*arrays)

    def infer_result_type(*avals: ShapedArray, **parameters: Any) -> Any:
        return jax.make_jaxpr(partial(compute_batched_builtin, **parameters))(*avals).out_avals[0]

    run_compiled = jax.jit(primitive.bind, static_argnames=("config", "vmap_axes"))
    lower_builtin = mlir.lower_fun(compute_batched_builtin, multiple_results=False)

    def lower_for_cpu(
        context: mlir.LoweringRuleContext, *values: IrValue, **parameters: Any
    ) -> Any:
        is_export = context.module_context.lowering_parameters.for_export
        result_shape = context.avals_out[0].shape
        if is_export or 0 in result_shape or len(result_shape) > MAX_AXES:
            return lower_builtin(context, *values, **parameters)
        return [_lower_to_handler(context, values, **parameters)]

    primitive.def_impl(jax.disable_jit(False)(run_compiled))
    primitive.def_abstract_eval(infer_result_type)
    batching.primitive_batchers[primitive] = partial(_batch_primitive, primitive)
    mlir.register_lowering(primitive, lower_builtin)
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    # With the option `jax_partitioning`, which JAX 0.11 lacks, None leaves partitioning to XLA.
    getattr(mlir, "collective_rules", {})[primitive] = lambda *avals, **parameters: None
    return primitive


def _batch_primitive(
    primitive: Primitive,
    arrays: Sequence[Array],
    batch_axes: Sequence[int | None],
    *,
    config: KernelConfig,
    vmap_axes: VmapAxes,
) -> tuple[Array, int]:
    """Record one more `vmap`. Operands that it does not map are not copied."""
    arrays = [
        array if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, batch_axes, strict=True)
    ]
    in_axes = tuple(None if axis is None else 0 for axis in batch_axes)
    return primitive.bind(*arrays, config=config, vmap_axes=(in_axes, *vmap_axes)), 0


def _lower_to_handler(
    context: mlir.LoweringRuleContext,
    values: Sequence[IrValue],
    *,
    config: KernelConfig,
    vmap_axes: VmapAxes,
) -> IrValue:
    """Match each operand's axes with those of the result, and emit the custom call."""
    result_ndim = context.avals_out[0].ndim
    operands = []
    for index, (name, value) in enumerate(zip(Operands._fields, values, strict=False)):
        result_axes = [axis for axis, in_axes in enumerate(vmap_axes) if in_axes[index] == 0]
        if name == "values":  # As in NumPy's broadcasting, its own axes are the result's last.
            example_ndim = len(get_shape(value)) - len(result_axes)
            result_axes += range(result_ndim - example_ndim, result_ndim)
        if name not in ("key_data", "rate"):
            operands.append(HandlerInput(value, result_axes))
    attributes = {
        "mask_shape": config.mask_shape,
        "rate_is_keep_prob": [config.rate_is_keep_prob],
        "mode": [MODE_NAMES.index(config.mode)],
        "training": [config.training],
        "backward": [config.backward],
    }
    return emit_handler_call(
        context, operands, {name: np.array(value, np.int64) for name, value in attributes.items()}
    )
