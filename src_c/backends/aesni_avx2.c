/* x86-64 with AVX2 and 128-bit AES instructions. */
#include "backend.h"
#ifdef __x86_64__
#include <immintrin.h>

FD_TARGET_BEGIN("aes,avx2,bmi2,f16c")
#define AES_VECTOR_BYTES 16
#include "avx2-inl.h"

enum {
    TILE_VECTORS = 2,
    MASK_ONLY_TILE_VECTORS = 2,
    UNCONDITIONAL_PLANES = 11,
    PLANES_PER_WORD = 3
};
enum { SHARED_AES_STEPS = 3 };

FD_INLINE aes_vector run_aes_step(aes_vector state, aes_vector key, int step) {
    if (step == 0) return state ^ key;
    if (step < FD_AES_ROUNDS) return (aes_vector)_mm_aesenc_si128((__m128i)state, (__m128i)key);
    return (aes_vector)_mm_aesenclast_si128((__m128i)state, (__m128i)key);
}

FD_INLINE bool is_any_bit_set(aes_vector bits) {
    return !_mm_testz_si128((__m128i)bits, (__m128i)bits);
}

#include "kernel/kernel-inl.h"
FD_TARGET_END

const fd_backend fd_aesni_avx2 = FD_BACKEND("aesni-avx2");
#endif
