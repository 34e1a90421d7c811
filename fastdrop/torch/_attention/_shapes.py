"""The broadcasting rules of attention. The batch axes are all but the last two, heads included."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling


def infer_weights_shape(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, *, enable_gqa: bool
) -> list[int] | None:
    """Return `[*batch_shape, seqlen_q, seqlen_k]`.

    Return None if an operand may be empty, or does not fit the shape that query and key determine.
    """
    q_shape, k_shape, v_shape = list(query.shape), list(key.shape), list(value.shape)
    min_ndim = 3 if enable_gqa else 2
    if min(len(q_shape), len(k_shape), len(v_shape)) < min_ndim:
        return None
    if not all(is_known_true(operand.numel() > 0) for operand in (query, key, value)):
        return None
    if q_shape[-1] != k_shape[-1] or k_shape[-2] != v_shape[-2]:
        return None
    if enable_gqa:
        num_heads = q_shape[-3]
        if num_heads % k_shape[-3] or num_heads % v_shape[-3]:
            return None
        k_shape[-3] = v_shape[-3] = num_heads

    batch_shape = _infer_batch_shape(q_shape[:-2], k_shape[:-2], v_shape[:-2])
    if batch_shape is None:
        return None
    weights_shape = [*batch_shape, q_shape[-2], k_shape[-2]]
    if attn_mask is not None and not _is_broadcastable(attn_mask.shape, weights_shape):
        return None
    return weights_shape


def is_known_true(condition: bool) -> bool:
    """Return `condition`, or False if it depends on a size that only tensor values determine."""
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # This imports SymPy.

    return guard_or_false(condition)


def broadcast_batch_axes(operand: Tensor, batch_shape: Sequence[int]) -> Tensor:
    """Return `operand` with the batch axes `batch_shape`. Grouped heads are repeated."""
    if list(operand.shape[:-2]) == batch_shape:
        return operand
    if operand.ndim > 2 and 1 < operand.shape[-3] < batch_shape[-1]:
        operand = operand.repeat_interleave(batch_shape[-1] // operand.shape[-3], dim=-3)
    return operand.expand(*batch_shape, -1, -1)


def _infer_batch_shape(
    q_batch: list[int], k_batch: list[int], v_batch: list[int]
) -> list[int] | None:
    if q_batch == k_batch == v_batch:
        return q_batch
    padded_q_batch = [1] * (len(k_batch) - len(q_batch)) + q_batch
    padded_k_batch = [1] * (len(q_batch) - len(k_batch)) + k_batch
    batch_shape = [max(lengths) for lengths in zip(padded_q_batch, padded_k_batch, strict=True)]
    is_valid = all(_is_broadcastable(shape, batch_shape) for shape in (q_batch, k_batch, v_batch))
    return batch_shape if is_valid else None


def _is_broadcastable(shape: Sequence[int], target_shape: Sequence[int]) -> bool:
    trailing_pairs = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(
        length in (target_length, 1) for length, target_length in trailing_pairs
    )
