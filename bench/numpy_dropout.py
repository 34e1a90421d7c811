"""Time float32 dropout against a multiply and other libraries, by backend, and by thread count."""

from itertools import product

from numpy_implementations import create_calls
from timing import (
    Call,
    format_count,
    format_seconds,
    measure_median_seconds,
    print_environment,
    print_table,
)

import fastdrop as fd

SIZES = [2**power for power in (4, 10, 13, 16, 18, 20, 22, 25)]
BACKEND_SIZES = [2**16, 2**18, 2**20]
THREAD_SIZES = [2**21, 2**22, 2**25]

# Column title: the names of the calls in the numerator and the denominator.
MULTIPLY_RATIOS = {
    "forward / multiply": ("forward", "multiply"),
    "with `out=`": ("forward out", "multiply out"),
    "backward with `out=`": ("backward out", "multiply out"),
    "layer, forward and backward": ("layer", "multiply"),
}
SPEEDUPS = {
    "speedup over NumPy": ("NumPy", "forward"),
    "over PyTorch": ("PyTorch", "forward"),
    "over Numba": ("Numba", "forward"),
    "over libxsmm": ("libxsmm out", "forward out"),
}


def measure_size_row(size: int) -> list[object]:
    seconds = measure_median_seconds(create_calls(size), round_count=21 if size < 2**25 else 5)
    ratios = [seconds[name] / seconds[multiply] for name, multiply in MULTIPLY_RATIOS.values()]
    speedups = [
        f"{seconds[baseline] / seconds[name]:.1f}x" if baseline in seconds else ""
        for baseline, name in SPEEDUPS.values()
    ]
    return [format_count(size), format_seconds(seconds["forward"]), *ratios, *speedups]


def measure_backend_row(backend: str, size: int) -> list[object]:
    calls = create_calls(size)
    names = ["multiply out", "forward out", "backward out", "forward", "NumPy"]
    default_backend = fd.get_backend()
    fd.set_backend(backend)
    seconds = measure_median_seconds({name: calls[name] for name in names})
    fd.set_backend(default_backend)
    return [
        backend,
        format_count(size),
        seconds["forward out"] / seconds["multiply out"],
        seconds["backward out"] / seconds["multiply out"],
        f"{seconds['NumPy'] / seconds['forward']:.1f}x",
    ]


def bind_thread_count(call: Call, thread_count: int) -> Call:
    def call_with_threads() -> object:
        fd.set_num_threads(thread_count)
        return call()

    return call_with_threads


def measure_thread_row(size: int) -> list[object]:
    calls = create_calls(size)
    row: list[object] = [format_count(size)]
    for name in ["forward out", "backward out", "forward"]:
        seconds = measure_median_seconds(
            {"one": bind_thread_count(calls[name], 1), "two": bind_thread_count(calls[name], 2)}
        )
        row.append(f"{seconds['one'] / seconds['two']:.2f}x")
    return row


def main() -> None:
    fd.set_num_threads(1)
    print_table(["elements", "forward", *MULTIPLY_RATIOS, *SPEEDUPS], map(measure_size_row, SIZES))
    print()
    print_environment()  # The first table has imported PyTorch, so this includes its version.

    print("\nBy backend, as multiples of a multiply with `out=`:")
    print_table(
        ["backend", "elements", "forward", "backward", "speedup over NumPy"],
        (measure_backend_row(*arguments) for arguments in product(fd.backends(), BACKEND_SIZES)),
    )

    print("\nSpeedup from a second thread:")
    print_table(
        ["elements", "forward with `out=`", "backward with `out=`", "forward"],
        map(measure_thread_row, THREAD_SIZES),
    )


if __name__ == "__main__":
    main()
