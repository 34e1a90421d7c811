"""Skips the tests marked `gpu` on a machine without a CUDA device."""

import os
from importlib.util import find_spec

import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares the GPU with PyTorch.

if not find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]
elif not find_spec("jax"):
    collect_ignore = ["test_jax_on_gpu.py"]


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
