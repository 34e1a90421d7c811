"""Control of the thread pool through threadpoolctl."""

import pytest
import threadpoolctl
from helpers import run_script

import fastdrop as fd


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["fastdrop, threadpoolctl", "threadpoolctl, fastdrop"])
def test_threadpoolctl_reports_and_limits_pool_in_either_import_order(imports):
    script = f"""
        import {imports}
        fastdrop.set_num_threads(5)
        pools = threadpoolctl.threadpool_info()
        print(*[pool["num_threads"] for pool in pools if pool["user_api"] == "fastdrop"])
        with threadpoolctl.threadpool_limits(1):
            print(fastdrop.get_num_threads())
        print(fastdrop.get_num_threads(), type(threadpoolctl.__loader__).__name__)
    """
    assert run_script(script).split() == ["5", "1", "5", "SourceFileLoader"]


@pytest.mark.parametrize(
    ("limit", "expected_count"), [(0, 5), (-1, 5), (-(2**40), 5), (True, 1), (2**40, 2**31 - 1)]
)
def test_threadpool_limits_accepts_any_int(limit, expected_count):
    fd.set_num_threads(5)
    with threadpoolctl.threadpool_limits(limit, user_api="fastdrop"):
        assert fd.get_num_threads() == expected_count
    assert fd.get_num_threads() == 5
