"""Time every feature on random shapes, and list the results that are worst against their bounds.

Each case is timed against a reference (the operation without dropout) and a baseline (the
operation without fastdrop). All cases except JAX's run on one thread.
"""

import argparse
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
from sweep_cases import dask_cases, jax_cases, numpy_cases, torch_cases
from sweep_cases.case import Bound, Case
from sweep_cases.shapes import Shape, create_input
from timing import (
    Call,
    format_count,
    format_seconds,
    measure_median_seconds,
    print_environment,
    print_table,
)

import fastdrop as fd
import fastdrop.jax
import fastdrop.torch

CASES = [*numpy_cases.CASES, *dask_cases.CASES, *jax_cases.CASES, *torch_cases.CASES]
DEFAULT_THREAD_COUNT = fd.get_num_threads()
SPEEDUP_MIN_SIZE = 2**18  # The overview's speedup is the median from this size up.
BASELINE_MAX_SIZE = 30_000_000  # Above this, a baseline's temporary arrays take gigabytes.


@dataclass(frozen=True)
class Result:
    """The time of one case at one size, and its ratios to the reference and the baseline."""

    case: Case
    size: int
    description: str
    seconds: float
    reference_ratio: float
    baseline_ratio: float | None
    bound: Bound | None

    def compute_bound_fraction(self) -> float | None:
        """Return the time as a fraction of its bound. A value above 1 exceeds the bound."""
        if self.bound is None:
            return None
        ratio = self.baseline_ratio if self.bound.relative_to_baseline else self.reference_ratio
        return ratio and ratio / self.bound.max_ratio


def create_multiply(shape: Shape) -> Call:
    x, scale = create_input(shape), np.float32(1.1)
    out = np.empty_like(x)
    return lambda: np.multiply(x, scale, out=out)


def measure_case(case: Case, size: int, seed: int) -> Result:
    fd.set_num_threads(DEFAULT_THREAD_COUNT if case.is_multithreaded else 1)
    # The shape depends on the case's name, so adding a case does not change the other shapes.
    rng = np.random.default_rng([seed, size, zlib.crc32(case.name.encode())])
    workload = case.create_workload(rng, size)
    calls = {
        "call": workload.call,
        "reference": workload.reference or create_multiply(workload.shape),
    }
    if workload.baseline and size <= BASELINE_MAX_SIZE:
        calls["baseline"] = workload.baseline
    round_count = 11 if size <= 2**20 else 7 if size <= 2**22 else 3
    seconds = measure_median_seconds(calls, round_count, run_seconds=0.003)
    return Result(
        case=case,
        size=size,
        description=f"{workload.shape} {workload.detail}".strip(),
        seconds=seconds["call"],
        reference_ratio=seconds["call"] / seconds["reference"],
        baseline_ratio=seconds["call"] / seconds["baseline"] if "baseline" in seconds else None,
        bound=case.find_bound(size, fd.get_backend()),
    )


def measure_cases(
    cases: Sequence[Case], sizes: Sequence[int] | None, seed: int
) -> Iterator[Result]:
    """Measure all cases. This calls `enable()`, which cannot be undone."""
    builtin_results = []
    for case in cases:
        print(case.name, file=sys.stderr)
        for size in sizes or case.sizes:
            result = measure_case(case, size, seed)
            if case.needs_enable:
                builtin_results.append(result)
            else:
                yield result

    fastdrop.torch.enable()
    fastdrop.jax.enable()
    for builtin_result in builtin_results:
        result = measure_case(builtin_result.case, builtin_result.size, seed)
        # The two runs are not interleaved, so compare them through their references.
        baseline_ratio = result.reference_ratio / builtin_result.reference_ratio
        yield replace(result, baseline_ratio=baseline_ratio)


def format_bound(bound: Bound | None) -> str:
    if bound is None:
        return ""
    return f"{bound.max_ratio:g}" + (" of baseline" if bound.relative_to_baseline else "")


def print_results(title: str, results: Sequence[Result]) -> None:
    print(f"\n{title}:")
    print_table(
        ["case", "shape", "time", "/ reference", "/ baseline", "bound"],
        (
            [
                result.case.name,
                result.description,
                format_seconds(result.seconds),
                result.reference_ratio,
                result.baseline_ratio or "",
                format_bound(result.bound),
            ]
            for result in results
        ),
    )


def print_overview(cases: Sequence[Case], results: Sequence[Result]) -> None:
    sizes = sorted({result.size for result in results})

    def format_row(case: Case) -> list[object]:
        case_results = [result for result in results if result.case is case]
        ratios = {result.size: result.reference_ratio for result in case_results}
        speedups = [
            1 / result.baseline_ratio
            for result in case_results
            if result.baseline_ratio and result.size >= SPEEDUP_MIN_SIZE
        ]
        speedup = f"{median(speedups):.1f}x" if speedups else ""
        return [case.name, *(ratios.get(size, "") for size in sizes), speedup]

    print("\nTime as a multiple of the reference:")
    speedup_title = f"speedup over baseline from {format_count(SPEEDUP_MIN_SIZE)}"
    print_table(["case", *map(format_count, sizes), speedup_title], map(format_row, cases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the random shapes")
    parser.add_argument("--sizes", type=int, nargs="+", help="element counts (default: by case)")
    parser.add_argument("--backend", default=fd.get_backend(), choices=fd.backends())
    parser.add_argument("--only", default="", help="only the cases whose name contains this text")
    parser.add_argument("--worst", type=int, default=15, help="rows in each list of worst results")
    options = parser.parse_args()
    cases = [case for case in CASES if options.only in case.name]
    if not cases:
        parser.error(f"--only {options.only!r} matches no case")

    fd.set_backend(options.backend)
    print_environment()
    results = list(measure_cases(cases, options.sizes, options.seed))
    rankings = {
        "Highest time relative to the bound": Result.compute_bound_fraction,
        "Highest time relative to the baseline": lambda result: result.baseline_ratio,
    }
    for title, get_ratio in rankings.items():
        ranked_results = sorted(filter(get_ratio, results), key=get_ratio, reverse=True)
        print_results(title, ranked_results[: options.worst])
    print_overview(cases, results)


if __name__ == "__main__":
    main()
