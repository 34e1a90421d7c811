/* The loop over a run of elements. It generates a later tile of mask bits while it applies the
   current one, so that the AES unit and the memory system work concurrently. */

enum {
    GROUP_VECTORS = 4, /* These share one branch for each optional operation. */
    PREFETCH_DISTANCE_BYTES = 4096,
};

/* The loop is compiled once for each of these. On cached data, the branches of LOOP_GENERAL cost
   as much as the arithmetic. The other loops scale the kept values and zero the dropped ones. */
typedef enum {
    LOOP_SCALE,    /* No bias, ReLU or residual, and regular stores. */
    LOOP_RELU,     /* ReLU and an optional bias. */
    LOOP_RESIDUAL, /* A residual and an optional bias. */
    LOOP_GENERAL,
} loop_kind;

/* A local copy of a run's parameters. No store can alias it, so it stays in registers. */
typedef struct {
    const char *x, *bias, *residual;
    char *out;
    float_vector scale, shift, fill;
    bool has_bias, has_relu, has_scale, has_shift, has_fill, has_residual;
    bool multiplies, is_nontemporal;
} loop_parameters;

#define FOR_EACH_GROUP_VECTOR UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)

#ifdef HAS_BFLOAT16_PAIRS
/* The group of LOOP_SCALE, two vectors at a time, which halves the cost of conversion and
   selection. */
FD_INLINE void scale_bfloat16_group(const loop_parameters *loop, int64_t first,
                                    uint64_t mask_bits) {
    int lanes = count_lanes(FD_BFLOAT16);
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v += 2) {
        int64_t byte_offset = (first + v * lanes) * fd_get_itemsize(FD_BFLOAT16);
        float_vector pair[2];
        load_bfloat16_pair(loop->x + byte_offset, pair);
        store_bfloat16_pair(loop->out + byte_offset, pair[0] * loop->scale, pair[1] * loop->scale,
                            mask_bits >> v * lanes);
    }
}
#endif

/* Drops by multiplication, so that a NaN propagates: see fd_arithmetic. */
FD_INLINE void multiply_group(fd_dtype dtype, const loop_parameters *loop, float_vector *values,
                              uint64_t mask_bits) {
    int lanes = count_lanes(dtype);
    FOR_EACH_GROUP_VECTOR {
        float_vector factor =
            select_by_bits(dtype, mask_bits, v * lanes, loop->scale, (float_vector){0});
        values[v] = multiply(dtype, values[v], factor);
    }
    if (!loop->has_shift) return;
    FOR_EACH_GROUP_VECTOR {
        float_vector addend = select_by_bits(dtype, mask_bits, v * lanes, loop->shift, loop->fill);
        values[v] = add(dtype, values[v], addend);
    }
}

/* Applies ReLU and drops by selection. Returns a bit for each element that ReLU rejected. */
FD_INLINE uint64_t select_group(fd_dtype dtype, const loop_parameters *loop, float_vector *values,
                                uint64_t mask_bits) {
    int lanes = count_lanes(dtype);
    uint64_t rejected_bits = 0;
    if (loop->has_relu) {
        FOR_EACH_GROUP_VECTOR rejected_bits |= get_nonpositive_bits(dtype, values[v]) << v * lanes;
        if (loop->has_fill) {
            mask_bits &= ~rejected_bits;
        } else {
            /* Zeroing the lanes avoids a round trip through a general-purpose register. */
            FOR_EACH_GROUP_VECTOR {
                uint32_vector rejected_lanes = get_nonpositive_lanes(dtype, values[v]);
                values[v] = (float_vector)((uint32_vector)values[v] & ~rejected_lanes);
            }
        }
    }
    if (loop->has_scale) {
        FOR_EACH_GROUP_VECTOR values[v] = multiply(dtype, values[v], loop->scale);
    }
    if (loop->has_shift) {
        FOR_EACH_GROUP_VECTOR values[v] = add(dtype, values[v], loop->shift);
    }
    FOR_EACH_GROUP_VECTOR {
        values[v] = select_by_bits(dtype, mask_bits, v * lanes, values[v], loop->fill);
    }
    return rejected_bits;
}

/* Computes GROUP_VECTORS vectors of the output from element `first` on. Returns a bit for each
   element that ReLU rejected. */
FD_INLINE uint64_t apply_group(fd_dtype dtype, const loop_parameters *loop, int64_t first,
                               int64_t bias_index, uint64_t mask_bits) {
    int lanes = count_lanes(dtype);
    uint64_t rejected_bits = 0;
    float_vector values[GROUP_VECTORS];
    FOR_EACH_GROUP_VECTOR values[v] = load_elements(dtype, loop->x, first + v * lanes);
    if (loop->has_bias) {
        FOR_EACH_GROUP_VECTOR {
            float_vector bias = load_elements(dtype, loop->bias, bias_index + v * lanes);
            values[v] = add(dtype, values[v], bias);
        }
    }
    if (loop->multiplies)
        multiply_group(dtype, loop, values, mask_bits);
    else
        rejected_bits = select_group(dtype, loop, values, mask_bits);
    if (loop->has_residual) {
        FOR_EACH_GROUP_VECTOR {
            float_vector residual = load_elements(dtype, loop->residual, first + v * lanes);
            values[v] = add(dtype, residual, values[v]);
        }
    }
    if (loop->is_nontemporal) {
        FOR_EACH_GROUP_VECTOR store_elements(dtype, loop->out, first + v * lanes, values[v], true);
    } else {
        FOR_EACH_GROUP_VECTOR store_elements(dtype, loop->out, first + v * lanes, values[v], false);
    }
    return rejected_bits;
}

/* Prefetches 64 elements ahead of `first`, as the hardware prefetcher lags behind this loop. For
   data in main memory, prefetching into L2 keeps more cache lines in flight than into L1. */
FD_INLINE void prefetch_word(fd_dtype dtype, const char *array, int64_t first, bool into_l2) {
    int64_t itemsize = fd_get_itemsize(dtype);
    uintptr_t address = (uintptr_t)array + first * itemsize + PREFETCH_DISTANCE_BYTES;
    UNROLLED for (int offset = 0; offset < FD_WORD_BITS * itemsize; offset += FD_CACHE_LINE_BYTES) {
        if (into_l2)
            __builtin_prefetch((const void *)(address + offset + PREFETCH_DISTANCE_BYTES), 0, 2);
        else
            __builtin_prefetch((const void *)(address + offset));
    }
}

FD_INLINE loop_parameters get_loop_parameters(fd_dtype dtype, loop_kind kind, bool multiplies,
                                              const fd_run *run) {
    const fd_arithmetic *arithmetic = &run->job->arithmetic;
    const bool is_general = kind == LOOP_GENERAL, may_fuse = kind != LOOP_SCALE && !multiplies;
    return (loop_parameters){
        .x = run->arrays[FD_X],
        .bias = run->arrays[FD_BIAS],
        .residual = run->arrays[FD_RESIDUAL],
        .out = run->arrays[FD_OUT],
        .scale = broadcast_scalar(dtype, arithmetic->scale),
        .shift = broadcast_scalar(dtype, arithmetic->shift),
        .fill = broadcast_scalar(dtype, is_general ? arithmetic->fill : 0),
        .has_bias = may_fuse && run->arrays[FD_BIAS],
        .has_relu = is_general ? may_fuse && run->job->relu : kind == LOOP_RELU,
        .has_scale = !is_general || arithmetic->scale != 1,
        .has_shift = is_general && arithmetic->has_shift,
        .has_fill = is_general,
        .has_residual = is_general ? may_fuse && run->arrays[FD_RESIDUAL] : kind == LOOP_RESIDUAL,
        .multiplies = multiplies,
        .is_nontemporal = kind != LOOP_SCALE && run->store_mode == FD_STORE_NONTEMPORAL,
    };
}

/* Computes the 64 output elements from `first` on. Returns a bit for each that ReLU rejected. */
FD_INLINE uint64_t apply_word(fd_dtype dtype, loop_kind kind, const loop_parameters *loop,
                              int64_t first, int64_t bias_index, uint64_t mask_word) {
    (void)kind;
    uint64_t rejected_bits = 0;
    UNROLLED for (int i = 0; i < FD_WORD_BITS; i += GROUP_VECTORS * count_lanes(dtype)) {
#ifdef HAS_BFLOAT16_PAIRS
        if (dtype == FD_BFLOAT16 && kind == LOOP_SCALE && !loop->multiplies) {
            scale_bfloat16_group(loop, first + i, mask_word >> i);
            continue;
        }
#endif
        rejected_bits |= apply_group(dtype, loop, first + i, bias_index + i, mask_word >> i) << i;
    }
    return rejected_bits;
}

FD_INLINE void run_loop(fd_dtype dtype, loop_kind kind, bool multiplies, const fd_run *shared_run) {
    const fd_run run = *shared_run;
    const fd_store_mode store_mode = kind == LOOP_SCALE ? FD_STORE_REGULAR : run.store_mode;
    const loop_parameters loop = get_loop_parameters(dtype, kind, multiplies, &run);
    /* On cached data, narrow vectors are limited by instruction issue, not by memory latency. */
    const bool prefetches_inputs =
        VECTOR_BYTES >= FD_CACHE_LINE_BYTES || store_mode != FD_STORE_REGULAR;

    fd_generator lookahead = *run.lookahead;
    vector_stream stream = {0};
    aes_vector plane_terms[UNCONDITIONAL_PLANES];
    if (lookahead.remaining_bit_count > 0) {
        load_stream(&stream, lookahead.stream);
        precompute_plane_terms(&stream, lookahead.block_index, plane_terms);
    }
    int64_t word_index = run.first_bit / FD_WORD_BITS;
    const unsigned mask_shift = run.first_bit % FD_WORD_BITS;
    const uint64_t element_bits = fd_get_low_bits(fd_min(run.count, FD_WORD_BITS));
    uint64_t rejected_carry = 0; /* Rejected bits that belong to the next word of the mask. */
    int64_t bias_index = run.bias_index;

    for (int64_t first = 0; first < run.count;) {
        int64_t end = fd_min(first + TILE_BITS, run.count);
        bool generates_tile =
            PLANES_PER_WORD > 0 && lookahead.remaining_bit_count > 0 && end - first == TILE_BITS;
        int interleaved_plane_count = generates_tile ? stream.unconditional_plane_count : 0;
        tile_state next_tile;
        start_tile(TILE_VECTORS, &next_tile, &stream, &lookahead);
        for (; first < end; first += FD_WORD_BITS, word_index++) {
            UNROLLED for (int i = 0; i < PLANES_PER_WORD; i++) {
                if (next_tile.plane < interleaved_plane_count)
                    run_unconditional_plane(TILE_VECTORS, &next_tile, &stream);
            }
            if (prefetches_inputs) {
                prefetch_word(dtype, loop.x, first, loop.is_nontemporal);
                if (loop.has_residual)
                    prefetch_word(dtype, loop.residual, first, loop.is_nontemporal);
            }
            if (store_mode == FD_STORE_PREFETCHED) prefetch_word(dtype, loop.out, first, false);

            uint64_t mask_word = fd_read_word(run.mask_words + word_index, mask_shift);
            uint64_t rejected_bits = apply_word(dtype, kind, &loop, first, bias_index, mask_word);
            if (loop.has_relu && run.mask_out) {
                rejected_bits &= element_bits;
                run.mask_out[word_index] &= ~(rejected_bits << mask_shift | rejected_carry);
                rejected_carry = fd_get_shift_carry(rejected_bits, mask_shift);
            }
            if (loop.has_bias) {
                bias_index += FD_WORD_BITS;
                if (bias_index >= run.bias_period) bias_index -= run.bias_period;
            }
        }
        if (generates_tile) finish_tile(TILE_VECTORS, &next_tile, &stream, &lookahead);
    }
    /* Without a carry, this word may belong to another thread. */
    if (rejected_carry) run.mask_out[word_index] &= ~rejected_carry;
    if (loop.is_nontemporal) fence_nontemporal_stores();
    *run.lookahead = lookahead;
}

FD_INLINE loop_kind select_loop_kind(const fd_run *run) {
    const fd_arithmetic *arithmetic = &run->job->arithmetic;
    bool has_relu = run->job->relu, has_residual = run->arrays[FD_RESIDUAL];
    if (arithmetic->scale == 1 || arithmetic->has_shift || arithmetic->fill != 0)
        return LOOP_GENERAL;
    if (has_relu != has_residual) return has_relu ? LOOP_RELU : LOOP_RESIDUAL;
    bool only_scales = !has_relu && !run->arrays[FD_BIAS] && run->store_mode == FD_STORE_REGULAR;
    return only_scales ? LOOP_SCALE : LOOP_GENERAL;
}

FD_INLINE void apply_dtype(fd_dtype dtype, const fd_run *run) {
    loop_kind kind = select_loop_kind(run);
    bool multiplies = run->job->arithmetic.multiplies;
    if (kind == LOOP_SCALE && !multiplies)
        run_loop(dtype, LOOP_SCALE, false, run);
    else if (!PLANES_PER_WORD) /* The cipher dominates, so more loops would only slow the build. */
        run_loop(dtype, LOOP_GENERAL, multiplies, run);
    else if (multiplies && kind == LOOP_SCALE)
        run_loop(dtype, LOOP_SCALE, true, run);
    else if (multiplies)
        run_loop(dtype, LOOP_GENERAL, true, run);
    else if (kind == LOOP_RELU)
        run_loop(dtype, LOOP_RELU, false, run);
    else if (kind == LOOP_RESIDUAL)
        run_loop(dtype, LOOP_RESIDUAL, false, run);
    else
        run_loop(dtype, LOOP_GENERAL, false, run);
}

static void apply(const fd_run *run) {
    if (!PLANES_PER_WORD) generate(run->lookahead, INT64_MAX);
    switch (run->job->dtype) {
    case FD_FLOAT16: apply_dtype(FD_FLOAT16, run); break;
    case FD_BFLOAT16: apply_dtype(FD_BFLOAT16, run); break;
    case FD_FLOAT32: apply_dtype(FD_FLOAT32, run); break;
    case FD_FLOAT64: apply_dtype(FD_FLOAT64, run); break;
    }
}
