"""Train a network without dropout, with inverted and with classic dropout, and compare."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from image_data import DataError, Images, load_digits, load_mnist_format
from matplotlib.figure import Figure
from mlp import MLP
from tqdm import tqdm

import fastdrop as fd

HIDDEN_WIDTHS = [512, 512]
DROP_PROBABILITIES = [0.2, 0.5, 0.5]
BATCH_SIZE = 100
INITIAL_LEARNING_RATE = 0.05  # Decays linearly to 0.
SAMPLE_COUNTS = [1, 10, 20, 50]
AVERAGES = ["arithmetic", "geometric"]


class Score(NamedTuple):
    train_error: float  # In percent.
    test_error: float
    log_loss: float  # On the test images.


class Run(NamedTuple):
    curve: list[Score]  # With weight scaling, after each epoch.
    ensembles: dict[str, list[Score]]  # By average, for each of SAMPLE_COUNTS.


def evaluate(model: MLP, train: Images, test: Images, **predict_options: Any) -> Score:
    train_probs = fd.predict(model, train.pixels, **predict_options).mean
    test_probs = fd.predict(model, test.pixels, **predict_options).mean
    true_class_probs = test_probs[np.arange(len(test_probs)), test.labels]
    return Score(
        100 * np.mean(train_probs.argmax(axis=1) != train.labels),
        100 * np.mean(test_probs.argmax(axis=1) != test.labels),
        -np.mean(np.log(np.maximum(true_class_probs, np.finfo("float32").tiny))),
    )


def train_and_evaluate(name: str, train: Images, test: Images, epochs: int, seed: int) -> Run:
    rng = np.random.default_rng(seed)
    if name == "no dropout":
        dropouts = [fd.Dropout(0, rng=rng) for _ in DROP_PROBABILITIES]
    else:
        dropouts = [fd.Dropout(p, mode=name, rng=rng) for p in DROP_PROBABILITIES]
    class_count = 1 + max(train.labels.max(), test.labels.max())
    model = MLP([train.pixels.shape[1], *HIDDEN_WIDTHS, class_count], dropouts, rng)

    curve, image_count = [], len(train.labels)
    for epoch in (progress := tqdm(range(epochs), desc=name, unit="epoch")):
        order = rng.permutation(image_count)
        for start in range(0, image_count, BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            learning_rate = INITIAL_LEARNING_RATE * (1 - (epoch + start / image_count) / epochs)
            model.train_step(train.pixels[batch], train.labels[batch], learning_rate)
        curve.append(evaluate(model, train, test, method="scale"))
        progress.set_postfix_str(f"test error {curve[-1].test_error:.2f}%")

    ensembles = {}
    for average in [] if name == "no dropout" else AVERAGES:
        sample_counts = tqdm(SAMPLE_COUNTS, desc=f"{name}, {average} means", unit="ensemble")
        ensembles[average] = [
            evaluate(model, train, test, samples=sample_count, average=average, rng=seed)
            for sample_count in sample_counts
        ]
    return Run(curve, ensembles)


def print_table(runs: dict[str, Run]) -> None:
    print("| training | prediction | train error | test error | log-loss |\n|---|---|---|---|---|")
    for name, (curve, ensembles) in runs.items():
        rows = {"weight scaling" if ensembles else "the one network": curve[-1]}
        if not ensembles:
            best = min(curve, key=lambda score: score.log_loss)
            rows[f"stopped at its best log-loss, epoch {curve.index(best) + 1}"] = best
        for average, scores in ensembles.items():
            for sample_count, score in zip(SAMPLE_COUNTS, scores, strict=True):
                rows[f"{average} mean of {sample_count}"] = score
        for method, score in rows.items():
            errors = f"{score.train_error:.2f}% | {score.test_error:.2f}%"
            print(f"| {name} | {method} | {errors} | {score.log_loss:.3f} |")


def draw_figure(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    error_axes, loss_axes, ensemble_axes = figure.subplots(1, 3)
    for color, (name, (curve, ensembles)) in zip(["C3", "C0", "C2"], runs.items(), strict=True):
        epochs, (train_error, test_error, log_loss) = range(1, len(curve) + 1), np.transpose(curve)
        error_axes.plot(epochs, test_error, color=color)
        error_axes.plot(epochs, train_error, ":", color=color)
        loss_axes.plot(epochs, log_loss, color=color, label=name)
        ensemble_axes.axhline(test_error[-1], color=color, linewidth=1)
        for style, scores in zip(["o--", "s:"], ensembles.values(), strict=False):
            ensemble_axes.plot(
                SAMPLE_COUNTS, [score.test_error for score in scores], style, color=color
            )
    for axes, styles in [
        (error_axes, {"test": "k-", "train": "k:"}),
        (
            ensemble_axes,
            {"weight scaling": "k-", "arithmetic mean": "ko--", "geometric mean": "ks:"},
        ),
    ]:
        axes.legend([axes.plot([], [], style)[0] for style in styles.values()], styles)
    loss_axes.legend()
    error_axes.set(title="Error while training", xlabel="epoch", ylabel="error (%)")
    loss_axes.set(title="Test log-loss while training", xlabel="epoch", ylabel="log-loss")
    ensemble_axes.set(
        title="Test error of ensembles", xlabel="networks", ylabel="error (%)", xscale="log"
    )
    ensemble_axes.set_xticks(SAMPLE_COUNTS, map(str, SAMPLE_COUNTS))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="MNIST-format files; default: digits"
    )
    parser.add_argument(
        "--train-size", type=int, default=10_000, help="maximum number of training images"
    )
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("train_mlp.png"))
    options = parser.parse_args()
    if min(options.train_size, options.epochs) < 1 or options.seed < 0:
        parser.error("--train-size and --epochs must be 1 or more, and --seed 0 or more.")
    if not options.figure.parent.is_dir():
        parser.error(f"The directory of --figure {options.figure} does not exist.")
    try:
        train, test = load_mnist_format(options.data) if options.data else load_digits()
    except DataError as error:
        parser.error(str(error))
    train = Images(*(array[: options.train_size] for array in train))
    mean_image = train.pixels.mean(axis=0)
    train, test = (Images(pixels - mean_image, labels) for pixels, labels in (train, test))

    names = ["no dropout", "inverted", "classic"]
    runs = {
        name: train_and_evaluate(name, train, test, options.epochs, options.seed) for name in names
    }
    print_table(runs)
    draw_figure(runs, options.figure)
    print(f"\nSaved {options.figure}")


if __name__ == "__main__":
    main()
