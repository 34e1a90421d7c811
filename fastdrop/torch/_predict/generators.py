"""Seeds, observes and restores the random number generators that a model can draw from."""

import pickle
import random
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

# The types that are recognized among a module's attributes.
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

# The states of the watched generators. It changes if and only if one of them draws.
Fingerprint = list[bytes]


class _GeneratorAdapter(ABC):
    """One interface for the generators of PyTorch, NumPy and Python."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self.initial_state = self.get_state()
        self.checkpoint = b""

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    def set_seed(self, seed: int) -> None:
        self.generator.seed(seed)

    def serialize_state(self) -> bytes:
        return pickle.dumps(self.get_state())

    def save_checkpoint(self) -> None:
        self.checkpoint = self.serialize_state()


class _TorchAdapter(_GeneratorAdapter):
    def get_state(self) -> Any:
        return self.generator.get_state()

    def set_state(self, state: Any) -> None:
        self.generator.set_state(state)

    def set_seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def serialize_state(self) -> bytes:
        return self.get_state().numpy().tobytes()  # type: ignore[no-any-return]


class _DeviceAdapter(_TorchAdapter):
    """The default generator of an accelerator. `self.generator` is its `torch.device`."""

    def get_state(self) -> Any:
        return torch.get_device_module(self.generator).get_rng_state(self.generator)

    def set_state(self, state: Any) -> None:
        torch.get_device_module(self.generator).set_rng_state(state, self.generator)

    def set_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.generator).manual_seed(seed).get_state())


class _PythonAdapter(_GeneratorAdapter):
    def get_state(self) -> Any:
        return self.generator.getstate()

    def set_state(self, state: Any) -> None:
        self.generator.setstate(state)


class _RandomStateAdapter(_GeneratorAdapter):
    def get_state(self) -> Any:
        return self.generator.get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        self.generator.set_state(state)


class _NumPyAdapter(_GeneratorAdapter):
    def get_state(self) -> Any:
        return self.generator.bit_generator.state

    def set_state(self, state: Any) -> None:
        self.generator.bit_generator.state = state

    def set_seed(self, seed: int) -> None:
        self.set_state(type(self.generator.bit_generator)(seed).state)


_ADAPTER_TYPES: dict[type, type[_GeneratorAdapter]] = dict(
    zip(
        GENERATOR_TYPES,
        (_TorchAdapter, _NumPyAdapter, _RandomStateAdapter, _PythonAdapter),
        strict=True,
    )
)


def _get_initialized_devices() -> list[torch.device]:
    """Return the accelerator's devices, the current one first, without initializing it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    backend = torch.get_device_module(accelerator)
    if not getattr(backend, "is_initialized", backend.is_available)():
        return []
    current_index = torch.accelerator.current_device_index()
    indices = sorted(range(backend.device_count()), key=lambda index: index != current_index)
    return [torch.device(accelerator.type, index) for index in indices]


class GeneratorSet:
    """The global generators, and those that are attributes of the model's modules.

    A fingerprint is taken twice per module call, so it covers only the watched generators: at
    first PyTorch's, for the CPU and the current device. Any other is watched once it has drawn.
    """

    def __init__(self) -> None:
        cpu = _TorchAdapter(torch.default_generator)
        devices = [_DeviceAdapter(device) for device in _get_initialized_devices()]
        self._watched: list[_GeneratorAdapter] = [cpu, *devices[:1]]
        self._adapters = [cpu, _PythonAdapter(random), _RandomStateAdapter(np.random), *devices]
        self._seed = 0

    def add_generator(self, generator: object) -> None:
        """Include an instance of `GENERATOR_TYPES`, and seed it like the others."""
        if all(adapter.generator is not generator for adapter in self._adapters):
            self._adapters.append(_ADAPTER_TYPES[type(generator)](generator))
            self._seed_generator(len(self._adapters) - 1)
            self._adapters[-1].save_checkpoint()

    def set_seed(self, seed: int) -> None:
        """Seed all generators."""
        self._seed = seed
        for index in range(len(self._adapters)):
            self._seed_generator(index)

    def _seed_generator(self, index: int) -> None:
        # PyTorch and NumPy share an algorithm, so equal seeds would correlate their draws.
        self._adapters[index].set_seed((self._seed + index) % 2**32)

    def save_checkpoints(self) -> None:
        """Store the states with which `watch_used_generators` compares."""
        for adapter in self._adapters:
            adapter.save_checkpoint()

    def get_fingerprint(self) -> Fingerprint:
        """Return the states of the watched generators."""
        return [adapter.serialize_state() for adapter in self._watched]

    def watch_used_generators(self) -> bool:
        """Watch each generator that has drawn since its checkpoint. Return if any is new."""
        used = [
            adapter
            for adapter in self._adapters
            if adapter not in self._watched and adapter.serialize_state() != adapter.checkpoint
        ]
        self._watched += used
        return bool(used)

    def has_non_torch_draws(self) -> bool:
        """Return whether a generator of Python or NumPy has been seen to draw."""
        return not all(isinstance(adapter, _TorchAdapter) for adapter in self._watched)

    def restore_states(self) -> None:
        """Give each generator the state that it had before it was first seeded."""
        for adapter in self._adapters:
            adapter.set_state(adapter.initial_state)
