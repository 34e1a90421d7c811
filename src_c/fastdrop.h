/* Dropout over strided arrays. This is the only header that callers include. */
#ifndef FASTDROP_H
#define FASTDROP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FD_MAX_AXES 64

typedef enum {
    FD_OK,
    FD_OUT_OF_MEMORY,
    FD_PARALLEL_FOR_FAILED, /* The caller's `parallel_for` returned an error code. */
    FD_INVALID_PROBABILITY,
} fd_status;

typedef enum { FD_FLOAT16, FD_BFLOAT16, FD_FLOAT32, FD_FLOAT64 } fd_dtype;

static inline int64_t fd_get_itemsize(fd_dtype dtype) {
    return dtype == FD_FLOAT64 ? 8 : dtype == FD_FLOAT32 ? 4 : 2;
}

typedef struct {
    int ndim;
    int64_t extents[FD_MAX_AXES];
} fd_shape;

static inline int64_t fd_count_elements(const fd_shape *shape) {
    int64_t size = 1;
    for (int axis = 0; axis < shape->ndim; axis++) size *= shape->extents[axis];
    return size;
}

/* An element is kept if bit `offset + dot(index, strides)` of the source is set. The source is
   `stored`, or the stream of `key` and drop probability `p` if `stored` is NULL. The strides must
   nest, as those of a sliced array do, so only a zero stride makes two elements share a bit. */
typedef struct {
    const uint64_t *stored;
    uint64_t key[2];
    double p;
    int64_t offset;
    int64_t strides[FD_MAX_AXES];
} fd_mask_view;

/* An array of any alignment, with strides in bytes. `data` is NULL if the array is absent. */
typedef struct {
    char *data;
    bool byte_swapped;
    int64_t strides[FD_MAX_AXES];
} fd_array;

/* A kept value v becomes v * scale + shift, and a dropped value becomes `fill`. The multiplication
   is skipped if `scale` is 1, and the addition unless `has_shift` is set.

   `multiplies` selects PyTorch's semantics, in which a NaN propagates: a dropped value becomes
   v * 0, plus `fill` if `has_shift` is set. Such a job has no bias, ReLU or residual. */
typedef struct {
    double scale, shift, fill;
    bool has_shift, multiplies;
} fd_arithmetic;

typedef enum { FD_INVERTED, FD_CLASSIC, FD_UNSCALED, FD_ALPHA } fd_mode;

/* Returns the name that Python uses for the fd_mode `mode`, or NULL after the last mode. */
const char *fd_get_mode_name(int mode);

typedef struct {
    double p; /* The drop probability. */
    fd_mode mode;
    bool training;
} fd_config;

/* Returns the constants of the forward pass, or those of the backward pass. */
fd_arithmetic fd_get_arithmetic(fd_config config, bool backward);

/* An external thread pool, with the signature of PyTorch's `torch_parallel_for`. It calls the task
   function on ranges that partition [first, end), and returns 0 on success. */
typedef void fd_task_function(int64_t first, int64_t end, void *context);
typedef int32_t fd_parallel_for(int64_t first, int64_t end, int64_t grain_size, fd_task_function *,
                                void *context);

/* Up to `count` threads of `parallel_for`, or of fastdrop's own pool if that is NULL. */
typedef struct {
    int count;
    fd_parallel_for *parallel_for;
} fd_threads;

/* Indices into fd_job.arrays. */
enum { FD_OUT, FD_X, FD_BIAS, FD_RESIDUAL, FD_BYTE_MASK, FD_PROBABILITIES, FD_ARRAY_COUNT };

/* Computes out = residual + dropout(relu(x + bias)). An input may be FD_OUT itself, but must not
   overlap it otherwise.

   FD_BYTE_MASK has one byte per element. It receives the mask as 0 and 1 or, if `reads_byte_mask`
   is set, replaces `mask`. A job without FD_OUT and FD_X only generates or converts the mask.

   FD_PROBABILITIES gives each element its own keep probability, and replaces `mask.p`. Such a job
   reads the stream, and has no `mask_out`. A value of at most 0, or NaN, drops its element, and a
   value of at least 1 keeps it. */
typedef struct {
    fd_shape shape;
    fd_dtype dtype;             /* Of FD_OUT, FD_X, FD_BIAS and FD_RESIDUAL. */
    fd_dtype probability_dtype; /* Of FD_PROBABILITIES. */
    fd_array arrays[FD_ARRAY_COUNT];
    fd_mask_view mask;
    fd_arithmetic arithmetic;
    bool relu, reads_byte_mask;
    fd_threads threads;
    /* If not NULL, receives one bit per element, which is set if the element is kept and `relu`
       passes it. The bits follow the memory order of FD_OUT, or else of FD_BYTE_MASK. fd_run_job
       writes their strides to `mask_out_strides`. */
    uint64_t *mask_out;
    int64_t mask_out_strides[FD_MAX_AXES];
} fd_job;

/* Does not validate the job. The outputs are unspecified unless the result is FD_OK. */
fd_status fd_run_job(fd_job *job);

/* Returns FD_INVALID_PROBABILITY if FD_PROBABILITIES holds NaN or a value outside [0, 1]. */
fd_status fd_validate_probabilities(const fd_job *job);

enum { FD_BLOCK_BITS = 128, FD_MAX_TILE_BITS = 1024 };

/* Returns the number of words to allocate for `bit_count` mask bits. It includes padding, as writes
   overrun by the rest of a tile that may start at any block, and by two more words. */
static inline size_t fd_count_mask_words(int64_t bit_count) {
    return ((size_t)bit_count + FD_MAX_TILE_BITS) / 64 + 3;
}

/* Writes the mask's bits in C order, and pads the last word with zeros. */
fd_status fd_pack_mask(const fd_shape *shape, const fd_mask_view *mask, uint64_t *mask_out);

/* Writes the first `bits_per_key` bits (at least 1) of each key's stream, one key after another. A
   key is `words_per_key` 32-bit words, at most four, in little-endian order. */
void fd_pack_key_batch(const uint32_t *keys, int words_per_key, int64_t key_count, double p,
                       int64_t bits_per_key, uint64_t *mask_out);

/* XLA's entry point, an XLA_FFI_Handler. */
void *fd_handle_xla_call(void *call_frame);

/* Detects the CPU's features and selects the fastest backend. Call it before any other function. */
void fd_init(void);

/* The backends that this CPU supports are indexed from 0, fastest first. The name is NULL after the
   last one. */
const char *fd_get_backend_name(int index);
int fd_get_backend_index(void);
void fd_set_backend_index(int index);

/* Returns the number of CPUs on which fastdrop's thread pool may run. */
int fd_count_usable_cpus(void);

/* The thread count for callers that have no setting of their own. */
int fd_get_num_threads(void);
void fd_set_num_threads(int count);

#endif
