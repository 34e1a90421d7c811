/* Transposes, broadcasts, reverses or subsamples stored bits, all by bit slicing.

   The mask is partitioned into cells: subarrays of one shape that occupy a few words in both the
   source and the target. Transposing the words of 64 cells gives bit slices: words that hold the
   same element of every cell. Moving a bit slice moves 64 bits, and a second transposition gives
   the target's words.

   For example, with words of 4 bits, take 4 cells of 2 x 2 elements that must each be transposed:

       source words   bit slices     moved slices   target words
       a0 a1 a2 a3    a0 b0 c0 d0    a0 b0 c0 d0    a0 a2 a1 a3
       b0 b1 b2 b3    a1 b1 c1 d1    a2 b2 c2 d2    b0 b2 b1 b3
       c0 c1 c2 c3    a2 b2 c2 d2    a1 b1 c1 d1    c0 c2 c1 c3
       d0 d1 d2 d3    a3 b3 c3 d3    a3 b3 c3 d3    d0 d2 d1 d3

   The moves are the same for every batch of cells, so they are computed once, as the
   `slice_indices` of each operand: here 0 2 1 3 for the source and 0 1 2 3 for the target. */
#include <string.h>

#include "backend.h"
#include "pack.h"

enum {
    BATCH_CELLS = FD_WORD_BITS,
    MAX_CELL_WORDS = 2 * FD_WORD_BITS,
    MAX_CELL_ELEMENTS = FD_WORD_BITS * FD_WORD_BITS,
};
enum { SOURCE, TARGET, OPERAND_COUNT };

/* The layout of a cell in the source or in the target: equally long spans of adjacent words. */
typedef struct {
    int64_t strides[FD_MAX_AXES];
    int axis_order[FD_MAX_AXES];
    int span_count, words_per_span;
    int64_t span_offsets[MAX_CELL_WORDS];      /* In bits, relative to the cell's offset. */
    uint16_t slice_indices[MAX_CELL_ELEMENTS]; /* Each element's bit slice in `matrices`. */
    int64_t cell_offsets[BATCH_CELLS];         /* In bits, for the current batch. */
    /* One matrix of 64 x 64 bits for each word of a cell. */
    _Alignas(FD_CACHE_LINE_BYTES) uint64_t matrices[MAX_CELL_WORDS * FD_WORD_BITS];
} operand_layout;

typedef struct {
    const fd_layout *layout;
    int64_t cell_extents[FD_MAX_AXES];
    int cell_size;
    operand_layout operands[OPERAND_COUNT];
} permutation_plan;

static int count_cell_words(const operand_layout *operand) {
    return operand->span_count * operand->words_per_span;
}

/* Computes the operand's spans, and each axis's stride in `matrices`. An axis extends the span
   while its stride stays within the span's words, and otherwise replicates the span. For example,
   a cell of 50 x 3 with strides (1, 1000) has 3 spans of one word, and slice strides (1, 64). */
static void compute_cell_spans(operand_layout *operand, const permutation_plan *plan,
                               int *slice_strides) {
    int64_t span_bits = 1, min_offset = 0;
    operand->span_count = operand->words_per_span = 1;
    operand->span_offsets[0] = 0;
    for (int k = 0; k < plan->layout->ndim; k++) {
        int axis = operand->axis_order[k], extent = plan->cell_extents[axis];
        int span_count = operand->span_count;
        int64_t stride = extent > 1 ? llabs(operand->strides[axis]) : 0;
        if (operand->strides[axis] < 0) min_offset -= (extent - 1) * stride;
        if (!stride || (span_count == 1 && stride <= operand->words_per_span * FD_WORD_BITS)) {
            slice_strides[axis] = stride;
            span_bits += (extent - 1) * stride;
            operand->words_per_span = fd_ceil_div(span_bits, FD_WORD_BITS);
        } else {
            slice_strides[axis] = count_cell_words(operand) * FD_WORD_BITS;
            operand->span_count *= extent;
            for (int s = span_count; s < fd_min(operand->span_count, MAX_CELL_WORDS); s++)
                operand->span_offsets[s] = operand->span_offsets[s - span_count] + stride;
        }
    }
    for (int s = 0; s < fd_min(operand->span_count, MAX_CELL_WORDS); s++)
        operand->span_offsets[s] += min_offset;
}

/* Extends the cell along `axis` to at most `max_extent`. Returns false, and leaves the cell's shape
   unchanged, if it would not grow or would exceed MAX_CELL_WORDS. */
static bool try_extend_cell(permutation_plan *plan, int axis, int64_t max_extent) {
    int64_t axis_extent = plan->layout->axes[axis].extent, old_extent = plan->cell_extents[axis];
    int other_axes_size = plan->cell_size / old_extent, slice_strides[FD_MAX_AXES];
    max_extent = fd_min(max_extent, MAX_CELL_ELEMENTS / other_axes_size);
    /* Dividing the axis evenly minimizes the overlap of its last two cells. */
    int64_t new_extent = fd_ceil_div(axis_extent, fd_ceil_div(axis_extent, max_extent));
    if (new_extent <= old_extent) return false;
    plan->cell_extents[axis] = new_extent;
    bool fits = true;
    for (int o = 0; o < OPERAND_COUNT; o++) {
        compute_cell_spans(&plan->operands[o], plan, slice_strides);
        fits &= count_cell_words(&plan->operands[o]) <= MAX_CELL_WORDS;
    }
    if (!fits) plan->cell_extents[axis] = old_extent;
    plan->cell_size = other_axes_size * plan->cell_extents[axis];
    return fits;
}

static void choose_cell_shape(permutation_plan *plan) {
    const fd_layout *layout = plan->layout;
    plan->cell_size = 1;
    for (int axis = 0; axis < layout->ndim; axis++) plan->cell_extents[axis] = 1;
    /* First fill one word of each operand. */
    for (int o = 0; o < OPERAND_COUNT; o++) {
        const operand_layout *operand = &plan->operands[o];
        int64_t free_bit_count = FD_WORD_BITS - 1;
        for (int k = 0; k < layout->ndim; k++) {
            int axis = operand->axis_order[k];
            int64_t stride = llabs(operand->strides[axis]);
            if (!stride) continue;
            int64_t extent = fd_min(layout->axes[axis].extent, free_bit_count / stride + 1);
            try_extend_cell(plan, axis, extent);
            free_bit_count -= (extent - 1) * stride;
        }
    }
    /* Longer spans in the target waste fewer bits. Keep enough cells for a few batches. */
    for (int axis = 0; axis < layout->ndim; axis++)
        while (plan->cell_size < layout->size / (4 * BATCH_CELLS))
            if (!try_extend_cell(plan, axis, 2 * plan->cell_extents[axis])) break;
}

/* A slice index is a sum of one term per axis, so each axis adds its terms to copies of the indices
   of the faster axes. */
static void compute_slice_indices(operand_layout *operand, const permutation_plan *plan) {
    int slice_strides[FD_MAX_AXES], inner_size = 1;
    compute_cell_spans(operand, plan, slice_strides);
    operand->slice_indices[0] = 0;
    for (int axis = 0; axis < plan->layout->ndim; axis++) {
        int extent = plan->cell_extents[axis];
        for (int index = extent - 1; index >= 0; index--) {
            int ascending_index = operand->strides[axis] < 0 ? extent - 1 - index : index;
            uint16_t term = ascending_index * slice_strides[axis];
            uint16_t *copy = operand->slice_indices + index * inner_size;
            for (int i = 0; i < inner_size; i++) copy[i] = operand->slice_indices[i] + term;
        }
        inner_size *= extent;
    }
}

static void init_plan(permutation_plan *plan, const fd_layout *layout) {
    plan->layout = layout;
    int64_t dense_stride = 1;
    for (int axis = 0; axis < layout->ndim; axis++) {
        plan->operands[SOURCE].strides[axis] = layout->axes[axis].stride;
        plan->operands[TARGET].strides[axis] = dense_stride;
        dense_stride *= layout->axes[axis].extent;
    }
    for (int o = 0; o < OPERAND_COUNT; o++)
        fd_sort_axes(layout->ndim, plan->operands[o].strides, plan->operands[o].axis_order);
    choose_cell_shape(plan);
    for (int o = 0; o < OPERAND_COUNT; o++) compute_slice_indices(&plan->operands[o], plan);
}

/* Moves `index` and `offsets` to the next cell, or returns false after the last one. The last cell
   along an axis overlaps its predecessor, so that it has the same shape. */
FD_INLINE bool advance_cell(const permutation_plan *plan, int64_t *index,
                            int64_t offsets[OPERAND_COUNT]) {
    for (int axis = 0; axis < plan->layout->ndim; axis++) {
        int64_t cell_extent = plan->cell_extents[axis];
        int64_t remaining = plan->layout->axes[axis].extent - cell_extent - index[axis];
        int64_t step = remaining ? fd_min(remaining, cell_extent) : -index[axis];
        index[axis] += step;
        for (int o = 0; o < OPERAND_COUNT; o++)
            offsets[o] += step * plan->operands[o].strides[axis];
        if (remaining) return true;
    }
    return false;
}

static void transpose_matrices(operand_layout *operand) {
    const fd_backend *backend = fd_get_current_backend();
    for (int w = 0; w < count_cell_words(operand); w++)
        backend->transpose_bit_matrix(operand->matrices + w * FD_WORD_BITS);
}

/* Loads word w of cell c into row c of matrix w. */
static void read_cells(operand_layout *source, int cell_count, const uint64_t *stored) {
    uint64_t *matrix = source->matrices;
    for (int s = 0; s < source->span_count; s++) {
        for (int w = 0; w < source->words_per_span; w++, matrix += FD_WORD_BITS) {
            int64_t offset = source->span_offsets[s] + w * FD_WORD_BITS;
            for (int c = 0; c < cell_count; c++)
                matrix[c] = fd_read_word(stored, source->cell_offsets[c] + offset);
        }
    }
}

/* ORs the cells into the zeroed output, as cells share words. Overlapping cells have equal bits. */
static void write_cells(const operand_layout *target, int cell_count, uint64_t *mask_out) {
    int word_count = target->words_per_span;
    for (int s = 0; s < target->span_count; s++) {
        const uint64_t *matrices = target->matrices + s * word_count * FD_WORD_BITS;
        for (int c = 0; c < cell_count; c++) {
            uint64_t position = target->cell_offsets[c] + target->span_offsets[s];
            uint64_t *words = mask_out + position / FD_WORD_BITS, carry = 0;
            for (int w = 0; w < word_count; w++) {
                uint64_t bits = matrices[w * FD_WORD_BITS + c];
                words[w] |= bits << position % FD_WORD_BITS | carry;
                carry = fd_get_shift_carry(bits, position % FD_WORD_BITS);
            }
            words[word_count] |= carry;
        }
    }
}

static void permute_batch(permutation_plan *plan, int cell_count, const uint64_t *stored,
                          uint64_t *mask_out) {
    operand_layout *source = &plan->operands[SOURCE], *target = &plan->operands[TARGET];
    read_cells(source, cell_count, stored);
    transpose_matrices(source);
    memset(target->matrices, 0, count_cell_words(target) * FD_WORD_BITS * sizeof(uint64_t));
#pragma GCC unroll 4
    for (int i = 0; i < plan->cell_size; i++)
        target->matrices[target->slice_indices[i]] = source->matrices[source->slice_indices[i]];
    transpose_matrices(target);
    write_cells(target, cell_count, mask_out);
}

fd_status fd_permute_bits(const uint64_t *stored, int64_t offset, const fd_layout *layout,
                          uint64_t *mask_out) {
    char *allocation = malloc(sizeof(permutation_plan) + FD_CACHE_LINE_BYTES);
    if (!allocation) return FD_OUT_OF_MEMORY;
    permutation_plan *plan = fd_align_to_cache_line(allocation);
    init_plan(plan, layout);
    memset(mask_out, 0, fd_count_mask_words(layout->size) * sizeof *mask_out);
    int64_t index[FD_MAX_AXES] = {0}, offsets[OPERAND_COUNT] = {[SOURCE] = offset};
    for (bool has_next = true; has_next;) {
        int cell_count = 0;
        for (; has_next && cell_count < BATCH_CELLS; cell_count++) {
            for (int o = 0; o < OPERAND_COUNT; o++)
                plan->operands[o].cell_offsets[cell_count] = offsets[o];
            has_next = advance_cell(plan, index, offsets);
        }
        permute_batch(plan, cell_count, stored, mask_out);
    }
    free(allocation);
    return FD_OK;
}
