#include "block_list.h"

#include <string.h>

void fd_init_window(fd_window *window, const fd_shape *shape, const fd_mask_view *mask,
                    const int *axis_order) {
    fd_layout *layout = &window->layout;
    fd_init_layout(layout, shape, mask->strides, axis_order);
    if (layout->axes[0].stride != 1) {
        /* Make each element a row. Every extent is at least 2, so there are at most 62 axes. */
        memmove(layout->axes + 1, layout->axes, layout->ndim * sizeof(fd_axis));
        layout->ndim++;
        layout->axes[0] = (fd_axis){1, 1};
    }
    window->offset = mask->offset;
    window->is_ascending = true;
    for (int k = 1; k < layout->ndim; k++)
        window->is_ascending &= layout->axes[k].stride >= layout->axes[k - 1].stride;

    /* n elements touch at most n / row_length + 2 rows, and so at most n / 128 blocks plus two for
       each row. Solve that for n. The clamp prevents overflow. */
    int64_t row_length = fd_min(layout->axes[0].extent, FD_SEGMENT_BITS);
    int64_t max_elements =
        (FD_MAX_LISTED_BLOCKS - 4) * FD_BLOCK_BITS * row_length / (row_length + 2 * FD_BLOCK_BITS);
    int64_t multiple = max_elements >= FD_MAX_TILE_BITS ? FD_MAX_TILE_BITS : FD_WORD_BITS;
    window->max_listed_elements = fd_round_down(max_elements, multiple);
}

/* The state of fd_list_blocks between rows. */
typedef struct {
    fd_counter *counters;
    fd_bit_range *next_range;
    uint64_t block_count, last_position;
    uint32_t range_start, range_end;
} list_builder;

FD_INLINE void append_row(list_builder *builder, uint64_t position, uint64_t length) {
    typedef uint64_t counter_vector __attribute__((vector_size(sizeof(fd_counter))));
    uint64_t first_block = position / FD_BLOCK_BITS;
    /* Reuse the previous row's last block, unless the two rows could share a bit. */
    if (first_block == builder->last_position / FD_BLOCK_BITS && position > builder->last_position)
        builder->block_count--;
    builder->last_position = position + length - 1;
    uint64_t row_block_count = builder->last_position / FD_BLOCK_BITS - first_block + 1;

    /* Writing counters in pairs halves the branches. An extra one is overwritten later. */
    counter_vector counter = {first_block, 0};
    fd_counter *next = builder->counters + builder->block_count, *end = next + row_block_count;
    do {
        for (int i = 0; i < 2; i++, counter += (counter_vector){1, 0})
            memcpy(next++, &counter, sizeof counter);
    } while (next < end);

    uint32_t first_bit = builder->block_count * FD_BLOCK_BITS + position % FD_BLOCK_BITS;
    if (first_bit != builder->range_end) {
        *builder->next_range++ = (fd_bit_range){builder->range_start, builder->range_end};
        builder->range_start = first_bit;
    }
    builder->range_end = first_bit + length;
    builder->block_count += row_block_count;
}

void fd_list_blocks(fd_block_list *list, const fd_window *window, int64_t first, int64_t count) {
    const fd_layout *layout = &window->layout;
    const int64_t row_length = layout->axes[0].extent;
    const fd_axis rows = layout->ndim > 1 ? layout->axes[1] : (fd_axis){1, 0};
    fd_cursor cursor;
    cursor.index[1] = 0;
    uint64_t position = window->offset + fd_seek_cursor(&cursor, layout, first);
    list_builder builder = {
        .counters = list->counters,
        .next_range = list->ranges,
        .last_position = UINT64_MAX,
        .range_start = position % FD_BLOCK_BITS,
        .range_end = position % FD_BLOCK_BITS,
    };
    int64_t length = fd_min(row_length - cursor.index[0], count);
    while (true) {
        append_row(&builder, position, length);
        count -= length;
        /* Whole rows along axis 1 need no cursor. */
        position = window->offset + cursor.row_offset;
        int64_t row_count = fd_min(count / row_length, rows.extent - 1 - cursor.index[1]);
        for (int64_t i = 0; i < row_count; i++) {
            position += rows.stride;
            append_row(&builder, position, row_length);
        }
        count -= row_count * row_length;
        if (!count) break;
        cursor.index[1] += row_count;
        cursor.row_offset += row_count * rows.stride;
        fd_advance_row(&cursor, layout);
        position = window->offset + cursor.row_offset;
        length = fd_min(row_length, count);
    }
    *builder.next_range++ = (fd_bit_range){builder.range_start, builder.range_end};
    list->range_count = builder.next_range - list->ranges;
    list->block_count = builder.block_count;
    list->is_ascending = window->is_ascending;
    memset(list->counters + list->block_count, 0, FD_LIST_PADDING_BLOCKS * sizeof(fd_counter));
}

static bool is_same_segment(uint64_t block_index, uint64_t other_index) {
    return block_index / FD_SEGMENT_BLOCKS == other_index / FD_SEGMENT_BLOCKS;
}

fd_generator fd_create_list_generator(fd_block_list *list, const fd_stream *stream,
                                      int first_block) {
    const fd_counter *counters = list->counters + first_block;
    const uint64_t block_index = counters[0].block_index;
    int64_t count = 1, max_count = list->block_count - first_block;
    /* Usually a list ascends within one segment, and needs no search. */
    if (list->is_ascending && is_same_segment(counters[max_count - 1].block_index, block_index))
        count = max_count;
    while (count < max_count && is_same_segment(counters[count].block_index, block_index)) count++;
    return (fd_generator){
        .stream = stream,
        .block_index = block_index,
        .counters = counters,
        .mask_out = list->words + first_block * FD_BLOCK_WORDS,
        .remaining_bit_count = count * FD_BLOCK_BITS,
    };
}
