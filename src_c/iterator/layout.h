/* Maps an element's index in iteration order to its offset: in bytes of an array, or in bits of a
   mask. */
#ifndef FD_LAYOUT_H
#define FD_LAYOUT_H

#include <stdlib.h>

#include "fastdrop.h"
#include "mask/bits.h"

typedef struct {
    int64_t extent, stride;
} fd_axis;

/* Has at least one axis, fastest first. A row is one pass along axes[0]. */
typedef struct {
    int ndim;
    int64_t size;
    fd_axis axes[FD_MAX_AXES];
} fd_layout;

/* Sorts the axes by absolute stride, smallest first. On a tie, the later axis comes first. */
static inline void fd_sort_axes(int ndim, const int64_t *strides, int *axis_order) {
    for (int sorted_count = 0; sorted_count < ndim; sorted_count++) {
        int axis = ndim - 1 - sorted_count, k = sorted_count;
        for (; k && llabs(strides[axis_order[k - 1]]) > llabs(strides[axis]); k--)
            axis_order[k] = axis_order[k - 1];
        axis_order[k] = axis;
    }
}

/* Builds the layout of an iteration in which axis_order[0] varies fastest. It omits axes of extent
   1, and merges each axis that continues the previous one. */
static inline void fd_init_layout(fd_layout *layout, const fd_shape *shape, const int64_t *strides,
                                  const int *axis_order) {
    layout->ndim = 0;
    layout->size = 1;
    uint64_t mergeable_stride = 0; /* Unsigned, as the end of a sparse window can exceed 2^63. */
    for (int k = 0; k < shape->ndim; k++) {
        fd_axis axis = {shape->extents[axis_order[k]], strides[axis_order[k]]};
        if (axis.extent == 1) continue;
        if (layout->ndim && (uint64_t)axis.stride == mergeable_stride)
            layout->axes[layout->ndim - 1].extent *= axis.extent;
        else
            layout->axes[layout->ndim++] = axis;
        mergeable_stride = (uint64_t)axis.stride * (uint64_t)axis.extent;
        layout->size *= axis.extent;
    }
    if (!layout->ndim) layout->axes[layout->ndim++] = (fd_axis){1, 1};
}

FD_INLINE bool fd_is_contiguous(const fd_layout *layout, int64_t itemsize) {
    return layout->ndim == 1 && layout->axes[0].stride == itemsize;
}

/* Returns the number of elements after which the offsets repeat because the slowest axis is
   broadcast, or 0 if it is not. */
FD_INLINE int64_t fd_get_period(const fd_layout *layout) {
    fd_axis slowest = layout->axes[layout->ndim - 1];
    return slowest.stride ? 0 : layout->size / slowest.extent;
}

typedef struct {
    int64_t row_offset; /* The offset of the current row's first element. */
    int64_t index[FD_MAX_AXES];
} fd_cursor;

/* Moves the cursor to the element with index `element_index`, and returns that element's offset. */
FD_INLINE int64_t fd_seek_cursor(fd_cursor *cursor, const fd_layout *layout,
                                 int64_t element_index) {
    int64_t offset = 0;
    cursor->index[0] = 0;
    for (int k = 0; k < layout->ndim; k++) {
        fd_axis axis = layout->axes[k];
        int64_t outer_index = element_index < axis.extent ? 0 : element_index / axis.extent;
        cursor->index[k] = element_index - outer_index * axis.extent;
        offset += cursor->index[k] * axis.stride;
        element_index = outer_index;
    }
    cursor->row_offset = offset - cursor->index[0] * layout->axes[0].stride;
    return offset;
}

/* Moves the cursor to the next row. It does not update index[0]. */
FD_INLINE void fd_advance_row(fd_cursor *cursor, const fd_layout *layout) {
    for (int k = 1; k < layout->ndim; k++) {
        fd_axis axis = layout->axes[k];
        if (++cursor->index[k] < axis.extent) {
            cursor->row_offset += axis.stride;
            return;
        }
        cursor->index[k] = 0;
        cursor->row_offset -= (axis.extent - 1) * axis.stride;
    }
}

#endif
