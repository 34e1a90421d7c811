/* The vector types of a backend, which first defines VECTOR_BYTES and AES_VECTOR_BYTES. C's
   operators apply to them, so a backend needs primitives only for the other operations. */
#include <string.h>

#define UNROLLED _Pragma("GCC unroll 32")

/* Holds float64 lanes for FD_FLOAT64, and float32 lanes for every other dtype. */
typedef float float_vector __attribute__((vector_size(VECTOR_BYTES)));
typedef double double_vector __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t uint32_vector __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t uint64_vector __attribute__((vector_size(VECTOR_BYTES)));
/* The float16 or bfloat16 bits of one float_vector. */
typedef uint16_t half_vector __attribute__((vector_size(VECTOR_BYTES / 2)));

/* One or more AES blocks, each as its low word and its high word. */
typedef uint64_t aes_vector __attribute__((vector_size(AES_VECTOR_BYTES)));

FD_INLINE int count_lanes(fd_dtype dtype) { return VECTOR_BYTES / (dtype == FD_FLOAT64 ? 8 : 4); }

/* Returns all ones in each lane that is at most 0, and zeros in the others, including NaN. */
FD_INLINE uint32_vector get_nonpositive_lanes(fd_dtype dtype, float_vector value) {
    if (dtype == FD_FLOAT64) return (uint32_vector)((double_vector)value <= 0);
    return (uint32_vector)(value <= 0);
}
