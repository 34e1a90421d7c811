"""Pickle format 1: the format number, attributes that subclasses add, and the state of a mask.

A state is a dict of built-in values, so a pickle names only public classes. Users store these
pickles: the keys of a state and their meanings must never change.
"""

from types import MemberDescriptorType
from typing import Any

from ._fastdrop import MaskView, create_view_from_bytes, create_view_from_key, parse_config
from .indexing import as_shape, broadcast_view, check_view_layout, remove_broadcast
from .keys import as_key
from .validation import as_int, as_ints, as_probability

PICKLE_FORMAT = 1

PickleState = dict[str, Any]


def check_pickle_format(state: PickleState) -> None:
    """Raise ValueError unless `state` has the format that this version reads."""
    if not isinstance(state, dict) or "format" not in state:
        raise ValueError("Invalid pickle state: the key 'format' is missing.")
    if state["format"] != PICKLE_FORMAT:
        raise ValueError(
            f"The pickle has format {state['format']}, but this version of fastdrop reads format "
            f"{PICKLE_FORMAT}; upgrade fastdrop."
        )


def get_added_attributes(instance: object, base: type) -> dict[str, Any]:
    """Return the attributes of `instance`, in its `__dict__` or in slots, that `base` lacks."""
    state: Any = object.__getstate__(instance)
    dict_attributes, slot_attributes = state if isinstance(state, tuple) else (state, {})
    added_slot_attributes = {
        name: value for name, value in slot_attributes.items() if name not in vars(base)
    }
    return (dict_attributes or {}) | added_slot_attributes


def restore_attributes(instance: object, attributes: dict[str, Any]) -> None:
    """Set the result of `get_added_attributes` on `instance`, bypassing any `__setattr__`."""
    for name, value in attributes.items():
        descriptor = getattr(type(instance), name, None)
        if isinstance(descriptor, MemberDescriptorType):
            descriptor.__set__(instance, value)
        else:
            vars(instance)[name] = value


def serialize_view(view: MaskView) -> PickleState:
    """Return the state of a mask. It holds the key if that determines the bits, or else the bits.

    "stored" records that the bits were in memory, so that loading restores `Mask.nbytes`.
    """
    key, packed_bytes = (view.origin or view).stream_key, None
    strides, offset = view.strides, view.offset
    if view.stored_bit_count and key is None:
        packed_view = remove_broadcast(view).pack()
        packed_bytes, strides, offset = (
            packed_view.get_stored_bytes().tobytes(),
            packed_view.strides,
            0,
        )
    return {
        "format": PICKLE_FORMAT,
        "p": view.config.p,
        "mode": view.config.mode,
        "training": view.config.training,
        "shape": view.shape,
        "strides": strides,
        "offset": offset,
        "key": key,
        "stored": bool(view.stored_bit_count),
        "bits": packed_bytes,
    }


def deserialize_view(state: PickleState) -> MaskView:
    """Invert `serialize_view`. Every entry is validated, because the kernel checks no bounds."""
    check_pickle_format(state)
    try:
        return _create_validated_view(state)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"the key {error} is missing." if isinstance(error, KeyError) else error
        raise ValueError(f"Invalid pickle state of a Mask: {reason}") from error


def _create_validated_view(state: PickleState) -> MaskView:
    config = parse_config(as_probability(state["p"], "p"), None, state["mode"], state["training"])
    shape, strides = as_shape(state["shape"]), as_ints(state["strides"], "strides")
    offset, key, packed_bytes = as_int(state["offset"], "offset"), state["key"], state["bits"]
    check_view_layout(shape, strides, offset)
    if key is not None and (packed_bytes is not None or not config.training):
        raise ValueError(
            f"key={key} requires bits=None and training=True, got bits of type "
            f"{type(packed_bytes).__name__} and training={config.training}."
        )
    requires_key_or_bits = 0 not in shape and (config.training or state["stored"])
    if requires_key_or_bits and key is None and packed_bytes is None:
        raise ValueError(f"shape={shape} requires key or bits, but both are None.")

    contiguous_view = create_view_from_key(shape, config, 0 if key is None else as_key(key))
    strided_view = contiguous_view.view(shape, strides, offset)
    if packed_bytes is not None:
        stored_shape = remove_broadcast(strided_view).shape
        return broadcast_view(create_view_from_bytes(stored_shape, config, packed_bytes), shape)
    if key is None and config.training:  # The mask is empty, and must not report a key.
        return create_view_from_bytes(shape, config, b"")
    return contiguous_view.pack() if state["stored"] else strided_view
