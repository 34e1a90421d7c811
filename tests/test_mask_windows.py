"""Windows of long rows, which generate only the blocks of the stream that they touch."""

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, copy_misaligned, get_buffer, make_normal
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdrop as fd
from fastdrop import _core, reference

P = 0.3
SEGMENT_BITS = 2**23
# Around the shortest row for a block list (64), a block (128), and a chunk of the list.
ROW_LENGTHS = [63, 64, 65, 127, 128, 129, 200, 256, 1000, 2048, 70_001]


@pytest.mark.parametrize("row_length", ROW_LENGTHS)
def test_last_axis_shard_equals_slice_of_full_mask(backend, row_length):
    row_count = 150_000 // row_length
    mask = fd.Mask((row_count, 4 * row_length), P, key=KEY)
    full_mask = np.asarray(mask)
    x = copy_misaligned(make_normal((row_count, row_length)), 16)
    for shard in [0, 3]:
        index = np.s_[:, shard * row_length : (shard + 1) * row_length]
        np.testing.assert_array_equal(mask[index], full_mask[index])
        assert_same_bits(mask[index].apply(x), reference.forward(x, full_mask[index], P)[0])


@settings(max_examples=50)
@given(data=st.data())
def test_window_with_strided_outer_axes_equals_slice_of_full_mask(data):
    fd.set_backend(data.draw(st.sampled_from(fd.backends())))
    shape = (4, 5, 30, data.draw(st.sampled_from([66, 131, 256, 700])))
    outer_index = [data.draw(st.just(slice(None)) | st.slices(length)) for length in shape[:-1]]
    start = data.draw(st.integers(0, shape[-1] - 64))
    index = (*outer_index, slice(start, data.draw(st.integers(start + 64, shape[-1]))))
    mask = fd.Mask(shape, P, key=KEY)
    expected_mask = np.asarray(mask)[index]
    # The data's outer axes may be in another order than the mask's.
    order = [*data.draw(st.permutations(range(3))), 3]
    x = make_normal(expected_mask.transpose(order).shape).transpose(np.argsort(order))
    assert_same_bits(mask[index].apply(x), reference.forward(x, expected_mask, P)[0])


@pytest.mark.parametrize("row_stride", [SEGMENT_BITS // 3, SEGMENT_BITS, 2**59])
@pytest.mark.parametrize("row_step", [1, -1])
def test_window_crosses_segment_boundaries(backend, row_stride, row_step):
    row_count, start, row_length = 7, SEGMENT_BITS // 3 - 700, 700
    if row_stride >= SEGMENT_BITS:
        start = SEGMENT_BITS - 700
    mask = fd.Mask(row_count * row_stride + 400, P, key=KEY)
    # The offset of 400 makes rows straddle the boundaries.
    view = mask._view.view((row_count, row_length), (row_stride, 1), start + 400)
    expected = np.stack(
        [
            reference.kept(KEY, P, row_length, start + 400 + row * row_stride)
            for row in range(row_count)
        ]
    )
    window = _core.create_mask(view)[::row_step]
    np.testing.assert_array_equal(window, expected[::row_step])
    np.testing.assert_array_equal(window.apply(np.ones(window.shape)) != 0, expected[::row_step])


@pytest.mark.parametrize("index", [np.s_[:, 200:400], np.s_[1:]], ids=["columns", "rows"])
def test_window_stores_relu_mask_on_several_threads(index):
    mask = fd.Mask((5301, 400), P, key=KEY)
    expected_mask = np.asarray(mask)[index]
    x = make_normal(expected_mask.shape, "float64")
    expected, expected_mask = reference.forward(x, expected_mask, P, relu=True)
    out = copy_misaligned(x, 8)
    words = np.empty(_core.count_mask_words(x.size), np.uint64)
    _core.apply_to_buffers(
        mask[index]._view,
        x.shape,
        "float64",
        (3, 0),
        x=get_buffer(x),
        out=get_buffer(out),
        packed_mask_out=words.ctypes.data,
        relu=True,
    )
    assert_same_bits(out, expected)
    actual_mask = np.unpackbits(words.view(np.uint8), count=x.size, bitorder="little")
    np.testing.assert_array_equal(actual_mask, expected_mask.ravel())
