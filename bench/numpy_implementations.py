"""float32 dropout on NumPy arrays: fastdrop, a plain multiply, and other libraries."""

import ctypes
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
from timing import Call

import fastdrop as fd

P = 0.1
SCALE = np.float32(1 / (1 - P))

# Values from libxsmm_typedefs.h.
LIBXSMM_UNARY_DROPOUT = 25
LIBXSMM_DATATYPE_F32 = 1
LIBXSMM_FLAG_BITMASK = 1


class LibxsmmUnaryShape(ctypes.Structure):
    """The layout of `libxsmm_meltw_unary_shape`."""

    _fields_ = (("dimensions", ctypes.c_int * 4), ("dtypes", ctypes.c_int * 3))


def create_calls(size: int) -> dict[str, Call]:
    """Return a call on `size` elements for fastdrop, NumPy, and each installed library.

    A call whose name ends in "out" writes to an existing array. The others allocate their result.
    """
    rng = np.random.default_rng(0)
    x = rng.random(size, dtype="float32")
    out, mask = fd.dropout_forward(x, P, rng=rng)
    layer = fd.Dropout(P, rng=rng)

    def run_layer_forward_backward() -> np.ndarray:
        # The output is freed immediately, like that of "multiply". With two live arrays, glibc
        # would return their pages to the system, and page faults would dominate the time.
        layer(x)
        return layer.backward(x)

    calls = {
        "multiply": lambda: x * SCALE,
        "multiply out": lambda: np.multiply(x, SCALE, out=out),
        "forward": lambda: fd.dropout_forward(x, P, rng=rng),
        "forward out": lambda: fd.dropout_forward(x, P, rng=rng, out=out),
        "backward out": lambda: fd.dropout_backward(x, mask, out=out),
        "layer": run_layer_forward_backward,
        "NumPy": lambda: x * (rng.random(size, dtype="float32") >= P) * SCALE,
    }
    if find_spec("torch"):
        calls["PyTorch"] = create_torch_call(x)
    if find_spec("numba"):
        calls["Numba"] = create_numba_call(x)
    with suppress(OSError):  # The library is not installed.
        calls["libxsmm out"] = create_libxsmm_call(ctypes.CDLL("libxsmm.so.2"), x, out)
    return calls


def create_torch_call(x: np.ndarray) -> Call:
    """Return PyTorch's built-in dropout on one thread."""
    import torch

    torch.set_num_threads(1)
    tensor = torch.from_numpy(x)
    return lambda: torch.nn.functional.dropout(tensor, P)


def create_numba_call(x: np.ndarray) -> Call:
    """Return a compiled loop that hashes each index with SplitMix64, and stores no mask."""
    from numba import njit, uint64

    threshold = np.uint64(P * 2**64)

    @njit
    def apply_dropout(x: np.ndarray, out: np.ndarray, seed: int) -> None:
        for index in range(x.size):
            state = uint64(seed) + uint64(index) * uint64(0x9E3779B97F4A7C15)
            state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
            uniform = state ^ (state >> uint64(31))
            scaled = x[index] * SCALE
            out[index] = scaled if uniform >= threshold else np.float32(0)

    def call() -> np.ndarray:
        out = np.empty_like(x)  # NumPy requests huge pages, and Numba's allocator does not.
        apply_dropout(x, out, 12345)
        return out

    return call


def create_libxsmm_call(library: ctypes.CDLL, x: np.ndarray, out: np.ndarray) -> Call:
    """Return libxsmm's JIT kernel with a bit mask. The call allocates and validates nothing."""
    dispatch_kernel = library.libxsmm_dispatch_meltw_unary
    create_rng_state = library.libxsmm_rng_create_extstate
    dispatch_kernel.restype = create_rng_state.restype = ctypes.c_void_p

    row_count = min(x.size, 1024)
    dimensions = row_count, x.size // row_count, row_count, row_count
    shape = LibxsmmUnaryShape(dimensions, (LIBXSMM_DATATYPE_F32,) * 3)
    address = dispatch_kernel(LIBXSMM_UNARY_DROPOUT, shape, LIBXSMM_FLAG_BITMASK)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

    # `libxsmm_meltw_unary_param` consists of pointers: 4 for the operation, 6 for the input and 6
    # for the output.
    p, packed_mask = np.array(P, "float32"), np.empty(x.size // 8, "uint8")
    parameters = (ctypes.c_void_p * 16)(p.ctypes.data, create_rng_state(1))
    parameters[4] = x.ctypes.data
    parameters[10] = out.ctypes.data
    parameters[11] = packed_mask.ctypes.data
    parameters.referenced_arrays = p, packed_mask  # Keeps their memory alive.

    def call() -> np.ndarray:
        kernel(parameters)
        return out

    call()
    keep_mask = np.unpackbits(packed_mask, bitorder="little")
    np.testing.assert_allclose(out, x * keep_mask * SCALE, rtol=1e-6)
    return call
