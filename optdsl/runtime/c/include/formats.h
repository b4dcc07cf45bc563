// Storage formats: stored values to floats, and back. params/formats.py gives the same bits.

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

// An 8-bit code is the high bits of `size / scale + zero`, where `zero` is the float that code 0 stands on.
#define OD_DROPPED(type) ((type) >= OD_SIGNED4 ? 22 : (type) == OD_NONNEGATIVE8 ? 19 : 20)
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

// A 4-bit code is a float with one bit of mantissa, as a share of its block's scale. A scale is an exponent.
OD_INLINE float od_packed_share(const int type, const uint32_t code) {
    if (type == OD_NONNEGATIVE4) return od_float((code << 22) + (120 << 23));
    const float lifted = od_float(((code & 7) << 22) + (124 << 23)), linear = lifted + lifted - 0.25f;
    return od_float(od_bits(linear < lifted ? linear : lifted) | code >> 3 << 31);
}

OD_INLINE void od_unpack(const int type, float *out, const uint8_t *in, const uint8_t *scales, const int count) {
    od_word *const codes = (od_word *)out;
    od_widen_nibbles(codes, in, count);
    for (int block = 0; block * OD_PACKED_BLOCK < count; block++) {
        const float scale = scales[block] == 255 ? NAN : od_float((uint32_t)scales[block] << 23);
        od_word *const own = codes + block * OD_PACKED_BLOCK;
        OD_EACH(i, OD_PACKED_BLOCK) own[i] = od_bits(od_packed_share(type, own[i]) * scale);
    }
}

// Rounding up a little too often keeps the mean of 1 / sqrt(value), and with it the size of the steps.
OD_INLINE uint32_t od_tilted(const uint32_t random) {
    const uint32_t mirrored = random ^ 0x3FFFFF;
    return random + ((random < mirrored ? random : mirrored) >> 3);
}

// The scale follows the largest value after rounding, so a block does not change scale with every small update.
OD_INLINE void od_pack(const int type, uint8_t *out, uint8_t *scales, float *in, uint32_t *noise, const int count) {
    od_word *const words = (od_word *)in;
    for (int i = count; i % OD_PACKED_BLOCK; i++) words[i] = noise[i] = 0;
    for (int block = 0; block * OD_PACKED_BLOCK < count; block++) {
        od_word *const own = words + block * OD_PACKED_BLOCK;
        const uint32_t *const increments = noise + block * OD_PACKED_BLOCK;
        uint32_t top = 27 << 23;
        OD_EACH(i, OD_PACKED_BLOCK) {
            const uint32_t rounded = (own[i] & OD_MAGNITUDE) + increments[i];
            top = rounded > top ? rounded : top;
        }
        top = top < OD_EXPONENT ? top & OD_EXPONENT : OD_EXPONENT;
        scales[block] = top >> 23;
        if (top == OD_EXPONENT) {
            memset(own, 0, OD_PACKED_BLOCK * sizeof *own);
            continue;
        }
        OD_EACH(i, OD_PACKED_BLOCK) {
            const int32_t size = own[i] & OD_MAGNITUDE;
            if (type == OD_SIGNED4) {  // below a quarter of the scale the spacing is even
                const int32_t lifted = od_bits(od_float(size) + od_float(top - (2 << 23))) - (1 << 23);
                own[i] = ((lifted > size ? lifted : size) + increments[i] - (top - (3 << 23))) >> 22 | (own[i] >> 28 & 8);
            } else {
                const int32_t code = (int32_t)(size + increments[i] - (top - (7 << 23))) >> 22;
                own[i] = code > 0 ? code : 0;
            }
        }
    }
    od_narrow_to_nibbles(out, words, count);
}
