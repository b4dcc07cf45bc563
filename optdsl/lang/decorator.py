"""The `@rule` decorator, which compiles a function in the running process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, overload

__all__ = ["rule"]


class CompiledRule(Protocol):
    """An optimizer class. Its signature is the rule's, which a type checker cannot work out."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def functional(self, *args: Any, **kwargs: Any) -> Any: ...

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]: ...


@overload
def rule(function: Callable[..., Any], /) -> CompiledRule: ...
@overload
def rule(*, positional: Sequence[str] = ()) -> Callable[[Callable[..., Any]], CompiledRule]: ...
def rule(function: Callable[..., Any] | None = None, /, *, positional: Sequence[str] = ()) -> Any:
    """Turn an update rule into an optimizer class.

    Args:
        function: The rule: the parameter, the gradient, the state, then `*` and the hyperparameters.
        positional: Options, such as `"use_triton"`, that the constructor also takes by position.
    """
    if function is None:
        return lambda function: rule_class(function, positional)
    return rule_class(function, positional)


def rule_class(function: Callable[..., Any], positional: Sequence[str]) -> Any:
    from optdsl.in_process import compile_function  # SymPy is slow to import, and `build` runs no decorator

    return compile_function(function, (positional,) if isinstance(positional, str) else tuple(positional))
