# `MaskView`, which is the state of a `Mask`, and the functions that create one.

cdef object Generator = np.random.Generator


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class MaskView:
    """A strided view of packed bits, or else of a key's stream.

    The element at `index` has bit `offset + dot(index, strides)`. In evaluation, the stream keeps
    every element.
    """

    cdef readonly tuple shape
    cdef readonly DropoutConfig config
    cdef readonly int64_t offset
    cdef readonly int64_t stored_bit_count  # 0 for a view of the stream.
    cdef readonly MaskView origin  # If the stored bits are a copy of a stream view, that view.
    cdef tuple _strides  # None means C order.
    cdef uint64_t key_words[2]
    cdef uint64_t *words  # NULL for a view of the stream.
    cdef object words_owner  # Keeps `words` alive, unless they are this view's `inline_words`.
    cdef uint64_t inline_words[36]  # Avoids an allocation for masks of up to 1024 bits.

    @property
    def stream_key(self):
        """The key, or None if the bits are stored or the config is for evaluation."""
        if self.words or not self.config.fields.training:
            return None
        return <object>self.key_words[1] << 64 | self.key_words[0]

    @property
    def strides(self):
        """The strides in bits. An axis of length 1 has stride 0."""
        cdef int64_t strides[FD_MAX_AXES]
        self.write_strides(strides, len(self.shape))
        return tuple([strides[axis] for axis in range(len(self.shape))])

    def view(self, tuple shape, tuple strides, int64_t offset):
        """Return another view of the same source, unvalidated. `strides=None` means C order."""
        cdef MaskView view = create_view(shape, self.config)
        view._strides = strides
        view.offset = offset
        view.key_words = self.key_words
        view.words = self.words
        view.stored_bit_count = self.stored_bit_count
        view.words_owner = self if self.words == self.inline_words else self.words_owner
        return view

    cpdef MaskView pack(self):
        """Return a view of a new copy of these bits, which is stored in C order."""
        cdef MaskView packed = create_view(self.shape, self.config)
        cdef fd_job job
        init_job(&job, self.shape, 1)
        self.set_job_mask(&job)
        cdef uint64_t *words = packed.allocate_words(fd_count_elements(&job.shape))
        cdef fd_status status
        if packed.stored_bit_count < RELEASE_GIL_MIN_ELEMENTS:
            status = fd_pack_mask(&job.shape, &job.mask, words)
        else:
            with nogil:
                status = fd_pack_mask(&job.shape, &job.mask, words)
        check_status(status)
        packed.origin = None if self.words else self
        return packed

    def get_stored_bytes(self):
        """Return the storage as a uint8 array, without a copy."""
        cdef cnp.npy_intp size = (self.stored_bit_count + 7) // 8
        array = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_UINT8, self.words)
        cnp.set_array_base(array, self)
        return array

    def unpack(self, cnp.ndarray out=None):
        """Return the mask as a bool array. `out` must be a writable one of the view's shape."""
        if out is None:
            out = np.empty(self.shape, bool)
        cdef fd_job job
        init_job(&job, self.shape, INT_MAX)
        self.set_job_mask(&job)
        set_job_array(&job, FD_BYTE_MASK, out)
        run_job(&job)
        return out

    cdef uint64_t *allocate_words(self, int64_t bit_count) except NULL:
        cdef cnp.npy_intp word_count = fd_count_mask_words(bit_count)
        self.stored_bit_count = bit_count
        self.words = self.inline_words
        if <size_t>word_count * sizeof(uint64_t) > sizeof(self.inline_words):
            self.words_owner = cnp.PyArray_SimpleNew(1, &word_count, cnp.NPY_UINT64)
            self.words = <uint64_t *>cnp.PyArray_DATA(self.words_owner)
        return self.words

    cdef int run_and_store(self, fd_job *job, cnp.ndarray primary_array) except -1:
        """Run `job`, and store its mask in this view, in the memory order of `primary_array`."""
        job.mask_out = self.allocate_words(cnp.PyArray_SIZE(primary_array))
        run_job(job)
        if not cnp.PyArray_IS_C_CONTIGUOUS(primary_array):
            self._strides = tuple([job.mask_out_strides[axis] for axis in range(job.shape.ndim)])
        return 0

    cdef int write_strides(self, int64_t *strides, int ndim) except -1:
        """Write the strides of this view when it is broadcast to `ndim` axes."""
        cdef int64_t extent, c_order_stride = 1
        cdef int axis, view_axis
        for axis in reversed(range(ndim)):
            view_axis = axis - ndim + len(self.shape)
            extent = self.shape[view_axis] if view_axis >= 0 else 1
            if extent == 1:
                strides[axis] = 0
            elif self._strides is None:
                strides[axis] = c_order_stride
            else:
                strides[axis] = self._strides[view_axis]
            c_order_stride *= extent
        return 0

    cdef int set_job_mask(self, fd_job *job) except -1:
        job.mask.stored = self.words
        job.mask.key = self.key_words
        job.mask.offset = self.offset
        job.mask.p = self.config.fields.p if self.config.fields.training else 0
        return self.write_strides(job.mask.strides, job.shape.ndim)


cdef inline MaskView create_view(tuple shape, DropoutConfig config):
    """Return a view of the stream of key 0."""
    cdef MaskView view = MaskView.__new__(MaskView)
    view.shape = shape
    view.config = config
    return view


cpdef MaskView create_view_from_key(tuple shape, DropoutConfig config, key):
    """Return a view of the stream of `key`, an int in [0, 2**128)."""
    cdef MaskView view = create_view(shape, config)
    view.key_words[0] = key & 0xFFFFFFFFFFFFFFFF
    view.key_words[1] = key >> 64
    return view


def create_view_from_words(tuple shape, DropoutConfig config not None, list words not None):
    """Return a view of the stream whose key is the low 32 bits of four `words`, lowest first."""
    cdef MaskView view = create_view(shape, config)
    cdef int i
    for i in range(2):
        view.key_words[i] = <uint64_t>words[2 * i] & UINT32_MAX | <uint64_t>words[2 * i + 1] << 32
    return view


cpdef MaskView create_keyed_view(tuple shape, DropoutConfig config, rng, key):
    """Return a view of the stream for the arguments `rng` and `key`.

    This advances `rng`, so validate every other argument first.
    """
    if key is not None:
        return create_view_from_key(shape, config, as_key(key, rng))
    if type(rng) is not Generator:
        rng = get_default_generator() if rng is None else as_generator(rng)
    cdef MaskView view = create_view(shape, config)
    if not config.fields.training:
        return view
    # Draw the same words as `rng.integers(0, 2**64, 2, dtype=np.uint64)`.
    bit_generator = rng.bit_generator
    cdef bitgen_t *bitgen = <bitgen_t *>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
    lock = bit_generator.lock
    lock.acquire()  # Twice as fast as `with`, and nothing can raise before the release.
    view.key_words[0] = bitgen.next_uint64(bitgen.state)
    view.key_words[1] = bitgen.next_uint64(bitgen.state)
    lock.release()
    return view


def create_view_from_bytes(tuple shape, DropoutConfig config, bytes packed not None):
    """Return a view of a copy of `packed`, whose bits are in C order, least significant first."""
    bit_count = prod(shape)
    if len(packed) != (bit_count + 7) // 8:
        raise ValueError(f"{len(packed)} bytes cannot be a mask of shape {shape}.")
    cdef MaskView view = create_view(shape, config)
    memcpy(view.allocate_words(bit_count), <const char *>packed, len(packed))
    return view


def create_view_from_bools(value, DropoutConfig config):
    """Return a view of a packed copy of `value`, the `kept` argument of `Mask.from_array`."""
    cdef cnp.ndarray byte_mask = as_base_array(value, "kept")
    if cnp.PyArray_TYPE(byte_mask) != cnp.NPY_BOOL:
        raise TypeError(f"kept has dtype {byte_mask.dtype}; pass a bool array, such as kept != 0.")
    cdef MaskView view = create_view(get_shape(byte_mask), config)
    cdef fd_job job
    init_job(&job, view.shape, INT_MAX)
    set_job_array(&job, FD_BYTE_MASK, byte_mask)
    job.reads_byte_mask = True
    view.run_and_store(&job, byte_mask)
    return view
