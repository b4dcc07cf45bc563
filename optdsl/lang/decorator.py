"""The decorators `@rule` and `@modifier`, which compile in the running process."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, overload

__all__ = ["modifier", "rule"]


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


class Modifier:
    """A rule that takes rules. Calling it with their classes compiles them all as one, and gives that class."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from optdsl.in_process import define_modifier

        self._definition = define_modifier(function)  # now, since its file may be edited before it is applied
        # Pickle finds it by these, as it would have found the function.
        self.__module__, self.__name__ = function.__module__, function.__name__
        self.__qualname__, self.__doc__ = function.__qualname__, function.__doc__

    def __call__(self, /, *bases: Any, **named: Any) -> CompiledRule:
        from optdsl.in_process import compose

        return compose(self, self._definition, bases, named)  # type: ignore[no-any-return]

    def method(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Add a method on the modifier's state. Classes that exist already do not get it."""
        from optdsl.in_process import with_method

        self._definition = with_method(self._definition, function)
        return function

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<modifier {self.__module__}.{self.__qualname__}>"


def modifier(function: Callable[..., Any], /) -> Modifier:
    """Turn a rule that calls other rules into a function from optimizer classes to an optimizer class.

    Args:
        function: A rule. An argument before `*` that it calls is a base: `base(p, g, **overrides)` advances the base's
            state, and gives the change that the base would make to `p`.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"@modifier stands directly above a `def`, but it was given {function!r}")
    return Modifier(function)


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
