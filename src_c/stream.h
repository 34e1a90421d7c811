/* The parameters of stream version 1 (docs/stream.md), and the state of a generator. */
#ifndef FD_STREAM_H
#define FD_STREAM_H

#include "fastdrop.h"

enum { FD_AES_ROUNDS = 7 };

typedef struct {
    uint64_t round_keys[FD_AES_ROUNDS + 1][2];
    uint64_t threshold;
    int plane_count; /* Planes after the threshold's last set bit cannot drop an element. */
    bool drops_all;  /* Set for p = 1, whose threshold needs 65 bits. */
} fd_stream;

static inline void fd_init_stream(fd_stream *stream, const uint64_t key[2], double p) {
    for (uint64_t round = 0; round <= FD_AES_ROUNDS; round++) {
        stream->round_keys[round][0] = key[0] + round * 0x9E3779B97F4A7C15u;
        stream->round_keys[round][1] = key[1] + round * 0xBB67AE8584CAA73Bu;
    }
    stream->drops_all = p >= 1;
    stream->threshold = stream->drops_all ? 0 : (uint64_t)(p * 0x1p64);
    stream->plane_count = stream->threshold ? 64 - __builtin_ctzll(stream->threshold) : 0;
}

/* The blocks of a segment share precomputed cipher rounds: see kernel/generate-inl.h. */
enum { FD_SEGMENT_BLOCKS = 1 << 16, FD_SEGMENT_BITS = FD_SEGMENT_BLOCKS * FD_BLOCK_BITS };

static inline int64_t fd_count_segment_bits_remaining(uint64_t position) {
    return FD_SEGMENT_BITS - position % FD_SEGMENT_BITS;
}

/* An input of the cipher. */
typedef struct {
    uint64_t block_index, plane;
} fd_counter;

/* Generates consecutive blocks from `block_index` on or, if `counters` is not NULL, the blocks that
   it lists. The list must be readable for two tiles past its end. The bits of a block outside the
   segment of `block_index` are unspecified. */
typedef struct {
    const fd_stream *stream;
    uint64_t block_index;
    const fd_counter *counters;
    uint64_t *mask_out;          /* The destination of the next tile. */
    int64_t remaining_bit_count; /* Negative once the last tile has overrun the request. */
} fd_generator;

#endif
