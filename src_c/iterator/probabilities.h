/* Generates a mask from an array with one keep probability per element. */
#ifndef FD_PROBABILITIES_H
#define FD_PROBABILITIES_H

#include "backend.h"
#include "mask/block_list.h"
#include "staging.h"

enum { FD_MAX_PROBABILITY_RUN_ELEMENTS = FD_MAX_STAGED_RUN_BYTES / sizeof(uint16_t) };

/* The buffers of one thread; probabilities.c defines prefixes and ties.
   "Listed" arrays have 128 entries for each block of `list`. */
typedef struct {
    fd_block_list list; /* Its `words` receive the listed bits of the kept elements. */
    uint64_t listed_ties[FD_LIST_CAPACITY_BLOCKS * FD_BLOCK_WORDS];
    uint8_t listed_prefixes[FD_LIST_CAPACITY_BLOCKS * FD_BLOCK_BITS];
    uint8_t prefixes[FD_MAX_PROBABILITY_RUN_ELEMENTS];
    uint64_t ties[(FD_MAX_PROBABILITY_RUN_ELEMENTS + FD_MAX_TILE_BITS) / FD_WORD_BITS];
    fd_sparse_blocks tie_request;
} fd_probability_workspace;

/* Writes the mask bits of `count` elements from index `first` on. `probabilities` and `window`
   describe the job's FD_PROBABILITIES and its mask, in the same iteration order. */
void fd_sample_probabilities(const fd_job *job, const fd_operand *probabilities,
                             const fd_window *window, int64_t first, int64_t count,
                             fd_staging_buffer *staging, fd_probability_workspace *workspace,
                             uint64_t *mask_out);

#endif
