import io

import numpy as np
import pytest
import torch
from helpers import BFLOAT16
from torch.nn import functional as F

import fastdrop.torch as fdt
from fastdrop import reference

FLOAT_DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# PyTorch warns of its own deprecations, prototypes and slow paths, with its own dropout too.
ignore_torch_warnings = pytest.mark.filterwarnings("ignore", "error:::fastdrop")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


def get_functional_namespace(implementation):
    return fdt if implementation == "function" else F


def get_module_namespace(implementation):
    return fdt if implementation == "function" else torch.nn


def peek_key():
    """Return the key that PyTorch's generator will give next, without advancing it."""
    with torch.random.fork_rng():
        words = torch.randint(2**32, (4,)).tolist()
    return sum(word << 32 * index for index, word in enumerate(words))


def peek_mask(p, shape):
    return torch.from_numpy(np.array(reference.kept(peek_key(), p, tuple(shape))))


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.detach().numpy()


def count_saved_bytes(function):
    """Return the total size of the tensors that `function` saves for backward."""
    byte_counts = []

    def record_size(tensor):
        byte_counts.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        function()
    return sum(byte_counts)


def save_and_load(module, save, load):
    file = io.BytesIO()
    save(module, file)
    file.seek(0)
    return load(file)


def get_profiler_event_names(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


# Each function returns a tensor with the shape of its argument, and another memory layout.
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[:1].expand_as(x),
}
