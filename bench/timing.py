"""Timing, memory measurement and result formatting that the benchmarks share."""

import ctypes
import platform
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import fastdrop as fd

type Call = Callable[[], object]


def calibrate_call_count(call: Call, run_seconds: float) -> int:
    """Warm up `call`, and return the number of calls that take about `run_seconds`."""
    call()
    call_seconds = timeit.timeit(call, number=1)
    if call_seconds < run_seconds / 100:  # Cache misses dominate one call that is this short.
        call_seconds = timeit.timeit(call, number=50) / 50
    return max(1, int(run_seconds / call_seconds))


def measure_call_seconds(call: Call, call_count: int) -> float:
    """Return the mean seconds per call over `call_count` consecutive calls."""
    if call_count > 1:
        call()  # Reloads the cache lines that the previous implementation evicted.
    return timeit.timeit(call, number=call_count) / call_count


def measure_round_seconds(
    calls: Mapping[str, Call], round_count: int = 15, run_seconds: float = 0.01
) -> dict[str, list[float]]:
    """Return each call's seconds per call in each of `round_count` rounds.

    A round runs every call for about `run_seconds`. This interleaving exposes all calls to the
    same changes in machine load, so their ratios are more stable than their times.
    """
    call_counts = {name: calibrate_call_count(call, run_seconds) for name, call in calls.items()}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count):
        for name, call in calls.items():
            seconds[name].append(measure_call_seconds(call, call_counts[name]))
    return seconds


def measure_median_seconds(
    calls: Mapping[str, Call], round_count: int = 15, run_seconds: float = 0.01
) -> dict[str, float]:
    """Return each call's median seconds per call over interleaved rounds."""
    round_seconds = measure_round_seconds(calls, round_count, run_seconds)
    return {name: statistics.median(seconds) for name, seconds in round_seconds.items()}


def measure_peak_megabytes(call: Call) -> float:
    """Return the peak increase in resident memory during `call`. Requires Linux and glibc."""

    def read_status_kibibytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)  # Reusing freed but resident pages would not be counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM to VmRSS.
    initial_kibibytes = read_status_kibibytes("VmRSS")
    call()
    return (read_status_kibibytes("VmHWM") - initial_kibibytes) * 1024 / 1e6


def format_count(count: int) -> str:
    """Format `count` with a binary suffix: 4096 is "4K"."""
    for unit, suffix in [(2**20, "M"), (2**10, "K")]:
        if count >= unit:
            return f"{count / unit:.3g}{suffix}"
    return str(count)


def format_seconds(seconds: float) -> str:
    """Format a duration in s, ms or µs, with three significant digits."""
    for unit, suffix in [(1, "s"), (1e-3, "ms")]:
        if seconds >= unit:
            return f"{seconds / unit:.3g} {suffix}"
    return f"{seconds * 1e6:.3g} µs"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each row is printed as soon as `rows` yields it."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def print_environment() -> None:
    """Print the CPU, the backend, and the versions of Python and of the imported frameworks."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu_names = (line.split(": ")[1] for line in lines if line.startswith("model name"))
    frameworks = [name for name in ("numpy", "torch", "jax", "dask") if name in sys.modules]
    print(
        next(cpu_names, platform.machine()),
        f"backend {fd.get_backend()}",
        f"Python {platform.python_version()}",
        *(f"{name} {sys.modules[name].__version__}" for name in frameworks),
        sep=", ",
    )
