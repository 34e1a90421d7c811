"""Compare dropout on a sharded array with dropout on plain arrays of the shard's size.

In the baseline, `shard_map` gives each device its shard as an independent array. So both programs
keep the same devices busy, and differ only in that one generates a window of a larger mask. Each
call is a forward and a backward pass.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from timing import (
    Call,
    format_count,
    format_seconds,
    measure_median_seconds,
    measure_peak_megabytes,
    print_environment,
    print_table,
)

import fastdrop
import fastdrop.jax

DEVICE_COUNT = 4
SHAPES = [(4096, 1024), (1024, 4096), (4096, 4096)]
SPECS = {
    "first axis": PartitionSpec(("a", "b")),
    "last axis": PartitionSpec(None, ("a", "b")),
    "2 x 2": PartitionSpec("a", "b"),
}
HEADER = ["shape", "sharding", "shard", "plain time", "time / plain", "memory / plain"]


def compute_output_and_gradient(key: Array, x: Array) -> tuple[Array, Array]:
    y, pullback = jax.vjp(lambda x: fastdrop.jax.dropout(key, x, 0.1), x)
    return y, pullback(x)[0]


def create_call(function: Callable[..., object], key: Array, x: Array) -> tuple[Call, float]:
    """Return a call of `function(key, x)`, and the megabytes that it uses on each device."""
    # Each call overwrites the previous results, as page faults would otherwise dominate the time.
    results = [jnp.copy(x), jnp.copy(x)]
    jitted = jax.jit(lambda key, x, _: function(key, x), donate_argnums=2, keep_unused=True)
    compiled = jitted.lower(key, x, results).compile()

    def call() -> None:
        results[:] = jax.block_until_ready(compiled(key, x, results))

    call()
    xla_memory = compiled.memory_analysis()
    xla_megabytes = (xla_memory.argument_size_in_bytes + xla_memory.temp_size_in_bytes) / 1e6
    kernel_megabytes = measure_peak_megabytes(call) / DEVICE_COUNT
    return call, xla_megabytes + kernel_megabytes


def measure_row(shape: tuple[int, int], spec_name: str) -> list[object]:
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    spec = SPECS[spec_name]
    key = jax.device_put(jax.random.key(0), NamedSharding(mesh, PartitionSpec()))
    x = jnp.ones(shape, device=NamedSharding(mesh, spec))

    on_plain_arrays = jax.shard_map(
        compute_output_and_gradient, mesh=mesh, in_specs=(PartitionSpec(), spec), out_specs=spec
    )
    calls, megabytes = {}, {}
    for name, function in [("plain", on_plain_arrays), ("sharded", compute_output_and_gradient)]:
        calls[name], megabytes[name] = create_call(function, key, x)
    seconds = measure_median_seconds(calls)
    return [
        " x ".join(map(str, shape)),
        spec_name,
        format_count(x.size // DEVICE_COUNT),
        format_seconds(seconds["plain"]),
        seconds["sharded"] / seconds["plain"],
        megabytes["sharded"] / megabytes["plain"],
    ]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    fastdrop.set_num_threads(1)  # Each device already has a thread.
    print_environment()
    print_table(HEADER, (measure_row(shape, name) for shape in SHAPES for name in SPECS))
