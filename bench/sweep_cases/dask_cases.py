"""The sweep case for Dask. The baseline uses `dask.array.random`, so both pay for scheduling."""

import dask.array as da
from numpy.random import Generator

import fastdrop.dask

from .case import SCALE, Case, P, Workload
from .shapes import draw_matrix

CHUNK_ELEMENTS = 2**22


def create_dropout(rng: Generator, size: int) -> Workload:
    values = draw_matrix(rng, size)
    chunk_row_count = max(1, CHUNK_ELEMENTS // values.shape[1])
    x = da.from_array(values, chunks=(chunk_row_count, -1), name=False)
    uniforms = da.random.default_rng(0).random(x.shape, dtype="float32", chunks=x.chunks)
    output = fastdrop.dask.dropout(x, P, rng=rng)
    baseline_output = x * (uniforms >= P) * SCALE
    return Workload(
        x.shape,
        lambda: output.persist(scheduler="sync"),
        lambda: baseline_output.persist(scheduler="sync"),
    )


CASES = [Case("dask dropout", create_dropout)]
