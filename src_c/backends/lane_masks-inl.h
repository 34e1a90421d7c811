/* Generic mask primitives for 16-byte vectors. Each mask bit is expanded to fill its lane. */

FD_INLINE float_vector blend(uint32_vector lane_mask, float_vector if_set, float_vector if_clear) {
    return (float_vector)(((uint32_vector)if_set & lane_mask) |
                          ((uint32_vector)if_clear & ~lane_mask));
}

/* Returns 1 << lane in each 32-bit element. A float64 lane spans two elements. */
FD_INLINE uint32_vector get_lane_bits(fd_dtype dtype) {
    uint32_vector bits = {0};
    UNROLLED for (int i = 0; i < VECTOR_BYTES / 4; i++) {
        bits[i] = 1u << (dtype == FD_FLOAT64 ? i / 2 : i);
    }
    return bits;
}

FD_INLINE float_vector select_by_bits(fd_dtype dtype, uint64_t mask_bits, int first_bit,
                                      float_vector value, float_vector fill) {
    uint32_vector bits = get_lane_bits(dtype) << first_bit;
    return blend((uint32_vector)(((uint32_t)mask_bits & bits) == bits), value, fill);
}

/* Returns a word with 0x80 in each byte that is nonzero in `bytes`, and 0 in the others. */
FD_INLINE uint64_t flag_nonzero_bytes(uint64_t bytes) {
    const uint64_t low_seven = 0x7F7F7F7F7F7F7F7F;
    return (((bytes & low_seven) + low_seven) | bytes) & ~low_seven;
}

FD_INLINE void unpack_word(uint64_t mask_bits, char *bytes) {
    UNROLLED for (int i = 0; i < FD_WORD_BITS; i += 8) {
        uint64_t selected_bits = (mask_bits >> i & 0xFF) * 0x0101010101010101 & 0x8040201008040201;
        uint64_t flags = flag_nonzero_bytes(selected_bits) >> 7;
        memcpy(bytes + i, &flags, sizeof flags);
    }
}

FD_INLINE uint64_t pack_word(const char *bytes) {
    uint64_t mask_bits = 0;
    UNROLLED for (int i = 0; i < FD_WORD_BITS; i += 8) {
        uint64_t eight_bytes;
        memcpy(&eight_bytes, bytes + i, sizeof eight_bytes);
        /* The multiplication collects the eight flags in the top byte. */
        mask_bits |= (flag_nonzero_bytes(eight_bytes) * 0x0002040810204081 >> 56) << i;
    }
    return mask_bits;
}
