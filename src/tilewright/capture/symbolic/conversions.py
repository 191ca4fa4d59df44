"""Lets `len`, `int`, `float`, `min`, `max` and `math` keep a number symbolic.

Python makes these give plain numbers, which would fix a size. So the functions of a file that
calls one on a symbol get a copy of their code, in which those calls go to stand-ins. Replacing the
builtins themselves would reach Triton's kernels, and every other thread.
"""

import builtins
import contextlib
import dis
import functools
import gc
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.capture.symbolic.expr import apply, kind_of
from tilewright.capture.symbolic.numbers import Number, as_float, as_int, unwrap, wrap
from tilewright.capture.symbolic.tensor import Traced

_MATH = ("sqrt", "log", "log2", "exp")


def _is_symbolic(value: object) -> bool:
    return issubclass(type(value), Number | Traced)


def _number(value: Any) -> Any:
    return unwrap(value.item() if isinstance(value, Traced) else value)


def _len(value: Any) -> Any:
    return value.__len__() if type(value) is Traced else len(value)


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not _is_symbolic(args[0]):
        return int(*args, **kwargs)
    value = _number(args[0])
    return wrap(apply("round_in", value) if kind_of(value) is float else as_int(value))


def _float(value: Any = 0.0) -> Any:
    return wrap(as_float(_number(value))) if _is_symbolic(value) else float(value)


def _extreme(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        given = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        are_numbers = all(isinstance(each, int | float) for each in given)
        if kwargs or not are_numbers or not any(map(_is_symbolic, given)) or len(given) < 2:
            return builtin(*args, **kwargs)
        values = [unwrap(each) for each in given]
        if (kinds := set(map(kind_of, values))) == {int}:
            return wrap(functools.reduce(functools.partial(apply, builtin.__name__), values))
        if kinds != {float}:  # the result's type depends on which is chosen
            return builtin(*args)
        best = values[0]
        for value in values[1:]:
            pair = (value, best) if builtin is min else (best, value)
            best = apply("select", apply("lt", *pair), value, best)
        return wrap(best)

    return stand_in


def _real_function(name: str) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        if len(args) != 1 or not _is_symbolic(args[0]):
            return getattr(math, name)(*args)
        return wrap(apply(f"real_{name}", as_float(_number(args[0]))))

    return stand_in


_REAL = {name: _real_function(name) for name in _MATH}
_STAND_INS: dict[str, tuple[Any, Any]] = {
    "len": (len, _len),
    "int": (int, _int),
    "float": (float, _float),
    "min": (min, _extreme(min)),
    "max": (max, _extreme(max)),
    "math": (math, types.SimpleNamespace(**{**vars(math), **_REAL})),
    **{name: (getattr(math, name), _REAL[name]) for name in _MATH},
}
# No identifier has such a name. They stay, since a closure may outlive the capture.
vars(builtins).update({f"<{name}>": stand_in for name, (_, stand_in) in _STAND_INS.items()})


def can_help(code: types.CodeType) -> bool:
    return not _STAND_INS.keys().isdisjoint(code.co_names)


@contextlib.contextmanager
def redirected(file: str) -> Iterator[None]:
    """For each function that `file` defines."""
    functions = [each for each in gc.get_objects() if type(each) is types.FunctionType]
    with contextlib.ExitStack() as stack:
        for function in functions:
            if function.__code__.co_filename == file:
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = _rewritten(function.__code__, function.__globals__)
        yield


def _rewritten(code: types.CodeType, namespace: dict[str, Any]) -> types.CodeType:
    names, raw = list(code.co_names), bytearray(code.co_code)
    instructions = list(dis.get_instructions(code))
    for each, following in itertools.pairwise(instructions):
        if each.opname != "LOAD_GLOBAL" or each.argval not in _STAND_INS or each.arg is None:
            continue
        name, original = each.argval, _STAND_INS[each.argval][0]
        # The lowest bit marks what is about to be called. `isinstance(n, int)` must stay as it is.
        has_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        is_call = has_attribute if name == "math" else each.arg & 1 and not has_attribute
        if is_call and namespace.get(name, vars(builtins).get(name)) is original:
            names += [f"<{name}>"] * (f"<{name}>" not in names)
            if max(each.arg, index := names.index(f"<{name}>") << 1 | each.arg & 1) < 256:
                raw[each.offset + 1] = index
    constants = [
        _rewritten(each, namespace) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    ]
    return code.replace(co_code=bytes(raw), co_names=tuple(names), co_consts=tuple(constants))
