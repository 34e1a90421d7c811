"""Time dropout in PyTorch, forward plus backward, as a multiple of the same code without dropout.

Usage: python bench/torch_dropout.py [plain] [fused] [compiled] [bernoulli] [--threads N]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from timing import Call, format_count, measure_median_seconds, print_environment, print_table
from torch import Tensor
from torch.nn import functional as F

import fastdrop.torch

P = 0.1
FEATURE_COUNT = 1024
IMAGE_SHAPE = (16, 64, 32, 32)

type Expression = Callable[[Tensor, Tensor, Tensor], Tensor]  # Of x, bias and residual.


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    baseline: Expression = lambda x, bias, residual: x * 2
    pytorch_api: Expression = lambda x, bias, residual: F.dropout(x, P)
    fastdrop_api: Expression = lambda x, bias, residual: fastdrop.torch.dropout(x, P)
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format
    is_compiled: bool = False


def make_fused_cases(row_count: int) -> list[Case]:
    shape, size = (row_count, FEATURE_COUNT), format_count(row_count * FEATURE_COUNT)
    return [
        Case(
            f"{size}, `dropout(relu(x + bias))`",
            shape,
            lambda x, bias, residual: F.relu(x + bias),
            lambda x, bias, residual: F.dropout(F.relu(x + bias), P),
            lambda x, bias, residual: fastdrop.torch.dropout(x, P, bias=bias, relu=True),
        ),
        Case(
            f"{size}, `residual + dropout(x + bias)`",
            shape,
            lambda x, bias, residual: residual + (x + bias),
            lambda x, bias, residual: residual + F.dropout(x + bias, P),
            lambda x, bias, residual: fastdrop.torch.dropout(x, P, bias=bias, residual=residual),
        ),
    ]


normalize = partial(F.layer_norm, normalized_shape=(FEATURE_COUNT,))
CASE_GROUPS = {
    "plain": [
        *(Case(format_count(2**power), (2**power,)) for power in (4, 10, 14, 17, 20, 22, 24)),
        Case("1M, bfloat16", IMAGE_SHAPE, dtype=torch.bfloat16),
        Case("1M, channels-last", IMAGE_SHAPE, memory_format=torch.channels_last),
        Case(
            "1M, `Dropout2d` on 4 x 4",
            (128, 512, 4, 4),
            pytorch_api=lambda x, *_: F.dropout2d(x, P),
            fastdrop_api=lambda x, *_: fastdrop.torch.dropout(x, P, shared_axes=(2, 3)),
        ),
        Case(
            "1M, `AlphaDropout`",
            IMAGE_SHAPE,
            pytorch_api=lambda x, *_: F.alpha_dropout(x, P, training=True),
            fastdrop_api=lambda x, *_: fastdrop.torch.dropout(x, P, mode="alpha"),
        ),
    ],
    "fused": [case for row_count in (256, 1024, 4096) for case in make_fused_cases(row_count)],
    "compiled": [
        Case("1M, Inductor", (1024, FEATURE_COUNT), is_compiled=True),
        Case(
            "1M, Inductor, `layer_norm(residual + dropout(x))`",
            (1024, FEATURE_COUNT),
            lambda x, bias, residual: normalize(residual + x),
            lambda x, bias, residual: normalize(residual + F.dropout(x, P)),
            lambda x, bias, residual: normalize(fastdrop.torch.dropout(x, P, residual=residual)),
            is_compiled=True,
        ),
    ],
}


def build_training_call(expression: Expression, case: Case) -> Call:
    x, residual, grad = (
        torch.randn(case.shape).to(case.dtype, memory_format=case.memory_format) for _ in range(3)
    )
    operands = x, torch.randn(case.shape[-1]), residual
    for operand in operands:
        operand.requires_grad_()
    function = torch.compile(expression, dynamic=False) if case.is_compiled else expression
    grads = torch.autograd.grad(function(*operands), operands, grad, allow_unused=True)
    inputs = [operand for operand, grad in zip(operands, grads, strict=True) if grad is not None]
    return lambda: torch.autograd.grad(function(*operands), inputs, grad)


def measure_ratios(case: Case, *expressions: Expression, round_count: int) -> list[float]:
    """Return the time of each expression, over that of the case's baseline."""
    if case.is_compiled:
        torch.compiler.reset()
    calls = {
        str(index): build_training_call(expression, case)
        for index, expression in enumerate([case.baseline, *expressions])
    }
    baseline_seconds, *seconds = measure_median_seconds(calls, round_count).values()
    return [call_seconds / baseline_seconds for call_seconds in seconds]


def measure_bernoulli_ratio() -> float:
    """Return the time of `torch.bernoulli` on 1M probabilities, over that of `x * 2`."""
    probabilities = torch.rand(2**20)
    seconds = measure_median_seconds(
        {"bernoulli": lambda: torch.bernoulli(probabilities), "multiply": lambda: probabilities * 2}
    )
    return seconds["bernoulli"] / seconds["multiply"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=[*CASE_GROUPS, "bernoulli"])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    groups = arguments.groups or [*CASE_GROUPS, "bernoulli"]
    cases = [case for group in groups for case in CASE_GROUPS.get(group, [])]
    torch.set_num_threads(arguments.threads)
    print_environment()

    # enable() cannot be undone, so the runs before and after it are compared through the baseline.
    builtin_ratios = [measure_ratios(case, case.pytorch_api, round_count=5) for case in cases]
    builtin_bernoulli_ratio = measure_bernoulli_ratio()
    fastdrop.torch.enable()
    rows = (
        [
            case.name,
            *ratios,
            *measure_ratios(case, case.pytorch_api, case.fastdrop_api, round_count=21),
        ]
        for case, ratios in zip(cases, builtin_ratios, strict=True)
    )
    print_table(["elements", "PyTorch", "`enable()`", "`fastdrop.torch.dropout`"], rows)
    if "bernoulli" in groups:
        ratio = measure_bernoulli_ratio()
        print(f"| 1M, `torch.bernoulli` | {builtin_bernoulli_ratio:.2f} | {ratio:.2f} | |")


if __name__ == "__main__":
    main()
