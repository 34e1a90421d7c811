# The validated `p`, `mode` and `training` arguments of a call.

MODE_NAMES = tuple(list_names(fd_get_mode_name))
cdef dict MODE_CODES = {name: code for code, name in enumerate(MODE_NAMES)}


@cython.final
@cython.freelist(8)
cdef class DropoutConfig:
    """A drop probability, a mode and a training flag. `parse_config` creates it."""

    cdef fd_config fields

    @property
    def p(self):
        """The drop probability."""
        return self.fields.p

    @property
    def mode(self):
        """The name of the mode."""
        return MODE_NAMES[<int>self.fields.mode]

    @property
    def mode_code(self):
        """The `fd_mode` value of the mode, which is its index in `MODE_NAMES`."""
        return <int>self.fields.mode

    @property
    def training(self):
        """False for evaluation, which drops nothing."""
        return self.fields.training

    def get_constants(self, bint backward):
        """Return `(scale, shift, fill)` for the forward pass, or for the backward pass.

        A kept value `v` becomes `v * scale + shift`, and a dropped value becomes `fill`.
        """
        cdef fd_arithmetic arithmetic = fd_get_arithmetic(self.fields, backward)
        return arithmetic.scale, arithmetic.shift, arithmetic.fill


cpdef DropoutConfig parse_config(p, keep_prob, mode, bint training=True):
    """Validate these arguments of `fd.dropout`, and return them as a config."""
    if type(p) is not float or keep_prob is not None or not 0.0 <= <double>p <= 1.0:
        p = parse_drop_probability(p, keep_prob)
    mode_code = MODE_CODES.get(mode) if isinstance(mode, str) else None
    if mode_code is None:
        check_choice(mode, "mode", MODE_CODES)
    cdef DropoutConfig config = DropoutConfig.__new__(DropoutConfig)
    config.fields = fd_config(abs(<double>p), mode_code, training)  # `abs` normalizes -0.0.
    return config
