// The tables of a launch, and how its blocks are dealt out to threads. The macros that name the tables' columns
// come from launcher.py, which takes them from backend/tables.py.

enum { OD_DOMAIN_NAMES, OD_DOMAINS };
enum { OD_NUMBER_NAMES };
enum { OD_SLOT_NAMES };
enum { OD_SPAN = OD_CODE_BLOCK };  // elements in flight at once, and under one scale of an 8-bit state
enum { OD_ELEMENTS_PER_THREAD = 16384 };  // less is not worth waking a thread for

typedef struct {
    int64_t OD_SIZE_FIELDS;
    int64_t first, stop, skips_small;  // the members that a stage is run for
    od_parallel_for parallel;
    char *const *pointers;
    const int64_t *geometry;
    const double *numbers;
    double *slots;
    real *scratch;
    double *partials;
    const int32_t *owners[OD_DOMAINS];
    int64_t elements[OD_DOMAINS];
} od_launch;

typedef struct {
    int64_t OD_TILING_FIELDS;
} od_tiling;

typedef struct {
    int64_t OD_HEADING_FIELDS;
    od_tiling tilings[OD_DOMAINS];
    int64_t scratch[];
} od_geometry;

// One parameter of the bucket.
typedef struct {
    const od_launch *launch;
    int64_t position;
    const od_geometry *geometry;
    const double *numbers;
    double *slots;
} od_member;

// One block: rows `first_row` to `stop_row`, counted through all of the member's matrices.
typedef struct {
    int64_t index, lead, first_row, stop_row, cols, numel;
    double *partials;
} od_tile;

// Up to OD_SPAN neighbours in a row: `at` counts from the member's start.
typedef struct {
    int64_t at, row, col, cols;
    int count;
} od_span;

OD_INLINE od_member od_member_at(const od_launch *launch, const int64_t position) {
    const od_geometry *geometry = (const od_geometry *)(launch->geometry + position * launch->geometry_width);
    const double *numbers = launch->numbers + geometry->first_number;
    return (od_member){launch, position, geometry, numbers, launch->slots + position * launch->slot_count};
}

OD_INLINE char *od_pointer(const od_member member, const int column) {
    return member.launch->pointers[column * member.launch->count + member.position];
}

OD_INLINE double *od_scalar(const od_member member, const int column) { return (double *)od_pointer(member, column); }

OD_INLINE void od_count_step(const od_member member) { *od_scalar(member, OD_STEP_COLUMN) += 1; }

OD_INLINE real *od_scratch(const od_member member, const int index) {
    return member.launch->scratch + member.geometry->scratch[index];
}

OD_INLINE int64_t od_least(const int64_t a, const int64_t b) { return a < b ? a : b; }

OD_INLINE od_span od_span_at(const od_tile tile, const int64_t row, const int64_t col) {
    const int64_t at = row * tile.cols + col;
    const int64_t count = od_least(OD_SPAN, od_least(tile.cols - col, tile.numel - at));
    return (od_span){at, row, col, tile.cols, (int)count};
}

#define OD_EACH_ROW(row, tile) for (int64_t row = tile.first_row; row < tile.stop_row; row++)
#define OD_EACH_SPAN(span, tile, row) \
    for (od_span span = od_span_at(tile, row, 0); span.count > 0; span = od_span_at(tile, row, span.col + OD_SPAN))

// The runtime has checked that no two tensors overlap.
#ifdef __clang__
#define OD_EACH(i, count) _Pragma("clang loop vectorize(assume_safety)") for (int i = 0; i < (count); i++)
#else
#define OD_EACH(i, count) _Pragma("GCC ivdep") for (int i = 0; i < (count); i++)
#endif
#define OD_EACH_ELEMENT(i, span) OD_EACH(i, span.count)

OD_INLINE int od_is_small(const od_member member) { return member.geometry->tilings[OD_ELEMENTS].numel <= OD_SMALL; }

OD_INLINE int od_is_flat(const od_member member) { return member.geometry->tilings[OD_ELEMENTS].span_cols == 0; }

OD_INLINE int od_is_skipped(const od_member member) { return member.launch->skips_small && od_is_small(member); }

OD_INLINE void od_run_scalars(const od_launch *launch, void (*program)(od_member)) {
    for (int64_t position = launch->first; position < launch->stop; position++) {
        const od_member member = od_member_at(launch, position);
        if (!od_is_skipped(member)) program(member);
    }
}

OD_INLINE int64_t od_threads_for(const od_launch *launch, const int64_t elements) {
    return od_least(launch->threads, 1 + elements / OD_ELEMENTS_PER_THREAD / 2);
}

// How many items a thread takes at once. Long runs suit the prefetcher, and many of them even out the threads.
OD_INLINE int64_t od_share_of(const int64_t items, const int64_t threads) {
    return 1 + od_least(items / (threads * 32), 63);
}

typedef struct {
    const od_launch *launch;
    int domain;
    void (*sweep)(od_member, od_tile);
    int64_t share, next, stop;
} od_queue;

static void od_sweep_blocks(const od_queue *queue, const int64_t first, const int64_t stop) {
    const od_launch *launch = queue->launch;
    for (int64_t block = first; block < stop; block++) {
        const od_member member = od_member_at(launch, launch->owners[queue->domain][block]);
        if (od_is_skipped(member)) continue;
        const od_tiling *tiling = &member.geometry->tilings[queue->domain];
        // The block of a vector's short last row comes out as the first of one more matrix, and ends at `numel`.
        const int64_t per_matrix = (tiling->rows + tiling->tile_rows - 1) / tiling->tile_rows;
        const int64_t index = block - tiling->first_block;
        const int64_t lead = index / per_matrix, row = index % per_matrix * tiling->tile_rows;
        const int64_t first_row = lead * tiling->rows + row, rows = od_least(tiling->tile_rows, tiling->rows - row);
        double *partials = launch->partials + block * launch->partials_width;
        const od_tile tile = {index, lead, first_row, first_row + rows, tiling->cols, tiling->numel, partials};
        queue->sweep(member, tile);
    }
}

static void od_work(void *argument) {
    od_queue *queue = argument;
    for (int64_t first; (first = __atomic_fetch_add(&queue->next, queue->share, __ATOMIC_RELAXED)) < queue->stop;) {
        od_sweep_blocks(queue, first, od_least(first + queue->share, queue->stop));
    }
}

OD_SHARED void od_run_sweep(
    const od_launch *launch, const int domain, void (*sweep)(od_member, od_tile), void (*combine)(od_member, int)) {
    const od_tiling *last = &od_member_at(launch, launch->stop - 1).geometry->tilings[domain];
    const int64_t first = od_member_at(launch, launch->first).geometry->tilings[domain].first_block;
    const int64_t threads = od_threads_for(launch, launch->elements[domain]);
    od_queue queue = {launch, domain, sweep, 0, first, last->first_block + last->blocks};
    if (threads > 1) {
        queue.share = od_share_of(queue.stop - first, threads);
        od_share(launch->parallel, threads, od_work, &queue);
    } else {
        od_sweep_blocks(&queue, first, queue.stop);
    }
    for (int64_t position = launch->first; combine && position < launch->stop; position++) {
        const od_member member = od_member_at(launch, position);
        if (!od_is_skipped(member)) combine(member, domain);
    }
}
