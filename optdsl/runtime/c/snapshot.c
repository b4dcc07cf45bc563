// Compares a list of tensors with a snapshot of their metadata, through torch's C interface. See snapshot.py.

#include <stddef.h>
#include <string.h>

#include "threads.h"

// torch's functions take a pointer to an `at::Tensor`, and return 0 if they succeed.
typedef struct {
    void *(*list_item)(void *list, ptrdiff_t index);
    void *(*type_of)(void *object);
    void (*release)(void *object);
    int32_t (*dtype)(void *, int32_t *), (*device_type)(void *, int32_t *), (*device_index)(void *, int32_t *);
    int32_t (*layout)(void *, int32_t *), (*dim)(void *, int64_t *);
    int32_t (*sizes)(void *, int64_t **), (*strides)(void *, int64_t **), (*data)(void *, char **);
    int32_t (*storage_bytes)(void *, int64_t *), (*storage_offset)(void *, int64_t *);
    _Bool (*is_neg)(void *), (*is_conj)(void *);
    ptrdiff_t handle;  // how many bytes into a tensor's Python object its `at::Tensor` lies
} od_functions;

typedef struct {
    int32_t dtype, device_type, device_index, layout;
    int64_t dim;
} od_kind;

enum { OD_AHEAD = 5, OD_LINE = 64, OD_FIRST_PART = 2, OD_PARTS = 4 };

typedef struct {
    const void *type;
    int64_t item_bytes;
    od_kind kind;
    // Where torch's own object was when last seen, and those that its first words point to: the storage, autograd's
    // data and the version counter. These addresses are prefetched and never read, so a wrong one only costs time.
    const char *object, *parts[OD_PARTS];
    int64_t axes[];  // the sizes, then the strides
} od_row;

// After a forward and a backward pass none of these objects is in the CPU's caches.
static inline void od_prefetch_row(const od_row *row) {
    for (int line = 0; line < 4; line++) __builtin_prefetch(row->object + line * OD_LINE);
    for (int part = 0; part < OD_PARTS; part++) {
        if (row->parts[part]) __builtin_prefetch(row->parts[part]), __builtin_prefetch(row->parts[part] + OD_LINE);
    }
}

// FSDP and offloading free or shrink a tensor's storage, and keep its shape.
static int od_has_its_memory(const od_functions *call, void *handle, const od_row *row, const char *data) {
    int64_t last, bytes;
    if (call->storage_offset(handle, &last) || call->storage_bytes(handle, &bytes)) return 0;
    for (int axis = 0; axis < row->kind.dim; axis++) {
        if (row->axes[axis] == 0) return 1;
        last += (row->axes[axis] - 1) * row->axes[row->kind.dim + axis];
    }
    return data && (last + 1) * row->item_bytes <= bytes;
}

// With `is_taking` it writes the rest of the rows, and otherwise tells whether the tensors match them. Both give the
// addresses.
OD_EXPORT int od_look(const od_functions *call, const int64_t count, char *rows, const int64_t row_bytes,
                      char **addresses, void *tensors, const int is_taking) {
    for (int64_t index = 0; index < count; index++) {
        od_row *const row = (od_row *)(rows + index * row_bytes);
        if (index + OD_AHEAD < count) {
            const char *const later = call->list_item(tensors, index + OD_AHEAD);
            __builtin_prefetch(later), __builtin_prefetch(later + call->handle);
            od_prefetch_row((od_row *)((char *)row + OD_AHEAD * row_bytes));
        }
        char *const tensor = call->list_item(tensors, index);
        if (!tensor) return 0;
        void *const type = call->type_of(tensor), *const handle = tensor + call->handle;
        call->release(type);
        od_kind kind;
        // A sparse tensor has no strides, and torch would log an error if asked.
        if (type != row->type || call->layout(handle, &kind.layout)) return 0;
        if (!is_taking && kind.layout != row->kind.layout) return 0;
        if (call->dtype(handle, &kind.dtype) || call->dim(handle, &kind.dim)) return 0;
        if (call->device_type(handle, &kind.device_type) || call->device_index(handle, &kind.device_index)) return 0;
        int64_t *sizes, *strides;
        if (call->is_neg(handle) || call->is_conj(handle)) return 0;
        if (call->sizes(handle, &sizes) || call->strides(handle, &strides)) return 0;
        if (is_taking) {
            if ((int64_t)(sizeof(od_row) + 2 * kind.dim * sizeof(int64_t)) > row_bytes) return 0;
            row->kind = kind;
            for (int axis = 0; axis < kind.dim; axis++) {
                row->axes[axis] = sizes[axis], row->axes[kind.dim + axis] = strides[axis];
            }
        }
        const od_kind was = row->kind;
        if (kind.dtype != was.dtype || kind.dim != was.dim) return 0;
        if (kind.device_type != was.device_type || kind.device_index != was.device_index) return 0;
        for (int axis = 0; axis < kind.dim; axis++) {
            if (sizes[axis] != row->axes[axis] || strides[axis] != row->axes[kind.dim + axis]) return 0;
        }
        if (call->data(handle, &addresses[index]) || !od_has_its_memory(call, handle, row, addresses[index])) return 0;
        row->object = *(const char **)handle;
        memcpy(row->parts, row->object + OD_FIRST_PART * sizeof(void *), sizeof row->parts);
    }
    return 1;
}
