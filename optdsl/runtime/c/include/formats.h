// Storage formats: a span of stored values to floats, and back. eager/formats.py gives the same bits.
// A store rounds within the buffer, in 32-bit lanes, and narrows afterwards: a loop of mixed widths vectorises badly.

enum { OD_ABSENT = -1, OD_F32, OD_F64, OD_BF16, OD_F16, OD_SIGNED8, OD_NONNEGATIVE8, OD_QUADRATIC8 };
enum { OD_NEAREST, OD_STOCHASTIC, OD_KAHAN };

#define OD_GOLDEN 0x9E3779B1u

// The high bits of the result are the well mixed ones.
OD_INLINE uint32_t od_mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    return (x ^ x >> 15) * 0x846CA68Bu;
}

// `counter` is the key plus the element's index times OD_GOLDEN. It moves on to the next element.
OD_INLINE uint32_t od_random(uint32_t *counter, const int bits) {
    const uint32_t mixed = od_mix(*counter);
    *counter += OD_GOLDEN;
    return mixed >> (32 - bits);
}

// The high half of `bits`, with its sign; all ones, which is NaN, if `x` is NaN.
OD_INLINE int32_t od_high_half(const float x, const uint32_t bits) { return (int32_t)bits >> 16 | -(x != x); }

OD_SHARED void od_store_bf16(uint16_t *out, float *in, const int count) {
    od_word *const words = (od_word *)in;
    OD_EACH_PADDED(i, count) words[i] = od_high_half(in[i], od_bits(in[i]) + 0x7FFF + (od_bits(in[i]) >> 16 & 1));
    od_narrow_to_halves(out, words, count);
}

OD_SHARED void od_store_bf16_at_random(uint16_t *out, float *in, const int count, uint32_t counter) {
    od_word *const words = (od_word *)in;
    OD_EACH_PADDED(i, count) words[i] = od_high_half(in[i], od_bits(in[i]) + od_random(&counter, 16));
    od_narrow_to_halves(out, words, count);
}

OD_SHARED void od_load_bf16_with_remainder(float *out, const uint16_t *in, const int16_t *remainders, const int count) {
    od_word *const words = (od_word *)out, raised[OD_SPAN] OD_ALIGNED;
    od_load_bf16(words, in, count);
    od_load_bf16(raised, (const uint16_t *)remainders, count);
    OD_EACH_PADDED(i, count) {
        // A weight that was set to zero or infinity from outside must not become NaN.
        const int32_t size = words[i] & OD_MAGNITUDE, remainder = raised[i] >> 16;
        const int counts = (size + (remainder >> 31) >= 0) & (size < (int32_t)OD_EXPONENT);
        words[i] = (uint32_t)words[i] + (remainder & -counts);
    }
}

OD_SHARED void od_store_bf16_with_remainder(uint16_t *out, int16_t *remainders, float *in, const int count) {
    od_word *const words = (od_word *)in, low[OD_SPAN] OD_ALIGNED;
    OD_EACH_PADDED(i, count) {
        const int32_t kept = od_high_half(in[i], od_bits(in[i]) + 0x8000);
        low[i] = (int32_t)(od_bits(in[i]) << 16) >> 16 & -((kept & 0x7FFF) < 0x7F80);
        words[i] = kept;
    }
    od_narrow_to_halves(out, words, count);
    od_narrow_to_halves(remainders, low, count);
}

OD_SHARED void od_store_f16_at_random(uint16_t *out, float *in, const int count, uint32_t counter) {
    OD_EACH_PADDED(i, count) {
        // Below fp16's normal range the spacing is even, as it is in the first binade above it.
        const float size = fabsf(in[i]), lift = od_where(size < 0x1p-14f, 0x1p-14f, 0.0f);
        const float rounded = od_float((od_bits(size + lift) + od_random(&counter, 13)) & 0xFFFFE000u) - lift;
        in[i] = od_where(in[i] != in[i], in[i], copysignf(rounded, in[i]));
    }
    od_store_f16(out, in, count);
}

// The exponent bits of a 32,768th of the spacing of fp16 around `half`.
OD_INLINE uint32_t od_remainder_unit(const float half) {
    const int32_t exponent = od_bits(half) & OD_EXPONENT, raised = exponent < 113 << 23 ? 113 << 23 : exponent;
    return (raised > 142 << 23 ? 142 << 23 : raised) - (25 << 23);
}

OD_SHARED void od_load_f16_with_remainder(float *out, const uint16_t *in, const int16_t *remainders, const int count) {
    od_word raised[OD_SPAN] OD_ALIGNED;
    od_load_f16(out, in, count);
    od_load_bf16(raised, (const uint16_t *)remainders, count);
    OD_EACH_PADDED(i, count) out[i] += (raised[i] >> 16) * od_float(od_remainder_unit(out[i]));
}

OD_SHARED void od_store_f16_with_remainder(uint16_t *out, int16_t *remainders, float *in, const int count) {
    od_word *const words = (od_word *)in;
    float kept[OD_SPAN] OD_ALIGNED;
    od_store_f16(out, in, count);
    od_load_f16(kept, out, count);
    OD_EACH_PADDED(i, count) {
        const float units = (in[i] - kept[i]) * od_float((254u << 23) - od_remainder_unit(kept[i]));
        words[i] = (int32_t)od_where(fabsf(kept[i]) < INFINITY, units, 0.0f);
    }
    od_narrow_to_halves(remainders, words, count);
}

// An 8-bit code is the high bits of `size / scale + zero`, where `zero` is the float that code 0 stands on.
#define OD_DROPPED(type) ((type) == OD_NONNEGATIVE8 ? 19 : 20)
#define OD_LARGEST(type) ((type) == OD_SIGNED8 ? 127 : 255)
#define OD_ZERO(type) (0x3F800000u - ((uint32_t)OD_LARGEST(type) << OD_DROPPED(type)))

OD_INLINE void od_decode(const int type, float *out, const int8_t *in, const float scale, const int count) {
    od_word *const codes = (od_word *)out;
    od_widen_bytes(codes, in, count);
    OD_EACH_PADDED(i, count) {
        const uint32_t size = type == OD_SIGNED8 ? __builtin_abs(codes[i]) : codes[i] & 0xFF;
        const float value = (od_float((size << OD_DROPPED(type)) + OD_ZERO(type)) - od_float(OD_ZERO(type))) * scale;
        codes[i] = od_bits(value) ^ (type == OD_SIGNED8 ? codes[i] & ~OD_MAGNITUDE : 0);
    }
}

// Returns the scale: the power of two above the largest value, or NaN if that is not finite.
OD_INLINE float od_encode(const int type, int8_t *out, float *in, const int count, uint32_t counter) {
    od_word *const words = (od_word *)in;
    int32_t top = 0;
    for (int i = count; i % 16; i++) words[i] = 0;
    OD_EACH_PADDED(i, count) {
        const int32_t exponent = words[i] & OD_EXPONENT;
        top = exponent > top ? exponent : top;
    }
    if (top == (int32_t)OD_EXPONENT) {
        memset(out, 0, count);
        return NAN;
    }
    const uint32_t scale = (top < 39 << 23 ? 39 << 23 : top > 252 << 23 ? 252 << 23 : top) + (1 << 23);
    const float inverse = od_float((254u << 23) - scale);
    OD_EACH_PADDED(i, count) {
        const int32_t bits = words[i], sign = bits >> 31;
        const float size = od_float(type == OD_SIGNED8 ? bits & OD_MAGNITUDE : bits & ~sign);
        const uint32_t above_zero = od_bits(size * inverse + od_float(OD_ZERO(type))) - OD_ZERO(type);
        const int32_t rounded = (above_zero + od_random(&counter, OD_DROPPED(type))) >> OD_DROPPED(type);
        const int32_t code = rounded > OD_LARGEST(type) ? OD_LARGEST(type) : rounded;
        // What is positive stays so: a second moment of zero under a live first moment is a huge step.
        const int32_t least = bits < 1 ? bits : 1;
        words[i] = type == OD_SIGNED8 ? (code ^ sign) - sign : code < least ? least : code;
    }
    od_narrow_to_bytes(type == OD_SIGNED8, out, words, count);
    return od_float(scale);
}
