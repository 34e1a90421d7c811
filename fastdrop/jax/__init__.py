"""Fast dropout for JAX on the CPU. XLA calls the kernel directly, with no Python at run time.

`enable()` speeds up unmodified Flax, Equinox and Keras models.
"""

from .._core import import_optional

import_optional("jax", "jax", "fastdrop.jax", min_version=(0, 11, 2))

from ._bernoulli import bernoulli
from ._dropout import dropout
from ._enable import enable, is_enabled
from ._predict import predict

__all__ = ["bernoulli", "dropout", "enable", "is_enabled", "predict"]
