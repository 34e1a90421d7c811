# The bindings for masks with one keep probability per element. Each takes the key, the offset and
# the strides from a stream `view`, and ignores the view's config. buffer_binding.pxi defines the
# conventions for buffers and threads.

# All zero bits are +0.0 in every dtype.
cdef uint64_t ZERO_ELEMENT = 0


cdef bint validate_probabilities(fd_job *job) except -1:
    """Return whether each of the job's probabilities is in [0, 1]."""
    cdef fd_status status
    if fd_count_elements(&job.shape) < RELEASE_GIL_MIN_ELEMENTS:
        status = fd_validate_probabilities(job)
    else:
        with nogil:
            status = fd_validate_probabilities(job)
    check_status(status)
    return status == FD_OK


cdef int init_probability_array_job(fd_job *job, tuple shape, cnp.ndarray p) except -1:
    init_job(job, shape, INT_MAX)
    job.probability_dtype = get_dtype(p, "p")
    set_job_array(job, FD_PROBABILITIES, p)
    return 0


def check_probability_array(cnp.ndarray p not None, tuple shape not None):
    """Raise ValueError unless `p` broadcasts to `shape` and all its values are in [0, 1]."""
    if not is_broadcastable(get_shape(p), shape):
        raise ValueError(
            f"p has shape {get_shape(p)}, which does not broadcast to shape {shape}; each of its "
            "lengths must be 1 or match, counting from the last."
        )
    cdef fd_job job
    init_probability_array_job(&job, get_shape(p), p)
    if validate_probabilities(&job):
        return
    with np.errstate(invalid="ignore"):
        is_valid = (p >= 0) & (p <= 1)
    index = [int(i) for i in np.unravel_index(is_valid.argmin(), is_valid.shape)]
    raise ValueError(f"p{index} is {p[tuple(index)]}; pass probabilities from 0 to 1.")


def sample_bernoulli(MaskView view not None, cnp.ndarray p not None, cnp.ndarray out not None):
    """Fill the bool array `out`, which has the view's shape. `p` must have passed its check."""
    cdef fd_job job
    init_probability_array_job(&job, view.shape, p)
    set_job_array(&job, FD_BYTE_MASK, out)
    view.set_job_mask(&job)
    run_job(&job)


cdef int init_probability_buffer_job(
    fd_job *job, shape, tuple probabilities, str dtype, tuple threads
) except -1:
    init_buffer_job(job, shape, threads)
    job.probability_dtype = DTYPE_CODES[dtype]
    return set_job_buffer(
        job, FD_PROBABILITIES, probabilities, fd_get_itemsize(job.probability_dtype)
    )


def are_probabilities_valid(
    shape, *, tuple probabilities not None, str probability_dtype, tuple threads
):
    """Return whether each value of the buffer `probabilities` is in [0, 1]."""
    cdef fd_job job
    init_probability_buffer_job(&job, shape, probabilities, probability_dtype, threads)
    return validate_probabilities(&job)


def sample_bernoulli_buffers(
    MaskView view not None, shape, *, tuple probabilities not None, str probability_dtype,
    tuple out not None, str out_dtype, tuple threads, bint validate=True,
):
    """Write 1 to each element of `out` with its probability, and otherwise 0.

    `out_dtype` is "bool" or the name of a float dtype. Return False, and write nothing, if
    `validate` is set and a probability is NaN or outside [0, 1]. Without validation, NaN counts as
    0, and other values are clamped.
    """
    cdef fd_job job
    init_probability_buffer_job(&job, shape, probabilities, probability_dtype, threads)
    if out_dtype == "bool":
        set_job_buffer(&job, FD_BYTE_MASK, out, 1)
    else:
        # Apply the mask to a broadcast zero: a kept element becomes 0 + shift.
        set_job_data(&job, out_dtype, (<uintptr_t>&ZERO_ELEMENT, ()), out)
        job.arithmetic = fd_arithmetic(scale=1, shift=1, fill=0, has_shift=True, multiplies=False)
    if validate and not validate_probabilities(&job):
        return False
    view.set_job_mask(&job)
    run_job(&job)
    return True
