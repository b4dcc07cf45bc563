// What a generated kernel includes, and the two functions that the runtime calls.
#pragma once

#include <fenv.h>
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
#include "launch.h"
#include "widths.h"
#include "formats.h"
#include "tensors.h"
#include "draws.h"
#include "reductions.h"

static void od_stage(const od_launch *launch, int stage);

void od_run(const od_launch *launch, const int stage) { od_stage(launch, stage); }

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

void od_measure_gradients(const od_launch *launch) {
    if (OD_GRADIENT_FORMAT == OD_ABSENT) return;
    od_run_sweep(launch, OD_ELEMENTS, od_gradient_squares, od_gradient_squares_combine);
}
