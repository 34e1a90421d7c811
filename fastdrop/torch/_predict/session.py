"""Sets up the global state that sampling needs, and restores it and the model afterwards."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .generators import GeneratorSet
from .registry import ModuleRegistry
from .runner import PassRunner

# Generators, module hooks and the compiler's stance are global, so one session runs at a time.
_lock = threading.Lock()
_thread_state = threading.local()


@contextmanager
def open_runner(model: Callable[[Any], object]) -> Iterator[PassRunner]:
    """Provide a runner for `model`. On exit, restore the model and all global state."""
    if getattr(_thread_state, "is_sampling", False):
        raise RuntimeError("predict was called inside predict; call the inner model directly.")
    with _lock, ExitStack() as stack:
        stack.callback(setattr, _thread_state, "is_sampling", False)
        _thread_state.is_sampling = True
        stack.enter_context(torch.inference_mode(False))  # A model may compute gradients.
        stack.enter_context(warnings.catch_warnings())
        # These are about the runner's hooks and vmap, which are not the user's choice.
        warnings.filterwarnings(
            "ignore", ".*when there are global hooks|There is a performance drop"
        )
        if "torch._dynamo" in sys.modules:  # Compiled code would hide its calls from the runner.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        generators = GeneratorSet()
        stack.callback(generators.restore_states)
        registry = ModuleRegistry(generators)
        stack.callback(registry.records.clear)  # Frees the snapshots, which are in a cycle.
        stack.callback(registry.restore_modules)
        yield PassRunner(model, registry, generators)
