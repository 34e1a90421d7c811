"""Process-wide effects of `fastdrop.torch`. Each test starts a new interpreter."""

import pytest
from helpers import linux_only, run_python, run_script

pytestmark = [pytest.mark.before_enable, pytest.mark.slow]


def test_enable_is_silent_and_idempotent_and_does_not_import_dynamo():
    script = """
        import gc, sys, torch, fastdrop.torch as fdt

        def run_dropout():
            torch.manual_seed(0)
            return torch.nn.functional.dropout(torch.ones(999, requires_grad=True))

        assert not fdt.is_enabled()
        builtin_output = run_dropout()
        fdt.enable()
        enabled_output = run_dropout()
        fdt.enable()
        gc.collect()
        assert fdt.is_enabled()
        assert not torch.equal(builtin_output, enabled_output)
        assert torch.equal(enabled_output, run_dropout())
        print("torch._dynamo" in sys.modules)
    """
    assert run_script(script, PYTHONWARNINGS="error::UserWarning") == "False"


def test_compile_cache_separates_enabled_and_builtin_graphs(tmp_path):
    script = """
        import torch

        def compiled_graph_uses_fastdrop():
            torch.compiler.reset()
            compiled = torch.compile(lambda x: torch.nn.functional.dropout(x, 0.5))
            compiled(torch.ones(99))
            with torch.profiler.profile() as profile:
                compiled(torch.ones(99))
            return any("fastdrop" in event.name for event in profile.events())

        # Compiling fastdrop's function tags the caches too, which must not act as enable().
        import fastdrop.torch
        torch.compile(lambda x: fastdrop.torch.dropout(x), backend="aot_eager")(torch.ones(9))
        print(compiled_graph_uses_fastdrop())
        fastdrop.torch.enable()
        print(compiled_graph_uses_fastdrop())
    """
    for cache_state in ("cold", "warm"):
        output = run_script(script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert output.split() == ["False", "True"], cache_state


@linux_only
@pytest.mark.parametrize("omp_proc_bind", ["false", "close"])
def test_dropout_runs_on_pytorch_threads(omp_proc_bind):
    script = """
        import os, torch, fastdrop, fastdrop.torch as fdt

        def get_cpu_time_by_thread():
            return {
                int(thread): int(open(f"/proc/self/task/{thread}/schedstat").read().split()[0])
                for thread in os.listdir("/proc/self/task")
            }

        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            x = torch.ones(2**24)
            before = get_cpu_time_by_thread()
            for _ in range(50):
                fdt.dropout(x, inplace=True)
            after = get_cpu_time_by_thread()
            elapsed = {thread: after[thread] - before.get(thread, 0) for thread in after}
            busy = [thread for thread in elapsed if elapsed[thread] > max(elapsed.values()) / 20]
            allowed_cpus = set().union(*map(os.sched_getaffinity, busy))
            print(f"busy={len(busy)},started={len(after) - len(before)}")
            assert len(allowed_cpus) >= thread_count
    """
    output = run_script(
        script, OMP_PROC_BIND=omp_proc_bind, OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1"
    )
    assert output.split() == ["busy=1,started=0", "busy=2,started=0"]


def test_import_rejects_old_pytorch():
    script = (
        "import torch; torch.__version__ = torch.torch_version.TorchVersion('2.8.0+cpu'); "
        "import fastdrop.torch"
    )
    assert "requires torch 2.11 or later" in run_python("-c", script, check=False).stderr
