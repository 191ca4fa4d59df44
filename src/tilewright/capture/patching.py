"""Changes to other libraries that undo themselves."""

import contextlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a class, a module or an instance, which need not have it yet."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _forward(*args: Any, _tilewright_target: Any, **kwargs: Any) -> Any:
    return _tilewright_target(*args, **kwargs)


@contextlib.contextmanager
def redirected(function: FunctionType, target: Callable[..., Any]) -> Iterator[None]:
    """Makes `function` call `target`, also where `from ... import` has already copied its name."""
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__ = {"_tilewright_target": target}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before


@contextlib.contextmanager
def environment(name: str, value: str | None) -> Iterator[None]:
    """Sets an environment variable, or removes it if `value` is None."""

    def assign(text: str | None) -> None:
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text

    before = os.environ.get(name)
    assign(value)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def once_imported(
    name: str, patch: Callable[[ModuleType], contextlib.AbstractContextManager[object]]
) -> Iterator[None]:
    """Enters `patch(module)` as soon as the module exists, without paying to import it."""
    with contextlib.ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(patch(sys.modules[name]))
        else:
            watcher = _ImportWatcher(name, lambda module: stack.enter_context(patch(module)))
            sys.meta_path.insert(0, watcher)
            stack.callback(sys.meta_path.remove, watcher)
        yield


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, notify: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._notify = notify
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_notify(module: ModuleType) -> None:
            load(module)
            self._notify(module)

        spec.loader.exec_module = load_and_notify  # type: ignore[method-assign]
        return spec
