"""Observes one pass: it logs the module calls and random draws, and records the prefix."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .._private_api import disable_torch_function
from .direct_calls import find_direct_caller
from .generators import Fingerprint, GeneratorSet
from .prefix_cache import PrefixCache, PrefixRecorder
from .registry import ModuleRecord, ModuleRegistry

# Functions at which a prefix may end. A missing name costs only the cache, as the recorded prefix
# is discarded if any generator has advanced in it.
_RANDOM_NAME = re.compile(
    "rand|dropout|bernoulli|normal|uniform|multinomial|gumbel|exponential|poisson|rrelu|attention"
)


# Makes a PyTorch function call, given the function and its arguments.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Draw(NamedTuple):
    """One dropout call, or all other draws between two module calls."""

    call_stack: tuple[ModuleRecord, ...]
    dropout_p: float | None  # None unless it is a call of a dropout function.
    fingerprint: Fingerprint  # Of the generators afterwards.

    @property
    def owner(self) -> ModuleRecord | None:
        """The innermost running module, or None for the callable's own code."""
        return self.call_stack[-1] if self.call_stack else None


@dataclass
class PassLog:
    """What one pass has done so far."""

    fingerprint: Fingerprint  # Of the generators at the latest check.
    draws: list[Draw] = field(default_factory=list)
    calls: list[ModuleRecord] = field(default_factory=list)
    has_dropout: bool = False  # Whether a dropout with 0 < p < 1 ran, also in attention or an RNN.


class PassObserver:
    """Maintains the call stack from module hooks, and attributes each draw to a module."""

    def __init__(self, registry: ModuleRegistry, generators: GeneratorSet) -> None:
        self.registry, self.generators = registry, generators
        self.prefix_cache: PrefixCache | None = None  # From the latest pass that recorded one.
        self.recorder: PrefixRecorder | None = None
        self._thread_id = threading.get_ident()
        self._call_stack = registry.call_stack
        self._is_observing = False
        self._log: PassLog | None = None
        self._initial_fingerprint: Fingerprint = []

    @contextmanager
    def observe_pass(
        self, log: PassLog | None = None, *, record_prefix: bool = False
    ) -> Iterator[None]:
        """Install the module hooks. Fill `log` if it is set, and `prefix_cache` if requested."""
        self._log, self._is_observing = log, True
        if record_prefix:
            self.prefix_cache, self.recorder = None, PrefixRecorder()
            self._initial_fingerprint = self.generators.get_fingerprint()
        try:
            with (
                register_module_forward_pre_hook(self._enter_module),
                register_module_forward_hook(self._leave_module),
            ):
                yield
            self._log_pending_draws()
        finally:
            self._log, self.recorder, self._is_observing = None, None, False

    def get_calling_module(self) -> ModuleRecord | None:
        """Return the module that makes the current function call, if that is known."""
        if self._call_stack:
            return self._call_stack[-1]
        return find_direct_caller(self.registry) if self._is_observing else None

    # Module hooks. They are global, so they also run for the models of other threads.

    def _enter_module(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() != self._thread_id:
            return
        known_record = self.registry.records.get(id(module))
        record = known_record or self.registry.register_module(module)
        if self._log is not None:
            if not record.is_deterministic:
                self._log_pending_draws()
            self._log.calls.append(record)
        if self.recorder is not None:
            self.recorder.enter_module(module, is_temporary=known_record is None)
        self._call_stack.append(record)

    def _leave_module(self, module: nn.Module, _: object, output: object) -> None:
        if threading.get_ident() != self._thread_id:
            return
        if self._log is not None and not self._call_stack[-1].is_deterministic:
            self._log_pending_draws()
        # If the module caught an exception from a callee, that callee is still on the stack.
        while self._call_stack.pop().get_module() is not module:
            pass
        if self.recorder is not None:
            self.recorder.leave_module(module, len(self._call_stack), output)

    # The draw log.

    def _log_pending_draws(self) -> None:
        """Attribute any draws since the last check to the innermost running module."""
        if self._log is not None:
            with disable_torch_function():
                if self.generators.get_fingerprint() != self._log.fingerprint:
                    self.log_draw()

    def log_draw(self, dropout_p: float | None = None, owner: ModuleRecord | None = None) -> None:
        """Log a draw. `owner` is used if no module is running through `__call__`."""
        if self._log is not None:
            call_stack = tuple(self._call_stack) or (() if owner is None else (owner,))
            self._log.fingerprint = fingerprint = self.generators.get_fingerprint()
            self._log.draws.append(Draw(call_stack, dropout_p, fingerprint))

    def start_draw(self, dropout_p: float = 0.0) -> None:
        """Prepare for a call that is known to draw, even if no watched generator shows it."""
        if self.recorder is not None:
            self._end_prefix(is_valid=not self._has_drawn())
        if self._log is not None:
            self._log_pending_draws()
            self._log.has_dropout |= 0 < dropout_p < 1

    # The prefix.

    def _has_drawn(self) -> bool:
        return self.generators.get_fingerprint() != self._initial_fingerprint

    def _end_prefix(self, *, is_valid: bool) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None and is_valid:
            self.prefix_cache = recorder.create_cache()

    def record_call(
        self, call: Handler, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return `call(func, args, kwargs)`, which extends the prefix or, if it draws, ends it."""
        may_draw = _RANDOM_NAME.search(getattr(func, "__name__", "")) is not None
        if may_draw and self._has_drawn():
            self._end_prefix(is_valid=False)
        result = call(func, args, kwargs)
        if may_draw and self._has_drawn():
            self._end_prefix(is_valid=True)
        if self.recorder is not None:
            self.recorder.add_function_call(func, args, result)
        return result
