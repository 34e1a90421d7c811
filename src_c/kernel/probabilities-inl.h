/* The vector steps of a mask with one keep probability per element. iterator/probabilities.c
   describes the method. Each array of probabilities is padded to a multiple of 64 elements. */

enum {
    PREFIX_BITS = 8,
    /* The prefixes of this many elements fill one matrix of 64 x 64 bits. */
    MATRIX_ELEMENTS = FD_WORD_BITS * FD_WORD_BITS / PREFIX_BITS,
    MATRIX_VECTORS = MATRIX_ELEMENTS / AES_VECTOR_BITS,
};

/* Returns all ones in each lane that is in [0, 1], and zeros in the others, including NaN. */
FD_INLINE uint32_vector get_valid_lanes(fd_dtype dtype, float_vector value) {
    if (dtype != FD_FLOAT64) return (uint32_vector)((value >= 0) & (value <= 1));
    return (uint32_vector)(((double_vector)value >= 0) & ((double_vector)value <= 1));
}

FD_INLINE bool validate_dtype(fd_dtype dtype, const char *probabilities, int64_t count) {
    uint32_vector valid_lanes = ~(uint32_vector){0};
    for (int64_t index = 0; index < count; index += count_lanes(dtype))
        valid_lanes &= get_valid_lanes(dtype, load_elements(dtype, probabilities, index));
    bool is_valid = true;
    UNROLLED for (int i = 0; i < VECTOR_BYTES / 4; i++) is_valid &= valid_lanes[i] != 0;
    return is_valid;
}

/* Returns whether each probability is in [0, 1]. The padding must be too. */
static bool are_probabilities_valid(fd_dtype dtype, const char *probabilities, int64_t count) {
    switch (dtype) {
    case FD_FLOAT16: return validate_dtype(FD_FLOAT16, probabilities, count);
    case FD_BFLOAT16: return validate_dtype(FD_BFLOAT16, probabilities, count);
    case FD_FLOAT32: return validate_dtype(FD_FLOAT32, probabilities, count);
    default: return validate_dtype(FD_FLOAT64, probabilities, count);
    }
}

/* Writes floor(256 * p) for each lane, clamped to [0, 255], with 0 for NaN. */
FD_INLINE void quantize_vector(fd_dtype dtype, float_vector probability, int32_t *prefixes) {
    const double scale = 1 << PREFIX_BITS;
    const float_vector max_prefix = broadcast_scalar(dtype, scale - 1);
    float_vector scaled = multiply(dtype, probability, broadcast_scalar(dtype, scale));
    uint32_vector is_positive, is_large;
    if (dtype == FD_FLOAT64) {
        is_positive = (uint32_vector)((double_vector)scaled > 0);
        is_large = (uint32_vector)((double_vector)scaled > (double_vector)max_prefix);
    } else {
        is_positive = (uint32_vector)(scaled > 0);
        is_large = (uint32_vector)(scaled > max_prefix);
    }
    uint32_vector clamped =
        ((uint32_vector)scaled & (is_positive ^ is_large)) | ((uint32_vector)max_prefix & is_large);
    if (dtype == FD_FLOAT64) {
        typedef int32_t result_vector __attribute__((vector_size(VECTOR_BYTES / 2)));
        result_vector result = __builtin_convertvector((double_vector)clamped, result_vector);
        memcpy(prefixes, &result, sizeof result);
    } else {
        typedef int32_t result_vector __attribute__((vector_size(VECTOR_BYTES)));
        result_vector result = __builtin_convertvector((float_vector)clamped, result_vector);
        memcpy(prefixes, &result, sizeof result);
    }
}

FD_INLINE void quantize_dtype(fd_dtype dtype, const char *probabilities, int64_t count,
                              uint8_t *prefixes) {
    for (int64_t first = 0; first < count; first += FD_WORD_BITS) {
        int32_t wide_prefixes[FD_WORD_BITS];
        for (int i = 0; i < FD_WORD_BITS; i += count_lanes(dtype))
            quantize_vector(dtype, load_elements(dtype, probabilities, first + i),
                            wide_prefixes + i);
        for (int i = 0; i < FD_WORD_BITS; i++) prefixes[first + i] = wide_prefixes[i];
    }
}

/* Writes each probability's prefix: its first 8 binary digits after the point. */
static void quantize_probabilities(fd_dtype dtype, const char *probabilities, int64_t count,
                                   uint8_t *prefixes) {
    switch (dtype) {
    case FD_FLOAT16: quantize_dtype(FD_FLOAT16, probabilities, count, prefixes); break;
    case FD_BFLOAT16: quantize_dtype(FD_BFLOAT16, probabilities, count, prefixes); break;
    case FD_FLOAT32: quantize_dtype(FD_FLOAT32, probabilities, count, prefixes); break;
    case FD_FLOAT64: quantize_dtype(FD_FLOAT64, probabilities, count, prefixes); break;
    }
}

/* Converts MATRIX_ELEMENTS prefixes to bit planes. Afterwards matrix[8 * w + b] holds bit b of
   prefixes 64 * w to 64 * w + 63. */
FD_INLINE void transpose_prefixes(const uint8_t *restrict prefixes, uint64_t *restrict matrix) {
    uint8_t *matrix_bytes = (uint8_t *)matrix;
    for (int row = 0; row < FD_WORD_BITS; row++) {
        UNROLLED for (int w = 0; w < 8; w++) {
            matrix_bytes[8 * row + w] = prefixes[FD_WORD_BITS * w + row];
        }
    }
    transpose_bit_matrix(matrix);
}

/* Compares each prefix with the complement of the top 8 bits of its element's uniform. Sets the
   element's bit in `kept_out` if the prefix is greater, and in `tied_out` if they are equal. There
   are 128 prefixes for each of `counters`. All arrays are padded to a multiple of 4 blocks. */
static void compare_prefixes(const fd_stream *key_stream, const fd_counter *counters,
                             int block_count, const uint8_t *prefixes, uint64_t *kept_out,
                             uint64_t *tied_out) {
    const int vector_count = MATRIX_VECTORS;
    vector_stream stream;
    load_stream(&stream, key_stream);
    for (int first = 0; first < block_count; first += vector_count * AES_VECTOR_BLOCKS) {
        _Alignas(FD_CACHE_LINE_BYTES) uint64_t matrix[FD_WORD_BITS];
        transpose_prefixes(prefixes + first * FD_BLOCK_BITS, matrix);
        aes_vector kept[MATRIX_VECTORS], tied[MATRIX_VECTORS], states[MATRIX_VECTORS];
        FOR_EACH_TILE_VECTOR {
            kept[v] = (aes_vector){0};
            tied[v] = ~(aes_vector){0};
        }
        for (int plane = 0; plane < PREFIX_BITS; plane++) {
            FOR_EACH_TILE_VECTOR {
                states[v] = load_aes_vector(counters + first + v * AES_VECTOR_BLOCKS) |
                            broadcast_block(0, plane);
            }
            run_aes_steps(vector_count, states, &stream, 0);
            const uint64_t *plane_words = matrix + PREFIX_BITS - 1 - plane;
            FOR_EACH_TILE_VECTOR {
                aes_vector prefix_bits = {0};
                UNROLLED for (int w = 0; w < AES_VECTOR_WORDS; w++) {
                    prefix_bits[w] = plane_words[PREFIX_BITS * (v * AES_VECTOR_WORDS + w)];
                }
                kept[v] |= tied[v] & prefix_bits & states[v];
                tied[v] &= prefix_bits ^ states[v];
            }
        }
        FOR_EACH_TILE_VECTOR {
            int word_index = first * FD_BLOCK_WORDS + v * AES_VECTOR_WORDS;
            store_aes_vector(kept_out + word_index, kept[v]);
            store_aes_vector(tied_out + word_index, tied[v]);
        }
    }
}
