"""Sweep cases for JAX, under `jit`. XLA uses every core, so fastdrop does too."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from numpy.random import Generator
from timing import Call

import fastdrop.jax

from .case import SAMPLE_COUNT, SCALE, Bound, Case, P, Workload
from .shapes import (
    create_input,
    create_probabilities,
    draw_matrix,
    draw_matrix_shape,
    prepend_batch_axis,
)

type KeyedFunction = Callable[[jax.Array, jax.Array], object]

DEVICE_COUNT = 2
ELEMENTS_PER_KEY = 200
SIZES = (16, 2**14, 2**18, 2**20, 2**22)  # Fewer than the default, as each size is compiled.

jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)


def apply_fastdrop_dropout(key: jax.Array, x: jax.Array) -> jax.Array:
    return fastdrop.jax.dropout(key, x, P)


def apply_builtin_dropout(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - P, x.shape), x * SCALE, 0)


def multiply(key: jax.Array, x: jax.Array) -> jax.Array:
    return x * 2


def bind_jit(function: KeyedFunction, key: jax.Array, x: jax.Array) -> Call:
    # keep_unused makes `multiply` pay for passing the key too.
    compiled = jax.jit(function, keep_unused=True)
    return lambda: jax.block_until_ready(compiled(key, x))


def create_dropout_workload(
    key: jax.Array,
    x: jax.Array,
    transform: Callable[[KeyedFunction], KeyedFunction] = lambda function: function,
) -> Workload:
    return Workload(
        x.shape,
        bind_jit(transform(apply_fastdrop_dropout), key, x),
        bind_jit(transform(apply_builtin_dropout), key, x),
        bind_jit(transform(multiply), key, x),
    )


def create_dropout(rng: Generator, size: int) -> Workload:
    return create_dropout_workload(jax.random.key(0), jnp.asarray(draw_matrix(rng, size)))


def create_vmap_over_keys(rng: Generator, size: int) -> Workload:
    x = jnp.asarray(create_input(prepend_batch_axis(size, ELEMENTS_PER_KEY)))
    return create_dropout_workload(jax.random.split(jax.random.key(0), len(x)), x, jax.vmap)


def create_sharded_dropout(rng: Generator, size: int, *, axis: int) -> Workload:
    shape = list(draw_matrix_shape(rng, size))
    shape[axis] += -shape[axis] % DEVICE_COUNT  # Rounds up to a multiple.
    mesh = jax.make_mesh((DEVICE_COUNT,), ("devices",), (jax.sharding.AxisType.Auto,))
    partition = PartitionSpec("devices", None) if axis == 0 else PartitionSpec(None, "devices")
    x = jax.device_put(create_input(tuple(shape)), NamedSharding(mesh, partition))
    key = jax.device_put(jax.random.key(0), NamedSharding(mesh, PartitionSpec()))
    return create_dropout_workload(key, x)


def create_bernoulli(rng: Generator, size: int) -> Workload:
    key = jax.random.key(0)
    p = jnp.asarray(create_probabilities(draw_matrix_shape(rng, size)))
    # A new function object, so that `jit` does not reuse the trace from before enable().
    call = bind_jit(lambda key, p: jax.random.bernoulli(key, p), key, p)
    return Workload(p.shape, call, reference=bind_jit(multiply, key, p))


def create_predict(rng: Generator, size: int) -> Workload:
    """The baseline is a loop over samples. The reference is the same loop without dropout."""
    key = jax.random.key(0)
    x = jnp.asarray(draw_matrix(rng, size))
    weights = jnp.asarray(create_input((x.shape[1], 10)))

    def create_model(apply_dropout: KeyedFunction) -> KeyedFunction:
        return jax.jit(lambda key, x: apply_dropout(key, x) @ weights)

    def run_loop(model: KeyedFunction) -> object:
        samples = jnp.stack([model(subkey, x) for subkey in jax.random.split(key, SAMPLE_COUNT)])
        return jax.block_until_ready((samples.mean(axis=0), samples.var(axis=0)))

    model = create_model(apply_fastdrop_dropout)
    return Workload(
        x.shape,
        lambda: fastdrop.jax.predict(model, x, key=key, samples=SAMPLE_COUNT),
        partial(run_loop, model),
        partial(run_loop, create_model(lambda key, x: x)),
    )


define_case = partial(Case, sizes=SIZES, is_multithreaded=True)

CASES = [
    define_case("jax dropout", create_dropout, (Bound(2),)),
    define_case("jax dropout, vmap over keys", create_vmap_over_keys, (Bound(3, 2**17),)),
    define_case("jax dropout, sharded on axis 0", partial(create_sharded_dropout, axis=0)),
    define_case("jax dropout, sharded on axis 1", partial(create_sharded_dropout, axis=1)),
    define_case("jax predict", create_predict, sizes=SIZES[:-1]),
    define_case("jax.random.bernoulli(array) after enable()", create_bernoulli, needs_enable=True),
]
