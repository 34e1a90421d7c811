"""Dropout for NumPy arrays at the cost of a multiply, with the same masks on every CPU."""

from . import _threadpoolctl, reference
from ._bernoulli import bernoulli
from ._core import Mask
from ._functions import dropout, dropout_backward, dropout_forward
from ._layer import Dropout
from ._predict import Prediction, predict
from ._runtime import backends, get_backend, get_num_threads, set_backend, set_num_threads

__version__ = "0.3.0"

__all__ = [
    "Dropout",
    "Mask",
    "Prediction",
    "backends",
    "bernoulli",
    "dropout",
    "dropout_backward",
    "dropout_forward",
    "get_backend",
    "get_num_threads",
    "predict",
    "reference",
    "set_backend",
    "set_num_threads",
]

_threadpoolctl.register_thread_pool(__version__)
