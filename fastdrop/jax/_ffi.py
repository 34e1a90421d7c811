"""Registers the handler in src_c/xla with XLA, and emits calls to it that XLA can partition.

XLA's batch partitioner splits every operand of a custom call in the same way as its result, but
does not tell a device which shard it has. So an extra operand, the coordinate grid, has one point
per device on each axis, and each point holds its own index. For a result of shape (8, 300) on four
devices, sharded 2 x 2:

    result (8, 300)    shard (4, 150)
    grid   (4, 4, 2)   shard (2, 2, 2)

A device whose first grid point is (2, 0) has shard (2 / 2, 0 / 2) = (1, 0), which starts at element
(4, 0). An operand that is constant along an axis, such as the key, is broadcast to the grid's
length there, so that every device receives a copy.

`custom_partitioning` would need no grid, but its programs miss the persistent compilation cache,
and cannot be lowered for an abstract mesh or for several meshes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jaxlib._jax import register_custom_call_target  # type: ignore[import-not-found]

from .._core import Shape, create_xla_handler_capsule

TARGET_NAME = "fastdrop"

type IrValue = ir.Value[Any]


def _register_handler() -> None:
    # `jax.ffi.register_ffi_target` defers this call until JAX creates its CPU backend, and a
    # rejected handler then makes the whole backend fail.
    try:
        register_custom_call_target(
            TARGET_NAME, create_xla_handler_capsule(), platform="cpu", api_version=1
        )
    except jax.errors.JaxRuntimeError as error:
        raise ImportError(
            f"JAX {jax.__version__} rejected fastdrop's XLA handler; upgrade fastdrop, or install "
            f"an earlier JAX. XLA reported: {error}"
        ) from error
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET_NAME)


_register_handler()


class HandlerInput(NamedTuple):
    """An operand of the custom call, before it is broadcast to the grid."""

    value: IrValue
    # The result axis to which each leading axis of `value` corresponds. Any further axis of
    # `value` holds the words of one key or rate.
    result_axes: Sequence[int]


def emit_handler_call(
    context: mlir.LoweringRuleContext,
    operands: Sequence[HandlerInput],
    attributes: Mapping[str, object],
) -> IrValue:
    """Emit the custom call. src_c/xla/handler.c describes `operands` and `attributes`."""
    (result_aval,) = context.avals_out
    result_shape, device_count = result_aval.shape, _count_devices(context)
    grid_shape = tuple(min(extent, device_count) for extent in result_shape)
    values = [_create_coordinate_grid(grid_shape)]
    values += [_broadcast_to_grid(operand, grid_shape, result_shape) for operand in operands]
    emit_call = jax.ffi.ffi_lowering(
        TARGET_NAME,
        operand_layouts=[range(len(get_shape(value)))[::-1] for value in values],  # C order.
        extra_attributes={
            "mhlo.frontend_attributes": mlir.ir_attribute(
                {"num_batch_dims": str(len(result_shape))}
            ),
            "sdy.sharding_rule": _create_sharding_rule(values, result_shape),
        },
    )
    operand_avals = [jax.core.ShapedArray(get_shape(value), np.uint32) for value in values]
    (result,) = emit_call(context.replace(avals_in=operand_avals), *values, **attributes)
    constrained_result: IrValue = lower_with_sharding_in_types(context, result, result_aval)
    return constrained_result


def _count_devices(context: mlir.LoweringRuleContext) -> int:
    """Return the number of devices over which XLA may partition the operation."""
    axis_context = context.module_context.axis_context
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices
    # Inside `shard_map`, arrays are already split along the manual axes.
    axis_sizes = axis_context.mesh.shape
    return math.prod(axis_sizes[name] for name in axis_sizes.keys() - axis_context.manual_axes)


def get_shape(value: IrValue) -> Shape:
    """Return the static shape of a tensor."""
    return tuple(ir.RankedTensorType(value.type).shape)


def _create_coordinate_grid(grid_shape: Shape) -> IrValue:
    """Return a uint32 array of shape `(*grid_shape, ndim)` in which each point holds its index."""
    ndim = len(grid_shape)
    if not ndim:
        return mlir.ir_constant(np.zeros(0, np.uint32))
    column_type = ir.RankedTensorType.get((*grid_shape, 1), ir.IntegerType.get_unsigned(32))
    columns = [stablehlo.iota(column_type, axis) for axis in range(ndim)]
    grid: IrValue = stablehlo.concatenate(columns, ndim)
    return grid


def _broadcast_to_grid(operand: HandlerInput, grid_shape: Shape, result_shape: Shape) -> IrValue:
    """Give `operand` every result axis, with the grid's extent where it is constant."""
    value_shape, ndim = get_shape(operand.value), len(result_shape)
    word_shape = value_shape[len(operand.result_axes) :]
    shape = list(grid_shape)
    for axis, extent in zip(operand.result_axes, value_shape, strict=False):
        if extent == result_shape[axis]:
            shape[axis] = extent
    element_type = ir.RankedTensorType(operand.value.type).element_type
    broadcast_value: IrValue = stablehlo.broadcast_in_dim(
        ir.RankedTensorType.get((*shape, *word_shape), element_type),
        operand.value,
        [*operand.result_axes, *range(ndim, ndim + len(word_shape))],
    )
    return broadcast_value


def _create_sharding_rule(values: Sequence[IrValue], result_shape: Shape) -> ir.Attribute:
    """Return the rule by which Shardy shards each result axis alike in all operands."""
    factor_sizes, ndim = list(result_shape), len(result_shape)

    def map_to_factors(shape: Shape) -> ir.Attribute:
        """Axis `i` of the result is factor `i`. A word axis gets a factor of its own."""
        word_shape = shape[ndim:]
        word_factors = range(len(factor_sizes), len(factor_sizes) + len(word_shape))
        factor_sizes.extend(word_shape)
        return sdy.TensorMappingAttr.get(
            [sdy.DimMappingAttr.get([factor]) for factor in (*range(ndim), *word_factors)]
        )

    operand_mappings = [map_to_factors(get_shape(value)) for value in values]
    return sdy.OpShardingRuleAttr.get(
        factor_sizes, operand_mappings, [map_to_factors(result_shape)], is_custom=True
    )
