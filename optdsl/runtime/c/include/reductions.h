// Reductions in a fixed order: lanes within a block, then blocks in float64. No thread count changes a bit.

enum { OD_SUM, OD_AMAX };
enum { OD_LANES = 32 };

typedef struct {
    real lane[OD_LANES];
} od_lanes;

#define OD_NEUTRAL(how) ((how) == OD_SUM ? 0 : -INFINITY)
#define OD_REDUCE(how, a, b) ((how) == OD_SUM ? (a) + (b) : od_maximum(a, b))

OD_INLINE od_lanes od_start(const int how) {
    od_lanes lanes;
    OD_EACH(lane, OD_LANES) lanes.lane[lane] = OD_NEUTRAL(how);
    return lanes;
}

// Left to itself the compiler unrolls the lanes and then fails to see them as vectors.
#define OD_EACH_LANE(lane) _Pragma("GCC unroll 4") for (int lane = 0; lane < OD_LANES; lane++)

#define OD_DEFINE_ADD(name, step)                                                                \
    OD_SHARED void name(od_lanes *restrict lanes, const real *restrict terms, const int count) { \
        od_lanes held = *lanes;                                                                  \
        const real *const stop = terms + count / OD_LANES * OD_LANES;                            \
        for (; terms < stop; terms += OD_LANES) {                                                \
            OD_EACH_LANE(i) held.lane[i] = step(held.lane[i], terms[i]);                         \
        }                                                                                        \
        *lanes = held;                                                                           \
        for (int i = 0; i < count % OD_LANES; i++) lanes->lane[i] = step(lanes->lane[i], terms[i]); \
    }

#define OD_PLUS(total, x) ((total) + (x))
OD_DEFINE_ADD(od_add_terms, OD_PLUS)
OD_DEFINE_ADD(od_add_largest, od_maximum)

OD_INLINE void od_add_to_lanes(const int how, od_lanes *lanes, const real *terms, const od_span span) {
    (how == OD_SUM ? od_add_terms : od_add_largest)(lanes, terms, span.count);
}

OD_INLINE double od_finish(const int how, const od_lanes *lanes) {
    double quarters[4] = {OD_NEUTRAL(how), OD_NEUTRAL(how), OD_NEUTRAL(how), OD_NEUTRAL(how)};
    for (int first = 0; first < OD_LANES; first += 4) {
        OD_EACH(i, 4) quarters[i] = OD_REDUCE(how, quarters[i], (double)lanes->lane[first + i]);
    }
    const double left = OD_REDUCE(how, quarters[0], quarters[1]), right = OD_REDUCE(how, quarters[2], quarters[3]);
    return OD_REDUCE(how, left, right);
}

// A reduction over the whole parameter keeps a running value for each place of a span. Adding to it inside the rule's
// loop costs nothing while that waits for memory, where a loop of its own after each span would.
OD_INLINE void od_start_places(const int how, real *places) { OD_EACH(i, OD_SPAN) places[i] = OD_NEUTRAL(how); }

OD_INLINE void od_add_to_place(const int how, real *place, const real term) { *place = OD_REDUCE(how, *place, term); }

OD_INLINE double od_finish_places(const int how, const real *places) {
    od_lanes lanes = od_start(how);
    od_add_to_lanes(how, &lanes, places, (od_span){.count = OD_SPAN});
    return od_finish(how, &lanes);
}

OD_INLINE double od_combine(const int how, const od_member member, const int domain, const int position) {
    const od_tiling *tiling = &member.geometry->tilings[domain];
    const int64_t width = member.launch->partials_width;
    const double *partials = member.launch->partials + tiling->first_block * width + position;
    double result = OD_NEUTRAL(how);
    for (int64_t block = 0; block < tiling->blocks; block++) result = OD_REDUCE(how, result, partials[block * width]);
    return result;
}

OD_INLINE void od_add_to_cols(
    const int how, real *by_tile, const real *terms, const od_tile tile, const int64_t row, const od_span span) {
    real *partials = by_tile + tile.index * tile.cols + span.col;
    if (row == tile.first_row) {
        memcpy(partials, terms, span.count * sizeof(real));
    } else {
        OD_EACH_ELEMENT(i, span) partials[i] = OD_REDUCE(how, partials[i], terms[i]);
    }
}

OD_INLINE void od_combine_cols(const int how, const od_member member, const int by_tile, const int result) {
    const od_tiling *tiling = &member.geometry->tilings[OD_ELEMENTS];
    for (int64_t lead = 0; lead < tiling->lead; lead++) {
        const int64_t tiles = tiling->blocks / tiling->lead;
        for (int64_t col = 0; col < tiling->cols; col += OD_SPAN) {
            const int count = (int)od_least(OD_SPAN, tiling->cols - col);
            double totals[OD_SPAN];
            OD_EACH(i, count) totals[i] = OD_NEUTRAL(how);
            for (int64_t tile = lead * tiles; tile < (lead + 1) * tiles; tile++) {
                const real *partials = od_scratch(member, by_tile) + tile * tiling->cols + col;
                OD_EACH(i, count) totals[i] = OD_REDUCE(how, totals[i], (double)partials[i]);
            }
            real *out = od_scratch(member, result) + lead * tiling->cols + col;
            OD_EACH(i, count) out[i] = totals[i];
        }
    }
}
