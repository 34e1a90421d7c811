"""The public `Mask` class, a wrapper around the extension's `MaskView`."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ._fastdrop import (
    MaskView,
    apply_mask,
    create_keyed_view,
    create_mask,
    create_view_from_bools,
    parse_config,
    set_mask_type,
)
from .indexing import Index, as_shape, broadcast_view, index_view
from .keys import Seed
from .serialization import (
    PickleState,
    deserialize_view,
    get_added_attributes,
    restore_attributes,
    serialize_view,
)
from .validation import Ints, Mode, Probability, Shape


class Mask:
    """An immutable dropout mask, together with the `p` and `mode` that set its scaling.

    The constructor stores only a key, so it takes constant time and memory for any shape. The
    bits are generated when they are used. `np.asarray(mask)` is True where an element is kept.

    Args:
        shape: The shape of the mask, with fewer than 2**63 elements.
        p: The drop probability, in [0, 1]. Default: 0.5.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `dropout`.
        rng: The source of the key, as in `dropout`.
        key: An int in [0, 2**128) that determines the bits. Mutually exclusive with `rng`.

    Raises:
        ValueError: If `shape`, a probability or `key` is out of range, or `mode` is unknown.
        TypeError: If mutually exclusive arguments are both set, or one has the wrong type.

    Example:
        >>> mask = fd.Mask((2, 4), 0.25, key=7)
        >>> mask
        <Mask shape=(2, 4) p=0.25 mode='inverted' training=True nbytes=0>
        >>> np.asarray(mask).astype(int)
        array([[0, 1, 1, 1],
               [1, 1, 0, 1]])
    """

    __module__ = "fastdrop"  # Pickles must refer to the public name.
    __slots__ = ("_view",)
    _view: MaskView

    # Makes ufuncs reject a mask, because `x * mask` would omit the scaling.
    __array_ufunc__ = None

    def __init__(
        self,
        shape: Ints,
        p: Probability = None,
        *,
        keep_prob: Probability = None,
        mode: Mode = "inverted",
        rng: Seed = None,
        key: int | None = None,
    ) -> None:
        self._view = create_keyed_view(as_shape(shape), parse_config(p, keep_prob, mode), rng, key)

    @staticmethod
    def from_array(
        kept: ArrayLike,
        p: Probability = None,
        *,
        keep_prob: Probability = None,
        mode: Mode = "inverted",
    ) -> "Mask":
        """Create a mask from a copy of a bool array.

        Args:
            kept: A bool array of any shape, True where an element is kept.
            p: The drop probability, which only sets the scaling. The modes "inverted" and
                "alpha" require it or `keep_prob`. Default in the other modes: 0.5.
            keep_prob: `1 - p`. Mutually exclusive with `p`.
            mode: "inverted", "classic", "unscaled" or "alpha", as in `dropout`.

        Returns:
            A mask with the shape of `kept`, which stores one bit per element.

        Raises:
            TypeError: If `kept` is not of dtype bool, or a required probability is missing.
            ValueError: If the probability is outside [0, 1], or `mode` is unknown.

        Example:
            >>> fd.Mask.from_array([True, False, True], 0.5).apply([1.0, 2.0, 3.0])
            array([2., 0., 6.])
        """
        config = parse_config(p, keep_prob, mode)
        if p is None and keep_prob is None and mode in ("inverted", "alpha"):
            raise TypeError(
                f"mode={mode!r} scales by a factor that depends on the drop probability; pass p or "
                "keep_prob, or mode='unscaled' for no scaling."
            )
        return create_mask(create_view_from_bools(kept, config))

    @property
    def shape(self) -> Shape:
        """The shape of the mask, which has length 1 on the shared axes of a dropout call."""
        return self._view.shape

    @property
    def p(self) -> float:
        """The drop probability."""
        return self._view.config.p

    @property
    def mode(self) -> Mode:
        """The scaling mode: "inverted", "classic", "unscaled" or "alpha"."""
        return self._view.config.mode

    @property
    def training(self) -> bool:
        """False if the mask comes from a call with `training=False`, and otherwise True."""
        return self._view.config.training

    @property
    def nbytes(self) -> int:
        """The size in bytes of the stored bits. A view reports the storage of its base mask."""
        return (self._view.stored_bit_count + 7) // 8

    @property
    def key(self) -> int | None:
        """The key for which `Mask(shape, p, key=key)` has the same bits, or None if unknown."""
        view = self._view.origin or self._view
        c_order_strides = view.view(view.shape, None, 0).strides
        is_stream_prefix = view.offset == 0 and view.strides == c_order_strides
        return view.stream_key if is_stream_prefix else None

    def apply(self, x: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Run the forward pass of dropout with this mask, including the scaling.

        Args:
            x: A floating-point array, to whose shape this mask must broadcast.
            out: An array with the shape and dtype of `x` for the result. It may be `x`.

        Returns:
            An array with the shape and dtype of `x`, which is `out` if that is given.

        Raises:
            ValueError: If a shape does not match, or `out` is read-only or overlaps itself.
            TypeError: If `x` is not floating-point, or `out` has another dtype.

        Example:
            >>> fd.Mask.from_array([True, False], 0.5).apply(np.ones((2, 2)))
            array([[2., 0.],
                   [2., 0.]])
        """
        return apply_mask(self, x, out, backward=False)

    def packbits(self) -> NDArray[np.uint8]:
        """Return `np.packbits(mask, axis=None, bitorder="little")`, with no temporary bools."""
        return self._view.pack().get_stored_bytes()

    def broadcast_to(self, shape: Ints) -> "Mask":
        """Broadcast this mask as `np.broadcast_to` does, in constant time.

        Args:
            shape: The target shape.

        Returns:
            A view of this mask with that shape.

        Raises:
            ValueError: If this mask does not broadcast to `shape`.

        Example:
            >>> fd.Mask((1, 4)).broadcast_to((3, 4)).shape
            (3, 4)
        """
        return create_mask(broadcast_view(self._view, as_shape(shape)))

    def __getitem__(self, index: Index) -> "Mask":
        """Select a window of this mask by NumPy's basic indexing, in constant time.

        Args:
            index: Ints, slices, `...` and None.

        Returns:
            A view of this mask. The cost of applying or pickling it depends on its own size, not
            on the size of this mask.

        Raises:
            IndexError: If `index` is out of range or has too many entries.
            TypeError: If `index` has an entry of another type, such as a list.

        Example:
            >>> fd.Mask((10**9, 10**9))[5, -3:].shape
            (3,)
        """
        return create_mask(index_view(self._view, index))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("Converting a Mask to an array requires a copy; omit copy=False.")
        keep_mask = self._view.unpack()
        return keep_mask if dtype is None else keep_mask.astype(dtype, copy=False)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Mask has no truth value; use np.asarray(mask).any() or .all().")

    def __mul__(self, other: object) -> NoReturn:
        raise TypeError("Multiplying by a Mask would omit the scaling; use mask.apply(x).")

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return (
            f"<Mask shape={self.shape} p={self.p:g} mode={self.mode!r} "
            f"training={self.training} nbytes={self.nbytes}>"
        )

    def __getstate__(self) -> PickleState:
        state = serialize_view(self._view)
        if attributes := get_added_attributes(self, Mask):
            state["attributes"] = attributes
        return state

    def __setstate__(self, state: PickleState) -> None:
        self._view = deserialize_view(state)
        restore_attributes(self, state.get("attributes", {}))


set_mask_type(Mask)
