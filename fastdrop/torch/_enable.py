"""Registers fastdrop's kernels for PyTorch's own operators."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet

from .._core import Mode
from . import _aten_overrides
from ._attention import try_attention
from ._dispatch import extend_compile_cache_tag, is_dtensor, uses_python_dispatcher
from ._private_api import call_without_python_dispatcher, disable_dynamo

_CPU_KEY_SET = DispatchKeySet(DispatchKey.CPU)
# Composite operators are overridden above autograd, and also below, as inference mode skips it.
_COMPOSITE_KEYS = "AutogradCPU", "CPU"

_lock = threading.Lock()
_library: torch.library.Library | None = None  # The overrides last as long as this object.


def enable() -> None:
    """Use fastdrop for all of PyTorch's CPU dropout in this process, including attention's.

    It cannot be undone: a switch between a checkpointed forward pass and its backward pass would
    silently give wrong gradients. Further calls have no effect.
    """
    global _library
    with _lock, warnings.catch_warnings():
        if _library is None:
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library = torch.library.Library("aten", "IMPL")
            _register_overrides(library)
            extend_compile_cache_tag("-enabled")
            _library = library


def is_enabled() -> bool:
    """Return whether `enable()` has been called in this process."""
    return _library is not None


def _register_overrides(library: torch.library.Library) -> None:
    aten = torch.ops.aten
    override = partial(_override_operator, library)
    override(aten.scaled_dot_product_attention.default, try_attention, *_COMPOSITE_KEYS)
    _override_for_dtensors(library, aten.scaled_dot_product_attention.default, try_attention)
    dropout_operators: list[tuple[Any, Any, Mode, bool]] = [
        (aten.dropout, aten.dropout_, "inverted", False),
        (aten.alpha_dropout, aten.alpha_dropout_, "alpha", False),
        (aten.feature_dropout, aten.feature_dropout_, "inverted", True),
        (aten.feature_alpha_dropout, aten.feature_alpha_dropout_, "alpha", True),
    ]
    for operator, inplace_operator, mode, per_channel in dropout_operators:
        for overload, inplace in (operator.default, False), (inplace_operator.default, True):
            variant = _aten_overrides.DropoutVariant(mode, per_channel, inplace)
            kernel = partial(_aten_overrides.dropout, variant)
            override(overload, kernel, *_COMPOSITE_KEYS)
            _override_for_dtensors(library, overload, kernel)
    override(aten.native_dropout.default, _aten_overrides.native_dropout, "CPU")
    override(aten.native_dropout_backward.default, _aten_overrides.native_dropout_backward, "CPU")
    override(aten.bernoulli_.float, _aten_overrides.bernoulli_scalar, "CPU")
    override(aten.bernoulli_.Tensor, _aten_overrides.bernoulli_tensor, "CPU")
    override(aten.bernoulli.out, _aten_overrides.bernoulli_out, "CPU")
    aten.native_dropout.default.py_impl(DispatchKey.AutogradCPU)(_trace_native_dropout)


def _override_operator(
    library: torch.library.Library, operator: Any, kernel: Callable[..., Any], *dispatch_keys: str
) -> None:
    """Register `kernel` for `operator`. PyTorch's own kernel runs wherever it returns None."""
    builtin_kernel = torch.library.get_kernel(operator, dispatch_keys[0])
    is_composite = operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)

    @disable_dynamo
    def dispatch_with_fallback(*arguments: Any, **options: Any) -> Any:
        result = kernel(*arguments, **options)
        if result is not None:
            return result
        if is_composite and uses_python_dispatcher():  # Tracers have their own decompositions.
            return operator.decompose(*arguments, **options)
        return builtin_kernel.call_boxed(_CPU_KEY_SET, *arguments, **options)

    for dispatch_key in dispatch_keys:
        library.impl(operator, dispatch_with_fallback, dispatch_key)


def _override_for_dtensors(
    library: torch.library.Library, operator: Any, kernel: Callable[..., Any]
) -> None:
    """Reach a DTensor in inference mode, where it would decompose the composite `operator`."""
    subclass_kernel = torch.library.get_kernel(operator, "Python")

    @disable_dynamo
    def dispatch_with_fallback(key_set: DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        result = kernel(*arguments, **options) if is_dtensor(arguments[0]) else None
        if result is not None:
            return result
        return subclass_kernel.call_boxed(key_set, *arguments, **options)

    library.impl(operator, dispatch_with_fallback, "Python", with_keyset=True)


def _trace_native_dropout(input: torch.Tensor, p: float, train: bool | None) -> Any:
    """Only tracers call this, through the Python dispatcher."""
    result = _aten_overrides.traced_native_dropout(input, p, train)
    if result is not None:
        return result
    operator = torch.ops.aten.native_dropout.default
    return call_without_python_dispatcher(operator, DispatchKey.Autograd, input, p, train)
