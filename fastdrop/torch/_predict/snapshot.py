"""Saves and restores the state of one module: its attributes, parameters and buffers."""

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import BASE_TENSOR_TYPES
from .._private_api import get_own_buffers, get_own_parameters
from .generators import GENERATOR_TYPES

# A module keeps its parameters, buffers, children and hooks in containers of these types.
_CONTAINER_TYPES = frozenset({dict, OrderedDict, defaultdict, list, set})


def get_storage_address(tensor: object) -> int:
    """Return the address of a tensor's storage, or 0 if it has none, as sparse tensors do."""
    if type(tensor) not in BASE_TENSOR_TYPES:
        return 0
    try:
        return tensor.untyped_storage().data_ptr()  # type: ignore[attr-defined, no-any-return]
    except RuntimeError:
        return 0


class TensorSnapshot:
    """The state of one tensor. Its values are copied only by `save_values`."""

    def __init__(self, tensor: Tensor, storage_address: int) -> None:
        self.tensor, self.storage_address = tensor, storage_address
        # Restoring through this alias leaves the version counter, and so a pending backward, valid.
        self.data = tensor.data
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.values: Tensor | None = None

    def remove_gradient(self) -> None:
        """Keep a model that calls `backward` from accumulating into the saved gradient."""
        if self.grad is not None:
            self.tensor.grad = None

    def save_values(self) -> None:
        """Copy the values, unless they were copied before."""
        if self.values is None:
            self.values = self.data.clone()

    def restore_tensor(self) -> None:
        """Undo assignments to `data`, `grad` and `requires_grad`, and writes since the copy."""
        tensor = self.tensor
        if tensor.data_ptr() != self.data.data_ptr() or tensor.shape != self.data.shape:
            tensor.data = self.data
        if self.values is not None and not torch.equal(self.data, self.values):
            self.data.copy_(self.values)
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad = self.requires_grad
            tensor.grad = self.grad


class ModuleSnapshot:
    """A shallow copy of a module's attributes, and of the containers among them.

    Buffers are small and often written, so they are copied at once. Other tensors are copied when
    a write to them is intercepted, which saves a copy of the whole model.
    """

    def __init__(self, module: nn.Module) -> None:
        self.attributes = vars(module).copy()
        self.generators: list[object] = []
        self.tensors: list[TensorSnapshot] = []
        self._empty_containers: list[Any] = []
        self._container_copies: list[tuple[Any, Any]] = []
        # A lazy module changes its class, hooks and attributes in its first call, irreversibly.
        self.is_lazy = is_uninitialized(module)
        for value in self.attributes.values():
            value_type = type(value)
            if value_type in _CONTAINER_TYPES:
                if value:
                    self._container_copies.append((value, value.copy()))
                else:
                    self._empty_containers.append(value)
            elif value_type in BASE_TENSOR_TYPES:
                self._add_tensor(value)
            elif value_type in GENERATOR_TYPES:
                self.generators.append(value)
        for parameter in get_own_parameters(module):
            self._add_tensor(parameter)
        buffers = get_own_buffers(module)
        self.has_buffers = bool(buffers)
        for buffer in buffers:
            if (snapshot := self._add_tensor(buffer)) is not None:
                snapshot.save_values()

    def _add_tensor(self, tensor: Any) -> TensorSnapshot | None:
        if not (storage_address := get_storage_address(tensor)) or tensor.is_nested:
            return None
        self.tensors.append(TensorSnapshot(tensor, storage_address))
        return self.tensors[-1]

    def restore_module(self, module: nn.Module) -> None:
        """Undo all changes to `module`, other than the initialization of a lazy one."""
        for tensor in self.tensors:
            tensor.restore_tensor()
        if self.is_lazy:
            module.training = self.attributes["training"]
            vars(module).pop("train", None)
            return
        _restore_container(vars(module), self.attributes)
        for container, content in self._container_copies:
            _restore_container(container, content)
        for container in filter(None, self._empty_containers):
            container.clear()


def is_uninitialized(module: nn.Module) -> bool:
    """Return whether `module` is lazy, and has not yet created its parameters."""
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _restore_container(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
        return
    # Without `clear`, a KeyboardInterrupt at this point cannot leave the container empty.
    container.update(content)
    if len(container) > len(content):
        remove_key = container.remove if isinstance(container, set) else container.pop
        for key in [key for key in container if key not in content]:
            remove_key(key)
