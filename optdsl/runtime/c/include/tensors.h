// A sweep's loads and stores. `od_get` and `od_put` convert within the rule's loop, where that overlaps its divisions
// and its waits for memory. fp16 and 8-bit codes go a span at a time, through a buffer in the L1 cache.

typedef struct {
    int type, rounding;
    char *data, *extra;
    uint32_t counter, flips;  // see `od_random`
    float *buffer;
    uint32_t *noise;
} od_tensor;

#define OD_TYPE(format) ((format) == OD_ABSENT ? OD_ABSENT : (format) & 15)
#define OD_ROUNDING(format) ((format) >> 4)

#define OD_TENSOR(name, column, format)                                                          \
    float name##_buffer[OD_SPAN] OD_ALIGNED;                                                     \
    uint32_t name##_noise[OD_SPAN] OD_ALIGNED;                                                   \
    const od_tensor name = od_tensor_at(member, column, format, name##_buffer, name##_noise)

OD_INLINE od_tensor od_tensor_at(
    const od_member member, const int column, const int format, float *buffer, uint32_t *noise) {
    od_tensor tensor = {
        OD_TYPE(format), OD_ROUNDING(format), od_pointer(member, column), od_pointer(member, column + 1), 0, 0, buffer, noise};
    if (tensor.rounding == OD_STOCHASTIC) {
        const uint32_t step = (uint32_t)(int64_t)*od_scalar(member, OD_STEP_COLUMN);
        const uint32_t key = od_mix((uint32_t)member.geometry->identity + step * 0x85EBCA6Bu);
        tensor.counter = od_mix(key) + (uint32_t)member.geometry->first_element * OD_GOLDEN;
        tensor.flips = od_mix(key + (column + 1) * OD_GOLDEN);
    }
    return tensor;
}

// The hash is the same for all of a member's tensors, so the compiler computes it once. Each flips its bits in a way
// of its own that changes with every step.
OD_INLINE uint32_t od_random(const od_tensor tensor, const od_span span, const int i, const int bits) {
    const uint32_t hash = od_mix(tensor.counter + ((uint32_t)span.at + i) * OD_GOLDEN);
    return hash >> (32 - bits) ^ tensor.flips >> (32 - bits);
}

#define OD_STORED(type, pointer, span) ((type *)(pointer) + span.at)

// Asks for the span after next. AMD's Zen 3, which has no AVX-512, streams full-width tensors faster by itself.
OD_INLINE void od_prefetch(const char *data, const od_span span, const int width) {
#ifndef __AVX512F__
    if (width >= 4) return;
#endif
    const char *const start = data + (span.at + 2 * OD_SPAN) * width;
    if (span.count == OD_SPAN) {
        // Full-width tensors go only as far as the L2 cache, which keeps more requests in flight.
        for (int offset = 0; offset < OD_SPAN * width; offset += 64) {
            width >= 4 ? __builtin_prefetch(start + offset, 0, 1) : __builtin_prefetch(start + offset);
        }
    }
}

OD_INLINE void od_open(const od_tensor tensor, const od_span span, const int is_read) {
    const int type = tensor.type;
    if (type == OD_ABSENT) return;
    od_prefetch(tensor.data, span, type == OD_F64 ? 8 : type == OD_F32 ? 4 : type < OD_SIGNED8 ? 2 : 1);
    if (tensor.rounding == OD_KAHAN) od_prefetch(tensor.extra, span, 2);
    if (is_read && type == OD_F16) od_load_f16(tensor.buffer, OD_STORED(uint16_t, tensor.data, span), span.count);
    if (is_read && type >= OD_SIGNED8) {
        const float scale = ((const float *)tensor.extra)[span.block];
        od_decode(type, tensor.buffer, OD_STORED(int8_t, tensor.data, span), scale, span.count);
    }
}

OD_INLINE real od_get(const od_tensor tensor, const od_span span, const int i) {
    if (tensor.type == OD_F64) return OD_STORED(double, tensor.data, span)[i];
    if (tensor.type == OD_F32) return OD_STORED(float, tensor.data, span)[i];
    const float x = tensor.type == OD_BF16 ? od_from_bf16(OD_STORED(uint16_t, tensor.data, span)[i]) : tensor.buffer[i];
    if (tensor.rounding != OD_KAHAN) return x;
    const int remainder = OD_STORED(int16_t, tensor.extra, span)[i];
    return tensor.type == OD_BF16 ? od_bf16_with_remainder(x, remainder) : od_f16_with_remainder(x, remainder);
}

OD_INLINE void od_put_bf16(const od_tensor tensor, const od_span span, const int i, const float x) {
    const uint32_t increment = tensor.rounding == OD_STOCHASTIC ? od_random(tensor, span, i, 16)
                               : tensor.rounding == OD_KAHAN    ? 0x8000
                                                                : 0x7FFF + (od_bits(x) >> 16 & 1);
    const uint32_t rounded = od_bits(od_or_nan_float(od_float(od_bits(x) + increment), x));
    OD_STORED(uint16_t, tensor.data, span)[i] = rounded >> 16;
    if (tensor.rounding == OD_KAHAN) OD_STORED(int16_t, tensor.extra, span)[i] = od_bf16_remainder(x, rounded);
}

OD_INLINE void od_put(const od_tensor tensor, const od_span span, const int i, const real x) {
    if (tensor.type == OD_F64) {
        OD_STORED(double, tensor.data, span)[i] = x;
    } else if (tensor.type == OD_F32) {
        OD_STORED(float, tensor.data, span)[i] = x;
    } else if (tensor.type == OD_BF16) {
        od_put_bf16(tensor, span, i, x);
    } else if (tensor.type == OD_F16 && tensor.rounding == OD_STOCHASTIC) {
        tensor.buffer[i] = od_f16_at_random(x, od_random(tensor, span, i, 13));
    } else {
        tensor.buffer[i] = x;
        if (tensor.type >= OD_SIGNED8) tensor.noise[i] = od_random(tensor, span, i, OD_DROPPED(tensor.type));
    }
}

OD_INLINE void od_close(const od_tensor tensor, const od_span span) {
    if (tensor.type >= OD_SIGNED8) {
        int8_t *const codes = OD_STORED(int8_t, tensor.data, span);
        ((float *)tensor.extra)[span.block] = od_encode(tensor.type, codes, tensor.buffer, tensor.noise, span.count);
    } else if (tensor.type == OD_F16) {
        uint16_t *const halves = OD_STORED(uint16_t, tensor.data, span);
        od_store_f16(halves, tensor.buffer, span.count);
        if (tensor.rounding == OD_KAHAN) {
            od_store_f16_remainders(OD_STORED(int16_t, tensor.extra, span), halves, tensor.buffer, span.count);
        }
    }
}
