"""Time and memory of attention's forward and backward passes, relative to no dropout."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from timing import (
    Call,
    format_seconds,
    measure_median_seconds,
    measure_peak_megabytes,
    print_environment,
    print_table,
)
from torch.nn.functional import scaled_dot_product_attention as builtin_attention

from fastdrop.torch import scaled_dot_product_attention as fastdrop_attention

DROPOUT_P = 0.1
MEMORY_SEQLENS = [1024, 2048, 4096]


class Case(NamedTuple):
    batch_size: int
    num_heads: int
    seqlen: int
    head_dim: int
    is_causal: bool = False
    dtype: torch.dtype = torch.float32

    def get_shape(self) -> tuple[int, ...]:
        return self.batch_size, self.num_heads, self.seqlen, self.head_dim

    def format_label(self) -> str:
        parts = [str(length) for length in self.get_shape()]
        if self.is_causal:
            parts.append("causal")
        if self.dtype != torch.float32:
            parts.append(str(self.dtype).removeprefix("torch."))
        return ", ".join(parts)


CASES = [
    Case(1, 4, 8, 32),
    Case(8, 8, 32, 32),
    Case(16, 8, 64, 32),
    Case(8, 12, 128, 64),
    Case(2, 12, 512, 64),
    Case(1, 12, 1024, 64),
    Case(1, 2, 2048, 32),
    Case(1, 12, 1024, 64, is_causal=True),
    Case(1, 12, 1024, 64, is_causal=True, dtype=torch.bfloat16),
    Case(1, 1, 4096, 64, is_causal=True),
]


def create_calls(case: Case) -> dict[str, Call]:
    """Return a forward and backward pass for each implementation."""
    *inputs, grad_output = (
        torch.randn(case.get_shape(), dtype=case.dtype, requires_grad=True) for _ in range(4)
    )

    def run_step(attention: Callable[..., torch.Tensor], dropout_p: float) -> object:
        output = attention(*inputs, dropout_p=dropout_p, is_causal=case.is_causal)
        return torch.autograd.grad(output, inputs, grad_output)

    return {
        "no dropout": partial(run_step, builtin_attention, 0.0),
        "built-in": partial(run_step, builtin_attention, DROPOUT_P),
        "fastdrop": partial(run_step, fastdrop_attention, DROPOUT_P),
    }


def measure_time_row(case: Case, round_count: int) -> list[object]:
    seconds = measure_median_seconds(create_calls(case), round_count=round_count, run_seconds=0.02)
    baseline = seconds["no dropout"]
    ratios = [seconds[name] / baseline for name in ("built-in", "fastdrop")]
    return [case.format_label(), format_seconds(baseline), *ratios]


def measure_memory_row(seqlen: int) -> list[object]:
    case = Case(1, 12, seqlen, 64, is_causal=True)
    calls = create_calls(case)
    input_megabytes = 4 * torch.empty(case.get_shape(), device="meta").nbytes / 1e6
    megabytes = {}
    for name in ("no dropout", "fastdrop"):
        calls[name]()
        megabytes[name] = input_megabytes + measure_peak_megabytes(calls[name])
    baseline = megabytes["no dropout"]
    return [seqlen, f"{baseline:.0f} MB", megabytes["fastdrop"] / baseline]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--rounds", type=int, default=3, help="timed runs per implementation")
    options = parser.parse_args()
    print_environment()
    for thread_count in options.threads:
        torch.set_num_threads(thread_count)
        print(f"\nTime, as a multiple of that without dropout. Threads: {thread_count}.")
        header = ["batch, heads, seqlen, head_dim", "no dropout", "built-in", "fastdrop"]
        print_table(header, (measure_time_row(case, options.rounds) for case in CASES))
    print("\nPeak memory including the inputs, for 12 causal heads:")
    print_table(["seqlen", "no dropout", "fastdrop"], map(measure_memory_row, MEMORY_SEQLENS))


if __name__ == "__main__":
    main()
