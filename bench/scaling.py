"""Measure how time and extra memory grow from 30M to 300M elements. Requires Linux."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
from typing import Literal

import numpy as np
from timing import measure_median_seconds, measure_peak_megabytes, print_environment, print_table

import fastdrop as fd

SHAPES = [(6000, 5000), (10_000, 10_000), (20_000, 15_000)]


def measure_row(function: Callable[..., object], order: Literal["C", "F"]) -> list[str]:
    row = [f"`{function.__name__}`, {order} order"]
    for shape in SHAPES:
        x = np.ones(shape, "float32", order)
        call = partial(function, x, 0.1, rng=np.random.default_rng(0), out=np.empty_like(x))
        seconds = measure_median_seconds({"call": call}, round_count=5)["call"]
        row.append(f"{seconds / x.size * 1e9:.2f} ns, {measure_peak_megabytes(call):.0f} MB")
    return row


def main() -> None:
    fd.set_num_threads(1)
    print_environment()
    print_table(
        ["time per element, extra memory", *(f"{prod(shape) // 10**6}M" for shape in SHAPES)],
        (measure_row(*arguments) for arguments in product([fd.dropout, fd.dropout_forward], "CF")),
    )


if __name__ == "__main__":
    main()
