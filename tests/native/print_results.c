/* Runs the library without Python, so that it can be tested on emulated CPUs.

   Each five arguments describe a mask: the key's low and high words, p, the start and the count.
   For each backend it prints one line: the name, a digest of the results of many jobs, and each of
   those masks in hexadecimal. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fastdrop.h"

enum { ROWS = 257, COLUMNS = 256, ELEMENT_COUNT = ROWS * COLUMNS, ARGUMENTS_PER_MASK = 5 };

/* The options of a dropout job, as bit flags. */
enum {
    TRANSPOSED_MASK = 1 << 0,
    RELU = 1 << 1,
    RESIDUAL = 1 << 2,
    SHIFT = 1 << 3,
    MULTIPLIES = 1 << 4,
    OPTION_COMBINATIONS = 1 << 5,
};

static char buffers[FD_ARRAY_COUNT][ELEMENT_COUNT * sizeof(double)];
static uint64_t mask_words[ELEMENT_COUNT / 64 + 32];

static void check_status(fd_status status) {
    if (status != FD_OK) exit(EXIT_FAILURE);
}

static uint64_t update_digest(uint64_t digest, uint64_t value) {
    digest = (digest ^ value) * 0x9E3779B97F4A7C15u;
    return digest ^ digest >> 29;
}

static uint64_t digest_mask_words(uint64_t digest, int bit_count) {
    for (int i = 0; i < bit_count; i++)
        digest = update_digest(digest, mask_words[i / 64] >> i % 64 & 1);
    return digest;
}

static uint64_t digest_byte_mask(uint64_t digest) {
    for (int i = 0; i < ELEMENT_COUNT; i++)
        digest = update_digest(digest, buffers[FD_BYTE_MASK][i]);
    return digest;
}

/* All NaNs count as equal, as their payloads differ between CPUs. */
static uint64_t digest_output(uint64_t digest, fd_dtype dtype) {
    static const uint64_t infinities[] = {0x7C00, 0x7F80, 0x7F800000, 0x7FF0000000000000};
    int itemsize = fd_get_itemsize(dtype);
    for (int i = 0; i < ELEMENT_COUNT; i++) {
        uint64_t value = 0;
        memcpy(&value, buffers[FD_OUT] + i * itemsize, itemsize);
        bool is_nan = (value & UINT64_MAX >> (65 - 8 * itemsize)) > infinities[dtype];
        digest = update_digest(digest, is_nan ? 1 : value);
    }
    return digest;
}

/* Fills an array with every bit pattern of a 16-bit dtype, or with random patterns of another. */
static void add_array(fd_job *job, int role) {
    int itemsize = role == FD_BYTE_MASK ? 1 : fd_get_itemsize(job->dtype);
    for (uint64_t i = 0; i < ELEMENT_COUNT; i++) {
        uint64_t value =
            itemsize == 2 ? i * (2 * role + 1) : update_digest(update_digest(role, i), i);
        memcpy(buffers[role] + i * itemsize, &value, itemsize);
    }
    job->arrays[role] = (fd_array){buffers[role], false, {COLUMNS * itemsize, itemsize}};
}

static uint64_t digest_dropout(uint64_t digest, fd_dtype dtype, int options) {
    if (options & MULTIPLIES && options & (RELU | RESIDUAL)) return digest;
    /* The mask is contiguous for some options, and a window with unaligned rows for the others. */
    int64_t row_stride = options % 3 ? COLUMNS : 1001;
    fd_job job = {
        .shape = {2, {ROWS, COLUMNS}},
        .dtype = dtype,
        .mask = {.key = {1, options}, .p = 0.1, .offset = options % 5, .strides = {row_stride, 1}},
        .arithmetic = {1.5, 0.3, options & SHIFT ? -1.1 : 0, options & SHIFT, options & MULTIPLIES},
        .relu = options & RELU,
        .threads = {1, NULL},
        .mask_out = mask_words,
    };
    if (options & TRANSPOSED_MASK) {
        job.mask.strides[0] = 1;
        job.mask.strides[1] = ROWS;
    }
    add_array(&job, FD_OUT);
    add_array(&job, FD_X);
    add_array(&job, FD_BYTE_MASK);
    if (options & RESIDUAL) add_array(&job, FD_RESIDUAL);
    if (options & (RELU | RESIDUAL)) add_array(&job, FD_BIAS);
    if (!(options & TRANSPOSED_MASK)) job.arrays[FD_BIAS].strides[0] = 0;
    check_status(fd_run_job(&job));
    digest = digest_byte_mask(digest_mask_words(digest_output(digest, dtype), ELEMENT_COUNT));
    if (options % 7) return digest;
    job.reads_byte_mask = true;
    check_status(fd_run_job(&job));
    return digest_mask_words(digest_output(digest, dtype), ELEMENT_COUNT);
}

static uint64_t digest_bernoulli(uint64_t digest, fd_dtype dtype) {
    fd_job job = {
        .shape = {2, {ROWS, COLUMNS}},
        .dtype = dtype,
        .probability_dtype = dtype,
        .mask = {.key = {3, dtype}, .offset = 5, .strides = {1001, 1}},
        .threads = {1, NULL},
    };
    add_array(&job, FD_PROBABILITIES);
    add_array(&job, FD_BYTE_MASK);
    /* Give every other element an exponent that puts it in (0, 1). */
    int itemsize = fd_get_itemsize(dtype);
    for (int i = 0; i < ELEMENT_COUNT; i += 2) {
        char *top_byte = buffers[FD_PROBABILITIES] + (i + 1) * itemsize - 1;
        top_byte[0] = dtype == FD_FLOAT64 ? 0x3F : dtype == FD_FLOAT16 ? 0x38 : 0x3E;
        if (dtype == FD_FLOAT64) top_byte[-1] = (top_byte[-1] & 0x0F) | 0xD0;
    }
    check_status(fd_run_job(&job));
    if (fd_validate_probabilities(&job) != FD_INVALID_PROBABILITY) exit(EXIT_FAILURE);
    job.shape.extents[1] /= 2;
    job.arrays[FD_PROBABILITIES].strides[1] *= 2;
    check_status(fd_validate_probabilities(&job));
    return digest_byte_mask(digest);
}

static uint64_t digest_sparse_masks(uint64_t digest) {
    fd_mask_view column = {.key = {2, 3}, .p = 0.3, .strides = {100003}};
    check_status(fd_pack_mask(&(fd_shape){1, {2000}}, &column, mask_words));
    return digest_mask_words(digest, 2000);
}

/* Exits unless a batch of keys gives the same bits as each key alone. */
static void check_key_batch(int bits_per_key) {
    enum { KEY_COUNT = 70 };
    uint32_t keys[KEY_COUNT][2];
    for (int k = 0; k < KEY_COUNT; k++) keys[k][0] = keys[k][1] = k;
    fd_pack_key_batch(keys[0], 2, KEY_COUNT, 0.3, bits_per_key, mask_words);
    for (int k = 0; k < KEY_COUNT; k++) {
        uint64_t expected[64];
        fd_mask_view mask = {.key = {k * UINT64_C(0x100000001)}, .p = 0.3, .strides = {1}};
        check_status(fd_pack_mask(&(fd_shape){1, {bits_per_key}}, &mask, expected));
        for (int i = 0, position = k * bits_per_key; i < bits_per_key; i++, position++)
            if ((mask_words[position / 64] >> position % 64 ^ expected[i / 64] >> i % 64) & 1)
                exit(EXIT_FAILURE);
    }
}

static void print_mask(char **arguments) {
    fd_shape shape = {1, {strtoll(arguments[4], NULL, 10)}};
    fd_mask_view mask = {
        .key = {strtoull(arguments[0], NULL, 10), strtoull(arguments[1], NULL, 10)},
        .p = strtod(arguments[2], NULL),
        .offset = strtoll(arguments[3], NULL, 10),
        .strides = {1},
    };
    uint64_t *words = calloc(fd_count_mask_words(shape.extents[0]), sizeof *words);
    check_status(words ? fd_pack_mask(&shape, &mask, words) : FD_OUT_OF_MEMORY);
    printf(" ");
    for (int64_t i = 0; i * 8 < shape.extents[0]; i++) printf("%02x", ((uint8_t *)words)[i]);
    free(words);
}

int main(int argc, char **argv) {
    fd_init();
    for (int backend = 0; fd_get_backend_name(backend); backend++) {
        fd_set_backend_index(backend);
        for (int bits_per_key = 1; bits_per_key < 400; bits_per_key += 64) {
            check_key_batch(bits_per_key);
            check_key_batch(bits_per_key + 63);
        }
        uint64_t digest = digest_sparse_masks(0);
        for (fd_dtype dtype = FD_FLOAT16; dtype <= FD_FLOAT64; dtype++) {
            for (int options = 0; options < OPTION_COMBINATIONS; options++)
                digest = digest_dropout(digest, dtype, options);
            digest = digest_bernoulli(digest, dtype);
        }
        printf("%s %016" PRIx64, fd_get_backend_name(backend), digest);
        for (int i = 1; i + ARGUMENTS_PER_MASK <= argc; i += ARGUMENTS_PER_MASK)
            print_mask(argv + i);
        printf("\n");
    }
}
