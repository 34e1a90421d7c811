"""One key gives the same bits in NumPy, PyTorch, JAX and Dask, each sharded differently."""

from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import KEY, assert_same_bits, get_reference_mask, linux_only, make_normal
from rank_pool import RankPool, shard_tensor
from torch.distributed.tensor import Shard

import fastdrop as fd
import fastdrop.torch
from fastdrop import reference

pytestmark = [
    linux_only,
    pytest.mark.slow,
    pytest.mark.before_enable,
    pytest.mark.skipif(not (find_spec("jax") and find_spec("dask")), reason="needs JAX and Dask"),
]

P = 0.3


def run_torch_dropout(x):
    sharded = shard_tensor(torch.from_numpy(x), [Shard(2), Shard(0)])
    return fastdrop.torch.dropout(sharded, P, key=KEY).full_tensor().numpy()


def run_jax_dropout(x):
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # This needs a process in which JAX has not run.
    import fastdrop.jax

    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P(None, "rows")))
    key_words = np.frombuffer(KEY.to_bytes(16, "little"), "<u4")
    key = jax.random.wrap_key_data(key_words, impl="rbg")
    with jax.set_mesh(mesh):
        output = jax.jit(lambda key, x: fastdrop.jax.dropout(key, x, P))(key, sharded)
    assert output.addressable_shards[0].data.size == x.size // 4
    return np.asarray(output)


def run_dask_dropout(x):
    import dask.array

    import fastdrop.dask

    chunked = dask.array.from_array(x, chunks=(2, 5, 30))
    return fastdrop.dask.dropout(chunked, P, key=KEY).compute()


def test_one_key_gives_same_bits_in_all_frameworks(ranks):
    x = make_normal((5, 12, 101))
    expected = reference.forward(x, get_reference_mask(P, x.shape), P)[0]
    assert_same_bits(fd.dropout(x, P, key=KEY), expected)
    assert_same_bits(run_dask_dropout(x), expected)
    for output in ranks.run(run_torch_dropout, x):
        assert_same_bits(output, expected)
    with closing(RankPool(1, enabled=False)) as new_process:
        assert_same_bits(new_process.run(run_jax_dropout, x)[0], expected)
