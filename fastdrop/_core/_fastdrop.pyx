# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
"""The bindings to the C library. Each validates, allocates, releases the GIL and makes one call.

Common argument types are handled here. Any other goes to a Python function that converts or
rejects it. Objects are immutable once they are returned, so threads may share them.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.limits cimport INT_MAX
from libc.stdint cimport UINT32_MAX, int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from math import prod

import numpy as np

from .conversion import convert_to_array, create_dtype_error, has_self_overlap
from .keys import as_generator, as_key, get_default_generator
from .prediction_context import prediction_context
from .validation import check_choice, get_mask_shape, parse_drop_probability

cnp.import_array()
fd_init()

MAX_AXES = FD_MAX_AXES
MAX_THREADS = INT_MAX


cdef list list_names(const char *(*get_name)(int) noexcept nogil):
    """Return `get_name(0)`, `get_name(1)` and so on, up to the first NULL."""
    names = []
    while get_name(len(names)):
        names.append(get_name(len(names)).decode("ascii"))
    return names


include "job.pxi"
include "array_checks.pxi"
include "config.pxi"
include "mask_view.pxi"
include "numpy_binding.pxi"
include "buffer_binding.pxi"
include "bernoulli_binding.pxi"


def get_backend_names():
    """Return the names of the backends that this CPU supports, fastest first."""
    return list_names(fd_get_backend_name)


def get_backend_index():
    """Return the index of the current backend in `get_backend_names()`."""
    return fd_get_backend_index()


def set_backend_index(int index):
    """Select a backend by its index in `get_backend_names()`, which is not validated."""
    fd_set_backend_index(index)


def count_usable_cpus():
    """Return the number of CPUs on which the thread pool may run."""
    return fd_count_usable_cpus()


def get_num_threads():
    """Return the maximum number of threads for one call."""
    return fd_get_num_threads()


def set_num_threads(int count):
    """Set the maximum number of threads for one call, which must be positive."""
    fd_set_num_threads(count)
