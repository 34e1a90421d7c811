"""The description of one dropout call, which all implementations share, and its key."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import Mode
from ._dispatch import KERNEL, Implementation

KEY_WORD_COUNT = 4
KEY_WORD_BITS = 32

_KEY_TEMPLATE = torch.empty(KEY_WORD_COUNT, dtype=torch.int64, device="cpu")


class DropoutSettings(NamedTuple):
    """All that determines the result of a dropout call, apart from its operands.

    Element `index` uses bit `mask_offset + dot(index, mask_strides)` of the key's stream. That
    selects a window of a larger mask. For example, columns 4 to 7 of a 2 x 8 mask have
    `mask_shape=(2, 4)`, `mask_strides=(8, 1)` and `mask_offset=4`.
    """

    key: Tensor  # int64. The low 32 bits of its elements are the key, in little-endian order.
    p: float
    mask_shape: Sequence[int]  # Broadcasts to the input's shape.
    mode: Mode = "inverted"
    multiplies: bool = False  # Whether a dropped NaN or infinity becomes NaN, as in PyTorch.
    training: bool = True
    relu: bool = False
    mask_strides: Sequence[int] | None = None  # None means C order.
    mask_offset: int = 0
    packed_mask: Tensor | None = None  # Bits that forward stored, which replace the stream.


# The fields of DropoutSettings as operator arguments.
SETTINGS_SCHEMA = (
    "Tensor key, float p, SymInt[] mask_shape, str mode, bool multiplies, bool training, "
    "bool relu, SymInt[]? mask_strides, SymInt mask_offset, Tensor? packed_mask"
)


def select_window(
    settings: DropoutSettings, starts: Sequence[int], shape: Sequence[int]
) -> DropoutSettings:
    """Return the settings for the part of the mask that has `shape` and begins at `starts`."""
    strides = settings.mask_strides
    if strides is None:
        strides = [math.prod(settings.mask_shape[axis + 1 :]) for axis in range(len(shape))]
    offset = sum([start * stride for start, stride in zip(starts, strides, strict=True)])
    return settings._replace(
        mask_shape=list(shape), mask_strides=strides, mask_offset=settings.mask_offset + offset
    )


def draw_key(implementation: Implementation, generator: torch.Generator | None = None) -> Tensor:
    """Draw a key from a CPU generator. Seeding, checkpointing and vmap all control the default."""
    if implementation is KERNEL and generator is None:
        # The same low 32 bits in half the time. Tracers and vmap need the functional form below.
        return torch.empty_like(_KEY_TEMPLATE).random_()
    return torch.randint(2**KEY_WORD_BITS, (KEY_WORD_COUNT,), generator=generator, device="cpu")
