"""The code paths that only large arrays reach."""

from functools import cache

import numpy as np
import pytest
from helpers import DTYPES, KEY, copy_misaligned, make_normal

import fastdrop as fd
from fastdrop import reference

P = 0.25
# The kernel chooses its kind of store by the total size of input and output: twice these.
INPUT_MEBIBYTES_BY_STORE = {"regular": 8, "prefetched": 13, "non_temporal": 25}


@cache
def get_long_reference_mask():
    """Return 2**24 mask bits. At p = 1/4, an element is kept if one of its top two bits is set."""
    first_plane, second_plane = (reference.ars(KEY, np.arange(2**17), plane) for plane in (0, 1))
    return np.unpackbits(first_plane | second_plane, bitorder="little").view(bool)


def make_long_input(size, dtype):
    """Return a periodic input, and the output for it if all elements were kept."""
    period = make_normal(1009, dtype)
    return np.resize(period, size), np.resize(reference.forward(period, True, P)[0], size)


def assert_masked_equal(actual, keep_mask, kept_values):
    """Assert that `actual` has the bits of `kept_values` where kept, and +0.0 elsewhere."""
    unsigned_dtype = f"u{actual.itemsize}"
    assert np.array_equal(actual.view(unsigned_dtype), kept_values.view(unsigned_dtype) * keep_mask)


@pytest.mark.parametrize("store", INPUT_MEBIBYTES_BY_STORE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_matches_reference_with_each_kind_of_store(dtype, store, backend):
    size = INPUT_MEBIBYTES_BY_STORE[store] * 2**20 // dtype.itemsize + 77
    (x, scaled), keep_mask = make_long_input(size, dtype), get_long_reference_mask()[:size]
    # With a misalignment of 1, no element of the output starts at a cache line boundary.
    for thread_count, misalignment in [(1, 16), (2, 0), (1, 1)]:
        fd.set_num_threads(thread_count)
        y, mask = fd.dropout_forward(x, P, key=KEY, out=copy_misaligned(x, misalignment))
        assert_masked_equal(y, keep_mask, scaled)
    assert_masked_equal(fd.dropout_backward(x, mask), keep_mask, scaled)
    assert_masked_equal(fd.dropout(x, P, key=KEY, mode="classic"), keep_mask, x)


@pytest.mark.parametrize(
    ("order", "shared_axes"), [("C", ()), ("F", ()), ("C", (1,)), ("F", (0,))], ids=str
)
@pytest.mark.parametrize("thread_count", [1, 3])
def test_dropout_matches_reference_when_array_is_partitioned(
    order, shared_axes, thread_count, backend
):
    fd.set_num_threads(thread_count)
    x, scaled = (array.reshape(2901, 2903) for array in make_long_input(2901 * 2903, "float32"))
    x, mask_shape = np.asarray(x, order=order), x.sum(shared_axes, keepdims=True).shape
    keep_mask = get_long_reference_mask()[: np.prod(mask_shape)].reshape(mask_shape)
    options = dict(key=KEY, shared_axes=shared_axes)
    assert_masked_equal(fd.dropout(x, P, **options), keep_mask, scaled)
    assert_masked_equal(fd.dropout_forward(x, P, **options)[0], keep_mask, scaled)


@pytest.mark.huge
def test_dropout_matches_reference_beyond_32_bit_indices():
    x = np.ones(2**32 + 5000, "float16")
    _, mask = fd.dropout_forward(x, key=KEY, out=x)
    for start in (0, 2**31 - 2000, 2**32 - 2000, x.size - 4000):
        expected = reference.kept(KEY, 0.5, 4000, start)
        np.testing.assert_array_equal(x[start : start + 4000], 2 * expected)
        np.testing.assert_array_equal(mask[start : start + 4000], expected)
    fd.dropout_backward(x, mask, out=x)
    np.testing.assert_array_equal(x[-4000:], 4 * expected)
    transposed = x.reshape(-1, 8).T
    transposed[:, -500:] = 1
    fd.dropout(transposed, key=KEY, out=transposed)
    np.testing.assert_array_equal(transposed[-1, -500:], 2 * expected[-500:])
