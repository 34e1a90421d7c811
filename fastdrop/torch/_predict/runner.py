"""Runs one forward pass, with each module in its selected mode."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .direct_calls import watch_direct_calls
from .generators import GeneratorSet
from .handlers import CallHandlers
from .observer import PassLog, PassObserver
from .prefix_cache import PrefixCache, PrefixReplay
from .registry import ModuleRegistry
from .values import copy_input


class PassRunner(TorchFunctionMode):
    """Calls the model. As a function mode, it intercepts the model's PyTorch function calls."""

    def __init__(
        self, model: Callable[[Any], object], registry: ModuleRegistry, generators: GeneratorSet
    ) -> None:
        super().__init__()
        self.model, self.registry, self.generators = model, registry, generators
        self.observer = PassObserver(registry, generators)
        self.handlers = CallHandlers(registry, self.observer)
        self.pass_seconds = 0.0  # How long the latest `run_pass` took.
        self._replay: PrefixReplay | None = None

    def reset_model(self) -> None:
        """Give the model the state that it has after `train()`, before any pass."""
        self.registry.call_stack.clear()
        with torch.no_grad(), self:  # The mode intercepts writes in a custom `train()`.
            self.registry.reset_modules()
            if isinstance(self.model, nn.Module):
                self.registry.register_module(self.model)

    def run_pass(
        self,
        x: object,
        *,
        log: PassLog | None = None,
        find_direct_calls: bool = False,
        record_prefix: bool = False,
    ) -> Any:
        """Return the model's output for a copy of `x`, with the hooks and the function mode.

        Args:
            x: The model's input.
            log: If set, it receives the draws and module calls. This slows the pass.
            find_direct_calls: Whether to register modules that are used without `__call__`.
            record_prefix: Whether to set `self.observer.prefix_cache`.
        """
        start_time = time.perf_counter()
        model_input = self._start_pass(x)
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(self.observer.observe_pass(log, record_prefix=record_prefix))
            if find_direct_calls and not isinstance(self.model, nn.Module):
                stack.enter_context(watch_direct_calls(self.registry))
            with self:
                output = self.model(model_input)
        self.pass_seconds = time.perf_counter() - start_time
        return output

    def repeat_pass(self, x: object, cache: PrefixCache | None = None) -> Any:
        """Draw another sample for the `x` of the latest `run_pass`, and replay `cache` if set.

        The hooks and the mode together can double the time of a model with small tensors. So each
        is omitted unless an earlier pass has shown that it has an effect.
        """
        model_input, needs_hooks = self._start_pass(x), self.registry.needs_hooks
        with torch.no_grad(), ExitStack() as stack:
            if needs_hooks:
                stack.enter_context(self.observer.observe_pass())
            if cache is not None:
                self._replay = PrefixReplay(cache)
                stack.callback(setattr, self, "_replay", None)
                stack.enter_context(self._replay.skip_modules())
            if needs_hooks or self.handlers.needs_function_mode or cache is not None:
                stack.enter_context(self)
            return self.model(model_input)

    def _start_pass(self, x: object) -> Any:
        self.registry.call_stack.clear()
        self.registry.apply_modes()
        self.handlers.sampled_keys.clear()
        return copy_input(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._replay is not None and not self._replay.is_finished:
            return self._replay.replay_function_call(func, args, kwargs or {})
        if self.observer.recorder is not None:
            return self.observer.record_call(self.handlers.call_function, func, args, kwargs or {})
        if not kwargs and func in self.handlers.unhandled_functions:  # The most common case.
            return func(*args)
        return self.handlers.call_function(func, args, kwargs or {})
