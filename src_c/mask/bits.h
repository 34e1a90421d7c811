/* Integer helpers and bit buffers. Bit i of a buffer is bit i % 64 of word i / 64. */
#ifndef FD_BITS_H
#define FD_BITS_H

#include "fastdrop.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "fastdrop requires a little-endian CPU"
#endif

#define FD_INLINE static inline __attribute__((always_inline))

enum { FD_WORD_BITS = 64, FD_BLOCK_WORDS = FD_BLOCK_BITS / FD_WORD_BITS, FD_CACHE_LINE_BYTES = 64 };

FD_INLINE int64_t fd_min(int64_t a, int64_t b) { return a < b ? a : b; }
FD_INLINE int64_t fd_max(int64_t a, int64_t b) { return a > b ? a : b; }
FD_INLINE int64_t fd_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FD_INLINE int64_t fd_round_up(int64_t a, int64_t b) { return fd_ceil_div(a, b) * b; }
FD_INLINE int64_t fd_round_down(int64_t a, int64_t b) { return a / b * b; }

/* Returns floor(log2(value)) + 1, for value > 0. */
FD_INLINE int fd_get_bit_length(uint64_t value) { return FD_WORD_BITS - __builtin_clzll(value); }

/* Rounds up an address whose allocation includes one extra cache line. */
FD_INLINE void *fd_align_to_cache_line(char *address) {
    return address + -(uintptr_t)address % FD_CACHE_LINE_BYTES;
}

/* Returns a word with its lowest `count` bits set, for 1 <= count <= 64. */
FD_INLINE uint64_t fd_get_low_bits(int64_t count) { return UINT64_MAX >> (FD_WORD_BITS - count); }

/* Returns the bits that `bits << shift` discards. It shifts twice because `shift` may be 0. */
FD_INLINE uint64_t fd_get_shift_carry(uint64_t bits, unsigned shift) {
    return bits >> 1 >> (63 - shift);
}

/* Returns the 64 bits from `position` on. It always reads two words. */
FD_INLINE uint64_t fd_read_word(const uint64_t *words, uint64_t position) {
    const uint64_t *pair = words + position / FD_WORD_BITS;
    unsigned shift = position % FD_WORD_BITS;
    return pair[0] >> shift | pair[1] << 1 << (63 - shift);
}

/* The two functions below fill a buffer in ascending order. They preserve the bits before
   `position`, and may overwrite up to two words after the bits that they write. */

/* Writes the low end of `bits` from `position` to the end of its word. Returns the next word. */
FD_INLINE uint64_t *fd_write_first_word(uint64_t *words, uint64_t position, uint64_t bits) {
    uint64_t *word = words + position / FD_WORD_BITS;
    unsigned shift = position % FD_WORD_BITS;
    *word = (*word & ~(UINT64_MAX << shift)) | bits << shift;
    return word + 1;
}

/* The number of words written does not depend on `position`, which keeps the loop predictable. */
FD_INLINE void fd_copy_bits(uint64_t *words, uint64_t position, const uint64_t *source,
                            uint64_t source_position, uint64_t count) {
    uint64_t *rest = fd_write_first_word(words, position, fd_read_word(source, source_position));
    source_position += FD_WORD_BITS - position % FD_WORD_BITS;
    source += source_position / FD_WORD_BITS;
    for (uint64_t w = 0; w * FD_WORD_BITS < count; w++)
        rest[w] = fd_read_word(source + w, source_position % FD_WORD_BITS);
}

#endif
