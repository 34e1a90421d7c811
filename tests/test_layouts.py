"""Inputs of any memory layout, shape and array-like type."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from helpers import DTYPES, KEY, assert_same_bits, get_reference_mask, linux_only, make_normal
from numpy.lib.stride_tricks import sliding_window_view

import fastdrop as fd
from fastdrop import reference

LAYOUTS = {
    "fortran": np.asfortranarray,
    "channels_last": lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "reversed": lambda x: x[::-1, :, :, ::-1],
    "strided": lambda x: x[..., ::2],
    "broadcast_row": lambda x: np.broadcast_to(x[0, 0, 0], x.shape),
    "broadcast_fortran": lambda x: np.broadcast_to(np.asfortranarray(x)[:, :1], x.shape),
    "sliding_windows": lambda x: sliding_window_view(x[0, 0], 5, axis=1),
    "byte_swapped": lambda x: np.asfortranarray(x).astype(x.dtype.newbyteorder()),
    "record_field": lambda x: np.rec.fromarrays([np.zeros(x.shape, "u1"), x]).f1,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_has_same_values_in_any_layout_and_strides_of_ufunc(dtype, layout):
    x = LAYOUTS[layout](make_normal((5, 7, 33, 70), dtype))
    y = fd.dropout(x, 0.3, key=KEY)
    assert_same_bits(y, fd.dropout(np.array(x, dtype, order="C"), 0.3, key=KEY))
    assert type(y) is np.ndarray
    assert y.dtype == dtype
    assert y.strides == np.negative(x).strides


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1,) * 32, (1,) * 64])
def test_dropout_accepts_degenerate_shapes(shape):
    x = np.ones(shape, "float32")
    y, mask = fd.dropout_forward(x, key=KEY, relu=True, out=x.copy())
    assert_same_bits(y, (x + x) * get_reference_mask(0.5, shape))
    assert_same_bits(fd.dropout_backward(x, mask), y)
    assert np.asarray(mask).shape == mask.shape == shape
    assert type(fd.dropout(x)) is np.ndarray


@pytest.mark.parametrize("value", [[1.0, 2.0], 1.5, np.float32(2), memoryview(np.ones(3))])
def test_dropout_accepts_array_likes(value):
    assert_same_bits(fd.dropout(value, key=KEY), fd.dropout(np.array(value), key=KEY))


def test_dropout_accepts_memory_map_read_only_and_in_place(tmp_path):
    x, path = make_normal((100, 77)), tmp_path / "x.npy"
    np.save(path, x)
    expected = fd.dropout(x, key=KEY)
    assert_same_bits(fd.dropout(np.load(path, mmap_mode="r"), key=KEY), expected)
    mapped = np.load(path, mmap_mode="r+")
    assert fd.dropout(mapped, key=KEY, out=mapped) is mapped
    assert_same_bits(np.load(path), expected)


def copy_next_to_guard_page(values, *, align_end):
    """Return a copy whose last byte, or else first byte, is adjacent to an inaccessible page."""
    page_bytes, prot_none = mmap.PAGESIZE, 0
    usable_bytes = math.ceil(values.nbytes / page_bytes) * page_bytes
    memory = np.frombuffer(mmap.mmap(-1, usable_bytes + 2 * page_bytes), np.uint8)
    for guard_offset in (0, page_bytes + usable_bytes):
        address = ctypes.c_void_p(memory.ctypes.data + guard_offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_bytes), prot_none) == 0
    offset = page_bytes + (usable_bytes - values.nbytes if align_end else 0)
    copy = np.ndarray(values.shape, values.dtype, memory, offset)
    copy[...] = values
    return copy


@linux_only
@pytest.mark.parametrize("align_end", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_makes_no_out_of_bounds_access(dtype, align_end, backend):
    for length in [1, 7, 63, 64, 65, 1023, 1024, 1025, 8191, 8200]:
        x, bias, residual, out = (
            copy_next_to_guard_page(make_normal(length, dtype), align_end=align_end)
            for _ in range(4)
        )
        for fused in [{}, dict(bias=bias, relu=True, residual=residual)]:
            expected = reference.forward(x, get_reference_mask(0.3, length), 0.3, **fused)[0]
            assert_same_bits(fd.dropout_forward(x, 0.3, key=KEY, out=out, **fused)[0], expected)
