"""Monte Carlo dropout for unmodified PyTorch models.

`functions` holds the public API, which opens a `session` and drives a `sampler`. That calls
`mode_selection` once to set each module's mode, and runs every forward pass through the `runner`.
The `registry` holds each module's mode and saved state.
"""

from .functions import find_stochastic_modules, predict, predict_batches, sample

__all__ = ["find_stochastic_modules", "predict", "predict_batches", "sample"]
