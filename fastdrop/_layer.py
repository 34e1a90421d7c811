"""The `Dropout` layer for NumPy models."""

from typing import Any, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._core import (
    PICKLE_FORMAT,
    Ints,
    Mask,
    Mode,
    PickleState,
    Probability,
    Seed,
    Shape,
    as_axes,
    as_float_array,
    as_generator,
    as_probability,
    check_pickle_format,
    get_added_attributes,
    parse_config,
    parse_drop_probability,
    prediction_context,
    restore_attributes,
)
from ._functions import dropout_backward, dropout_forward

# What `forward` saves for `backward`: the mask, the input's shape, and the layer's `training`.
_SavedState = tuple[Mask, Shape, bool]


class Dropout:
    """A dropout layer that saves the mask of each forward pass for one backward pass.

    A new layer is in training mode. A layer is not thread-safe.

    Args:
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `dropout`.
        shared_axes: Axes along which the mask is broadcast.
        rng: Anything that `np.random.default_rng` accepts. A seed is converted to a generator
            once, so each call gets a new mask. None uses a generator that the operating system
            seeds, and that `np.random.seed` does not affect.

    Attributes:
        training: True in training mode, and False in evaluation mode.

    Raises:
        ValueError: If the probability is outside [0, 1], `mode` is unknown, or an axis is repeated.
        TypeError: If both `p` and `keep_prob` are set, or an argument has the wrong type.

    Example:
        >>> layer = fd.Dropout(0.5, rng=0)
        >>> layer(np.ones(8))
        array([2., 2., 2., 0., 2., 0., 2., 0.])
        >>> layer.eval()(np.ones(8))
        array([1., 1., 1., 1., 1., 1., 1., 1.])
    """

    __module__ = "fastdrop"  # Pickles must refer to the public name.
    # With slots, `vars(self)` holds only the attributes that users and subclasses add.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_keep_prob",
        "_mode",
        "_p",
        "_rng",
        "_saved_state",
        "_shared_axes",
        "training",
    )

    def __init__(
        self,
        p: Probability = None,
        *,
        keep_prob: Probability = None,
        mode: Mode = "inverted",
        shared_axes: Ints = (),
        rng: Seed = None,
    ) -> None:
        config = parse_config(p, keep_prob, mode)
        self._p, self._mode = config.p, config.mode
        # Stored separately, because `1 - (1 - keep_prob)` need not equal `keep_prob`.
        self._keep_prob = 1.0 - config.p if keep_prob is None else float(keep_prob)
        self._shared_axes = as_axes(shared_axes)
        self._saved_state: _SavedState | None = None
        self.rng = rng
        self.training = True

    @property
    def p(self) -> float:
        """The drop probability. Assigning to it also updates `keep_prob`."""
        return self._p

    @p.setter
    def p(self, value: SupportsFloat) -> None:
        self._p = as_probability(value, "p")
        self._keep_prob = 1.0 - self._p

    @property
    def keep_prob(self) -> float:
        """The keep probability. Assigning to it also updates `p`."""
        return self._keep_prob

    @keep_prob.setter
    def keep_prob(self, value: SupportsFloat) -> None:
        keep_prob = as_probability(value, "keep_prob")
        self._p, self._keep_prob = parse_drop_probability(None, keep_prob), keep_prob

    @property
    def rng(self) -> np.random.Generator | None:
        """The generator of keys, or None for the default generator. A seed can be assigned."""
        return self._rng

    @rng.setter
    def rng(self, value: Seed) -> None:
        self._rng = None if value is None else as_generator(value)

    @property
    def mode(self) -> Mode:
        """The scaling mode: "inverted", "classic", "unscaled" or "alpha"."""
        return self._mode

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes along which the mask is broadcast."""
        return self._shared_axes

    @property
    def mask(self) -> Mask | None:
        """The mask that `forward` saved, or None before `forward` and after `backward`."""
        saved_state = self._get_saved_state()
        return None if saved_state is None else saved_state[0]

    def train(self, mode: bool = True, /) -> Self:
        """Switch to training mode, or to evaluation mode.

        Args:
            mode: The new value of `training`.

        Returns:
            This layer.

        Raises:
            TypeError: If `mode` is not a bool.

        Example:
            >>> fd.Dropout().train(False).training
            False
        """
        if not isinstance(mode, bool | np.bool_):
            raise TypeError(f"train() got mode={mode!r}; pass True or False.")
        self.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, and return this layer."""
        return self.train(False)

    def forward(self, x: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Apply dropout and save the mask, which replaces any earlier one. `layer(x)` calls this.

        Args:
            x: A float16, bfloat16, float32 or float64 array that has the axes in `shared_axes`.
            out: An array with the shape and dtype of `x` for the result. It may be `x`.

        Returns:
            An array with the shape and dtype of `x`, as `dropout` returns it.

        Raises:
            ValueError: If `x` lacks a shared axis, or `out` is invalid as described in `dropout`.
            TypeError: If `x` is not floating-point, or `out` has another dtype.

        Example:
            >>> layer = fd.Dropout(0.2, shared_axes=0)
            >>> layer.forward(np.ones((3, 4))).shape, layer.mask.shape
            ((3, 4), (1, 4))
        """
        y, mask = dropout_forward(
            x,
            self._p,
            training=self.training,
            mode=self._mode,
            shared_axes=self._shared_axes,
            rng=self._rng,
            out=out,
        )
        self._set_saved_state((mask, y.shape, bool(self.training)))
        return y

    def __call__(self, x: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Call `forward`."""
        return self.forward(x, out=out)

    def backward(self, grad: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Compute the gradient with respect to the last input, and release the saved mask.

        Args:
            grad: The gradient with respect to the output, with the shape of the last input.
            out: An array with the shape and dtype of `grad` for the result. It may be `grad`.

        Returns:
            An array with the shape and dtype of `grad`.

        Raises:
            RuntimeError: If no mask is saved, or `training` has changed since `forward`.
            ValueError: If `grad` or `out` has the wrong shape.
            TypeError: If `grad` is not floating-point, or `out` has another dtype.

        Example:
            >>> layer = fd.Dropout(0.5)
            >>> y = layer(np.ones(100))
            >>> np.array_equal(layer.backward(np.ones(100)), y)
            True
        """
        saved_state = self._get_saved_state()
        if saved_state is None:
            raise RuntimeError(
                "Dropout.backward() requires a saved mask, but layer.mask is None. Call forward() "
                "before each backward(), or use dropout_forward() to manage several masks."
            )
        mask, input_shape, was_training = saved_state
        if was_training != bool(self.training):
            raise RuntimeError(
                f"training was {was_training} in forward() and is now {self.training}; "
                "call backward() before train() or eval()."
            )
        grad = as_float_array(grad, "grad")
        if grad.shape != input_shape:
            raise ValueError(
                f"grad has shape {grad.shape}; pass one with the input's shape, {input_shape}."
            )
        input_grad = dropout_backward(grad, mask, out=out)
        self._set_saved_state(None)
        return input_grad

    def _get_saved_state(self) -> _SavedState | None:
        """Return what `forward` saved. Each pass of `predict` has a separate saved state."""
        if (saved_states := prediction_context.saved_states) is None:
            return self._saved_state
        entry: tuple[Dropout, _SavedState | None] = saved_states.get(id(self), (self, None))
        return entry[1]

    def _set_saved_state(self, saved_state: _SavedState | None) -> None:
        if (saved_states := prediction_context.saved_states) is None:
            self._saved_state = saved_state
        else:
            # The reference to the layer prevents another layer from reusing its id.
            saved_states[id(self)] = self, saved_state

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(p={self._p:.12g}, keep_prob={self._keep_prob:.12g}, "
            f"mode={self._mode!r}, shared_axes={self._shared_axes}, training={self.training})"
        )

    def __getstate__(self) -> PickleState:
        return {
            "format": PICKLE_FORMAT,
            "p": self._p,
            "keep_prob": self._keep_prob,
            "mode": self._mode,
            "shared_axes": self._shared_axes,
            "training": bool(self.training),
            # The object, not its state: layers that share a generator still do after unpickling.
            "rng": self._rng,
            "attributes": get_added_attributes(self, Dropout),
        }

    def __setstate__(self, state: PickleState) -> None:
        check_pickle_format(state)
        Dropout.__init__(
            self, state["p"], mode=state["mode"], shared_axes=state["shared_axes"], rng=state["rng"]
        )
        self._keep_prob = as_probability(state["keep_prob"], "keep_prob")
        self.training = state["training"]
        restore_attributes(self, state["attributes"])
