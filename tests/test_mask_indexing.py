"""Windows of a mask: `mask[index]`."""

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, get_reference_mask

import fastdrop as fd
from fastdrop import reference

MAX_SIZE = 2**63 - 1
# The kernel precomputes the first cipher rounds once per segment of 2**16 blocks of 128 bits.
SEGMENT_BITS = 2**23


@pytest.mark.parametrize(
    "index",
    [np.s_[1], np.s_[..., -1], np.s_[1, ..., 2:], np.s_[:, None, 9:2], np.s_[1, 2, np.int8(3)], ()],
    ids=str,
)
def test_getitem_matches_numpy_indexing(index):
    window, expected = fd.Mask((3, 4, 5), key=KEY)[index], get_reference_mask(0.5, (3, 4, 5))[index]
    assert window.shape == expected.shape
    np.testing.assert_array_equal(window, expected)


def test_window_reaches_largest_index():
    mask = fd.Mask(MAX_SIZE, key=KEY)
    np.testing.assert_array_equal(mask[-300:], reference.kept(KEY, 0.5, 300, MAX_SIZE - 300))
    last_and_first = [reference.kept(KEY, 0.5, (), start) for start in (MAX_SIZE - 1, 0)]
    np.testing.assert_array_equal(mask[:: -(MAX_SIZE - 1)], last_and_first)
    assert_same_bits(mask[-300:].apply(np.ones(300)), 2.0 * np.asarray(mask[-300:]))


@pytest.mark.parametrize("p", [0, 1e-9, 0.1, 0.5, 0.999, 1])
@pytest.mark.parametrize("index", [np.s_[:, 77], np.s_[::-3, 5:8], np.s_[:3, ::200]], ids=str)
def test_sparse_window_matches_reference(p, index, backend):
    mask = fd.Mask((201, 1301), p, key=KEY)
    np.testing.assert_array_equal(mask[index], get_reference_mask(p, mask.shape)[index])


@pytest.mark.parametrize("boundary", [SEGMENT_BITS, 3 * SEGMENT_BITS, 2**31, 2**62])
def test_window_matches_reference_across_segment_boundary(boundary, backend):
    keep_mask = reference.kept(KEY, 0.3, 12_000, boundary - 6000)
    mask = fd.Mask(MAX_SIZE, 0.3, mode="unscaled", key=KEY)[boundary - 6000 : boundary + 6000]
    for index in [np.s_[:], np.s_[112:], np.s_[5999:], np.s_[::-1], np.s_[::5], np.s_[::300]]:
        window, expected = mask[index], keep_mask[index]
        np.testing.assert_array_equal(window.apply(np.ones(expected.size)), expected)
        np.testing.assert_array_equal(window.packbits(), np.packbits(expected, bitorder="little"))
