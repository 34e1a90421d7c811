"""The stream that maps a key to a mask, against the frozen vectors and the reference."""

import hashlib

import numpy as np
import pytest
from helpers import KEY, VECTORS, get_reference_mask

import fastdrop as fd
from fastdrop import reference


def pack_bits(keep_mask):
    return np.packbits(keep_mask, bitorder="little").tobytes()


@pytest.mark.parametrize("case", VECTORS["ars"])
def test_reference_cipher_matches_known_answers(case):
    high, low = divmod(int(case["counter"], 16), 2**64)
    assert reference.ars(int(case["key"], 16), low, high).tobytes().hex() == case["bytes"]


@pytest.mark.parametrize("case", VECTORS["masks"])
def test_mask_matches_known_answers(case, backend):
    key, p, start, count = int(case["key"], 16), case["p"], case["start"], case["count"]
    window = fd.Mask(start + count, p, key=key)[start:]
    assert pack_bits(reference.kept(key, p, count, start)).hex() == case["kept"]
    assert window.packbits().tobytes().hex() == case["kept"]
    assert pack_bits(window.apply(np.ones(count)) != 0).hex() == case["kept"]


@pytest.mark.parametrize("case", VECTORS["long_masks"])
def test_long_mask_matches_known_digest(case):
    key, p, count = int(case["key"], 16), case["p"], case["count"]
    keep_masks = [reference.kept(key, p, count)]
    for backend_name in fd.backends():
        fd.set_backend(backend_name)
        y, stored_mask = fd.dropout_forward(np.ones(count, "float32"), p, key=key)
        keep_masks += [y != 0, np.asarray(stored_mask), np.asarray(fd.Mask(count, p, key=key))]
    for keep_mask in keep_masks:
        assert keep_mask.sum() == case["kept_count"]
        assert hashlib.sha256(pack_bits(keep_mask)).hexdigest() == case["sha256"]


def test_mask_at_higher_p_keeps_a_subset():
    masks = [np.asarray(fd.Mask(10_000, p, key=5)) for p in np.linspace(0, 1, 23)]
    changes = np.diff(np.array(masks, int), axis=0)
    assert changes.max() == 0
    assert (changes.min(axis=1) == -1).all()


def test_threshold_comparison_uses_all_64_planes(backend):
    uniforms = reference.uniforms(KEY, 50_000)
    min_index = uniforms.argmin()
    min_uniform = int(uniforms[min_index])
    assert min_uniform < 2**53  # So both thresholds below are exact in float64.
    assert np.asarray(fd.Mask(50_000, min_uniform / 2**64, key=KEY)).all()
    is_dropped = ~np.asarray(fd.Mask(50_000, (min_uniform + 1) / 2**64, key=KEY))
    assert np.flatnonzero(is_dropped).tolist() == [min_index]


@pytest.mark.parametrize("p", [5e-324, 2.0**-64, 2.0**-11, 0.25, 0.625, 1 - 2.0**-13, 1 - 2.0**-53])
def test_threshold_with_few_or_many_planes_matches_reference(p, backend):
    y = fd.dropout(np.ones(30_000, "float32"), p, key=KEY)
    np.testing.assert_array_equal(y != 0, get_reference_mask(p, 30_000))
