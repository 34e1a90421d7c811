/* x86-64 with AVX-512 and 512-bit AES instructions. */
#include "backend.h"
#ifdef __x86_64__
#include <immintrin.h>

FD_TARGET_BEGIN("aes,vaes,avx512f,avx512bw,avx512dq,bmi2,f16c")
#define VECTOR_BYTES 64
#define AES_VECTOR_BYTES 64
#include "kernel/vectors-inl.h"

enum {
    TILE_VECTORS = 2,
    MASK_ONLY_TILE_VECTORS = 2,
    UNCONDITIONAL_PLANES = 14,
    PLANES_PER_WORD = 1
};
enum { SHARED_AES_STEPS = 3 };

FD_INLINE aes_vector run_aes_step(aes_vector state, aes_vector key, int step) {
    if (step == 0) return state ^ key;
    if (step < FD_AES_ROUNDS) return (aes_vector)_mm512_aesenc_epi128((__m512i)state, (__m512i)key);
    return (aes_vector)_mm512_aesenclast_epi128((__m512i)state, (__m512i)key);
}

FD_INLINE bool is_any_bit_set(aes_vector bits) {
    return _mm512_test_epi64_mask((__m512i)bits, (__m512i)bits);
}

FD_INLINE float_vector select_by_bits(fd_dtype dtype, uint64_t mask_bits, int first_bit,
                                      float_vector value, float_vector fill) {
    if (dtype == FD_FLOAT64)
        return (float_vector)_mm512_mask_mov_pd((__m512d)fill, mask_bits >> first_bit,
                                                (__m512d)value);
    return _mm512_mask_mov_ps(fill, mask_bits >> first_bit, value);
}

FD_INLINE uint64_t get_nonpositive_bits(fd_dtype dtype, float_vector value) {
    if (dtype == FD_FLOAT64)
        return _mm512_cmp_pd_mask((__m512d)value, _mm512_setzero_pd(), _CMP_LE_OQ);
    return _mm512_cmp_ps_mask(value, _mm512_setzero_ps(), _CMP_LE_OQ);
}

FD_INLINE void unpack_word(uint64_t mask_bits, char *bytes) {
    _mm512_storeu_si512(bytes, _mm512_maskz_set1_epi8(mask_bits, 1));
}

FD_INLINE uint64_t pack_word(const char *bytes) {
    __m512i loaded = _mm512_loadu_si512(bytes);
    return _mm512_test_epi8_mask(loaded, loaded);
}

FD_INLINE float_vector convert_from_float16(half_vector value) {
    return _mm512_cvtph_ps((__m256i)value);
}

FD_INLINE half_vector convert_to_float16(float_vector value) {
    return (half_vector)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}

FD_INLINE uint32_vector widen_to_uint32(half_vector value) {
    return (uint32_vector)_mm512_cvtepu16_epi32((__m256i)value);
}
FD_INLINE half_vector narrow_to_uint16(uint32_vector value) {
    return (half_vector)_mm512_cvtepi32_epi16((__m512i)value);
}

#define HAS_NONTEMPORAL_STORES
FD_INLINE void store_nontemporal(void *destination, float_vector value) {
    _mm512_stream_ps(destination, value);
}
FD_INLINE void store_half_nontemporal(void *destination, half_vector value) {
    _mm256_stream_si256(destination, (__m256i)value);
}
FD_INLINE void fence_nontemporal_stores(void) { _mm_sfence(); }

#include "kernel/kernel-inl.h"
FD_TARGET_END

const fd_backend fd_vaes_avx512 = FD_BACKEND("vaes-avx512");
#endif
