"""Constants, input generators and assertions that all test directories share."""

import ctypes
import json
import math
import os
import subprocess
import sys
import textwrap
import tracemalloc
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fastdrop import reference

ROOT = Path(__file__).parent.parent
VECTORS = json.loads((ROOT / "tests/stream_vectors.json").read_text())
KEY = 0x0123456789ABCDEF_FEDCBA9876543210
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16]
MODES = ["inverted", "classic", "unscaled", "alpha"]
CACHE_LINE_BYTES = 64

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def measures_memory(test):
    """Mark a test that measures resident memory or stack usage, which requires Linux."""
    return pytest.mark.measures_memory(linux_only(test))


@cache
def _get_uniforms(count):
    return reference.uniforms(KEY, count)


def get_reference_mask(p, shape):
    """Return `reference.kept(KEY, p, shape)`, from cached uniforms."""
    size = int(np.prod(shape))
    if p == 1:
        return np.zeros(shape, bool)
    uniforms = _get_uniforms(1 << max(size, 4096).bit_length())[:size]
    return (uniforms >= np.uint64(math.floor(p * 2**64))).reshape(shape)


def make_normal(shape, dtype="float32", seed=0):
    """Return standard normal values."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def make_special_values(shape, dtype, seed=0):
    """Return standard normal values, of which one in eight is replaced by an edge case."""
    info = ml_dtypes.finfo(dtype)
    edge_cases = np.array(
        [0.0, -0.0, np.nan, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal], float
    )
    rng = np.random.default_rng(seed)
    is_edge_case = rng.random(shape) < 1 / 8
    values = np.where(is_edge_case, rng.choice(edge_cases, shape), rng.normal(size=shape))
    return values.astype(dtype)


def copy_misaligned(values, misalignment):
    """Return a C-ordered copy that starts `misalignment` bytes after a cache line boundary."""
    buffer = np.zeros(values.nbytes + 2 * CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES + misalignment
    copy = np.ndarray(values.shape, values.dtype, buffer, offset)
    copy[...] = values
    return copy


def get_buffer(array):
    """Return the address and the element strides that the raw buffer bindings take."""
    return array.ctypes.data, tuple(stride // array.itemsize for stride in array.strides)


def assert_same_bits(actual, expected):
    """Assert that two arrays are bitwise equal, except that all NaNs compare equal."""
    assert actual.shape == expected.shape
    assert actual.dtype.type is expected.dtype.type

    def get_bit_patterns(array):
        array = np.array(array, array.dtype.type)
        with np.errstate(invalid="ignore"):
            array[np.isnan(array)] = np.nan
        return array.view(f"u{array.itemsize}")

    np.testing.assert_array_equal(get_bit_patterns(actual), get_bit_patterns(expected))


def measure_peak_bytes(function):
    """Return the peak memory that Python and NumPy allocate during `function()`."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_peak_resident_bytes(function):
    """Return the peak growth of resident memory during `function()`.

    This includes C allocations, but is coarse, and requires Linux and glibc.
    """

    def read_status_bytes(name):
        return int(Path("/proc/self/status").read_text().split(name)[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)  # Reuse of freed but resident memory would not be counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark, VmHWM.
    before = read_status_bytes("VmRSS:")
    result = function()
    peak = max(read_status_bytes("VmHWM:"), read_status_bytes("VmRSS:"))
    del result
    return peak - before


def run_python(*arguments, cwd=ROOT / "tests", check=True, **environment):
    """Run a new interpreter with these arguments and additional environment variables."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=1200,
        cwd=cwd,
        env={**os.environ, **environment},
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_script(source, **options):
    """Run `source` as `run_python` does, and return its standard output."""
    return run_python("-c", textwrap.dedent(source), **options).stdout.strip()
