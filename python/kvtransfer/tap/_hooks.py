"""Wraps the methods of a library or an engine: all that an adapter names, or none of them."""

import functools
import inspect
import logging
from collections.abc import Callable, Generator
from typing import Any

Function = Callable[..., Any]
# It yields where the method runs, and is sent the method's result.
Observation = Generator[None, Any, None]

log = logging.getLogger("kvtransfer.tap")
_warned: set[str] = set()


def warn_once(problem: str, cause: object) -> None:
    if problem not in _warned:
        _warned.add(problem)
        log.warning("kvtransfer's tap %s: %s", problem, cause)


class Hooks:
    """A hook's first parameters must have the method's names, or the version counts as unknown."""

    def __init__(self) -> None:
        self._wrappers: list[tuple[type, str, Function]] = []

    def replace(self, owner: type, name: str, hook: Function) -> None:
        """`hook` runs in the method's place, and gets the method as its first argument."""
        original = _find(owner, name, _parameters(hook)[2:])

        def wrapper(*arguments: Any, **options: Any) -> Any:
            return hook(original, *arguments, **options)

        self._wrappers.append((owner, name, functools.wraps(original)(wrapper)))

    def observe(self, owner: type, name: str, observer: Callable[..., Observation]) -> None:
        """`observer` runs around the method, and can neither change the call nor fail it."""
        original = _find(owner, name, _parameters(observer)[1:])

        def on_error(error: Exception) -> None:
            if not isinstance(error, StopIteration):
                warn_once(f"could not observe {owner.__name__}.{name}", repr(error))

        def wrapper(*arguments: Any, **options: Any) -> Any:
            observation = None
            try:
                next(begun := observer(*arguments, **options))
                observation = begun
            except Exception as error:
                on_error(error)
            result = original(*arguments, **options)
            if observation:
                try:
                    observation.send(result)
                except Exception as error:
                    on_error(error)
            return result

        self._wrappers.append((owner, name, functools.wraps(original)(wrapper)))

    def install(self) -> None:
        for owner, name, wrapper in self._wrappers:
            setattr(owner, name, wrapper)


def _parameters(function: Function) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]


def _find(owner: type, name: str, expected: list[str]) -> Function:
    method: Function = getattr(owner, name)
    # A method in C++ has no signature to check, even under an earlier adapter's hook.
    is_python = inspect.isfunction(inspect.unwrap(method))
    if is_python and _parameters(method)[1 : 1 + len(expected)] != expected:
        raise TypeError(f"{owner.__name__}.{name} does not begin with {', '.join(expected)}")
    return method
