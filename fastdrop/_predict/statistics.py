"""Weighted statistics of one output array, in memory that is independent of the sample count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._core import Shape, as_base_array, as_int, check_choice

Average = Literal["arithmetic", "geometric"]
Float64Array = NDArray[np.float64]

PROBABILITIES_REQUIRED_MESSAGE = (
    "{} needs class probabilities: two or more non-negative values along class_axis that sum to 1, "
    "or with class_axis=None any values from 0 to 1. If the model returns those, pass their "
    "class_axis, or None after a sigmoid. If it returns logits, pass logits=True to apply softmax."
)

# Large outputs are processed in slices of this size, so that temporaries stay in the CPU cache.
# Small outputs are buffered up to it, because NumPy's overhead per call can exceed a small model's.
_SLICE_ELEMENTS = 2**15
_MAX_PENDING_SAMPLES = 32

# The epsilon and the smallest normal value of each dtype. Other dtypes count as float64.
_FLOAT_LIMITS = {
    "float16": (2.0**-10, 2.0**-14),
    "bfloat16": (2.0**-7, 2.0**-126),
    "float32": (2.0**-23, 2.0**-126),
    "float64": (2.0**-52, 2.0**-1022),
}


@dataclass(frozen=True, kw_only=True)
class StatisticsOptions:
    """The validated arguments that every `predict` has in common."""

    is_geometric: bool
    class_axis: int | None
    from_logits: bool
    keep_samples: bool


def parse_options(
    *, average: Average, class_axis: int | None, logits: bool, keep_samples: bool
) -> StatisticsOptions:
    """Validate the statistics arguments of a `predict` function."""
    check_choice(average, "average", get_args(Average))
    return StatisticsOptions(
        is_geometric=average == "geometric",
        class_axis=None if class_axis is None else as_int(class_axis, "class_axis"),
        from_logits=logits,
        keep_samples=keep_samples,
    )


class SampleBatch(NamedTuple):
    """One or more samples of an output array."""

    values: NDArray[Any]  # Shape: (sample_count, *output_shape).
    dtype_name: str  # The dtype that the model computed in. NumPy may lack it, as with bfloat16.

    @classmethod
    def from_sample(cls, sample: NDArray[Any]) -> "SampleBatch":
        """Return a batch that holds only `sample`."""
        return cls(sample[None], sample.dtype.type.__name__)


class Statistics(NamedTuple):
    """The arguments of `Prediction`."""

    mean: Float64Array
    var: Float64Array
    sample_count: int
    entropies: tuple[Float64Array, Float64Array] | None  # Entropy and mutual information.
    samples: NDArray[Any] | None


def _compute_clipped_log(
    probabilities: Float64Array, minimum: float = _FLOAT_LIMITS["float64"][1]
) -> Float64Array:
    """Return a finite logarithm, so that `0 * log(0)` evaluates to 0."""
    return np.log(np.maximum(probabilities, minimum))


def _compute_negative_entropy(probabilities: Float64Array) -> Float64Array:
    """Return the sum of `p * log(p)` over axis -2."""
    logs = _compute_clipped_log(probabilities)
    return np.einsum("...ci,...ci->...i", probabilities, logs)  # type: ignore[no-any-return]


def _compute_weighted_sum(weights: Float64Array, values: Float64Array) -> Float64Array:
    """Reduce axis 0 of `values`, which has one entry per weight."""
    if len(weights) == 1:
        return values[0] * weights[0]  # type: ignore[no-any-return]
    return weights.dot(values.reshape(len(weights), -1)).reshape(values.shape[1:])  # type: ignore[no-any-return]


def _apply_softmax(logits: NDArray[Any], axis: int | None) -> None:
    """Convert `logits` to probabilities in place. With `axis=None`, apply the sigmoid."""
    if axis is None:
        np.exp(np.negative(logits, out=logits), out=logits)
        logits += 1
        np.reciprocal(logits, out=logits)
    else:
        logits -= logits.max(axis, keepdims=True)
        np.exp(logits, out=logits)
        logits /= logits.sum(axis, keepdims=True)


class _MomentAccumulator:
    """Accumulates the weighted sum and the squared deviations of flattened samples.

    It merges the deviations of each batch about its own mean (Chan's parallel algorithm), so a
    large mean causes no cancellation.
    """

    def __init__(self, element_count: int) -> None:
        self.weighted_sum: Float64Array = np.zeros(element_count)
        self.squared_deviations: Float64Array = np.zeros(element_count)
        self.total_weight = 0.0

    def add_samples(self, samples: NDArray[Any], weights: Float64Array) -> None:
        batch_weight = weights.sum()
        merge_factor = self.total_weight / (self.total_weight + batch_weight) * batch_weight
        slice_length = max(1, _SLICE_ELEMENTS // len(weights))
        for start in range(0, self.weighted_sum.size, slice_length):
            elements = slice(start, start + slice_length)
            values = samples[:, elements].astype(float)
            batch_sum = _compute_weighted_sum(weights, values)
            batch_mean = batch_sum / batch_weight
            if len(weights) > 1:
                values -= batch_mean
                np.square(values, out=values)
                self.squared_deviations[elements] += _compute_weighted_sum(weights, values)
            if self.total_weight:
                batch_mean -= self.weighted_sum[elements] / self.total_weight
                squared_shift = np.square(batch_mean, out=batch_mean)
                self.squared_deviations[elements] += merge_factor * squared_shift
            self.weighted_sum[elements] += batch_sum
        self.total_weight += batch_weight


class _EntropyAccumulator:
    """Accumulates each sample's entropy and, for a geometric mean, its log-probabilities.

    An output is viewed with the shape `(outer, classes, inner)`, where `outer` and `inner` merge
    the axes before and after the class axis. A binary label has one stored class.
    """

    def __init__(
        self, shape: Shape, class_axis: int | None, dtype_name: str, *, is_geometric: bool
    ) -> None:
        self.is_binary = class_axis is None
        if class_axis is None:
            self.view_shape, self.entropy_shape = (prod(shape), 1, 1), shape
        else:
            outer_shape, inner_shape = shape[:class_axis], shape[class_axis + 1 :]
            self.view_shape = prod(outer_shape), shape[class_axis], prod(inner_shape)
            self.entropy_shape = outer_shape + inner_shape
        self.epsilon, self.min_probability = _FLOAT_LIMITS.get(dtype_name, _FLOAT_LIMITS["float64"])
        self.negative_entropy_sum = np.zeros(self.view_shape[::2])
        self.log_sum = np.zeros(self.view_shape) if is_geometric else None

    def try_add_samples(self, samples: NDArray[Any], weights: Float64Array) -> bool:
        """Return False, which invalidates this object, if `samples` are not probabilities."""
        samples = samples.reshape(len(weights), *self.view_shape)
        for outer, inner in self._iterate_slices(len(weights)):
            values = samples[:, outer, :, inner]
            if not self._are_probabilities(values):
                return False
            probabilities = self._add_complement_class(values.astype(float))
            if self.log_sum is not None:
                logs = _compute_clipped_log(probabilities, self.min_probability)
                log_sum = _compute_weighted_sum(weights, logs)
                if self.is_binary:
                    log_sum = log_sum[:, :1] - log_sum[:, 1:]  # The log-odds.
                self.log_sum[outer, :, inner] += log_sum
            self.negative_entropy_sum[outer, inner] += _compute_weighted_sum(
                weights, _compute_negative_entropy(probabilities)
            )
        return True

    def compute_entropies(
        self, mean: Float64Array, total_weight: float
    ) -> tuple[Float64Array, Float64Array]:
        """Return the entropy of `mean` and the mutual information. This overwrites the sums."""
        entropy = np.empty_like(self.negative_entropy_sum)
        for outer, inner in self._iterate_slices(1):
            probabilities = mean.reshape(self.view_shape)[outer, :, inner]
            probabilities = self._add_complement_class(probabilities)
            # Subtraction, unlike negation, turns 0.0 into +0.0.
            entropy[outer, inner] = 0.0 - _compute_negative_entropy(probabilities)
        mutual_information = self.negative_entropy_sum
        mutual_information /= total_weight
        mutual_information += entropy
        np.maximum(mutual_information, 0, out=mutual_information)  # Removes rounding errors.
        return entropy.reshape(self.entropy_shape), mutual_information.reshape(self.entropy_shape)

    def compute_geometric_mean(self, total_weight: float) -> Float64Array:
        """Return the normalized geometric mean. This overwrites the sums."""
        assert self.log_sum is not None
        for outer, inner in self._iterate_slices(1):
            mean_logs = self.log_sum[outer, :, inner]
            mean_logs /= total_weight
            _apply_softmax(mean_logs, None if self.is_binary else 1)
        return self.log_sum

    def _iterate_slices(self, sample_count: int) -> Iterator[tuple[slice, slice]]:
        """Yield slices of the outer and inner axes that select about `_SLICE_ELEMENTS`."""
        outer_length, class_count, inner_length = self.view_shape
        inner_step = max(1, _SLICE_ELEMENTS // (class_count * sample_count))
        outer_step = max(1, inner_step // max(1, inner_length))
        for outer in range(0, outer_length, outer_step):
            for inner in range(0, inner_length, inner_step):
                yield slice(outer, outer + outer_step), slice(inner, inner + inner_step)

    def _add_complement_class(self, values: Float64Array) -> Float64Array:
        return np.concatenate([values, 1 - values], axis=-2) if self.is_binary else values

    def _are_probabilities(self, values: NDArray[Any]) -> bool:
        if not values.min() >= 0:  # Also rejects NaN.
            return False
        if self.is_binary:
            return bool(values.max() <= 1)
        class_sums = np.einsum("...ci->...i", values, dtype=float)
        return bool(abs(class_sums - 1).max() <= self.epsilon**0.5)


class OutputAccumulator:
    """Accumulates all statistics of one array in a model's output."""

    def __init__(
        self, first_batch: SampleBatch, name: str, options: StatisticsOptions, total_samples: int
    ) -> None:
        """Allocate for `total_samples` like those of `first_batch`, which is not added yet."""
        self.name, self.options = name, options
        self.shape: Shape = first_batch.values.shape[1:]
        self.dtype, dtype_name = first_batch.values.dtype, first_batch.dtype_name
        self.is_floating_point = dtype_name in _FLOAT_LIMITS
        if self.dtype.kind not in "biuf" and not self.is_floating_point:
            raise TypeError(
                f"The model's {name} has dtype {self.dtype}; it must hold real numbers."
            )

        class_axis, ndim = options.class_axis, len(self.shape)
        has_classes = class_axis is None or (
            -ndim <= class_axis < ndim and self.shape[class_axis] > 1
        )
        self.class_axis = class_axis % ndim if has_classes and class_axis is not None else None
        if options.from_logits:
            if not has_classes:
                raise ValueError(
                    f"logits=True needs two or more classes along class_axis={class_axis}, but "
                    f"the model's {name} has shape {self.shape}. Return only the logits, and pass "
                    "their class_axis, or class_axis=None for binary labels."
                )
            self.dtype = np.result_type(self.dtype, np.float32)
            dtype_name = self.dtype.name

        element_count = prod(self.shape)
        self.sample_count = 0
        self.samples: NDArray[Any] | None = None
        if options.keep_samples:
            self.samples = np.empty((total_samples, *self.shape), self.dtype)
        self.moments = _MomentAccumulator(element_count)
        self.entropies: _EntropyAccumulator | None = None
        if has_classes:
            self.entropies = _EntropyAccumulator(
                self.shape, self.class_axis, dtype_name, is_geometric=options.is_geometric
            )
        pending_capacity = min(_MAX_PENDING_SAMPLES, _SLICE_ELEMENTS // (element_count + 1))
        self.pending_samples = np.empty((pending_capacity, element_count))
        self.pending_weights: list[float] = []

    def add_samples(self, samples: NDArray[Any], weights: Sequence[float]) -> None:
        """Add `samples` of shape `(len(weights), *self.shape)`. No reference to them is kept."""
        if samples.shape[1:] != self.shape:
            raise ValueError(
                f"The model's {self.name} had shape {self.shape} and then {samples.shape[1:]}; "
                "it must have one shape in all samples."
            )
        if self.options.from_logits:
            samples = samples.astype(self.dtype)
            with np.errstate(all="ignore"):
                _apply_softmax(samples, None if self.class_axis is None else self.class_axis + 1)
        if self.samples is not None:
            self.samples[self.sample_count : self.sample_count + len(samples)] = samples
        # For a geometric mean, the first sample is validated before the model runs again.
        needs_validation = self.options.is_geometric and self.sample_count == 0
        self.sample_count += len(samples)
        if not any(weights):
            return
        flat_samples = samples.reshape(len(samples), prod(self.shape))
        if len(samples) > 1 or len(self.pending_samples) < 2 or needs_validation:
            self._accumulate_samples(flat_samples, weights)
            return
        self.pending_samples[len(self.pending_weights)] = flat_samples
        self.pending_weights += weights
        if len(self.pending_weights) == len(self.pending_samples):
            self._flush_pending_samples()

    def compute_statistics(self) -> Statistics:
        """Return the results. They overwrite the sums, so this must be the last call."""
        self._flush_pending_samples()
        mean, var = self.moments.weighted_sum, self.moments.squared_deviations
        total_weight, entropies = self.moments.total_weight, None
        with np.errstate(all="ignore"):
            mean /= total_weight
            var /= total_weight
            if self.entropies is not None:
                entropies = self.entropies.compute_entropies(mean, total_weight)
                if self.options.is_geometric:
                    mean = self.entropies.compute_geometric_mean(total_weight)
        mean, var = mean.reshape(self.shape), var.reshape(self.shape)
        return Statistics(mean, var, self.sample_count, entropies, self.samples)

    def _flush_pending_samples(self) -> None:
        if weights := self.pending_weights:
            self._accumulate_samples(self.pending_samples[: len(weights)], weights)
            self.pending_weights = []

    def _accumulate_samples(self, samples: NDArray[Any], weights: Sequence[float]) -> None:
        weight_array = np.array(weights)
        with np.errstate(all="ignore"):
            if self.entropies and not self.entropies.try_add_samples(samples, weight_array):
                self.entropies = None
            if self.options.is_geometric and self.entropies is None:
                statistic = f"average='geometric' of {self.name}"
                raise ValueError(PROBABILITIES_REQUIRED_MESSAGE.format(statistic))
            self.moments.add_samples(samples, weight_array)


def convert_to_sample_batch(leaf: object, name: str) -> SampleBatch:
    """Convert one array-like sample. `name` is for error messages."""
    try:
        return SampleBatch.from_sample(as_base_array(leaf, name))
    except ValueError as error:
        raise ValueError(
            f"The model's {name} cannot be converted to an array; return arrays of different "
            "shapes in a tuple."
        ) from error
