"""Lets the optional package threadpoolctl inspect and limit the thread pool."""

from ._runtime import get_backend, get_num_threads, set_num_threads


def register_thread_pool(version: str) -> None:
    """Register the pool as "fastdrop", if threadpoolctl 3.2 or later is installed."""
    try:
        from threadpoolctl import LibController, register
    except ImportError:
        return

    class FastdropController(LibController):  # type: ignore[misc]
        user_api = internal_api = "fastdrop"
        filename_prefixes = ("_fastdrop",)
        check_symbols = ("PyInit__fastdrop",)

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            # `threadpool_limits` passes any int to every library, and callers use 0 and -1 for
            # "no limit". Raising would break programs that do not use fastdrop's pool at all.
            if num_threads >= 1:
                set_num_threads(int(num_threads))

        def get_version(self) -> str:
            return version

        def set_additional_attributes(self) -> None:
            self.backend = get_backend()

    register(FastdropController)
