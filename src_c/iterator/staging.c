#include "staging.h"

#include <string.h>

/* For a shorter row, a call to memcpy is slower than a loop. */
enum { MEMCPY_MIN_ELEMENTS = 8 };

typedef enum { GATHER, SCATTER } transfer_direction;

/* One of the two strides equals `itemsize`. */
FD_INLINE void copy_row(char *destination, int64_t destination_stride, const char *source,
                        int64_t source_stride, int64_t count, int64_t itemsize) {
    if (count >= MEMCPY_MIN_ELEMENTS && destination_stride == source_stride) {
        memcpy(destination, source, count * itemsize);
        return;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i++)
        memcpy(destination + i * destination_stride, source + i * source_stride, itemsize);
}

/* Uses shifts, which unlike byte-swap instructions vectorize on every CPU. */
FD_INLINE void swap_bytes(char *buffer, int64_t count, int64_t itemsize) {
    for (int64_t i = 0; i < count * itemsize; i += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, buffer + i, sizeof word);
        word = (word & 0x00FF00FF00FF00FF) << 8 | (word >> 8 & 0x00FF00FF00FF00FF);
        if (itemsize > 2)
            word = (word & 0x0000FFFF0000FFFF) << 16 | (word >> 16 & 0x0000FFFF0000FFFF);
        if (itemsize > 4) word = word << 32 | word >> 32;
        memcpy(buffer + i, &word, sizeof word);
    }
}

/* `direction` and `itemsize` are compile-time constants at every inlined call. */
FD_INLINE void transfer_rows(const fd_operand *operand, int64_t first, int64_t count, char *buffer,
                             transfer_direction direction, int64_t itemsize) {
    const fd_layout *layout = &operand->layout;
    fd_axis row = layout->axes[0];
    fd_cursor cursor;
    fd_seek_cursor(&cursor, layout, first);
    if (operand->byte_swapped && direction == SCATTER) swap_bytes(buffer, count, itemsize);
    for (int64_t index = 0, column = cursor.index[0]; index < count; column = 0) {
        int64_t length = fd_min(row.extent - column, count - index);
        char *strided = operand->data + cursor.row_offset + column * row.stride;
        char *dense = buffer + index * itemsize;
        if (direction == GATHER)
            copy_row(dense, itemsize, strided, row.stride, length, itemsize);
        else
            copy_row(strided, row.stride, dense, itemsize, length, itemsize);
        index += length;
        fd_advance_row(&cursor, layout);
    }
    if (operand->byte_swapped && direction == GATHER) swap_bytes(buffer, count, itemsize);
}

FD_INLINE void transfer_elements(const fd_operand *operand, int64_t first, int64_t count,
                                 char *buffer, transfer_direction direction) {
    switch (operand->itemsize) {
    case 1: transfer_rows(operand, first, count, buffer, direction, 1); break;
    case 2: transfer_rows(operand, first, count, buffer, direction, 2); break;
    case 4: transfer_rows(operand, first, count, buffer, direction, 4); break;
    default: transfer_rows(operand, first, count, buffer, direction, 8);
    }
}

char *fd_get_direct_address(const fd_operand *operand, int64_t first, int64_t count) {
    fd_axis row = operand->layout.axes[0];
    if (operand->byte_swapped || row.stride != operand->itemsize) return NULL;
    fd_cursor cursor;
    int64_t offset = fd_seek_cursor(&cursor, &operand->layout, first);
    return cursor.index[0] + count <= row.extent ? operand->data + offset : NULL;
}

void fd_copy_elements(const fd_operand *operand, int64_t first, int64_t count, char *destination) {
    transfer_elements(operand, first, count, destination, GATHER);
}

char *fd_gather(const fd_operand *operand, int64_t first, int64_t count,
                fd_staging_buffer *buffer) {
    int64_t itemsize = operand->itemsize, period = fd_get_period(&operand->layout);
    if (!period || period * itemsize > FD_MAX_STAGED_RUN_BYTES) {
        /* The kernel also reads the padding, and stale subnormals there would slow it down. */
        if (count % FD_WORD_BITS) memset(buffer->bytes, 0, FD_WORD_BITS * itemsize);
        fd_copy_elements(operand, first, count, buffer->bytes);
        return buffer->bytes;
    }
    /* Copy one period of a broadcast array once, and double it until it covers the run. */
    if (!buffer->cached_count) {
        fd_copy_elements(operand, 0, period, buffer->bytes);
        buffer->cached_count = period;
    }
    int64_t required_count = first % period + fd_round_up(count, FD_WORD_BITS);
    while (buffer->cached_count < required_count) {
        int64_t free_count = FD_STAGING_BYTES / itemsize - buffer->cached_count;
        int64_t copy_count = fd_min(buffer->cached_count, free_count);
        memcpy(buffer->bytes + buffer->cached_count * itemsize, buffer->bytes,
               copy_count * itemsize);
        buffer->cached_count += copy_count;
    }
    return buffer->bytes + first % period * itemsize;
}

void fd_scatter(const fd_operand *operand, int64_t first, int64_t count,
                fd_staging_buffer *buffer) {
    transfer_elements(operand, first, count, buffer->bytes, SCATTER);
}
