"""Runs test functions in several processes that form a gloo group on the loopback interface."""

import multiprocessing.connection
import os
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import fastdrop.torch

TIMEOUT_SECONDS = 300

needs_builtin_head_sharding = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="PyTorch's own CPU attention may reject sharded heads"
)

# All ranks are forked from one server process, so that these imports take their seconds only once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch.distributed.tensor.parallel", "torch._dynamo", __name__])


class RankPool:
    """A process group that stays alive between tests. It restarts after a failure."""

    def __init__(self, world_size, *, enabled):
        self.world_size, self.enabled = world_size, enabled
        self.processes, self.connections = [], []

    def run(self, function, *arguments):
        """Call `function(*arguments)` on all ranks, and return the list of their results."""
        if not self.processes:
            self._start()
        try:
            for connection in self.connections:
                connection.send((function, arguments))
            return self._receive_results()
        except BaseException:
            self.close()  # Other ranks may be waiting in a collective.
            raise

    def close(self):
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        if self.processes:
            self.store_directory.cleanup()
        self.processes, self.connections = [], []

    def _start(self):
        self.store_directory = tempfile.TemporaryDirectory()
        store_path = os.path.join(self.store_directory.name, "store")
        for rank in range(self.world_size):
            connection, rank_connection = _context.Pipe()
            arguments = rank_connection, store_path, rank, self.world_size, self.enabled
            process = _context.Process(target=_run_rank, args=arguments, daemon=True)
            process.start()
            rank_connection.close()
            self.processes.append(process)
            self.connections.append(connection)

    def _receive_results(self):
        results, pending = [None] * self.world_size, list(self.connections)
        while pending:
            ready = multiprocessing.connection.wait(pending, TIMEOUT_SECONDS)
            assert ready, f"{len(pending)} ranks did not finish in {TIMEOUT_SECONDS} s."
            for connection in ready:
                rank = self.connections.index(connection)
                results[rank], error = connection.recv()
                if error:
                    pytest.fail(f"Rank {rank} failed:\n{error}", pytrace=False)
                pending.remove(connection)
        return results


def _run_rank(connection, store_path, rank, world_size, enabled):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if enabled:
        fastdrop.torch.enable()
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(store_path, world_size),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
    )
    while True:
        function, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            connection.send((function(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


@cache
def get_mesh(ndim):
    """Return a mesh of all ranks. The 2-D mesh is 2 x 2."""
    return init_device_mesh("cpu", (distributed.get_world_size(),) if ndim == 1 else (2, 2))


def shard_tensor(tensor, placements):
    """Return a leaf DTensor from a tensor that is equal on all ranks."""
    if tensor is None:
        return None
    mesh = get_mesh(len(placements))
    sharded = distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)
    return sharded.requires_grad_(tensor.requires_grad)


def run_forward_and_backward(function, inputs, grad_output):
    """Return the output, the gradients and the next random number, always under the same seed."""
    torch.manual_seed(1)
    output = function(*inputs)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    return output, *torch.autograd.grad(output, leaves, grad_output), torch.rand(())


@contextmanager
def forbid_communication():
    with CommDebugMode() as mode:
        yield
    assert mode.get_total_counts() == 0, mode.get_comm_counts()


def gather_tensors(tensors):
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in tensors]
