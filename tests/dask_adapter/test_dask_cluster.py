"""`fastdrop.dask` on a cluster of local worker processes."""

import os
import signal
import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from helpers import KEY, assert_same_bits, make_normal

import fastdrop as fd
import fastdrop.dask as fdd
from fastdrop import reference

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_cluster_matches_numpy(client):
    x = make_normal((300, 7, 211))
    y, mask = fdd.dropout_forward(da.from_array(x, chunks=(70, 3, 100)), shared_axes=1, key=KEY)
    dx = fdd.dropout_backward(da.from_array(x, chunks=(128, 7, 50)), mask)
    for result in client.gather(client.compute([y, dx])):
        assert_same_bits(result, fd.dropout(x, shared_axes=1, key=KEY))


def test_slice_of_terabyte_array_computes_only_its_block(client):
    side_length = 2**19
    x = da.ones((side_length, side_length), dtype="float32", chunks=2048)
    assert x.nbytes >= 10**12
    corner = client.compute(fdd.dropout(x, key=KEY)[-3:, -200:]).result()
    expected = [
        reference.kept(KEY, 0.5, 200, side_length * (side_length - row) - 200) for row in (2, 1, 0)
    ]
    np.testing.assert_array_equal(corner, 2 * np.array(expected))


def test_result_is_unchanged_when_worker_is_killed(client, tmp_path):
    def kill_own_worker_once(block, block_id=None):
        time.sleep(0.01)  # Lets both workers accumulate results before one is killed.
        if block_id == (5, 2) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    y, mask = fdd.dropout_forward(da.ones((1000, 400), chunks=100), 0.3)
    result = client.compute(y.map_blocks(kill_own_worker_once, meta=np.ones((0, 0)))).result()
    assert (tmp_path / "killed").exists()
    assert_same_bits(result, fd.dropout(np.ones((1000, 400)), 0.3, key=mask.key))
