from libc.stdint cimport int32_t, int64_t, uint64_t


cdef extern from "fastdrop.h" nogil:
    enum:
        FD_MAX_AXES
        FD_OUT
        FD_X
        FD_BIAS
        FD_RESIDUAL
        FD_BYTE_MASK
        FD_PROBABILITIES
        FD_ARRAY_COUNT

    ctypedef enum fd_status:
        FD_OK
        FD_OUT_OF_MEMORY
        FD_PARALLEL_FOR_FAILED
        FD_INVALID_PROBABILITY

    ctypedef enum fd_dtype:
        FD_FLOAT16
        FD_BFLOAT16
        FD_FLOAT32
        FD_FLOAT64

    ctypedef struct fd_shape:
        int ndim
        int64_t extents[FD_MAX_AXES]

    ctypedef struct fd_mask_view:
        const uint64_t *stored
        uint64_t key[2]
        double p
        int64_t offset
        int64_t strides[FD_MAX_AXES]

    ctypedef struct fd_array:
        char *data
        bint byte_swapped
        int64_t strides[FD_MAX_AXES]

    ctypedef struct fd_arithmetic:
        double scale
        double shift
        double fill
        bint has_shift
        bint multiplies

    ctypedef enum fd_mode:
        FD_INVERTED
        FD_CLASSIC
        FD_UNSCALED
        FD_ALPHA

    ctypedef struct fd_config:
        double p
        fd_mode mode
        bint training

    ctypedef int32_t fd_parallel_for()

    ctypedef struct fd_threads:
        int count
        fd_parallel_for *parallel_for

    ctypedef struct fd_job:
        fd_shape shape
        fd_dtype dtype
        fd_dtype probability_dtype
        fd_array arrays[FD_ARRAY_COUNT]
        fd_mask_view mask
        fd_arithmetic arithmetic
        bint relu
        bint reads_byte_mask
        fd_threads threads
        uint64_t *mask_out
        int64_t mask_out_strides[FD_MAX_AXES]

    int64_t fd_get_itemsize(fd_dtype dtype)
    int64_t fd_count_elements(const fd_shape *shape)
    const char *fd_get_mode_name(int mode)
    fd_arithmetic fd_get_arithmetic(fd_config config, bint backward)
    size_t fd_count_mask_words(int64_t count)
    fd_status fd_run_job(fd_job *job)
    fd_status fd_validate_probabilities(const fd_job *job)
    fd_status fd_pack_mask(const fd_shape *shape, const fd_mask_view *mask, uint64_t *mask_out)
    void *fd_handle_xla_call(void *call_frame)
    void fd_init()
    const char *fd_get_backend_name(int index)
    int fd_get_backend_index()
    void fd_set_backend_index(int index)
    int fd_count_usable_cpus()
    int fd_get_num_threads()
    void fd_set_num_threads(int count)


cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void *state
        uint64_t (*next_uint64)(void *state) nogil
