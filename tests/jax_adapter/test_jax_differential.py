"""Programs that run with JAX's built-in sampler also run after `enable()`, with fastdrop's mask."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run_script
from jax.experimental import checkify, serialize_executable
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_helpers import (
    KEY,
    builtin_bernoulli,
    compute_reference_mask,
    create_mesh,
    eager_and_jit,
)
from numpy.testing import assert_array_equal

import fastdrop.jax

SHAPE = (8, 128)


@pytest.fixture
def compute_expected(sampler):
    """Return the function that defines the mask of the sampler under test."""
    compute_mask = builtin_bernoulli if sampler == "builtin" else compute_reference_mask
    return lambda key, p=0.3, shape=SHAPE: np.asarray(compute_mask(key, p, shape))


def test_is_enabled_follows_enable(request):
    assert not fastdrop.jax.is_enabled()
    request.getfixturevalue("enabled")
    assert fastdrop.jax.is_enabled()


def sample_mask(key):
    return jax.random.bernoulli(key, 0.3, SHAPE)


def apply_mask(key, x):
    return jnp.where(sample_mask(key), x, 0)


def differentiate_mask(function):
    """Return the mask that the gradient of `function(x)` reveals."""
    return jax.grad(lambda x: function(x).sum())(jnp.ones(SHAPE)) != 0


def run_custom_vjp(key):
    identity = jax.custom_vjp(lambda key, x: x)
    identity.defvjp(lambda key, x: (x, key), lambda key, grad: (None, apply_mask(key, grad)))
    return differentiate_mask(partial(identity, key))


def run_custom_jvp(key):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvps(lambda tangent, output, x: apply_mask(key, tangent))
    return differentiate_mask(identity)


def run_while_loop(key):
    def update_state(state):
        return False, sample_mask(key)

    return jax.lax.while_loop(lambda state: state[0], update_state, (True, np.zeros(SHAPE, bool)))[
        1
    ]


def run_checkify(key):
    error, mask = checkify.checkify(lambda key: sample_mask(key), checkify.all_checks)(key)
    error.throw()
    return mask


def run_ahead_of_time(key):
    compiled = jax.jit(lambda key: sample_mask(key)).lower(key).compile()
    serialized = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(
        *serialized, execution_devices=jax.devices()[:1]
    )
    return loaded(key)


def run_at_compile_time(key):
    @jax.jit
    def get_constant():
        with jax.ensure_compile_time_eval():
            return np.asarray(sample_mask(key))

    return get_constant()


def run_with_ref(key):
    mask_ref = jax.new_ref(jnp.zeros(SHAPE, bool))
    jax.jit(lambda mask_ref: mask_ref.set(sample_mask(key)))(mask_ref)
    return mask_ref[...]


def run_jaxpr(key):
    jaxpr = jax.make_jaxpr(lambda key: sample_mask(key))(key)
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, key)[0]


def run_shard_map(key):
    mesh, spec = create_mesh(AxisType.Auto), PartitionSpec()
    return jax.shard_map(sample_mask, mesh=mesh, in_specs=spec, out_specs=spec)(key)


def run_vmap_over_mesh_axis(key):
    with jax.set_mesh(create_mesh(AxisType.Auto)):
        sample_masks = jax.vmap(lambda key: sample_mask(key), spmd_axis_name="a")
        return jax.jit(sample_masks)(jnp.stack([key, key]))[1]


PROGRAMS = {
    "custom_vjp": run_custom_vjp,
    "custom_jvp": run_custom_jvp,
    "remat": lambda key: differentiate_mask(jax.checkpoint(lambda x: apply_mask(key, x) * x)),
    "linear_transpose": lambda key: (
        jax.linear_transpose(partial(apply_mask, key), jnp.ones(SHAPE))(jnp.ones(SHAPE))[0] != 0
    ),
    "grad_of_p": lambda key: differentiate_mask(
        lambda x: x * jax.random.bernoulli(key, 0.3 * x[0, 0] ** 0, SHAPE)
    ),
    "scan": lambda key: jax.lax.map(lambda key: sample_mask(key), key[None])[0],
    "while_loop": run_while_loop,
    "batched_cond": lambda key: jax.vmap(
        lambda flag: jax.lax.cond(flag, lambda: sample_mask(key), lambda: np.zeros(SHAPE, bool))
    )(jnp.array([True, False]))[0],
    "pmap": lambda key: jax.pmap(lambda key: sample_mask(key))(jnp.stack([key] * 4))[3],
    "shard_map": run_shard_map,
    "spmd_axis_name": run_vmap_over_mesh_axis,
    "checkify": run_checkify,
    "ahead_of_time": run_ahead_of_time,
    "compile_time_eval": run_at_compile_time,
    "ref": run_with_ref,
    "eval_jaxpr": run_jaxpr,
    "static_arguments": lambda key: jax.jit(jax.random.bernoulli, static_argnums=(1, 2))(
        key, 0.3, SHAPE
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_bernoulli_in_program_gives_expected_mask(name, compute_expected):
    assert_array_equal(PROGRAMS[name](KEY), compute_expected(KEY), strict=True)


CONTEXTS = {
    "x64": partial(jax.enable_x64, True),
    "disable_jit": jax.disable_jit,
    "debug_nans": partial(jax.debug_nans, True),
    "enable_checks": partial(jax.enable_checks, True),
    "checking_leaks": jax.checking_leaks,
    "strict_promotion": partial(jax.numpy_dtype_promotion, "strict"),
    "no_rank_promotion": partial(jax.numpy_rank_promotion, "raise"),
    "other_device": lambda: jax.default_device(jax.devices()[2]),
    "explicit_mesh": lambda: jax.set_mesh(create_mesh(AxisType.Explicit)),
}


@eager_and_jit
@pytest.mark.parametrize("name", CONTEXTS)
def test_bernoulli_in_context_gives_expected_mask(name, wrap, compute_expected):
    with CONTEXTS[name]():
        assert_array_equal(wrap(lambda key: sample_mask(key))(KEY), compute_expected(KEY))


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"]
)
def test_bernoulli_accepts_narrow_p_under_strict_promotion(dtype, compute_expected):
    p = jnp.asarray(0.3, dtype)
    with jax.numpy_dtype_promotion("strict"):
        mask = jax.random.bernoulli(KEY, p, SHAPE)
    assert_array_equal(mask, compute_expected(KEY, p))


@pytest.mark.parametrize(
    "implementation",
    ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"],
)
def test_bernoulli_accepts_each_prng_implementation(implementation, compute_expected):
    key = jax.random.split(jax.random.key(2**31 - 5, impl=implementation))[1]
    assert_array_equal(sample_mask(key), compute_expected(key))


def test_bernoulli_accepts_raw_keys(compute_expected):
    for key in (jax.random.key_data(KEY), np.asarray(jax.random.key_data(KEY))):
        assert_array_equal(sample_mask(key), compute_expected(KEY))


@pytest.mark.parametrize(
    "shape", [[8, 128], np.array(SHAPE), (jnp.int32(8), np.int8(16) * np.int64(8))], ids=repr
)
def test_bernoulli_accepts_shape_like(shape, compute_expected):
    assert_array_equal(jax.random.bernoulli(KEY, 0.3, shape), compute_expected(KEY))


@pytest.mark.usefixtures("sampler")
def test_bernoulli_high_mode_has_expected_mean():
    mean = jax.random.bernoulli(KEY, 0.3, (10_000,), mode="high").mean()
    assert mean == pytest.approx(0.3, abs=0.02)


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize(
    "arguments",
    [
        dict(p=1),
        dict(p=[0.5]),
        dict(p=0.5j),
        dict(p=np.int32(1)),
        dict(p=np.ones(3), shape=(4,)),
        dict(p=np.ones((2, 3)), shape=(3,)),
        dict(shape=(-1,)),
        dict(shape=(1.5,)),
        dict(mode="other"),
        dict(mode=["low"]),
        dict(key=None),
        dict(key=5),
        dict(key="key"),
        dict(key=np.zeros(3, "uint32")),
        dict(key=jax.random.split(KEY)),
        dict(out_sharding=PartitionSpec("a")),
        dict(unknown=1),
    ],
    ids=str,
)
def test_bernoulli_raises_builtin_error_type(arguments):
    arguments = {"key": KEY, **arguments}
    with pytest.raises((TypeError, ValueError)) as builtin_error:
        builtin_bernoulli(**arguments)
    with pytest.raises(builtin_error.type):
        jax.random.bernoulli(**arguments)


@eager_and_jit
@pytest.mark.usefixtures("sampler")
def test_bernoulli_consumes_key_once(wrap):
    with jax.debug_key_reuse(True):
        wrap(lambda key: sample_mask(key))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(lambda key: sample_mask(key) & sample_mask(key))(jax.random.key(0))


@eager_and_jit
def test_bernoulli_with_device_arguments_makes_no_transfer(wrap, compute_expected):
    p = jnp.float32(0.25)
    with jax.transfer_guard("disallow"):
        mask = wrap(lambda key, p: jax.random.bernoulli(key, p, SHAPE))(KEY, p)
    assert_array_equal(mask, compute_expected(KEY, p))


def create_pallas_call(**options):
    def run_kernel(key_ref, mask_ref):
        mask_ref[...] = sample_mask(jax.random.key(key_ref[0, 0])).astype(jnp.int32)

    return pl.pallas_call(run_kernel, jax.ShapeDtypeStruct(SHAPE, jnp.int32), **options)


def test_bernoulli_in_interpreted_pallas_kernel_gives_expected_mask(compute_expected):
    mask = create_pallas_call(interpret=True)(jnp.full(SHAPE, 5))
    assert_array_equal(mask, compute_expected(jax.random.key(5)))


@pytest.mark.usefixtures("sampler")
def test_bernoulli_in_pallas_kernel_lowers_for_tpu():
    traced = jax.jit(create_pallas_call()).trace(jnp.full(SHAPE, 5))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_bernoulli_under_vmap_keeps_explicit_sharding_of_keys(compute_expected):
    mesh, keys = create_mesh(AxisType.Explicit), jax.random.split(KEY, 4)
    expected = [compute_expected(key) for key in keys]
    with jax.set_mesh(mesh):
        masks = jax.jit(jax.vmap(lambda key: sample_mask(key)))(
            jax.device_put(keys, PartitionSpec("a"))
        )
    assert jax.typeof(masks).sharding.spec == PartitionSpec("a", None, None)
    assert_array_equal(masks, expected)


@pytest.mark.skipif(not hasattr(jax.config, "jax_partitioning"), reason="needs JAX 0.12")
def test_bernoulli_with_jax_partitioning_gives_expected_mask(compute_expected, request):
    request.addfinalizer(partial(jax.config.update, "jax_partitioning", False))
    jax.config.update("jax_partitioning", True)
    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        mask = jax.random.bernoulli(KEY, 0.3, SHAPE, out_sharding=PartitionSpec("a", "b"))
    assert_array_equal(mask, compute_expected(KEY))


@pytest.mark.usefixtures("sampler")
def test_bernoulli_lowers_for_abstract_mesh():
    sharding = NamedSharding(create_mesh(AxisType.Auto).abstract_mesh, PartitionSpec("a", "b"))
    x = jax.ShapeDtypeStruct(SHAPE, jnp.float32, sharding=sharding)
    traced = jax.jit(lambda x: apply_mask(jax.random.key(0), x)).trace(x)
    assert "num_partitions = 4" in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_bernoulli_accepts_operands_on_different_meshes(compute_expected):
    flat_mesh = jax.make_mesh((4,), ("c",), axis_types=(AxisType.Auto,))
    x = jax.device_put(np.ones(SHAPE), NamedSharding(flat_mesh, PartitionSpec("c")))
    sharding = NamedSharding(create_mesh(AxisType.Auto), PartitionSpec("a", "b"))
    y = jax.jit(lambda x: apply_mask(KEY, x), out_shardings=sharding)(x)
    assert_array_equal(y, compute_expected(KEY))


@pytest.mark.slow
def test_sharded_program_hits_persistent_compilation_cache(tmp_path):
    script = """
        import jax, numpy as np, fastdrop.jax
        jax.config.update("jax_num_cpu_devices", 2)
        fastdrop.jax.enable()
        mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
        x = jax.device_put(np.ones(64), jax.NamedSharding(mesh, jax.P("a")))
        print(jax.jit(lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))(x))
    """
    run = partial(
        run_script,
        script,
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    first_output, first_entries = run(), set(tmp_path.iterdir())
    assert first_entries
    assert (run(), set(tmp_path.iterdir())) == (first_output, first_entries)
