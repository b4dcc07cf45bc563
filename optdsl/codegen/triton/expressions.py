"""Spells a block's values in Triton."""

import math
import struct

from optdsl.codegen.conditions import Logic
from optdsl.codegen.expressions import Expressions
from optdsl.codegen.text import Text, literal
from optdsl.compiler import operations as op
from optdsl.compiler.operations import Binding
from optdsl.compiler.rule import Statement

LOGIC = Logic("IF_{upper}")


def _is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def _is_plain_float32(value: float) -> bool:
    is_normal = 1e-30 < abs(value) < 1e30
    return struct.unpack("f", struct.pack("f", value)) == (value,) if is_normal else repr(value) == "0.0"


class TritonExpressions(Expressions):
    def constant(self, value: float | bool) -> Text:
        if isinstance(value, bool):
            return Text(f"tl.full((), {int(value)}, tl.int1)")
        if _is_negative_zero(value):  # Triton makes every zero constant positive
            return Text("ops.neg(ops.real(block, 0.0))")
        return Text(f"ops.real(block, {literal(value)})")

    def operand(self, statement: Statement, position: int) -> Text:
        """Triton may round a bare literal to float32, so only those that this leaves alone are written bare."""
        own, other = (self.plan.method[statement.args[i]] for i in (position, position - 1))
        is_infix = self.spelling(statement).startswith("{0} ")
        is_lone_constant = own.op is op.CONSTANT and other.op is not op.CONSTANT and not own.is_condition
        is_yoda = position == 0 and statement.op.gives_condition  # which linters object to
        if is_infix and is_lone_constant and not is_yoda and _is_plain_float32(own.detail):
            return Text(literal(own.detail))
        return super().operand(statement, position)

    def spelling(self, statement: Statement) -> str:
        return statement.op.triton

    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text:
        return Text(f"{if_true.within(Binding.OR)} if {LOGIC.name(flag)} else {if_false.code}", Binding.CHOICE)


class ElementExpressions(TritonExpressions):
    """Those of a sweep over elements. Beside coded state, whose own error is far larger, it may approximate."""

    def spelling(self, statement: Statement) -> str:
        exact = statement.op.triton
        return f"{exact[:-1]}, LAYOUT.coded)" if statement.op in (op.DIV, op.SQRT) else exact
