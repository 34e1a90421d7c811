"""Time and memory of one rank's dropout on a DTensor, relative to a plain tensor like its shard.

Dropout does not communicate, so this process acts as one rank of PyTorch's fake process group.
Each call is a forward and a backward pass on float32. It requires Linux and glibc.
"""

import argparse
import ctypes
import math
from collections.abc import Iterator
from functools import partial

import torch
from timing import (
    format_count,
    format_seconds,
    measure_median_seconds,
    measure_peak_megabytes,
    print_environment,
    print_table,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fastdrop.torch

DROPOUT_P = 0.1
WORLD_SIZE = 4
SHARD_ELEMENT_COUNTS = [2**20, 2**22, 2**24]
# The sharded axis, and the length of the shard's last axis. A shard of the last axis reads the
# mask in separate runs of that length.
LAYOUTS = [(0, 1024), (1, 1024), (1, 192)]


def keep_freed_memory() -> None:
    """Stop glibc from returning memory. Page faults would hide the overhead, and vary by call."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, 2**31 - 1)
    libc.mallopt(m_mmap_max, 0)


def run_step(x: torch.Tensor, grad_output: torch.Tensor) -> object:
    output = torch.nn.functional.dropout(x, DROPOUT_P)
    return torch.autograd.grad(output, x, grad_output)


def measure_rows(mesh: DeviceMesh) -> Iterator[list[object]]:
    for element_count in SHARD_ELEMENT_COUNTS:
        for axis, row_length in LAYOUTS:
            shape = math.ceil(element_count / row_length), row_length
            x, grad_output = torch.ones(shape), torch.ones(shape)
            sharded_x, sharded_grad = (
                DTensor.from_local(local, mesh, [Shard(axis)]) for local in (x, grad_output)
            )
            calls = {
                "plain": partial(run_step, x.detach().requires_grad_(), grad_output),
                "sharded": partial(run_step, sharded_x.requires_grad_(), sharded_grad),
            }
            seconds = measure_median_seconds(calls, round_count=15)
            megabytes = {name: measure_peak_megabytes(call) for name, call in calls.items()}
            yield [
                format_count(element_count),
                f"axis {axis}, rows of {row_length}",
                format_seconds(seconds["plain"]),
                seconds["sharded"] / seconds["plain"],
                megabytes["sharded"] / megabytes["plain"],
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    keep_freed_memory()
    fastdrop.torch.enable()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=WORLD_SIZE)
    print_environment()
    header = ["shard elements", "shard", "plain tensor", "time ratio", "peak memory ratio"]
    print_table(header, measure_rows(init_device_mesh("cpu", (WORLD_SIZE,))))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
