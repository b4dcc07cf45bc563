"""Joins a product with the sum around it into one call, and finds the products whose results are symmetric."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import replace

from sympy import Symbol

from optdsl.compiler import levels
from optdsl.compiler import operations as op
from optdsl.compiler.operations import Kind
from optdsl.compiler.passes.drop_unused import drop_unused
from optdsl.compiler.rule import Method, Statement
from optdsl.compiler.stages import torch_statements

ZERO, ONE = Symbol("zero"), Symbol("one")  # the operands of an ADD_PRODUCT that stand for a term or a factor left out


def host_numbers(method: Method) -> frozenset[Symbol]:
    """What torch code has as Python's numbers: the host's values, and what follows from those and loops' indices."""
    found: set[Symbol] = set()
    for statement in method.statements:
        follows = statement.op.kind is Kind.ELEMENTWISE and found.issuperset(statement.args)
        if statement.op is op.LOOP_INDEX or statement.level.is_host or (follows and not statement.level.is_tensor):
            found.add(statement.symbol)
    return frozenset(found)


def from_bfloat16(method: Method) -> frozenset[Symbol]:
    """What follows from `bfloat16(x)`. The spec has chosen these values' roundings, so none is saved or moved."""
    found: set[Symbol] = set()
    for statement in method.statements:
        if (statement.op is op.BFLOAT16 and statement.level.is_tensor) or found.intersection(statement.args):
            found.add(statement.symbol)
    return frozenset(found)


def join_products(method: Method) -> Method:
    """Makes one statement of `alpha * (y @ z) + beta * x + d * eye(n)`, if nothing else uses its parts."""
    if not any(statement.op is op.MATMUL for statement in method.statements):
        return method
    return _mark_symmetry(drop_unused(replace(method, statements=tuple(_Joiner(method).statements()))))


class _Joiner:
    def __init__(self, method: Method) -> None:
        self._method = method
        self._in_torch, self._numbers = torch_statements(method), host_numbers(method)
        self._rounded = from_bfloat16(method)
        self._uses = Counter([*method.results.values(), *(arg for s in method.statements for arg in s.args)])
        self._joined: dict[Symbol, Statement] = {}

    def statements(self) -> Iterator[Statement]:
        for symbol, value in ((ZERO, 0.0), (ONE, 1.0)):
            yield Statement(symbol, op.CONSTANT.node(evaluate=False), levels.CONSTANT, self._method.span, detail=value)
        for statement in self._method.statements:
            is_sum = statement.op in (op.ADD, op.SUB) and statement.symbol in self._in_torch
            *negations, self._joined[statement.symbol] = (is_sum and self._join(statement)) or [statement]
            yield from (*negations, self._joined[statement.symbol])

    def _join(self, total: Statement) -> list[Statement]:
        """The sum as an ADD_PRODUCT, after the negation that it needs. Empty if it has another form."""
        terms, negations = [self._term(arg, total) for arg in total.args], []
        if total.op is op.SUB:
            factor, term = terms[1]
            like = self._method.definitions.get(factor)
            level, loops = (like.level, like.loops) if like else (levels.CONSTANT, ())
            expr = op.NEG.node(factor, evaluate=False)
            negations = [Statement(Symbol(f"{total.symbol}_negation"), expr, level, total.span, loops=loops)]
            terms[1] = negations[0].symbol, term
        for (beta, x), (alpha, product) in (terms, terms[::-1]):
            if not (self._is_part(product, total) and x.level.is_tensor and product.level.fills(total.level)):
                continue
            is_diagonal = x.op is op.EYE and total.symbol not in self._rounded
            if product.op is op.MATMUL:
                others = (alpha, ZERO, ONE, beta) if is_diagonal else (alpha, x.symbol, beta, ZERO)
            elif product.op is op.ADD_PRODUCT and is_diagonal and (alpha, product.args[5]) == (ONE, ZERO):
                others = (*product.args[2:5], beta)
            else:
                continue
            return [*negations, replace(total, expr=op.ADD_PRODUCT.node(*product.args[:2], *others, evaluate=False))]
        return []

    def _term(self, symbol: Symbol, total: Statement) -> tuple[Symbol, Statement]:
        """A term as a factor that the host knows, and what that multiplies."""
        term = self._joined[symbol]
        for factor, other in (term.args, term.args[::-1]) if term.op is op.MUL and symbol in self._in_torch else ():
            is_known = self._method[factor].level.is_host if total.symbol in self._rounded else factor in self._numbers
            if is_known and (self._is_part(term, total) or self._method[other].op is op.EYE):
                return factor, self._joined[other]
        return ONE, term

    def _is_part(self, part: Statement, total: Statement) -> bool:
        return self._uses[part.symbol] == 1 and not (part.name or part.hint) and part.loops == total.loops


def _mark_symmetry(method: Method) -> Method:
    """Sets each product's detail. Polynomials in one symmetric matrix commute, so their products are symmetric too."""
    rounded, statements = from_bfloat16(method), []
    roots: dict[Symbol, Symbol] = {}  # for each symmetric value, the matrix of which it is a polynomial
    for statement in method.statements:
        terms = [arg for arg in statement.args if method[arg].level.is_tensor]
        is_symmetric = roots.keys() >= set(terms) and _keeps_symmetry(statement, terms)
        if statement.op in op.PRODUCTS:
            y, z = terms[:2]
            commute = y in roots and roots[y] == roots.get(z)
            is_gram = method.are_transposes(y, z)
            is_symmetric = (commute or is_gram) and roots.keys() >= set(terms[2:]) and statement.symbol not in rounded
            statement = replace(statement, detail=is_symmetric)
        if is_symmetric:
            found = {roots.get(term, statement.symbol) for term in terms}
            roots[statement.symbol] = found.pop() if len(found) == 1 else statement.symbol
        statements.append(statement)
    return replace(method, statements=tuple(statements))


def _keeps_symmetry(statement: Statement, terms: Container[Symbol]) -> bool:
    """Whether it is a sum or a multiple of its matrices, with nothing added to each element."""
    are_matrices = [arg in terms for arg in statement.args]
    if statement.op in (op.MUL, op.DIV):
        return are_matrices == [True, False] or (statement.op is op.MUL and are_matrices == [False, True])
    return statement.op in (op.ADD, op.SUB, op.NEG, op.TRANSPOSE) and all(are_matrices)
