"""The public dropout module."""

from typing import Any

import torch
from torch import Tensor

from .._core import (
    PICKLE_FORMAT,
    Ints,
    Mode,
    PickleState,
    Probability,
    as_axes,
    check_pickle_format,
    parse_drop_probability,
)
from ._builtin import sample_shared_factors
from ._dropout import check_mode, dropout


class Dropout(torch.nn.Dropout):
    """A `torch.nn.Dropout` that calls `fastdrop.torch.dropout`.

    Args:
        p: The drop probability, in [0, 1]. Default: 0.5.
        inplace: Whether to write the result to the input.
        keep_prob: `1 - p`. Mutually exclusive with `p`.
        mode: "inverted", "classic", "unscaled" or "alpha", as in `fastdrop.torch.dropout`.
        shared_axes: Axes along which the mask is broadcast.

    Raises:
        TypeError: If both `p` and `keep_prob` are set, or an argument has the wrong type.
        ValueError: If `p` is outside [0, 1], `mode` is unknown, or an axis is repeated.

    Example:
        >>> import torch, fastdrop.torch
        >>> layer = fastdrop.torch.Dropout(keep_prob=0.75, mode="classic")
        >>> layer.eval()(torch.ones(2))
        tensor([0.7500, 0.7500])
    """

    __module__ = "fastdrop.torch"

    def __init__(
        self,
        p: Probability = None,
        inplace: bool = False,
        *,
        keep_prob: Probability = None,
        mode: Mode = "inverted",
        shared_axes: Ints = (),
    ) -> None:
        super().__init__(parse_drop_probability(p, keep_prob), inplace)
        check_mode(mode)
        self.mode = mode
        self.shared_axes = as_axes(shared_axes)

    def forward(self, input: Tensor) -> Tensor:
        """Apply dropout in training mode, or the mode's scale in evaluation mode.

        Args:
            input: A tensor of any shape that has all of `shared_axes`.

        Returns:
            A tensor with the shape and dtype of `input`.

        Raises:
            ValueError: If `input` lacks one of `shared_axes`.

        Example:
            >>> import torch, fastdrop.torch
            >>> fastdrop.torch.Dropout(1.0).forward(torch.ones(2))
            tensor([0., 0.])
        """
        if isinstance(input, torch.fx.Proxy):
            return self._record_fx_call(input)
        if self.training and getattr(input, "is_quantized", False):
            return input  # Quantization converts `nn.Dropout` to the identity, but no subclass.
        return dropout(
            input, self.p, self.training, self.inplace, mode=self.mode, shared_axes=self.shared_axes
        )

    def _record_fx_call(self, input: Any) -> Any:
        """Record a call of `_fx_leaf`, which the traced model will own as a submodule.

        fx traces through every module outside `torch.nn`. The function call that it would record
        holds `training` as a constant, and so would ignore a later `eval()`.
        """
        path = f"{input.tracer.path_of_module(self)}._fx_leaf".removeprefix(".")

        def call_leaf(values: Any) -> Any:
            return input.tracer.create_proxy("call_module", path, (values,), {})

        if self.mode != "inverted" or not self.shared_axes:
            return call_leaf(input)
        factors = sample_shared_factors(input, self.shared_axes, call_leaf)
        return input.mul_(factors) if self.inplace else input * factors

    @property
    def _fx_leaf(self) -> torch.nn.Dropout:
        """A new module for fx graphs: PyTorch's own if possible, which quantization recognizes."""
        if self.mode == "inverted":
            return torch.nn.Dropout(self.p, self.inplace).train(self.training)
        leaf = Dropout(self.p, self.inplace, mode=self.mode, shared_axes=self.shared_axes)
        return leaf.train(self.training)

    def extra_repr(self) -> str:
        """Return the arguments that `repr` shows."""
        mode = "" if self.mode == "inverted" else f", mode={self.mode!r}"
        return f"{super().extra_repr()}{mode}, shared_axes={self.shared_axes}"

    def __getstate__(self) -> PickleState:
        return {**super().__getstate__(), "format": PICKLE_FORMAT}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: PickleState) -> None:
        check_pickle_format(state)
        attributes = {"mode": "inverted", **state}  # Pickles of version 0.2 have no mode.
        del attributes["format"]
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
