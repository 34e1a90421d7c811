/* Converts a mask between one bit and one byte per element. */

static void unpack_byte_mask(const uint64_t *mask_words, int64_t first_bit, int64_t count,
                             char *bytes) {
    int64_t index = 0;
    for (; index + FD_WORD_BITS <= count; index += FD_WORD_BITS)
        unpack_word(fd_read_word(mask_words, first_bit + index), bytes + index);
    if (index == count) return;
    char tail[FD_WORD_BITS];
    unpack_word(fd_read_word(mask_words, first_bit + index), tail);
    memcpy(bytes + index, tail, count - index);
}

static void pack_byte_mask(const char *bytes, int64_t count, uint64_t *mask_words) {
    int64_t index = 0;
    for (; index + FD_WORD_BITS <= count; index += FD_WORD_BITS)
        *mask_words++ = pack_word(bytes + index);
    if (index == count) return;
    char tail[FD_WORD_BITS] = {0};
    memcpy(tail, bytes + index, count - index);
    *mask_words = pack_word(tail);
}
