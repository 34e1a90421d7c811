/* One pass over the arrays of a job. */
#ifndef FD_ITERATE_H
#define FD_ITERATE_H

#include "backend.h"

/* Where the mask bit of the element with iteration index i comes from. */
typedef enum {
    FD_SOURCE_STORED,        /* Bit `offset + i` of `stored`. */
    FD_SOURCE_STREAM,        /* Bit `offset + i` of the job's stream. */
    FD_SOURCE_WINDOW,        /* The job's mask view, whose rows are contiguous in the stream. */
    FD_SOURCE_BYTE_MASK,     /* FD_BYTE_MASK. */
    FD_SOURCE_PROBABILITIES, /* The job's mask view, compared with FD_PROBABILITIES. */
} fd_mask_source;

/* For a job with a `mask_out`, FD_SOURCE_STORED requires `stored` to be that buffer, and
   FD_SOURCE_STREAM requires `offset` to be a multiple of FD_MAX_TILE_BITS. */
typedef struct {
    const int *axis_order; /* Fastest first. */
    fd_store_mode store_mode;
    fd_mask_source source;
    const uint64_t *stored;
    int64_t offset;
} fd_iteration_plan;

/* The job must have at least one element. */
fd_status fd_iterate(const fd_job *job, const fd_iteration_plan *plan);

/* Returns the job's threads, limited to the number that speeds up a job of its size. */
fd_threads fd_select_job_threads(const fd_job *job);

#endif
