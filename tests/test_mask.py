"""Creation, attributes and conversion of `Mask`."""

import math
import operator

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, get_reference_mask, make_normal

import fastdrop as fd
from fastdrop import reference


def test_mask_of_huge_shape_stores_no_bits():
    mask = fd.Mask((2**31, 2**31), keep_prob=0.75, mode="classic", key=KEY)
    assert (mask.shape, mask.p, mask.mode) == ((2**31, 2**31), 0.25, "classic")
    assert (mask.training, mask.nbytes, mask.key) == (True, 0, KEY)
    np.testing.assert_array_equal(mask[-1, -9:], reference.kept(KEY, 0.25, 9, 2**62 - 9))


@pytest.mark.parametrize("shared_axes", [(), 0, (1, -1)])
def test_mask_from_forward_reproduces_output(shared_axes):
    x = make_normal((6, 50, 9))
    y, mask = fd.dropout_forward(x, 0.3, shared_axes=shared_axes)
    assert_same_bits(mask.apply(x), y)
    assert_same_bits(fd.Mask(mask.shape, 0.3, key=mask.key).apply(x), y)
    assert_same_bits(fd.Mask.from_array(np.asarray(mask), 0.3).apply(x), y)
    assert mask.nbytes == math.ceil(math.prod(mask.shape) / 8)


def test_mask_key_is_none_unless_it_reproduces_bits():
    mask = fd.Mask((4, 5), key=KEY)
    assert mask[...].key == mask[:2].key == mask[0].key == mask.broadcast_to((1, 4, 5)).key == KEY
    for other_mask in [
        mask[1:],
        mask[:, :2],
        mask[::-1],
        mask.broadcast_to((2, 4, 5)),
        fd.Mask.from_array([True], 0.5),
        fd.dropout_forward(make_normal(9), relu=True)[1],
    ]:
        assert other_mask.key is None


def test_mask_shares_no_memory_with_arrays():
    keep_mask = get_reference_mask(0.5, 100).copy()
    mask = fd.Mask.from_array(keep_mask, 0.5)
    keep_mask[:], np.asarray(mask)[:], mask.packbits()[:] = False, False, 0
    np.testing.assert_array_equal(mask, get_reference_mask(0.5, 100))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "index", [np.s_[:], np.s_[::-1, ::2], np.s_[:1, :63], np.s_[3, :65]], ids=str
)
def test_from_array_accepts_any_layout_and_any_nonzero_byte(order, index, backend):
    keep_mask = get_reference_mask(0.5, (301, 997))
    byte_values = keep_mask * np.random.default_rng(0).integers(1, 256, keep_mask.shape, "uint8")
    mask = fd.Mask.from_array(np.asarray(byte_values, order=order).view(bool)[index], 0.5)
    np.testing.assert_array_equal(np.asarray(mask).view("uint8"), keep_mask[index].view("uint8"))
    np.testing.assert_array_equal(mask.packbits(), np.packbits(keep_mask[index], bitorder="little"))


@pytest.mark.parametrize("mode", ["classic", "unscaled"])
def test_from_array_requires_no_p_in_modes_that_do_not_scale(mode):
    assert fd.Mask.from_array([True, False], mode=mode).apply([3.0, 3.0]).tolist() == [3, 0]


@pytest.mark.parametrize("name", ["shape", "p", "mode", "training", "nbytes", "key", "other"])
def test_mask_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(fd.Mask(3), name, 1)


def test_asarray_of_mask_supports_dtype_and_rejects_copy_false():
    mask = fd.Mask(9, key=KEY)
    assert_same_bits(np.asarray(mask, "float32"), get_reference_mask(0.5, 9).astype("float32"))
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(mask, copy=False)


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda x, mask: x * mask, id="x * mask"),
        pytest.param(lambda x, mask: mask * x, id="mask * x"),
        pytest.param(operator.imul, id="x *= mask"),
        pytest.param(np.multiply, id="np.multiply"),
        pytest.param(lambda x, mask: bool(mask), id="bool"),
    ],
)
def test_mask_rejects_multiplication_and_truth_test(operation):
    with pytest.raises(TypeError):
        operation(np.ones(3), fd.Mask(3))
