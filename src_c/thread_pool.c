/* A caller posts a parallel region, works on it too, and waits for the workers that joined it.
   Several callers may have regions at once. Workers are stopped before a fork. */
#include "platform.h"

#include <fenv.h>
#include <stdatomic.h>

#include "mask/bits.h"
#include "thread_pool.h"

enum {
    MAX_WORKERS = 1024,
    /* Waking a worker for less takes longer than it saves. Measured with bench/numpy_dropout.py. */
    MIN_BYTES_PER_POOL_THREAD = 4 << 20,
    /* PyTorch's own grain size, so that data stays in the cache of the core that produced it. */
    ELEMENTS_PER_EXTERNAL_THREAD = 32 * 1024,
};

/* The state of one call to fd_run_parallel, on the stack of the calling thread. */
typedef struct parallel_region {
    fd_task_function *function;
    void *context;
    int count;
    atomic_int next_index;
    fenv_t float_environment;
    int free_slot_count, active_worker_count;
    struct parallel_region *next;
} parallel_region;

static atomic_int num_threads = 1;

/* Serializes concurrent forks. */
static fd_mutex fork_lock = FD_MUTEX_INITIALIZER;

/* Guards all the variables below it. */
static fd_mutex pool_lock = FD_MUTEX_INITIALIZER;
static fd_condition region_posted = FD_CONDITION_INITIALIZER,
                    worker_finished = FD_CONDITION_INITIALIZER;
static parallel_region *active_regions;
static fd_thread workers[MAX_WORKERS];
static int worker_count;
static bool is_forking;

int fd_count_usable_cpus(void) { return fd_count_cpus(); }
int fd_get_num_threads(void) { return num_threads; }
void fd_set_num_threads(int count) { num_threads = count; }

static void run_unclaimed_indices(parallel_region *region) {
    for (int index; (index = region->next_index++) < region->count;)
        region->function(index, index + 1, region->context);
}

static fd_thread_result run_worker(void *unused) {
    (void)unused;
    fd_lock(&pool_lock);
    while (!is_forking) {
        parallel_region *region = active_regions;
        while (region && !region->free_slot_count) region = region->next;
        if (!region) {
            fd_wait(&region_posted, &pool_lock);
            continue;
        }
        region->free_slot_count--;
        region->active_worker_count++;
        fd_unlock(&pool_lock);
        fesetenv(&region->float_environment);
        run_unclaimed_indices(region);
        fd_lock(&pool_lock);
        if (!--region->active_worker_count) fd_wake_all(&worker_finished);
    }
    fd_unlock(&pool_lock);
    return 0;
}

/* Runs before a fork, and returns with both locks held. Forking with live threads is unsafe, and
   Python warns about it. */
static void stop_workers(void) {
    fd_lock(&fork_lock);
    fd_lock(&pool_lock);
    is_forking = true;
    fd_unlock(&pool_lock);
    fd_wake_all(&region_posted);
    for (int i = 0; i < worker_count; i++) fd_join_thread(workers[i]);
    fd_lock(&pool_lock);
    worker_count = 0;
}

static void resume_after_fork(void) {
    is_forking = false;
    fd_unlock(&pool_lock);
    fd_unlock(&fork_lock);
}

/* The threads that own the active regions do not exist in the child process. */
static void resume_in_child(void) {
    active_regions = NULL;
    region_posted = worker_finished = (fd_condition)FD_CONDITION_INITIALIZER;
    resume_after_fork();
}

void fd_init_thread_pool(void) {
    fd_register_fork_handlers(stop_workers, resume_after_fork, resume_in_child);
}

/* If a thread cannot be created, the calling threads run the remaining indices themselves. */
static void start_workers(int requested_count) {
    while (!is_forking && worker_count < requested_count && worker_count < MAX_WORKERS &&
           fd_start_thread(&workers[worker_count], run_worker))
        fd_reset_affinity(workers[worker_count++]);
}

static void run_in_pool(int count, fd_task_function *function, void *context) {
    parallel_region region = {
        .function = function, .context = context, .count = count, .free_slot_count = count - 1};
    fegetenv(&region.float_environment);

    fd_lock(&pool_lock);
    start_workers(region.free_slot_count);
    region.next = active_regions;
    active_regions = &region;
    fd_unlock(&pool_lock);
    for (int woken_count = 1; woken_count < count; woken_count++) fd_wake_one(&region_posted);

    run_unclaimed_indices(&region);

    fd_lock(&pool_lock);
    parallel_region **link = &active_regions;
    while (*link != &region) link = &(*link)->next;
    *link = region.next;
    while (region.active_worker_count) fd_wait(&worker_finished, &pool_lock);
    fd_unlock(&pool_lock);
}

fd_threads fd_limit_threads(fd_threads threads, int64_t size, int64_t bytes_per_element) {
    int64_t useful_count = threads.parallel_for
                               ? fd_ceil_div(size, ELEMENTS_PER_EXTERNAL_THREAD)
                               : size * bytes_per_element / MIN_BYTES_PER_POOL_THREAD;
    threads.count = fd_max(1, fd_min(threads.count, useful_count));
    return threads;
}

fd_status fd_run_parallel(fd_threads threads, fd_task_function *function, void *context) {
    if (threads.count == 1)
        function(0, 1, context);
    else if (!threads.parallel_for)
        run_in_pool(threads.count, function, context);
    else if (threads.parallel_for(0, threads.count, 1, function, context) != 0)
        return FD_PARALLEL_FOR_FAILED;
    return FD_OK;
}
