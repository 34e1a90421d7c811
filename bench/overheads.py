"""Time fused against separate operations, `fd.predict` against a plain loop, and the import."""

import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from timing import (
    format_count,
    format_seconds,
    measure_median_seconds,
    print_environment,
    print_table,
)

import fastdrop as fd

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from mlp import MLP

P = 0.1
SAMPLE_COUNT = 20
rng = np.random.default_rng(0)


def measure_fusion_row(size: int) -> list[object]:
    x, residual, out = rng.standard_normal((3, size // 512, 512), dtype="float32")
    bias = x[0].copy()

    def run_separate() -> None:
        np.add(x, bias, out=out)
        np.maximum(out, 0, out=out)
        fd.dropout(out, P, rng=rng, out=out)
        np.add(out, residual, out=out)

    def run_fused() -> None:
        fd.dropout(x, P, bias=bias, relu=True, residual=residual, rng=rng, out=out)

    seconds = measure_median_seconds({"separate": run_separate, "fused": run_fused})
    speedup = seconds["separate"] / seconds["fused"]
    return [format_count(size), format_seconds(seconds["fused"]), f"{speedup:.1f}x"]


def measure_predict_row(batch_size: int) -> list[object]:
    model = MLP([784, 512, 512, 10], [fd.Dropout(p, rng=rng) for p in (0.2, 0.5, 0.5)], rng)
    x = rng.standard_normal((batch_size, 784), dtype="float32")

    def run_loop() -> None:
        for _ in range(SAMPLE_COUNT):
            model(x)

    def run_predict(average: str) -> object:
        return fd.predict(model, x, samples=SAMPLE_COUNT, average=average, rng=rng)

    seconds = measure_median_seconds(
        {
            "loop": run_loop,
            "arithmetic": lambda: run_predict("arithmetic"),
            "geometric": lambda: run_predict("geometric"),
        },
        round_count=11,
    )
    return [
        batch_size,
        format_seconds(seconds["loop"]),
        seconds["arithmetic"] / seconds["loop"],
        seconds["geometric"] / seconds["loop"],
    ]


def measure_import_seconds() -> float:
    """Return the median time of `import fastdrop` in a process that has imported NumPy."""
    script = (
        "import time, numpy; start = time.perf_counter(); "
        "import fastdrop; print(time.perf_counter() - start)"
    )
    command = [sys.executable, "-P", "-c", script]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(11))


def main() -> None:
    fd.set_num_threads(1)
    print_environment()
    print_table(
        ["elements", "bias + ReLU + dropout + residual", "speedup over in-place operations"],
        map(measure_fusion_row, [2**18, 2**20, 2**22, 2**25]),
    )
    print_table(
        ["batch size", f"loop of {SAMPLE_COUNT} passes", "`predict` / loop", "geometric / loop"],
        map(measure_predict_row, [1, 100, 1000]),
    )
    print(f"\n`import fastdrop` takes {format_seconds(measure_import_seconds())} after NumPy.")


if __name__ == "__main__":
    main()
