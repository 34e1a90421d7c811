"""Sweep cases for the NumPy API. Each baseline is the same operation in plain NumPy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import ml_dtypes
import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike
from timing import Call

import fastdrop as fd

from .case import SAMPLE_COUNT, SCALE, Bound, Case, P, Workload, list_sizes_up_to
from .shapes import (
    Shape,
    create_input,
    create_probabilities,
    draw_image_shape,
    draw_log_uniform,
    draw_matrix,
    draw_matrix_shape,
    draw_narrow_matrix_shape,
    draw_sequence_shape,
    prepend_batch_axis,
)


def create_baseline(rng: Generator, x: np.ndarray, p: float = P, shared_axes: Shape = ()) -> Call:
    """Return NumPy dropout that draws in the memory order of `x`, which is its fastest form."""
    mask_shape = [1 if axis in shared_axes else length for axis, length in enumerate(x.shape)]
    uniforms = np.empty_like(x, "float32", shape=mask_shape)
    flat_uniforms = uniforms.ravel("K")
    scale = x.dtype.type(1 / (1 - p))

    def apply_dropout() -> np.ndarray:
        rng.random(dtype="float32", out=flat_uniforms)
        if shared_axes:
            return x * ((uniforms >= p) * scale)  # Scales the mask, which is the smaller array.
        return x * (uniforms >= p) * scale

    return apply_dropout


def convert_to_channels_last(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def convert_to_strided(x: np.ndarray) -> np.ndarray:
    return np.repeat(x, 2, axis=-1)[..., ::2]


def convert_to_swapped_bytes(x: np.ndarray) -> np.ndarray:
    return x.astype(x.dtype.newbyteorder())


def create_forward(
    rng: Generator,
    size: int,
    *,
    draw_shape: Callable[[Generator, int], Shape] = draw_matrix_shape,
    dtype: DTypeLike = "float32",
    convert_layout: Callable[[np.ndarray], np.ndarray] = np.asarray,
    p: float = P,
    shared_axes: Shape = (),
    mode: str = "inverted",
) -> Workload:
    x = convert_layout(create_input(draw_shape(rng, size), dtype))
    out = np.empty_like(x, dtype)
    return Workload(
        x.shape,
        lambda: fd.dropout_forward(x, p, mode=mode, shared_axes=shared_axes, rng=rng, out=out),
        create_baseline(rng, x, p, shared_axes),
    )


def create_forward_with_random_p(rng: Generator, size: int) -> Workload:
    p = float(rng.choice([1e-4, 0.999, rng.uniform(), 10 ** rng.uniform(-4, -1)]))
    return replace(create_forward(rng, size, p=p), detail=f"p = {p:.3g}")


def create_forward_without_mask(rng: Generator, size: int) -> Workload:
    x = draw_matrix(rng, size)
    out = np.empty_like(x)
    return Workload(x.shape, lambda: fd.dropout(x, P, rng=rng, out=out), create_baseline(rng, x))


def create_backward(rng: Generator, size: int) -> Workload:
    grad = draw_matrix(rng, size)
    out, mask = fd.dropout_forward(grad, P, rng=rng)
    byte_mask = np.asarray(mask)
    return Workload(
        grad.shape,
        lambda: fd.dropout_backward(grad, mask, out=out),
        lambda: grad * byte_mask * SCALE,
    )


def create_bias_relu(rng: Generator, size: int) -> Workload:
    x = draw_matrix(rng, size)
    bias, out = x[0].copy(), np.empty_like(x)
    apply_dropout_to_out = create_baseline(rng, out)

    def run_baseline() -> object:
        np.add(x, bias, out=out)
        np.maximum(out, 0, out=out)
        return apply_dropout_to_out()

    return Workload(
        x.shape,
        lambda: fd.dropout_forward(x, P, bias=bias, relu=True, rng=rng, out=out),
        run_baseline,
    )


def create_residual(rng: Generator, size: int) -> Workload:
    x = draw_matrix(rng, size)
    residual, out = x.copy(), np.empty_like(x)
    apply_dropout = create_baseline(rng, x)
    return Workload(
        x.shape,
        lambda: fd.dropout_forward(x, P, residual=residual, rng=rng, out=out),
        lambda: apply_dropout() + residual,
    )


def create_mask_window(rng: Generator, mask: fd.Mask, columns: slice | int) -> Workload:
    window = mask[:, columns]
    x = create_input(window.shape)
    out = np.empty_like(x)
    return Workload(
        x.shape,
        lambda: window.apply(x, out=out),
        create_baseline(rng, x),
        detail=f"of {mask.shape}",
    )


def create_column_range(rng: Generator, size: int) -> Workload:
    row_count, column_count = prepend_batch_axis(size, 1000)
    start = draw_log_uniform(rng, 1, 20_000)
    stop = start + column_count
    mask = fd.Mask((row_count, stop + draw_log_uniform(rng, 1, 20_000)), P, rng=rng)
    return create_mask_window(rng, mask, slice(start, stop))


def create_last_axis_shard(rng: Generator, size: int) -> Workload:
    """The window is the second of four equal shards."""
    row_count, column_count = draw_matrix_shape(rng, size)
    mask = fd.Mask((row_count, 4 * column_count), P, rng=rng)
    return create_mask_window(rng, mask, slice(column_count, 2 * column_count))


def create_single_column(rng: Generator, size: int) -> Workload:
    mask = fd.Mask((size, draw_log_uniform(rng, 200, 20_000)), P, rng=rng)
    return create_mask_window(rng, mask, 7)


def create_mask_to_array(rng: Generator, size: int) -> Workload:
    shape = draw_matrix_shape(rng, size)
    mask = fd.Mask(shape, P, rng=rng)
    return Workload(
        shape, lambda: np.asarray(mask), lambda: rng.random(shape, dtype="float32") >= P
    )


def create_mask_from_array(rng: Generator, size: int) -> Workload:
    x = draw_matrix(rng, size)
    out = np.empty_like(x)
    byte_mask = np.asarray(fd.Mask(x.shape, P, rng=rng))
    return Workload(
        x.shape,
        lambda: fd.Mask.from_array(byte_mask, P).apply(x, out=out),
        lambda: x * byte_mask * SCALE,
    )


def create_bernoulli(
    rng: Generator,
    size: int,
    *,
    create_p: Callable[[Shape], float | np.ndarray],
    order: Literal["C", "F"] = "C",
) -> Workload:
    shape = draw_matrix_shape(rng, size)
    p, out = create_p(shape), np.empty(shape, bool, order)
    uniforms = np.empty_like(out, "float32")
    return Workload(
        shape,
        lambda: fd.bernoulli(p, shape, rng=rng, out=out),
        lambda: np.less(rng.random(dtype="float32", out=uniforms), p, out=out),
    )


def create_layer_step(rng: Generator, size: int) -> Workload:
    x = draw_matrix(rng, size)
    out = np.empty_like(x)
    layer = fd.Dropout(P, rng=rng)

    def run_baseline() -> object:
        byte_mask = rng.random(x.shape, dtype="float32") >= P
        return x * byte_mask * SCALE, x * byte_mask * SCALE

    return Workload(x.shape, lambda: (layer(x, out=out), layer.backward(x, out=out)), run_baseline)


def create_predict(rng: Generator, size: int) -> Workload:
    """The model applies dropout and returns the first row."""
    x = draw_matrix(rng, size)
    out = np.empty_like(x)
    layer = fd.Dropout(P)
    apply_dropout = create_baseline(rng, x)

    def run_baseline() -> object:
        samples = np.array([apply_dropout()[0].copy() for _ in range(SAMPLE_COUNT)])
        return samples.mean(axis=0), samples.var(axis=0)

    return Workload(
        x.shape,
        lambda: fd.predict(lambda x: layer(x, out=out)[0], x, samples=SAMPLE_COUNT, rng=rng),
        run_baseline,
    )


def create_prediction_from_samples(rng: Generator, size: int) -> Workload:
    """`size` counts the elements of all samples together."""
    shape = SAMPLE_COUNT, *draw_matrix_shape(rng, max(2, size // SAMPLE_COUNT))
    samples = create_input(shape)
    return Workload(
        shape,
        lambda: fd.Prediction.from_samples(samples),
        lambda: (samples.mean(axis=0), samples.var(axis=0)),
    )


def define_forward_case(name: str, max_ratio: float | None, **options: object) -> Case:
    bounds = (Bound(max_ratio),) if max_ratio else ()
    return Case(name, partial(create_forward, **options), bounds)


CASES = [
    Case("p = 0.1", create_forward, (Bound(2.35, 2**16, 2**18, "aesni-avx2"), Bound(1.7))),
    define_forward_case("p = 0.5", 1.3, p=0.5),
    Case("random p", create_forward_with_random_p, (Bound(1.7),)),
    Case("no stored mask", create_forward_without_mask, (Bound(1.7),)),
    Case("backward", create_backward, (Bound(1.3, 2**16, 2**18, "aesni-avx2"), Bound(1.2))),
    define_forward_case("classic mode", 1.7, mode="classic"),
    define_forward_case("alpha mode", 2, mode="alpha"),
    define_forward_case("float16", 1.7, dtype="float16"),
    define_forward_case("bfloat16", 1.7, dtype=ml_dtypes.bfloat16),
    define_forward_case("float64", 2.4, dtype="float64"),
    define_forward_case(
        "channel dropout, NCHW", 1.5, draw_shape=draw_image_shape, shared_axes=(2, 3)
    ),
    define_forward_case("shared middle axis", 2, draw_shape=draw_sequence_shape, shared_axes=(1,)),
    define_forward_case(
        "shared last axis", 3, draw_shape=draw_narrow_matrix_shape, shared_axes=(1,)
    ),
    define_forward_case("Fortran order, 2-D", 4, convert_layout=np.asfortranarray),
    define_forward_case(
        "Fortran order, 3-D", 4, draw_shape=draw_sequence_shape, convert_layout=np.asfortranarray
    ),
    define_forward_case(
        "channels-last", 4, draw_shape=draw_image_shape, convert_layout=convert_to_channels_last
    ),
    define_forward_case(
        "channel dropout, channels-last",
        3,
        draw_shape=draw_image_shape,
        convert_layout=convert_to_channels_last,
        shared_axes=(2, 3),
    ),
    define_forward_case("stride of two elements", None, convert_layout=convert_to_strided),
    define_forward_case("swapped byte order", None, convert_layout=convert_to_swapped_bytes),
    Case("bias + ReLU", create_bias_relu, (Bound(2.5),)),
    Case("residual", create_residual, (Bound(2.5),)),
    Case("mask window, 1000 columns", create_column_range, (Bound(3),)),
    Case("mask window, shard of the last axis", create_last_axis_shard),
    Case("mask window, one column", create_single_column, sizes=list_sizes_up_to(2**22)),
    Case("np.asarray(mask)", create_mask_to_array, (Bound(1.5),)),
    Case("Mask.from_array, then apply", create_mask_from_array, (Bound(2),)),
    Case("bernoulli, scalar p", partial(create_bernoulli, create_p=lambda _: P), (Bound(1.5),)),
    Case("bernoulli, p per element", partial(create_bernoulli, create_p=create_probabilities)),
    Case(
        "bernoulli, p per element, Fortran order",
        partial(
            create_bernoulli,
            create_p=lambda shape: np.asfortranarray(create_probabilities(shape)),
            order="F",
        ),
    ),
    Case(
        "bernoulli, p per column",
        partial(create_bernoulli, create_p=lambda shape: create_probabilities(shape[1:])),
    ),
    Case("layer, forward + backward", create_layer_step, (Bound(3),)),
    Case(f"predict, {SAMPLE_COUNT} samples", create_predict, sizes=list_sizes_up_to(2**20)),
    Case("Prediction.from_samples", create_prediction_from_samples, sizes=list_sizes_up_to(2**22)),
]
