/* The function that XLA calls at run time. fastdrop/jax/_ffi.py emits the calls.

   The result is dropout's output, or the mask if its dtype is bool. It may be one device's shard.
   Its leading axes are batch axes, from `vmap`, and the others are those of `mask_shape`.

   Every operand starts with the result's axes. It is constant along an axis on which its extent
   differs from the result's. In order:

     coordinates   uint32 [..., ndim]   Identifies the shard: see _ffi.py.
     keys          uint32 [..., 1-4]    The stream's key, in little-endian order.
     rates         uint32 [..., 1-2]    The bits of a float or a double.
     values        float  [...]         Dropout's input. A mask may have keep probabilities here,
                                        which replace the rates.

   The attributes are int64 arrays, which `parse_call` reads by name. */
#include <fenv.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fastdrop.h"
#include "interface.h"

enum { COORDINATES, KEYS, RATES, VALUES };

/* Up to this mask size, one pass over all keys is faster than a job per key:
   bench/jax_dropout.py. */
enum { MAX_KEY_BATCH_MASK_BITS = 1024 };

typedef struct {
    const xla_buffer *coordinates, *keys, *rates, *values, *result;
    const int64_t *mask_shape; /* Before sharding. */
    int batch_ndim;
    int64_t key_strides[FD_MAX_AXES], rate_strides[FD_MAX_AXES]; /* In words. */
    fd_mode mode;
    bool training, backward, rate_is_keep_prob;
} call_arguments;

/* Returns NULL if the call has no such attribute. */
static const xla_array *find_attribute(const xla_attributes *attributes, const char *name) {
    size_t length = strlen(name);
    for (int64_t i = 0; i < attributes->size; i++) {
        const xla_string *candidate = attributes->names[i];
        if (candidate->len == length && !memcmp(candidate->ptr, name, length))
            return attributes->attrs[i];
    }
    return NULL;
}

/* Writes the strides of `buffer` along the result's axes, in multiples of `itemsize`. */
static void compute_strides(const xla_buffer *buffer, const xla_buffer *result, int64_t itemsize,
                            int64_t *strides) {
    int64_t stride = itemsize;
    for (int axis = buffer->rank; axis--; stride *= buffer->dims[axis]) {
        if (axis >= result->rank) continue;
        bool is_constant = buffer->dims[axis] == 1 || buffer->dims[axis] != result->dims[axis];
        strides[axis] = is_constant ? 0 : stride;
    }
}

/* Returns false if an attribute is missing. */
static bool parse_call(const xla_frame *frame, call_arguments *call) {
    const xla_array *mask_shape = find_attribute(&frame->attrs, "mask_shape"),
                    *mode = find_attribute(&frame->attrs, "mode"),
                    *training = find_attribute(&frame->attrs, "training"),
                    *backward = find_attribute(&frame->attrs, "backward"),
                    *rate_is_keep_prob = find_attribute(&frame->attrs, "rate_is_keep_prob");
    if (!mask_shape || !mode || !training || !backward || !rate_is_keep_prob) return false;
    call->coordinates = frame->args.buffers[COORDINATES];
    call->keys = frame->args.buffers[KEYS];
    call->rates = frame->args.buffers[RATES];
    call->values = frame->args.size > VALUES ? frame->args.buffers[VALUES] : NULL;
    call->result = frame->rets.buffers[0];
    call->mask_shape = mask_shape->data;
    call->batch_ndim = call->result->rank - mask_shape->size;
    call->mode = *mode->data;
    call->training = *training->data;
    call->backward = *backward->data;
    call->rate_is_keep_prob = *rate_is_keep_prob->data;
    compute_strides(call->keys, call->result, 1, call->key_strides);
    compute_strides(call->rates, call->result, 1, call->rate_strides);
    return true;
}

static bool is_mask_result(const call_arguments *call) { return call->result->dtype == XLA_PRED; }

static int count_words(const xla_buffer *buffer) { return buffer->dims[buffer->rank - 1]; }

static int64_t count_elements(const xla_buffer *buffer) {
    int64_t count = 1;
    for (int axis = 0; axis < buffer->rank; axis++) count *= buffer->dims[axis];
    return count;
}

static double decode_rate(const call_arguments *call, const uint32_t *words) {
    union {
        float float32;
        double float64;
    } rate;
    bool is_float32 = count_words(call->rates) == 1;
    memcpy(&rate, words, is_float32 ? sizeof rate.float32 : sizeof rate.float64);
    return is_float32 ? rate.float32 : rate.float64;
}

static void set_rate(fd_job *job, const call_arguments *call, const uint32_t *words) {
    double rate = decode_rate(call, words);
    /* As in `jax.random.bernoulli`, NaN acts as 0. */
    if (is_mask_result(call)) rate = fmin(fmax(rate, 0), 1);
    double p = call->rate_is_keep_prob ? 1 - rate : rate;
    bool rounds_to_one = call->rate_is_keep_prob && rate > 0 && p == 1;
    if (is_mask_result(call) || (rate >= 0 && rate <= 1 && !rounds_to_one)) {
        fd_config config = {p, call->mode, call->training};
        job->mask.p = call->training ? p : 0;
        job->arithmetic = fd_get_arithmetic(config, call->backward);
    } else {
        /* An invalid rate keeps every element, and makes it NaN. */
        job->mask.p = 0;
        job->arithmetic = (fd_arithmetic){.scale = NAN};
    }
}

static fd_dtype convert_dtype(int xla_dtype) {
    switch (xla_dtype) {
    case XLA_F16: return FD_FLOAT16;
    case XLA_BF16: return FD_BFLOAT16;
    case XLA_F64: return FD_FLOAT64;
    default: return FD_FLOAT32;
    }
}

static void set_array(fd_array *array, const xla_buffer *buffer, const xla_buffer *result) {
    int64_t itemsize =
        buffer->dtype == XLA_PRED ? 1 : fd_get_itemsize(convert_dtype(buffer->dtype));
    array->data = buffer->data;
    compute_strides(buffer, result, itemsize, array->strides);
}

/* Selects this shard's window of one key's mask. Returns the size of the whole mask. */
static int64_t set_mask_window(fd_job *job, const call_arguments *call) {
    const uint32_t *first_point = call->coordinates->data;
    int64_t mask_size = 1;
    for (int axis = job->shape.ndim - 1; axis >= call->batch_ndim; axis--) {
        int64_t mask_extent = call->mask_shape[axis - call->batch_ndim];
        int64_t shard_index = first_point[axis] / call->coordinates->dims[axis];
        job->mask.strides[axis] = mask_extent == 1 ? 0 : mask_size;
        job->mask.offset += shard_index * job->shape.extents[axis] * job->mask.strides[axis];
        mask_size *= mask_extent;
    }
    return mask_size;
}

static void advance_arrays(fd_job *job, int axis, int64_t step_count) {
    for (fd_array *array = job->arrays; array < job->arrays + FD_ARRAY_COUNT; array++)
        if (array->data) array->data += step_count * array->strides[axis];
}

/* Runs one job for each key and rate along the batch axes from `axis` on. Along an axis on which
   both are constant, one job broadcasts the mask. */
static fd_status run_job_per_key(fd_job *job, const call_arguments *call, int axis,
                                 const uint32_t *key, const uint32_t *rate) {
    if (axis == call->batch_ndim) {
        memcpy(job->mask.key, key, count_words(call->keys) * sizeof *key);
        set_rate(job, call, rate);
        return fd_run_job(job);
    }
    int64_t key_stride = call->key_strides[axis], rate_stride = call->rate_strides[axis];
    if (!key_stride && !rate_stride) return run_job_per_key(job, call, axis + 1, key, rate);
    int64_t extent = job->shape.extents[axis];
    job->shape.extents[axis] = 1;
    for (int64_t i = 0; i < extent; i++) {
        fd_status status =
            run_job_per_key(job, call, axis + 1, key + i * key_stride, rate + i * rate_stride);
        if (status != FD_OK) return status;
        advance_arrays(job, axis, 1);
    }
    advance_arrays(job, axis, -extent);
    job->shape.extents[axis] = extent;
    return FD_OK;
}

/* Copies the distinct keys along the batch axes from `axis` on, in C order. Returns their end. */
static uint32_t *gather_keys(const call_arguments *call, int axis, const uint32_t *key,
                             uint32_t *keys_out) {
    if (axis == call->batch_ndim) {
        for (int word = 0; word < count_words(call->keys); word++) *keys_out++ = key[word];
        return keys_out;
    }
    int64_t stride = call->key_strides[axis], extent = stride ? call->result->dims[axis] : 1;
    for (int64_t i = 0; i < extent; i++)
        keys_out = gather_keys(call, axis + 1, key + i * stride, keys_out);
    return keys_out;
}

/* Generates the small masks of all keys in one pass, and applies them in one job. */
static fd_status run_key_batch(fd_job *job, const call_arguments *call, int64_t mask_size) {
    int64_t key_count = 1;
    for (int axis = call->batch_ndim; axis--;) {
        if (!call->key_strides[axis]) continue;
        job->mask.strides[axis] = key_count * mask_size;
        key_count *= job->shape.extents[axis];
    }
    int words_per_key = count_words(call->keys);
    /* On several devices, the operand repeats each key at several grid points. */
    bool has_repeated_keys = count_elements(call->keys) != key_count * words_per_key;
    uint32_t *keys = call->keys->data;
    if (has_repeated_keys) keys = malloc(key_count * words_per_key * sizeof *keys);
    uint64_t *mask_bits = malloc(fd_count_mask_words(key_count * mask_size) * sizeof *mask_bits);
    fd_status status = FD_OUT_OF_MEMORY;
    if (keys && mask_bits) {
        if (has_repeated_keys) gather_keys(call, 0, call->keys->data, keys);
        set_rate(job, call, call->rates->data);
        fd_pack_key_batch(keys, words_per_key, key_count, job->mask.p, mask_size, mask_bits);
        job->mask.stored = mask_bits;
        status = fd_run_job(job);
    }
    if (has_repeated_keys) free(keys);
    free(mask_bits);
    return status;
}

static bool varies_across_batch(const call_arguments *call, const int64_t *strides) {
    for (int axis = 0; axis < call->batch_ndim; axis++)
        if (strides[axis]) return true;
    return false;
}

static fd_status run_call(const call_arguments *call) {
    const xla_buffer *result = call->result;
    fd_job job = {.shape.ndim = result->rank, .threads.count = fd_get_num_threads()};
    for (int axis = 0; axis < result->rank; axis++) job.shape.extents[axis] = result->dims[axis];
    bool is_mask = is_mask_result(call), has_probabilities = is_mask && call->values;
    set_array(&job.arrays[is_mask ? FD_BYTE_MASK : FD_OUT], result, result);
    if (call->values) {
        job.dtype = job.probability_dtype = convert_dtype(call->values->dtype);
        set_array(&job.arrays[is_mask ? FD_PROBABILITIES : FD_X], call->values, result);
    }
    int64_t mask_size = set_mask_window(&job, call);
    bool has_one_rate = !has_probabilities && !varies_across_batch(call, call->rate_strides);
    if (has_one_rate && varies_across_batch(call, call->key_strides) &&
        mask_size <= MAX_KEY_BATCH_MASK_BITS)
        return run_key_batch(&job, call, mask_size);
    return run_job_per_key(&job, call, 0, call->keys->data, call->rates->data);
}

static void *create_error(const xla_frame *frame, int code, const char *message) {
    xla_error_arguments arguments = {sizeof arguments, NULL, message, code};
    return frame->api->create_error(&arguments);
}

/* XLA requests this during registration, which fails if XLA does not support the version. */
static void write_metadata(const xla_frame *frame) {
    xla_metadata *metadata = ((xla_metadata_extension *)frame->extension_start)->metadata;
    int minor_version = frame->api->api_version.minor_version;
    if (minor_version > XLA_MAX_MINOR_VERSION) minor_version = XLA_MAX_MINOR_VERSION;
    metadata->api_version =
        (xla_version){sizeof(xla_version), NULL, XLA_MAJOR_VERSION, minor_version};
    metadata->traits = 0;
}

void *fd_handle_xla_call(void *call_frame) {
    const xla_frame *frame = call_frame;
    if (frame->extension_start && frame->extension_start->type == XLA_METADATA) {
        write_metadata(frame);
        return NULL;
    }
    if (frame->stage != XLA_EXECUTE) return NULL;
    call_arguments call;
    if (!parse_call(frame, &call))
        return create_error(frame, XLA_INVALID_ARGUMENT,
                            "This executable was compiled with another version of fastdrop; "
                            "compile it again.");
    /* XLA's threads flush subnormal numbers to zero, which would make results differ from NumPy. */
    fenv_t saved_environment;
    fegetenv(&saved_environment);
    fesetenv(FE_DFL_ENV);
    fd_status status = run_call(&call);
    fesetenv(&saved_environment);
    if (status == FD_OK) return NULL;
    return create_error(frame, XLA_RESOURCE_EXHAUSTED, "fastdrop ran out of memory.");
}
