/* Copies ranges of bits back to back. This is fd_copy_bits, one vector at a time. */
static void concatenate_ranges(const uint64_t *words, const fd_bit_range *ranges, int range_count,
                               uint64_t *mask_out) {
    uint64_t position = 0;
    for (int i = 0; i < range_count; i++) {
        const uint64_t start = ranges[i].start, bit_count = ranges[i].end - start;
        uint64_t *destination = fd_write_first_word(mask_out, position, fd_read_word(words, start));
        const uint64_t rest_start = start + FD_WORD_BITS - position % FD_WORD_BITS;
        const uint64_t *source = words + rest_start / FD_WORD_BITS;
        const uint64_vector shift = (uint64_vector){0} + rest_start % FD_WORD_BITS;
        for (uint64_t w = 0; w * FD_WORD_BITS < bit_count; w += VECTOR_BYTES / sizeof *words) {
            uint64_vector low, high;
            memcpy(&low, source + w, sizeof low);
            memcpy(&high, source + w + 1, sizeof high);
            uint64_vector bits = low >> shift | high << 1 << (63 - shift);
            memcpy(destination + w, &bits, sizeof bits);
        }
        position += bit_count;
    }
}
