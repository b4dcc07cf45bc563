// Storage formats: stored values to floats, and back. eager/formats.py gives the same bits.

enum { OD_ABSENT = -1, OD_F32, OD_F64, OD_BF16, OD_F16, OD_SIGNED8, OD_NONNEGATIVE8, OD_QUADRATIC8 };
enum { OD_NEAREST, OD_STOCHASTIC, OD_KAHAN };

#define OD_GOLDEN 0x9E3779B1u

// The high bits of the result are the well mixed ones.
OD_INLINE uint32_t od_mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    return (x ^ x >> 15) * 0x846CA68Bu;
}

OD_INLINE float od_from_bf16(const uint16_t stored) { return od_float((uint32_t)stored << 16); }

OD_INLINE float od_bf16_with_remainder(const float x, const int32_t remainder) {
    // A weight that was set to zero or infinity from outside must not become NaN.
    const int32_t size = od_bits(x) & OD_MAGNITUDE;
    const int counts = (size + (remainder >> 31) >= 0) & (size < (int32_t)OD_EXPONENT);
    return od_float(od_bits(x) + (remainder & -counts));
}

OD_INLINE int16_t od_bf16_remainder(const float x, const uint32_t rounded) {
    return od_bits(x) & -((rounded & OD_EXPONENT) != OD_EXPONENT);
}

OD_INLINE float od_f16_at_random(const float x, const uint32_t random) {
    // Below fp16's normal range the spacing is even, as it is in the first binade above it.
    const float size = fabsf(x), lift = od_where(size < 0x1p-14f, 0x1p-14f, 0.0f);
    const float rounded = od_float((od_bits(size + lift) + random) & 0xFFFFE000u) - lift;
    return od_where(x != x, x, copysignf(rounded, x));
}

// The exponent bits of a 32,768th of the spacing of fp16 around `half`.
OD_INLINE uint32_t od_remainder_unit(const float half) {
    const int32_t exponent = od_bits(half) & OD_EXPONENT, raised = exponent < 113 << 23 ? 113 << 23 : exponent;
    return (raised > 142 << 23 ? 142 << 23 : raised) - (25 << 23);
}

OD_INLINE float od_f16_with_remainder(const float half, const int32_t remainder) {
    return half + remainder * od_float(od_remainder_unit(half));
}

OD_SHARED void od_store_f16_remainders(int16_t *out, const uint16_t *halves, const float *in, const int count) {
    float kept[OD_SPAN] OD_ALIGNED;
    od_load_f16(kept, halves, count);
    OD_EACH(i, count) {
        const float units = (in[i] - kept[i]) * od_float((254u << 23) - od_remainder_unit(kept[i]));
        out[i] = (int32_t)od_where(fabsf(kept[i]) < INFINITY, units, 0.0f);
    }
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
OD_INLINE float od_encode(const int type, int8_t *out, float *in, const uint32_t *noise, const int count) {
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
        const int32_t rounded = (above_zero + noise[i]) >> OD_DROPPED(type);
        const int32_t code = rounded > OD_LARGEST(type) ? OD_LARGEST(type) : rounded;
        // What is positive stays so: a second moment of zero under a live first moment is a huge step.
        const int32_t least = bits < 1 ? bits : 1;
        words[i] = type == OD_SIGNED8 ? (code ^ sign) - sign : code < least ? least : code;
    }
    od_narrow_to_bytes(type == OD_SIGNED8, out, words, count);
    return od_float(scale);
}
