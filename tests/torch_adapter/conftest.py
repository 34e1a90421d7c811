"""Options and fixtures of the PyTorch tests.

`enable()` cannot be undone, so these tests take two runs: one without `--enabled` and one with it.
"""

from functools import partial

import pytest
import torch

import fastdrop.torch

pytest.register_assert_rewrite("modules_under_test", "torch_helpers")

from modules_under_test import MODULE_FACTORIES, create_module


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="the device of the tensors in tests/torch_adapter/differential",
    )


def pytest_generate_tests(metafunc):
    """Parametrize the `implementation` and `fastdrop_implementation` arguments.

    - "builtin" is PyTorch's API without `enable()`. It is the control, and runs no fastdrop code.
    - "function" is the API of `fastdrop.torch`.
    - "enabled" is PyTorch's API after `enable()`.
    """
    if metafunc.config.getoption("enabled"):
        controls, implementations = [], ["enabled"]
    else:
        controls, implementations = (
            [pytest.param("builtin", marks=pytest.mark.builtin)],
            ["function"],
        )
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("implementation", controls + implementations)
    if "fastdrop_implementation" in metafunc.fixturenames:
        metafunc.parametrize("fastdrop_implementation", implementations)


def pytest_collection_modifyitems(config, items):
    """Remove the tests that belong to the other run, so that they do not count as skipped."""
    excluded_marker = "before_enable" if config.getoption("enabled") else "needs_enable"
    items[:] = [item for item in items if not item.get_closest_marker(excluded_marker)]


@pytest.fixture
def device(request):
    # pytest knows `--device` only if the command line names this directory or a path in it.
    return request.config.getoption("device", default="cpu")


@pytest.fixture(autouse=True)
def reset_torch_state(request, device):
    if request.config.getoption("enabled"):
        fastdrop.torch.enable(**({"cuda": True} if device == "cuda" else {}))
    thread_count = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def compile_function():
    """`torch.compile` with empty caches. By default it allows no graph break and skips Inductor."""
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(params=MODULE_FACTORIES)
def module_under_test(request, implementation, device):
    return create_module(request.param, implementation, device)


@pytest.fixture(scope="session")
def ranks(request):
    """Four processes for the tests in sharding/, which call `enable()` if this process does."""
    from rank_pool import RankPool

    pool = RankPool(4, enabled=request.config.getoption("enabled"))
    yield pool
    pool.close()
