"""Gives each chunk a row of its own in a kernel's tables, so that the kernel takes it for a parameter."""

import math
from array import array
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise

import torch

from optdsl.interface import GRADIENT_COLUMN, STEP_COLUMN
from optdsl.runtime.backend.runner import Columns
from optdsl.runtime.backend.tables import spaced
from optdsl.runtime.commit import outside_inference_mode
from optdsl.runtime.params import storage, strides
from optdsl.runtime.params.member import Member

_FAR = 64  # elements


def placed_runs(member: Member) -> list[Member]:
    """The member's runs, each with how its chunks lie in memory. Empty if no kernel can follow that."""
    if (chunking := member.local_chunking) is None:
        return [member]
    runs, param = member.runs(), member.local_param
    for run, cut in zip(runs, chunking.runs, strict=True):
        first = param.narrow(chunking.dim, cut.start, cut.size if cut.count else 0)
        if (found := strides.lines(first, storage.swept_shape(run.rule, run.shape)[-1])) is None:
            return []
        run.transposition, run.gap = found
        run.pace = 1 + run.gap * bool(run.transposition and param.is_contiguous())
    return runs


def obstacle(member: Member, runs: list[Member], draws: bool) -> str | None:
    """Why a kernel cannot take this member's chunks, if it cannot."""
    if member.chunking is None:
        return None
    if (chunking := member.local_chunking) is None:
        return "its chunks are not whole on a rank, or count in a sum over the model, so it is gathered"
    if not math.prod(chunking.shape):
        return "its chunks have no elements here"
    is_plain, is_coded = member.local_param.is_contiguous(), any(s.format.code for s in member.stored if s.is_swept)
    is_strided = any(run.gap for run in runs) and (member.dtype.is_complex or member.numel >= 2**31)
    if not runs or is_strided or not (is_plain or member.transposition):
        return "a chunk does not lie in memory as rows or as columns"
    if member.device.type == "cpu" and any(run.gap >= _FAR and (run.transposition or (0,))[0] == 1 for run in runs):
        return "its chunks are single columns, and a kernel would miss the cache at each element"
    needs_indices = is_coded or draws or (not is_plain and any(stored.format.is_random for stored in member.stored))
    if needs_indices and math.prod(chunking.shape[: chunking.dim]) > 1:
        return "codes and random numbers follow the whole parameter's rows, which its chunks cut"
    if len({run.variant for run in runs}) > 1:
        return "its chunks differ in their variant"
    row_lengths = {storage.swept_shape(member.rule, each.local_shape)[-1] for each in (member, *runs)}
    if is_coded and len(row_lengths) > 1 and any(length % storage.BLOCK for length in row_lengths):
        return "the blocks of its 8-bit state do not follow the rows of its chunks"
    return None


class ChunkRows:
    """Turns the addresses of members' tensors into those of their chunks."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._runs = [member.runs() for member in members]
        # A kernel adds one to the count of each row. A member's first row has the real count, and the others copies.
        counts = [sum(run.count for run in runs) for runs in self._runs]
        self.rows = [slice(*pair) for pair in pairwise(accumulate(counts, initial=0))]  # of each member
        with outside_inference_mode():
            self._counts = torch.empty(sum(counts), dtype=torch.float64, device=members[0].device).split_with_sizes(
                counts
            )

    def pointers(self, columns: Columns, column: int) -> "array[int]":
        pointers = array("q")
        for member, runs, tensor, copies in zip(self._members, self._runs, columns[column], self._counts, strict=True):
            if column == STEP_COLUMN:
                pointers += array("q", [tensor.data_ptr()]) + spaced(copies.data_ptr() + 8, 8, len(copies) - 1)
            else:
                for start, stride, count in _stretches(member, runs, column, tensor.nbytes):
                    pointers += spaced(tensor.data_ptr() + start, stride, count)
        return pointers

    def copy_counts(self, columns: Columns) -> None:
        for copies, count in zip(self._counts, columns[STEP_COLUMN], strict=True):
            copies.copy_(count)


def _stretches(member: Member, runs: list[Member], column: int, size: int) -> Iterator[tuple[int, int, int]]:
    """For each run: where it starts in a tensor of `size` bytes, the bytes of one chunk, and their number."""
    alike = (each.columns for each in member.stored if each.domain == "elements" and not each.format.code)
    if (chunking := member.local_chunking) and column in (GRADIENT_COLUMN, *chain(*alike)):  # it lies as the parameter
        stride = member.local_param.stride(chunking.dim) * size // math.prod(member.local_shape)
        yield from ((run.start * stride, run.size * stride, run.count) for run in chunking.runs)
        return
    stored = next((each for each in member.stored if each.column == column and each.shape is not None), None)
    shares = list(map(math.prod, member.own_shapes(stored) if stored else member.seen_shapes()))
    whole, before = sum(share * run.count for share, run in zip(shares, runs, strict=True)), 0
    for share, run in zip(shares, runs, strict=True):
        yield size * before // whole, size * share // whole, run.count
        before += share * run.count
