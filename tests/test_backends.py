"""Selection of the backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import run_python

import fastdrop as fd


def test_backends_end_with_portable():
    assert fd.backends()[-1] == "portable"


@pytest.mark.slow
def test_main_module_reports_fastest_backend_as_default():
    assert run_python("-m", "fastdrop", OMP_NUM_THREADS="1").stdout.splitlines() == [
        f"fastdrop {fd.__version__}",
        f"backend: {fd.backends()[0]}",
        f"available backends: {', '.join(fd.backends())}",
        "threads: 1",
    ]


def test_set_backend_applies_to_other_threads(backend):
    with ThreadPoolExecutor() as executor:
        assert executor.submit(fd.get_backend).result() == backend
