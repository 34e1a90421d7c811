"""Sweep cases for PyTorch. Dropout and attention are timed forward plus backward."""

from collections.abc import Callable
from functools import cache, partial
from math import isqrt

import torch
from numpy.random import Generator
from timing import Call
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

import fastdrop.torch

from .case import SAMPLE_COUNT, Bound, Case, P, Workload, list_sizes_up_to
from .shapes import (
    create_probabilities,
    draw_log_uniform,
    draw_matrix,
    draw_matrix_shape,
    prepend_batch_axis,
)

type Expression = Callable[..., Tensor]

COMPILED_SIZES = (2**20,)  # Each size takes seconds to compile.
PREDICT_SIZES = (1000, 2**14, 2**18)

torch.set_num_threads(1)

fastdrop_dropout = partial(fastdrop.torch.dropout, p=P)
builtin_dropout = partial(F.dropout, p=P)


def draw_tensor(rng: Generator, size: int) -> Tensor:
    return torch.from_numpy(draw_matrix(rng, size))


def bind_forward_backward(expression: Expression, *inputs: Tensor) -> Call:
    for tensor in inputs:
        tensor.requires_grad_()
    grad = torch.ones_like(expression(*inputs))
    return lambda: torch.autograd.grad(expression(*inputs), inputs, grad)


def create_expression_workload(
    inputs: list[Tensor],
    *,
    call: Expression,
    baseline: Expression | None,
    reference: Expression,
    compiled: bool = False,
    detail: str = "",
) -> Workload:
    def bind(expression: Expression) -> Call:
        if compiled:
            expression = torch.compile(expression, dynamic=False)
        return bind_forward_backward(expression, *inputs)

    if compiled:
        torch.compiler.reset()  # Earlier cases would count toward the recompilation limit.
    shape = tuple(inputs[0].shape)
    return Workload(shape, bind(call), baseline and bind(baseline), bind(reference), detail)


def create_dropout(
    rng: Generator,
    size: int,
    *,
    call: Expression = fastdrop_dropout,
    baseline: Expression | None = builtin_dropout,
    compiled: bool = False,
) -> Workload:
    inputs = [draw_tensor(rng, size)]
    return create_expression_workload(
        inputs, call=call, baseline=baseline, reference=lambda x: x * 2, compiled=compiled
    )


def create_bias_relu(rng: Generator, size: int) -> Workload:
    x = draw_tensor(rng, size)
    return create_expression_workload(
        [x, x[0].clone()],
        call=lambda x, bias: fastdrop_dropout(x, bias=bias, relu=True),
        baseline=lambda x, bias: builtin_dropout(F.relu(x + bias)),
        reference=lambda x, bias: F.relu(x + bias),
    )


def create_bias_residual(rng: Generator, size: int) -> Workload:
    x = draw_tensor(rng, size)
    return create_expression_workload(
        [x, x[0].clone(), x.clone()],
        call=lambda x, bias, residual: fastdrop_dropout(x, bias=bias, residual=residual),
        baseline=lambda x, bias, residual: residual + builtin_dropout(x + bias),
        reference=lambda x, bias, residual: residual + (x + bias),
    )


def create_compiled_layer_norm(rng: Generator, size: int) -> Workload:
    x = draw_tensor(rng, size)
    normalize = partial(F.layer_norm, normalized_shape=x.shape[1:])
    return create_expression_workload(
        [x, x.clone()],
        call=lambda x, residual: normalize(residual + fastdrop_dropout(x)),
        baseline=lambda x, residual: normalize(residual + builtin_dropout(x)),
        reference=lambda x, residual: normalize(residual + x),
        compiled=True,
    )


@cache
def get_device_mesh() -> DeviceMesh:
    """Return a mesh of two ranks. This process is rank 1, and nothing is communicated."""
    torch.distributed.init_process_group("fake", rank=1, world_size=2)
    return init_device_mesh("cpu", (2,))


def create_sharded_dropout(rng: Generator, size: int, *, axis: int) -> Workload:
    """`size` counts the local shard. The reference is dropout on a plain tensor of its shape."""
    shard = draw_tensor(rng, size)
    x = DTensor.from_local(shard.clone(), get_device_mesh(), [Shard(axis)])
    return Workload(
        tuple(shard.shape),
        bind_forward_backward(fastdrop_dropout, x),
        reference=bind_forward_backward(fastdrop_dropout, shard),
    )


def create_attention(rng: Generator, size: int) -> Workload:
    """`size` counts the attention weights."""
    head_count = draw_log_uniform(rng, 1, min(32, size))
    is_causal = bool(rng.integers(2))
    shape = 1, head_count, isqrt(size // head_count), int(rng.choice([32, 64]))
    builtin_attention = partial(F.scaled_dot_product_attention, is_causal=is_causal)
    return create_expression_workload(
        [torch.randn(shape) for _ in range(3)],
        call=partial(fastdrop.torch.scaled_dot_product_attention, dropout_p=P, is_causal=is_causal),
        baseline=partial(builtin_attention, dropout_p=P),
        reference=builtin_attention,
        detail="causal" if is_causal else "",
    )


def create_bernoulli(rng: Generator, size: int, *, draw: Expression) -> Workload:
    p = torch.from_numpy(create_probabilities(draw_matrix_shape(rng, size)))
    return Workload(tuple(p.shape), lambda: draw(p), reference=lambda: p * 2)


def create_prediction(
    rng: Generator, size: int, *, predict: Callable[[nn.Module, Tensor], object]
) -> Workload:
    """The baseline is a loop over samples. The reference is the same loop without dropout."""
    x = torch.randn(prepend_batch_axis(size, draw_log_uniform(rng, 128, 256)))
    width = x.shape[1]
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(P), nn.Linear(width, 10))

    @torch.no_grad()
    def run_loop(*, training: bool) -> object:
        model.train(training)
        return torch.var_mean(torch.stack([model(x) for _ in range(SAMPLE_COUNT)]), dim=0)

    return Workload(
        tuple(x.shape),
        lambda: predict(model, x),
        partial(run_loop, training=True),
        partial(run_loop, training=False),
    )


def define_prediction_case(name: str, predict: Callable[..., object]) -> Case:
    # The bound is for passes of 2 ms or more, which start at about 256K elements.
    bounds = (Bound(1.2, relative_to_baseline=True),)
    create_workload = partial(create_prediction, predict=partial(predict, samples=SAMPLE_COUNT))
    return Case(name, create_workload, bounds, PREDICT_SIZES)


def define_bernoulli_case(name: str, draw: Expression) -> Case:
    bounds = (Bound(1 / 8, 2**20, relative_to_baseline=True),)
    create_workload = partial(create_bernoulli, draw=draw)
    return Case(name, create_workload, bounds, list_sizes_up_to(2**22), needs_enable=True)


SMALL_TENSOR_BOUND = Bound(1.45, 16, 2**14)
DROPOUT_SIZES = list_sizes_up_to(2**22)
GENERATOR = torch.Generator()

CASES = [
    Case("torch dropout", create_dropout, (SMALL_TENSOR_BOUND, Bound(1.4)), DROPOUT_SIZES),
    Case(
        "torch dropout, key=",
        partial(create_dropout, call=partial(fastdrop_dropout, key=7)),
        (SMALL_TENSOR_BOUND, Bound(1.4)),
        DROPOUT_SIZES,
    ),
    Case("torch dropout, bias + ReLU", create_bias_relu, (Bound(0.9, 2**20),), DROPOUT_SIZES),
    Case(
        "torch dropout, bias + residual", create_bias_residual, (Bound(1.1, 2**20),), DROPOUT_SIZES
    ),
    Case(
        "torch dropout, Inductor",
        partial(create_dropout, compiled=True),
        (Bound(1.5, 2**20),),
        COMPILED_SIZES,
    ),
    Case(
        "torch dropout + layer_norm, Inductor",
        create_compiled_layer_norm,
        (Bound(1.7, 2**20),),
        COMPILED_SIZES,
    ),
    *(
        Case(
            f"torch dropout, DTensor sharded on axis {axis}",
            partial(create_sharded_dropout, axis=axis),
            (Bound(1.3, 2**20),),
            DROPOUT_SIZES,
        )
        for axis in (0, 1)
    ),
    Case("torch attention", create_attention, (Bound(1.5),), DROPOUT_SIZES),
    define_prediction_case("torch predict", fastdrop.torch.predict),
    define_prediction_case(
        "torch predict, vectorize=True", partial(fastdrop.torch.predict, vectorize=True)
    ),
    define_prediction_case(
        "torch predict_batches",
        lambda model, x, **options: fastdrop.torch.predict_batches(model, x.chunk(2), **options),
    ),
    define_prediction_case(
        "torch sample", lambda model, x, **options: fastdrop.torch.sample(model, x, **options)
    ),
    Case(
        "torch find_stochastic_modules",
        partial(
            create_prediction,
            predict=lambda model, x: fastdrop.torch.find_stochastic_modules(model, x),
        ),
        sizes=PREDICT_SIZES,
    ),
    Case(
        "torch F.dropout after enable()",
        partial(create_dropout, call=builtin_dropout, baseline=None),
        (SMALL_TENSOR_BOUND, Bound(1.5)),
        DROPOUT_SIZES,
        needs_enable=True,
    ),
    Case(
        "torch F.dropout after enable(), Inductor",
        partial(create_dropout, call=builtin_dropout, baseline=None, compiled=True),
        (Bound(1.5, 2**20),),
        COMPILED_SIZES,
        needs_enable=True,
    ),
    define_bernoulli_case("torch.bernoulli(tensor) after enable()", torch.bernoulli),
    define_bernoulli_case(
        "torch bernoulli_(tensor) after enable()", lambda p: torch.empty_like(p).bernoulli_(p)
    ),
    define_bernoulli_case(
        "torch bernoulli_(scalar, generator=) after enable()",
        lambda p: torch.empty_like(p).bernoulli_(P, generator=GENERATOR),
    ),
]
