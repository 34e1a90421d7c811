"""Time 20 samples of `fastdrop.torch.predict`, in units of one forward pass in training mode.

The baseline is a plain loop, with batch normalization in evaluation. All weights are random.
"""

import argparse
from collections.abc import Callable
from itertools import pairwise

import torch
from timing import (
    format_seconds,
    measure_median_seconds,
    measure_peak_megabytes,
    print_environment,
    print_table,
)
from torch import Tensor, nn

import fastdrop.torch

SAMPLE_COUNT = 20
BATCH_COUNT = 8  # For `predict_batches`, whose time is reported per batch.

Case = tuple[nn.Module, Tensor]


def create_cnn(batch_size: int = 32) -> Case:
    blocks = [
        nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for in_channels, out_channels in pairwise([3, 32, 64, 128])
    ]
    head = nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
    return nn.Sequential(*blocks, *head), torch.randn(batch_size, 3, 32, 32)


def create_mobilenet() -> Case:
    from torchvision.models import mobilenet_v2

    return mobilenet_v2(), torch.randn(1, 3, 224, 224)


def create_mlp(batch_size: int) -> Case:
    first, second = ((nn.Linear(width, 512), nn.ReLU(), nn.Dropout()) for width in (784, 512))
    return nn.Sequential(*first, *second, nn.Linear(512, 10)), torch.randn(batch_size, 784)


class LastStepLSTM(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0][:, -1]


def create_lstm() -> Case:
    return LastStepLSTM(64, 256, 2, batch_first=True, dropout=0.3), torch.randn(4, 50, 64)


class TextClassifier(nn.Module):
    def __init__(self, **settings: int) -> None:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        self.model = DistilBertForSequenceClassification(DistilBertConfig(**settings))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits


def create_distilbert(token_count: int, **settings: int) -> Case:
    return TextClassifier(**settings), torch.randint(1000, (1, token_count))


# Each value is a factory, and the optional columns that are timed for it.
CASES: dict[str, tuple[Callable[[], Case], set[str]]] = {
    "CNN with dropout in its head, batch 32": (create_cnn, {"batches"}),
    "CNN with dropout in its head, batch 128": (lambda: create_cnn(128), {"batches"}),
    "MobileNetV2, batch 1": (create_mobilenet, {"batches"}),
    "MLP, batch 1": (lambda: create_mlp(1), {"batches", "vectorize"}),
    "MLP, batch 256": (lambda: create_mlp(256), {"batches", "vectorize"}),
    "LSTM, 4 sequences": (create_lstm, set()),
    "DistilBERT of width 64, 12 tokens": (
        lambda: create_distilbert(12, dim=64, hidden_dim=256, n_heads=4),
        {"vectorize"},
    ),
    "DistilBERT, 12 tokens": (lambda: create_distilbert(12), {"vectorize"}),
}


def run_loop(model: nn.Module, x: Tensor) -> object:
    return torch.var_mean(torch.stack([model(x) for _ in range(SAMPLE_COUNT)]), 0)


def set_loop_modes(model: nn.Module) -> None:
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)


def measure_time_row(name: str, round_count: int) -> list[object]:
    create_case, variants = CASES[name]
    model, x = create_case()
    set_loop_modes(model)
    calls = {
        "pass": lambda: model(x),
        "loop": lambda: run_loop(model, x),
        "predict": lambda: fastdrop.torch.predict(model, x),
        "batches": lambda: fastdrop.torch.predict_batches(model, [x] * BATCH_COUNT),
        "vectorize": lambda: fastdrop.torch.predict(model, x, vectorize=True),
    }
    columns = list(calls)[1:]
    calls = {key: calls[key] for key in calls if key in {"pass", "loop", "predict", *variants}}
    seconds = measure_median_seconds(calls, round_count, run_seconds=0.05)
    if "batches" in seconds:
        seconds["batches"] /= BATCH_COUNT
    cells = [f"{seconds[key] / seconds['pass']:.1f}" if key in seconds else "" for key in columns]
    return [name, format_seconds(seconds["pass"]), *cells]


def measure_memory_row(name: str, create_case: Callable[[], Case]) -> list[object]:
    model, x = create_case()
    set_loop_modes(model)
    calls = (lambda: run_loop(model, x)), (lambda: fastdrop.torch.predict(model, x))
    fastdrop.torch.predict(model, x, samples=1)  # Loads all lazily imported code.
    return [name, *(f"{measure_peak_megabytes(call):.0f}" for call in calls)]


def create_long_input() -> Case:
    sizes = dict(dim=64, hidden_dim=64, n_heads=2, n_layers=1, max_position_embeddings=2048)
    return create_distilbert(2048, **sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose name contains this")
    parser.add_argument("--rounds", type=int, default=3, help="the number of timing rounds")
    arguments = parser.parse_args()
    print_environment()
    memory_cases = {"Memory: CNN": create_cnn, "Memory: attention, 2048 tokens": create_long_input}
    with torch.no_grad():
        print_table(
            ["model", "one pass", "loop", "`predict`", "`predict_batches`", "`vectorize=True`"],
            (measure_time_row(name, arguments.rounds) for name in CASES if arguments.only in name),
        )
        print_table(
            ["peak memory", "loop, MB", "`predict`, MB"],
            (
                measure_memory_row(*case)
                for case in memory_cases.items()
                if arguments.only in case[0]
            ),
        )


if __name__ == "__main__":
    main()
