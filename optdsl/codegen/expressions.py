"""Prints a block's statements as expressions. A value without a name, used once, is written where it is used."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping

from sympy import Symbol

from optdsl.codegen.lines import Line, own_origin
from optdsl.codegen.names import Names
from optdsl.codegen.text import Text
from optdsl.compiler import operations as op
from optdsl.compiler.guards import Guard
from optdsl.compiler.operations import Binding, Kind
from optdsl.compiler.plan import Plan
from optdsl.compiler.rule import Origin, Statement

# Operations inside one another. C promises 63 levels of parentheses, and Triton compiles an expression by recursion.
_DEEPEST = 24


class Expressions(ABC):
    """A back end says how it spells things; this class decides what gets a variable."""

    call_depth = 1  # how many levels of `_DEEPEST` a call counts as
    spells_reductions = False  # otherwise only a flat sweep computes one, and prints it as its only term

    def __init__(
        self, plan: Plan, names: Names, live: Mapping[Symbol, Guard], given: Iterable[Symbol], roots: Iterable[Symbol]
    ) -> None:
        """`given` are loaded into variables by the caller, and `roots` are used by it once each."""
        self.plan = plan
        self.names = names
        self._live = live
        method, given = plan.method, set(given)
        computed = [method[s] for s in live if s not in given and method[s].op is not op.CONSTANT]
        uses = Counter(roots)
        self._inline: dict[Symbol, Text] = {}
        self._depths: dict[Symbol, int] = {}
        self.definitions: dict[Symbol, str] = {}
        for statement in computed:
            uses.update(self._operands(statement))
        # A value that only goes on to become the next one of its name needs no variable of its own.
        renamed = {arg for s in computed if s.op is op.SELECT for arg in s.args[1:] if method[arg].name == s.name}
        renamed |= {arg for s in computed if s.op is op.LOOP for arg in s.args[2::2]}
        for statement in computed:
            if statement.op in (op.LOOP_INDEX, op.LOOP_CARRY, op.LOOP, op.LOOP_RESULT):
                continue
            for arg in statement.args:
                if method[arg].loops != statement.loops and arg in self._inline:  # it does not change in the loop
                    self.definitions[arg] = self._inline.pop(arg).code
            symbol, text = statement.symbol, self.print(statement)
            is_nameless = not (statement.name or statement.hint) or symbol in renamed
            is_nameless &= not self.needs_variable(statement)
            is_alias = text.code.isidentifier()  # a choice with one side left
            self._depths[symbol] = 0 if is_alias else self._depth(statement, text)
            if is_alias or (is_nameless and uses[symbol] == 1 and self._depths[symbol] < _DEEPEST):
                self._inline[symbol] = text
            else:
                self.definitions[symbol] = text.code

    def _operands(self, statement: Statement) -> list[Symbol]:
        return [arg for arg, guard in self.plan.variants.operands(statement, self._live[statement.symbol]) if guard]

    def _depth(self, statement: Statement, text: Text) -> int:
        inner = max((self._depths[arg] for arg in self._operands(statement) if arg in self._inline), default=0)
        return inner + (self.call_depth if text.binding is Binding.ATOM else 1)

    @abstractmethod
    def constant(self, value: float | bool) -> Text: ...

    @abstractmethod
    def spelling(self, statement: Statement) -> str: ...

    @abstractmethod
    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text: ...

    def needs_variable(self, statement: Statement) -> bool:
        return False

    def operand(self, statement: Statement, position: int) -> Text:
        return self.text(statement.args[position])

    def text(self, symbol: Symbol) -> Text:
        statement = self.plan.method[symbol]
        if statement.op is op.CONSTANT:
            return self.constant(statement.detail)
        return self._inline.get(symbol) or Text(self.names[symbol])

    def use(self, symbol: Symbol) -> str:
        return self.text(symbol).code

    def origins(self, symbol: Symbol) -> set[Origin]:
        """The spec's statements behind a value's expression: its own, and those of the named values written in it."""
        method, found, pending = self.plan.method, set(), [symbol]
        while pending:
            statement = method[pending.pop()]
            if statement.origin and (statement.symbol == symbol or statement.name):
                found.add(statement.origin)
            pending += [arg for arg in self._operands(statement) if self._is_written_out(arg)]
        return found

    def definition(self, symbol: Symbol, code: str) -> Line:
        """`code` gives the value its variable."""
        return Line(self._live[symbol], code, symbol, self.origins(symbol))

    def store(self, symbol: Symbol, when: Guard, code: str) -> Line:
        """`code` stores the value, or adds its operand to it if it is a reduction."""
        statement = self.plan.method[symbol]
        if statement.op.kind is Kind.REDUCTION and symbol not in self._depths:
            return Line(when, code, symbol, own_origin(statement))
        return Line(when, code, symbol, self.origins(symbol) if self._is_written_out(symbol) else set())

    def _is_written_out(self, symbol: Symbol) -> bool:
        return symbol in self._inline and self._depths[symbol] > 0

    def print(self, statement: Statement) -> Text:
        if self.plan.variants.is_static(statement):
            guards = self.plan.variants.operands(statement, self._live[statement.symbol])
            sides = [self.operand(statement, side) for side, (_, guard) in enumerate(guards, 1) if guard]
            if len(set(sides)) == 1:
                return sides[0]
            return self.static_choice(self.names.flags[statement.args[0]], *sides)
        if statement.op.kind is Kind.REDUCTION and not self.spells_reductions:
            return self.operand(statement, 0)
        is_swept = statement.symbol not in self.plan.staging.in_torch
        if statement.op is op.NARROW and is_swept and self.plan.widths.get(statement.symbol) == "unit":
            return self.operand(statement, 0)  # it is rounded as it is handed over, and perhaps to float16
        spelling = self.spelling(statement)
        operands = [self.operand(statement, position) for position in range(len(statement.args))]
        if not spelling.startswith("{0} "):
            return Text(spelling.format(*(operand.code for operand in operands), detail=statement.detail))
        # Floating point is not associative, so a right operand of equal rank keeps its parentheses.
        binding, (left, right) = statement.op.binding, operands
        return Text(spelling.format(left.within(binding), right.within(binding + 1)), binding)
