"""Property tests that combine all options and layouts, against the reference."""

import pickle

import numpy as np
from helpers import (
    DTYPES,
    KEY,
    MODES,
    assert_same_bits,
    copy_misaligned,
    get_reference_mask,
    make_special_values,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdrop as fd
from fastdrop import reference

probabilities = st.sampled_from([0.5, 0.1, 0.3, 0.9, 0.25, 0.0, 1.0]) | st.floats(0, 1)
true_one_in_three = st.sampled_from([False, False, True])


@st.composite
def shapes(draw):
    """Shapes of up to 5 axes, with lengths near the kernel's boundaries and a bounded size."""
    max_remaining_size, shape = draw(st.sampled_from([60_000, 60_000, 3000, 100, 1_200_000])), []
    for _ in range(draw(st.sampled_from([2, 3, 4, 1, 2, 3, 5, 0]))):
        lengths = st.sampled_from([67, 3, 30, 7, 128, 2, 64, 257, 1, 1000, 9001])
        shape.append(min(max_remaining_size, draw(lengths | lengths.map(lambda n: n - 1))))
        max_remaining_size //= max(shape[-1], 1)
    return tuple(shape)


def copy_to_random_layout(draw, values):
    """Return a copy with a random axis order, strides, padding, alignment and byte order."""
    if not values.ndim or not draw(st.booleans()):
        return values.copy()
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in order]
    padding = draw(st.integers(0, 1))
    lengths = [values.shape[axis] for axis in order]
    dtype = values.dtype.newbyteorder() if draw(true_one_in_three) else values.dtype
    base_shape = [length * abs(step) + padding for length, step in zip(lengths, steps, strict=True)]
    base = copy_misaligned(np.zeros(base_shape, dtype), draw(st.sampled_from([0, 16, 8, 1])))
    view = base[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, lengths))]
    view = view.transpose(np.argsort(order))
    view[...] = values
    return view


def draw_axes(draw, ndim):
    """Return a subset of the axes, each as a non-negative or a negative index."""
    return tuple(
        axis - ndim * draw(st.booleans()) for axis in range(ndim) if draw(true_one_in_three)
    )


def draw_index(draw, shape):
    """Return an index with an int or a slice for each axis."""
    index = []
    for length in shape:
        if length and draw(st.integers(0, 5)) == 5:
            index.append(draw(st.integers(-length, length - 1)))
        else:
            start, stop = draw(st.integers(0, length // 2)), draw(st.integers(length // 2, length))
            step = draw(st.sampled_from([1, 1, 1, -1, 2, -3, 11]))
            bounds = (start, stop) if step > 0 else (stop, start)
            index.append(slice(*bounds if draw(st.booleans()) else (None, None), step))
    return (*index, ...)


def get_shared_shape(shape, shared_axes):
    return np.zeros(shape).sum(axis=shared_axes, keepdims=True).shape


def set_random_backend_and_thread_count(draw):
    fd.set_backend(draw(st.sampled_from(fd.backends())))
    fd.set_num_threads(draw(st.integers(1, 4)))


@settings(max_examples=600)
@given(st.data(), shapes(), st.sampled_from(DTYPES), probabilities, st.sampled_from(MODES))
def test_dropout_matches_reference_for_any_arguments(data, shape, dtype, p, mode):
    draw = data.draw
    set_random_backend_and_thread_count(draw)
    x = copy_to_random_layout(draw, make_special_values(shape, dtype))
    if shape and draw(st.integers(0, 7)) == 7:
        x = np.broadcast_to(x[:1], shape)
    shared_axes = draw_axes(draw, len(shape))
    config = dict(mode=mode, training=draw(st.integers(0, 4)) < 4)
    fused = dict(bias=None, relu=False, residual=None)
    if shape and draw(true_one_in_three):
        fused["bias"] = copy_to_random_layout(draw, make_special_values(shape[-1], dtype, seed=1))
    if mode != "alpha" and draw(true_one_in_three):
        fused["relu"] = True
    if draw(true_one_in_three):
        fused["residual"] = copy_to_random_layout(draw, make_special_values(shape, dtype, seed=2))
    mask_shape = get_shared_shape(shape, shared_axes)
    expected, expected_mask = reference.forward(
        x, get_reference_mask(p, mask_shape), p, **config, **fused
    )

    out_candidates = [None, copy_to_random_layout(draw, np.ones(shape, dtype)), fused["residual"]]
    if x.flags.writeable:
        out_candidates += [x, x[::-1]] if shape else [x]
    out = draw(st.sampled_from(out_candidates))
    recompute = not fused["relu"] and draw(true_one_in_three)
    options = dict(shared_axes=shared_axes, key=KEY, **config, **fused)
    assert_same_bits(fd.dropout(x, p, **options), expected)
    y, mask = fd.dropout_forward(x, p, out=out, recompute=recompute, **options)
    assert out is None or y is out
    assert_same_bits(y, expected)
    assert mask.shape == expected_mask.shape
    np.testing.assert_array_equal(mask, expected_mask)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(mask)), expected_mask)

    grad = copy_to_random_layout(draw, make_special_values(shape, dtype, seed=3))
    expected = reference.backward(grad, expected_mask, p, **config)
    assert_same_bits(
        fd.dropout_backward(grad, mask, out=grad if draw(true_one_in_three) else None), expected
    )


@settings(max_examples=600)
@given(st.data(), shapes(), st.sampled_from(DTYPES), probabilities, st.sampled_from(MODES))
def test_window_matches_reference_for_any_index(data, shape, dtype, p, mode):
    draw = data.draw
    set_random_backend_and_thread_count(draw)
    base_shape = get_shared_shape(shape, draw_axes(draw, len(shape)))
    keep_mask = get_reference_mask(p, base_shape)
    mask = draw(
        st.sampled_from(
            [
                fd.Mask(base_shape, p, mode=mode, key=KEY),
                fd.Mask.from_array(keep_mask, p, mode=mode),
                fd.dropout_forward(
                    copy_to_random_layout(draw, np.ones(base_shape)), p, mode=mode, key=KEY
                )[1],
            ]
        )
    )
    mask, keep_mask = mask.broadcast_to(shape), np.broadcast_to(keep_mask, shape)
    for _ in range(draw(st.integers(1, 2))):
        index = draw_index(draw, keep_mask.shape)
        mask, keep_mask = mask[index], keep_mask[index]
        if draw(true_one_in_three):
            mask = pickle.loads(pickle.dumps(mask))
    assert mask.shape == keep_mask.shape
    assert (
        mask.packbits().tobytes() == np.packbits(keep_mask, axis=None, bitorder="little").tobytes()
    )
    if mask.key is not None:
        np.testing.assert_array_equal(fd.Mask(mask.shape, p, key=mask.key), keep_mask)
    x = copy_to_random_layout(draw, make_special_values(keep_mask.shape, dtype))
    assert_same_bits(mask.apply(x), reference.forward(x, keep_mask, p, mode=mode)[0])
