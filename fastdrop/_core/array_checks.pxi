# Validation of NumPy arrays: dtypes, shapes and memory overlap.

# The `max_work` of `np.may_share_memory`. Beyond it NumPy assumes an overlap, which costs a copy.
cdef int MAX_OVERLAP_WORK = 1000


cdef inline tuple get_shape(cnp.ndarray array):
    return cnp.PyArray_IntTupleFromIntp(array.ndim, array.shape)


cpdef cnp.ndarray as_base_array(value, str name):
    """Convert the argument `name` to an ndarray, not a subclass, without a copy if possible."""
    return value if cnp.PyArray_CheckExact(value) else convert_to_array(value, name)


cdef fd_dtype get_dtype(cnp.ndarray array, str name) except *:
    cdef int type_number = cnp.PyArray_TYPE(array)
    if type_number == cnp.NPY_FLOAT32:
        return FD_FLOAT32
    if type_number == cnp.NPY_FLOAT64:
        return FD_FLOAT64
    if type_number == cnp.NPY_FLOAT16:
        return FD_FLOAT16
    # bfloat16 is a user-defined dtype, so its type number is assigned at run time.
    if cnp.PyArray_ITEMSIZE(array) == 2 and array.dtype.type.__name__ == "bfloat16":
        return FD_BFLOAT16
    raise create_dtype_error(array, name)


def as_float_array(value, str name):
    """Like `as_base_array`, but raise TypeError unless the kernel supports the dtype."""
    cdef cnp.ndarray array = as_base_array(value, name)
    get_dtype(array, name)
    return array


cdef cnp.ndarray as_operand(value, str name, cnp.ndarray x, int ndim):
    """Return an array that has the last `ndim` axes of `x` and its dtype, in either byte order."""
    cdef cnp.ndarray array = as_base_array(value, name)
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(x):
        raise TypeError(
            f"{name} has dtype {array.dtype} but the input has {x.dtype}; "
            f"give {name} dtype {x.dtype.name}."
        )
    cdef int first_axis = x.ndim - ndim
    if array.ndim != ndim or not cnp.PyArray_CompareLists(array.shape, x.shape + first_axis, ndim):
        raise ValueError(
            f"{name} has shape {get_shape(array)}; for an input of shape {get_shape(x)} "
            f"it needs {get_shape(x)[first_axis:]}."
        )
    return array


cdef bint is_broadcast(cnp.ndarray array) noexcept:
    cdef int axis
    for axis in range(array.ndim):
        if array.strides[axis] == 0 and array.shape[axis] > 1:
            return cnp.PyArray_SIZE(array) > 0
    return False


cdef bint has_nested_strides(cnp.ndarray array) noexcept:
    """Return whether each stride exceeds the span of the axes with smaller strides.

    That holds for every slice of a dense array, and it rules out self-overlap.
    """
    cdef int axis, other_axis
    cdef int64_t span_bytes
    for axis in range(array.ndim):
        span_bytes = cnp.PyArray_ITEMSIZE(array)
        for other_axis in range(array.ndim):
            if other_axis != axis and abs(array.strides[other_axis]) <= abs(array.strides[axis]):
                span_bytes += abs(array.strides[other_axis]) * (array.shape[other_axis] - 1)
        if array.shape[axis] > 1 and abs(array.strides[axis]) < span_bytes:
            return False
    return True


cpdef cnp.ndarray as_writable_array(value):
    """Return the `out` argument as an ndarray, if each element can be written independently."""
    if not cnp.PyArray_Check(value):
        raise TypeError(f"out is a {type(value).__name__}; pass a NumPy array, or None.")
    cdef cnp.ndarray out = as_base_array(value, "out")
    if not has_nested_strides(out) and has_self_overlap(out):
        raise ValueError(
            f"out has strides {value.strides}, so its elements share memory; pass out.copy()."
        )
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("out is read-only; pass a writable array, or None for a new one.")
    return out


cdef bint is_same_view(cnp.ndarray a, cnp.ndarray b) noexcept:
    """Return whether equal indices of `a` and `b` have equal addresses."""
    cdef int axis
    if a.data != b.data or a.ndim != b.ndim:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return True


cdef cnp.ndarray copy_if_overlapping(cnp.ndarray array, cnp.ndarray out):
    """Return `array`, or a copy if writing `out` could change an element before it is read."""
    if array is None or is_same_view(array, out):
        return array
    if cnp.PyArray_FLAGS(array) & cnp.PyArray_FLAGS(out) & cnp.NPY_ARRAY_OWNDATA:
        return array
    return array.copy("K") if np.may_share_memory(array, out, MAX_OVERLAP_WORK) else array


cdef bint is_broadcastable(tuple source_shape, tuple target_shape) except -1:
    cdef Py_ssize_t axis = len(target_shape) - len(source_shape)
    for length in source_shape:
        if axis < 0 or (length != 1 and length != target_shape[axis]):
            return False
        axis += 1
    return True


cpdef check_broadcast(tuple mask_shape, tuple shape, str name):
    """Raise ValueError unless `mask_shape` broadcasts to `shape`, that of the argument `name`."""
    if not is_broadcastable(mask_shape, shape):
        raise ValueError(
            f"A mask of shape {mask_shape} does not broadcast to {name} of shape {shape}; "
            "each of its lengths must be 1 or match, counting from the last."
        )
