import os
import sys

import jax
import pytest

import fastdrop.jax

jax.config.update("jax_num_cpu_devices", 4)
os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture
def enabled(monkeypatch):
    """Call `enable()`, and undo it after the test."""
    owners = [jax.random]
    if nnx := sys.modules.get("flax.nnx"):
        owners += [nnx.Rngs, nnx.RngStream]
    for owner in owners:
        monkeypatch.setattr(owner, "bernoulli", owner.bernoulli)
    fastdrop.jax.enable()


@pytest.fixture(params=[pytest.param("builtin", marks=pytest.mark.builtin), "fastdrop"])
def sampler(request):
    """Run the test with JAX's built-in sampler as a control, and after `enable()`."""
    if request.param == "fastdrop":
        request.getfixturevalue("enabled")
    return request.param


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
