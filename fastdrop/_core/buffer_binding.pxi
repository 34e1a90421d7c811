# The binding for raw memory that a framework owns.
#
# A buffer is the pair (address, strides in elements), or None if it is absent. `threads` is the
# pair (thread count, address of the framework's parallel_for), where address 0 selects fastdrop's
# own pool. Nothing here can validate memory, so these are preconditions: each buffer has the given
# shape and dtype, and `out` either is an input or overlaps none.


cdef int set_job_buffer(fd_job *job, int role, tuple buffer, int64_t itemsize) except -1:
    """Set `job.arrays[role]`. A buffer with fewer strides than axes repeats on the first axes."""
    if buffer is None:
        return 0
    cdef tuple strides = buffer[1]
    cdef int axis, first_axis = job.shape.ndim - len(strides)
    job.arrays[role].data = <char *><uintptr_t>buffer[0]
    if not job.arrays[role].data and fd_count_elements(&job.shape):
        raise ValueError("The input has elements but no memory; was its storage freed?")
    for axis in range(job.shape.ndim):
        job.arrays[role].strides[axis] = (
            <int64_t>strides[axis - first_axis] * itemsize if axis >= first_axis else 0
        )
    return 0


cdef int init_buffer_job(fd_job *job, shape, tuple threads) except -1:
    init_job(job, tuple(shape), 1)
    job.threads = fd_threads(threads[0], <fd_parallel_for *><uintptr_t>threads[1])
    return 0


cdef int set_job_data(fd_job *job, str dtype, tuple x, tuple out) except -1:
    job.dtype = DTYPE_CODES[dtype]
    set_job_buffer(job, FD_X, x, fd_get_itemsize(job.dtype))
    return set_job_buffer(job, FD_OUT, out, fd_get_itemsize(job.dtype))


cdef void clear_padding(uint64_t *words, int64_t bit_count) noexcept:
    """Zero the unspecified bits that the kernel leaves after the first `bit_count`."""
    cdef size_t index, last_index = bit_count // 64
    words[last_index] &= (<uint64_t>1 << bit_count % 64) - 1
    for index in range(last_index + 1, fd_count_mask_words(bit_count)):
        words[index] = 0


def count_mask_words(int64_t bit_count):
    """Return the number of 64-bit words that a packed mask needs, padding included."""
    return fd_count_mask_words(bit_count)


def apply_to_buffers(
    MaskView view not None, shape, str dtype, tuple threads, *, tuple x, tuple out,
    tuple bias=None, tuple residual=None, tuple byte_mask_out=None, uintptr_t packed_mask=0,
    uintptr_t packed_mask_out=0, bint relu=False, bint backward=False, bint multiplies=False,
):
    """Write `residual + dropout(relu(x + bias))` to `out`.

    `packed_mask` and `packed_mask_out` are addresses of `count_mask_words` words. The first
    replaces the stream as the source of `view`. The second receives one bit per element, in the
    memory order of `out`. `byte_mask_out` receives one byte per element.
    """
    cdef fd_job job
    init_buffer_job(&job, shape, threads)
    set_job_data(&job, dtype, x, out)
    set_job_buffer(&job, FD_BIAS, bias, fd_get_itemsize(job.dtype))
    set_job_buffer(&job, FD_RESIDUAL, residual, fd_get_itemsize(job.dtype))
    set_job_buffer(&job, FD_BYTE_MASK, byte_mask_out, 1)
    view.set_job_mask(&job)
    if packed_mask:
        job.mask.stored = <uint64_t *>packed_mask
    job.mask_out, job.relu = <uint64_t *>packed_mask_out, relu
    job.arithmetic = fd_get_arithmetic(view.config.fields, backward)
    job.arithmetic.multiplies = multiplies
    run_job(&job)
    if packed_mask_out:
        clear_padding(job.mask_out, fd_count_elements(&job.shape))


def fill_mask_buffer(
    MaskView view not None, shape, tuple threads, *, tuple out, uintptr_t packed_mask=0
):
    """Write the mask to `out`, one byte per element. `packed_mask` replaces the stream."""
    cdef fd_job job
    init_buffer_job(&job, shape, threads)
    set_job_buffer(&job, FD_BYTE_MASK, out, 1)
    view.set_job_mask(&job)
    if packed_mask:
        job.mask.stored = <uint64_t *>packed_mask
    job.arithmetic = fd_get_arithmetic(view.config.fields, False)
    run_job(&job)


def select_from_buffers(
    shape, str dtype, tuple threads, *, tuple byte_mask not None, tuple x, tuple out,
    double scale, double fill, bint multiplies,
):
    """Write `x * scale` to `out` where `byte_mask` is nonzero, and `fill` elsewhere."""
    cdef fd_job job
    init_buffer_job(&job, shape, threads)
    set_job_data(&job, dtype, x, out)
    set_job_buffer(&job, FD_BYTE_MASK, byte_mask, 1)
    job.reads_byte_mask = True
    job.arithmetic = fd_arithmetic(scale, 0, fill, False, multiplies)
    run_job(&job)


def create_xla_handler_capsule():
    """Return a capsule with the C function that XLA calls at run time."""
    return PyCapsule_New(<void *>fd_handle_xla_call, NULL, NULL)
