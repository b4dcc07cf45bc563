// Formats of 16 bits: stored values to floats, and back. params/formats.py gives the same bits.

enum { OD_ABSENT = -1, OD_F32, OD_F64, OD_BF16, OD_F16, OD_SIGNED8, OD_NONNEGATIVE8, OD_QUADRATIC8, OD_SIGNED4, OD_NONNEGATIVE4 };
enum { OD_NEAREST, OD_STOCHASTIC, OD_KAHAN, OD_KAHAN8 };
enum { OD_PLAIN, OD_GATHERED, OD_RENUMBERED };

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

OD_INLINE int16_t od_bf16_remainder(const uint32_t bits, const uint32_t rounded) {
    return bits & -((rounded & OD_EXPONENT) != OD_EXPONENT);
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

// With `noise` they are 8 bits wide, and without it 16.
OD_SHARED void od_store_f16_remainders(
    void *out, const uint16_t *halves, const float *in, const uint32_t *noise, const int count) {
    float kept[OD_SPAN] OD_ALIGNED;
    od_load_f16(kept, halves, count);
    OD_EACH(i, count) {
        const float units = (in[i] - kept[i]) * od_float((254u << 23) - od_remainder_unit(kept[i]));
        kept[i] = od_where(fabsf(kept[i]) < INFINITY, units, 0.0f);
    }
    if (noise) {
        OD_EACH(i, count) ((int8_t *)out)[i] = ((int32_t)kept[i] + (int32_t)noise[i]) >> 8;
    } else {
        OD_EACH(i, count) ((int16_t *)out)[i] = (int32_t)kept[i];
    }
}
