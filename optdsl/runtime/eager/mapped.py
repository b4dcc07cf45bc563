"""Steps small members of one shape together under `torch.vmap`, for a rule with reductions, which cannot join them."""

from collections.abc import Callable

import torch

from optdsl.interface import PARAMETER_COLUMN, STEP_COLUMN
from optdsl.runtime.backend.runner import Columns, Inputs, Work, as_float64
from optdsl.runtime.backend.stages import run_stages
from optdsl.runtime.eager.batches import BATCH, SMALL, Tensors
from optdsl.runtime.eager.cohorts import Cohorts, select
from optdsl.runtime.eager.update import Update
from optdsl.runtime.params.member import Member

Load = Callable[[Member, Tensors], Update]

_FEWEST_MEMBERS = 8  # a mapped update costs about as much as four plain ones


class Mapped:
    """The part of a bucket's step that is taken on stacks. Its formats must be stored by a plain copy."""

    def __init__(self, work: Work, members: list[Member], columns: Columns, written: list[int]) -> None:
        """`written` are the columns that the method writes."""
        self._work, self._members, self._written = work, members, written
        self._cohorts = Cohorts(members, columns, [STEP_COLUMN])

    def run(self, inputs: Inputs, load: Load) -> list[int]:
        """Returns the positions of the members that are left to be stepped one by one."""
        left = self._cohorts.apart.copy()
        for cohort in self._cohorts.find(inputs.columns):
            for (shape, _), positions in cohort.items():
                if shape.numel() >= SMALL or len(positions) < _FEWEST_MEMBERS:
                    left += positions
                    continue
                height = 2 * BATCH // shape.numel()
                for part in (positions[start : start + height] for start in range(0, len(positions), height)):
                    self._run_stack(self._members[part[0]], select(inputs.columns, part), inputs, load)
        return sorted(left)

    def _run_stack(self, member: Member, columns: Columns, inputs: Inputs, load: Load) -> None:
        first = {column: tensors[0] for column, tensors in columns.items()}
        scalars = {stored.column: stored.name for stored in member.stored if not stored.domain}

        def compute(tensors: Tensors) -> Tensors:
            # A load reads scalars, which a stack does not allow. So it gets the first member's, to be replaced.
            update = load(member, tensors | {column: first[column] for column in (STEP_COLUMN, *scalars)})
            update.frame.state |= {name: tensors[column] for column, name in scalars.items()}
            update.as_floats = frozenset()
            run_stages(self._work.rule, self._work.method, [update])
            frame = update.frame
            new = {stored.column: frame.new[stored.name] for stored in member.stored if stored.name in frame.new}
            new |= {PARAMETER_COLUMN: frame.new_parameter, STEP_COLUMN: frame.step}
            values = {c: as_float64(new[c], member.device) if not first[c].ndim else new[c] for c in self._written}
            return {column: value.reshape(first[column].shape) for column, value in values.items()}

        results = torch.vmap(compute)({c: torch.stack(tensors) for c, tensors in columns.items() if c != STEP_COLUMN})
        inputs.before_storing()
        for column, stack in results.items():
            torch._foreach_copy_(columns[column], stack.unbind())
