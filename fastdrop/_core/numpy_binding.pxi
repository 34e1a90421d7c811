# The binding for dropout on NumPy arrays.

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewLikeArray(cnp.ndarray, cnp.NPY_ORDER, void *dtype, int subok)

cdef extern from "Python.h":
    object PyType_GenericAlloc(type, Py_ssize_t item_count)

# `fd.Mask` is a Python class, so that its pickles load under every protocol.
cdef type Mask = None


def set_mask_type(type mask_type):
    """Register the `Mask` class. Its module calls this once, on import."""
    global Mask
    Mask = mask_type


cpdef create_mask(MaskView view):
    """Return a `Mask` that wraps `view`."""
    mask = PyType_GenericAlloc(Mask, 0)
    mask._view = view
    return mask


cpdef check_mask(mask):
    """Raise TypeError unless the `mask` argument is a `Mask`."""
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; pass the Mask from dropout_forward, "
            "or Mask.from_array(kept, p)."
        )


cdef cnp.ndarray allocate_output(cnp.ndarray x):
    """Allocate with the layout that a ufunc would use. For most arrays `empty_like` has it too."""
    if not is_broadcast(x) and not cnp.PyArray_ISBYTESWAPPED(x):
        return PyArray_NewLikeArray(x, cnp.NPY_KEEPORDER, NULL, 0)
    dtypes = [None, x.dtype.newbyteorder("=")]
    return np.nditer([x, None], ["zerosize_ok"], op_dtypes=dtypes).operands[1]


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Operands:
    """The validated arrays of one call, and the options that do not belong to its mask."""

    cdef cnp.ndarray x, out, bias, residual
    cdef tuple shape
    cdef fd_dtype dtype
    cdef bint relu, backward
    cdef int max_threads

    cdef cnp.ndarray apply(self, MaskView view, MaskView mask_out):
        """Return the output for the mask `view`. `mask_out`, unless None, stores the mask."""
        cdef fd_job job
        job.arithmetic = fd_get_arithmetic(view.config.fields, self.backward)
        cdef bint keeps_all = not view.config.fields.training and not view.words
        cdef bint is_fused = self.relu or self.bias is not None or self.residual is not None
        cdef bint is_identity = keeps_all and job.arithmetic.scale == 1 and not is_fused
        if is_identity and self.out is None and not cnp.PyArray_ISBYTESWAPPED(self.x):
            return self.x
        cdef cnp.ndarray out = allocate_output(self.x) if self.out is None else self.out
        init_job(&job, self.shape, self.max_threads)
        job.dtype = self.dtype
        job.relu = self.relu
        set_job_array(&job, FD_OUT, out)
        set_job_array(&job, FD_X, self.x)
        set_job_array(&job, FD_BIAS, self.bias)
        set_job_array(&job, FD_RESIDUAL, self.residual)
        view.set_job_mask(&job)
        if mask_out is None:
            run_job(&job)
        else:
            mask_out.run_and_store(&job, out)
        return out


cdef Operands parse_operands(value, str name, out, bias, residual):
    """Validate the arrays of a call, whose input is the argument `name`."""
    cdef Operands operands = Operands.__new__(Operands)
    cdef cnp.ndarray x = as_base_array(value, name)
    operands.x = x
    operands.shape = get_shape(x)
    operands.dtype = get_dtype(x, name)
    operands.max_threads = INT_MAX
    if bias is not None:
        if not x.ndim:
            raise ValueError("bias needs a last axis, but x is 0-d; add it to x instead.")
        operands.bias = as_operand(bias, "bias", x, 1)
    if residual is not None:
        operands.residual = as_operand(residual, "residual", x, x.ndim)
    if out is not None:
        as_operand(as_writable_array(out), "out", x, x.ndim)
        operands.out = out  # The call returns `out` itself, which may be a subclass.
        operands.x = copy_if_overlapping(x, out)
        operands.bias = copy_if_overlapping(operands.bias, out)
        operands.residual = copy_if_overlapping(operands.residual, out)
    return operands


cdef MaskView create_forward_view(Operands operands, DropoutConfig config, shared_axes, rng, key):
    """Validate the remaining arguments of a forward pass, and return its mask."""
    if operands.relu and config.fields.mode == FD_ALPHA:
        raise ValueError(
            "relu=True is incompatible with mode='alpha', which is for SELU; omit one of them."
        )
    cdef tuple mask_shape = operands.shape
    if type(shared_axes) is not tuple or shared_axes:
        mask_shape = get_mask_shape(mask_shape, shared_axes)
    mask_provider = prediction_context.mask_provider
    if mask_provider is not None:
        return mask_provider(mask_shape, config)
    return create_keyed_view(mask_shape, config, rng, key)


cpdef apply_mask(mask, value, out, bint backward, int max_threads=INT_MAX):
    """Apply `mask` to `value`, which is an input or, if `backward` is set, a gradient."""
    check_mask(mask)
    cdef MaskView view = mask._view
    cdef str name = "grad" if backward else "x"
    cdef Operands operands = parse_operands(value, name, out, None, None)
    check_broadcast(view.shape, operands.shape, name)
    operands.backward = backward
    operands.max_threads = max_threads
    return operands.apply(view, None)


# fastdrop/_functions.py has the annotations and docstrings of these three functions.

@cython.binding(True)
def dropout(
    x, p=None, *, keep_prob=None, training=True, mode="inverted", shared_axes=(), bias=None,
    relu=False, residual=None, rng=None, key=None, out=None,
):
    cdef DropoutConfig config = parse_config(p, keep_prob, mode, training)
    cdef Operands operands = parse_operands(x, "x", out, bias, residual)
    operands.relu = relu
    return operands.apply(create_forward_view(operands, config, shared_axes, rng, key), None)


@cython.binding(True)
def dropout_forward(
    x, p=None, *, keep_prob=None, training=True, mode="inverted", shared_axes=(), bias=None,
    relu=False, residual=None, rng=None, key=None, out=None, recompute=False,
):
    cdef DropoutConfig config = parse_config(p, keep_prob, mode, training)
    cdef Operands operands = parse_operands(x, "x", out, bias, residual)
    cdef bint stores_mask = not recompute
    operands.relu = relu
    if operands.relu and not stores_mask:
        raise ValueError(
            "relu=True makes the mask depend on x, so recompute=True cannot regenerate it; "
            "omit one of them."
        )
    cdef MaskView view = create_forward_view(operands, config, shared_axes, rng, key)
    cdef MaskView mask_out = None
    if stores_mask and (operands.relu or view.config.fields.training):
        if operands.relu or view.shape is operands.shape or view.shape == operands.shape:
            mask_out = create_view(operands.shape, view.config)
            mask_out.origin = None if operands.relu or view.words else view
        else:
            view = view.pack()  # A broadcast mask stores only its distinct bits.
    y = operands.apply(view, mask_out)
    return y, create_mask(view if mask_out is None else mask_out)


@cython.binding(True)
def dropout_backward(grad, mask, *, out=None):
    return apply_mask(mask, grad, out, backward=True)
