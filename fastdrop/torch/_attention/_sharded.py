"""Attention on DTensors that are sharded by batch or by head. Each rank computes its own heads.

Importing DTensor takes seconds, so this module is imported only when one arrives.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._dtensor import align_placements, redistribute


def can_compute_locally(operands: Sequence[Any], weights_shape: Sequence[int]) -> bool:
    """Return whether each rank holds all that its heads need of query, key, value and mask."""
    query, ndim = operands[0], len(weights_shape)
    mesh, placements = query.device_mesh, query.placements
    if mesh.get_coordinate() is None or list(query.shape[:-2]) != weights_shape[:-2]:
        return False
    for placement in placements:
        is_batch_shard = type(placement) is Shard and placement.dim < ndim - 2
        if not is_batch_shard and not placement.is_replicate():
            return False

    head_shard_count = 1
    for mesh_dim, placement in enumerate(placements):
        if placement.is_shard(ndim - 3):
            head_shard_count *= mesh.size(mesh_dim)
    for operand in operands[1:]:
        if operand is None:
            continue
        aligned_placements = align_placements(operand, query)
        for actual, aligned in zip(operand.placements, aligned_placements, strict=True):
            if actual != aligned and not actual.is_replicate():
                return False
        # A group of query heads must lie on the same rank as its key and value head.
        is_grouped = operand.ndim > 2 and 1 < operand.shape[-3] < weights_shape[-3]
        if is_grouped and operand.shape[-3] % head_shard_count:
            return False
    return True


def get_local_operand(operand: Any, query: Any) -> Any:
    """Return the part of `operand` that this rank's shard of `query` needs, or None for None."""
    if operand is None:
        return None
    aligned_placements = align_placements(operand, query)
    # If several ranks use the same values, each computes a part of their gradient.
    grad_placements = [
        Partial() if placement.is_shard() and aligned == Replicate() else aligned
        for placement, aligned in zip(query.placements, aligned_placements, strict=True)
    ]
    return redistribute(operand, aligned_placements).to_local(grad_placements=grad_placements)


def wrap_output(local_output: Tensor, query: Any) -> Tensor:
    """Return the contiguous output as a DTensor that is sharded like `query`."""
    shape = torch.Size([*query.shape[:-1], local_output.shape[-1]])
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return DTensor.from_local(
        local_output, query.device_mesh, query.placements, shape=shape, stride=strides
    )
