/* Worker threads that start on first use and are shared by all callers. */
#ifndef FD_THREAD_POOL_H
#define FD_THREAD_POOL_H

#include "fastdrop.h"

void fd_init_thread_pool(void);

/* Returns `threads`, limited to the number that speeds up a pass over `size` elements. */
fd_threads fd_limit_threads(fd_threads threads, int64_t size, int64_t bytes_per_element);

/* Calls `function` concurrently on ranges that partition the indices 0 to threads.count - 1. After
   a failure, any subset of those calls may have run. */
fd_status fd_run_parallel(fd_threads threads, fd_task_function *function, void *context);

#endif
