/* The primitives that both AVX2 backends use. */
#define VECTOR_BYTES 32
#include "kernel/vectors-inl.h"

/* Shifts each lane's bit into the sign bit, which is the only one that vblendvps reads. Uses inline
   assembly because gcc compiles the intrinsic to two instructions when `fill` is zero. */
FD_INLINE float_vector select_by_bits(fd_dtype dtype, uint64_t mask_bits, int first_bit,
                                      float_vector value, float_vector fill) {
    uint32_vector lanes = dtype == FD_FLOAT64 ? (uint32_vector){0, 0, 1, 1, 2, 2, 3, 3}
                                              : (uint32_vector){0, 1, 2, 3, 4, 5, 6, 7};
    uint32_vector signs = ((uint32_vector){0} + (uint32_t)mask_bits) << (31 - first_bit - lanes);
    float_vector selected;
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(selected) : "x"(fill), "x"(value), "x"(signs));
    return selected;
}

FD_INLINE uint64_t get_nonpositive_bits(fd_dtype dtype, float_vector value) {
    if (dtype == FD_FLOAT64) return _mm256_movemask_pd((__m256d)((double_vector)value <= 0));
    return _mm256_movemask_ps((__m256)(value <= 0));
}

FD_INLINE void unpack_word(uint64_t mask_bits, char *bytes) {
    const uint64_t ones = 0x0101010101010101;
    UNROLLED for (int half = 0; half < 2; half++) {
        uint64_vector sources = ((uint64_vector){0, 1, 2, 3} + 4 * half) * ones;
        __m256i copies = _mm256_shuffle_epi8(_mm256_set1_epi64x(mask_bits), (__m256i)sources);
        __m256i selected_bits = copies & _mm256_set1_epi64x(0x8040201008040201);
        _mm256_storeu_si256((__m256i *)bytes + half,
                            _mm256_min_epu8(selected_bits, _mm256_set1_epi8(1)));
    }
}

FD_INLINE uint64_t pack_word(const char *bytes) {
    uint64_t zeros = 0;
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256i loaded = _mm256_loadu_si256((const __m256i *)bytes + half);
        uint32_t is_zero = _mm256_movemask_epi8(_mm256_cmpeq_epi8(loaded, _mm256_setzero_si256()));
        zeros |= (uint64_t)is_zero << 32 * half;
    }
    return ~zeros;
}

FD_INLINE float_vector convert_from_float16(half_vector value) {
    return _mm256_cvtph_ps((__m128i)value);
}

FD_INLINE half_vector convert_to_float16(float_vector value) {
    return (half_vector)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

FD_INLINE uint32_vector widen_to_uint32(half_vector value) {
    return (uint32_vector)_mm256_cvtepu16_epi32((__m128i)value);
}

FD_INLINE half_vector narrow_to_uint16(uint32_vector value) {
    __m256i full_vector = (__m256i)value;
    return (half_vector)_mm_packus_epi32(_mm256_castsi256_si128(full_vector),
                                         _mm256_extracti128_si256(full_vector, 1));
}

/* Loads 16 elements as two vectors, of the even and of the odd indices. Unlike consecutive
   elements, those need no shuffle to widen or to narrow. */
#define HAS_BFLOAT16_PAIRS
FD_INLINE void load_bfloat16_pair(const char *source, float_vector pair[2]) {
    uint32_vector interleaved = (uint32_vector)_mm256_loadu_si256((const __m256i *)source);
    pair[0] = (float_vector)(interleaved << 16);
    pair[1] = (float_vector)(interleaved & 0xFFFF0000);
}

/* Rounds to nearest-even, and zeroes each element whose bit in `mask_bits` is clear. */
FD_INLINE void store_bfloat16_pair(char *destination, float_vector even, float_vector odd,
                                   uint16_t mask_bits) {
    typedef uint16_t uint16_vector __attribute__((vector_size(32)));
    const uint16_vector lane_bits = {1,   2,   4,    8,    16,   32,   64,    128,
                                     256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    uint16_vector high =
        (uint16_vector)_mm256_blend_epi16((__m256i)((uint32_vector)even >> 16), (__m256i)odd, 0xAA);
    __m256i low = _mm256_blend_epi16((__m256i)even, (__m256i)((uint32_vector)odd << 16), 0xAA);
    /* The top bit of this average is the carry out of low + 0x7FFF + (high & 1). */
    high += (uint16_vector)_mm256_avg_epu16(low, (__m256i)((high & 1) | 0x7FFE)) >> 15;
    _mm256_storeu_si256((__m256i *)destination,
                        (__m256i)(high & (uint16_vector)((mask_bits & lane_bits) == lane_bits)));
}

#define HAS_NONTEMPORAL_STORES
FD_INLINE void store_nontemporal(void *destination, float_vector value) {
    _mm256_stream_ps(destination, value);
}
FD_INLINE void store_half_nontemporal(void *destination, half_vector value) {
    _mm_stream_si128(destination, (__m128i)value);
}
FD_INLINE void fence_nontemporal_stores(void) { _mm_sfence(); }
