"""A sharded array gets the mask of the whole array, and each device generates only its shard."""

import re
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_normal
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_helpers import (
    KEY,
    X,
    assert_bitwise_equal,
    builtin_bernoulli,
    compute_numpy_dropout,
    compute_reference_mask,
    create_mesh,
    eager_and_jit,
)
from numpy.testing import assert_array_equal

from fastdrop.jax import bernoulli, dropout

pytestmark = pytest.mark.raw_memory

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"

on_both_mesh_types = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
on_each_spec = pytest.mark.parametrize(
    "spec",
    [PartitionSpec("a", "b"), PartitionSpec(None, ("b", "a")), PartitionSpec("b")],
    ids=["both_axes", "last_axis", "partly_replicated"],
)


def shard_array(array, mesh, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


def run_without_communication(function, mesh, key, x):
    """Return `function(key, x)`, after checking that its program handles only shards of `x`."""
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(key, x).compile()
        results = compiled(key, x)
    program = compiled.as_text()
    assert not re.search(COLLECTIVES, program)
    buffer_sizes = [
        np.prod(list(map(int, shape.split(","))))
        for shape in re.findall(r"\w\[([\d,]+)\]", program)
    ]
    assert max(buffer_sizes) == x.addressable_data(0).size
    assert all(result.sharding.is_equivalent_to(x.sharding, x.ndim) for result in results)
    return results


def compute_output_and_gradient(key, x, **options):
    y, pullback = jax.vjp(partial(dropout, key, **options), x)
    return y, pullback(x)[0]


@on_both_mesh_types
@on_each_spec
@pytest.mark.parametrize("shared_axes", [(), 0], ids=["unshared", "shared"])
def test_dropout_on_shards_equals_numpy(axis_type, spec, shared_axes):
    mesh, options = create_mesh(axis_type), dict(p=0.3, shared_axes=shared_axes)
    function = partial(compute_output_and_gradient, **options)
    for result in run_without_communication(function, mesh, KEY, shard_array(X, mesh, spec)):
        assert_bitwise_equal(result, compute_numpy_dropout(KEY, X, **options))


@on_both_mesh_types
@on_each_spec
@pytest.mark.parametrize("row_length", [100, 1200], ids=["key_batch", "job_per_key"])
def test_dropout_under_vmap_on_shards_equals_numpy(axis_type, spec, row_length):
    mesh, keys, x = create_mesh(axis_type), jax.random.split(KEY, 8), make_normal((8, row_length))
    expected = [compute_numpy_dropout(key, row) for key, row in zip(keys, x, strict=True)]
    keys, x = shard_array(keys, mesh, PartitionSpec(spec[0])), shard_array(x, mesh, spec)
    for result in run_without_communication(jax.vmap(compute_output_and_gradient), mesh, keys, x):
        assert_bitwise_equal(result, expected)


@on_both_mesh_types
def test_dropout_under_vmap_with_one_key_on_shards_equals_numpy(axis_type):
    mesh = create_mesh(axis_type)
    function = jax.vmap(compute_output_and_gradient, (None, 0))
    x = shard_array(X, mesh, PartitionSpec("a", "b"))
    for result in run_without_communication(function, mesh, KEY, x):
        assert_bitwise_equal(result, compute_numpy_dropout(KEY, X, shared_axes=0))


@on_both_mesh_types
def test_dropout_under_vmap_with_one_input_shards_like_keys(axis_type):
    mesh, keys = create_mesh(axis_type), jax.random.split(KEY, 8)
    expected = [compute_numpy_dropout(key, X[0]) for key in keys]
    keys = shard_array(keys, mesh, PartitionSpec("a"))
    with jax.set_mesh(mesh):
        samples = jax.jit(jax.vmap(dropout, (0, None)))(keys, X[0])
    assert_bitwise_equal(samples, expected)
    assert samples.addressable_data(0).shape == (4, 300)


@on_both_mesh_types
@on_each_spec
@pytest.mark.parametrize("p_shape", [(), (300,), (8, 1)], ids=str)
def test_bernoulli_on_shards_equals_reference(axis_type, spec, p_shape):
    mesh, p = create_mesh(axis_type), np.random.default_rng(0).random(p_shape, "float32")

    def apply_mask(key, x):
        """Flax's NNX passes `out_sharding` in this way."""
        return [jnp.where(bernoulli(key, p, x.shape, out_sharding=jax.typeof(x).sharding), x, 0)]

    (y,) = run_without_communication(apply_mask, mesh, KEY, shard_array(X, mesh, spec))
    assert_array_equal(y != 0, compute_reference_mask(KEY, p, X.shape))


@pytest.mark.parametrize("shape", [(6, 35), (3, 5), (1, 130), (5, 2, 7)], ids=str)
@pytest.mark.parametrize(
    "spec", [PartitionSpec(("a", "b")), PartitionSpec("b", "a")], ids=["one_axis", "two_axes"]
)
def test_dropout_on_uneven_shards_equals_numpy(shape, spec):
    x, sharding = make_normal(shape), NamedSharding(create_mesh(AxisType.Auto), spec)

    @jax.jit
    def apply_constrained(key, x):
        x = jax.lax.with_sharding_constraint(x, sharding)
        y = dropout(key, x) + jnp.where(bernoulli(key, 0.5, shape), x, 0)
        return jax.lax.with_sharding_constraint(y, sharding).ravel()

    expected = compute_numpy_dropout(KEY, x) + compute_numpy_dropout(KEY, x, mode="unscaled")
    assert_bitwise_equal(apply_constrained(KEY, x), expected.ravel())


@on_both_mesh_types
def test_dropout_without_mesh_context_keeps_sharding(axis_type):
    mesh = create_mesh(axis_type)
    x = shard_array(X, mesh, PartitionSpec("a", "b"))
    y = dropout(shard_array(KEY, mesh, PartitionSpec()), x)
    assert_bitwise_equal(y, compute_numpy_dropout(KEY, X))
    assert y.sharding.is_equivalent_to(x.sharding, x.ndim)


@eager_and_jit
@pytest.mark.parametrize(
    "spec", [PartitionSpec(), PartitionSpec("a"), PartitionSpec("a", "b")], ids=str
)
@pytest.mark.parametrize("is_named", [False, True])
def test_bernoulli_out_sharding_equals_builtin(wrap, spec, is_named):
    mesh = create_mesh(AxisType.Explicit)
    out_sharding = NamedSharding(mesh, spec) if is_named else spec
    options = dict(p=0.3, shape=X.shape, out_sharding=out_sharding)
    key = shard_array(KEY, mesh, PartitionSpec())
    with nullcontext() if is_named else jax.set_mesh(mesh):
        mask = wrap(partial(bernoulli, **options))(key)
        builtin_mask = wrap(partial(builtin_bernoulli, **options))(key)
    assert_array_equal(mask, compute_reference_mask(KEY, 0.3, X.shape))
    assert mask.sharding.is_equivalent_to(builtin_mask.sharding, 2)


def test_bernoulli_unsharded_program_omits_builtin_sampler():
    options = dict(p=0.3, shape=X.shape, out_sharding=jax.typeof(X).sharding)
    assert_array_equal(bernoulli(KEY, **options), compute_reference_mask(KEY, 0.3, X.shape))
    for sample in (bernoulli, builtin_bernoulli):
        program = jax.jit(partial(sample, **options)).lower(KEY).compile().as_text()
        has_threefry = "xor(" in program
        assert has_threefry == (sample is builtin_bernoulli)


@on_both_mesh_types
@pytest.mark.parametrize("has_key_per_shard", [False, True])
@pytest.mark.parametrize("manual_axes", [{"a"}, {"a", "b"}], ids=["partly_manual", "manual"])
def test_dropout_under_shard_map_masks_each_block(axis_type, has_key_per_shard, manual_axes):
    mesh, block_spec = create_mesh(axis_type), PartitionSpec("a")

    @partial(
        jax.shard_map,
        in_specs=(PartitionSpec(), block_spec),
        out_specs=block_spec,
        axis_names=manual_axes,
    )
    def apply_to_block(key, x):
        key = jax.random.fold_in(key, jax.lax.axis_index("a")) if has_key_per_shard else key
        return dropout(key, x) + jnp.where(bernoulli(key, 0.5, x.shape), 2 * x, 0)

    keys = [jax.random.fold_in(KEY, index) if has_key_per_shard else KEY for index in range(2)]
    expected = 2 * np.concatenate(list(map(compute_numpy_dropout, keys, np.split(X, 2))))
    x = shard_array(X, mesh, block_spec if "b" in manual_axes else PartitionSpec("a", "b"))
    with jax.set_mesh(mesh):
        y, pullback = jax.vjp(jax.jit(partial(apply_to_block, KEY)), x)
        (x_grad,) = pullback(x)
    assert_bitwise_equal(y, expected)
    assert_bitwise_equal(x_grad, expected)


def test_dropout_under_shard_map_sums_gradient_of_replicated_input():
    mesh, keys = create_mesh(AxisType.Auto), jax.random.split(KEY, 2)
    sample = jax.shard_map(
        lambda keys, x: dropout(keys[0], x),
        mesh=mesh,
        in_specs=(PartitionSpec("a"), PartitionSpec()),
        out_specs=PartitionSpec("a"),
    )
    expected = sum(compute_numpy_dropout(key, np.ones_like(X)) for key in keys)
    assert_bitwise_equal(jax.jit(jax.grad(lambda x: sample(keys, x).sum()))(X), expected)
