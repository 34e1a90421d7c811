"""Time dropout under `jax.jit`, against `x * 2` and against JAX's built-in sampler."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from timing import (
    Call,
    format_count,
    format_seconds,
    measure_median_seconds,
    print_environment,
    print_table,
)

import fastdrop.jax

DROP_PROBABILITY = 0.1
# The number of keys under `vmap` (None for no `vmap`), and the number of elements per key.
CASES = [
    *((None, 2**exponent) for exponent in (4, 10, 16, 18, 20, 24)),
    (2**16, 1),
    (4096, 64),
    (1024, 200),
    (256, 1000),
    (20, 2**16),
]
HEADER = [
    "elements",
    "`x * 2`",
    "fastdrop / `x * 2`",
    "speedup over built-in",
    "speedup over built-in with `rbg`",
]


def apply_builtin_dropout(key: Array, x: Array) -> Array:
    keep_prob = 1 - DROP_PROBABILITY
    return jnp.where(jax.random.bernoulli(key, keep_prob, x.shape), x / keep_prob, 0)


def create_calls(key_count: int | None, element_count: int) -> dict[str, Call]:
    x = jnp.ones((key_count, element_count) if key_count else element_count)

    def create_call(function: Callable[..., Array], implementation: str = "threefry2x32") -> Call:
        key = jax.random.key(0, impl=implementation)
        if key_count:
            key, function = jax.random.split(key, key_count), jax.vmap(function)
        # With `keep_unused`, `x * 2` has the same dispatch cost as the others.
        compiled = jax.jit(function, keep_unused=True)
        return lambda: compiled(key, x).block_until_ready()

    return {
        "multiply": create_call(lambda key, x: x * 2),
        "fastdrop": create_call(lambda key, x: fastdrop.jax.dropout(key, x, DROP_PROBABILITY)),
        "builtin": create_call(apply_builtin_dropout),
        "builtin_rbg": create_call(apply_builtin_dropout, "rbg"),
    }


def measure_row(key_count: int | None, element_count: int) -> list[object]:
    seconds = measure_median_seconds(create_calls(key_count, element_count), round_count=9)
    key_label = f"{format_count(key_count)} keys x " if key_count else ""
    return [
        key_label + format_count(element_count),
        format_seconds(seconds["multiply"]),
        seconds["fastdrop"] / seconds["multiply"],
        *(f"{seconds[name] / seconds['fastdrop']:.1f}x" for name in ("builtin", "builtin_rbg")),
    ]


if __name__ == "__main__":
    print_environment()
    print_table(HEADER, (measure_row(*case) for case in CASES))
