// A sweep's view of one tensor: `real`s in place where it is stored so, and otherwise in a buffer in the L1 cache.

typedef struct {
    int format;
    char *data, *extra;
    uint32_t counter;  // of the generator for stochastic rounding, at the member's first element
    real *buffer;
} od_tensor;

#define OD_TYPE(format) ((format) == OD_ABSENT ? OD_ABSENT : (format) & 15)
#define OD_ROUNDING(format) ((format) >> 4)
#define OD_REAL (OD_DOUBLE ? OD_F64 : OD_F32)

#define OD_TENSOR(name, column, format) \
    real name##_buffer[OD_SPAN] OD_ALIGNED; \
    const od_tensor name = {format, od_pointer(member, column), od_pointer(member, column + 1), \
                            OD_ROUNDING(format) == OD_STOCHASTIC ? od_first_counter(member, column) : 0, name##_buffer}

OD_INLINE uint32_t od_first_counter(const od_member member, const int column) {
    const uint32_t step = (uint32_t)(int64_t)*od_scalar(member, OD_STEP_COLUMN);
    const uint32_t key = od_mix(od_mix((uint32_t)member.geometry->identity + step * 0x85EBCA6Bu) + column);
    return key + (uint32_t)member.geometry->first_element * OD_GOLDEN;
}

OD_INLINE void od_load_floats(const od_tensor tensor, const od_span span, float *out) {
    const int type = OD_TYPE(tensor.format), count = span.count;
    const uint16_t *halves = (const uint16_t *)tensor.data + span.at;
    if (type >= OD_SIGNED8) {
        od_decode(type, out, (const int8_t *)tensor.data + span.at, ((const float *)tensor.extra)[span.block], count);
    } else if (OD_ROUNDING(tensor.format) == OD_KAHAN) {
        const int16_t *remainders = (const int16_t *)tensor.extra + span.at;
        (type == OD_BF16 ? od_load_bf16_with_remainder : od_load_f16_with_remainder)(out, halves, remainders, count);
    } else if (type == OD_BF16) {
        od_load_bf16(out, halves, count);
    } else {
        od_load_f16(out, halves, count);
    }
}

OD_INLINE void od_store_floats(const od_tensor tensor, const od_span span, float *in) {
    const int type = OD_TYPE(tensor.format), rounding = OD_ROUNDING(tensor.format), count = span.count;
    const uint32_t counter = tensor.counter + (uint32_t)span.at * OD_GOLDEN;
    uint16_t *halves = (uint16_t *)tensor.data + span.at;
    if (type >= OD_SIGNED8) {
        ((float *)tensor.extra)[span.block] = od_encode(type, (int8_t *)tensor.data + span.at, in, count, counter);
    } else if (rounding == OD_KAHAN) {
        int16_t *remainders = (int16_t *)tensor.extra + span.at;
        (type == OD_BF16 ? od_store_bf16_with_remainder : od_store_f16_with_remainder)(halves, remainders, in, count);
    } else if (rounding == OD_STOCHASTIC) {
        (type == OD_BF16 ? od_store_bf16_at_random : od_store_f16_at_random)(halves, in, count, counter);
    } else if (type == OD_BF16) {
        od_store_bf16(halves, in, count);
    } else {
        od_store_f16(halves, in, count);
    }
}

OD_INLINE real *od_open(const od_tensor tensor, const od_span span, const int is_read) {
    const int type = OD_TYPE(tensor.format);
    if (type == OD_REAL) return (real *)tensor.data + span.at;
    if (type == OD_ABSENT || !is_read) return tensor.buffer;
    if (type == OD_F64) {
        OD_EACH_ELEMENT(i, span) tensor.buffer[i] = ((const double *)tensor.data)[span.at + i];
    } else if (type == OD_F32) {
        OD_EACH_ELEMENT(i, span) tensor.buffer[i] = ((const float *)tensor.data)[span.at + i];
    } else if (OD_DOUBLE) {
        float narrow[OD_SPAN] OD_ALIGNED;
        od_load_floats(tensor, span, narrow);
        OD_EACH_ELEMENT(i, span) tensor.buffer[i] = narrow[i];
    } else {
        od_load_floats(tensor, span, (float *)tensor.buffer);
    }
    return tensor.buffer;
}

OD_INLINE void od_close(const od_tensor tensor, const od_span span) {
    const int type = OD_TYPE(tensor.format);
    if (type == OD_REAL || type == OD_ABSENT) return;
    if (type == OD_F64) {
        OD_EACH_ELEMENT(i, span) ((double *)tensor.data)[span.at + i] = tensor.buffer[i];
    } else if (type == OD_F32) {
        OD_EACH_ELEMENT(i, span) ((float *)tensor.data)[span.at + i] = tensor.buffer[i];
    } else if (OD_DOUBLE) {
        float narrow[OD_SPAN] OD_ALIGNED;
        OD_EACH_ELEMENT(i, span) narrow[i] = tensor.buffer[i];
        od_store_floats(tensor, span, narrow);
    } else {
        od_store_floats(tensor, span, (float *)tensor.buffer);
    }
}
