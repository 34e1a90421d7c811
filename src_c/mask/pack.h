/* Each function writes the bits of a strided mask to `mask_out` in iteration order. `layout` gives
   that order and the mask's strides, and `offset` is the position of the first element's bit. */
#ifndef FD_PACK_H
#define FD_PACK_H

#include "iterator/layout.h"

/* Handles any mask, by choosing among the methods below and a row-by-row copy. */
fd_status fd_pack_layout(const fd_mask_view *mask, const fd_layout *layout, uint64_t *mask_out);

/* Handles stored bits with any strides, at a cost that does not depend on the row length. */
fd_status fd_permute_bits(const uint64_t *stored, int64_t offset, const fd_layout *layout,
                          uint64_t *mask_out);

/* Generates bits that are far apart in the mask's stream, at the cost of one block each. */
void fd_generate_sparse_bits(const fd_mask_view *mask, int64_t offset, const fd_layout *layout,
                             uint64_t *mask_out);

#endif
