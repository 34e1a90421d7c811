"""DTensor and DistributedDataParallel in a process group of size 1."""

import sys

import pytest
import torch
from modules_under_test import P, assert_matches_formula, create_module
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch_helpers import ignore_torch_warnings

pytestmark = ignore_torch_warnings


@pytest.fixture
def mesh(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    distributed.destroy_process_group()


def test_dtensor_matches_formula(implementation, device, mesh):
    from torch.distributed.tensor import DTensor, Shard

    module = create_module("layer", implementation, device)
    assert_matches_formula(
        module, lambda x: module(DTensor.from_local(x, mesh, [Shard(0)])).to_local()
    )


@pytest.mark.usefixtures("mesh")
def test_distributed_data_parallel_gradient(implementation, device):
    linear = nn.Linear(4, 64, device=device)
    dropout = create_module("layer", implementation, device)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(linear, dropout))
    output = model(torch.ones(1, 4, device=device))
    output.sum().backward()
    assert_close(linear.bias.grad, (output[0] != 0) / (1 - P))
