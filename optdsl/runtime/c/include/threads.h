// Work on torch's own threads, whichever OpenMP runtime or pool it has. A second runtime would fight it for cores.
#pragma once

#include <fenv.h>
#include <stdint.h>

#ifdef _WIN32
#define OD_EXPORT __declspec(dllexport)
#else
#define OD_EXPORT __attribute__((visibility("default")))
#endif

// `torch_parallel_for`, of torch's stable C interface.
typedef int32_t (*od_parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);

typedef struct {
    void (*work)(void *);
    void *queue;
    fenv_t mode;  // the caller's
} od_job;

// Whether subnormal numbers are flushed is a setting of each thread (MXCSR on x86, FPCR on Arm, both in `fenv_t`), and
// torch sets only the caller's. The threads are torch's, so each gets its own mode back.
static void od_work_in_callers_mode(int64_t begin, int64_t end, void *argument) {
    const od_job *job = argument;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&job->mode);
    job->work(job->queue);
    fesetenv(&own);
}

// Up to `threads` threads each call `work`, which must go on until its queue is empty.
static void od_share(const od_parallel_for parallel, const int64_t threads, void (*work)(void *), void *queue) {
    if (threads > 1 && parallel) {
        od_job job = {.work = work, .queue = queue};
        fegetenv(&job.mode);
        if (parallel(0, threads, 1, od_work_in_callers_mode, &job) == 0) return;
    }
    work(queue);
}
