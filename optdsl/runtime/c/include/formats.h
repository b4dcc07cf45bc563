// Storage formats: a span of stored values to floats, and back. eager/formats.py gives the same bits.

#if defined(__F16C__) && defined(__GNUC__) && !defined(__clang__)
// The builtins, because reading <immintrin.h> takes longer than compiling a kernel.
#define OD_HAS_F16C 1
typedef float od_floats8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef short od_halves8 __attribute__((vector_size(16), aligned(2), may_alias));
#else
#define OD_HAS_F16C 0
#endif

enum { OD_ABSENT = -1, OD_F32, OD_F64, OD_BF16, OD_F16, OD_SIGNED8, OD_NONNEGATIVE8, OD_QUADRATIC8 };
enum { OD_NEAREST, OD_STOCHASTIC, OD_KAHAN };

#define OD_EXPONENT 0x7F800000u
#define OD_MAGNITUDE 0x7FFFFFFFu
#define OD_GOLDEN 0x9E3779B1u

// The high bits of the result are the well mixed ones.
OD_INLINE uint32_t od_mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    return (x ^ x >> 15) * 0x846CA68Bu;
}

// `counter` is the key plus the first element's index times OD_GOLDEN.
OD_INLINE uint32_t od_random(const uint32_t counter, const int i, const int bits) {
    return od_mix(counter + (uint32_t)i * OD_GOLDEN) >> (32 - bits);
}

OD_SHARED void od_load_bf16(float *restrict out, const uint16_t *restrict in, const int count) {
    OD_EACH(i, count) out[i] = od_float((uint32_t)in[i] << 16);
}

OD_SHARED void od_store_bf16(uint16_t *restrict out, const float *restrict in, const int count) {
    OD_EACH(i, count) {
        const uint32_t bits = od_bits(in[i]);
        out[i] = (in[i] != in[i] ? 0x7FC00000u : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
}

OD_SHARED void od_store_bf16_at_random(
    uint16_t *restrict out, const float *restrict in, const int count, const uint32_t counter) {
    OD_EACH(i, count) out[i] = (in[i] != in[i] ? 0x7FC00000u : od_bits(in[i]) + od_random(counter, i, 16)) >> 16;
}

OD_SHARED void od_load_bf16_with_remainder(
    float *restrict out, const uint16_t *restrict in, const int16_t *restrict remainders, const int count) {
    OD_EACH(i, count) {
        // A weight that was set to zero or infinity from outside must not become NaN.
        const uint16_t size = in[i] & 0x7FFF;
        const int16_t remainder = (size == 0) & (remainders[i] < 0) ? 0 : size >= 0x7F80 ? 0 : remainders[i];
        out[i] = od_float(((uint32_t)in[i] << 16) + (uint32_t)(int32_t)remainder);
    }
}

OD_SHARED void od_store_bf16_with_remainder(
    uint16_t *restrict out, int16_t *restrict remainders, const float *restrict in, const int count) {
    OD_EACH(i, count) {
        const uint32_t bits = in[i] != in[i] ? 0x7FC00000u : od_bits(in[i]);
        const uint16_t kept = (bits + 0x8000) >> 16;
        out[i] = kept;
        remainders[i] = (kept & 0x7FFF) == 0x7F80 ? 0 : (int16_t)bits;
    }
}

OD_INLINE float od_from_half(const uint16_t half) {
    const uint32_t size = (uint32_t)(half & 0x7FFF) << 13;
    const float subnormal = od_float(size + (113u << 23)) - 0x1p-14f;
    const uint32_t bits = size < 1u << 23 ? od_bits(subnormal) : size + ((size < 31u << 23 ? 112u : 224u) << 23);
    return od_float(bits | (uint32_t)(half & 0x8000) << 16);
}

OD_INLINE uint16_t od_to_half(const float x) {
    const uint32_t size = od_bits(x) & OD_MAGNITUDE;
    const uint32_t subnormal = od_bits(od_float(size) + 0.5f) - od_bits(0.5f);  // the addition rounds
    const uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const uint32_t beyond = size > OD_EXPONENT ? 0x7E00 : 0x7C00;
    return (size < 113u << 23 ? subnormal : size < 143u << 23 ? normal : beyond) | (od_bits(x) >> 16 & 0x8000);
}

OD_SHARED void od_load_f16(float *restrict out, const uint16_t *restrict in, const int count) {
    int i = 0;
#if OD_HAS_F16C
    for (; i + 8 <= count; i += 8) *(od_floats8 *)(out + i) = __builtin_ia32_vcvtph2ps256(*(const od_halves8 *)(in + i));
#endif
    for (; i < count; i++) out[i] = od_from_half(in[i]);
}

OD_SHARED void od_store_f16(uint16_t *restrict out, const float *restrict in, const int count) {
    int i = 0;
#if OD_HAS_F16C
    for (; i + 8 <= count; i += 8) *(od_halves8 *)(out + i) = __builtin_ia32_vcvtps2ph256(*(const od_floats8 *)(in + i), 0);
#endif
    for (; i < count; i++) out[i] = od_to_half(in[i]);
}

OD_SHARED void od_store_f16_at_random(uint16_t *restrict out, float *restrict in, const int count, const uint32_t counter) {
    OD_EACH(i, count) {
        // Below fp16's normal range the spacing is even, as it is in the first binade above it.
        const float size = fabsf(in[i]), lift = size < 0x1p-14f ? 0x1p-14f : 0;
        const float rounded = od_float((od_bits(size + lift) + od_random(counter, i, 13)) & 0xFFFFE000u) - lift;
        in[i] = in[i] != in[i] ? in[i] : copysignf(rounded, in[i]);
    }
    od_store_f16(out, in, count);
}

// The exponent bits of a 32,768th of the spacing of fp16 around `half`.
OD_INLINE uint32_t od_remainder_unit(const float half) {
    const int32_t exponent = od_bits(half) & OD_EXPONENT;
    return (exponent < 113 << 23 ? 113 << 23 : exponent > 142 << 23 ? 142 << 23 : exponent) - (25 << 23);
}

OD_SHARED void od_load_f16_with_remainder(
    float *restrict out, const uint16_t *restrict in, const int16_t *restrict remainders, const int count) {
    od_load_f16(out, in, count);
    OD_EACH(i, count) out[i] += remainders[i] * od_float(od_remainder_unit(out[i]));
}

OD_SHARED void od_store_f16_with_remainder(
    uint16_t *restrict out, int16_t *restrict remainders, const float *restrict in, const int count) {
    float kept[OD_SPAN] OD_ALIGNED;
    od_store_f16(out, in, count);
    od_load_f16(kept, out, count);
    OD_EACH(i, count) {
        const float units = (in[i] - kept[i]) * od_float((254u << 23) - od_remainder_unit(kept[i]));
        remainders[i] = (int16_t)(int32_t)(fabsf(kept[i]) < INFINITY ? units : 0);
    }
}

// An 8-bit code is the high bits of `size / scale + zero`, where `zero` is the float that code 0 stands on.
#define OD_DROPPED(type) ((type) == OD_NONNEGATIVE8 ? 19 : 20)
#define OD_LARGEST(type) ((type) == OD_SIGNED8 ? 127 : 255)
#define OD_ZERO(type) (0x3F800000u - ((uint32_t)OD_LARGEST(type) << OD_DROPPED(type)))

OD_INLINE void od_decode(const int type, float *restrict out, const void *restrict in, const float scale, const int count) {
    OD_EACH(i, count) {
        const int32_t code = type == OD_SIGNED8 ? ((const int8_t *)in)[i] : ((const uint8_t *)in)[i];
        const uint32_t size = code < 0 ? -code : code;
        const float value = (od_float((size << OD_DROPPED(type)) + OD_ZERO(type)) - od_float(OD_ZERO(type))) * scale;
        out[i] = od_float(od_bits(value) ^ ((uint32_t)code & ~OD_MAGNITUDE));
    }
}

// Returns the scale: the power of two above the largest value, or NaN if that is not finite.
OD_INLINE float od_encode(
    const int type, uint8_t *restrict out, const float *restrict in, const int count, const uint32_t counter) {
    int32_t top = 0;
    OD_EACH(i, count) {
        const int32_t exponent = od_bits(in[i]) & OD_EXPONENT;
        top = exponent > top ? exponent : top;
    }
    if (top == (int32_t)OD_EXPONENT) {
        memset(out, 0, count);
        return NAN;
    }
    const uint32_t scale = (top < 39 << 23 ? 39 << 23 : top > 252 << 23 ? 252 << 23 : top) + (1 << 23);
    const float inverse = od_float((254u << 23) - scale);
    OD_EACH(i, count) {
        const int32_t bits = od_bits(in[i]);
        const float size = od_float(type == OD_SIGNED8 ? bits & OD_MAGNITUDE : bits > 0 ? bits : 0);
        const uint32_t above_zero = od_bits(size * inverse + od_float(OD_ZERO(type))) - OD_ZERO(type);
        int32_t code = (above_zero + od_random(counter, i, OD_DROPPED(type))) >> OD_DROPPED(type);
        code = code > OD_LARGEST(type) ? OD_LARGEST(type) : code;
        // What is positive stays so: a second moment of zero under a live first moment is a huge step.
        const int32_t least = bits > 0;
        out[i] = type == OD_SIGNED8 ? (bits < 0 ? -code : code) : code < least ? least : code;
    }
    return od_float(scale);
}
