"""Skips the deterministic prefix of a pass: all work before the first random draw.

One pass records the prefix as a list of steps. A step is a PyTorch function call, or a whole module
call that ended within the prefix. Later passes return each step's recorded result without running
it. For `Sequential(conv, relu, flatten, dropout, linear)`, the steps are conv, relu and flatten.

Only the tensors that are still referenced at the first draw can affect the rest of the pass, so
only they are stored: here, the output of flatten. The others are replayed as zero-filled
placeholders. The model cannot observe those, because every call that reads them is a replayed step.

A skipped module might have side effects. So the sampler uses a cache only after a replayed pass has
reproduced the recorded one under the same seed.
"""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._predict import Path, get_leaves, map_leaves
from .._private_api import disable_torch_function, has_forward_hooks

_IMMUTABLE_TYPES = frozenset(
    {bool, int, float, str, torch.Size, torch.dtype, torch.device, torch.layout}
)
# An address would be stale in a later pass.
_ADDRESS_FUNCTION_NAMES = ("data_ptr", "const_data_ptr")
_UNSUPPORTED = object()  # The template of a result that cannot be replayed.
_EXECUTE = object()  # The template of a call that runs in every pass.


class ReplayMismatchError(Exception):
    """A pass made other calls than the recorded one."""


class _TensorSlot:
    """Stands for one tensor in a recorded result, without keeping it alive."""

    __slots__ = ("device", "dtype", "get_tensor", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.get_tensor = weakref.ref(tensor)
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device

    @property
    def byte_count(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class _Step(NamedTuple):
    target: Any  # A function, or a weak reference to a module.
    template: Any  # The result, with a `_TensorSlot` for each tensor.


def _is_size(node: object) -> bool:
    return type(node) is torch.Size


def _must_execute(args: tuple[Any, ...], result: object) -> bool:
    """Return whether a call only changes a setting, as the one in `torch.no_grad()` does."""
    return result is None and not (args and isinstance(args[0], Tensor))


class PrefixCache:
    """The recorded steps of a prefix, and the tensors that they return."""

    def __init__(self, steps: list[_Step], slots: set[_TensorSlot], seconds: float) -> None:
        self.steps = steps
        self.seconds = seconds  # How long the prefix took to compute.
        self._live_tensors = {
            slot: tensor.clone() for slot in slots if (tensor := slot.get_tensor()) is not None
        }
        self._dead_slots = slots - self._live_tensors.keys()
        self._placeholders: dict[_TensorSlot, Tensor] | None = None

    def create_tensors(self) -> dict[_TensorSlot, Tensor]:
        """Return the tensor for each slot in one replay, which may modify them."""
        if self._placeholders is None:
            self._placeholders = _create_placeholders(self._dead_slots)
        return self._placeholders | {
            slot: tensor.clone() for slot, tensor in self._live_tensors.items()
        }


def _create_placeholders(slots: set[_TensorSlot]) -> dict[_TensorSlot, Tensor]:
    """Return views of one buffer per device. A C++ extension could read their memory directly."""
    buffers: dict[torch.device, Tensor] = {}
    placeholders = {}
    for slot in sorted(slots, key=lambda slot: -slot.byte_count):
        if slot.device not in buffers:
            buffers[slot.device] = torch.zeros(
                slot.byte_count, dtype=torch.uint8, device=slot.device
            )
        memory = buffers[slot.device][: slot.byte_count]
        placeholders[slot] = memory.view(slot.dtype).view(slot.shape)
    return placeholders


class PrefixRecorder:
    """Collects the steps of one pass until `create_cache` is called."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._slots: dict[int, _TensorSlot] = {}  # By `id(tensor)`.
        # For each running module, the index of its first step, or None if it must not be skipped.
        self._start_indices: list[int | None] = []
        self._start_time = time.perf_counter()

    def add_function_call(self, function: Any, args: tuple[Any, ...], result: object) -> None:
        if _must_execute(args, result):
            self._steps.append(_Step(function, _EXECUTE))
        elif getattr(function, "__name__", "") in _ADDRESS_FUNCTION_NAMES:
            self._steps.append(_Step(function, _UNSUPPORTED))
        else:
            self._steps.append(_Step(function, self._create_template(result)))

    def enter_module(self, module: nn.Module, *, is_temporary: bool) -> None:
        """`is_temporary` tells that the next pass may call another object instead of `module`."""
        self._start_indices.append(None if is_temporary else len(self._steps))
        if has_forward_hooks(module):  # They must run in every pass, so all callers must too.
            self._start_indices = [None] * len(self._start_indices)

    def leave_module(self, module: nn.Module, depth: int, output: object) -> None:
        """Merge the steps of a module call into one. `depth` is its index in the call stack."""
        start_index = self._start_indices[depth]
        del self._start_indices[depth:]
        if start_index is not None:
            with disable_torch_function():
                template = self._create_template(output)
            if template is not _UNSUPPORTED:
                self._steps[start_index:] = [_Step(weakref.ref(module), template)]

    def create_cache(self) -> PrefixCache | None:
        """Return the prefix that ends here, or None if it is empty or cannot be replayed."""
        seconds = time.perf_counter() - self._start_time
        if not self._steps or any(step.template is _UNSUPPORTED for step in self._steps):
            return None
        leaves = get_leaves([step.template for step in self._steps]).values()
        slots = {leaf for leaf in leaves if type(leaf) is _TensorSlot}
        return PrefixCache(self._steps, slots, seconds)

    def _create_template(self, result: object) -> Any:
        if type(result) in _IMMUTABLE_TYPES:
            return result
        if isinstance(result, Tensor):
            return self._get_slot(result)
        is_supported = True

        def convert_leaf(leaf: object, _: Path) -> object:
            nonlocal is_supported
            if isinstance(leaf, Tensor):
                return self._get_slot(leaf)
            is_supported &= type(leaf) in _IMMUTABLE_TYPES
            return leaf

        template = map_leaves(convert_leaf, result, _is_size)
        return template if is_supported else _UNSUPPORTED

    def _get_slot(self, tensor: Tensor) -> _TensorSlot | Tensor:
        """Return the tensor itself if no placeholder can imitate it, as for a parameter."""
        slot = self._slots.get(id(tensor))
        if slot is None or slot.get_tensor() is not tensor:
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if type(tensor) is not Tensor or not is_dense or tensor.is_quantized:
                return tensor
            slot = self._slots[id(tensor)] = _TensorSlot(tensor)
        return slot


class PrefixReplay:
    """Returns the recorded results during one pass, until `is_finished`."""

    def __init__(self, cache: PrefixCache) -> None:
        self.is_finished = False
        self._steps, self._tensors = cache.steps, cache.create_tensors()
        self._index = 0

    def replay_function_call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        step = self._steps[self._index]
        if step.target != function:
            raise ReplayMismatchError
        result = self._advance()
        return function(*args, **kwargs) if step.template is _EXECUTE else result

    @contextmanager
    def skip_modules(self) -> Iterator[None]:
        """Shadow the `forward` method of each module that is a step."""
        modules = {step.target() for step in self._steps if isinstance(step.target, weakref.ref)}
        previous = {module: vars(module).get("forward") for module in modules if module is not None}
        try:
            for module in previous:
                vars(module)["forward"] = self._wrap_forward(module)
            yield
        finally:
            for module, forward in previous.items():
                if forward is None:
                    vars(module).pop("forward", None)
                else:
                    vars(module)["forward"] = forward

    def _wrap_forward(self, module: nn.Module) -> Callable[..., Any]:
        original_forward, reference = module.forward, weakref.ref(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self.is_finished and self._steps[self._index].target == reference:
                return self._advance()
            return original_forward(*args, **kwargs)

        return forward

    def _advance(self) -> Any:
        template = self._steps[self._index].template
        self._index += 1
        self.is_finished = self._index == len(self._steps)
        if type(template) is _TensorSlot:
            return self._tensors[template]
        return map_leaves(
            lambda leaf, _: self._tensors[leaf] if type(leaf) is _TensorSlot else leaf,
            template,
            _is_size,
        )
