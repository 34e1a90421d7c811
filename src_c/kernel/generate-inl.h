/* Generates mask bits by comparing the uniforms of a tile with the threshold, one bit plane at a
   time. Each plane resolves half of the unresolved elements: those whose random bit differs from
   the threshold's bit.

   Two of the cipher's seven rounds are precomputed. The plane is byte 8 of the counter, which round
   1 mixes only with bytes 2, 7 and 13, and those are constant within a segment. So in round 2 each
   S-box input depends on the plane or on the block, never on both. The rest of that round is
   linear, so for any block b0 of the segment:

       state(b, plane) = state(b, 0) ^ state(b0, plane) ^ state(b0, 0)
                         block term    plane term */

enum {
    AES_VECTOR_BITS = AES_VECTOR_BYTES * 8,
    AES_VECTOR_BLOCKS = AES_VECTOR_BITS / FD_BLOCK_BITS,
    AES_VECTOR_WORDS = AES_VECTOR_BITS / FD_WORD_BITS,
    TILE_BITS = TILE_VECTORS * AES_VECTOR_BITS,
};
_Static_assert(FD_MAX_TILE_BITS % TILE_BITS == 0, "buffers are padded by FD_MAX_TILE_BITS");
_Static_assert(TILE_VECTORS % MASK_ONLY_TILE_VECTORS == 0, "a mask-only tile must divide a tile");

/* An fd_stream with its round keys broadcast to vectors. */
typedef struct {
    aes_vector round_keys[FD_AES_ROUNDS + 1];
    uint64_t threshold;
    int plane_count;
    int unconditional_plane_count; /* Run without testing whether any element is unresolved. */
    bool drops_all;
    const aes_vector *plane_terms; /* One for each unconditional plane. */
} vector_stream;

typedef struct {
    aes_vector unresolved[TILE_VECTORS], dropped[TILE_VECTORS];
    aes_vector block_terms[TILE_VECTORS];
    uint64_t threshold; /* Shifted left so that its top bit belongs to `plane`. */
    int plane;          /* The next plane to compare. */
} tile_state;

/* `vector_count` is a compile-time constant at every inlined call. */
#define FOR_EACH_TILE_VECTOR UNROLLED for (int v = 0; v < vector_count; v++)

FD_INLINE aes_vector broadcast_block(uint64_t low, uint64_t high) {
    aes_vector is_high = {0};
    UNROLLED for (int b = 0; b < AES_VECTOR_BLOCKS; b++) is_high[2 * b + 1] = UINT64_MAX;
    return (low & ~is_high) | (high & is_high);
}

FD_INLINE aes_vector load_aes_vector(const void *source) {
    aes_vector value;
    memcpy(&value, source, sizeof value);
    return value;
}

FD_INLINE void store_aes_vector(void *destination, aes_vector value) {
    memcpy(destination, &value, sizeof value);
}

/* Sets `counters` to those of the generator's next tile, in plane 0. */
FD_INLINE void get_tile_counters(int vector_count, const fd_generator *generator,
                                 aes_vector *counters) {
    if (generator->counters) {
        FOR_EACH_TILE_VECTOR {
            counters[v] = load_aes_vector(generator->counters + v * AES_VECTOR_BLOCKS);
        }
        return;
    }
    FOR_EACH_TILE_VECTOR {
        aes_vector offsets = {0};
        UNROLLED for (int b = 0; b < AES_VECTOR_BLOCKS; b++) {
            offsets[2 * b] = v * AES_VECTOR_BLOCKS + b;
        }
        counters[v] = broadcast_block(generator->block_index, 0) + offsets;
    }
}

FD_INLINE aes_vector run_shared_aes_steps(aes_vector state, const vector_stream *stream) {
    UNROLLED for (int step = 0; step < SHARED_AES_STEPS; step++) {
        state = run_aes_step(state, stream->round_keys[step], step);
    }
    return state;
}

/* Runs the cipher on each of `states`, from `first_step` to its end. */
FD_INLINE void run_aes_steps(int vector_count, aes_vector *states, const vector_stream *stream,
                             int first_step) {
    UNROLLED for (int step = first_step; step <= FD_AES_ROUNDS; step++) {
        FOR_EACH_TILE_VECTOR states[v] = run_aes_step(states[v], stream->round_keys[step], step);
    }
}

FD_INLINE void load_stream(vector_stream *loaded, const fd_stream *stream) {
    UNROLLED for (int round = 0; round <= FD_AES_ROUNDS; round++) {
        const uint64_t *round_key = stream->round_keys[round];
        loaded->round_keys[round] = broadcast_block(round_key[0], round_key[1]);
    }
    loaded->threshold = stream->threshold;
    loaded->plane_count = stream->plane_count;
    loaded->unconditional_plane_count = fd_min(stream->plane_count, UNCONDITIONAL_PLANES);
    loaded->drops_all = stream->drops_all;
}

/* Fills `plane_terms` for the segment that contains `block_index`, and points `stream` to them. */
FD_INLINE void precompute_plane_terms(vector_stream *stream, uint64_t block_index,
                                      aes_vector plane_terms[UNCONDITIONAL_PLANES]) {
    aes_vector counter = broadcast_block(block_index, 0);
    aes_vector block_term = run_shared_aes_steps(counter, stream);
    for (int plane = 0; plane < stream->unconditional_plane_count; plane++) {
        plane_terms[plane] = run_shared_aes_steps(counter, stream) ^ block_term;
        counter += broadcast_block(0, 1);
    }
    stream->plane_terms = plane_terms;
}

FD_INLINE void reset_tile(int vector_count, tile_state *tile, const vector_stream *stream) {
    FOR_EACH_TILE_VECTOR {
        tile->unresolved[v] = ~(aes_vector){0};
        tile->dropped[v] = (aes_vector){0} - (uint64_t)stream->drops_all;
    }
    tile->threshold = stream->threshold;
    tile->plane = 0;
}

FD_INLINE void start_tile(int vector_count, tile_state *tile, const vector_stream *stream,
                          const fd_generator *generator) {
    aes_vector counters[TILE_VECTORS];
    get_tile_counters(vector_count, generator, counters);
    reset_tile(vector_count, tile, stream);
    FOR_EACH_TILE_VECTOR tile->block_terms[v] = run_shared_aes_steps(counters[v], stream);
}

FD_INLINE void compare_plane(int vector_count, tile_state *tile, const aes_vector *random_bits) {
    /* Every tile takes the same branches, so they are predicted and beat a branchless form. */
    if (tile->threshold >> 63) {
        FOR_EACH_TILE_VECTOR {
            tile->dropped[v] |= tile->unresolved[v] & ~random_bits[v];
            tile->unresolved[v] &= random_bits[v];
        }
    } else {
        FOR_EACH_TILE_VECTOR tile->unresolved[v] &= ~random_bits[v];
    }
    tile->threshold <<= 1;
    tile->plane++;
}

FD_INLINE void run_unconditional_plane(int vector_count, tile_state *tile,
                                       const vector_stream *stream) {
    aes_vector states[TILE_VECTORS];
    FOR_EACH_TILE_VECTOR states[v] = tile->block_terms[v] ^ stream->plane_terms[tile->plane];
    run_aes_steps(vector_count, states, stream, SHARED_AES_STEPS);
    compare_plane(vector_count, tile, states);
}

FD_INLINE bool is_any_unresolved(int vector_count, const tile_state *tile) {
    aes_vector unresolved = tile->unresolved[0];
    UNROLLED for (int v = 1; v < vector_count; v++) unresolved |= tile->unresolved[v];
    return is_any_bit_set(unresolved);
}

/* Compares planes with the full cipher: up to `min_plane_count` unconditionally, and then while any
   element is unresolved. Each block's key is the stream's key plus its entry of `key_offsets`. */
FD_INLINE void resolve_remaining_planes(int vector_count, tile_state *tile,
                                        const vector_stream *stream, const aes_vector *counters,
                                        const aes_vector *key_offsets, int min_plane_count) {
    while (tile->plane < stream->plane_count &&
           (tile->plane < min_plane_count || is_any_unresolved(vector_count, tile))) {
        aes_vector states[TILE_VECTORS], plane = broadcast_block(0, tile->plane);
        FOR_EACH_TILE_VECTOR states[v] = counters[v] | plane;
        UNROLLED for (int step = 0; step <= FD_AES_ROUNDS; step++) {
            FOR_EACH_TILE_VECTOR {
                aes_vector round_key = stream->round_keys[step] + key_offsets[v];
                states[v] = run_aes_step(states[v], round_key, step);
            }
        }
        compare_plane(vector_count, tile, states);
    }
}

/* Resolves the rest of the tile, writes its bits, and advances the generator. */
FD_INLINE void finish_tile(int vector_count, tile_state *tile, const vector_stream *stream,
                           fd_generator *generator) {
    while (tile->plane < stream->unconditional_plane_count)
        run_unconditional_plane(vector_count, tile, stream);
    const aes_vector zero_key_offsets[TILE_VECTORS] = {{0}};
    aes_vector counters[TILE_VECTORS];
    get_tile_counters(vector_count, generator, counters);
    resolve_remaining_planes(vector_count, tile, stream, counters, zero_key_offsets, 0);
    FOR_EACH_TILE_VECTOR {
        store_aes_vector(generator->mask_out + v * AES_VECTOR_WORDS, ~tile->dropped[v]);
    }
    if (generator->counters)
        generator->counters += vector_count * AES_VECTOR_BLOCKS;
    else
        generator->block_index += vector_count * AES_VECTOR_BLOCKS;
    generator->mask_out += vector_count * AES_VECTOR_WORDS;
    generator->remaining_bit_count -= vector_count * AES_VECTOR_BITS;
}

FD_INLINE void generate_tiles(fd_generator *shared_generator, int64_t bit_count, bool is_listed) {
    const int vector_count = MASK_ONLY_TILE_VECTORS;
    fd_generator generator = *shared_generator; /* No store can alias a local copy. */
    if (!is_listed) generator.counters = NULL;
    vector_stream stream;
    aes_vector plane_terms[UNCONDITIONAL_PLANES];
    load_stream(&stream, generator.stream);
    precompute_plane_terms(&stream, generator.block_index, plane_terms);
    for (; bit_count > 0; bit_count -= vector_count * AES_VECTOR_BITS) {
        tile_state tile;
        start_tile(vector_count, &tile, &stream, &generator);
        finish_tile(vector_count, &tile, &stream, &generator);
    }
    *shared_generator = generator;
}

/* Separate functions get separate register allocations, which makes each loop faster. */
static __attribute__((noinline)) void generate_listed(fd_generator *generator, int64_t bit_count) {
    generate_tiles(generator, bit_count, true);
}

static __attribute__((noinline)) void generate_consecutive(fd_generator *generator,
                                                           int64_t bit_count) {
    generate_tiles(generator, bit_count, false);
}

static void generate(fd_generator *generator, int64_t bit_count) {
    bit_count = fd_min(bit_count, generator->remaining_bit_count);
    if (bit_count <= 0) return;
    if (generator->counters)
        generate_listed(generator, bit_count);
    else
        generate_consecutive(generator, bit_count);
}

/* Round keys are linear in the key, so each block adds its key to those of the zero key. */
static void generate_sparse_blocks(fd_sparse_blocks *blocks, int block_count,
                                   const fd_stream *zero_key_stream, int max_requested_bits) {
    const int vector_count = MASK_ONLY_TILE_VECTORS, tile_blocks = vector_count * AES_VECTOR_BLOCKS;
    const int min_plane_count = fd_get_bit_length(max_requested_bits * tile_blocks) + 2;
    vector_stream stream;
    load_stream(&stream, zero_key_stream);
    for (int first = 0; first < block_count; first += tile_blocks) {
        tile_state tile;
        aes_vector counters[TILE_VECTORS], keys[TILE_VECTORS], requested[TILE_VECTORS];
        reset_tile(vector_count, &tile, &stream);
        FOR_EACH_TILE_VECTOR {
            int block = first + v * AES_VECTOR_BLOCKS;
            keys[v] = load_aes_vector(&blocks->keys[block]);
            counters[v] = load_aes_vector(&blocks->counters[block]);
            requested[v] = load_aes_vector(&blocks->bits[block]);
            tile.unresolved[v] = requested[v];
        }
        resolve_remaining_planes(vector_count, &tile, &stream, counters, keys, min_plane_count);
        FOR_EACH_TILE_VECTOR {
            int block = first + v * AES_VECTOR_BLOCKS;
            store_aes_vector(&blocks->bits[block], requested[v] & ~tile.dropped[v]);
        }
    }
}
