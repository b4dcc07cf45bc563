"""Prints a block's statements as expressions. A value without a name, used once, is written where it is used."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sympy import Symbol

from optdsl.codegen.names import Names
from optdsl.compiler import operations as op
from optdsl.compiler.guards import Guard
from optdsl.compiler.operations import Binding, Kind
from optdsl.compiler.plan import Plan
from optdsl.compiler.rule import Statement


@dataclass(frozen=True)
class Text:
    code: str
    binding: Binding = Binding.ATOM

    def within(self, binding: int) -> str:
        return self.code if self.binding >= binding else f"({self.code})"


class Expressions(ABC):
    """A back end says how it spells things; this class decides what gets a variable."""

    width = 76  # leaves room on a line for indentation and a name

    def __init__(
        self, plan: Plan, names: Names, live: Mapping[Symbol, Guard], given: Iterable[Symbol], roots: Iterable[Symbol]
    ) -> None:
        """`given` are loaded into variables by the caller, and `roots` are used by it once each."""
        self.plan = plan
        self.names = names
        self._live = live
        given = set(given)
        computed = [plan.method[s] for s in live if s not in given and plan.method[s].op is not op.CONSTANT]
        uses = Counter(roots)
        self._inline: dict[Symbol, Text] = {}
        self.definitions: dict[Symbol, str] = {}
        for statement in computed:
            uses.update(arg for arg, guard in plan.variants.operands(statement, live[statement.symbol]) if guard)
        # A value that only goes on to become the next one of its name needs no variable of its own.
        renamed = {arg for s in computed if s.op is op.SELECT for arg in s.args[1:] if plan.method[arg].name == s.name}
        renamed |= {arg for s in computed if s.op is op.LOOP for arg in s.args[2::2]}
        for statement in computed:
            if statement.op in (op.LOOP_INDEX, op.LOOP_CARRY, op.LOOP, op.LOOP_RESULT):
                continue
            for arg in statement.args:
                if plan.method[arg].loops != statement.loops:  # keep what does not change out of the loop
                    self._give_variable(arg)
            text = self.fitted(statement)
            is_nameless = statement.name is None or statement.symbol in renamed
            is_alias = text.code.isidentifier()  # a choice with one side left
            if is_alias or (is_nameless and uses[statement.symbol] == 1 and len(text.code) <= self.width):
                self._inline[statement.symbol] = text
            else:
                self.definitions[statement.symbol] = text.code

    @abstractmethod
    def constant(self, value: float | bool) -> Text: ...

    @abstractmethod
    def spelling(self, statement: Statement) -> str: ...

    @abstractmethod
    def static_choice(self, flag: str, if_true: Text, if_false: Text) -> Text: ...

    def operand(self, statement: Statement, position: int) -> Text:
        return self.text(statement.args[position])

    def text(self, symbol: Symbol) -> Text:
        statement = self.plan.method[symbol]
        if statement.op is op.CONSTANT:
            return self.constant(statement.detail)
        return self._inline.get(symbol) or Text(self.names[symbol])

    def use(self, symbol: Symbol) -> str:
        return self.text(symbol).code

    def shorten(self, symbol: Symbol, room: int) -> None:
        """Give the value a variable if it would take more than `room` characters where it is used."""
        if symbol in self._inline and len(self._inline[symbol].code) > room:
            self._give_variable(symbol)

    def _give_variable(self, symbol: Symbol) -> None:
        if symbol in self._inline:
            self.definitions[symbol] = self._inline.pop(symbol).code

    def fitted(self, statement: Statement) -> Text:
        while len((text := self.print(statement)).code) > self.width:
            if not (inlined := [arg for arg in statement.args if arg in self._inline]):
                break
            self._give_variable(max(inlined, key=lambda arg: len(self._inline[arg].code)))
        return text

    def print(self, statement: Statement) -> Text:
        if self.plan.variants.is_static(statement):
            guards = self.plan.variants.operands(statement, self._live[statement.symbol])
            sides = [self.operand(statement, side) for side, (_, guard) in enumerate(guards, 1) if guard]
            if len(set(sides)) == 1:
                return sides[0]
            return self.static_choice(self.names.flags[statement.args[0]], *sides)
        spelling = self.spelling(statement)
        operands = [self.operand(statement, position) for position in range(len(statement.args))]
        if not spelling.startswith("{0} "):
            detail = statement.detail if statement.op.kind is Kind.REDUCTION else None
            return Text(spelling.format(*(operand.code for operand in operands), detail=detail))
        # Floating point is not associative, so a right operand of equal rank keeps its parentheses.
        binding, (left, right) = statement.op.binding, operands
        return Text(spelling.format(left.within(binding), right.within(binding + 1)), binding)
