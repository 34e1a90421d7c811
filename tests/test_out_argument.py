"""An `out` array that overlaps an input, or itself."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, make_normal
from hypothesis import given
from hypothesis import strategies as st

import fastdrop as fd


@pytest.mark.parametrize("overlapping_argument", ["x", "residual"])
@pytest.mark.parametrize("shift", [-5000, -1, 1, 5000])
def test_out_may_partially_overlap_an_input(overlapping_argument, shift):
    base, separate = make_normal(40_000), make_normal(20_000, seed=1)
    arguments = {"x": separate, "residual": separate, overlapping_argument: base[10_000:30_000]}
    expected = fd.dropout(**arguments, key=KEY)
    out = base[10_000 + shift : 30_000 + shift]
    assert_same_bits(fd.dropout(**arguments, key=KEY, out=out), expected)


def test_out_may_be_transpose_of_x_and_contain_bias():
    x = make_normal((100, 100))
    expected = fd.dropout(x, key=KEY, bias=x[0])
    assert_same_bits(fd.dropout(x, key=KEY, bias=x[0], out=x.T), expected)


@pytest.mark.parametrize("strides", [(8, 12), (12, -8), (-4, 12), (20, 8)])
def test_out_may_interleave_its_axes(strides):
    x = make_normal((3, 2))
    out = np.ndarray(x.shape, "float32", buffer=np.zeros(99), offset=64, strides=strides)
    assert_same_bits(fd.dropout(x, key=KEY, out=out), fd.dropout(x, key=KEY))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-40, 40)), max_size=3))
def test_out_is_rejected_exactly_if_it_overlaps_itself(axes):
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    out = np.ndarray(shape, "float32", buffer=np.zeros(200), offset=800, strides=strides)
    byte_offsets = np.sort([np.dot(index, strides) for index in np.ndindex(*shape)])
    has_overlap = (np.diff(byte_offsets) < out.itemsize).any()
    with pytest.raises(ValueError, match="out") if has_overlap else nullcontext():
        assert_same_bits(fd.dropout(np.ones_like(out), 0, out=out), np.ones(shape, "float32"))
