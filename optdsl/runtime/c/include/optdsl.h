// What a generated kernel includes, and the two functions that the runtime calls.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if OD_DOUBLE
typedef double real;
#else
typedef float real;
#endif

#define OD_INLINE static inline __attribute__((always_inline, unused))
#define OD_SHARED static __attribute__((noinline, unused))  // compiled once, however many tensors use it
#define OD_ALIGNED __attribute__((aligned(64)))

#include "arithmetic.h"
#include "threads.h"
#include "launch.h"
#include "widths.h"
#include "formats.h"
#include "codes.h"
#include "codes_x86.h"
#include "tensors.h"
#include "draws.h"
#include "reductions.h"

static void od_stage(const od_launch *launch, int stage);

typedef struct {
    const od_launch *launch;
    int first_stage, last_stage;
    int64_t share, next;
} od_member_queue;

// A small member is still in its thread's cache for each later stage, and its scalar programs run in parallel too.
static void od_work_on_small_members(void *argument) {
    od_member_queue *queue = argument;
    const od_launch *launch = queue->launch;
    od_launch alone = *launch;
    alone.threads = 1;
    for (int64_t first; (first = __atomic_fetch_add(&queue->next, queue->share, __ATOMIC_RELAXED)) < launch->count;) {
        for (alone.first = first; alone.first < od_least(first + queue->share, launch->count); alone.first++) {
            if (!od_is_small(od_member_at(launch, alone.first))) continue;
            alone.stop = alone.first + 1;
            for (int stage = queue->first_stage; stage <= queue->last_stage; stage++) od_stage(&alone, stage);
        }
    }
}

// Runs stages between which the host has nothing to do.
OD_EXPORT void od_run(const od_launch *launch, const int first_stage, const int last_stage) {
    const int64_t threads = od_threads_for(launch, launch->small_elements);
    od_member_queue queue = {launch, first_stage, last_stage, od_share_of(launch->count, threads), 0};
    od_share(launch->parallel, threads, od_work_on_small_members, &queue);
    if (launch->small_elements < launch->elements[OD_ELEMENTS]) {
        od_launch large = *launch;
        large.skips_small = 1;
        for (int stage = first_stage; stage <= last_stage; stage++) od_stage(&large, stage);
    }
}

static void od_gradient_squares(const od_member member, const od_tile tile) {
    OD_TENSOR(gradient, OD_GRADIENT_COLUMN, OD_GRADIENT_FORMAT);
    od_lanes lanes = od_start(OD_SUM);
    OD_EACH_ROW(row, tile) {
        OD_EACH_SPAN(span, tile, row) {
            real squares[OD_SPAN] OD_ALIGNED;
            od_open(gradient, span, 1);
            OD_EACH_ELEMENT(i, span) squares[i] = od_get(gradient, span, i) * od_get(gradient, span, i);
            od_add_to_lanes(OD_SUM, &lanes, squares, span);
        }
    }
    tile.partials[0] = od_finish(OD_SUM, &lanes);
}

static void od_gradient_squares_combine(const od_member member, const int domain) {
    member.slots[OD_GRADIENT_SQUARES] = od_combine(OD_SUM, member, domain, 0);
}

OD_EXPORT void od_measure_gradients(const od_launch *launch) {
    if (OD_GRADIENT_FORMAT == OD_ABSENT) return;
    od_run_sweep(launch, OD_ELEMENTS, od_gradient_squares, od_gradient_squares_combine);
}
