"""Identifiers for a Plan's values and flags that are safe in Python, Triton and C, and close to the author's."""

import keyword
import re
import unicodedata
from collections import Counter

from sympy import Symbol

from optdsl.compiler import operations as op
from optdsl.compiler.plan import Plan
from optdsl.compiler.rule import Method, Statement

_C_WORDS = """
    alignas alignof asm auto bool case char complex const constexpr default do double enum errno extern false float
    goto i386 inline int linux long math_errhandling nullptr real register restrict short signed sizeof static
    static_assert struct switch thread_local true typedef typeof union unix unsigned vector void volatile pixel
"""
# What the templates call their own variables. In C, the others begin with `od_`.
_TEMPLATE_WORDS = """
    block col count frame geometry i index int lead mask math member numbers offsets ops partials pointers range row
    runtime scratch slots span tile tl triton values variant
"""
RESERVED = frozenset((*keyword.kwlist, *_C_WORDS.split(), *_TEMPLATE_WORDS.split(), "l", "o"))
_LONGEST = 28
_RESULTS = {
    op.ADD: "sum",
    op.SUB: "difference",
    op.MUL: "product",
    op.DIV: "quotient",
    op.SQRT: "root",
    op.SELECT: "choice",
    op.SUM: "reduced",
    op.AMAX: "largest",
    **dict.fromkeys((op.LT, op.LE, op.GT, op.GE, op.EQ, op.NE, op.BOTH, op.EITHER, op.NEGATE), "condition"),
}


def identifier(name: str) -> str:
    """`name` in lower-case ASCII: `β1` is `beta1`. Upper case is left to the generated code's constants."""
    letters = (c if c.isascii() else unicodedata.name(c, "u").split()[-1] for c in name)
    text = re.sub(r"[^a-z0-9]+", "_", "".join(letters).lower()).strip("_")[:_LONGEST].rstrip("_")
    return text if text[:1].isalpha() and not text.startswith("od_") and not text.endswith("_t") else f"v_{text}_"


class Namer:
    def __init__(self, taken: frozenset[str] = RESERVED) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = stem = identifier(wish)
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Names:
    def __init__(self, plan: Plan) -> None:
        method, namer = plan.method, Namer()
        # The author's names go first, so that a made-up name never takes one.
        ordered = sorted(method.statements, key=lambda s: (s.name is None and s.op is not op.QUESTION, bool(s.args)))
        self._values = {s.symbol: namer.fresh(s.name or _wish(method, s)) for s in ordered if s.op is not op.CONSTANT}
        self._values |= {s.symbol: namer.fresh("constant") for s in ordered if s.op is op.CONSTANT}
        flag_namer = Namer(frozenset((*keyword.kwlist, "count", "index")))  # a variant is a named tuple
        self.flags = {flag: flag_namer.fresh(_describe(method, method[flag], 2)) for flag in plan.variants.flags}
        tensor_namer = Namer(frozenset(("parameter", "gradient")))
        self.tensors = {column: tensor_namer.fresh(name) for name, column in plan.columns.items() if column}

    def __getitem__(self, symbol: Symbol) -> str:
        return self._values[symbol]


def _wish(method: Method, statement: Statement) -> str:
    if not statement.args:
        return _describe(method, statement, 0)
    return "turn" if statement.op is op.LOOP_INDEX else _RESULTS.get(statement.op, statement.op.name)


def _describe(method: Method, statement: Statement, depth: int) -> str:
    detail = statement.detail
    if statement.op is op.CONSTANT:
        return f"{detail:g}"
    if statement.name:
        return statement.name
    if statement.op is op.QUESTION:
        subject = "_".join((detail.hyperparameter, *map(str, detail.path)))
        return subject if detail.asks in ("number", "truth") else f"{subject}_{detail.asks}_{detail.argument}"
    if statement.op is op.FACT:
        return f"shape_{detail.axis}" if detail.name == "shape" else str(detail.name)
    if statement.op is op.IS_NEW:
        return f"{detail.name}_is_new"
    parts = [_describe(method, method[arg], depth - 1) for arg in statement.args] if depth else []
    return "_".join((*parts[:1], statement.op.name, *parts[1:]))
