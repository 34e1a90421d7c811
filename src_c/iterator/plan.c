/* Chooses the iteration order of a job, and how to obtain the mask's bits in that order.

   The iteration follows the memory order of the output. Usually the mask's bits do too. If not, the
   job is split into subarrays, and the bits of each are reordered, which is cheaper than reordering
   the data. */
#include <math.h>
#include <stdatomic.h>

#include "iterate.h"
#include "mask/pack.h"
#include "thread_pool.h"

enum {
    MAX_SUBARRAY_ELEMENTS = 1 << 23,
    /* With shorter rows, a window is faster to reorder than to generate from a block list. */
    WINDOW_MIN_ROW_ELEMENTS = 64,
    /* Totals over all arrays, for a last-level cache of about 32 MB. */
    PREFETCH_MIN_BYTES = 24 << 20,
    NONTEMPORAL_MIN_BYTES = 48 << 20,
};

/* Returns the axis along which a split leaves the longest contiguous ranges of both the data and
   the mask. */
static int choose_split_axis(const fd_job *job, const int *axis_order) {
    enum { BIT_WEIGHT = 16 }; /* A discontinuity costs more in the data than in the mask. */
    int best_axis = 0;
    double inner_size = 1, best_length = 0;
    for (int k = 0; k < job->shape.ndim; k++) {
        int axis = axis_order[k];
        double extent = job->shape.extents[axis], bit_stride = llabs(job->mask.strides[axis]);
        inner_size *= extent;
        double length =
            bit_stride ? fmin(inner_size, bit_stride * extent * BIT_WEIGHT) : inner_size;
        if (extent > 1 && length >= best_length) {
            best_axis = axis;
            best_length = length;
        }
    }
    return best_axis;
}

/* Moves the origin of the job's arrays and mask by `step_count` indices along `axis`. */
static void move_origin(fd_job *job, int axis, int64_t step_count) {
    job->mask.offset += step_count * job->mask.strides[axis];
    for (int a = 0; a < FD_ARRAY_COUNT; a++)
        if (job->arrays[a].data) job->arrays[a].data += step_count * job->arrays[a].strides[axis];
}

/* Not inlined, which keeps `layout` out of each stack frame of run_subarray's recursion. */
static __attribute__((noinline)) fd_status reorder_mask_and_iterate(const fd_job *job,
                                                                    fd_iteration_plan plan,
                                                                    uint64_t *mask_buffer) {
    fd_layout layout;
    fd_init_layout(&layout, &job->shape, job->mask.strides, plan.axis_order);
    fd_status status = fd_pack_layout(&job->mask, &layout, mask_buffer);
    if (status != FD_OK) return status;
    plan.source = FD_SOURCE_STORED;
    plan.stored = mask_buffer;
    plan.offset = 0;
    return fd_iterate(job, &plan);
}

/* Halves the job recursively until its bits fit in `mask_buffer`. Restores `job` afterwards. */
static fd_status run_subarray(fd_job *job, const fd_iteration_plan *plan, uint64_t *mask_buffer) {
    if (fd_count_elements(&job->shape) <= MAX_SUBARRAY_ELEMENTS)
        return reorder_mask_and_iterate(job, *plan, mask_buffer);
    int axis = choose_split_axis(job, plan->axis_order);
    int64_t *extent = &job->shape.extents[axis], full_extent = *extent, half = full_extent / 2;
    *extent = half;
    fd_status status = run_subarray(job, plan, mask_buffer);
    *extent = full_extent - half;
    move_origin(job, axis, half);
    if (status == FD_OK) status = run_subarray(job, plan, mask_buffer);
    move_origin(job, axis, -half);
    *extent = full_extent;
    return status;
}

/* A job that is split along one axis into a slice per thread. Each thread reorders its own bits. */
typedef struct {
    const fd_job *job;
    const fd_iteration_plan *plan;
    int axis, slice_count;
    _Atomic fd_status status;
} sliced_job;

static void run_slices(int64_t first_slice, int64_t end_slice, void *context) {
    sliced_job *sliced = context;
    fd_job job = *sliced->job;
    int64_t *extent = &job.shape.extents[sliced->axis];
    int64_t start = *extent * first_slice / sliced->slice_count;
    *extent = *extent * end_slice / sliced->slice_count - start;
    move_origin(&job, sliced->axis, start);
    if (sliced->slice_count > 1) job.threads.count = 1;

    int64_t bit_count = fd_min(fd_count_elements(&job.shape), MAX_SUBARRAY_ELEMENTS);
    uint64_t *mask_buffer = malloc(fd_count_mask_words(bit_count) * sizeof *mask_buffer);
    fd_status status =
        mask_buffer ? run_subarray(&job, sliced->plan, mask_buffer) : FD_OUT_OF_MEMORY;
    if (status != FD_OK) sliced->status = status;
    free(mask_buffer);
}

static fd_status run_sliced_job(const fd_job *job, const fd_iteration_plan *plan) {
    fd_threads threads = fd_select_job_threads(job);
    int axis = choose_split_axis(job, plan->axis_order);
    /* With fewer slices than threads, use one slice, and let fd_iterate run it in parallel. */
    if (job->shape.extents[axis] < threads.count) threads.count = 1;
    sliced_job sliced = {job, plan, axis, threads.count, FD_OK};
    fd_status status = fd_run_parallel(threads, run_slices, &sliced);
    return status != FD_OK ? status : sliced.status;
}

static fd_store_mode choose_store_mode(const fd_job *job, int64_t size) {
    /* In place, reading the input already loads the output's cache lines. */
    for (int a = FD_X; a < FD_DATA_ARRAY_COUNT; a++)
        if (job->arrays[a].data == job->arrays[FD_OUT].data) return FD_STORE_REGULAR;
    int array_count = job->arrays[FD_RESIDUAL].data ? 3 : 2;
    int64_t total_bytes = array_count * size * fd_get_itemsize(job->dtype);
    if (total_bytes >= NONTEMPORAL_MIN_BYTES) return FD_STORE_NONTEMPORAL;
    return total_bytes >= PREFETCH_MIN_BYTES ? FD_STORE_PREFETCHED : FD_STORE_REGULAR;
}

/* Returns whether the mask consists of long, distinct rows that are contiguous in the stream. */
static bool has_long_stream_rows(const fd_job *job, const int *axis_order) {
    fd_layout layout;
    fd_init_layout(&layout, &job->shape, job->mask.strides, axis_order);
    for (int k = 1; k < layout.ndim; k++)
        if (!layout.axes[k].stride) return false;
    fd_axis row = layout.axes[0];
    return !job->mask.stored && row.stride == 1 && row.extent >= WINDOW_MIN_ROW_ELEMENTS;
}

/* Each bit depends on its own probability, so the bits cannot be generated first and reordered.
   The iteration follows the stream instead, with the mask's broadcast axes outermost. */
static void sort_axes_by_stream(const fd_job *job, int *axis_order) {
    int64_t strides[FD_MAX_AXES];
    for (int axis = 0; axis < job->shape.ndim; axis++)
        strides[axis] = job->mask.strides[axis] ? job->mask.strides[axis] : INT64_MAX;
    fd_sort_axes(job->shape.ndim, strides, axis_order);
}

fd_status fd_run_job(fd_job *job) {
    const fd_mask_view *mask = &job->mask;
    const fd_array *output = &job->arrays[job->arrays[FD_OUT].data ? FD_OUT : FD_BYTE_MASK];
    const bool has_probabilities = job->arrays[FD_PROBABILITIES].data;
    int axis_order[FD_MAX_AXES];
    if (has_probabilities)
        sort_axes_by_stream(job, axis_order);
    else
        fd_sort_axes(job->shape.ndim, output->strides, axis_order);

    int64_t size = 1;
    bool is_in_iteration_order = !job->reads_byte_mask; /* Of `mask`, which that leaves unset. */
    for (int k = 0; k < job->shape.ndim; k++) {
        int axis = axis_order[k];
        if (is_in_iteration_order && job->shape.extents[axis] != 1)
            is_in_iteration_order = mask->strides[axis] == size;
        job->mask_out_strides[axis] = size;
        size *= job->shape.extents[axis];
    }
    if (!size) return FD_OK;

    fd_iteration_plan plan = {.axis_order = axis_order, .store_mode = choose_store_mode(job, size)};
    if (job->reads_byte_mask) {
        plan.source = FD_SOURCE_BYTE_MASK;
    } else if (has_probabilities) {
        plan.source = FD_SOURCE_PROBABILITIES;
    } else if (is_in_iteration_order &&
               (!job->mask_out || (!mask->stored && mask->offset % FD_MAX_TILE_BITS == 0))) {
        plan.source = mask->stored ? FD_SOURCE_STORED : FD_SOURCE_STREAM;
        plan.stored = mask->stored;
        plan.offset = mask->offset;
    } else if (has_long_stream_rows(job, axis_order)) {
        plan.source = FD_SOURCE_WINDOW;
    } else if (job->mask_out) {
        return reorder_mask_and_iterate(job, plan, job->mask_out);
    } else {
        return run_sliced_job(job, &plan);
    }
    return fd_iterate(job, &plan);
}
