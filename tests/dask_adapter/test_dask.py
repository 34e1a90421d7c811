"""`fastdrop.dask` on Dask's local schedulers."""

import pickle

import dask.array as da
import numpy as np
import pytest
from helpers import (
    DTYPES,
    MODES,
    assert_same_bits,
    linux_only,
    make_normal,
    make_special_values,
    run_script,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdrop as fd
import fastdrop.dask as fdd


def chunk_randomly(draw, x):
    """Return `x` as a Dask array with up to four chunks per axis, some of which may be empty."""
    chunks = []
    for length in x.shape:
        boundaries = sorted(draw(st.lists(st.integers(0, length), max_size=3)))
        chunks.append(tuple(np.diff([0, *boundaries, length]).tolist()))
    return da.from_array(x, chunks=tuple(chunks))


@settings(max_examples=80)
@given(
    st.data(),
    st.lists(st.integers(0, 40), max_size=3),
    st.sampled_from(DTYPES),
    st.sampled_from(MODES),
)
def test_dropout_matches_numpy_for_any_chunking(data, shape, dtype, mode):
    x, grad = make_special_values(shape, dtype), make_special_values(shape, dtype, 1)
    shared_axes = [axis for axis in range(x.ndim) if data.draw(st.booleans())]
    options = dict(
        mode=mode, shared_axes=shared_axes, training=data.draw(st.integers(0, 4)) < 4, rng=5
    )
    y, mask = fd.dropout_forward(x, 0.3, **options)
    lazy_y, lazy_mask = fdd.dropout_forward(chunk_randomly(data.draw, x), 0.3, **options)
    lazy_dx = fdd.dropout_backward(chunk_randomly(data.draw, grad), lazy_mask)
    assert (lazy_y.dtype, lazy_mask.nbytes, lazy_mask.shape) == (dtype, 0, mask.shape)
    assert_same_bits(lazy_y.compute(), y)
    assert_same_bits(lazy_dx.compute(), fd.dropout_backward(grad, mask))


def test_dropout_draws_key_without_computing():
    def fail(block):
        raise AssertionError

    rng, expected_rng = np.random.default_rng(0), np.random.default_rng(0)
    x = da.ones(100, chunks=10).map_blocks(fail, meta=np.ones(0))
    assert fdd.dropout_forward(x, rng=rng)[1].key == fd.Mask(1, rng=expected_rng).key
    assert rng.random() == expected_rng.random()


def test_task_names_differ_exactly_if_results_do():
    x = da.ones((20, 50), chunks=10)
    mask = fd.Mask(x.shape, mode="alpha", key=1)
    keyed_variants = [
        {},
        dict(p=0.1),
        dict(mode="alpha"),
        dict(shared_axes=0),
        dict(training=False),
    ]
    variants = [{}, {}, *(dict(key=1, **options) for options in keyed_variants)]
    arrays = [fdd.dropout(x, **options) for options in variants] + [fdd.dropout_backward(x, mask)]
    assert len({array.name for array in arrays}) == len(arrays)
    assert len({result.tobytes() for result in da.compute(*arrays)}) == len(arrays)
    assert fdd.dropout(x, key=1).name == arrays[2].name


def test_fused_tasks_use_their_own_windows():
    x = make_normal((20, 50))
    lazy = da.from_array(x, chunks=7)
    result = fdd.dropout(fdd.dropout(lazy, key=1).T, key=2).T - fdd.dropout(lazy, key=3)
    expected = fd.dropout(fd.dropout(x, key=1).T, key=2).T - fd.dropout(x, key=3)
    assert_same_bits(result.compute(), expected)


def test_backward_with_numpy_mask_sends_bits_only_without_key():
    x = make_normal((1000, 1000))
    for relu in (True, False):
        mask = fd.dropout_forward(x, relu=relu)[1]
        dx = fdd.dropout_backward(da.ones_like(x, chunks=400), mask)
        assert_same_bits(dx.compute(), fd.dropout_backward(np.ones_like(x), mask))
        sends_bits = len(pickle.dumps(dict(dx.dask))) > 10_000
        assert sends_bits == (mask.key is None) == relu


def test_dropout_returns_native_byte_order():
    y = fdd.dropout(da.from_array(np.ones(9, ">f4"), chunks=4))
    assert y.dtype == y.compute().dtype == np.float32


ONES = da.ones((4, 4), chunks=2)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, r"x\.compute_chunk_sizes\(\)", dict(x=ONES[ONES > 0])),
        (ValueError, "p is 2", dict(p=2)),
        (ValueError, "no axis 2", dict(shared_axes=2)),
        (ValueError, r"2\*\*63", dict(x=da.ones((2**32, 2**32), chunks=2**31))),
        (TypeError, "dtype int", dict(x=ONES.astype(int))),
        (TypeError, "masked", dict(x=da.ma.masked_less(ONES, 0))),
        (TypeError, "Dask array", dict(x=np.ones(3))),
    ],
)
def test_dropout_rejects_invalid_argument_before_drawing_key(error, message, arguments):
    rng = np.random.default_rng(0)
    with pytest.raises(error, match=message):
        fdd.dropout(**{"x": ONES, "rng": rng} | arguments)
    assert rng.random() == np.random.default_rng(0).random()


def test_backward_rejects_invalid_mask_before_computing():
    with pytest.raises(ValueError, match="does not broadcast"):
        fdd.dropout_backward(ONES, fd.Mask(3))
    with pytest.raises(TypeError, match="mask is a Array"):
        fdd.dropout_backward(ONES, ONES > 0)


@pytest.mark.slow
@linux_only
def test_tasks_start_no_threads():
    script = """
        import os, dask.array as da, fastdrop, fastdrop.dask

        fastdrop.set_num_threads(4)
        before = len(os.listdir("/proc/self/task"))
        fastdrop.dask.dropout(da.ones(2**22, chunks=-1)).compute(scheduler="sync")
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_script(script) == "0"


@pytest.mark.parametrize("training", [True, False])
def test_dropout_rejects_block_whose_shape_differs_from_chunk(training):
    x = da.apply_along_axis(np.cumsum, 1, da.ones((4, 6), chunks=2), shape=(1,), dtype=float)
    y, mask = fdd.dropout_forward(x, training=training)
    for lazy in (y, fdd.dropout_backward(x, mask)):
        with pytest.raises(ValueError, match=r"shape \(2, 6\).*\(2, 1\)"):
            lazy.compute()
    assert fdd.dropout(x.compute_chunk_sizes()).compute().shape == (4, 6)
