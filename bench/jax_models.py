"""Flax models for steps.py. Each `create_*_step` returns one training step with Adam."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array
from timing import Call

# The sizes of the Cora citation graph.
NODE_COUNT, EDGE_COUNT, FEATURE_COUNT, CLASS_COUNT = 2708, 13_264, 1433, 7


class GCN(nn.Module):
    """A graph convolutional network with two layers, and dropout on the input of each."""

    p: float

    @nn.compact
    def __call__(self, x: Array, source_nodes: Array, target_nodes: Array) -> Array:
        for width in (16, CLASS_COUNT):
            x = nn.Dense(width)(nn.Dropout(self.p, deterministic=False)(x))
            x = nn.relu(jax.ops.segment_sum(x[source_nodes], target_nodes, len(x)))
        return x


class Transformer(nn.Module):
    """Two pre-norm encoder layers, with dropout on attention weights and on residual branches."""

    p: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            attention = nn.MultiHeadAttention(
                num_heads=4, dropout_rate=self.p, broadcast_dropout=False, deterministic=False
            )
            x += nn.Dropout(self.p, deterministic=False)(attention(nn.LayerNorm()(x)))
            hidden = nn.relu(nn.Dense(512)(nn.LayerNorm()(x)))
            x += nn.Dropout(self.p, deterministic=False)(nn.Dense(128)(hidden))
        return x


def create_training_step(model: nn.Module, prng_implementation: str, *inputs: Array) -> Call:
    key, optimizer = jax.random.key(0, impl=prng_implementation), optax.adam(1e-4)
    parameters = model.init(key, *inputs)
    state = [parameters, optimizer.init(parameters), key]

    @jax.jit
    def update_state(
        parameters: optax.Params, optimizer_state: optax.OptState, key: Array, *inputs: Array
    ) -> tuple[optax.Params, optax.OptState, Array]:
        next_key, dropout_key = jax.random.split(key)

        def compute_loss(parameters: optax.Params) -> Array:
            return jnp.square(model.apply(parameters, *inputs, rngs=dropout_key)).mean()

        grads = jax.grad(compute_loss)(parameters)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, next_key

    def run_step() -> None:
        state[:] = jax.block_until_ready(update_state(*state, *inputs))

    return run_step


def create_gcn_step(p: float, prng_implementation: str = "threefry2x32") -> Call:
    key = jax.random.key(0)
    features = jax.random.uniform(key, (NODE_COUNT, FEATURE_COUNT))
    edges = jax.random.randint(key, (2, EDGE_COUNT), 0, NODE_COUNT)
    return create_training_step(GCN(p), prng_implementation, features, *edges)


def create_transformer_step(p: float, prng_implementation: str = "threefry2x32") -> Call:
    x = jax.random.normal(jax.random.key(0), (16, 128, 128))
    return create_training_step(Transformer(p), prng_implementation, x)
