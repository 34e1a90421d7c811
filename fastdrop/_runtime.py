"""The process-wide settings: the backend and the thread count."""

import os

from . import _core
from ._core import as_count, check_choice


def backends() -> list[str]:
    """Return the names of the backends that this CPU supports, fastest first."""
    return _core.get_backend_names()


def get_backend() -> str:
    """Return the name of the current backend."""
    return backends()[_core.get_backend_index()]


def set_backend(name: str) -> None:
    """Select the backend for all threads of this process. Results do not depend on it.

    Args:
        name: One of `backends()`.

    Raises:
        ValueError: If `name` is unknown, or this CPU does not support it.

    Example:
        >>> fd.set_backend("portable")
        >>> fd.get_backend()
        'portable'
    """
    backend_names = backends()
    check_choice(name, "The backend name", backend_names)
    _core.set_backend_index(backend_names.index(name))


def get_num_threads() -> int:
    """Return the maximum number of threads for one call."""
    return _core.get_num_threads()


def set_num_threads(n: int) -> None:
    """Set the maximum number of threads for one call. Results do not depend on it.

    Args:
        n: The thread count, including the calling thread. Only large arrays use more than one.

    Raises:
        ValueError: If `n` is less than 1.
        TypeError: If `n` is not an int.

    Example:
        >>> fd.set_num_threads(2)
        >>> fd.get_num_threads()
        2
    """
    _core.set_num_threads(min(as_count(n, "The thread count n"), _core.MAX_THREADS))


def _get_default_thread_count() -> int:
    """Return the number of usable CPUs, capped by OMP_NUM_THREADS if that is a positive int."""
    cpu_count = _core.count_usable_cpus()
    # The variable may hold a list, with one count per nesting level. The first is the outermost.
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return min(cpu_count, int(setting))
    return cpu_count


set_num_threads(_get_default_thread_count())
