"""The slow paths of the NumPy binding: conversion of array-likes, and their error messages."""

from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRIMITIVE_REMEDY = (
    "To differentiate through dropout, define a primitive whose forward pass is mask.apply(x) and "
    "whose backward pass is fd.dropout_backward(grad, mask), for a mask from fd.Mask(x.shape, p)."
)
_JAX_REMEDY = "Use fastdrop.jax.dropout, which works under jit and grad."
_REMEDY_BY_PACKAGE = {
    "torch": "Use fastdrop.torch.dropout, which supports autograd.",
    "jax": _JAX_REMEDY,
    "jaxlib": _JAX_REMEDY,
    "autograd": _PRIMITIVE_REMEDY,
}


def convert_to_array(value: object, name: str) -> NDArray[Any]:
    """Like `np.asarray`, but reject the types for which it would silently lose information."""
    module_name = type(value).__module__
    if isinstance(value, np.ndarray) and np.ma.isMaskedArray(value):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost; pass {name}.filled(0)."
        )
    if module_name.startswith("scipy.sparse"):
        raise TypeError(
            f"{name} is a sparse {type(value).__name__}; apply dropout to its stored values with "
            "fd.dropout(x.data, ...)."
        )
    # Reject these early: `np.asarray` would slowly build an object array of boxed scalars.
    if module_name.startswith("autograd."):
        raise _create_conversion_error(value, f"{name} is")
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise _create_conversion_error(value, f"{name} is") from error


def create_dtype_error(array: NDArray[Any], name: str) -> TypeError:
    """Return the error for the argument `name`, whose dtype the kernel does not support."""
    # `np.asarray` wraps unknown objects, such as the nodes of an autodiff graph, in object arrays.
    if array.dtype == object and array.size and not isinstance(array.flat[0], Number | str | None):
        return _create_conversion_error(array.flat[0], f"{name} is or contains")
    return TypeError(
        f"{name} has dtype {array.dtype}; pass float16, bfloat16, float32 or float64 values. "
        f'Convert it with {name}.astype("float32").'
    )


def _create_conversion_error(value: object, message_prefix: str) -> TypeError:
    """Return the error for a non-numeric `value`, with a remedy for the package that defines it."""
    value_type = type(value)
    packages = (base.__module__.partition(".")[0] for base in value_type.__mro__)
    package = next((name for name in packages if name in _REMEDY_BY_PACKAGE), value_type.__module__)
    default_remedy = f"Pass its values as a NumPy array. {_PRIMITIVE_REMEDY}"
    return TypeError(
        f"{message_prefix} a {value_type.__name__} from {package}, which NumPy cannot convert to "
        f"numbers. {_REMEDY_BY_PACKAGE.get(package, default_remedy)}"
    )


def has_self_overlap(array: NDArray[Any]) -> bool:
    """Return True if two elements of `array` share memory.

    Overlap depends only on the difference of two indices. On the first axis where they differ,
    one of them can therefore be taken as 0, and all earlier axes can be fixed at 0. So each axis
    needs one test: index 0 against the indices from 1 up.
    """
    subarray = np.asarray(array)
    while subarray.ndim and subarray.size:
        if np.shares_memory(subarray[:1], subarray[1:]):
            return True
        subarray = subarray[0, ...]
    return False
