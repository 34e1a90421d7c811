"""Thread-local state through which `predict` controls the dropout calls of a NumPy model."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .validation import Shape

if TYPE_CHECKING:  # The extension imports this module.
    from ._fastdrop import DropoutConfig, MaskView


class _PredictionContext(threading.local):
    """Both attributes are None, except while `predict` runs the model in this thread."""

    # Returns the mask that a dropout call must use, given the call's mask shape and config.
    mask_provider: "Callable[[Shape, DropoutConfig], MaskView] | None" = None
    # What `Dropout` layers save for `backward` during this pass, by `id(layer)`. A prediction
    # between `forward` and `backward` thus does not overwrite the mask of the training step.
    saved_states: dict[int, Any] | None = None


prediction_context = _PredictionContext()
