/* Splits a job into tasks for the threads, each task into chunks whose mask bits fit in one buffer,
   and each chunk into the contiguous runs that the kernel accepts. All buffers are on the heap, as
   the calling thread may have a very small stack. */
#include "iterate.h"

#include <stdatomic.h>
#include <string.h>

#include "mask/block_list.h"
#include "probabilities.h"
#include "staging.h"
#include "thread_pool.h"

enum {
    CHUNK_ELEMENTS = 1 << 18,
    /* The kernel reads the mask at a bit offset, so generation must lead by more than a tile. */
    LOOKAHEAD_BITS = 2 * FD_MAX_TILE_BITS,
    ALIGN_MIN_ELEMENTS = 8192,
    MAX_BIAS_PERIOD_ELEMENTS = 1 << 15,
    /* With fewer repeats, a copy of a long bias takes more time than it saves. */
    LONG_BIAS_MIN_REPEATS = 4,
    TASKS_PER_POOL_THREAD = 4,
    /* A sample from an array of probabilities takes about as long as this many bytes of dropout. */
    PROBABILITY_COST_BYTES = 16,
};

/* The state that all threads of one fd_iterate call share. */
typedef struct {
    const fd_job *job;
    const fd_iteration_plan *plan;
    const fd_backend *backend;
    fd_stream stream;
    fd_window window; /* For FD_SOURCE_WINDOW and FD_SOURCE_PROBABILITIES. */
    fd_operand operands[FD_ARRAY_COUNT];
    /* If `bias_period` is not 0, a contiguous copy of a broadcast bias: see fd_run. */
    char *periodic_bias;
    int64_t bias_period;
    int64_t size, task_size, max_run_length;
    _Atomic int64_t next_task;
    /* Each thread's part of `workspaces` holds the members of its thread_workspace, in order. */
    char *workspaces;
    int64_t mask_buffer_bytes, source_state_bytes, staging_bytes, workspace_bytes;
} job_iterator;

typedef struct {
    uint64_t *mask_buffer; /* The bits of one chunk. */
    void *source_state;    /* An fd_block_list or an fd_probability_workspace, if needed. */
    fd_staging_buffer staging[FD_ARRAY_COUNT];
} thread_workspace;

/* Calls the kernel once, on `count` elements from index `first` on, and advances `run`. */
static void apply_run(const job_iterator *iterator, thread_workspace *workspace, fd_run *run,
                      int64_t first, int64_t count) {
    for (int a = FD_X; a < FD_DATA_ARRAY_COUNT; a++) {
        const fd_operand *input = &iterator->operands[a];
        if (a == FD_BIAS && iterator->bias_period) {
            run->arrays[a] = iterator->periodic_bias;
            run->bias_index = first % iterator->bias_period;
            run->bias_period = iterator->bias_period;
        } else if (input->data) {
            run->arrays[a] = fd_read_run(input, first, count, &workspace->staging[a]);
        }
    }
    const fd_operand *output = &iterator->operands[FD_OUT];
    char *out = count % FD_WORD_BITS ? NULL : fd_get_direct_address(output, first, count);
    run->arrays[FD_OUT] = out ? out : workspace->staging[FD_OUT].bytes;
    run->count = count;
    run->store_mode = out ? iterator->plan->store_mode : FD_STORE_REGULAR;
    if (run->store_mode == FD_STORE_NONTEMPORAL && (uintptr_t)out % FD_CACHE_LINE_BYTES)
        run->store_mode = FD_STORE_PREFETCHED;
    iterator->backend->apply(run);
    run->first_bit += count;
    if (!out) fd_scatter(output, first, count, &workspace->staging[FD_OUT]);
}

static void write_output(const job_iterator *iterator, thread_workspace *workspace, fd_run run,
                         int64_t first, int64_t count) {
    const fd_operand *output = &iterator->operands[FD_OUT];
    int64_t end = first + count;
    if (count >= ALIGN_MIN_ELEMENTS) {
        /* Stores that straddle cache lines are slow, and NumPy aligns to only 16 bytes. */
        uintptr_t address = (uintptr_t)fd_get_direct_address(output, first, 1);
        int64_t head_length = -address % FD_CACHE_LINE_BYTES / output->itemsize;
        if (head_length) apply_run(iterator, workspace, &run, first, head_length);
        first += head_length;
    }
    while (first < end) {
        int64_t length = fd_get_run_length(end - first, iterator->max_run_length);
        apply_run(iterator, workspace, &run, first, length);
        first += length;
    }
}

static void read_byte_mask(const job_iterator *iterator, thread_workspace *workspace, int64_t first,
                           int64_t count, uint64_t *mask_out) {
    const fd_operand *byte_mask = &iterator->operands[FD_BYTE_MASK];
    fd_staging_buffer *staging = &workspace->staging[FD_BYTE_MASK];
    for (int64_t i = 0; i < count; i += FD_MAX_STAGED_RUN_BYTES) {
        int64_t length = fd_min(count - i, FD_MAX_STAGED_RUN_BYTES);
        const char *bytes = fd_get_direct_address(byte_mask, first + i, length);
        if (!bytes) bytes = fd_gather(byte_mask, first + i, length, staging);
        iterator->backend->pack_byte_mask(bytes, length, mask_out + i / FD_WORD_BITS);
    }
}

static void write_byte_mask(const job_iterator *iterator, thread_workspace *workspace,
                            const fd_run *run, int64_t first, int64_t count) {
    const fd_operand *byte_mask = &iterator->operands[FD_BYTE_MASK];
    fd_staging_buffer *staging = &workspace->staging[FD_BYTE_MASK];
    for (int64_t i = 0; i < count; i += FD_MAX_STAGED_RUN_BYTES) {
        int64_t length = fd_min(count - i, FD_MAX_STAGED_RUN_BYTES);
        char *bytes = fd_get_direct_address(byte_mask, first + i, length);
        iterator->backend->unpack_byte_mask(run->mask_words, run->first_bit + i, length,
                                            bytes ? bytes : staging->bytes);
        if (!bytes) fd_scatter(byte_mask, first + i, length, staging);
    }
}

/* Writes the job's outputs for one chunk. `run` has its mask fields and its lookahead set. */
static void write_chunk(const job_iterator *iterator, thread_workspace *workspace, fd_run *run,
                        int64_t first, int64_t count) {
    const fd_job *job = iterator->job;
    run->job = job;
    run->bias_period = INT64_MAX;
    if (job->arrays[FD_OUT].data) write_output(iterator, workspace, *run, first, count);
    if (job->arrays[FD_BYTE_MASK].data && !job->reads_byte_mask)
        write_byte_mask(iterator, workspace, run, first, count);
}

/* Processes one chunk of any source but FD_SOURCE_WINDOW. It must not cross a segment boundary. */
static void process_chunk(const job_iterator *iterator, thread_workspace *workspace, int64_t first,
                          int64_t count) {
    const fd_job *job = iterator->job;
    const int64_t position = iterator->plan->offset + first;
    uint64_t *mask_out = job->mask_out ? job->mask_out + first / FD_WORD_BITS : NULL;
    uint64_t *mask_words = mask_out ? mask_out : workspace->mask_buffer;
    fd_generator generator = {
        .stream = &iterator->stream,
        .block_index = position / FD_BLOCK_BITS,
        .mask_out = mask_words,
    };
    fd_run run = {.mask_words = mask_words, .mask_out = mask_out, .lookahead = &generator};
    switch (iterator->plan->source) {
    case FD_SOURCE_STORED:
        run.mask_words = iterator->plan->stored + position / FD_WORD_BITS;
        run.first_bit = position % FD_WORD_BITS;
        break;
    case FD_SOURCE_BYTE_MASK: read_byte_mask(iterator, workspace, first, count, mask_words); break;
    case FD_SOURCE_PROBABILITIES:
        fd_sample_probabilities(job, &iterator->operands[FD_PROBABILITIES], &iterator->window,
                                first, count, &workspace->staging[FD_PROBABILITIES],
                                workspace->source_state, mask_words);
        break;
    default:
        run.first_bit = position % FD_BLOCK_BITS;
        generator.remaining_bit_count = run.first_bit + count;
        /* The kernel generates the rest, if there is data to apply it to. */
        iterator->backend->generate(&generator,
                                    job->arrays[FD_OUT].data ? LOOKAHEAD_BITS : INT64_MAX);
    }
    write_chunk(iterator, workspace, &run, first, count);
}

static void process_task(const job_iterator *iterator, thread_workspace *workspace, int64_t first,
                         int64_t end) {
    while (first < end) {
        int64_t count = fd_min(CHUNK_ELEMENTS, end - first);
        count = fd_min(count, fd_count_segment_bits_remaining(iterator->plan->offset + first));
        process_chunk(iterator, workspace, first, count);
        first += count;
    }
}

/* A software pipeline: while the kernel applies one chunk, it generates the blocks of the next. */
static void process_window_task(const job_iterator *iterator, thread_workspace *workspace,
                                int64_t first, int64_t end) {
    fd_block_list *list = workspace->source_state;
    uint64_t *mask_words = workspace->mask_buffer, *mask_out = iterator->job->mask_out;
    /* The first iteration has no chunk to apply, and the last has none to generate. */
    for (int64_t count = 0; first < end;) {
        int64_t next_first = first + count;
        int64_t next_count = fd_min(iterator->window.max_listed_elements, end - next_first);
        fd_generator generator = {0};
        if (next_count) {
            fd_list_blocks(list, &iterator->window, next_first, next_count);
            generator = fd_create_list_generator(list, &iterator->stream, 0);
        }
        int generated_block_count = generator.remaining_bit_count / FD_BLOCK_BITS;
        if (count) {
            fd_run run = {.mask_words = mask_words, .lookahead = &generator};
            if (mask_out) run.mask_out = mask_words;
            write_chunk(iterator, workspace, &run, first, count);
            /* Copy exact words, as the words after them may belong to another thread. */
            if (mask_out)
                memcpy(mask_out + first / FD_WORD_BITS, mask_words,
                       fd_ceil_div(count, FD_WORD_BITS) * sizeof *mask_out);
        }
        if (next_count) {
            iterator->backend->generate(&generator, INT64_MAX);
            while (generated_block_count < list->block_count) {
                generator =
                    fd_create_list_generator(list, &iterator->stream, generated_block_count);
                generated_block_count += generator.remaining_bit_count / FD_BLOCK_BITS;
                iterator->backend->generate(&generator, INT64_MAX);
            }
            iterator->backend->concatenate_ranges(list->words, list->ranges, list->range_count,
                                                  mask_words);
        }
        first = next_first;
        count = next_count;
    }
}

/* Each thread starts with the task that has its own index, and then claims unassigned tasks. */
static void run_threads(int64_t first_thread, int64_t end_thread, void *context) {
    job_iterator *iterator = context;
    char *memory = iterator->workspaces + first_thread * iterator->workspace_bytes;
    thread_workspace workspace;
    workspace.mask_buffer = (uint64_t *)memory;
    memory += iterator->mask_buffer_bytes;
    workspace.source_state = memory;
    memory += iterator->source_state_bytes;
    for (int a = 0; a < FD_ARRAY_COUNT; a++) {
        workspace.staging[a] = (fd_staging_buffer){memory, 0};
        if (iterator->operands[a].data) memory += iterator->staging_bytes;
    }
    for (int64_t thread = first_thread; thread < end_thread; thread++) {
        for (int64_t first = thread * iterator->task_size; first < iterator->size;) {
            int64_t end = fd_min(iterator->size, first + iterator->task_size);
            if (iterator->plan->source == FD_SOURCE_WINDOW)
                process_window_task(iterator, &workspace, first, end);
            else
                process_task(iterator, &workspace, first, end);
            first = end < iterator->size ? iterator->next_task++ * iterator->task_size : end;
        }
    }
}

fd_threads fd_select_job_threads(const fd_job *job) {
    int64_t bytes_per_element = job->arrays[FD_PROBABILITIES].data ? PROBABILITY_COST_BYTES
                                : job->arrays[FD_OUT].data         ? fd_get_itemsize(job->dtype)
                                                                   : 1;
    return fd_limit_threads(job->threads, fd_count_elements(&job->shape), bytes_per_element);
}

static int64_t get_array_itemsize(const fd_job *job, int array_index) {
    if (array_index == FD_BYTE_MASK) return 1;
    return fd_get_itemsize(array_index == FD_PROBABILITIES ? job->probability_dtype : job->dtype);
}

/* Returns the `bias_period` for a broadcast bias, or 0 if the bias must be read run by run. */
static int64_t choose_bias_period(const fd_operand *bias) {
    int64_t period = fd_get_period(&bias->layout);
    if (!period || period > MAX_BIAS_PERIOD_ELEMENTS) return 0;
    bool is_long = period * bias->itemsize > FD_MAX_STAGED_RUN_BYTES;
    if (is_long && bias->layout.size < LONG_BIAS_MIN_REPEATS * period) return 0;
    return fd_round_up(FD_WORD_BITS, period);
}

/* Sets the operands, and the sizes that depend on whether they are contiguous. */
static void init_operands(job_iterator *iterator) {
    const fd_job *job = iterator->job;
    bool stages_any = false, stages_data = false;
    int operand_count = 0;
    iterator->bias_period = 0;
    for (int a = 0; a < FD_ARRAY_COUNT; a++) {
        fd_operand *operand = &iterator->operands[a];
        operand->data = NULL;
        if (!job->arrays[a].data) continue;
        fd_init_operand(operand, &job->arrays[a], get_array_itemsize(job, a), &job->shape,
                        iterator->plan->axis_order);
        operand_count++;
        if (a == FD_BIAS) iterator->bias_period = choose_bias_period(operand);
        if (a == FD_BIAS && iterator->bias_period) continue;
        if (operand->byte_swapped || !fd_is_contiguous(&operand->layout, operand->itemsize)) {
            stages_any = true;
            stages_data |= a < FD_DATA_ARRAY_COUNT;
        }
    }
    iterator->max_run_length =
        stages_data ? FD_MAX_STAGED_RUN_BYTES / fd_get_itemsize(job->dtype) : CHUNK_ELEMENTS;
    /* Even a contiguous array stages its last few elements. */
    fd_dtype widest_dtype = job->arrays[FD_PROBABILITIES].data ? FD_FLOAT64 : job->dtype;
    iterator->staging_bytes =
        stages_any ? FD_STAGING_BYTES : FD_WORD_BITS * fd_get_itemsize(widest_dtype);
    iterator->workspace_bytes = operand_count * iterator->staging_bytes;
}

/* Sets the stream and the window, and adds the buffers of the mask source to the workspace. */
static void init_mask_source(job_iterator *iterator) {
    const fd_job *job = iterator->job;
    const fd_mask_source source = iterator->plan->source;
    if (source == FD_SOURCE_STREAM || source == FD_SOURCE_WINDOW)
        fd_init_stream(&iterator->stream, job->mask.key, job->mask.p);
    iterator->source_state_bytes = 0;
    if (source == FD_SOURCE_WINDOW || source == FD_SOURCE_PROBABILITIES) {
        fd_init_window(&iterator->window, &job->shape, &job->mask, iterator->plan->axis_order);
        iterator->source_state_bytes =
            source == FD_SOURCE_WINDOW ? sizeof(fd_block_list) : sizeof(fd_probability_workspace);
    }
    iterator->mask_buffer_bytes = 0;
    if (source == FD_SOURCE_WINDOW || (source != FD_SOURCE_STORED && !job->mask_out)) {
        int64_t bit_count = fd_min(iterator->size, CHUNK_ELEMENTS) + FD_BLOCK_BITS;
        iterator->mask_buffer_bytes =
            fd_round_up(fd_count_mask_words(bit_count) * sizeof(uint64_t), FD_CACHE_LINE_BYTES);
    }
    iterator->workspace_bytes += iterator->mask_buffer_bytes + iterator->source_state_bytes;
}

/* Copies the period of the bias and the 64 elements after it, with zeros past the job's size. */
static void copy_periodic_bias(job_iterator *iterator) {
    const fd_operand *bias = &iterator->operands[FD_BIAS];
    int64_t padded_count = iterator->bias_period + FD_WORD_BITS;
    int64_t count = fd_min(padded_count, iterator->size);
    fd_copy_elements(bias, 0, count, iterator->periodic_bias);
    memset(iterator->periodic_bias + count * bias->itemsize, 0,
           (padded_count - count) * bias->itemsize);
}

fd_status fd_iterate(const fd_job *job, const fd_iteration_plan *plan) {
    job_iterator iterator; /* Not zeroed: it is large, and small jobs use little of it. */
    iterator.job = job;
    iterator.plan = plan;
    iterator.backend = fd_get_current_backend();
    iterator.size = fd_count_elements(&job->shape);
    init_operands(&iterator);
    init_mask_source(&iterator);

    fd_threads threads = fd_select_job_threads(job);
    iterator.task_size = iterator.size;
    if (threads.count > 1) {
        int64_t task_count = threads.count * (threads.parallel_for ? 1 : TASKS_PER_POOL_THREAD);
        /* Use whole tiles, so that no two threads write the same word of `mask_out`. */
        iterator.task_size = fd_round_up(fd_ceil_div(iterator.size, task_count), FD_MAX_TILE_BITS);
    }
    atomic_init(&iterator.next_task, threads.count);

    int64_t total_workspace_bytes = threads.count * iterator.workspace_bytes, bias_bytes = 0;
    if (iterator.bias_period)
        bias_bytes = (iterator.bias_period + 2 * FD_WORD_BITS) * fd_get_itemsize(job->dtype);
    char *allocation = malloc(FD_CACHE_LINE_BYTES + total_workspace_bytes + bias_bytes);
    if (!allocation) return FD_OUT_OF_MEMORY;
    iterator.workspaces = fd_align_to_cache_line(allocation);
    if (iterator.bias_period) {
        /* Give the copy the alignment of the output, so that its loads are aligned too. */
        uintptr_t misalignment = (uintptr_t)job->arrays[FD_OUT].data % FD_CACHE_LINE_BYTES;
        iterator.periodic_bias = iterator.workspaces + total_workspace_bytes + misalignment;
        copy_periodic_bias(&iterator);
    }
    fd_status status = fd_run_parallel(threads, run_threads, &iterator);
    free(allocation);
    return status;
}
