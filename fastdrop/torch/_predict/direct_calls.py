"""Finds the modules that a callable uses without `__call__`, as in `model.generate(x)`.

Such a call runs no module hook. But the module's flags matter, and its `train()` decides which
descendants stay frozen. `sys.monitoring` reports each Python function that starts, so its `self`
can be registered before it reads any flag.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from torch import nn

from .registry import ModuleRecord, ModuleRegistry

# In order of preference. Python suggests the IDs other than 3 and 4 for debuggers and profilers.
_TOOL_IDS = (4, 3, 2, 1, 0, 5)
_CONSTRUCTOR_NAMES = ("__init__", "__setstate__")
_BASE_CLASS_FILENAME = nn.Module.train.__code__.co_filename


def _get_module_argument(frame: FrameType) -> nn.Module | None:
    """Return the frame's first argument if it is a module."""
    code = frame.f_code
    argument = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return argument if issubclass(type(argument), nn.Module) else None


def find_direct_caller(registry: ModuleRegistry) -> ModuleRecord | None:
    """Return the module of the innermost running method that `watch_direct_calls` has reported."""
    frame = inspect.currentframe()
    while frame is not None:
        record = registry.records.get(id(_get_module_argument(frame)))
        if record is not None and record.is_called_directly:
            return record
        frame = frame.f_back
    return None


@contextmanager
def watch_direct_calls(registry: ModuleRegistry) -> Iterator[None]:
    """Register each module whose method runs in this thread, outside any module's `forward`.

    Its record gets `is_called_directly`, unless the method belongs to `nn.Module` itself.
    """
    thread_id, call_stack = threading.get_ident(), registry.call_stack
    constructed_ids: set[int] = set()  # A snapshot of an incomplete module must not be restored.

    def handle_function_start(code: CodeType, _: int) -> None:
        if call_stack or threading.get_ident() != thread_id:
            return
        owner = _get_module_argument(inspect.currentframe().f_back)  # type: ignore[union-attr, arg-type]
        if owner is None or registry.is_registering:
            return
        if code.co_name in _CONSTRUCTOR_NAMES or not vars(owner):
            constructed_ids.add(id(owner))
        elif id(owner) not in constructed_ids:
            record = registry.register_module(owner)
            is_method = hasattr(type(owner), code.co_name)
            if is_method and code.co_filename != _BASE_CLASS_FILENAME:
                record.is_called_directly = True

    monitoring, event = sys.monitoring, sys.monitoring.events.PY_START
    tool_id = next(tool_id for tool_id in _TOOL_IDS if monitoring.get_tool(tool_id) is None)
    monitoring.use_tool_id(tool_id, "fastdrop")
    try:
        monitoring.register_callback(tool_id, event, handle_function_start)
        monitoring.set_events(tool_id, event)
        yield
    finally:
        monitoring.set_events(tool_id, monitoring.events.NO_EVENTS)
        monitoring.register_callback(tool_id, event, None)
        monitoring.free_tool_id(tool_id)
