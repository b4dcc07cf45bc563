"""What is shared while one method is read: the emitters, the faults so far and the stack of helpers."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import (
    AlreadyReportedError,
    Diagnostic,
    FaultError,
    LimitError,
    Span,
    SpecError,
    diagnose,
)
from optdsl.compiler.frontend.builder import Builder
from optdsl.compiler.frontend.builtins import Builtins
from optdsl.compiler.frontend.draws import Draws
from optdsl.compiler.frontend.matrices import Matrices
from optdsl.compiler.frontend.parts import Body
from optdsl.compiler.frontend.semantics import Semantics
from optdsl.compiler.frontend.tensors import Tensors
from optdsl.compiler.frontend.values import Scope, Value
from optdsl.compiler.problems import Problem
from optdsl.lang import helpers

T = TypeVar("T")


@dataclass
class Frame:
    """One function being read."""

    scope: Scope
    variables: dict[str, Value] = field(default_factory=dict)
    origins: dict[str, frozenset[tuple[str, Span]]] = field(default_factory=dict)  # the assignments in force
    stored: tuple[str, ...] | None = None  # in a rule, the names whose last values are its result
    body: Body | None = None  # in a rule, its place among the parts


class Context:
    def __init__(self, span: Span, *, matrix_view: bool = False, gradient: str = "g") -> None:
        self.builder = Builder(span, matrix_view)
        self.semantics = Semantics(self.builder)
        self.tensors = Tensors(self.builder, matrix_view)
        self.matrices = Matrices(self.tensors)
        self.open_loops: list[Value] = []
        self.draws = Draws(self.semantics, self.open_loops)
        self.builtins = Builtins(self.semantics, self.tensors, self.matrices, self.draws)
        self.gradient = gradient
        self.roles: dict[str, str] = {}
        self.faults: list[Diagnostic] = []
        self.calls: list[tuple[str, int]] = []
        self.open_bases = 0
        self.whole_steps: dict[frozenset[Value], Value] = {}  # a base's new parameter, by the old one and its change
        self.assigned: dict[tuple[str, Span], bool] = {}  # whether it is in a helper
        self.read: set[tuple[str, Span]] = set()
        self._depth = 0

    def attempt(self, frame: Frame, node: ast.AST, action: Callable[[], T], fallback: T) -> T:
        """Run `action` at `node`. A fault is recorded there, and reading goes on with `fallback`."""
        outer = self.builder.span
        if frame.scope.source.path != helpers.__file__:  # what goes wrong in our helpers is shown at their call
            self.builder.span = frame.scope.source.span(node)
        self._depth += 1
        try:
            self.semantics.spend()
            if self._depth > limits.NESTING:
                raise RecursionError
            return action()
        except RecursionError:
            advice = "split long expressions and chains of conditions into several statements"
            fault = LimitError(Problem.TOO_LARGE, what="the nesting", limit=limits.NESTING, advice=advice)
            raise self._give_up(fault) from None
        except LimitError as fault:
            raise self._give_up(fault) from None
        except FaultError as fault:
            if (found := diagnose(fault.problem, fault.span or self.builder.span, **fault.fields)) not in self.faults:
                self.faults.append(found)
            if len(self.faults) >= limits.FAULTS:
                raise SpecError(self.faults) from None
            return fallback
        except AlreadyReportedError:
            return fallback
        finally:
            self._depth -= 1
            self.builder.span = outer

    def _give_up(self, fault: FaultError) -> SpecError:
        return SpecError([*self.faults, diagnose(fault.problem, self.builder.span, **fault.fields)])
