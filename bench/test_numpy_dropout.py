"""float32 dropout under pytest-benchmark, for comparing one commit with another."""

import pytest
from numpy_implementations import create_calls

import fastdrop as fd


@pytest.mark.parametrize("name", list(create_calls(16)))
@pytest.mark.parametrize("size", [2**10, 2**18, 2**20, pytest.param(2**25, marks=pytest.mark.slow)])
def test_dropout_throughput(benchmark, size, name):
    fd.set_num_threads(1)
    benchmark.group = f"{size} elements"
    result = benchmark(create_calls(size)[name])
    output = result[0] if isinstance(result, tuple) else result
    assert len(output) == size
