/* The kernel body. Each backend includes it once, after its primitives, and so compiles a copy for
   its own instruction set. The suffix "-inl" marks the files that are compiled this way. */
#include "byte_mask-inl.h"
#include "concatenate-inl.h"
#include "elements-inl.h"
#include "generate-inl.h"
#include "transpose-inl.h"

/* These use the files above. */
#include "apply-inl.h"
#include "probabilities-inl.h"

#define FD_BACKEND(backend_name) \
    { \
        .name = backend_name, \
        .apply = apply, \
        .generate = generate, \
        .generate_sparse_blocks = generate_sparse_blocks, \
        .unpack_byte_mask = unpack_byte_mask, \
        .pack_byte_mask = pack_byte_mask, \
        .concatenate_ranges = concatenate_ranges, \
        .transpose_bit_matrix = transpose_bit_matrix, \
        .are_probabilities_valid = are_probabilities_valid, \
        .quantize_probabilities = quantize_probabilities, \
        .compare_prefixes = compare_prefixes, \
    }
