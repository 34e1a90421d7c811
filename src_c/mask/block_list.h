/* Lists the blocks of the stream that a range of a window's elements reads, so that the blocks
   between its rows are never generated. With blocks of 4 bits, three rows of 3 bits at stride 9:

       stream positions   0 1 2     9 10 11     18 19 20
       counters           0         2           4 5
       ranges             [0, 3)    [5, 8)      [10, 13)

   The listed blocks are generated back to back, and the ranges are then concatenated. The
   ranges never overlap, even if the mask is broadcast. */
#ifndef FD_BLOCK_LIST_H
#define FD_BLOCK_LIST_H

#include "backend.h"
#include "iterator/layout.h"

enum {
    FD_MAX_LISTED_BLOCKS = 512,
    FD_LIST_PADDING_BLOCKS = 2 * FD_MAX_TILE_BITS / FD_BLOCK_BITS, /* See fd_generator. */
    FD_LIST_CAPACITY_BLOCKS = FD_MAX_LISTED_BLOCKS + FD_LIST_PADDING_BLOCKS,
};

typedef struct {
    _Alignas(FD_CACHE_LINE_BYTES) fd_counter counters[FD_LIST_CAPACITY_BLOCKS];
    uint64_t words[FD_LIST_CAPACITY_BLOCKS * FD_BLOCK_WORDS]; /* The bits of the listed blocks. */
    fd_bit_range ranges[FD_MAX_LISTED_BLOCKS];
    int block_count, range_count;
    bool is_ascending; /* If set, the block indices never decrease. */
} fd_block_list;

/* A mask whose element i is at stream position `offset` plus its offset in `layout`. The layout's
   fastest axis has stride 1. */
typedef struct {
    fd_layout layout;
    int64_t offset;
    bool is_ascending;           /* If set, the positions increase with i. */
    int64_t max_listed_elements; /* A multiple of 64 for which a block list cannot overflow. */
} fd_window;

/* `axis_order` lists the axes of `shape`, fastest first. */
void fd_init_window(fd_window *window, const fd_shape *shape, const fd_mask_view *mask,
                    const int *axis_order);

/* Lists the blocks of `count` elements from index `first` on, up to `max_listed_elements`. */
void fd_list_blocks(fd_block_list *list, const fd_window *window, int64_t first, int64_t count);

/* Returns a generator of the listed blocks from index `first_block` to the next change of segment.
   It writes to `list->words`. */
fd_generator fd_create_list_generator(fd_block_list *list, const fd_stream *stream,
                                      int first_block);

#endif
