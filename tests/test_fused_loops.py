"""The kernel's loops for bias, ReLU and residual, at the boundaries of the periodic bias."""

import numpy as np
import pytest
from helpers import (
    DTYPES,
    KEY,
    assert_same_bits,
    copy_misaligned,
    get_reference_mask,
    make_special_values,
)

import fastdrop as fd
from fastdrop import reference

P = 0.1
MAX_BIAS_PERIOD_ELEMENTS = 2**15


def check_against_reference(shape, dtype, *, has_bias, relu, has_residual):
    x = make_special_values(shape, dtype)
    options = {
        "bias": make_special_values(shape[-1:], dtype, seed=1) if has_bias else None,
        "relu": relu,
        "residual": make_special_values(shape, dtype, seed=2) if has_residual else None,
    }
    expected, expected_mask = reference.forward(x, get_reference_mask(P, shape), P, **options)
    # A misaligned output makes the kernel read the mask and the bias at an offset.
    for misalignment in [0, 24]:
        out = copy_misaligned(np.zeros_like(x), misalignment)
        _, mask = fd.dropout_forward(x, P, key=KEY, out=out, **options)
        assert_same_bits(out, expected)
        np.testing.assert_array_equal(mask, expected_mask)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("relu", "has_residual"), [(True, False), (False, True), (True, True)])
def test_fused_loop_matches_reference(backend, dtype, has_bias, relu, has_residual):
    check_against_reference(
        (43, 211), dtype, has_bias=has_bias, relu=relu, has_residual=has_residual
    )


@pytest.mark.parametrize(
    "shape",
    [
        (2, 3),
        (23, 3),
        (9000, 1),
        (3000, 3),
        (150, 63),
        (150, 64),
        (150, 65),
        (3, 3001),
        (4, 3001),
        (4, MAX_BIAS_PERIOD_ELEMENTS),
        (4, MAX_BIAS_PERIOD_ELEMENTS + 1),
    ],
    ids=str,
)
def test_bias_repeats_with_its_length(shape):
    check_against_reference(shape, "float32", has_bias=True, relu=True, has_residual=False)
