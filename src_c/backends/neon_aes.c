/* AArch64 with the AES extension. */
#include "backend.h"
#ifdef __aarch64__
#include <arm_neon.h>

#define VECTOR_BYTES 16
#define AES_VECTOR_BYTES 16
#include "kernel/vectors-inl.h"

#include "lane_masks-inl.h"

enum {
    TILE_VECTORS = 4,
    MASK_ONLY_TILE_VECTORS = 4,
    UNCONDITIONAL_PLANES = 10,
    PLANES_PER_WORD = 2
};
enum { SHARED_AES_STEPS = 2 };

/* Arm adds the key before a round, where x86 adds it after. Uses inline assembly because clang
   before 16 hides the AES intrinsics unless the whole file is compiled for them. */
FD_INLINE aes_vector run_aes_step(aes_vector state, aes_vector key, int step) {
    if (step == FD_AES_ROUNDS) return state ^ key;
    if (step == FD_AES_ROUNDS - 1)
        __asm__(".arch_extension aes\n aese %0.16b, %1.16b" : "+w"(state) : "w"(key));
    else
        __asm__(".arch_extension aes\n aese %0.16b, %1.16b\n aesmc %0.16b, %0.16b"
                : "+w"(state)
                : "w"(key));
    return state;
}

FD_INLINE bool is_any_bit_set(aes_vector bits) { return vmaxvq_u32((uint32x4_t)bits); }

FD_INLINE uint64_t get_nonpositive_bits(fd_dtype dtype, float_vector value) {
    uint32_t sum =
        vaddvq_u32((uint32x4_t)(get_nonpositive_lanes(dtype, value) & get_lane_bits(dtype)));
    return dtype == FD_FLOAT64 ? sum / 2 : sum;
}

FD_INLINE float_vector convert_from_float16(half_vector value) {
    return (float_vector)vcvt_f32_f16((float16x4_t)value);
}
FD_INLINE half_vector convert_to_float16(float_vector value) {
    return (half_vector)vcvt_f16_f32((float32x4_t)value);
}
FD_INLINE uint32_vector widen_to_uint32(half_vector value) {
    return (uint32_vector)vmovl_u16((uint16x4_t)value);
}
FD_INLINE half_vector narrow_to_uint16(uint32_vector value) {
    return (half_vector)vmovn_u32((uint32x4_t)value);
}

#include "kernel/kernel-inl.h"

const fd_backend fd_neon_aes = FD_BACKEND("neon-aes");
#endif
