/* Loads, stores and arithmetic. `dtype` is a compile-time constant at every inlined call. */

#ifndef HAS_NONTEMPORAL_STORES
FD_INLINE void store_nontemporal(void *destination, float_vector value) {
    memcpy(destination, &value, sizeof value);
}
FD_INLINE void store_half_nontemporal(void *destination, half_vector value) {
    memcpy(destination, &value, sizeof value);
}
FD_INLINE void fence_nontemporal_stores(void) {}
#endif

/* Subtracting +0 preserves the sign of a zero; adding it would not. */
FD_INLINE float_vector broadcast_scalar(fd_dtype dtype, double value) {
    return dtype == FD_FLOAT64 ? (float_vector)(value - (double_vector){0})
                               : (float)value - (float_vector){0};
}

FD_INLINE float_vector add(fd_dtype dtype, float_vector a, float_vector b) {
    return dtype == FD_FLOAT64 ? (float_vector)((double_vector)a + (double_vector)b) : a + b;
}

FD_INLINE float_vector multiply(fd_dtype dtype, float_vector a, float_vector b) {
    return dtype == FD_FLOAT64 ? (float_vector)((double_vector)a * (double_vector)b) : a * b;
}

/* Rounds to nearest-even. A NaN cannot carry into its exponent: it came from a bfloat16 or is
   the CPU's default NaN, so its low 16 bits are zero. */
FD_INLINE half_vector convert_to_bfloat16(float_vector value) {
    uint32_vector bits = (uint32_vector)value;
    return narrow_to_uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FD_INLINE float_vector load_elements(fd_dtype dtype, const char *array, int64_t index) {
    const char *source = array + index * fd_get_itemsize(dtype);
    if (fd_get_itemsize(dtype) > 2) {
        float_vector value;
        memcpy(&value, source, sizeof value);
        return value;
    }
    half_vector value;
    memcpy(&value, source, sizeof value);
    return dtype == FD_FLOAT16 ? convert_from_float16(value)
                               : (float_vector)(widen_to_uint32(value) << 16);
}

FD_INLINE void store_elements(fd_dtype dtype, char *array, int64_t index, float_vector value,
                              bool is_nontemporal) {
    char *destination = array + index * fd_get_itemsize(dtype);
    if (fd_get_itemsize(dtype) > 2) {
        if (is_nontemporal)
            store_nontemporal(destination, value);
        else
            memcpy(destination, &value, sizeof value);
        return;
    }
    half_vector narrowed =
        dtype == FD_FLOAT16 ? convert_to_float16(value) : convert_to_bfloat16(value);
    if (is_nontemporal)
        store_half_nontemporal(destination, narrowed);
    else
        memcpy(destination, &narrowed, sizeof narrowed);
}
