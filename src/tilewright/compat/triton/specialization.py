"""Finds the kernel of a launch without compiling it, and says which calls would find the same."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import triton.language as tl
from triton.runtime.jit import JITFunction

from tilewright.compat.fast.layouts import PLAIN
from tilewright.compat.triton.kernels import is_plain_function, kernel_of_call, state_of
from tilewright.launch import Kernel

Values = tuple[Any, ...]
Found = tuple[Kernel, Values]  # with a value for each of the function's parameters

_IMMUTABLE = int, float, str, type(None), type, enum.Enum, tl.dtype


def specialize(
    function: JITFunction, args: Values, kwargs: Mapping[str, Any], device: int, checked: bool
) -> Found | None:
    """None if Triton must make the launch."""
    state = state_of(function)
    if state is None:
        return None
    *_, backend, binder = function.device_caches[device]
    arguments, kinds, options = binder(*args, **kwargs)
    known = vars(binder).setdefault("tilewright_kernels", {})
    key = state, *kinds, *options.items()
    try:
        found = known.get(key)
    except TypeError:  # an option such as `extern_libs` is a dict
        return None
    if found is None:
        if not is_plain_function(function):
            return None
        found = known[key] = kernel_of_call(function, backend, arguments, kinds, kwargs, checked)
    return found, tuple(arguments.values())


class Likeness(NamedTuple):
    """What a call must have, beside the same kinds of value, to find the same kernel.

    See `Shortcut` for the fields.
    """

    constants: Values
    guards: Values
    hooks: list[Any]
    defaults: Values
    names: tuple[str, ...]


def likeness_of(
    function: JITFunction, args: Values, kwargs: Mapping[str, Any], values: Values, device: int
) -> Likeness | None:
    """Of a call for which `specialize` has just given `values`. None if only Triton can tell."""
    given = dict(zip(function.arg_names, args, strict=False), **kwargs)
    named = zip(function.arg_names, values, strict=True)
    defaults = {name: value for name, value in named if name not in given}
    variables = {each.name for each in function.params if not each.is_constexpr}
    if not all(
        _is_told_by_kind(value) if name in variables else _is_immutable(value)
        for name, value in (given | defaults).items()
    ):
        return None
    own = vars(function)
    places: list[tuple[dict[Any, Any], Any]] = [(function.device_caches, device)]
    places += ((own, name) for name in ("hash", "device_caches", "pre_run_hooks", "debug"))
    for (name, _), (_, namespace) in function.used_global_vals.items():
        if not _is_immutable(namespace[name]):
            return None
        places.append((namespace, name))
    guards = tuple(part for holder, key in places for part in (holder, key, holder[key]))
    guards += own, "run", own  # it has none of its own
    constants = tuple(None if name in variables else value for name, value in given.items())
    names = *given, *defaults
    return Likeness(constants, guards, function.pre_run_hooks, (*defaults.values(),), names)


def _is_told_by_kind(value: Any) -> bool:
    """A tensor on the CPU may stand for a number."""
    return value.is_cuda if type(value) in PLAIN else type(value) in (int, float, bool, type(None))


def _is_immutable(value: Any) -> bool:
    if type(value) is tl.constexpr:
        return _is_immutable(value.value)
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)
