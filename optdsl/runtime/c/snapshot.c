// Compares a list of tensors with a snapshot of their layouts, through DLPack's C exchange interface. See snapshot.py.

#include <stddef.h>
#include <stdint.h>

typedef union {
    struct {
        uint8_t code, bits;
    };
    uint32_t whole;
} od_dtype;

typedef struct {  // DLTensor of DLPack 1
    char *data;
    int32_t device_type, device_id, ndim;
    od_dtype dtype;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} od_view;

typedef struct {
    int (*view)(void *tensor, od_view *out);
    void *(*list_item)(void *list, ptrdiff_t index);
    void *(*type_of)(void *object);
    void (*release)(void *object);
    // From torch's stable C interface. They take a pointer to an `at::Tensor`, which lies `handle` bytes into the object.
    int32_t (*storage_bytes)(void *handle, int64_t *out), (*storage_offset)(void *handle, int64_t *out);
    ptrdiff_t handle;
} od_functions;

typedef struct {
    const void *type;
    const char *neighbour;  // of the tensor's other fields when last seen. It is prefetched, and never read.
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    int64_t axes[];  // each one's size and stride
} od_row;

enum { OD_AHEAD = 8, OD_LINE = 64 };

// FSDP and offloading free or shrink a tensor's storage, and keep its shape.
static int od_has_its_memory(const od_functions *call, char *tensor, const od_view *view) {
    int64_t last, bytes;
    if (call->storage_offset(tensor + call->handle, &last) || call->storage_bytes(tensor + call->handle, &bytes)) return 0;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] == 0) return 1;
        last += (view->shape[axis] - 1) * view->strides[axis];
    }
    return view->data && (last + 1) * (view->dtype.bits / 8) <= bytes;
}

// With `is_taking` it writes the rows, and otherwise tells whether the tensors match them. Both give the addresses.
int od_look(const od_functions *call, void *tensors, const int64_t count, char *rows, const int64_t row_bytes,
            int64_t *addresses, const int is_taking) {
    for (int64_t index = 0; index < count; index++) {
        od_row *const row = (od_row *)(rows + index * row_bytes);
        // After a forward and a backward pass none of these objects is in the CPU's caches.
        if (index + OD_AHEAD < count) {
            const char *const neighbour = ((od_row *)((char *)row + OD_AHEAD * row_bytes))->neighbour;
            __builtin_prefetch(call->list_item(tensors, index + OD_AHEAD));
            for (int line = -1; line < 3; line++) __builtin_prefetch(neighbour + line * OD_LINE);
        }
        void *const tensor = call->list_item(tensors, index);
        if (!tensor) return 0;
        void *const type = call->type_of(tensor);
        call->release(type);
        od_view view;
        if ((!is_taking && type != row->type) || call->view(tensor, &view)) return 0;
        if (is_taking) {
            if ((int64_t)(sizeof(od_row) + 2 * view.ndim * sizeof(int64_t)) > row_bytes) return 0;
            *row = (od_row){type, NULL, view.device_type, view.device_id, view.ndim, view.dtype.whole};
            for (int axis = 0; axis < view.ndim; axis++) {
                row->axes[2 * axis] = view.shape[axis];
                row->axes[2 * axis + 1] = view.strides[axis];
            }
        }
        if (view.device_type != row->device_type || view.device_id != row->device_id) return 0;
        if (view.dtype.whole != row->dtype || view.ndim != row->ndim) return 0;
        for (int axis = 0; axis < view.ndim; axis++) {
            if (view.shape[axis] != row->axes[2 * axis] || view.strides[axis] != row->axes[2 * axis + 1]) return 0;
        }
        if (!od_has_its_memory(call, tensor, &view)) return 0;
        row->neighbour = (const char *)view.shape;
        addresses[index] = (int64_t)((uintptr_t)view.data + view.byte_offset);
    }
    return 1;
}
