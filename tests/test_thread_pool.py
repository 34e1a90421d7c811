"""The worker threads: their count, lifetime, affinity and floating-point environment."""

import os

import numpy as np
import pytest
from helpers import KEY, assert_same_bits, linux_only, make_normal, run_script

import fastdrop as fd

# 20 MB, so that a call uses up to five threads.
LARGE_INPUT = np.resize(make_normal(1009), (5001, 1001))


@pytest.mark.parametrize("thread_count", [2, 3, 16])
@pytest.mark.parametrize(
    ("options", "out_order"),
    [
        pytest.param({}, "C", id="default"),
        pytest.param(dict(relu=True, bias=LARGE_INPUT[0]), "C", id="fused"),
        pytest.param(dict(shared_axes=1), "C", id="shared_axes"),
        pytest.param(dict(relu=True), "F", id="transposed"),
    ],
)
def test_result_is_independent_of_thread_count(thread_count, options, out_order):
    fd.set_num_threads(1)
    expected, expected_mask = fd.dropout_forward(LARGE_INPUT, 0.3, key=KEY, **options)
    fd.set_num_threads(thread_count)
    out = np.full_like(LARGE_INPUT, np.nan, order=out_order)
    y, mask = fd.dropout_forward(LARGE_INPUT, 0.3, key=KEY, out=out, **options)
    assert_same_bits(y, expected)
    np.testing.assert_array_equal(mask.packbits(), expected_mask.packbits())


@linux_only
@pytest.mark.slow
@pytest.mark.raw_memory
def test_workers_start_on_demand_and_restart_in_parent_and_child_after_fork():
    script = """
        import os, signal, numpy as np, fastdrop as fd

        def count_started_threads(size):
            before = set(os.listdir("/proc/self/task"))
            fd.dropout(np.ones(size, "float32"))
            return len(set(os.listdir("/proc/self/task")) - before)

        fd.set_num_threads(3)
        print(*map(count_started_threads, [100_000, 2**23, 2**23]), flush=True)
        for _ in range(2):
            is_child = os.fork() == 0
            signal.alarm(60)
            if not is_child:
                assert os.wait()[1] == 0
            print(count_started_threads(2**23), flush=True)
            if is_child:
                os._exit(0)
    """
    before_fork, *after_fork = run_script(script).splitlines()
    assert before_fork == "0 2 0"
    assert after_fork == ["2"] * 4  # Child, parent, child, parent.


@linux_only
@pytest.mark.slow
@pytest.mark.raw_memory
def test_fork_stops_workers_even_during_a_call():
    script = """
        import os, threading, warnings, numpy as np, fastdrop as fd

        def matches_expected():
            return (fd.dropout(x, key=1) == expected).all()

        def fork_and_check_child():
            if os.fork() == 0:
                os._exit(0 if matches_expected() else 1)
            assert os.wait()[1] == 0

        x = np.ones(2**22, "float32")
        fd.set_num_threads(3)
        expected = fd.dropout(x, key=1)
        with warnings.catch_warnings(record=True) as caught:  # Python warns if threads are alive.
            warnings.simplefilter("always")
            fork_and_check_child()
        print(len(caught), len(os.listdir("/proc/self/task")))

        def call_until_stopped():
            while not stop.is_set():
                results.append(matches_expected())

        results, stop = [], threading.Event()
        caller = threading.Thread(target=call_until_stopped, daemon=True)
        caller.start()
        fork_count = 0
        while caller.is_alive() and (fork_count < 10 or len(results) < 30):
            fork_and_check_child()
            fork_count += 1
        stop.set()
        caller.join()
        print(len(results) >= 30, all(results))
    """
    assert run_script(script, OPENBLAS_NUM_THREADS="1").split() == ["0", "1", "True", "True"]


@linux_only
@pytest.mark.slow
@pytest.mark.raw_memory
def test_workers_use_rounding_mode_of_caller():
    script = """
        import ctypes, platform, numpy as np, fastdrop as fd

        x = np.random.default_rng(0).random(2**23, dtype="float32")
        fd.set_num_threads(4)
        rounded_to_nearest = fd.dropout(x, 0.1, key=1)
        FE_TOWARDZERO = {"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()]
        assert ctypes.CDLL("libm.so.6").fesetround(FE_TOWARDZERO) == 0
        threaded = fd.dropout(x, 0.1, key=1)
        fd.set_num_threads(1)
        print((threaded == fd.dropout(x, 0.1, key=1)).all(), (threaded == rounded_to_nearest).all())
    """
    assert run_script(script) == "True False"


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "limit"), [("1", 1), ("1,4", 1), ("", 999), ("0", 999), ("many", 999), ("999", 999)]
)
def test_default_thread_count_is_cpu_count_capped_by_omp_num_threads(setting, limit):
    output = run_script(
        "import fastdrop; print(fastdrop.get_num_threads())", OMP_NUM_THREADS=setting
    )
    assert int(output) == min(limit, len(os.sched_getaffinity(0)))


@linux_only
@pytest.mark.slow
def test_default_thread_count_follows_cpu_affinity():
    script = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import fastdrop as fd
        print(fd.get_num_threads())
    """
    assert run_script(script, OMP_NUM_THREADS="999") == "1"


@linux_only
@pytest.mark.slow
@pytest.mark.raw_memory
@pytest.mark.parametrize("setup", ["pin(); import fastdrop", "import fastdrop; pin()"])
def test_workers_use_all_cpus_when_openmp_pins_caller(setup):
    script = f"""
        import ctypes, os

        def pin():
            # GNU's runtime pins the thread when it loads. LLVM's, in Conda, on the first call.
            ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL).omp_get_place_num()

        usable_cpus = os.sched_getaffinity(0)
        {setup}
        import numpy as np
        print(len(os.sched_getaffinity(0)), fastdrop.get_num_threads() == len(usable_cpus))
        fastdrop.set_num_threads(2)
        before = set(os.listdir("/proc/self/task"))
        fastdrop.dropout(np.ones(2**22))
        (worker_id,) = set(os.listdir("/proc/self/task")) - before
        print(os.sched_getaffinity(int(worker_id)) == usable_cpus)
    """
    output = run_script(script, OMP_PROC_BIND="close", OMP_PLACES="threads", OMP_NUM_THREADS="999")
    assert output.split() == ["1", "True", "True"]
