"""The result of `predict` for one output array."""

from collections.abc import Iterable
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from .statistics import (
    PROBABILITIES_REQUIRED_MESSAGE,
    Average,
    Float64Array,
    OutputAccumulator,
    convert_to_sample_batch,
    parse_options,
)


class Prediction:
    """The statistics of one output array over many sub-networks.

    The `predict` functions and `from_samples` create it. All arrays but `samples` are float64.

    Attributes:
        mean: The arithmetic or geometric mean, with the shape of the output.
        var: The population variance about the arithmetic mean, with the same shape.
        networks: The number of sub-networks that were averaged.
        samples: With `keep_samples=True`, an array of shape `(networks, *shape)`. Otherwise None.
    """

    __module__ = "fastdrop"
    samples: NDArray[Any] | None = None  # The default for pickles that lack this attribute.

    def __init__(
        self,
        mean: Float64Array,
        var: Float64Array,
        networks: int,
        entropies: tuple[Float64Array, Float64Array] | None,
        samples: NDArray[Any] | None = None,
    ) -> None:
        self.mean, self.var, self.networks, self.samples = mean, var, networks, samples
        self._entropies = entropies

    @classmethod
    def from_samples(
        cls,
        samples: Iterable[ArrayLike],
        *,
        average: Average = "arithmetic",
        class_axis: int | None = -1,
        logits: bool = False,
    ) -> Self:
        """Compute the statistics of samples from any source, such as Keras or an ensemble.

        Args:
            samples: An array of shape `(sample_count, *shape)`, or any iterable of arrays of one
                `shape`. An iterator is consumed one sample at a time.
            average: "arithmetic", or "geometric" for class probabilities.
            class_axis: The axis of `shape` that holds the classes, or None if each value belongs
                to its own binary label.
            logits: Whether to apply softmax along `class_axis` (sigmoid for None) to each sample.

        Returns:
            A `Prediction` whose `samples` is None.

        Raises:
            TypeError: If a sample does not hold real numbers.
            ValueError: If `samples` is empty, their shapes differ, `logits=True` finds no class
                axis, or a geometric mean is requested of values that are not probabilities.

        Example:
            >>> prediction = fd.Prediction.from_samples([[0.5, 0.5], [1.0, 0.0]])
            >>> prediction.mean, prediction.var
            (array([0.75, 0.25]), array([0.0625, 0.0625]))
        """
        options = parse_options(
            average=average, class_axis=class_axis, logits=logits, keep_samples=False
        )
        accumulator = None
        for sample in samples:
            batch = convert_to_sample_batch(sample, "output")
            accumulator = accumulator or OutputAccumulator(batch, "output", options, 0)
            accumulator.add_samples(batch.values, [1.0])
        if accumulator is None:
            raise ValueError("samples is empty; pass one or more arrays of the same shape.")
        return cls(*accumulator.compute_statistics())

    @property
    def entropy(self) -> Float64Array:
        """The entropy of the arithmetic mean in nats: the total uncertainty.

        It has the shape of the output without the class axis. Raises ValueError unless the
        samples are class probabilities.
        """
        return self._get_entropies("entropy")[0]

    @property
    def mutual_information(self) -> Float64Array:
        """The part of `entropy` that is due to disagreement between the sub-networks (BALD).

        It has the same shape and requirements as `entropy`.
        """
        return self._get_entropies("mutual_information")[1]

    def _get_entropies(self, statistic_name: str) -> tuple[Float64Array, Float64Array]:
        if self._entropies is None:
            raise ValueError(PROBABILITIES_REQUIRED_MESSAGE.format(statistic_name))
        return self._entropies

    def __repr__(self) -> str:
        return f"<Prediction shape={self.mean.shape} networks={self.networks}>"
