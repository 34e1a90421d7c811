"""`fastdrop.jax.predict`, alone and on the models of Flax NNX, Equinox and Keras."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdrop as fd
import fastdrop.jax as fdj

KEY = jax.random.key(0)
X = jnp.asarray(np.random.default_rng(0).normal(3, 1, (4, 6)), jnp.float32)
ignore_library_warnings = pytest.mark.filterwarnings("ignore", "error:::fastdrop")


def apply_dropout(key, x):
    return fdj.dropout(key, x, 0.3)


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_predict_equals_loop_over_split_keys(key, dtype):
    x = X.astype(dtype)
    expected = np.stack([apply_dropout(sample_key, x) for sample_key in jax.random.split(key, 7)])
    prediction = fdj.predict(apply_dropout, x, key=key, samples=7, keep_samples=True)
    assert prediction.networks == 7
    assert prediction.samples.dtype == dtype
    assert_array_equal(prediction.samples, expected)
    assert_allclose(prediction.mean, expected.astype(float).mean(0))
    assert_allclose(prediction.var, expected.astype(float).var(0), atol=1e-12)


@pytest.mark.parametrize("average", ["arithmetic", "geometric"])
def test_predict_with_logits_equals_softmax_in_model(average):
    def compute_probabilities(key, x):
        return jax.nn.softmax(apply_dropout(key, x), axis=0)

    options = dict(key=KEY, class_axis=0, average=average)
    actual = fdj.predict(apply_dropout, X, logits=True, **options)
    expected = fdj.predict(compute_probabilities, X, **options)
    assert_allclose(actual.mean, expected.mean, atol=1e-6)
    assert_allclose(actual.mutual_information, expected.mutual_information, atol=1e-6)


def test_predict_keeps_pytree_structure():
    @jax.tree_util.register_dataclass
    @dataclass
    class Output:
        heads: list
        extras: dict

    def model(key, x):
        y = apply_dropout(key, x)
        return Output([y, y.sum()], {"negated": -y, "absent": None})

    result = fdj.predict(model, X, key=KEY)
    assert (type(result), result.extras["absent"]) == (Output, None)
    assert_allclose(result.extras["negated"].mean, -result.heads[0].mean)
    assert_allclose(result.heads[1].mean, result.heads[0].mean.sum(), rtol=1e-6)


def test_predict_shows_progress(capsys):
    fdj.predict(apply_dropout, X, key=KEY, progress=True)
    assert "20/20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "message", "model", "options"),
    [
        (ValueError, "All 20 samples are identical", lambda key, x: x / 3, {}),
        (ValueError, "derive its keys", lambda key, x: apply_dropout(KEY, x), {}),
        (ValueError, "samples is 0", apply_dropout, dict(samples=0)),
        (TypeError, "key is 0", apply_dropout, dict(key=0)),
        (ValueError, "single key", apply_dropout, dict(key=jax.random.split(KEY))),
        (TypeError, r"output\['z'\] has dtype complex", lambda key, x: {"z": x * 1j}, {}),
    ],
)
def test_predict_rejects_invalid_call(error, message, model, options):
    with pytest.raises(error, match=message):
        fdj.predict(model, X, **{"key": KEY} | options)


def assert_dropout_after_running_statistics(samples, expected):
    """Assert that each value is either dropped, or the inference output scaled by 2."""
    is_kept = samples != 0
    assert 0.4 < is_kept.mean() < 0.6
    assert len({mask.tobytes() for mask in is_kept}) == len(samples)
    assert_allclose(samples, is_kept * 2 * np.asarray(expected), rtol=1e-5)


@ignore_library_warnings
def test_predict_with_flax_nnx_recipe():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    network = nnx.Sequential(nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    network.eval()
    expected = network(X)
    graph, state = nnx.split(nnx.view(network, deterministic=False, use_running_average=True))

    @jax.jit
    def run_network(state, key, x):
        sampled = nnx.merge(graph, state, copy=True)
        nnx.reseed(sampled, default=key)
        return sampled(x)

    prediction = fdj.predict(
        lambda key, x: run_network(state, key, x), X, key=KEY, keep_samples=True
    )
    assert_dropout_after_running_statistics(prediction.samples, expected)
    assert_array_equal(network(X), expected)


@ignore_library_warnings
def test_predict_with_equinox_recipe():
    eqx = pytest.importorskip("equinox")
    network, state = eqx.nn.make_with_state(
        lambda: eqx.nn.Sequential([eqx.nn.BatchNorm(6, "batch", mode="batch"), eqx.nn.Dropout(0.5)])
    )()

    def run_network(network, key, x):
        run_row = lambda row, row_key: network(row, state, key=row_key)  # noqa: E731
        return jax.vmap(run_row, out_axes=(0, None), axis_name="batch")(x, jax.random.split(key, 4))

    _, state = run_network(network, KEY, 2 * X)
    network = eqx.nn.inference_mode(network)
    expected, _ = run_network(network, KEY, X)
    is_dropout = lambda node: isinstance(node, eqx.nn.Dropout)  # noqa: E731
    sampled = jax.tree.map(
        lambda node: eqx.nn.inference_mode(node, False) if is_dropout(node) else node,
        network,
        is_leaf=is_dropout,
    )
    prediction = fdj.predict(
        lambda key, x: run_network(sampled, key, x)[0], X, key=KEY, keep_samples=True
    )
    assert_dropout_after_running_statistics(prediction.samples, expected)


@ignore_library_warnings
def test_from_samples_with_keras_recipe():
    keras = pytest.importorskip("keras")
    norm = keras.layers.BatchNormalization()
    network = keras.Sequential([keras.Input((6,)), norm, keras.layers.Dropout(0.5, seed=0)])
    expected = network(X)
    norm.trainable = False
    samples = np.stack([keras.ops.convert_to_numpy(network(X, training=True)) for _ in range(20)])
    assert_dropout_after_running_statistics(samples, expected)
    assert_allclose(fd.Prediction.from_samples(samples).var, samples.var(0), rtol=1e-5)
    assert not norm.moving_mean.numpy().any()
