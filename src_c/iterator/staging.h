/* Copies elements between any array and a staging buffer, which has the contiguous layout and the
   native byte order that the kernel requires. */
#ifndef FD_STAGING_H
#define FD_STAGING_H

#include "layout.h"

/* An fd_array in iteration order. */
typedef struct {
    char *data;
    bool byte_swapped;
    int64_t itemsize;
    fd_layout layout;
} fd_operand;

static inline void fd_init_operand(fd_operand *operand, const fd_array *array, int64_t itemsize,
                                   const fd_shape *shape, const int *axis_order) {
    operand->data = array->data;
    operand->byte_swapped = array->byte_swapped;
    operand->itemsize = itemsize;
    fd_init_layout(&operand->layout, shape, array->strides, axis_order);
}

/* The buffer has twice the size of a run, as a run may start anywhere in the first period of a
   broadcast array. */
enum { FD_MAX_STAGED_RUN_BYTES = 8192, FD_STAGING_BYTES = 2 * FD_MAX_STAGED_RUN_BYTES };

typedef struct {
    char *bytes;          /* FD_STAGING_BYTES, or 64 elements if every array is contiguous. */
    int64_t cached_count; /* The leading elements of a broadcast array in `bytes`. Initially 0. */
} fd_staging_buffer;

/* Returns the length of the next run: a multiple of 64 elements, or else all of the last few. */
FD_INLINE int64_t fd_get_run_length(int64_t remaining_count, int64_t max_length) {
    int64_t length = fd_min(remaining_count, max_length);
    return length > FD_WORD_BITS ? fd_round_down(length, FD_WORD_BITS) : length;
}

/* Each function below accesses the `count` elements from index `first` on, in iteration order. */

/* Returns their address if they are contiguous and in native byte order, and otherwise NULL. */
char *fd_get_direct_address(const fd_operand *operand, int64_t first, int64_t count);

/* Copies them to `destination`, which is padded to a multiple of 8 bytes. */
void fd_copy_elements(const fd_operand *operand, int64_t first, int64_t count, char *destination);

/* Copies them into `buffer`, and returns their address in it. Fewer than 64 elements are padded to
   64, with zeros or with other elements of the array. */
char *fd_gather(const fd_operand *operand, int64_t first, int64_t count, fd_staging_buffer *buffer);

/* Copies them from the start of `buffer`. */
void fd_scatter(const fd_operand *operand, int64_t first, int64_t count, fd_staging_buffer *buffer);

/* Returns an address from which the kernel can read them as a run. The kernel reads whole words of
   elements, so a shorter run is always copied. */
FD_INLINE char *fd_read_run(const fd_operand *operand, int64_t first, int64_t count,
                            fd_staging_buffer *buffer) {
    char *address = count % FD_WORD_BITS ? NULL : fd_get_direct_address(operand, first, count);
    return address ? address : fd_gather(operand, first, count, buffer);
}

#endif
