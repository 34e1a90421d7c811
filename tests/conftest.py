"""Options, markers and fixtures for all tests."""

from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

import fastdrop as fd

# The framework that each adapter's test directory requires.
ADAPTER_FRAMEWORKS = {
    "cuda": "torch",
    "dask_adapter": "dask",
    "jax_adapter": "jax",
    "torch_adapter": "torch",
}

collect_ignore = [
    directory for directory, framework in ADAPTER_FRAMEWORKS.items() if not find_spec(framework)
]

pytest.register_assert_rewrite("helpers")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--enabled", action="store_true", help="test PyTorch after enable()")


def pytest_report_header():
    return [
        f"not collected: tests/{directory}, which requires {ADAPTER_FRAMEWORKS[directory]}"
        for directory in collect_ignore
    ]


def pytest_itemcollected(item):
    if any(node.name in ADAPTER_FRAMEWORKS for node in item.iter_parents()):
        item.add_marker(pytest.mark.adapter)


@pytest.fixture(autouse=True)
def restore_process_settings():
    backend, thread_count = fd.get_backend(), fd.get_num_threads()
    yield
    fd.set_backend(backend)
    fd.set_num_threads(thread_count)


@pytest.fixture(
    params=[
        fd.backends()[0],
        *(pytest.param(name, marks=pytest.mark.other_backend) for name in fd.backends()[1:]),
    ]
)
def backend(request):
    """Run the test once on each backend that this CPU supports."""
    fd.set_backend(request.param)
    return request.param
