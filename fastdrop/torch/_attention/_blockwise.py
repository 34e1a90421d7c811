"""Computes attention in blocks of whole rows, which stay in the cache and are never saved.

A block is a range of query rows in a group of adjacent heads. Its dropout mask is a window of the
mask of all weights, so backward can recompute any block. For example, with weights of shape
(4, 512, 512), the block of heads 2 and 3 and rows 128 to 255 has the window of shape (2, 128, 512)
with strides (512 * 512, 512, 1) and offset 2 * 512 * 512 + 128 * 512.

"Head" means an index of all batch axes together. Half types are computed in float32.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _cpu
from .._private_api import softmax_backward
from .._settings import DropoutSettings, select_window
from ._unblocked import create_causal_mask

# Tuned with bench/torch_attention.py.
BLOCK_ELEMENTS_PER_THREAD = 2**17
MIN_BLOCK_ROWS = 128  # Fewer rows make the matrix products slow.
MAX_CAUSAL_BLOCK_ROWS = 128  # Half of the square on each block's diagonal is wasted work.

HeadGroup = tuple[slice, ...]  # One slice per batch axis.


class Block(NamedTuple):
    """The position of a block in the weights, and its window of the dropout mask."""

    rows: slice
    columns: slice
    slices: tuple[slice, ...]  # This block's range on each axis of the weights.
    settings: DropoutSettings  # Its `mask_shape` is the block's shape with all batch axes.
    flat_shape: tuple[int, int, int]  # (heads, rows, columns)


class BlockViews(NamedTuple):
    """Views of one block's values."""

    flat: Tensor  # With the shape `flat_shape`, for matrix products.
    transposed: Tensor
    batched: Tensor  # With all batch axes, for masks.
    first_column: Tensor


class BlockBuffer:
    """Memory that each block reuses. It caches its views, as most blocks have the same shape."""

    def __init__(self, element_count: int, dtype: torch.dtype) -> None:
        self.memory = torch.empty(element_count, dtype=dtype, device="cpu")
        self.views_by_shape: dict[tuple[int, ...], BlockViews] = {}

    def get_views(self, block: Block) -> BlockViews:
        shape = tuple(block.settings.mask_shape)
        if shape not in self.views_by_shape:
            flat = self.memory[: math.prod(shape)].view(block.flat_shape)
            self.views_by_shape[shape] = BlockViews(flat, flat.mT, flat.view(shape), flat[..., 0])
        return self.views_by_shape[shape]


def allocate_output(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def allocate_gradients(
    operands: Sequence[Tensor | None], needs_grad: Sequence[bool]
) -> list[Tensor | None]:
    return [
        operand.new_empty(operand.shape) if needed and operand is not None else None
        for operand, needed in zip(operands, needs_grad, strict=True)
    ]


class BlockwiseAttention:
    """One attention call on dense CPU tensors. `q`, `k` and `v` have the same batch axes."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None,
        settings: DropoutSettings,
        *,
        is_causal: bool,
        scale: float,
    ) -> None:
        self.q, self.k, self.v, self.attn_mask = q, k, v, attn_mask
        self.settings, self.scale = settings, scale
        *self.batch_shape, self.seqlen_q, self.seqlen_k = settings.mask_shape
        self.compute_dtype = torch.promote_types(q.dtype, torch.float32)

        thread_count, head_count = torch.get_num_threads(), math.prod(self.batch_shape)
        # A thread works on its own heads, unless there are fewer heads than threads.
        elements_per_head = (
            BLOCK_ELEMENTS_PER_THREAD * thread_count // min(head_count, thread_count)
        )
        max_rows = max(MIN_BLOCK_ROWS, elements_per_head // self.seqlen_k)
        if is_causal:
            max_rows = min(max_rows, MAX_CAUSAL_BLOCK_ROWS)
        blocks_per_head = math.ceil(self.seqlen_q / max_rows)
        self.block_rows = math.ceil(self.seqlen_q / blocks_per_head)
        heads_per_thread = max(1, BLOCK_ELEMENTS_PER_THREAD // (self.block_rows * self.seqlen_k))
        self.block_heads = min(head_count, thread_count * heads_per_thread)

        self.causal_mask = None
        if is_causal:
            self.causal_mask = create_causal_mask(
                self.block_rows, self.block_rows, self.compute_dtype
            )

    def run_forward(self) -> Tensor:
        output, weights_buffer = allocate_output(self.q, self.v), self._create_buffer()
        for heads in self._iterate_head_groups():
            q, k, v = (self._load_heads(x, heads) for x in (self.q, self.k, self.v))
            head_output = _select_heads(output, heads)
            for block in self._iterate_blocks(heads):
                weights = weights_buffer.get_views(block)
                q_rows, k_columns = _narrow(q, block.rows), _narrow(k, block.columns)
                self._compute_weights(q_rows, k_columns, block, out=weights)
                _apply_dropout(weights, block)
                output_rows = _narrow(head_output, block.rows)
                _matmul_into(output_rows, weights.flat, _narrow(v, block.columns))
        return output

    def run_backward(self, grad_output: Tensor, needs_grad: Sequence[bool]) -> list[Tensor | None]:
        """Return the gradients of q, k, v and attn_mask, or None where `needs_grad` is False."""
        grads = allocate_gradients((self.q, self.k, self.v, self.attn_mask), needs_grad)
        *operand_grads, grad_mask = grads
        buffers = self._create_buffer(), self._create_buffer()
        mask_sum = self._create_accumulator(grad_mask, zeroed=True)
        for heads in self._iterate_head_groups():
            grad_q, grad_k, grad_v = (
                None if grad is None else _select_heads(grad, heads) for grad in operand_grads
            )
            # The first block overwrites these sums, but a causal block covers only some columns.
            is_causal = self.causal_mask is not None
            k_sum = self._create_accumulator(grad_k, zeroed=is_causal)
            v_sum = self._create_accumulator(grad_v, zeroed=is_causal)
            self._backpropagate_heads(heads, grad_output, buffers, grad_q, k_sum, v_sum, mask_sum)
            _store_accumulator(k_sum, grad_k)
            _store_accumulator(v_sum, grad_v)
        _store_accumulator(mask_sum, grad_mask)
        return grads

    def _backpropagate_heads(
        self,
        heads: HeadGroup,
        grad_output: Tensor,
        buffers: tuple[BlockBuffer, BlockBuffer],
        grad_q: Tensor | None,
        grad_k: Tensor | None,
        grad_v: Tensor | None,
        grad_mask: Tensor | None,
    ) -> None:
        """Write the gradients of these heads to `grad_q`, `grad_k` and `grad_v`.

        Their contribution is added to `grad_mask`, which all heads may share.
        """
        q, k, v, grad = (self._load_heads(x, heads) for x in (self.q, self.k, self.v, grad_output))
        if 0 in grad.stride():  # BLAS cannot read the expanded gradient of a sum.
            grad = grad.contiguous()
        for block in self._iterate_blocks(heads):
            rows, columns = block.rows, block.columns
            q_rows, grad_rows = _narrow(q, rows), _narrow(grad, rows)
            k_columns, v_columns = _narrow(k, columns), _narrow(v, columns)
            weights, grad_scores = (buffer.get_views(block) for buffer in buffers)
            beta = 0 if rows.start == 0 else 1  # BLAS's factor of the destination.
            self._compute_weights(q_rows, k_columns, block, out=weights)
            if grad_q is not None or grad_k is not None or grad_mask is not None:
                _compute_scores_grad(grad_rows, v_columns, weights, block, out=grad_scores)
            if grad_q is not None:
                _matmul_into(_narrow(grad_q, rows), grad_scores.flat, k_columns, self.scale)
            if grad_k is not None:
                k_sum = _narrow(grad_k, columns)
                k_sum.baddbmm_(grad_scores.transposed, q_rows, beta=beta, alpha=self.scale)
            if grad_mask is not None:
                mask_sum = _slice_broadcast_tensor(grad_mask, block)
                mask_sum += grad_scores.batched.sum_to_size(mask_sum.shape)
            if grad_v is not None:
                _apply_dropout(weights, block)
                _narrow(grad_v, columns).baddbmm_(weights.transposed, grad_rows, beta=beta)

    def _iterate_head_groups(self) -> Iterator[HeadGroup]:
        """Yield groups of at most `block_heads` heads, each contiguous in C order."""
        slices_by_axis, max_length = [], self.block_heads
        for length in reversed(self.batch_shape):
            slices_by_axis.append(list(_split_range(length, step=max(1, min(max_length, length)))))
            max_length //= length
        return product(*reversed(slices_by_axis))

    def _iterate_blocks(self, heads: HeadGroup) -> Iterator[Block]:
        for rows in _split_range(self.seqlen_q, step=self.block_rows):
            # A causal block needs no column after its last row.
            is_causal = self.causal_mask is not None
            column_count = min(rows.stop, self.seqlen_k) if is_causal else self.seqlen_k
            columns = slice(0, column_count)
            slices = *heads, rows, columns
            shape = [axis_slice.stop - axis_slice.start for axis_slice in slices]
            starts = [axis_slice.start for axis_slice in slices]
            window = select_window(self.settings, starts, shape)
            flat_shape = math.prod(shape[:-2]), shape[-2], shape[-1]
            yield Block(rows, columns, slices, window, flat_shape)

    def _create_buffer(self) -> BlockBuffer:
        return BlockBuffer(self.block_heads * self.block_rows * self.seqlen_k, self.compute_dtype)

    def _create_accumulator(self, grad: Tensor | None, *, zeroed: bool) -> Tensor | None:
        """Return a tensor like `grad` in the compute dtype, which is `grad` itself if possible."""
        if grad is None:
            return None
        if grad.dtype != self.compute_dtype:
            grad = torch.empty_like(grad, dtype=self.compute_dtype)
        return grad.zero_() if zeroed else grad

    def _load_heads(self, tensor: Tensor, heads: HeadGroup) -> Tensor:
        return _select_heads(tensor, heads).to(self.compute_dtype)

    def _compute_weights(self, q: Tensor, k: Tensor, block: Block, *, out: BlockViews) -> None:
        """Write the softmax of the masked scores to `out`. `q` and `k` are the block's parts."""
        scores = out.flat.baddbmm_(q, k.mT, beta=0, alpha=self.scale)
        if self.causal_mask is not None and block.rows.start < block.columns.stop:
            diagonal_square = scores[..., block.rows.start :]
            _, row_count, column_count = diagonal_square.shape
            diagonal_square += self.causal_mask[:row_count, :column_count]
        if self.attn_mask is not None:
            block_mask = _slice_broadcast_tensor(self.attn_mask, block)
            if block_mask.dtype == torch.bool:
                block_mask = block_mask.expand_as(out.batched)
                _cpu.apply_byte_mask(out.batched, out.batched, block_mask, fill=-math.inf)
            else:
                out.batched.add_(block_mask)

        # Softmax turns a row of -inf into NaN. The first column rules such rows out cheaply.
        masked_rows = None
        if not out.first_column.min().item() > -math.inf:
            masked_rows = (scores.amax(-1) == -math.inf).nonzero(as_tuple=True)
        weights = torch.softmax(scores, -1, out=scores)
        if masked_rows is not None:
            weights[masked_rows] = 0


def _compute_scores_grad(
    grad_output: Tensor, v: Tensor, weights: BlockViews, block: Block, *, out: BlockViews
) -> None:
    """Backpropagate the block through the product with `v`, dropout and softmax."""
    grad = out.flat.baddbmm_(grad_output, v.mT, beta=0)
    _apply_dropout(out, block)
    softmax_backward(grad, weights.flat, -1, grad.dtype, grad_input=grad)


def _apply_dropout(values: BlockViews, block: Block) -> None:
    """Apply the block's mask in place. Inverted dropout is its own derivative."""
    _cpu.apply_dropout(values.batched, values.batched, block.settings)


def _split_range(length: int, *, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _select_heads(tensor: Tensor, heads: HeadGroup) -> Tensor:
    """Return `heads` along one batch axis. The result is a view if `tensor` is contiguous."""
    return tensor[heads].reshape(-1, *tensor.shape[-2:])


def _narrow(tensor: Tensor, positions: slice) -> Tensor:
    """Slice the sequence axis of a tensor of shape (heads, seqlen, head_dim)."""
    length = positions.stop - positions.start
    return tensor if length == tensor.shape[1] else tensor.narrow(1, positions.start, length)


def _slice_broadcast_tensor(tensor: Tensor, block: Block) -> Tensor:
    """Return the part that broadcasts to `block`, of a tensor that broadcasts to the weights."""
    trailing_pairs = zip(block.slices[::-1], tensor.shape[::-1], strict=False)
    slices = [axis_slice if length > 1 else slice(None) for axis_slice, length in trailing_pairs]
    return tensor[tuple(reversed(slices))]


def _matmul_into(out: Tensor, left: Tensor, right: Tensor, scale: float = 1.0) -> None:
    """Write `left @ right * scale` to `out`. Batched BLAS needs a contiguous destination."""
    if out.dtype == left.dtype and out.is_contiguous():
        out.baddbmm_(left, right, beta=0, alpha=scale)
    else:
        out.copy_(left.new_empty(out.shape).baddbmm_(left, right, beta=0, alpha=scale))


def _store_accumulator(accumulator: Tensor | None, grad: Tensor | None) -> None:
    if accumulator is not None and grad is not None and accumulator is not grad:
        grad.copy_(accumulator)
