"""Storage formats in plain torch. The C and Triton kernels give the same bits; docs/memory.md has the definitions."""

import math
import struct

import torch
from torch import Tensor
from torch.nn.functional import pad

from optdsl.interface import Code
from optdsl.runtime.params.shapes import Shape
from optdsl.runtime.params.storage import BLOCK, CODES, PACKED_BLOCK, PACKED_DROPPED, Format

_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B1
_ONE = 0x3F800000  # the bits of 1.0
_EXPONENT = 0x7F800000
_SMALLEST_NORMAL_HALF = 2.0**-14
_SMALLEST_SCALE, _LARGEST_SCALE = 40 << 23, 253 << 23  # powers of two whose reciprocals are normal too
_SMALLEST_PACKED_SCALE = 27  # as an exponent; beside its smallest code every subnormal number is lost
NAN_PACKED_SCALE = 255


def mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    return (x ^ x >> 15) * 0x846CA68B & _MASK


def noise(indices: Tensor, identity: Tensor | int, step: Tensor | float, column: int) -> Tensor:
    """32 random bits for each element index, as int64. The high ones are the good ones.

    A parameter's tensors share one hash of the index, so that a kernel computes it once. Each flips its bits in a way
    that is new in every step, so for one element they round independently.
    """
    count = torch.as_tensor(step, dtype=torch.float64).long()
    key = mix(identity + count * 0x85EBCA6B & _MASK)
    flips = mix(key + (column + 1) * _GOLDEN & _MASK)
    return mix((indices & _MASK) * _GOLDEN + mix(key) & _MASK) ^ flips


def _high(random: Tensor | None, count: int) -> Tensor | int:
    """`count` random bits, or the half that rounds to nearest."""
    return 1 << count - 1 if random is None else (random >> 32 - count).int()


def load(form: Format, data: Tensor, extra: Tensor | None, dtype: torch.dtype, shape: Shape = ()) -> Tensor:
    """Decode stored values. Only packed codes need `shape`, the shape of the values, since theirs differs."""
    if extra is None:
        return data.to(dtype)
    if form.code:
        return (_unpack(form.code, data, extra, shape) if form.is_packed else _decode(form.code, data, extra)).to(dtype)
    value, extra = data.float(), as_remainder(extra, torch.int16)
    if form.dtype is torch.float16:
        return (value + extra * _remainder_unit(value)).to(dtype)
    # A weight that was set to zero from outside must not borrow from its sign bit.
    remainder = torch.where(value == 0, extra.clamp(min=0), extra) * value.isfinite()
    return (value.view(torch.int32) + remainder).view(torch.float32).to(dtype)


def store(form: Format, value: Tensor, data: Tensor, extra: Tensor | None, random: Tensor | None) -> None:
    """Encode `value` into `data` and `extra`. Without `random`, a stochastic format rounds to nearest."""
    if form.code:
        assert extra is not None
        (_pack if form.is_packed else _encode)(form.code, value.float(), data, extra, random)
    elif form.remainder_dtype:
        assert extra is not None
        _store_with_remainder(value.float(), data, extra, random)
    elif form.rounding == "stochastic" and random is not None:
        data.copy_(round_at_random(value.float(), form.dtype, random))
    else:
        data.copy_(value.float() if form.dtype.itemsize == 2 else value)


def round_at_random(value: Tensor, dtype: torch.dtype, random: Tensor) -> Tensor:
    if dtype is torch.bfloat16:
        rounded = (value.view(torch.int32) + _high(random, 16) & -0x10000).view(torch.float32)
    else:  # below fp16's normal range the spacing is even, as it is in the first binade above it
        lift = (value.abs() < _SMALLEST_NORMAL_HALF) * _SMALLEST_NORMAL_HALF
        lifted = (value.abs() + lift.float()).view(torch.int32) + _high(random, 13) & -0x2000
        rounded = (lifted.view(torch.float32) - lift).copysign(value)
    return torch.where(value.isnan(), value, rounded)


def _remainder_unit(half: Tensor) -> Tensor:
    """A 32,768th of the spacing of fp16 around `half`."""
    exponent = (half.view(torch.int32) & _EXPONENT).clamp(113 << 23, 142 << 23)
    return (exponent - (25 << 23)).view(torch.float32)


def as_remainder(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """An int8 remainder is the high byte of an int16 one."""
    if (remainder.dtype is torch.int8) == (dtype is torch.int8):
        return remainder
    return (remainder.int() + 128 >> 8).clamp(max=127).to(dtype) if dtype is torch.int8 else remainder.to(dtype) * 256


def _store_with_remainder(value: Tensor, data: Tensor, extra: Tensor, random: Tensor | None) -> None:
    dropped, increment = (8, _high(random, 8)) if extra.dtype is torch.int8 else (0, 0)
    if data.dtype is torch.float16:
        rounded = value.half().float()
        remainder = ((value - rounded) / _remainder_unit(rounded)).int() + increment
    else:  # the increment comes first, since it may carry into the weight
        bits = value.view(torch.int32) + increment
        kept = bits + 0x8000 & -0x10000
        rounded, remainder = torch.where(value.isnan(), value, kept.view(torch.float32)), bits - kept
    extra.copy_(torch.where(rounded.isfinite(), remainder >> dropped, 0))
    data.copy_(rounded)


def _zero_point(code: Code) -> tuple[int, float]:
    """The float that code 0 stands on. Adding it makes the code linear near zero and logarithmic above."""
    dropped, largest = CODES[code]
    bits = _ONE - (largest << dropped)
    return bits, struct.unpack("=f", struct.pack("=I", bits))[0]


def _blocks(tensor: Tensor, scales: Tensor, size: int = BLOCK) -> Tensor:
    rows = tensor.reshape(*scales.shape[:-1], -1)
    return pad(rows, (0, scales.shape[-1] * size - rows.shape[-1])).reshape(*scales.shape, size)


def _unblocked(blocks: Tensor, shape: Shape) -> Tensor:
    cols = math.prod(shape) // blocks.shape[:-2].numel()
    return blocks.flatten(-2)[..., :cols].reshape(shape)


def _decode(code: Code, data: Tensor, scales: Tensor) -> Tensor:
    if not data.numel():
        return data.float()
    (dropped, _), (zero_bits, zero) = CODES[code], _zero_point(code)
    codes = _blocks(data, scales).int()
    size = (((codes.abs() << dropped) + zero_bits).view(torch.float32) - zero) * scales[..., None].float()
    return _unblocked(torch.where(codes < 0, -size, size), data.shape)


def _encode(code: Code, value: Tensor, data: Tensor, scales: Tensor, random: Tensor | None) -> None:
    if not data.numel():
        return
    (dropped, largest), (zero_bits, zero) = CODES[code], _zero_point(code)
    blocks = _blocks(value, scales)
    top = blocks.abs().view(torch.int32).amax(-1, keepdim=True) & _EXPONENT
    is_finite = top < _EXPONENT
    scale = (top.clamp(_SMALLEST_SCALE - (1 << 23), _LARGEST_SCALE - (1 << 23)) + (1 << 23)).view(torch.float32)
    size = blocks.abs() if code == "signed" else blocks.clamp(min=0)
    bits = (size / scale + zero).view(torch.int32) - zero_bits
    codes = (bits + _high(None if random is None else _blocks(random, scales), dropped) >> dropped).clamp(max=largest)
    # What is positive stays so: a second moment of zero under a live first moment is a huge step.
    codes = torch.where(blocks < 0, -codes, codes) if code == "signed" else torch.maximum(codes, (blocks > 0).int())
    data.copy_(_unblocked(codes * is_finite, data.shape))
    scales.copy_(torch.where(is_finite, scale, torch.nan).squeeze(-1))


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _unpack(code: Code, data: Tensor, scales: Tensor, shape: Shape) -> Tensor:
    if not data.numel():
        return data.new_zeros(shape, dtype=torch.float32)
    pairs = _blocks(data, scales, PACKED_BLOCK // 2).int()
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    if code == "signed":
        lifted = _float(((codes & 7) << PACKED_DROPPED) + (124 << 23))
        size = torch.minimum(lifted, 2 * lifted - 0.25)
        share = torch.where(codes < 8, size, -size)
    else:
        share = _float((codes << PACKED_DROPPED) + (120 << 23))
    scale = torch.where(scales == NAN_PACKED_SCALE, torch.nan, _float(scales.int() << 23))
    return _unblocked(share * scale[..., None], shape)


def packed_codes_at(data: Tensor, cols: int, indices: Tensor) -> Tensor:
    """The 4-bit codes of some elements, which are numbered along rows of `cols`."""
    rows, within = indices // cols, indices % cols
    return data.reshape(-1, data.shape[-1])[rows, within // 2] >> within % 2 * 4 & 15


def _pack(code: Code, value: Tensor, data: Tensor, scales: Tensor, random: Tensor | None) -> None:
    """The scale follows the largest value after rounding, so a block does not change scale with every small update."""
    if not data.numel():
        return
    increment = _high(random, PACKED_DROPPED)
    if isinstance(increment, Tensor):
        # Rounding up a little too often keeps the mean of 1 / sqrt(value), and with it the size of the steps.
        tilt = 0 if code == "signed" else torch.minimum(increment, increment ^ (1 << PACKED_DROPPED) - 1) >> 3
        increment = _blocks(increment + tilt, scales, PACKED_BLOCK)
    bits = _blocks(value, scales, PACKED_BLOCK).view(torch.int32)
    size = (bits & 0x7FFFFFFF).clamp(max=_EXPONENT)
    top = ((size + increment).amax(-1, keepdim=True) >> 23).clamp(min=_SMALLEST_PACKED_SCALE)
    if code == "signed":  # below a quarter of the scale the spacing is even
        lifted = torch.maximum(size, (_float(size) + _float(top - 2 << 23)).view(torch.int32) - (1 << 23))
        codes = (lifted + increment >> PACKED_DROPPED) - 2 * (top - 3) | bits >> 28 & 8
    else:
        codes = ((size + increment >> PACKED_DROPPED) - 2 * (top - 7)).clamp(min=0)
    codes = codes * (top < NAN_PACKED_SCALE)
    data.copy_(_unblocked(codes[..., ::2] | codes[..., 1::2] << 4, data.shape))
    scales.copy_(top.squeeze(-1))
