"""The masks that each `method` of NumPy's `predict` gives to the model's dropout calls."""

from abc import ABC, abstractmethod
from math import prod
from typing import NoReturn

import numpy as np

from .._core import (
    DropoutConfig,
    MaskView,
    Shape,
    create_keyed_view,
    create_view_from_bytes,
    create_view_from_key,
    parse_config,
)

MAX_EXACT_MASK_ELEMENTS = 20


class MaskProvider(ABC):
    """Provides the masks of consecutive forward passes."""

    pass_count = 1  # May change until the first pass has finished.

    @abstractmethod
    def get_mask(self, shape: Shape, config: DropoutConfig) -> MaskView:
        """Return the mask for the next dropout call of the current pass."""

    def finish_pass(self) -> float:
        """Advance to the next pass, and return the weight of the finished one."""
        return 1.0


def _enable_training(config: DropoutConfig) -> DropoutConfig:
    return config if config.training else parse_config(config.p, None, config.mode)


class WeightScalingProvider(MaskProvider):
    """Runs one pass with every dropout in evaluation."""

    def get_mask(self, shape: Shape, config: DropoutConfig) -> MaskView:
        mode = "classic" if config.mode == "unscaled" else config.mode
        return create_view_from_key(shape, parse_config(config.p, None, mode, training=False), 0)


class RandomMaskProvider(MaskProvider):
    """Draws one key from `generator` per dropout call."""

    def __init__(self, pass_count: int, generator: np.random.Generator) -> None:
        self.pass_count, self.generator = pass_count, generator

    def get_mask(self, shape: Shape, config: DropoutConfig) -> MaskView:
        return create_keyed_view(shape, _enable_training(config), self.generator, None)


class ExhaustiveMaskProvider(MaskProvider):
    """Enumerates all sub-networks, each weighted by its probability.

    The mask elements of a pass are numbered in call order. Pass `i` drops those whose bit is set
    in `i`, so pass 5 = 0b101 drops elements 0 and 2. The first pass counts the elements.
    """

    def __init__(self) -> None:
        self.pass_index = 0
        self.expected_calls: list[tuple[Shape, float, str]] = []
        self._start_pass()

    def get_mask(self, shape: Shape, config: DropoutConfig) -> MaskView:
        p, call = config.p, (shape, config.p, config.mode)
        if self.pass_index == 0:
            self.expected_calls.append(call)
        elif self.expected_calls[self.call_count : self.call_count + 1] != [call]:
            self._raise_calls_changed()
        self.call_count += 1
        if not 0 < p < 1:
            return create_view_from_key(shape, _enable_training(config), 0)

        mask_size = prod(shape)
        if self.element_count + mask_size > MAX_EXACT_MASK_ELEMENTS:
            raise ValueError(
                f"method='exact' supports at most {MAX_EXACT_MASK_ELEMENTS} mask elements, and "
                f"this model has {self.element_count + mask_size} or more; pass batch_axis=0, or "
                "use method='sample'."
            )
        keep_bits = (~self.pass_index >> self.element_count) % 2**mask_size
        keep_count = keep_bits.bit_count()
        self.element_count += mask_size
        self.weight *= (1 - p) ** keep_count * p ** (mask_size - keep_count)
        packed_bits = keep_bits.to_bytes((mask_size + 7) // 8, "little")
        return create_view_from_bytes(shape, _enable_training(config), packed_bits)

    def finish_pass(self) -> float:
        if self.call_count != len(self.expected_calls):
            self._raise_calls_changed()
        weight, self.pass_count = self.weight, 2**self.element_count
        self.pass_index += 1
        self._start_pass()
        return weight

    def _start_pass(self) -> None:
        self.call_count, self.element_count, self.weight = 0, 0, 1.0

    def _raise_calls_changed(self) -> NoReturn:
        raise ValueError(
            f"The model's dropout calls changed between passes, at call {self.call_count + 1}. "
            "method='exact' needs the same calls in each pass; use method='sample'."
        )
