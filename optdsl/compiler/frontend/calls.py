"""Matches a call's arguments to a function's, and inlines helpers."""

import ast
import inspect
from inspect import Parameter

from sympy import Symbol

from optdsl.compiler import limits
from optdsl.compiler.diagnostics import AlreadyReportedError, FaultError, LimitError
from optdsl.compiler.frontend import habits, sequences
from optdsl.compiler.frontend.bases import RunBody, call_base
from optdsl.compiler.frontend.context import Context, Frame
from optdsl.compiler.frontend.expressions import Expressions
from optdsl.compiler.frontend.live_scope import live_value
from optdsl.compiler.frontend.parts import Base
from optdsl.compiler.frontend.values import POISON, Builtin, Function, Setting, Value, describe
from optdsl.compiler.problems import Problem
from optdsl.compiler.rule import Call


class Calls:
    def __init__(self, run_body: RunBody) -> None:
        self._run_body = run_body

    def __call__(self, caller: Expressions, node: ast.Call) -> Value:
        context = caller.context
        callee = caller.evaluate(node.func)
        values = [caller.evaluate(arg.value if isinstance(arg, ast.Starred) else arg) for arg in node.args]
        keywords = {keyword.arg or "**": caller.evaluate(keyword.value) for keyword in node.keywords}

        def call(callee: Value) -> Value:
            if isinstance(callee, Base):
                return call_base(context, caller.frame, callee, values, keywords, self._run_body)
            if isinstance(callee, Builtin):
                name, signature, given = callee.name, context.builtins.signature(callee.name), list(callee.bound)
                habits.check_meaning(callee, values, keywords)
                if keywords.get("keepdim") is True:  # axes are always kept
                    del keywords["keepdim"]
            elif isinstance(callee, Function):
                name, signature, given = callee.node.name, _signature(callee), []
            else:
                advice = "write a product with `*`; and a name that was assigned hides the function of that name"
                raise FaultError(Problem.WRONG_KIND, expected="a function", found=describe(callee), advice=advice)
            for position, (arg, value) in enumerate(zip(node.args, values, strict=True)):
                room = len(signature.parameters) - len(given) - len(keywords) - len(values[position + 1 :])
                given += _spread(context, value, room) if isinstance(arg, ast.Starred) else [value]
            try:
                bound = signature.bind(*given, **keywords)
            except TypeError as error:
                shown = f"{name}({', '.join(signature.parameters)})"
                raise FaultError(Problem.ARGUMENTS, reason=str(error), signature=shown) from None
            if isinstance(callee, Builtin):
                result = context.builtins.call(name, bound)
            else:
                result = self._inline(context, callee, bound)
            is_helper = isinstance(callee, Function)
            subject = given[0] if given and isinstance(given[0], Symbol) else None
            # An operation's name and its subject say what a value is only if no other value went into it.
            is_telling = is_helper or not any(isinstance(value, Symbol) for value in given[1:])
            if is_telling and result not in given and not context.builder.is_condition(result):
                context.builder.annotate(result, call=Call(name, subject, is_helper))
            return result

        return context.semantics.each(callee, call)

    def _inline(self, context: Context, helper: Function, bound: inspect.BoundArguments) -> Value:
        identity = (helper.scope.source.path, helper.node.lineno)
        if identity in context.calls:
            raise LimitError(Problem.RECURSION, name=helper.node.name)
        if len(context.calls) >= limits.INLINING:
            what, advice = "the depth of helpers that call helpers", "call them one after the other"
            raise LimitError(Problem.TOO_LARGE, what=what, limit=limits.INLINING, advice=advice)
        if helper.node.decorator_list:
            what, advice = f"calling the decorated function '{helper.node.name}'", "move the shared lines to a helper"
            raise FaultError(Problem.UNSUPPORTED, what=what, advice=advice)
        variables = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            if name not in variables:
                is_rest = parameter.kind is Parameter.VAR_POSITIONAL
                variables[name] = () if is_rest else self.default(context, helper, name, parameter.default)
        context.calls.append(identity)
        outer, context.builder.helper = context.builder.helper, helper.node.name
        try:
            return self._run_body(context, Frame(helper.scope, variables), helper.node.body)
        finally:
            context.calls.pop()
            context.builder.helper = outer

    def default(self, context: Context, function: Function, name: str, node: ast.expr) -> Value:
        if function.defaults is not None:
            return live_value(function.defaults[name])
        return Expressions(context, Frame(function.scope), self).evaluate(node)


def _signature(helper: Function) -> inspect.Signature:
    args = helper.node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [Parameter.empty] * (len(positional) - len(args.defaults)) + [*args.defaults]
    kinds = zip(positional, defaults, strict=True)
    parameters = [Parameter(arg.arg, Parameter.POSITIONAL_OR_KEYWORD, default=default) for arg, default in kinds]
    if args.vararg:
        parameters.append(Parameter(args.vararg.arg, Parameter.VAR_POSITIONAL))
    for arg, node in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        parameters.append(Parameter(arg.arg, Parameter.KEYWORD_ONLY, default=node or Parameter.empty))
    try:
        return inspect.Signature(parameters)
    except ValueError as error:
        raise FaultError(Problem.SYNTAX, reason=f"in '{helper.node.name}': {error}") from None


def _spread(context: Context, value: Value, room: int) -> list[Value]:
    """The items of `*value`. A hyperparameter's length is not known yet, so it has to fill the `room` left."""
    if value is POISON:
        raise AlreadyReportedError
    value = sequences.spelt_out(context.semantics, value)
    if isinstance(value, Setting) and not value.path and isinstance(value.hyperparameter.default, tuple):
        room = len(value.hyperparameter.default)
    return list(value if isinstance(value, tuple) else context.semantics.unpack(value, max(room, 0)))
