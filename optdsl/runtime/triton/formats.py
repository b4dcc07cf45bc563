"""Formats of 16 bits: stored values to float32, and back. params/formats.py gives the same bits.

bfloat16 is handled as integers, because the interpreter truncates where hardware rounds.
"""

import triton.language as tl

from optdsl.runtime.triton.jit import helper

_EXPONENT = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)
_SMALLEST_NORMAL_HALF = tl.constexpr(2.0**-14)


@helper
def _bits(x):
    return x.to(tl.uint32, bitcast=True)


@helper
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@helper
def _clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@helper
def mix(x):
    x = (x ^ x >> 16) * 0x7FEB352D
    return (x ^ x >> 15) * 0x846CA68B


@helper
def generator(identity, step, column, first_element):
    """For stochastic rounding: the counter at a tensor's first element, and the bits that this tensor flips."""
    key = mix(identity.to(tl.uint32) + step.to(tl.int64).to(tl.uint32) * 0x85EBCA6B)
    offset = tl.full((), column + 1, tl.uint32) * 0x9E3779B1
    return mix(key) + first_element.to(tl.uint32) * 0x9E3779B1, mix(key + offset)


@helper
def noise(tensor, starts, lanes):
    """32 random bits for the elements whose indices are `starts + lanes`. The high ones are the good ones."""
    return mix(tensor.counter + starts.to(tl.uint32) * 0x9E3779B1 + lanes.to(tl.uint32) * 0x9E3779B1) ^ tensor.flips


@helper
def from_bfloat16(stored):
    return _float(stored.to(tl.uint32) << 16)


@helper
def _rounded_bfloat16(x, increment):
    return tl.where(x != x, _NAN, _bits(x) + increment) & 0xFFFF0000


@helper
def nearest_bfloat16(x):
    """The bits of a float32."""
    return _rounded_bfloat16(x, 0x7FFF + (_bits(x) >> 16 & 1))


@helper
def to_bfloat16(x):
    return (nearest_bfloat16(x) >> 16).to(tl.uint16)


@helper
def to_bfloat16_at_random(x, random):
    return (_rounded_bfloat16(x, random >> 16) >> 16).to(tl.uint16)


@helper
def from_bfloat16_with_remainder(stored, remainder):
    # A weight that was set to zero or infinity from outside must not become NaN.
    high, low = stored.to(tl.uint32), remainder.to(tl.int32)
    size = (high << 16 & 0x7FFF0000).to(tl.int32)
    return _float((high << 16) + _bits(tl.where((size + low >= 0) & (size < _EXPONENT), low, 0)))


@helper
def to_bfloat16_with_remainder(x, increment):
    """`increment` rounds a remainder whose low byte will be dropped. It may carry into the weight."""
    kept = _rounded_bfloat16(x, increment + 0x8000)
    remainder = tl.where(kept & _EXPONENT == _EXPONENT, 0, _bits(x) + increment)
    return (kept >> 16).to(tl.uint16), remainder


@helper
def to_float16_at_random(x, random):
    # Below fp16's normal range the spacing is even, as it is in the first binade above it.
    size = tl.abs(x)
    lift = tl.where(size < _SMALLEST_NORMAL_HALF, _SMALLEST_NORMAL_HALF, 0.0)
    rounded = _float(_bits(size + lift) + (random >> 19) & 0xFFFFE000) - lift
    return tl.where(x != x, x, _float(_bits(rounded) | _bits(x) & 0x80000000)).to(tl.float16)


@helper
def _remainder_unit(half):
    """The bits of a 32,768th of the spacing of fp16 around `half`."""
    return _clamp(half.to(tl.int32, bitcast=True) & _EXPONENT, 113 << 23, 142 << 23) - (25 << 23)


@helper
def from_float16_with_remainder(stored, remainder):
    half = stored.to(tl.float32)
    return half + remainder.to(tl.float32) * _float(_remainder_unit(half))


@helper
def to_float16_with_remainder(x, increment):
    stored = x.to(tl.float16)
    half = stored.to(tl.float32)
    units = (x - half) * _float((254 << 23) - _remainder_unit(half))
    return stored, tl.where(tl.abs(half) < float("inf"), units, 0.0).to(tl.int32).to(tl.uint32) + increment
