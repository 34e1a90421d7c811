/* Threads, CPU affinity and feature detection for each operating system. Include it first. */
#ifndef FD_PLATFORM_H
#define FD_PLATFORM_H

#ifdef __linux__
#define _GNU_SOURCE
#endif
#include <stdbool.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

typedef SRWLOCK fd_mutex;
typedef CONDITION_VARIABLE fd_condition;
typedef HANDLE fd_thread;
#define FD_MUTEX_INITIALIZER SRWLOCK_INIT
#define FD_CONDITION_INITIALIZER CONDITION_VARIABLE_INIT

static inline void fd_lock(fd_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void fd_unlock(fd_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static inline void fd_wake_one(fd_condition *condition) { WakeConditionVariable(condition); }
static inline void fd_wake_all(fd_condition *condition) { WakeAllConditionVariable(condition); }
static inline void fd_wait(fd_condition *condition, fd_mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}

typedef unsigned fd_thread_result;

static inline bool fd_start_thread(fd_thread *thread, fd_thread_result (*function)(void *)) {
    return (*thread = (HANDLE)_beginthreadex(NULL, 0, function, NULL, 0, NULL));
}
static inline void fd_join_thread(fd_thread thread) { WaitForSingleObject(thread, INFINITE); }
static inline void fd_register_fork_handlers(void before(void), void in_parent(void),
                                             void in_child(void)) {
    (void)before, (void)in_parent, (void)in_child;
}

#else
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

typedef pthread_mutex_t fd_mutex;
typedef pthread_cond_t fd_condition;
typedef pthread_t fd_thread;
#define FD_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER
#define FD_CONDITION_INITIALIZER PTHREAD_COND_INITIALIZER

static inline void fd_lock(fd_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void fd_unlock(fd_mutex *mutex) { pthread_mutex_unlock(mutex); }
static inline void fd_wake_one(fd_condition *condition) { pthread_cond_signal(condition); }
static inline void fd_wake_all(fd_condition *condition) { pthread_cond_broadcast(condition); }
static inline void fd_wait(fd_condition *condition, fd_mutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

typedef void *fd_thread_result;

static inline bool fd_start_thread(fd_thread *thread, fd_thread_result (*function)(void *)) {
    /* The new thread inherits this signal mask, so it never receives the program's signals. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    bool started = !pthread_create(thread, NULL, function, NULL);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started;
}
static inline void fd_join_thread(fd_thread thread) { pthread_join(thread, NULL); }
static inline void fd_register_fork_handlers(void before(void), void in_parent(void),
                                             void in_child(void)) {
    pthread_atfork(before, in_parent, in_child);
}
#endif

#ifdef __linux__
#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>

/* Sets `cpus` to the union of this thread's affinity and OpenMP's places, or returns false. Under
   OMP_PROC_BIND, loading an OpenMP library pins the thread to one core, and only that library still
   records the original affinity of the process. */
static inline bool fd_get_usable_cpus(cpu_set_t *cpus) {
    if (sched_getaffinity(0, sizeof *cpus, cpus)) return false;
    /* A query initializes OpenMP, so skip it unless OpenMP may have pinned this thread. */
    bool openmp_binds_threads =
        getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY");
    if (!openmp_binds_threads || CPU_COUNT(cpus) >= sysconf(_SC_NPROCESSORS_ONLN)) return true;
    int (*count_places)(void) = dlsym(RTLD_DEFAULT, "omp_get_num_places");
    int (*count_cpus)(int) = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
    void (*list_cpus)(int, int *) = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
    for (int place = list_cpus ? count_places() : 0; place--;) {
        int place_cpus[CPU_SETSIZE], count = count_cpus(place);
        if (count > CPU_SETSIZE) return false;
        list_cpus(place, place_cpus);
        while (count--) CPU_SET(place_cpus[count], cpus);
    }
    return true;
}

static inline int fd_count_cpus(void) {
    cpu_set_t cpus;
    return fd_get_usable_cpus(&cpus) ? CPU_COUNT(&cpus) : sysconf(_SC_NPROCESSORS_ONLN);
}

/* Allows `thread` on every usable CPU. It inherited the affinity of its creator. */
static inline void fd_reset_affinity(fd_thread thread) {
    cpu_set_t cpus;
    if (fd_get_usable_cpus(&cpus)) pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

#else
static inline void fd_reset_affinity(fd_thread thread) { (void)thread; }
#ifdef _WIN32
static inline int fd_count_cpus(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }
#else
static inline int fd_count_cpus(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static inline bool fd_arm_has_aes(void) { return getauxval(AT_HWCAP) & HWCAP_AES; }
#elif defined(__aarch64__) && defined(__APPLE__)
static inline bool fd_arm_has_aes(void) { return true; }
#else
static inline bool fd_arm_has_aes(void) { return false; }
#endif

#endif
