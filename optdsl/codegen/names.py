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
    aligned interpreter_semantic runtime scratch slots span tables tile tl triton values variant
"""
RESERVED = frozenset((*keyword.kwlist, *_C_WORDS.split(), *_TEMPLATE_WORDS.split(), "l", "o"))
_LONGEST = 32
_LONGEST_MADE_UP = 28
_UNKNOWN = "?"
_WORDS = {
    op.ADD: "plus",
    op.SUB: "minus",
    op.MUL: "times",
    op.DIV: "over",
    op.POW: "to",
    op.EQ: "is",
    op.NE: "is_not",
    op.LT: "below",
    op.GT: "above",
    op.LE: "at_most",
    op.GE: "at_least",
    op.BOTH: "and",
    op.EITHER: "or",
    op.NEGATE: "not",
}
_RESULTS = {
    op.ADD: "added",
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
    """A value is named when it is first asked for, so that the numbers at the ends of names stay small."""

    def __init__(self, plan: Plan) -> None:
        self._method = method = plan.method
        self._namer = Namer()
        self._values: dict[Symbol, str] = {}
        self._results = {symbol: name for name, symbol in method.results.items() if method[symbol].args}
        for statement in method.statements:  # the inputs go first, so that they keep the author's names
            if not statement.args and statement.op is not op.CONSTANT:
                self._values[statement.symbol] = self._namer.fresh(_describe(method, statement, 0))
        flag_namer = Namer(frozenset((*keyword.kwlist, "bool", "count", "index")))  # a variant is a named tuple
        self.flags = {flag: flag_namer.fresh(_describe(method, method[flag], 2)) for flag in plan.variants.flags}
        tensor_namer = Namer(RESERVED | {"parameter", "gradient"})
        self.tensors = {column: tensor_namer.fresh(name) for name, column in plan.columns.items() if column}

    def __getitem__(self, symbol: Symbol) -> str:
        if (result := self._method[symbol]).op is op.LOOP_RESULT:  # it stays in the variable that carried it
            return self[self._method[result.args[0]].args[1 + 2 * result.detail]]
        if symbol not in self._values:
            self._values[symbol] = self._namer.fresh(self._wish(self._method[symbol]))
        return self._values[symbol]

    def _wish(self, statement: Statement) -> str:
        if statement.symbol in self._results and statement.name == self._results[statement.symbol]:
            return f"new_{statement.name}"
        if statement.op is op.LOOP_INDEX:
            return statement.name or "turn"
        if statement.op is op.CONSTANT:
            return "constant"
        descriptions = (_describe(self._method, statement, depth) for depth in (3, 2, 1))
        fitting = (text for text in descriptions if len(text) <= _LONGEST_MADE_UP and text.isidentifier())
        return statement.name or statement.hint or next(fitting, _RESULTS.get(statement.op, statement.op.name))


def _describe(method: Method, statement: Statement, depth: int) -> str:
    """The value in words, as in `one_minus_beta1`."""
    detail = statement.detail
    if statement.op is op.CONSTANT:
        return "one" if detail == 1 else f"{detail:g}".replace("-", "minus_")
    if name := statement.name or statement.hint:
        return name
    if statement.op is op.QUESTION:
        subject = "_".join((detail.hyperparameter, *map(str, detail.path)))
        words = {"number": "", "truth": "", "length": "_length"}
        return subject + words.get(detail.asks, f"_is_{detail.argument}")
    if statement.op is op.FACT:
        name = f"shape_{detail.axis}" if detail.name == "shape" else str(detail.name)
        return f"{detail.state}_{name}" if detail.state else name
    if statement.op is op.IS_NEW:
        return f"{detail.name}_is_new"
    if not depth or len(statement.args) > 2:
        return _UNKNOWN
    parts = [_describe(method, method[arg], depth - 1) for arg in statement.args]
    word = _WORDS.get(statement.op, statement.op.name)
    if statement.op is op.MUL and statement.args[0] == statement.args[1]:
        return f"{parts[0]}_squared"
    if statement.op is op.DIV and parts[0] == "one":
        return f"inverse_{parts[1]}"
    return "_".join((*parts[:-1], word, parts[-1]))
