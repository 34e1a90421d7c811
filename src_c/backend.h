/* The functions that each backend provides. kernel/ builds them from the backend's primitives.
   docs/internals.md defines the sizes: task, chunk, run, tile, block and word. */
#ifndef FD_BACKEND_H
#define FD_BACKEND_H

#include "fastdrop.h"
#include "mask/bits.h"
#include "stream.h"

/* How the kernel writes its output, for increasing output sizes. FD_STORE_NONTEMPORAL requires an
   output that is aligned to a cache line. */
typedef enum { FD_STORE_REGULAR, FD_STORE_PREFETCHED, FD_STORE_NONTEMPORAL } fd_store_mode;

/* FD_OUT, FD_X, FD_BIAS and FD_RESIDUAL come first in fd_job.arrays, and have the job's dtype. */
enum { FD_DATA_ARRAY_COUNT = FD_RESIDUAL + 1 };

/* The arguments of one kernel call: `count` contiguous elements in native byte order. `count` is a
   multiple of 64, or else less than 64 with each array padded to 64 elements. */
typedef struct {
    const fd_job *job;
    char *arrays[FD_DATA_ARRAY_COUNT];
    int64_t count;
    /* Element i uses bias (bias_index + i) % bias_period. The period is at least 64, and the bias
       array continues periodically for 64 elements past it. */
    int64_t bias_index, bias_period;
    /* Element i uses bit `first_bit + i` of `mask_words`. */
    const uint64_t *mask_words;
    int64_t first_bit;
    uint64_t *mask_out;      /* NULL, or `mask_words`, in which ReLU then clears bits. */
    fd_generator *lookahead; /* Advances by one tile for each whole tile of elements. */
    fd_store_mode store_mode;
} fd_run;

enum { FD_MAX_SPARSE_BLOCKS = 64 };

/* Unrelated blocks, each with its own key. `bits` selects the requested elements on input, and
   holds the kept ones among them on output. Entries past the block count are read too. */
typedef struct {
    uint64_t keys[FD_MAX_SPARSE_BLOCKS][2];
    fd_counter counters[FD_MAX_SPARSE_BLOCKS];
    uint64_t bits[FD_MAX_SPARSE_BLOCKS][2];
} fd_sparse_blocks;

/* The bits from position `start` up to, but excluding, `end`. */
typedef struct {
    uint32_t start, end;
} fd_bit_range;

typedef struct {
    const char *name;
    void (*apply)(const fd_run *run);
    /* Writes whole tiles until it has produced `bit_count` bits, or all that remain. */
    void (*generate)(fd_generator *generator, int64_t bit_count);
    /* `zero_key_stream` gives the threshold. A block requests up to `max_requested_bits` bits. */
    void (*generate_sparse_blocks)(fd_sparse_blocks *blocks, int block_count,
                                   const fd_stream *zero_key_stream, int max_requested_bits);
    void (*unpack_byte_mask)(const uint64_t *mask_words, int64_t first_bit, int64_t count,
                             char *bytes);
    void (*pack_byte_mask)(const char *bytes, int64_t count, uint64_t *mask_words);
    /* Reads past each range, and writes past the output, by up to FD_MAX_TILE_BITS. */
    void (*concatenate_ranges)(const uint64_t *words, const fd_bit_range *ranges, int range_count,
                               uint64_t *mask_out);
    void (*transpose_bit_matrix)(uint64_t *matrix);
    /* kernel/probabilities-inl.h documents these three. */
    bool (*are_probabilities_valid)(fd_dtype dtype, const char *probabilities, int64_t count);
    void (*quantize_probabilities)(fd_dtype dtype, const char *probabilities, int64_t count,
                                   uint8_t *prefixes);
    void (*compare_prefixes)(const fd_stream *stream, const fd_counter *counters, int block_count,
                             const uint8_t *prefixes, uint64_t *kept_out, uint64_t *tied_out);
} fd_backend;

const fd_backend *fd_get_current_backend(void);

/* Functions between FD_TARGET_BEGIN and FD_TARGET_END may use the instruction set extensions in
   `features`, regardless of the compiler's flags. */
#define FD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FD_TARGET_BEGIN(features) \
    FD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FD_TARGET_END FD_PRAGMA(clang attribute pop)
#else
#define FD_TARGET_BEGIN(features) FD_PRAGMA(GCC push_options) FD_PRAGMA(GCC target(features))
#define FD_TARGET_END FD_PRAGMA(GCC pop_options)
#endif

#endif
