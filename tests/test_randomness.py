"""Statistical tests of the masks. All are seeded, so none is flaky."""

import numpy as np
import pytest
from helpers import KEY
from scipy import stats

import fastdrop as fd
from fastdrop import reference

SIGNIFICANCE_LEVEL = 1e-3


def assert_uncorrelated(first, second):
    z_score = np.corrcoef(first, second)[0, 1] * len(first) ** 0.5
    assert abs(z_score) < 4


@pytest.mark.parametrize("p", [1e-6, 1e-3, 0.1, 0.5, 0.77, 0.999, 1 - 1e-6])
def test_drop_rate_equals_p(p):
    size = 50_000_000
    dropped_count = size - np.count_nonzero(fd.Mask(size, p, rng=1))
    assert stats.binomtest(dropped_count, size, p).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("lag", [1, 2, 8, 64, 127, 128, 512, 1024])
def test_mask_has_no_autocorrelation(lag):
    keep_mask = np.asarray(fd.Mask(1_000_000, 0.3, rng=2))
    assert_uncorrelated(keep_mask[:-lag], keep_mask[lag:])


def test_consecutive_calls_are_uncorrelated():
    layer, x = fd.Dropout(0.3, rng=3), np.ones(1_000_000, "float32")
    assert_uncorrelated(layer(x), layer(x))


@pytest.mark.parametrize("key_step", [1, 2**64])
def test_adjacent_keys_are_independent(key_step):
    pair_count, size = 2000, 1024
    masks = np.array([fd.Mask(size, 0.5, key=index * key_step) for index in range(pair_count + 1)])
    # For each element, this count is binomial with mean n / 2 and variance n / 4.
    agreement_counts = (masks[:-1] == masks[1:]).sum(axis=0)
    chi_square = ((agreement_counts - pair_count / 2) ** 2 / (pair_count / 4)).sum()
    assert SIGNIFICANCE_LEVEL < stats.chi2.sf(chi_square, size) < 1 - SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("period", [2**31, 2**32, 2**39])
def test_mask_does_not_repeat_beyond_32_bit_indices(period, backend):
    mask = fd.Mask(2**40, 0.5, key=KEY)
    distant_bits = np.asarray(mask[period : period + 4096])
    np.testing.assert_array_equal(distant_bits, reference.kept(KEY, 0.5, 4096, period))
    assert_uncorrelated(mask[:4096].apply(np.ones(4096)), distant_bits)
