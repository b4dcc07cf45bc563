"""A sweep's loads and stores: of the parameter, the gradient and state in any storage format, and of scratch."""

from typing import Any, NamedTuple

import triton.language as tl

from optdsl.runtime.params import storage
from optdsl.runtime.triton import blocks, formats
from optdsl.runtime.triton.jit import helper

_BLOCK = tl.constexpr(storage.BLOCK)
_DTYPES = {"float32": tl.float32, "float64": tl.float64, "float16": tl.float16, "bfloat16": tl.uint16}
_DTYPES |= {"int8": tl.int8, "uint8": tl.uint8}


class Format(NamedTuple):
    """A storage format as a constant of a kernel."""

    dtype: Any  # uint16 stands for bfloat16
    rounding: str
    dropped: int  # 0, except for 8-bit codes
    largest: int
    zero_bits: int


def format_constant(form: storage.Format) -> Format:
    dropped, largest = storage.CODES[form.code] if form.code else (0, 0)
    dtype = _DTYPES[str(form.dtype).removeprefix("torch.")]
    return Format(dtype, form.rounding, dropped, largest, 0x3F800000 - (largest << dropped))


class Tensor(NamedTuple):
    """Where one of a member's tensors is, and what a store to it needs."""

    address: Any
    extra: Any  # the address of the scales or the remainders
    counter: Any  # of the generator for stochastic rounding
    flips: Any


@helper
def tensor(block, column: tl.constexpr, FORMAT: tl.constexpr):
    address = block.gradient if column == blocks.GRADIENT_COLUMN else tl.load(block.addresses + column)
    if FORMAT.rounding == "nearest":
        found = Tensor(address, address, address, address)
    else:
        identity, first_element = (
            tl.load(block.geometry + blocks.IDENTITY),
            tl.load(block.geometry + blocks.FIRST_ELEMENT),
        )
        counter, flips = formats.generator(identity, blocks.scalar(block, blocks.STEP_COLUMN), column, first_element)
        found = Tensor(address, tl.load(block.addresses + column + 1), counter, flips)
    return found


@helper
def _places(address, dtype: tl.constexpr, span, aligned: tl.constexpr):
    start = address.to(tl.pointer_type(dtype))
    return (tl.multiple_of(start, 16) if aligned else start) + span.starts + span.lanes


@helper
def _scale_places(block, tensor, span):
    """A span with 8-bit state is one block wide."""
    index = span.rows * ((block.cols + _BLOCK - 1) // _BLOCK) + span.col // _BLOCK
    return tensor.extra.to(tl.pointer_type(tl.float32)) + index


@helper
def load(block, span, tensor, FORMAT: tl.constexpr, aligned: tl.constexpr):
    value = tl.load(_places(tensor.address, FORMAT.dtype, span, aligned), span.mask)
    if FORMAT.dropped:
        value = formats.decode(value, tl.load(_scale_places(block, tensor, span), span.has_row), FORMAT)
    elif FORMAT.rounding == "kahan":
        remainder = tl.load(_places(tensor.extra, tl.int16, span, aligned), span.mask)
        if FORMAT.dtype == tl.uint16:
            value = formats.from_bfloat16_with_remainder(value, remainder)
        else:
            value = formats.from_float16_with_remainder(value, remainder)
    elif FORMAT.dtype == tl.uint16:
        value = formats.from_bfloat16(value)
    return value.to(block.zero.dtype)


@helper
def finish_loads(LAYOUT: tl.constexpr):
    """Stores are in place, and Triton orders one after another thread's load only if it needs that value."""
    if LAYOUT.mixes_widths:
        tl.debug_barrier()


@helper
def store(block, span, tensor, FORMAT: tl.constexpr, aligned: tl.constexpr, value):
    if FORMAT.dtype != tl.float64:
        value = value.to(tl.float32)
    if FORMAT.dropped:
        value, scale = formats.encode(tl.where(span.mask, value, 0.0), formats.noise(tensor, span), FORMAT)
        tl.store(_scale_places(block, tensor, span), scale, span.has_row)
    elif FORMAT.rounding == "kahan":
        if FORMAT.dtype == tl.uint16:
            value, remainder = formats.to_bfloat16_with_remainder(value)
        else:
            value, remainder = formats.to_float16_with_remainder(value)
        tl.store(_places(tensor.extra, tl.int16, span, aligned), remainder, span.mask)
    elif FORMAT.rounding == "stochastic":
        if FORMAT.dtype == tl.uint16:
            value = formats.to_bfloat16_at_random(value, formats.noise(tensor, span))
        else:
            value = formats.to_float16_at_random(value, formats.noise(tensor, span))
    elif FORMAT.dtype == tl.uint16:
        value = formats.to_bfloat16(value)
    tl.store(_places(tensor.address, FORMAT.dtype, span, aligned), value.to(FORMAT.dtype), span.mask)


@helper
def scratch(block, index):
    offset = tl.load(block.geometry + blocks.SCRATCH_START + index)
    return block.scratch + offset // 4 * 4  # changes no value, and shows the compiler that the entry is aligned


@helper
def load_lead(block, entry):
    return tl.load(entry + block.lead)


@helper
def load_rows(block, row, entry, LAYOUT: tl.constexpr, aligned: tl.constexpr):
    rows, has_row = blocks.rows_from(block, row, LAYOUT, aligned)
    return tl.load(entry + rows, has_row)


@helper
def load_cols(block, span, entry):
    """Each row loads them for itself. Sharing one load would take two barriers."""
    places = entry + block.lead * span.stride + span.col + span.lanes
    return tl.load(tl.broadcast(places, span.mask)[0], span.mask)


@helper
def load_elements(span, entry):
    return tl.load(entry + span.starts + span.lanes, span.mask)


@helper
def store_elements(span, entry, value):
    tl.store(entry + span.starts + span.lanes, value.to(entry.dtype.element_ty), span.mask)
