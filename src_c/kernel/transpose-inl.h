/* Transposes a matrix of 64 x 64 bits in place. Level k swaps the off-diagonal quadrants of each
   submatrix with 2^(k + 1) rows. The rows of a swap are in one vector or in two. */
static void transpose_bit_matrix(uint64_t *matrix) {
    enum { ROWS_PER_VECTOR = VECTOR_BYTES / 8, VECTOR_COUNT = FD_WORD_BITS / ROWS_PER_VECTOR };
    uint64_vector rows[VECTOR_COUNT];
    UNROLLED for (int v = 0; v < VECTOR_COUNT; v++)
        memcpy(&rows[v], matrix + v * ROWS_PER_VECTOR, VECTOR_BYTES);
    UNROLLED for (int level = 0; level < 6; level++) {
        int distance = 1 << level;
        uint64_t low_columns = UINT64_MAX / ((UINT64_C(1) << distance) + 1);
        UNROLLED for (int v = 0; v < VECTOR_COUNT; v++) {
            if (distance < ROWS_PER_VECTOR) {
                uint64_vector partner_rows = {0}, is_lower_row = {0};
                UNROLLED for (int row = 0; row < ROWS_PER_VECTOR; row++) {
                    partner_rows[row] = rows[v][row ^ distance];
                    is_lower_row[row] = row & distance ? UINT64_MAX : 0;
                }
                uint64_vector unmoved_bits = is_lower_row ^ low_columns;
                partner_rows = (partner_rows >> distance & is_lower_row) |
                               (partner_rows << distance & ~is_lower_row);
                rows[v] = (rows[v] & unmoved_bits) | (partner_rows & ~unmoved_bits);
            } else if (!(v * ROWS_PER_VECTOR & distance)) {
                uint64_vector differing_bits =
                    (rows[v] >> distance ^ rows[v + distance / ROWS_PER_VECTOR]) & low_columns;
                rows[v] ^= differing_bits << distance;
                rows[v + distance / ROWS_PER_VECTOR] ^= differing_bits;
            }
        }
    }
    UNROLLED for (int v = 0; v < VECTOR_COUNT; v++)
        memcpy(matrix + v * ROWS_PER_VECTOR, &rows[v], VECTOR_BYTES);
}
