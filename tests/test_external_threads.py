"""Jobs on a framework's thread pool, through a mock of PyTorch's `torch_parallel_for`."""

import ctypes

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, get_buffer, make_normal

import fastdrop as fd
from fastdrop import _core

TASK_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, TASK_FUNCTION, ctypes.c_void_p
)
SHAPE = (300, 400)
THREAD_COUNT = 3


@PARALLEL_FOR
def run_in_reverse(first, end, grain_size, function, context):
    for index in reversed(range(first, end)):
        function(index, index + 1, context)
    return 0


@PARALLEL_FOR
def run_as_one_range(first, end, grain_size, function, context):
    function(first, end, context)
    return 0


@PARALLEL_FOR
def return_error_code(first, end, grain_size, function, context):
    return 1


def apply_mask(mask, threads):
    x, out = make_normal(SHAPE), np.zeros(SHAPE, "float32")
    _core.apply_to_buffers(
        mask._view, SHAPE, "float32", threads, x=get_buffer(x), out=get_buffer(out)
    )
    return out


def sample_bernoulli(threads, *, validate):
    p, out = np.random.default_rng(0).random(SHAPE), np.zeros(SHAPE, "float32")
    _core.sample_bernoulli_buffers(
        fd.Mask(SHAPE, key=KEY)._view,
        SHAPE,
        probabilities=get_buffer(p),
        probability_dtype="float64",
        out=get_buffer(out),
        out_dtype="float32",
        threads=threads,
        validate=validate,
    )
    return out


# One job for each way in which the library splits work among threads.
JOBS = {
    "contiguous": lambda threads: apply_mask(fd.Mask(SHAPE, key=KEY), threads),
    "window": lambda threads: apply_mask(fd.Mask((300, 801), key=KEY)[:, :400], threads),
    "reordered": lambda threads: apply_mask(fd.Mask((300, 1), key=KEY), threads),
    "bernoulli": lambda threads: sample_bernoulli(threads, validate=False),
    "validation": lambda threads: sample_bernoulli(threads, validate=True),
}


def get_threads(parallel_for):
    return THREAD_COUNT, ctypes.cast(parallel_for, ctypes.c_void_p).value


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("parallel_for", [run_in_reverse, run_as_one_range], ids=["reverse", "one"])
def test_parallel_for_schedule_does_not_change_result(job, parallel_for):
    assert_same_bits(JOBS[job](get_threads(parallel_for)), JOBS[job]((1, 0)))


@pytest.mark.parametrize("job", JOBS)
def test_parallel_for_error_code_raises(job):
    with pytest.raises(RuntimeError, match="returned an error from parallel_for"):
        JOBS[job](get_threads(return_error_code))
