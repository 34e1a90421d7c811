"""`fd.bernoulli` and the buffer binding behind it, against the reference."""

import numpy as np
import pytest
from helpers import DTYPES, KEY, copy_misaligned, get_buffer
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdrop as fd
from fastdrop import _core, reference

ONE_THREAD = (1, 0)
INVALID_VALUES = [np.nan, -0.01, 1.01, np.inf, -np.inf]
CHUNK_ELEMENTS = 2**18


def make_probabilities(shape, dtype="float32", seed=0):
    """Return uniform values, of which one in four is an edge case of the 8-bit prefix."""
    rng = np.random.default_rng(seed)
    edge_cases = [0, -0.0, 1, 0.5, 1 / 256, 255 / 256, 1e-3, 3e-5, 1e-20, 1 - 2**-53, 0.25 - 2**-55]
    values = np.where(rng.random(shape) < 0.25, rng.choice(edge_cases, shape), rng.random(shape))
    return values.astype(dtype)


def sample_buffers(view, p, out, **options):
    return _core.sample_bernoulli_buffers(
        view,
        out.shape,
        probabilities=get_buffer(np.broadcast_to(p, out.shape)),
        probability_dtype=p.dtype.name,
        out=get_buffer(out),
        out_dtype=out.dtype.name,
        threads=ONE_THREAD,
        **options,
    )


def create_view(shape):
    return fd.Mask(shape, key=KEY)._view


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bernoulli_matches_reference(backend, dtype):
    p = make_probabilities(20_011, dtype)
    expected = reference.bernoulli(KEY, p, p.shape)
    for size in [0, 1, 63, 64, 65, 128, 513, 4097, p.size]:
        np.testing.assert_array_equal(fd.bernoulli(p[:size], key=KEY), expected[:size], strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bernoulli_resolves_probabilities_adjacent_to_the_uniform(backend, dtype):
    """Each probability is within one rounding step of the value at which its result changes."""
    boundary = (1 - reference.uniforms(KEY, 3000) * 2.0**-64).astype(dtype)
    bit_patterns = boundary.view(f"u{dtype.itemsize}")
    results = []
    for neighbor in [bit_patterns - 1, bit_patterns, bit_patterns + 1]:
        p = np.minimum(neighbor.view(dtype), np.ones((), dtype))
        results.append(fd.bernoulli(p, key=KEY))
        np.testing.assert_array_equal(results[-1], reference.bernoulli(KEY, p, p.shape))
    assert results[0].mean() < 0.5 < results[2].mean()


@pytest.mark.parametrize("p", [0.0, 1e-20, 0.001, 0.1, 0.5, 0.9, 1.0])
def test_bernoulli_constant_array_equals_scalar_and_mask(backend, p):
    expected = np.asarray(fd.Mask((70, 300), 1 - p, key=KEY))
    np.testing.assert_array_equal(fd.bernoulli(p, (70, 300), key=KEY), expected)
    np.testing.assert_array_equal(fd.bernoulli(np.full((70, 300), p), key=KEY), expected)


def test_bernoulli_frequency_matches_each_probability():
    p = np.array([0.001, 0.003, 0.1, 0.5, 0.9, 0.998])
    frequencies = fd.bernoulli(p, (200_000, p.size), key=KEY).mean(axis=0)
    assert (abs(frequencies - p) < 4 * np.sqrt(p * (1 - p) / 200_000)).all()


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda p: p[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda p: np.repeat(p, 2, axis=1)[:, ::2],
    "padded": lambda p: np.concatenate([p, p], axis=1)[:, : p.shape[1]],
    "byte_swapped": lambda p: p.astype(p.dtype.newbyteorder()),
    "misaligned": lambda p: copy_misaligned(p, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_bernoulli_ignores_memory_layout(layout, dtype):
    p = make_probabilities((37, 301), dtype)
    out = LAYOUTS[layout](np.zeros(p.shape, bool))
    assert fd.bernoulli(LAYOUTS[layout](p), key=KEY, out=out) is out
    np.testing.assert_array_equal(out, fd.bernoulli(p, key=KEY))


@pytest.mark.parametrize("p_shape", [(1,), (2500,), (3, 1), (5, 1, 1), (5, 1, 2500), (1, 3, 2500)])
def test_bernoulli_broadcasts_probabilities(p_shape):
    p, shape = make_probabilities(p_shape), (5, 3, 2500)
    expected = fd.bernoulli(np.broadcast_to(p, shape).copy(), key=KEY)
    np.testing.assert_array_equal(fd.bernoulli(p, shape, key=KEY), expected)


def test_bernoulli_ignores_thread_count():
    p = make_probabilities(3 * CHUNK_ELEMENTS + 77)
    fd.set_num_threads(1)
    expected = fd.bernoulli(p, key=KEY)
    fd.set_num_threads(3)
    np.testing.assert_array_equal(fd.bernoulli(p, key=KEY), expected)
    start = CHUNK_ELEMENTS - 500
    tail = reference.bernoulli(KEY, p[start : start + 1000], 1000, start)
    np.testing.assert_array_equal(expected[start : start + 1000], tail)


def test_bernoulli_default_shape_and_argument_types():
    assert fd.bernoulli(1).shape == ()
    assert fd.bernoulli(np.float32(1), 2).tolist() == [True, True]
    assert fd.bernoulli([[0], [1]]).tolist() == [[False], [True]]
    assert fd.bernoulli(1.0, out=np.zeros(3, bool)).tolist() == [True] * 3
    assert fd.bernoulli([0.0, 1.0], out=np.zeros((2, 2), bool)).tolist() == [[False, True]] * 2


@pytest.mark.parametrize("p", [0.3, np.full(500, 0.3)], ids=["scalar", "array"])
def test_bernoulli_draws_one_key(p):
    rng, expected_rng = np.random.default_rng(1), np.random.default_rng(1)
    expected = fd.Mask(500, keep_prob=0.3, rng=expected_rng)
    np.testing.assert_array_equal(fd.bernoulli(p, 500, rng=rng), expected)
    assert rng.random() == expected_rng.random()


def test_bernoulli_out_may_overlap_probabilities():
    p = make_probabilities(CHUNK_ELEMENTS + 1000)
    expected = fd.bernoulli(p, key=KEY)
    np.testing.assert_array_equal(fd.bernoulli(p, key=KEY, out=p.view(bool)[-p.size :]), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bernoulli_rejects_invalid_probability_without_side_effects(backend, dtype):
    rng, out = np.random.default_rng(0), np.zeros(5003, bool)
    for value in INVALID_VALUES:
        for index in [0, 7, 2048, 4991, 4992, 5002]:
            p = np.ones(out.shape, dtype)
            p[index] = value
            with pytest.raises(ValueError, match=rf"p\[{index}\] is .*from 0 to 1"):
                fd.bernoulli(p, rng=rng, out=out)
    assert not out.any()
    assert rng.random() == np.random.default_rng(0).random()


def test_bernoulli_validates_every_thread_range():
    fd.set_num_threads(2)
    p = np.zeros(2**20 + 1)
    for index in [2**19, 2**19 + 1, 2**20]:
        p[index] = 2
        with pytest.raises(ValueError, match=rf"p\[{index}\] is 2"):
            fd.bernoulli(p)
        p[index] = 0


def test_bernoulli_validates_only_the_elements_of_a_view():
    p = np.array([[1.0, np.nan]] * 100)
    assert fd.bernoulli(p[:, 0]).all()


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "p is 1.5", {"p": 1.5}),
        (ValueError, "p is nan", {"p": np.nan}),
        (ValueError, r"p\[1\] is 2", {"p": [1, 2], "shape": (0, 2)}),
        (TypeError, "p is True", {"p": True}),
        (TypeError, "p is '0.5'", {"p": "0.5"}),
        (TypeError, "p is None", {"p": None}),
        (TypeError, "p has dtype bool", {"p": [True]}),
        (TypeError, "p has dtype complex", {"p": [0.5j]}),
        (TypeError, "p is a masked array", {"p": np.ma.array([0.5])}),
        (ValueError, r"p has shape \(2,\).*shape \(3,\)", {"p": [0.5, 0.5], "shape": 3}),
        (ValueError, r"p has shape \(1, 1\)", {"p": [[0.5]], "shape": 3}),
        (ValueError, "shape is", {"p": 0.5, "shape": -1}),
        (TypeError, "out is a list", {"p": 0.5, "out": [False]}),
        (TypeError, "out has dtype float64", {"p": 0.5, "out": np.zeros(2)}),
        (ValueError, "out has shape", {"p": 0.5, "shape": 3, "out": np.zeros(2, bool)}),
        (ValueError, "out is read-only", {"p": 0.5, "out": np.frombuffer(b"00", bool)}),
        (TypeError, "both rng", {"p": [0.5], "rng": 0, "key": 0}),
    ],
)
def test_bernoulli_rejects_invalid_argument(error, message, arguments):
    with pytest.raises(error, match=message):
        fd.bernoulli(**arguments)


@pytest.mark.parametrize("out_dtype", [np.dtype(bool), *DTYPES], ids=str)
def test_buffer_binding_writes_zeros_and_ones(backend, out_dtype):
    p = make_probabilities((33, 301))
    out = np.full(p.shape, 1, out_dtype)
    assert sample_buffers(create_view(p.shape), p, out)
    assert out.tobytes() == fd.bernoulli(p, key=KEY).astype(out_dtype).tobytes()


def test_buffer_binding_supports_in_place_output():
    p = make_probabilities((301, 1000)).T
    expected = fd.bernoulli(p, key=KEY)
    assert sample_buffers(create_view(p.shape), p, p)
    np.testing.assert_array_equal(p, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_buffer_binding_reports_or_clamps_invalid_probabilities(backend, dtype):
    p, out = np.array([*INVALID_VALUES, 300, -300], dtype), np.ones((2000, 7), bool)
    options = {"probabilities": get_buffer(p), "probability_dtype": dtype.name}
    assert not _core.are_probabilities_valid(p.shape, threads=ONE_THREAD, **options)
    assert not sample_buffers(create_view(out.shape), p, out)
    assert out.all()
    assert sample_buffers(create_view(out.shape), p, out, validate=False)
    assert (out == [False, False, True, True, False, True, False]).all()


@settings(max_examples=60)
@given(data=st.data())
def test_buffer_binding_window_equals_slice_of_full_result(data):
    fd.set_backend(data.draw(st.sampled_from(fd.backends())))
    shape = data.draw(st.sampled_from([(3, 40, 256), (2, 9, 1001), (50, 60, 5), (1, 2, 30_000)]))
    index = tuple(data.draw(st.slices(length) | st.just(slice(None))) for length in shape)
    mask = fd.Mask(shape, key=KEY)[index]
    full_p = make_probabilities(shape)
    out = np.empty(mask.shape, bool, order=data.draw(st.sampled_from("CF")))
    assert sample_buffers(mask._view, full_p[index], out)
    np.testing.assert_array_equal(out, fd.bernoulli(full_p, key=KEY)[index])


def test_buffer_binding_window_at_large_offset(backend):
    p, out = make_probabilities((3, 1000)), np.empty((3, 1000), bool)
    sample_buffers(fd.Mask((4, 2**60), key=KEY)[1:, -500 - 2**23 :][:, :1000]._view, p, out)
    for row in range(3):
        start = (row + 2) * 2**60 - 500 - 2**23
        np.testing.assert_array_equal(out[row], reference.bernoulli(KEY, p[row], 1000, start))


@pytest.mark.parametrize("mask_shape", [(1, 700), (9, 1), (1, 1)])
def test_buffer_binding_broadcast_mask_shares_uniforms(mask_shape):
    p, out = make_probabilities((9, 700), "float64"), np.empty((9, 700), bool)
    sample_buffers(create_view(mask_shape), p, out)
    uniforms = reference.uniforms(KEY, np.prod(mask_shape)).reshape(mask_shape)
    np.testing.assert_array_equal(out, uniforms * 2.0**-64 >= 1 - p)
