"""Takes nested arguments and results apart, and puts them together again. A tree is JSON."""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tilewright.errors import UnsupportedError

Tree = dict[str, Any] | None  # None is a leaf

_MAX_DEPTH = 64
_seen: dict[tuple[str, str], type] = {}  # a class that is local to a function has no other name


def flatten(value: Any, name: str, leaves: dict[str, Any], depth: int = 0) -> Tree:
    """Adds each leaf to `leaves`, under the name that Python would reach it by."""
    kind, members = _members(value)
    if kind is None:
        leaves[name] = value
        return None
    if depth > _MAX_DEPTH:
        raise UnsupportedError(f"`{name[:40]}` contains itself, or is nested too deeply")
    if not all(type(key) in (int, str) for key in members):
        raise UnsupportedError(f"the keys of `{name}` must be strings or integers")
    by_attribute = kind in ("namedtuple", "dataclass")
    tree: dict[str, Any] = {"kind": kind, "keys": list(members)}
    tree["members"] = [
        flatten(member, f"{name}.{key}" if by_attribute else f"{name}[{key!r}]", leaves, depth + 1)
        for key, member in members.items()
    ]
    if by_attribute:
        tree["class"] = [type(value).__module__, type(value).__qualname__]
        _seen[type(value).__module__, type(value).__qualname__] = type(value)
    return tree


def _members(value: Any) -> tuple[str | None, Mapping[Any, Any]]:
    if isinstance(value, tuple):
        if fields := getattr(value, "_fields", None) or getattr(value, "__match_args__", None):
            return "namedtuple", dict(zip(fields, value, strict=True))
        return "size" if isinstance(value, torch.Size) else "tuple", dict(enumerate(value))
    if isinstance(value, list):
        return "list", dict(enumerate(value))
    if isinstance(value, dict):
        return "dict", value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return "dataclass", {field.name: getattr(value, field.name) for field in fields}
    return None, {}


def gather(tree: Tree, value: Any, leaves: list[Any]) -> bool:
    """Adds the leaves of `value`, in the order of `tree`. False if it has another structure."""
    if tree is None:
        leaves.append(value)
        return True
    keys, (kind, members) = tree["keys"], _members(value)
    if isinstance(value, tuple | list) and tree["kind"] not in ("dict", "dataclass"):
        members = dict(zip(keys, value, strict=True)) if len(value) == len(keys) else {None: None}
    elif kind != tree["kind"]:
        return False
    return members.keys() == set(keys) and all(
        gather(inner, members[key], leaves)
        for key, inner in zip(keys, tree["members"], strict=True)
    )


def build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    members = [build(inner, leaves) for inner in tree["members"]]
    match tree["kind"]:
        case "tuple":
            return tuple(members)
        case "list":
            return members
        case "size":
            return torch.Size(members)
        case "dict":
            return dict(zip(tree["keys"], members, strict=True))
        case "namedtuple":
            named = _class_of(*tree["class"]) or _namedtuple(*tree["keys"])
            return named._make(members) if hasattr(named, "_make") else named(members)
    owner = _class_of(*tree["class"]) or types.SimpleNamespace
    instance = owner.__new__(owner)
    for key, member in zip(tree["keys"], members, strict=True):
        object.__setattr__(instance, key, member)
    return instance


def _class_of(module: str, name: str) -> Any:
    """Imports nothing."""
    return _seen.get((module, name)) or getattr(sys.modules.get(module), name, None)


@functools.cache
def _namedtuple(*fields: str) -> type:
    return collections.namedtuple("Result", fields, rename=True)
