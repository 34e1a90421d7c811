"""Time training steps of unmodified models: built-in dropout, after `enable()`, and no dropout.

torch_geometric requires an older PyTorch, so its models run in a separate environment. Runs that
name the same results file are merged, and the chart shows all of them:

    python bench/steps.py --only torch_geometric --results steps.json   # With PyTorch 2.15.
    python bench/steps.py --results steps.json --chart docs/steps.png
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles

from timing import (
    format_seconds,
    measure_call_seconds,
    measure_peak_megabytes,
    print_environment,
    print_table,
)

FRAMEWORK_TITLES = {"torch": "PyTorch", "jax": "JAX"}
VARIANT_COLORS = {"built-in": "#c9705f", "fastdrop": "#2171b5", "no dropout": "#b8b8b8"}
VARIANTS = list(VARIANT_COLORS)
SPIN_SECONDS = 0.05  # After this time, a process's idle threads no longer occupy a core.


@dataclass(frozen=True)
class Model:
    """A model, built by `{framework}_models.{factory}(p, **options)`."""

    framework: str
    factory: str
    p: float
    round_count: int
    steps_per_round: int = 1
    options: dict[str, object] = field(default_factory=dict)
    in_chart: bool = True


# Measured only if --only selects them.
GEOMETRIC_MODELS = {
    "torch_geometric GCN": Model("torch", "create_gcn_step", 0.5, 11, 3),
    "torch_geometric GCN, compiled": Model(
        "torch", "create_gcn_step", 0.5, 21, 3, options={"compiled": True}
    ),
    "torch_geometric GAT": Model("torch", "create_gat_step", 0.6, 11, 2),
}
DEFAULT_MODELS = {
    "nn.TransformerEncoder": Model("torch", "create_transformer_step", 0.1, 9),
    "distilgpt2, 1024 tokens": Model("torch", "create_distilgpt2_step", 0.1, 3),
    "DistilBERT, 512 tokens": Model("torch", "create_distilbert_step", 0.1, 3),
    "Flax GCN": Model("jax", "create_gcn_step", 0.5, 11, 3),
    "Flax GCN, rbg keys": Model(
        "jax", "create_gcn_step", 0.5, 11, 3, options={"prng_implementation": "rbg"}, in_chart=False
    ),
    "Flax transformer": Model("jax", "create_transformer_step", 0.1, 11),
}
MODELS = GEOMETRIC_MODELS | DEFAULT_MODELS


@dataclass(frozen=True)
class Result:
    """The measurements of one model. Each dictionary is keyed by variant."""

    framework_version: str
    round_seconds: dict[str, list[float]]
    peak_megabytes: dict[str, float]

    def compute_median_seconds(self) -> dict[str, float]:
        return {variant: median(seconds) for variant, seconds in self.round_seconds.items()}


def run_worker(model: Model, variant: str, connection: Connection) -> None:
    """Send a step's peak memory, then send one timing for each request."""
    if variant == "fastdrop":
        import_module(f"fastdrop.{model.framework}").enable()
    create_step = getattr(import_module(f"{model.framework}_models"), model.factory)
    step = create_step(0.0 if variant == "no dropout" else model.p, **model.options)
    step()  # Compiles, and allocates the optimizer's state.
    connection.send(measure_peak_megabytes(step))
    while connection.recv() == "measure":
        seconds = measure_call_seconds(step, model.steps_per_round)
        time.sleep(SPIN_SECONDS)
        connection.send(seconds)


def measure_model(model: Model, round_count: int) -> Result:
    """Interleave the variants, each in its own process because `enable()` cannot be undone."""
    context = multiprocessing.get_context("spawn")
    connections = {}
    for variant in VARIANTS:
        connections[variant], worker_connection = context.Pipe()
        context.Process(target=run_worker, args=(model, variant, worker_connection)).start()
        worker_connection.close()  # If the worker fails, recv() then raises EOFError.
    peak_megabytes = {variant: connection.recv() for variant, connection in connections.items()}

    round_seconds: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for _ in range(round_count):
        for variant, connection in connections.items():
            connection.send("measure")
            round_seconds[variant].append(connection.recv())
    for connection in connections.values():
        connection.send("exit")

    framework_version = f"{FRAMEWORK_TITLES[model.framework]} {version(model.framework)}"
    return Result(framework_version, round_seconds, peak_megabytes)


def format_row(name: str, result: Result) -> list[object]:
    seconds = result.compute_median_seconds()
    removed_fractions = [
        (builtin - fastdrop) / (builtin - no_dropout)
        for builtin, fastdrop, no_dropout in zip(*result.round_seconds.values(), strict=True)
    ]
    lower_quartile, middle, upper_quartile = quantiles(removed_fractions, method="inclusive")
    return [
        name,
        result.framework_version,
        *map(format_seconds, seconds.values()),
        f"{seconds['built-in'] / seconds['fastdrop']:.2f}x",
        f"{middle:.0%} ({lower_quartile:.0%} to {upper_quartile:.0%})",
        " / ".join(f"{megabytes:.0f}" for megabytes in result.peak_megabytes.values()),
    ]


def load_results(path: Path) -> dict[str, Result]:
    return {name: Result(**fields) for name, fields in json.loads(path.read_text()).items()}


def save_results(results: dict[str, Result], path: Path) -> None:
    path.write_text(json.dumps({name: asdict(result) for name, result in results.items()}))


def draw_chart(results: dict[str, Result], path: Path) -> None:
    """Draw one group of bars per model, as percentages of the step with built-in dropout."""
    from matplotlib.figure import Figure

    names = [name for name, model in MODELS.items() if model.in_chart and name in results]
    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    bar_height = 0.27
    for row, name in enumerate(names):
        seconds = results[name].compute_median_seconds()
        bars = axes.barh(
            [row - bar_height, row, row + bar_height],
            [100 * seconds[variant] / seconds["built-in"] for variant in VARIANTS],
            bar_height,
            color=list(VARIANT_COLORS.values()),
        )
        speedup = f"{seconds['built-in'] / seconds['fastdrop']:.1f}x"
        axes.text(102, row, speedup, color=VARIANT_COLORS["fastdrop"], weight="bold", va="center")
    labels = [f"{name}\n({results[name].framework_version})" for name in names]
    axes.set_yticks(range(len(names)), labels, fontsize=9)
    axes.set(xlim=(0, 110), xlabel="training step time, % of built-in (shorter is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars, VARIANTS, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", help="measure only the models whose name contains this text")
    parser.add_argument("--rounds", type=int, help="timings per variant (default: by model)")
    parser.add_argument("--results", type=Path, help="JSON file to merge the results into")
    parser.add_argument("--chart", type=Path, help="image file to draw all results into")
    options = parser.parse_args()
    names = [name for name in MODELS if options.only in name] if options.only else DEFAULT_MODELS
    if not names:
        parser.error(f"--only {options.only!r} matches none of {list(MODELS)}")
    results = load_results(options.results) if options.results and options.results.exists() else {}

    def measure_rows() -> Iterator[list[object]]:
        for name in names:
            results[name] = measure_model(MODELS[name], options.rounds or MODELS[name].round_count)
            if options.results:
                save_results(results, options.results)
            yield format_row(name, results[name])

    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    print_environment()
    print_table(
        ["model", "framework", *VARIANTS, "speedup", "dropout overhead removed", "peak MB"],
        measure_rows(),
    )
    if options.chart:
        draw_chart(results, options.chart)


if __name__ == "__main__":
    main()
