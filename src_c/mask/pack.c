/* Copies a mask's bits into iteration order, row by row.

   A row is one pass along the fastest axis, and its stride selects the method:

     stride 1   bits 1011 0110, columns 1 to 3 of 2 x 4      ->  011 110    copied by words
     stride 0   bits 10, each broadcast along a row of 3     ->  111 000    filled
     other      bits 1011 0110, every other column           ->  11 01      read bit by bit

   A slower broadcast axis is written once and then doubled. If rows are so short that their
   overhead dominates, permute.c is used instead. The stream is cheap only in ascending order, so
   the distinct bits that a mask reads, its footprint, are generated first and then moved like
   stored bits. */
#include "pack.h"

#include <string.h>

#include "backend.h"

enum {
    /* A footprint whose span is at most this multiple of its size generates the whole span. */
    MAX_SPAN_RATIO = 4,
    CACHE_BITS = 8 * FD_MAX_TILE_BITS,
    /* Up to this many single bits cost less than their tile. Measured with bench/sweep.py. */
    MAX_SPARSE_BITS_PER_TILE = 12,
};

/* Stored bits or, if `stream` is not NULL, a cache of its positions [cache_start, cache_end). */
typedef struct {
    const uint64_t *words;
    const fd_stream *stream;
    uint64_t *cache; /* `words`, for writing. */
    uint64_t cache_start, cache_end;
} bit_source;

/* Generates at least the `count` bits from `position` on. The output starts with the block that
   contains `position`. Returns the number of valid bits in the output. */
static int64_t generate_range(const fd_stream *stream, uint64_t position, int64_t count,
                              uint64_t *mask_out) {
    uint64_t start = position / FD_BLOCK_BITS * FD_BLOCK_BITS;
    int64_t generated_count = 0, required_count = position % FD_BLOCK_BITS + count;
    while (generated_count < required_count) {
        int64_t segment_bit_count = fd_count_segment_bits_remaining(start + generated_count);
        int64_t bit_count = fd_min(required_count - generated_count, segment_bit_count);
        fd_generator generator = {
            .stream = stream,
            .block_index = (start + generated_count) / FD_BLOCK_BITS,
            .mask_out = mask_out + generated_count / FD_WORD_BITS,
            .remaining_bit_count = bit_count,
        };
        fd_get_current_backend()->generate(&generator, bit_count);
        generated_count += fd_min(bit_count - generator.remaining_bit_count, segment_bit_count);
    }
    return generated_count;
}

/* Makes the `count` bits from `position` on available, and returns their position in `words`. */
FD_INLINE uint64_t fetch_bits(bit_source *source, uint64_t position, int64_t count) {
    if (!source->stream) return position;
    if (position < source->cache_start || position + count > source->cache_end) {
        source->cache_start = position / FD_BLOCK_BITS * FD_BLOCK_BITS;
        source->cache_end =
            source->cache_start + generate_range(source->stream, position, count, source->cache);
    }
    return position - source->cache_start;
}

/* Returns up to 64 bits that are `stride` apart. The result's higher bits are unspecified. */
FD_INLINE uint64_t read_strided_bits(bit_source *source, int64_t offset, int64_t stride,
                                     int64_t count) {
    if (stride == 1) return fd_read_word(source->words, fetch_bits(source, offset, count));
    uint64_t bits = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t position = fetch_bits(source, offset + i * stride, 1);
        bits |= (source->words[position / FD_WORD_BITS] >> position % FD_WORD_BITS & 1) << i;
    }
    return bits;
}

/* The next three functions read `source` from bit `offset` on, and write `mask_out` from bit
   `position` on. */

FD_INLINE void copy_row(uint64_t *mask_out, int64_t position, bit_source *source, int64_t offset,
                        fd_axis row) {
    for (int64_t column = 0, count; column < row.extent; column += count) {
        if (row.stride == 1) {
            count = fd_min(row.extent - column, CACHE_BITS - FD_BLOCK_BITS);
            uint64_t source_position = fetch_bits(source, offset + column, count);
            fd_copy_bits(mask_out, position + column, source->words, source_position, count);
        } else {
            count = fd_min(row.extent - column, FD_WORD_BITS);
            uint64_t bits =
                read_strided_bits(source, offset + column * row.stride, row.stride, count);
            uint64_t *next_word = fd_write_first_word(mask_out, position + column, bits);
            *next_word = fd_get_shift_carry(bits, position % FD_WORD_BITS);
        }
    }
}

/* Writes rows that each repeat one bit: it sets all bits, and then clears the dropped rows. */
static void fill_rows(uint64_t *mask_out, int64_t position, bit_source *source, int64_t offset,
                      fd_axis rows, int64_t row_length) {
    memset(fd_write_first_word(mask_out, position, UINT64_MAX), 0xFF,
           fd_ceil_div(rows.extent * row_length, 8));
    for (int64_t first_row = 0; first_row < rows.extent; first_row += FD_WORD_BITS) {
        int64_t count = fd_min(rows.extent - first_row, FD_WORD_BITS);
        uint64_t dropped_rows =
            ~read_strided_bits(source, offset + first_row * rows.stride, rows.stride, count);
        dropped_rows &= fd_get_low_bits(count);
        for (; dropped_rows; dropped_rows &= dropped_rows - 1) {
            uint64_t start = position + (first_row + __builtin_ctzll(dropped_rows)) * row_length;
            uint64_t *word = mask_out + start / FD_WORD_BITS, carry = 0;
            for (int64_t remaining = row_length; remaining > 0; remaining -= FD_WORD_BITS) {
                uint64_t ones = fd_get_low_bits(fd_min(remaining, FD_WORD_BITS));
                *word++ &= ~(ones << start % FD_WORD_BITS | carry);
                carry = fd_get_shift_carry(ones, start % FD_WORD_BITS);
            }
            *word &= ~carry;
        }
    }
}

/* Copies the `size` elements of axes 0 to `outer_axis`. */
static void copy_axes(uint64_t *mask_out, int64_t position, bit_source *source, int64_t offset,
                      const fd_layout *layout, int outer_axis, int64_t size) {
    fd_axis row = layout->axes[0], outer = outer_axis ? layout->axes[outer_axis] : (fd_axis){1, 0};
    int64_t slice_size = size / outer.extent, slice_count = outer.stride ? outer.extent : 1;
    if (outer_axis > 1)
        for (int64_t i = 0; i < slice_count; i++)
            copy_axes(mask_out, position + i * slice_size, source, offset + i * outer.stride,
                      layout, outer_axis - 1, slice_size);
    else if (!row.stride)
        fill_rows(mask_out, position, source, offset, (fd_axis){slice_count, outer.stride},
                  slice_size);
    else
        for (int64_t i = 0; i < slice_count; i++)
            copy_row(mask_out, position + i * slice_size, source, offset + i * outer.stride, row);
    /* If the outer axis is broadcast, only its first slice has been written. Repeat it. */
    for (int64_t written = slice_count * slice_size; written < size; written *= 2)
        fd_copy_bits(mask_out, position + written, mask_out, position,
                     fd_min(written, size - written));
}

static void copy_rows(bit_source source, int64_t offset, const fd_layout *layout,
                      uint64_t *mask_out) {
    copy_axes(mask_out, 0, &source, offset, layout, layout->ndim - 1, layout->size);
}

/* Compares the estimated times of fd_permute_bits and copy_rows. Both give the same bits, so an
   inaccurate estimate costs only time. The constants were measured on a Zen 5, on 100 to 10,000
   rows of 5 to 200 bits, except for `call_ns`, which is an estimate. For example, 1000 rows of 200
   adjacent bits are copied (6000 ns against 13,000), and 1000 rows of 5 are permuted (6000 against
   3250). */
static bool is_permutation_faster(const fd_layout *layout) {
    const double fill_row_ns = 1.2, copy_row_ns = 6, strided_bit_ns = 1.1;
    const double call_ns = 12; /* One call of copy_axes. */
    const double permutation_setup_ns = 3000, permuted_bit_ns = 0.05;
    fd_axis row = layout->axes[0];
    double copy_ns = row.stride == 0   ? fill_row_ns
                     : row.stride == 1 ? copy_row_ns
                                       : copy_row_ns + strided_bit_ns * row.extent;
    for (int k = 1; k < layout->ndim; k++) {
        fd_axis axis = layout->axes[k];
        if (axis.stride)
            copy_ns = copy_ns * axis.extent + call_ns;
        else
            copy_ns += call_ns * fd_get_bit_length(axis.extent);
    }
    return copy_ns > permutation_setup_ns + permuted_bit_ns * layout->size;
}

static fd_status pack_stored(const uint64_t *stored, int64_t offset, const fd_layout *layout,
                             uint64_t *mask_out) {
    if (is_permutation_faster(layout)) return fd_permute_bits(stored, offset, layout, mask_out);
    copy_rows((bit_source){.words = stored}, offset, layout, mask_out);
    return FD_OK;
}

/* The distinct bits that a mask reads. For example, offset 900 with strides (-100, 0) and extents
   (3, 5) reads bits 700, 800 and 900: `min_position` is 700, `span` is 201, and `compact` has
   offset 2 and strides (-1, 0). */
typedef struct {
    fd_layout ascending; /* Those bits in stream order, relative to `min_position`. */
    int64_t min_position, span;
    fd_layout compact; /* The mask's layout over a dense copy of those bits. */
    int64_t compact_offset;
} mask_footprint;

static void compute_footprint(mask_footprint *footprint, int64_t offset, const fd_layout *layout) {
    fd_shape distinct_shape;
    int64_t absolute_strides[FD_MAX_AXES];
    int axis_order[FD_MAX_AXES];
    distinct_shape.ndim = layout->ndim;
    for (int k = 0; k < layout->ndim; k++) {
        absolute_strides[k] = llabs(layout->axes[k].stride);
        distinct_shape.extents[k] = absolute_strides[k] ? layout->axes[k].extent : 1;
    }
    fd_sort_axes(layout->ndim, absolute_strides, axis_order);
    fd_init_layout(&footprint->ascending, &distinct_shape, absolute_strides, axis_order);

    footprint->min_position = offset;
    footprint->span = 1;
    footprint->compact.ndim = layout->ndim;
    footprint->compact.size = layout->size;
    footprint->compact_offset = 0;
    int64_t dense_stride = 1;
    for (int i = 0; i < layout->ndim; i++) {
        int k = axis_order[i];
        fd_axis axis = layout->axes[k];
        int64_t last_index = distinct_shape.extents[k] - 1;
        int64_t sign = (axis.stride > 0) - (axis.stride < 0);
        footprint->span += last_index * absolute_strides[k];
        footprint->compact.axes[k] = (fd_axis){axis.extent, sign * dense_stride};
        if (sign < 0) {
            footprint->min_position += last_index * axis.stride;
            footprint->compact_offset += last_index * dense_stride;
        }
        dense_stride *= distinct_shape.extents[k];
    }
}

static bool is_sparse(const fd_layout *ascending) {
    int64_t bits_per_tile = 1;
    for (int k = 0; k < ascending->ndim; k++) {
        fd_axis axis = ascending->axes[k];
        bits_per_tile *= fd_min(axis.extent, fd_max(1, FD_MAX_TILE_BITS / axis.stride));
    }
    return bits_per_tile <= MAX_SPARSE_BITS_PER_TILE;
}

/* Writes a dense copy of the footprint, and generates only the tiles that its rows touch. */
static void generate_rows(const fd_stream *stream, const mask_footprint *footprint,
                          uint64_t *mask_out) {
    uint64_t cache[(CACHE_BITS + FD_MAX_TILE_BITS) / FD_WORD_BITS + 3]; /* fd_count_mask_words. */
    bit_source source = {.words = cache, .stream = stream, .cache = cache};
    copy_rows(source, footprint->min_position, &footprint->ascending, mask_out);
}

static fd_status pack_stream(const fd_mask_view *mask, const fd_layout *layout,
                             uint64_t *mask_out) {
    fd_stream stream;
    fd_init_stream(&stream, mask->key, mask->p);
    if (fd_is_contiguous(layout, 1) && mask->offset % FD_BLOCK_BITS == 0) {
        generate_range(&stream, mask->offset, layout->size, mask_out);
        return FD_OK;
    }
    mask_footprint footprint;
    compute_footprint(&footprint, mask->offset, layout);
    bool generates_span = footprint.span / MAX_SPAN_RATIO <= footprint.ascending.size;
    int64_t bit_count = generates_span ? footprint.span + FD_BLOCK_BITS : footprint.ascending.size;
    uint64_t *generated = malloc(fd_count_mask_words(bit_count) * sizeof *generated);
    if (!generated) return FD_OUT_OF_MEMORY;
    fd_status status;
    if (generates_span) {
        generate_range(&stream, footprint.min_position, footprint.span, generated);
        int64_t span_start = fd_round_down(footprint.min_position, FD_BLOCK_BITS);
        status = pack_stored(generated, mask->offset - span_start, layout, mask_out);
    } else {
        if (is_sparse(&footprint.ascending))
            fd_generate_sparse_bits(mask, footprint.min_position, &footprint.ascending, generated);
        else
            generate_rows(&stream, &footprint, generated);
        status = pack_stored(generated, footprint.compact_offset, &footprint.compact, mask_out);
    }
    free(generated);
    return status;
}

fd_status fd_pack_layout(const fd_mask_view *mask, const fd_layout *layout, uint64_t *mask_out) {
    if (mask->stored) return pack_stored(mask->stored, mask->offset, layout, mask_out);
    return pack_stream(mask, layout, mask_out);
}

fd_status fd_pack_mask(const fd_shape *shape, const fd_mask_view *mask, uint64_t *mask_out) {
    int c_order[FD_MAX_AXES];
    for (int k = 0; k < shape->ndim; k++) c_order[k] = shape->ndim - 1 - k;
    fd_layout layout;
    fd_init_layout(&layout, shape, mask->strides, c_order);
    if (!layout.size) return FD_OK;
    fd_status status = fd_pack_layout(mask, &layout, mask_out);
    int64_t tail_bit_count = layout.size % FD_WORD_BITS;
    if (tail_bit_count) mask_out[layout.size / FD_WORD_BITS] &= fd_get_low_bits(tail_bit_count);
    return status;
}
