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
def rule(
    *, positional: Sequence[str] = (), sparse_unless: Sequence[str] | None = None
) -> Callable[[Callable[..., Any]], CompiledRule]: ...
def rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    positional: Sequence[str] = (),
    sparse_unless: Sequence[str] | None = None,
) -> Any:
    """Turn an update rule into an optimizer class.

    Args:
        function: The rule: the parameter, the gradient, the state, then `*` and the hyperparameters.
        positional: Options, such as `"use_triton"`, that the constructor also takes by position.
        sparse_unless: Take sparse gradients, and update only their rows unless one of these hyperparameters is not 0.
    """
    if function is None:
        return lambda function: rule(function, positional=positional, sparse_unless=sparse_unless)  # type: ignore[call-overload]
    from optdsl.in_process import Decoration, compile_function  # SymPy is slow to import, and `build` runs no decorator

    return compile_function(
        function, Decoration(_names(positional), None if sparse_unless is None else _names(sparse_unless))
    )


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
