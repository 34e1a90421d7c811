/* Validates and samples an array of keep probabilities.

   An element with probability p is kept if its uniform u, as a fraction, is at least 1 - p. That is
   ~u < p, where ~u is the bitwise complement. The first 8 binary digits of each side, its prefix,
   decide that for 255 of 256 elements. For example, p = 0.3 has the prefix 01001100:

       prefix of ~u   01001011   kept
                      01001101   dropped
                      01001100   a tie

   The kernel compares the prefixes as bit planes. Each tie is then generated on its own, as one bit
   of the mask for the scalar p. The rounding of 1 - p cannot cross a multiple of 2^-8, so it
   affects only ties. */
#include "probabilities.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "thread_pool.h"

/* Converts one element exactly. Any negative float16 becomes 0, which drops the same elements. */
static double load_probability(fd_dtype dtype, const char *array, int64_t index) {
    const char *address = array + index * fd_get_itemsize(dtype);
    if (dtype == FD_FLOAT64) {
        double value;
        memcpy(&value, address, sizeof value);
        return value;
    }
    uint32_t bits = 0;
    memcpy(&bits, address, 2);
    if (dtype == FD_FLOAT16) {
        enum { INFINITY_BITS = 0x7C00, MANTISSA_BITS = 10, IMPLICIT_BIT = 1 << MANTISSA_BITS };
        if (bits > INFINITY_BITS) return 0; /* Negative, or NaN. */
        int exponent = bits >> MANTISSA_BITS, mantissa = bits % IMPLICIT_BIT;
        return exponent ? ldexp(IMPLICIT_BIT + mantissa, exponent - 25) : ldexp(mantissa, -24);
    }
    if (dtype == FD_BFLOAT16)
        bits <<= 16;
    else
        memcpy(&bits, address, sizeof bits);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Returns the bit at `position` of the mask for the scalar `keep_probability`. The key is that of
   the first block of `request`, whose other blocks request no bits. */
static bool resolve_tie(fd_sparse_blocks *request, uint64_t position, double keep_probability) {
    if (!(keep_probability > 0)) return false;
    if (keep_probability >= 1) return true;
    const uint64_t zero_key[2] = {0, 0};
    fd_stream zero_key_stream;
    fd_init_stream(&zero_key_stream, zero_key, 1 - keep_probability);
    uint64_t *bits = request->bits[0];
    bits[0] = bits[1] = 0;
    bits[position / FD_WORD_BITS % 2] = UINT64_C(1) << position % FD_WORD_BITS;
    request->counters[0].block_index = position / FD_BLOCK_BITS;
    fd_get_current_backend()->generate_sparse_blocks(request, 1, &zero_key_stream, 1);
    return bits[0] | bits[1];
}

/* Samples the `count` contiguous probabilities of the elements from index `first` on. */
static void sample_run(fd_dtype dtype, const char *probabilities, const fd_stream *stream,
                       const fd_window *window, int64_t first, int64_t count,
                       fd_probability_workspace *workspace, uint64_t *mask_out) {
    const fd_backend *backend = fd_get_current_backend();
    fd_block_list *list = &workspace->list;
    fd_list_blocks(list, window, first, count);
    backend->quantize_probabilities(dtype, probabilities, count, workspace->prefixes);
    const uint8_t *prefixes = workspace->prefixes;
    for (int i = 0; i < list->range_count; i++) {
        fd_bit_range range = list->ranges[i];
        memcpy(workspace->listed_prefixes + range.start, prefixes, range.end - range.start);
        prefixes += range.end - range.start;
    }
    backend->compare_prefixes(stream, list->counters, list->block_count, workspace->listed_prefixes,
                              list->words, workspace->listed_ties);
    backend->concatenate_ranges(list->words, list->ranges, list->range_count, mask_out);
    backend->concatenate_ranges(workspace->listed_ties, list->ranges, list->range_count,
                                workspace->ties);

    for (int64_t w = 0; w * FD_WORD_BITS < count; w++) {
        uint64_t ties = workspace->ties[w] & fd_get_low_bits(fd_min(count, FD_WORD_BITS));
        for (; ties; ties &= ties - 1) {
            int bit_index = __builtin_ctzll(ties);
            int64_t index = w * FD_WORD_BITS + bit_index;
            fd_cursor cursor;
            int64_t position =
                window->offset + fd_seek_cursor(&cursor, &window->layout, first + index);
            double probability = load_probability(dtype, probabilities, index);
            bool is_kept = resolve_tie(&workspace->tie_request, position, probability);
            mask_out[w] |= (uint64_t)is_kept << bit_index;
        }
    }
}

void fd_sample_probabilities(const fd_job *job, const fd_operand *probabilities,
                             const fd_window *window, int64_t first, int64_t count,
                             fd_staging_buffer *staging, fd_probability_workspace *workspace,
                             uint64_t *mask_out) {
    fd_stream stream;
    fd_init_stream(&stream, job->mask.key, 0);
    memset(&workspace->tie_request, 0, sizeof workspace->tie_request);
    memcpy(workspace->tie_request.keys[0], job->mask.key, sizeof job->mask.key);
    int64_t max_length =
        fd_min(window->max_listed_elements, FD_MAX_STAGED_RUN_BYTES / probabilities->itemsize);
    for (int64_t i = 0, length; i < count; i += length) {
        length = fd_get_run_length(count - i, max_length);
        const char *run = fd_read_run(probabilities, first + i, length, staging);
        sample_run(job->probability_dtype, run, &stream, window, first + i, length, workspace,
                   mask_out + i / FD_WORD_BITS);
    }
}

typedef struct {
    fd_dtype dtype;
    fd_operand probabilities;
    int64_t elements_per_thread;
    char *staging_memory; /* FD_STAGING_BYTES for each thread. */
    atomic_bool is_invalid;
} validation_state;

static void validate_elements(int64_t first_thread, int64_t end_thread, void *context) {
    validation_state *state = context;
    const fd_operand *probabilities = &state->probabilities;
    const fd_backend *backend = fd_get_current_backend();
    fd_staging_buffer staging = {state->staging_memory + first_thread * FD_STAGING_BYTES, 0};
    int64_t first = first_thread * state->elements_per_thread;
    int64_t end = fd_min(end_thread * state->elements_per_thread, probabilities->layout.size);
    while (first < end && !state->is_invalid) {
        int64_t length =
            fd_get_run_length(end - first, FD_MAX_STAGED_RUN_BYTES / probabilities->itemsize);
        const char *run = fd_read_run(probabilities, first, length, &staging);
        if (!backend->are_probabilities_valid(state->dtype, run, length)) state->is_invalid = true;
        first += length;
    }
}

fd_status fd_validate_probabilities(const fd_job *job) {
    if (!fd_count_elements(&job->shape)) return FD_OK;
    /* Read each distinct element once, in memory order. */
    const fd_array *array = &job->arrays[FD_PROBABILITIES];
    fd_shape distinct_shape;
    distinct_shape.ndim = job->shape.ndim;
    for (int axis = 0; axis < job->shape.ndim; axis++)
        distinct_shape.extents[axis] = array->strides[axis] ? job->shape.extents[axis] : 1;
    int axis_order[FD_MAX_AXES];
    fd_sort_axes(job->shape.ndim, array->strides, axis_order);

    validation_state state;
    state.dtype = job->probability_dtype;
    int64_t itemsize = fd_get_itemsize(state.dtype);
    fd_init_operand(&state.probabilities, array, itemsize, &distinct_shape, axis_order);
    int64_t size = state.probabilities.layout.size;
    fd_threads threads = fd_limit_threads(job->threads, size, itemsize);
    state.elements_per_thread = fd_ceil_div(size, threads.count);
    atomic_init(&state.is_invalid, false);
    state.staging_memory = malloc((size_t)threads.count * FD_STAGING_BYTES);
    if (!state.staging_memory) return FD_OUT_OF_MEMORY;
    fd_status status = fd_run_parallel(threads, validate_elements, &state);
    free(state.staging_memory);
    return status == FD_OK && state.is_invalid ? FD_INVALID_PROBABILITY : status;
}
