"""List the 16 sub-networks of a network with 2 inputs and 2 hidden units, then average them."""

from itertools import product

import numpy as np

import fastdrop as fd

INPUT_KEEP_PROB, HIDDEN_KEEP_PROB = 0.8, 0.5
HIDDEN_WEIGHTS = np.array([[1.0, -1.5], [-0.5, 2.0]])
OUTPUT_WEIGHTS = np.array([[1.0, -1.0], [-0.5, 0.5]])
X = np.array([1.5, 1.0])


def compute_hidden(inputs: np.ndarray) -> np.ndarray:
    return np.maximum(inputs @ HIDDEN_WEIGHTS, 0)


def compute_output(hidden: np.ndarray) -> np.ndarray:
    exponentials = np.exp(hidden @ OUTPUT_WEIGHTS)
    return exponentials / exponentials.sum()


def run_network(x: np.ndarray) -> np.ndarray:
    hidden = compute_hidden(fd.dropout(x, keep_prob=INPUT_KEEP_PROB, mode="classic"))
    return compute_output(fd.dropout(hidden, keep_prob=HIDDEN_KEEP_PROB, mode="classic"))


def main() -> None:
    print("x1 x2 h1 h2  probability  P(class 0)")
    keep_probs = np.repeat([INPUT_KEEP_PROB, HIDDEN_KEEP_PROB], 2)
    weighted_sum = 0.0
    for keep_mask in product([True, False], repeat=4):
        input_mask = fd.Mask.from_array(keep_mask[:2], keep_prob=INPUT_KEEP_PROB, mode="classic")
        hidden_mask = fd.Mask.from_array(keep_mask[2:], keep_prob=HIDDEN_KEEP_PROB, mode="classic")
        output = compute_output(hidden_mask.apply(compute_hidden(input_mask.apply(X))))[0]
        probability = np.where(keep_mask, keep_probs, 1 - keep_probs).prod()
        weighted_sum += probability * output
        unit_states = " ".join("on" if is_kept else " -" for is_kept in keep_mask)
        print(unit_states, f"{probability:12.2f}{output:12.4f}")

    predictions = {
        "exact mean": fd.predict(run_network, X, method="exact"),
        "mean of 20 samples": fd.predict(run_network, X, samples=20, rng=0),
        "mean of 2000 samples": fd.predict(run_network, X, samples=2000, rng=0),
        "exact geometric mean": fd.predict(run_network, X, method="exact", average="geometric"),
        "weight scaling": fd.predict(run_network, X, method="scale"),
    }
    print(f"\n{'weighted sum of the above':<28}{weighted_sum:8.4f}")
    for name, prediction in predictions.items():
        print(f"{name:<28}{prediction.mean[0]:8.4f}")


if __name__ == "__main__":
    main()
