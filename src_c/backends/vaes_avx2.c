/* x86-64 with AVX2 and 256-bit AES instructions. */
#include "backend.h"
#ifdef __x86_64__
#include <immintrin.h>

FD_TARGET_BEGIN("aes,vaes,avx2,bmi2,f16c")
#define AES_VECTOR_BYTES 32
#include "avx2-inl.h"

enum {
    TILE_VECTORS = 4,
    MASK_ONLY_TILE_VECTORS = 2,
    UNCONDITIONAL_PLANES = 12,
    PLANES_PER_WORD = 1
};
enum { SHARED_AES_STEPS = 3 };

FD_INLINE aes_vector run_aes_step(aes_vector state, aes_vector key, int step) {
    if (step == 0) return state ^ key;
    if (step < FD_AES_ROUNDS) return (aes_vector)_mm256_aesenc_epi128((__m256i)state, (__m256i)key);
    return (aes_vector)_mm256_aesenclast_epi128((__m256i)state, (__m256i)key);
}

FD_INLINE bool is_any_bit_set(aes_vector bits) {
    return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
}

#include "kernel/kernel-inl.h"
FD_TARGET_END

const fd_backend fd_vaes_avx2 = FD_BACKEND("vaes-avx2");
#endif
