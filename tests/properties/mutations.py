"""Random edits to the project's specs: slips of the hand, and pieces of one rule grafted into another."""

import ast
import copy
import random
from functools import cache
from pathlib import Path

SPECS = sorted((Path(__file__).parents[2] / "specs").glob("*.py"))

_EXPRESSIONS = """
    None; True; 0; -1; 1e400; 0.5; 2; "text"; (); (p, g); (1, None); p; g; step; lr; betas; ...; 1j; b""; {}; [g]; sqrt;
    rule; Tensor; inf; p.shape; p.shape[0]; p.shape[-3]; p.ndim; p.numel(); finfo(p); finfo(p).eps; range(3); range(lr);
    X.mT; X @ X; X @ X.mT @ X; X[0]; X[-1]; X(); X(p); -X; not X; X ** X; X // 0; X % g; X > 0; X is None; X == betas;
    X in (1, "a"); X and lr; X or g; X if g > 0 else None; X if lr > 0 else (1, 2); X if step > 1 else X.mT; (X, X);
    sum(X); mean(X, dim=-1); amax(X, dim=-2); norm(X, dim=0); total(X); bfloat16(X); is_new(X); isfinite(X); len(X);
    isinstance(X, tuple); where(X, p, X); clamp(X, X); max(X, 1); float(X); X.sqrt(); X.add_(1); X.grad; lambda: X;
    newton_schulz(X); newton_schulz(X, lr); trust_ratio(X, X, X); cautious(X, g); ema(*X); X.shape[1]; X.numel()
"""
_STATEMENTS = [
    *(f"if {test}:\n S" for test in ("g > 0", "lr > 0", "step > 1", "p.ndim > 1", "norm(g) > 1", "False", "betas")),
    *(f"for i in {items}:\n S" for items in ("range(2)", "range(0)", "range(p.ndim)", "(p, g)", "range(1, p.ndim, 2)")),
    *(f"if {test}:\n return\nS" for test in ("g > 0", "lr == 0", "step < 2")),
    *("S\nS", "pass", "return", "while p:\n S", "del p\nS", "p, g = g, p\nS", "g = None\nS", "g = 1\nS", "p = g\nS"),
]


@cache
def _parsed(path):
    """The file without its docstrings, and the names of its rules."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree), [node.name for node in tree.body if _owner(node) == getattr(node, "name", "")]


def _owner(node):
    """The rule that a function is, or is a method of."""
    for decorator in getattr(node, "decorator_list", ()):
        return ast.unparse(decorator).removesuffix(".method") if isinstance(decorator, ast.Attribute) else node.name
    return None


def mutated_spec(seed):
    """The text of one rule and its helpers after a few edits."""
    rng = random.Random(seed)
    text, rules = _parsed(rng.choice(SPECS))
    tree, chosen = ast.parse(text), rng.choice(rules)
    tree.body = [node for node in tree.body if _owner(node) in (None, chosen)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        function = rng.choice([node for node in tree.body if _owner(node)])
        rng.choice([_edit_expression] * 4 + [_edit_statement] * 3 + [_edit_signature])(function, rng)
    text = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
    if rng.random() < 0.1:
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", "", *"()*,.:=\t\n\\\0'β-"]) + text[at + 1 :]
    return text


def _replace(root, old, new):
    class Replacer(ast.NodeTransformer):
        def visit(self, node):
            return new if node is old else self.generic_visit(node)

    Replacer().visit(root)


def _edit_expression(function, rng):
    places = [node for part in function.body for node in ast.walk(part) if isinstance(node, ast.expr)]
    if not places:
        return
    old, draw = rng.choice(places), rng.random()
    if draw < 0.15 and isinstance(old, ast.BinOp):
        old.op = rng.choice(ast.operator.__subclasses__())()
    elif draw < 0.5:
        _replace(function, old, copy.deepcopy(rng.choice(places)))
    else:
        text = rng.choice(_EXPRESSIONS.split(";")).strip().replace("X", f"({ast.unparse(old).lstrip('*')})")
        _replace(function, old, ast.parse(text, mode="eval").body)


def _edit_statement(function, rng):
    old = rng.choice([node for part in function.body for node in ast.walk(part) if isinstance(node, ast.stmt)])
    new = ast.parse(rng.choice(_STATEMENTS))
    for mark in [node for node in ast.walk(new) if isinstance(node, ast.Expr)]:
        _replace(new, mark, copy.deepcopy(old))
    _replace(function, old, new.body)


def _edit_signature(function, rng):
    args = function.args
    argument, draw = rng.choice([*args.args, *args.kwonlyargs]), rng.random()
    if draw < 0.5:
        kinds = ["Scalar", "Rows", "Cols", "Shared", "Weights", "Matrix", "Tensor", "str", "bool", "tuple | None"]
        argument.annotation = ast.parse(rng.choice(kinds), mode="eval").body
    elif draw < 0.8 and args.kw_defaults:
        value = rng.choice(_EXPRESSIONS.split(";")).strip().replace("X", "(2)")
        args.kw_defaults[rng.randrange(len(args.kw_defaults))] = ast.parse(value, mode="eval").body
    else:
        argument.arg = rng.choice(["step", "p", "lr", "params", "maximize", "_x", "self"])
