// The functions of codes.h once more, with the same bits, for x86 and spans of whole 64s. Left to themselves, compilers
// spend most of these loops on shuffles. Here the saturating packs clamp for free, and the rest is done on bytes.

#if defined(__AVX2__) && defined(__GNUC__)
#define OD_FASTEST(name, count, ...) ((count) % 64 ? od_##name(__VA_ARGS__, count) : od_##name##_x86(__VA_ARGS__, count))

#ifdef __AVX512BW__
#define OD_WIDTH 16
#define OD_FOR_LANES(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)}
#define OD_REGISTER "v"
#define OD_LOAD_32_BYTES "vbroadcasti64x4"
#else
#define OD_WIDTH 8
#define OD_FOR_LANES(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}
#define OD_REGISTER "x"
#define OD_LOAD_32_BYTES "vmovdqu"
#endif

#define OD_X86_VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes), aligned(1), may_alias))
OD_X86_VECTOR(od_floats, float, 4 * OD_WIDTH);
OD_X86_VECTOR(od_ints, int32_t, 4 * OD_WIDTH);
OD_X86_VECTOR(od_shorts, int16_t, 4 * OD_WIDTH);
OD_X86_VECTOR(od_bytes, int8_t, 4 * OD_WIDTH);
OD_X86_VECTOR(od_byte_pairs, int8_t, 2 * OD_WIDTH);
OD_X86_VECTOR(od_byte_lanes, int8_t, OD_WIDTH);

#define OD_INTS(pointer, k) (((od_ints *)(pointer))[k])
#define OD_UNROLLED(k, count) _Pragma("GCC unroll 8") for (int k = 0; k < (count); k++)

// In assembly, since gcc's and clang's builtins differ, and reading <immintrin.h> takes longer than compiling a kernel.
#define OD_INSTRUCTION(name, text)                                                           \
    OD_INLINE od_ints od_x86_##name(const od_ints a, const od_ints b) {                      \
        od_ints result;                                                                      \
        __asm__(text " %2, %1, %0" : "=" OD_REGISTER(result) : OD_REGISTER(a), OD_REGISTER(b)); \
        return result;                                                                       \
    }
OD_INSTRUCTION(max, "vpmaxud")
OD_INSTRUCTION(max_bytes, "vpmaxub")
OD_INSTRUCTION(min_bytes, "vpminub")
OD_INSTRUCTION(to_shorts, "vpackssdw")
OD_INSTRUCTION(to_signed_bytes, "vpacksswb")
OD_INSTRUCTION(to_unsigned_bytes, "vpackuswb")
OD_INSTRUCTION(weigh_pairs, "vpmaddubsw")
OD_INSTRUCTION(pick, "vpermd")  // the lanes `a` of `b`; only the low bits of `a` count

#define OD_X86_UNARY(text, result, constraint, operand) __asm__(text " %1, %0" : "=" OD_REGISTER(result) : constraint(operand))
#define OD_SPREAD(x) ((od_ints){0} + (int32_t)(x))
#define OD_LANE(k) (k)
#define OD_PACKED_LANE(k) ((k) % (OD_WIDTH / 4) * 4 + (k) / (OD_WIDTH / 4))

// Only for a `factor` that is a power of two: the product is then exact, so fusing changes no bit.
OD_INLINE od_ints od_x86_scale_and_add(const od_ints x, const float factor, const float addend) {
    od_ints result = x;
#if defined(__FMA__) || defined(__AVX512BW__)
    __asm__("vfmadd213ps %2, %1, %0"
            : "+" OD_REGISTER(result)
            : OD_REGISTER(OD_SPREAD(od_bits(factor))), OD_REGISTER(OD_SPREAD(od_bits(addend))));
#else
    result = (od_ints)((od_floats)x * factor + addend);
#endif
    return result;
}

// In every lane.
OD_INLINE od_ints od_x86_largest(od_ints x) {
    OD_UNROLLED(k, OD_WIDTH == 16 ? 4 : 3) x = od_x86_max(x, od_x86_pick((od_ints)OD_FOR_LANES(OD_LANE) ^ 1 << k, x));
    return x;
}

// Four vectors as one of bytes, each clamped after `offset` is taken from it. `od_x86_in_order` must follow.
OD_INLINE od_ints od_x86_to_bytes(const int has_sign, const od_ints *x, const int16_t offset) {
    const od_ints low = (od_ints)((od_shorts)od_x86_to_shorts(x[0], x[1]) - offset);
    const od_ints high = (od_ints)((od_shorts)od_x86_to_shorts(x[2], x[3]) - offset);
    return has_sign ? od_x86_to_signed_bytes(low, high) : od_x86_to_unsigned_bytes(low, high);
}

OD_INLINE od_ints od_x86_in_order(const od_ints bytes) { return od_x86_pick((od_ints)OD_FOR_LANES(OD_PACKED_LANE), bytes); }

OD_INLINE void od_decode_x86(const int type, float *out, const int8_t *in, const float scale, const int count) {
    for (int i = 0; i < count; i += 64) OD_UNROLLED(k, 64 / OD_WIDTH) {
        od_ints code = {0}, size;
        if (type == OD_SIGNED8) {
            OD_X86_UNARY("vpmovsxbd", code, "m", ((const od_byte_lanes *)(in + i))[k]);
            OD_X86_UNARY("vpabsd", size, OD_REGISTER, code);
        } else {
            OD_X86_UNARY("vpmovzxbd", size, "m", ((const od_byte_lanes *)(in + i))[k]);
        }
        const od_ints lifted = (size << OD_DROPPED(type)) + (int32_t)OD_ZERO(type);
        const od_ints value = od_x86_scale_and_add(lifted, scale, -od_float(OD_ZERO(type)) * scale);
        OD_INTS(out + i, k) = value ^ (code & (type == OD_SIGNED8 ? INT32_MIN : 0));
    }
}

OD_INLINE float od_encode_x86(const int type, int8_t *out, float *in, const uint32_t *noise, const int count) {
    od_ints tops[2] = {{0}, {0}};
    for (int i = 0; i < count; i += 64) {
        OD_UNROLLED(k, 64 / OD_WIDTH) tops[k % 2] = od_x86_max(tops[k % 2], OD_INTS(in + i, k) & (int32_t)OD_EXPONENT);
    }
    const int32_t top = od_x86_largest(od_x86_max(tops[0], tops[1]))[0];
    if (top == (int32_t)OD_EXPONENT) {
        memset(out, 0, count);
        return NAN;
    }
    const uint32_t scale = od_scale_above(top);
    for (int i = 0; i < count; i += 4 * OD_WIDTH) {
        od_ints bits[4], rounded[4];
        OD_UNROLLED(k, 4) {
            bits[k] = OD_INTS(in + i, k);
            const od_ints size = bits[k] & (type == OD_SIGNED8 ? INT32_MAX : -1);
            const od_ints lifted = od_x86_scale_and_add(size, od_float((254u << 23) - scale), od_float(OD_ZERO(type)));
            rounded[k] = (lifted + OD_INTS(noise + i, k)) >> OD_DROPPED(type);
        }
        od_ints codes = od_x86_to_bytes(type == OD_SIGNED8, rounded, OD_ZERO(type) >> OD_DROPPED(type));
        const od_ints signs = od_x86_to_bytes(type == OD_SIGNED8, bits, 0);
        if (type == OD_SIGNED8) {
            const od_bytes is_negative = (od_bytes)signs < 0;
            codes = (od_ints)(((od_bytes)codes ^ is_negative) - is_negative);
        } else {
            codes = od_x86_max_bytes(codes, od_x86_min_bytes(signs, OD_SPREAD(0x01010101)));
        }
        OD_INTS(out + i, 0) = od_x86_in_order(codes);
    }
    return od_float(scale);
}

#define OD_LOW_SHARE(k) od_packed_share(type, k)
#define OD_HIGH_SHARE(k) od_packed_share(type, (k) + 8)

OD_INLINE void od_unpack_x86(const int type, float *out, const uint8_t *in, const uint8_t *scales, const int count) {
    const od_ints lanes = OD_FOR_LANES(OD_LANE);
    for (int i = 0; i < count; i += OD_PACKED_BLOCK) {
        const float scale = od_packed_scale(scales[(unsigned)i / OD_PACKED_BLOCK]);
        const od_ints low = (od_ints)((od_floats)OD_FOR_LANES(OD_LOW_SHARE) * scale);
        const od_ints high = (od_ints)((od_floats)OD_FOR_LANES(OD_HIGH_SHARE) * scale);
        od_ints words;  // eight of them, with eight codes each
        OD_X86_UNARY(OD_LOAD_32_BYTES, words, "m", *(const uint8_t(*)[32])(in + (unsigned)i / 2));
        OD_UNROLLED(k, OD_PACKED_BLOCK / OD_WIDTH) {
            const od_ints codes = od_x86_pick((lanes + k * OD_WIDTH) >> 3, words) >> (lanes & 7) * 4;
            const od_ints is_high = OD_WIDTH == 16 ? (od_ints){0} : codes << 28 >> 31;
            OD_INTS(out + i, k) = (od_x86_pick(codes, low) & ~is_high) | (od_x86_pick(codes, high) & is_high);
        }
    }
}

OD_INLINE void od_pack_x86(const int type, uint8_t *out, uint8_t *scales, float *in, uint32_t *noise, const int count) {
    od_ints tops[OD_SPAN / OD_PACKED_BLOCK];
    for (int i = 0; i < count; i += OD_PACKED_BLOCK) {
        od_ints top = OD_SPREAD(27 << 23);
        OD_UNROLLED(k, OD_PACKED_BLOCK / OD_WIDTH) {
            od_ints rounded = OD_INTS(in + i, k);
            if (type == OD_SIGNED4) rounded = (rounded & INT32_MAX) + OD_INTS(noise + i, k);
            top = od_x86_max(top, rounded);
        }
        tops[(unsigned)i / OD_PACKED_BLOCK] = od_x86_largest(top);
    }
    for (int i = 0; i < count; i += 4 * OD_WIDTH) {
        const uint32_t exponent = (uint32_t)tops[(unsigned)i / OD_PACKED_BLOCK][0] >> 23;
        od_ints bits[4], rounded[4];
        OD_UNROLLED(k, 4) {
            rounded[k] = bits[k] = OD_INTS(in + i, k);
            if (type == OD_SIGNED4) {
                const od_ints size = bits[k] & INT32_MAX;
                const od_ints lifted = od_x86_scale_and_add(size, 0.5f, od_float((exponent - 3) << 23));
                rounded[k] = od_x86_max(size, lifted) + OD_INTS(noise + i, k);
            }
            rounded[k] >>= 22;
        }
        od_ints codes = od_x86_to_bytes(0, rounded, 2 * (exponent - (type == OD_SIGNED4 ? 3 : 7)));
        if (type == OD_SIGNED4) codes |= od_x86_to_bytes(1, bits, 0) >> 4 & 0x08080808;
        const od_shorts pairs = (od_shorts)od_x86_weigh_pairs(od_x86_in_order(codes), OD_SPREAD(0x10011001));
        od_byte_pairs *const place = (od_byte_pairs *)(out + (unsigned)i / 2);
        *place = __builtin_convertvector(pairs, od_byte_pairs);
        scales[(unsigned)i / OD_PACKED_BLOCK] = exponent;
        if (__builtin_expect(exponent >= 255, 0)) *place = (od_byte_pairs){0}, scales[(unsigned)i / OD_PACKED_BLOCK] = 255;
    }
}
#else
#define OD_FASTEST(name, count, ...) od_##name(__VA_ARGS__, count)
#endif
