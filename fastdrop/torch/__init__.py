"""Fast dropout for PyTorch.

`enable()` speeds up unmodified models. The functions and the module need no `enable()`, and add
shared axes, fusion and explicit keys.
"""

from .._core import import_optional as _import_optional

_import_optional("torch", "torch", "fastdrop.torch", min_version=(2, 11))

from ._attention import scaled_dot_product_attention
from ._dropout import dropout
from ._enable import enable, is_enabled
from ._module import Dropout
from ._predict import find_stochastic_modules, predict, predict_batches, sample

__all__ = [
    "Dropout",
    "dropout",
    "enable",
    "find_stochastic_modules",
    "is_enabled",
    "predict",
    "predict_batches",
    "sample",
    "scaled_dot_product_attention",
]
