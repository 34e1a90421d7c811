# Builds and runs an `fd_job`. All bindings use these functions.

# A smaller job finishes before another thread could make use of the GIL.
cdef int64_t RELEASE_GIL_MIN_ELEMENTS = 16384

cdef dict DTYPE_CODES = {
    "float16": FD_FLOAT16, "bfloat16": FD_BFLOAT16, "float32": FD_FLOAT32, "float64": FD_FLOAT64
}


cdef int init_job(fd_job *job, tuple shape, int max_threads) except -1:
    """Set the shape and the threads, and mark every array as absent."""
    cdef int axis, role
    if len(shape) > FD_MAX_AXES:
        raise ValueError(f"The input has {len(shape)} axes; dropout supports up to {MAX_AXES}.")
    job.shape.ndim = len(shape)
    for axis in range(job.shape.ndim):
        job.shape.extents[axis] = shape[axis]
    for role in range(<int>FD_ARRAY_COUNT):
        job.arrays[role].data = NULL
        job.arrays[role].byte_swapped = False
    job.dtype = job.probability_dtype = FD_FLOAT32
    job.relu = job.reads_byte_mask = False
    job.mask_out = NULL
    job.threads = fd_threads(min(max_threads, fd_get_num_threads()), NULL)
    return 0


cdef void set_job_array(fd_job *job, int role, cnp.ndarray array) noexcept:
    """Set `job.arrays[role]` to `array`, broadcast to the job's shape. None leaves it absent."""
    if array is None:
        return
    job.arrays[role].data = cnp.PyArray_BYTES(array)
    job.arrays[role].byte_swapped = cnp.PyArray_ISBYTESWAPPED(array)
    cdef int axis, array_axis
    for axis in range(job.shape.ndim):
        array_axis = axis - job.shape.ndim + array.ndim
        if array_axis >= 0 and array.shape[array_axis] == job.shape.extents[axis]:
            job.arrays[role].strides[axis] = array.strides[array_axis]
        else:
            job.arrays[role].strides[axis] = 0


cdef int check_status(fd_status status) except -1:
    """Raise the exception for a failure of the system, as opposed to an invalid argument."""
    if status == FD_OUT_OF_MEMORY:
        raise MemoryError
    if status == FD_PARALLEL_FOR_FAILED:
        raise RuntimeError(
            "The framework's thread pool returned an error from parallel_for, so the output is "
            "incomplete. Set the framework's thread count to 1 to run without that pool."
        )
    return 0


cdef int run_job(fd_job *job) except -1:
    cdef fd_status status
    if fd_count_elements(&job.shape) < RELEASE_GIL_MIN_ELEMENTS:
        status = fd_run_job(job)
    else:
        with nogil:
            status = fd_run_job(job)
    return check_status(status)
