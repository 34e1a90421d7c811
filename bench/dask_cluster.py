"""Time fastdrop.dask on an array larger than the workers' memory, and time graph construction."""

import argparse
import pickle
from collections.abc import Callable
from functools import partial

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from timing import format_seconds, measure_median_seconds, print_environment, print_table

import fastdrop.dask

type Operation = Callable[[da.Array], da.Array]

P = 0.1
SHAPE = (2**15, 2**15)  # 4.3 GB in float32.
rng = np.random.default_rng(0)


def apply_baseline_dropout(x: da.Array) -> da.Array:
    uniforms = da.random.default_rng(0).random(x.shape, dtype="float32", chunks=x.chunks)
    return x * (uniforms >= P) * (1 / (1 - P))


OPERATIONS: dict[str, Operation] = {
    "multiply": lambda x: x * 2,
    "fastdrop": lambda x: fastdrop.dask.dropout(x, P, rng=rng),
    "baseline": apply_baseline_dropout,
}
# Column title: a function that takes a lazy array up to that stage.
GRAPH_STAGES: dict[str, Callable[[da.Array], object]] = {
    "call / `x * 2`": lambda array: array,
    "with all tasks built": lambda array: dict(array.dask),
    "and pickled": lambda array: pickle.dumps(dict(array.dask)),
}


def measure_compute_row(chunks: tuple[int, int]) -> list[object]:
    # A chunk of da.ones is a broadcast scalar, so copy it to contiguous memory.
    x = da.ones(SHAPE, dtype="float32", chunks=chunks).map_blocks(np.ascontiguousarray)

    def compute_maximum(operation: Operation) -> object:
        return operation(x).max().compute()

    calls = {name: partial(compute_maximum, operation) for name, operation in OPERATIONS.items()}
    seconds = measure_median_seconds(calls, round_count=3)
    return [
        chunks,
        format_seconds(seconds["fastdrop"]),
        seconds["fastdrop"] / seconds["multiply"],
        f"{seconds['baseline'] / seconds['fastdrop']:.1f}x",
    ]


def measure_graph_row(chunks_per_axis: int) -> list[object]:
    x = da.ones((chunks_per_axis, chunks_per_axis), chunks=1)

    def build_graph(name: str, stage: str) -> object:
        return GRAPH_STAGES[stage](OPERATIONS[name](x.copy()))

    row: list[object] = [x.npartitions]
    for stage in GRAPH_STAGES:
        calls = {name: partial(build_graph, name, stage) for name in ("multiply", "fastdrop")}
        seconds = measure_median_seconds(calls, round_count=5)
        row.append(seconds["fastdrop"] / seconds["multiply"])
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chunks", type=int, nargs=2, default=(256, SHAPE[1]), metavar=("ROWS", "COLUMNS")
    )
    options = parser.parse_args()
    print_environment()
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="1GB",
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster):
        header = ["chunk shape", "fastdrop", "/ `x * 2`", "speedup over `dask.array.random`"]
        print_table(header, [measure_compute_row(tuple(options.chunks))])
    print_table(["chunks", *GRAPH_STAGES], map(measure_graph_row, [10, 100]))


if __name__ == "__main__":
    main()
