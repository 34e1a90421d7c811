/* Generates bits that would use little of a tile: one column of a wide mask, or the tiny masks of
   many keys. A block needs few planes if few of its elements are requested. */
#include <string.h>

#include "backend.h"
#include "pack.h"

_Static_assert((int)FD_MAX_SPARSE_BLOCKS == FD_WORD_BITS, "one request yields one word of bits");

static void init_request(fd_sparse_blocks *blocks, fd_stream *zero_key_stream, double p) {
    const uint64_t zero_key[2] = {0, 0};
    memset(blocks, 0, sizeof *blocks);
    fd_init_stream(zero_key_stream, zero_key, p);
}

void fd_generate_sparse_bits(const fd_mask_view *mask, int64_t offset, const fd_layout *layout,
                             uint64_t *mask_out) {
    fd_sparse_blocks blocks;
    fd_stream zero_key_stream;
    init_request(&blocks, &zero_key_stream, mask->p);
    for (int i = 0; i < FD_MAX_SPARSE_BLOCKS; i++)
        memcpy(blocks.keys[i], mask->key, sizeof mask->key);
    fd_axis row = layout->axes[0];
    fd_cursor cursor;
    fd_seek_cursor(&cursor, layout, 0);
    uint64_t position = offset;
    int64_t remaining_in_row = row.extent;
    for (int64_t first = 0; first < layout->size; first += FD_MAX_SPARSE_BLOCKS) {
        int count = fd_min(layout->size - first, FD_MAX_SPARSE_BLOCKS);
        memset(blocks.bits, 0, sizeof blocks.bits);
        for (int i = 0; i < count; i++) {
            blocks.counters[i].block_index = position / FD_BLOCK_BITS;
            blocks.bits[i][position / FD_WORD_BITS % 2] = UINT64_C(1) << position % FD_WORD_BITS;
            position += row.stride;
            if (__builtin_expect(--remaining_in_row == 0, false)) {
                fd_advance_row(&cursor, layout);
                position = offset + cursor.row_offset;
                remaining_in_row = row.extent;
            }
        }
        fd_get_current_backend()->generate_sparse_blocks(&blocks, count, &zero_key_stream, 1);
        uint64_t word = 0;
        for (int i = count - 1; i >= 0; i--)
            word = 2 * word + ((blocks.bits[i][0] | blocks.bits[i][1]) != 0);
        *mask_out++ = word;
    }
}

/* Appends bit strings to a buffer. */
typedef struct {
    uint64_t *words;
    uint64_t position, partial_word;
} bit_writer;

/* Appends `count` bits, from 1 to 64. The higher bits of `bits` must be zero. */
FD_INLINE void append_bits(bit_writer *writer, uint64_t bits, unsigned count) {
    unsigned shift = writer->position % FD_WORD_BITS;
    writer->partial_word |= bits << shift;
    writer->words[writer->position / FD_WORD_BITS] = writer->partial_word;
    if (shift + count >= FD_WORD_BITS) writer->partial_word = fd_get_shift_carry(bits, shift);
    writer->position += count;
}

void fd_pack_key_batch(const uint32_t *keys, int words_per_key, int64_t key_count, double p,
                       int64_t bits_per_key, uint64_t *mask_out) {
    fd_sparse_blocks blocks;
    fd_stream zero_key_stream;
    init_request(&blocks, &zero_key_stream, p);
    const int64_t last_block_index = (bits_per_key - 1) / FD_BLOCK_BITS;
    const int tail_length = bits_per_key - last_block_index * FD_BLOCK_BITS;
    const uint64_t full_block[2] = {UINT64_MAX, UINT64_MAX};
    const uint64_t tail_block[2] = {
        fd_get_low_bits(fd_min(tail_length, FD_WORD_BITS)),
        tail_length > FD_WORD_BITS ? fd_get_low_bits(tail_length - FD_WORD_BITS) : 0,
    };
    bit_writer writer = {.words = mask_out};
    int64_t block_index = 0, total_block_count = key_count * (last_block_index + 1);
    for (int64_t first = 0; first < total_block_count; first += FD_MAX_SPARSE_BLOCKS) {
        int count = fd_min(total_block_count - first, FD_MAX_SPARSE_BLOCKS);
        for (int i = 0; i < count; i++) {
            /* Fixed-size copies compile to moves, where a variable size would be a call. */
            for (int k = 0; k < 4; k++)
                if (k < words_per_key) memcpy((char *)blocks.keys[i] + 4 * k, keys + k, 4);
            bool is_last = block_index == last_block_index;
            memcpy(blocks.bits[i], is_last ? tail_block : full_block, sizeof full_block);
            blocks.counters[i].block_index = block_index;
            block_index = is_last ? 0 : block_index + 1;
            if (is_last) keys += words_per_key;
        }
        fd_get_current_backend()->generate_sparse_blocks(&blocks, count, &zero_key_stream,
                                                         fd_min(bits_per_key, FD_BLOCK_BITS));
        for (int i = 0; i < count; i++) {
            bool is_last = blocks.counters[i].block_index == (uint64_t)last_block_index;
            int length = is_last ? tail_length : FD_BLOCK_BITS;
            append_bits(&writer, blocks.bits[i][0], fd_min(length, FD_WORD_BITS));
            if (length > FD_WORD_BITS)
                append_bits(&writer, blocks.bits[i][1], length - FD_WORD_BITS);
        }
    }
    mask_out[writer.position / FD_WORD_BITS] = writer.partial_word;
}
