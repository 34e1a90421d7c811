"""The operators through which dispatch modes and torch.compile see the kernel.

They are not differentiable: `_autograd.py` calls them from its autograd functions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import count_mask_words
from . import _cpu
from ._dispatch import KERNEL, Implementation
from ._private_api import disable_dynamo
from ._settings import KEY_WORD_BITS, KEY_WORD_COUNT, SETTINGS_SCHEMA, DropoutSettings

_KEY_WORD_WEIGHTS = tuple(2 ** (KEY_WORD_BITS * index) for index in range(KEY_WORD_COUNT))
_MASK_WORD_BITS = 64
# What a packed mask needs beyond its full words. `count_mask_words` takes no symbolic size.
_PADDING_WORDS = count_mask_words(_MASK_WORD_BITS - 1)

library = torch.library.Library("fastdrop", "DEF")


def define_operator(schema: str, *, cpu_kernel: Any, fake_kernel: Any) -> Any:
    """Define the operator `fastdrop::<schema>`, and return it."""
    name = library.define(schema)
    library.impl(name, disable_dynamo(cpu_kernel), "CPU")
    library.impl(name, fake_kernel, "Meta")
    return getattr(torch.ops.fastdrop, name).default


def allocate_packed_mask(input: Tensor, settings: DropoutSettings) -> Tensor:
    """Return memory for the bits that backward needs. Without ReLU it needs only the key."""
    word_count = input.numel() // _MASK_WORD_BITS + _PADDING_WORDS if settings.relu else 0
    return input.new_empty(word_count, dtype=torch.int64)


def _allocate_forward(
    input: Tensor, bias: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(input), allocate_packed_mask(input, DropoutSettings(*fields))


def _run_forward(
    input: Tensor, bias: Tensor | None, residual: Tensor | None, *fields: Any
) -> tuple[Tensor, Tensor]:
    settings = DropoutSettings(*fields)
    out, packed_mask = torch.empty_like(input), allocate_packed_mask(input, settings)
    packed_mask_out = packed_mask if settings.relu else None
    _cpu.apply_dropout(
        input, out, settings, bias=bias, residual=residual, packed_mask_out=packed_mask_out
    )
    return out, packed_mask


dropout_forward = define_operator(
    f"dropout_forward(Tensor input, Tensor? bias, Tensor? residual, {SETTINGS_SCHEMA})"
    " -> (Tensor, Tensor)",
    cpu_kernel=_run_forward,
    fake_kernel=_allocate_forward,
)


def _allocate_backward(grad: Tensor, *fields: Any) -> Tensor:
    return torch.empty_like(grad)


def _run_backward(grad: Tensor, *fields: Any) -> Tensor:
    return _cpu.apply_dropout(grad, torch.empty_like(grad), DropoutSettings(*fields), backward=True)


dropout_backward = define_operator(
    f"dropout_backward(Tensor grad, {SETTINGS_SCHEMA}) -> Tensor",
    cpu_kernel=_run_backward,
    fake_kernel=_allocate_backward,
)


def _allocate_mask(axis_order: Sequence[int], *fields: Any) -> Tensor:
    """The mask is uint8, because Inductor's vectorized loops load bools one at a time."""
    settings = DropoutSettings(*fields)
    return torch.empty_permuted(
        settings.mask_shape, list(axis_order), dtype=torch.uint8, device=settings.key.device
    )


def _run_generate_mask(axis_order: Sequence[int], *fields: Any) -> Tensor:
    return _cpu.fill_mask(_allocate_mask(axis_order, *fields), DropoutSettings(*fields))


# `axis_order` is the mask's memory order, outermost axis first.
generate_mask = define_operator(
    f"generate_mask(int[] axis_order, {SETTINGS_SCHEMA}) -> Tensor",
    cpu_kernel=_run_generate_mask,
    fake_kernel=_allocate_mask,
)


def _generate_mask_batch(
    info: Any, batch_dims: Sequence[int | None], axis_order: Sequence[int], *fields: Any
) -> tuple[Tensor, int]:
    """Generate masks for a batch of random keys.

    They need only be independent, so they are the rows of one mask under one combined key.
    """
    settings = DropoutSettings(*fields)
    batch_settings = settings._replace(
        key=settings.key.sum(batch_dims[1]) % 2**KEY_WORD_BITS,
        mask_shape=[info.batch_size, *settings.mask_shape],
        mask_strides=None,
        mask_offset=0,
    )
    return generate_mask([0, *(axis + 1 for axis in axis_order)], *batch_settings), 0


torch.library.register_vmap(generate_mask, _generate_mask_batch, lib=library)


def create_key(key: int, implementation: Implementation) -> Tensor:
    """Return the tensor form of a 128-bit key."""
    # Dynamo's symbolic ints have no shift operator.
    words = [key // weight % 2**KEY_WORD_BITS for weight in _KEY_WORD_WEIGHTS]
    return _run_create_key(words) if implementation is KERNEL else _create_key(words)


def _allocate_key(words: Sequence[int]) -> Tensor:
    return torch.empty(len(words), dtype=torch.int64, device="cpu")


def _run_create_key(words: Sequence[int]) -> Tensor:
    return torch.tensor(words, dtype=torch.int64, device="cpu")


# As an operator, it lets a compiled graph take a new 128-bit key on each call. Generated code would
# truncate that to 64 bits.
library.define("create_key(SymInt[] words) -> Tensor")
library.impl("create_key", disable_dynamo(_run_create_key), "CompositeExplicitAutograd")
torch.library.register_fake("fastdrop::create_key", _allocate_key, lib=library)
_create_key: Callable[[Sequence[int]], Tensor] = torch.ops.fastdrop.create_key.default
