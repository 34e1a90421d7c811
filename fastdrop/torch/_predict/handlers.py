"""Handles the PyTorch function calls that sampling must change or know about.

It switches dropout calls on or off, routes large ones to fastdrop's kernels, makes normalization
use running statistics, and has the model's tensors saved before a call writes to them.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core import as_key, parse_drop_probability
from ..._predict import get_leaves
from .._attention import scaled_dot_product_attention
from .._dropout import dropout
from .observer import Handler, PassObserver
from .registry import ModuleRegistry, UnsupportedModelError

# These take `p` and `training` as keywords, and do nothing but dropout.
_DROPOUT_FUNCTIONS = (
    dropout,
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
)
_RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

# Functions that write to their first argument, or expose its memory. Operators add an overload.
_MUTATING_NAME = re.compile(r"(\w*[^_]_|__i\w+__|__setitem__|numpy|__array__)(\.\w+)?")

# With fewer mask elements, fastdrop's kernels save less time than the function mode costs.
# Set with bench/torch_predict.py.
MIN_KERNEL_ELEMENTS = 2**14


class CallHandlers:
    """Maps each PyTorch function to its handler. The function mode is inactive in a handler."""

    def __init__(self, registry: ModuleRegistry, observer: PassObserver) -> None:
        self.registry, self.observer = registry, observer
        # Under vmap, a scalar 0 that is batched over the samples. Otherwise None.
        self.batched_zero: Tensor | None = None
        self.needs_function_mode = False  # Whether a handler has changed or guarded any call.
        self.sampled_keys: dict[int, int] = {}  # The replacements of explicit keys in this pass.
        self.unhandled_functions: set[Any] = set()  # Those seen so far that need no handler.
        self._handlers: dict[Any, Handler] = {
            **dict.fromkeys(_DROPOUT_FUNCTIONS, self._call_dropout),
            **dict.fromkeys(_RECURRENT_FUNCTIONS, self._call_recurrent),
            functional.scaled_dot_product_attention: self._call_attention,
            functional.multi_head_attention_forward: self._call_multi_head_attention,
            functional.batch_norm: self._call_batch_norm,
            functional.instance_norm: self._call_instance_norm,
            functional.embedding: self._call_embedding,
            functional.embedding_bag: self._call_embedding,
        }

    def call_function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a call that the model makes."""
        if "out" in kwargs:
            self._save_before_write(kwargs["out"])
        if kwargs.get("generator") is not None:
            self.observer.start_draw()
            self.observer.log_draw()
        if func not in self._handlers and func not in self.unhandled_functions:
            name = getattr(func, "__name__", "")
            if _MUTATING_NAME.fullmatch(name) and func is not Tensor.requires_grad_:
                self._handlers[func] = self._call_mutating
            else:
                self.unhandled_functions.add(func)
        handler = self._handlers.get(func)
        return func(*args, **kwargs) if handler is None else handler(func, args, kwargs)

    def _save_before_write(self, destination: object) -> None:
        is_sequence = isinstance(destination, list | tuple)
        for tensor in get_leaves(destination).values() if is_sequence else [destination]:
            self.needs_function_mode |= self.registry.save_before_write(tensor)

    def _call_mutating(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The functions in `nn.init` pass their destination as a keyword.
        self._save_before_write(args[0] if args else kwargs.get("tensor"))
        return func(*args, **kwargs)

    def _call_embedding(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("max_norm") is not None:  # It renormalizes the weight in place.
            self._save_before_write(args[1])
        return func(*args, **kwargs)

    def _call_batch_norm(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs["training"] and args[1] is not None:  # It has a running mean.
            kwargs["training"], self.needs_function_mode = False, True
        return func(*args, **kwargs)

    def _call_instance_norm(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs["use_input_stats"] and kwargs["running_mean"] is not None:
            kwargs["use_input_stats"], self.needs_function_mode = False, True
        return func(*args, **kwargs)

    def _call_dropout(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        p = kwargs["p"]
        p = parse_drop_probability(p, kwargs["keep_prob"]) if func is dropout else float(p)
        if p == 0:
            return func(*args, **kwargs)
        owner = self.observer.get_calling_module()
        training = bool(kwargs["training"])
        if owner is not None and owner.resolve_dropout_flag(training) != training:
            kwargs["training"] = training = not training
            self.registry.needs_hooks = True
        if not training:
            return func(*args, **kwargs)
        self.observer.start_draw(p)
        if kwargs["inplace"]:
            self._save_before_write(args[0])
        if kwargs.get("key") is not None:
            kwargs["key"] = self._sample_key(as_key(kwargs["key"]))
            self.needs_function_mode = True
        if func is functional.dropout and self._select_kernel(args[0], args[0].numel()):
            result = dropout(args[0], p, True, kwargs["inplace"])
        else:
            result = func(*args, **kwargs)
        self.observer.log_draw(p, owner)
        return result

    def _select_kernel(self, tensor: Tensor, mask_size: int) -> bool:
        """Return whether fastdrop's kernel should replace PyTorch's for this call."""
        is_large = mask_size >= MIN_KERNEL_ELEMENTS or self.batched_zero is not None
        uses_kernel = is_large and tensor.is_cpu
        self.needs_function_mode |= uses_kernel
        return uses_kernel

    def _sample_key(self, key: int) -> int:
        """Replace an explicit key with a random one. Equal keys stay equal within a pass."""
        if self.batched_zero is not None:
            raise UnsupportedModelError(
                "Its dropout has an explicit key, which samples would share."
            )
        if key not in self.sampled_keys:
            key_bytes = torch.randint(256, (16,), device="cpu").tolist()
            self.sampled_keys[key] = int.from_bytes(key_bytes)
        return self.sampled_keys[key]

    def _call_attention(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dropout_p = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
        if not dropout_p > 0:
            return func(*args, **kwargs)
        self.observer.start_draw(dropout_p)
        query = args[0] if args else kwargs["query"]
        key = args[1] if len(args) > 1 else kwargs["key"]
        weight_count = 0 if query.is_nested else query.shape[:-1].numel() * key.size(-2)
        if self._select_kernel(query, weight_count):
            func = scaled_dot_product_attention
        return self._call_with_batched_query(func, args, kwargs)

    def _call_multi_head_attention(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        dropout_p = args[10]
        if not (dropout_p > 0 and kwargs["training"]):
            return func(*args, **kwargs)
        self.observer.start_draw(dropout_p)
        return self._call_with_batched_query(func, args, kwargs)

    def _call_with_batched_query(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Attention draws its mask in place, which vmap rejects if all samples share the query."""
        if self.batched_zero is None:
            return func(*args, **kwargs)
        query = args[0] if args else kwargs.pop("query")
        return func(query + self.batched_zero.to(query), *args[1:], **kwargs)

    def _call_recurrent(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A packed sequence has one more argument before `has_biases`.
        settings = args[4:] if isinstance(args[3], bool) else args[5:]
        layer_count, dropout_p, training = settings[:3]
        if layer_count > 1 and dropout_p > 0 and training:
            if self.batched_zero is not None:
                raise UnsupportedModelError(f"vmap omits the dropout in torch.{func.__name__}.")
            # cuDNN keeps its own dropout state, so no generator shows this draw.
            self.observer.start_draw(dropout_p)
            self.observer.log_draw()
        return func(*args, **kwargs)
