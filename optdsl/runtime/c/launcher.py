"""Loads the C kernel for a bucket, and calls it."""

import ctypes
from array import array
from dataclasses import dataclass
from functools import partial
from importlib import resources

import torch

from optdsl import interface
from optdsl.runtime.backend.kernel_runner import KernelRunner
from optdsl.runtime.backend.runner import Backend, Call, Columns, Inputs, UnavailableError, Work
from optdsl.runtime.backend.tables import Heading, Matrices, Tile, Tiling, Widths, is_flattened, tiling_start
from optdsl.runtime.c import forks, products, torch_library
from optdsl.runtime.c.library import address, compiled
from optdsl.runtime.params import draws, storage
from optdsl.runtime.params.member import Member
from optdsl.runtime.rule.description import DOMAINS, Domain

# Blocks do not depend on the number of threads, so neither do the bits of a reduction.
FLAT_BLOCK = 16384
_FEWEST_ROWS_FOR_COLUMNS = 64  # keeps the partial column sums small beside the parameter
_SMALL = 2 * FLAT_BLOCK  # elements of a member whose tensors fit a core's cache, and which one thread steps alone

_SIZES = ("count", "threads", "small_elements", *Widths._fields)
# The headers declare their structures and constants from these.
TABLE_MACROS = {
    "OD_SIZE_FIELDS": ",".join(_SIZES),
    "OD_HEADING_FIELDS": ",".join(Heading._fields),
    "OD_TILING_FIELDS": ",".join(Tiling._fields),
    "OD_DOMAIN_NAMES": ",".join(f"OD_{name.upper()}" for name in DOMAINS),
    "OD_NUMBER_NAMES": ",".join(f"OD_{name.upper()}" for name in interface.RUNTIME_NUMBERS),
    "OD_SLOT_NAMES": ",".join(f"OD_{name.upper()}" for name in interface.RUNTIME_SLOTS),
    "OD_GRADIENT_COLUMN": interface.GRADIENT_COLUMN,
    "OD_GRADIENT_FORMAT": f"FORMAT_{interface.GRADIENT_COLUMN}",
    "OD_STEP_COLUMN": interface.STEP_COLUMN,
    "OD_SMALL": _SMALL,
    "OD_CODE_BLOCK": storage.BLOCK,
    "OD_PACKED_BLOCK": storage.PACKED_BLOCK,
    "OD_ROOT_HALF_BITS": draws.ROOT_HALF_BITS,
    **{f"OD_{name}": ",".join(map(repr, getattr(draws, name))) for name in ("CENTRE", "TAILS", "LOGARITHM")},
}


class _Launch(ctypes.Structure):
    """The argument of a C kernel, which launch.h declares as `od_launch`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*_SIZES, "first", "stop", "skips_small")),
        *(
            (name, ctypes.c_void_p)
            for name in ("parallel", "pointers", "geometry", "numbers", "slots", "scratch", "partials")
        ),
        ("owners", ctypes.c_void_p * len(DOMAINS)),
        ("elements", ctypes.c_int64 * len(DOMAINS)),
    )


@dataclass
class _Tiler:
    """Blocks of whole rows."""

    flattens: bool

    def flat_block(self, numel: int) -> int:
        return FLAT_BLOCK

    def tile(self, domain: Domain, matrices: Matrices, reduces_cols: bool) -> Tile:
        cols = max(matrices[2], 1)
        return Tile(1, max(FLAT_BLOCK // cols, _FEWEST_ROWS_FOR_COLUMNS if reduces_cols else 1), cols, storage.BLOCK)


class CRunner(KernelRunner):
    """Runs a bucket's stages by calls into its compiled library."""

    product_kernel = staticmethod(products.bind)

    def __init__(self, library: ctypes.CDLL, tiler: _Tiler, work: Work, members: list[Member], inputs: Inputs) -> None:
        super().__init__(work, members, inputs, tiler)
        tables = self.tables
        self.slots = torch.frombuffer(tables.slots, dtype=torch.float64).view(self.row_count, -1)
        self._library = library
        blocks = [len(tables.owners[domain]) for domain in DOMAINS]
        self._partials = array("d", [0.0]) * (max(blocks) * tables.widths.partials_width)
        sizes = tables.geometry[
            tiling_start("elements") + Tiling._fields.index("numel") :: tables.widths.geometry_width
        ]
        self._launch = _Launch(
            count=self.row_count,
            stop=self.row_count,
            small_elements=sum(size for size in sizes if size <= _SMALL),
            **tables.widths._asdict(),
            parallel=torch_library.parallel_entry(),
            pointers=address(self.pointers),
            geometry=address(tables.geometry),
            numbers=address(self.numbers.values),
            slots=address(tables.slots),
            partials=address(self._partials),
            owners=tuple(address(tables.owners[domain]) for domain in DOMAINS),
            elements=tuple(tables.elements[domain] for domain in DOMAINS),
        )

    def start(self, columns: Columns, gradient_pointers: "array[int]") -> None:
        super().start(columns, gradient_pointers)
        self._launch.threads = 1 if forks.is_forked() else torch.get_num_threads()

    def measure_gradients(self) -> None:
        self._library.od_measure_gradients(ctypes.byref(self._launch))

    def send_numbers(self) -> None:
        values = self.numbers.values
        for places, tensor in self.numbers.tensors:
            values[places] = array("d", [tensor.item()]) * len(values[places])
        self._launch.scratch = None if self.scratch is None else self.scratch.data_ptr()

    def bind_launches(self, index: int) -> list[Call]:
        """Stages between which the host has nothing to do are one call, which stands with the last of them."""
        if self._can_wait(index):
            return []
        first = index
        while first and self._can_wait(first - 1):
            first -= 1
        return [partial(self._library.od_run, ctypes.byref(self._launch), first, index)]

    def _can_wait(self, index: int) -> bool:
        """Whether a stage can run in one call with the next, since nothing but that reads its results."""
        stages = self.work.method.stages
        code = stages[index].torch_code
        is_read = stages[index].totals or (code and code.when(self.variant)) or self.members[0].sharding
        return index + 1 < len(stages) and not is_read


def load(work: Work) -> Backend:
    if work.device.type != "cpu":
        raise UnavailableError(f"C kernels run on the CPU, not on {work.device.type}")
    try:
        source = (resources.files(work.rule.package or "") / f"{work.method.stem}.c").read_text(encoding="utf-8")
    except OSError as error:
        raise UnavailableError(f"the kernel's source is missing from its package: {error}") from None
    formats = dict(work.formats)
    flags = {f"IF_{name.upper()}": int(value) for name, value in work.variant._asdict().items()}
    flags |= {name: form.number for name, form in work.scratch_formats.items()}
    flags["OD_FLATTENS"] = int(work.may_flatten)
    macros = {name: value for name, value in flags.items() if name in source}  # the others need no kernel of their own
    macros["OD_DOUBLE"] = int(formats[interface.PARAMETER_COLUMN].dtype is torch.float64)
    for column in range(0, work.rule.column_count, 2):
        macros[f"FORMAT_{column}"] = formats[column].number if column in formats else storage.ABSENT
    defines = tuple(f"-D{name}={value}" for name, value in (macros | TABLE_MACROS).items())
    library, tiler = compiled(source, defines), _Tiler(bool(macros.get("OD_FLATTENS")))
    return Backend(
        "c",
        partial(CRunner, library, tiler),
        FLAT_BLOCK,
        lambda shape: frozenset({(library, is_flattened(tiler, shape))}),
    )
