"""The values of the forward and backward passes, in each mode and dtype."""

import ml_dtypes
import numpy as np
import pytest
from helpers import (
    BFLOAT16,
    CACHE_LINE_BYTES,
    DTYPES,
    KEY,
    MODES,
    assert_same_bits,
    copy_misaligned,
    get_reference_mask,
    make_normal,
    make_special_values,
)

import fastdrop as fd
from fastdrop import reference

# The vector, word, block and tile sizes of the backends, and the batch sizes of the kernel.
BOUNDARY_ELEMENTS = [4, 8, 16, 64, 128, 256, 512, 1024, 2048, 3072, 8192, 2**18]
LENGTHS = [0, 1, *(boundary + step for boundary in BOUNDARY_ELEMENTS for step in (-1, 0, 1))]


def assert_passes_match_reference(x, p, out_misalignment=None, **options):
    def create_out():
        if out_misalignment is None:
            return None
        return copy_misaligned(np.full_like(x, 7), out_misalignment)

    expected, expected_mask = reference.forward(x, get_reference_mask(p, x.shape), p, **options)
    assert_same_bits(fd.dropout(x, p, key=KEY, out=create_out(), **options), expected)
    y, mask = fd.dropout_forward(x, p, key=KEY, out=create_out(), **options)
    assert_same_bits(y, expected)
    np.testing.assert_array_equal(mask, expected_mask)
    expected_grad = reference.backward(x, expected_mask, p, mode=mask.mode, training=mask.training)
    assert_same_bits(fd.dropout_backward(x, mask, out=create_out()), expected_grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_matches_reference_at_boundary_lengths(dtype, backend):
    for length in LENGTHS:
        assert_passes_match_reference(make_special_values(length, dtype), 0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_matches_reference_at_every_alignment(dtype, backend):
    x = make_special_values(9001, dtype)
    for misalignment in range(CACHE_LINE_BYTES):
        misaligned_x = copy_misaligned(x, misalignment * 5 % CACHE_LINE_BYTES)
        assert_passes_match_reference(misaligned_x, 0.3, misalignment, relu=misalignment % 3 == 0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_dropout_matches_reference_on_all_half_precision_values(dtype, mode, training, backend):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    for p in [1e-9, 1 / 3, 0.999]:  # 1 / 3 scales by 1.5, which causes many rounding ties.
        keep_all = fd.Mask.from_array(True, p, mode=mode)
        assert_same_bits(keep_all.apply(x), reference.forward(x, True, p, mode=mode)[0])
        assert_passes_match_reference(x, p, mode=mode, training=training)
    shuffled = np.random.default_rng(0).permutation(x)
    assert_passes_match_reference(
        x, 0.1, mode=mode, training=training, bias=shuffled, residual=shuffled[::-1]
    )


@pytest.mark.parametrize(
    ("mode", "expected_training", "expected_evaluation", "expected_grad"),
    [
        ("inverted", [4.0, 0.0], [3.0, 3.0], [4.0, 0.0]),
        ("classic", [3.0, 0.0], [2.25, 2.25], [3.0, 0.0]),
        ("unscaled", [3.0, 0.0], [3.0, 3.0], [3.0, 0.0]),
        ("alpha", [2.98295517, -1.14354419], [3.0, 3.0], [2.60177377, 0.0]),  # From PyTorch.
    ],
)
def test_mode_gives_documented_values(mode, expected_training, expected_evaluation, expected_grad):
    x, mask = np.array([3.0, 3.0]), fd.Mask.from_array([True, False], 0.25, mode=mode)
    np.testing.assert_allclose(mask.apply(x), expected_training)
    np.testing.assert_allclose(fd.dropout(x, 0.25, mode=mode, training=False), expected_evaluation)
    np.testing.assert_allclose(fd.dropout_backward(x, mask), expected_grad)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_backward_matches_finite_differences(mode, training):
    x, grad, direction = (make_normal((9, 31), "float64", seed) for seed in range(3))
    options = dict(mode=mode, training=training, key=1, relu=mode != "alpha", bias=x[0] / 3)
    step = 1e-7 * direction
    difference = fd.dropout(x + step, 0.3, **options) - fd.dropout(x - step, 0.3, **options)
    dx = fd.dropout_backward(grad, fd.dropout_forward(x, 0.3, **options)[1])
    np.testing.assert_allclose(grad * difference / 2e-7, dx * direction, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_at_p_0_is_identity(dtype, backend):
    x = make_special_values(5000, dtype)
    y, mask = fd.dropout_forward(x, 0)
    assert y is not x
    assert_same_bits(y, x)
    assert_same_bits(fd.dropout_backward(x, mask), x)


@pytest.mark.parametrize("mode", MODES)
def test_dropout_at_p_1_gives_zeros(mode, backend):
    x = make_special_values(5000, "float32")
    y, mask = fd.dropout_forward(x, 1, mode=mode)
    assert_same_bits(y, np.zeros_like(x))
    assert_same_bits(fd.dropout_backward(x, mask), np.zeros_like(x))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -0.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dropout_replaces_dropped_nan_and_infinity_with_zero(dtype, value, backend):
    x = np.full(300, value, dtype)
    y, mask = fd.dropout_forward(x, key=KEY)
    expected = np.where(get_reference_mask(0.5, 300), value, 0.0).astype(dtype)
    assert_same_bits(y, expected)
    assert_same_bits(fd.dropout_backward(x, mask), expected)


def test_dropout_overflow_raises_no_floating_point_error():
    with np.errstate(all="raise"):
        y = fd.dropout(np.full(100, ml_dtypes.finfo("float16").max), key=KEY)
        assert np.isinf(y).sum() == get_reference_mask(0.5, 100).sum()


@pytest.mark.parametrize("p", [0.05, 0.2, 0.5])
def test_alpha_mode_preserves_zero_mean_and_unit_variance(p):
    y = fd.dropout(make_normal(1_000_000, "float64"), p, mode="alpha", rng=1)
    assert y.mean() == pytest.approx(0, abs=0.005)
    assert y.var() == pytest.approx(1, abs=0.01)


def test_p_defaults_to_half_and_equals_one_minus_keep_prob():
    x = make_normal(500)
    assert_same_bits(fd.dropout(x, keep_prob=0.8, key=1), fd.dropout(x, 1.0 - 0.8, key=1))
    assert_same_bits(fd.dropout(x, key=1), fd.dropout(x, 0.5, key=1))


@pytest.mark.parametrize("p", [np.float32(0.1), np.array(0.25), np.float16(0.3), 1, np.int64(0)])
def test_p_is_converted_to_float(p):
    assert type(fd.Mask(1, p).p) is float
    assert fd.Mask(1, p).p == float(p)


def test_recompute_stores_no_bits_and_gives_same_gradient():
    x = make_normal(1001)
    _, stored_mask = fd.dropout_forward(x, key=1)
    _, keyed_mask = fd.dropout_forward(x, key=1, recompute=True)
    assert (stored_mask.nbytes, keyed_mask.nbytes) == (126, 0)
    assert_same_bits(fd.dropout_backward(x, keyed_mask), fd.dropout_backward(x, stored_mask))


def test_evaluation_without_scaling_returns_x_itself():
    x = make_normal(10)
    y, mask = fd.dropout_forward(x, training=False)
    assert y is x
    assert mask.apply(x) is x
    assert (mask.training, mask.key, mask.nbytes) == (False, None, 0)
    assert fd.dropout(x.astype(">f4"), training=False).dtype.isnative
    out = np.zeros_like(x)
    assert fd.dropout(x, training=False, out=out) is out
    assert_same_bits(out, x)
