/* Any little-endian CPU: table-based AES, and the compiler's generic vectors. */
#include "backend.h"

#define VECTOR_BYTES 16
#define AES_VECTOR_BYTES 16
#include "kernel/vectors-inl.h"

#include "lane_masks-inl.h"

enum {
    TILE_VECTORS = 2,
    MASK_ONLY_TILE_VECTORS = 2,
    UNCONDITIONAL_PLANES = 8,
    PLANES_PER_WORD = 0
};
enum { SHARED_AES_STEPS = 3 };

/* Entry [row][byte] is the byte's contribution to its column after SubBytes, and after SubBytes and
   MixColumns. */
static uint32_t sub_bytes_tables[4][256], mix_columns_tables[4][256];

static uint8_t multiply_by_two(uint8_t value) { return value << 1 ^ (value >> 7) * 0x1B; }

void fd_init_portable_tables(void) {
    /* The powers of 3 are all the non-zero bytes of AES's field, which gives their inverses. */
    uint8_t powers[256] = {1}, inverse[256] = {0};
    for (int i = 1; i < 256; i++) powers[i] = powers[i - 1] ^ multiply_by_two(powers[i - 1]);
    for (int i = 0; i < 255; i++) inverse[powers[i]] = powers[255 - i];
    for (int byte = 0; byte < 256; byte++) {
        uint32_t affine_sum = 0;
        for (int shift = 0; shift < 5; shift++) affine_sum ^= inverse[byte] << shift;
        uint32_t substituted = (affine_sum ^ affine_sum >> 8 ^ 0x63) & 0xFF,
                 doubled = multiply_by_two(substituted);
        uint32_t column =
            doubled | substituted << 8 | substituted << 16 | (substituted ^ doubled) << 24;
        for (int row = 0; row < 4; row++, column = column << 8 | column >> 24) {
            sub_bytes_tables[row][byte] = substituted << 8 * row;
            mix_columns_tables[row][byte] = column;
        }
    }
}

FD_INLINE aes_vector run_aes_step(aes_vector state, aes_vector key, int step) {
    if (step == 0) return state ^ key;
    uint32_t (*table)[256] = step < FD_AES_ROUNDS ? mix_columns_tables : sub_bytes_tables;
    uint32_vector source = (uint32_vector)state, keys = (uint32_vector)key;
    uint32_t destination[4] = {keys[0], keys[1], keys[2], keys[3]};
    UNROLLED for (int column = 0; column < 4; column++) {
        UNROLLED for (int row = 0; row < 4; row++) {
            destination[(column + 4 - row) % 4] ^= table[row][source[column] >> 8 * row & 0xFF];
        }
    }
    return (aes_vector)(uint32_vector){destination[0], destination[1], destination[2],
                                       destination[3]};
}

FD_INLINE bool is_any_bit_set(aes_vector bits) { return bits[0] | bits[1]; }

FD_INLINE uint64_t get_nonpositive_bits(fd_dtype dtype, float_vector value) {
    uint64_vector bits =
        (uint64_vector)(get_nonpositive_lanes(dtype, value) & get_lane_bits(dtype));
    uint64_t pair = bits[0] | bits[1];
    return (uint32_t)(pair | pair >> 32);
}

FD_INLINE uint32_vector widen_to_uint32(half_vector value) {
    return __builtin_convertvector(value, uint32_vector);
}
FD_INLINE half_vector narrow_to_uint16(uint32_vector value) {
    return __builtin_convertvector(value, half_vector);
}

/* In float32 bits: the difference of the exponent biases, and the bounds of normal float16. */
enum { REBIAS = 112 << 23, SMALLEST_NORMAL = 113 << 23, OVERFLOW_THRESHOLD = 143 << 23 };

FD_INLINE uint32_vector blend_uint32(uint32_vector lane_mask, uint32_vector if_set,
                                     uint32_vector if_clear) {
    return (uint32_vector)blend(lane_mask, (float_vector)if_set, (float_vector)if_clear);
}

FD_INLINE float_vector convert_from_float16(half_vector value) {
    uint32_vector bits = widen_to_uint32(value), magnitude = ((bits & 0x7FFF) << 13) + REBIAS;
    /* For a subnormal, add an implicit leading 1 and then subtract its value. */
    uint32_vector subnormal = (uint32_vector)((float_vector)(magnitude + (1 << 23)) - 0x1p-14f);
    magnitude += (uint32_vector)(magnitude >= OVERFLOW_THRESHOLD) & REBIAS;
    magnitude = blend_uint32((uint32_vector)(magnitude < SMALLEST_NORMAL), subnormal, magnitude);
    return (float_vector)(magnitude | (bits & 0x8000) << 16);
}

FD_INLINE half_vector convert_to_float16(float_vector value) {
    uint32_vector bits = (uint32_vector)value, magnitude = bits & 0x7FFFFFFF;
    uint32_vector normal = (magnitude - REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* Floats above 0.5 are 2^-24 apart, like float16 subnormals, so the addition rounds. */
    uint32_vector subnormal = (uint32_vector)((float_vector)magnitude + 0.5f) & 0x7FF;
    uint32_vector infinity_or_nan = 0x7C00 | ((uint32_vector)(magnitude > 0x7F800000) & 0x200);
    uint32_vector finite =
        blend_uint32((uint32_vector)(magnitude < SMALLEST_NORMAL), subnormal, normal);
    uint32_vector result =
        blend_uint32((uint32_vector)(magnitude < OVERFLOW_THRESHOLD), finite, infinity_or_nan);
    return narrow_to_uint16(result | (bits >> 16 & 0x8000));
}

#include "kernel/kernel-inl.h"

const fd_backend fd_portable = FD_BACKEND("portable");
