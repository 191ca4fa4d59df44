"""Matches the arguments of a call in Python with the parameters of an exported library."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import UsageError
from tilewright.export import trees
from tilewright.export.manifest import Manifest, dtype_name, spelling_of

Entry = Mapping[str, Any]  # one of the manifest's inputs

_KINDS: dict[str, Any] = {"int": numbers.Integral, "float": numbers.Real, "bool": bool}


def leaves_of(manifest: Manifest, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    exported, positional, defaults = (
        manifest[key] for key in ("arguments", "positional", "defaults")
    )
    if len(args) > len(positional):
        raise UsageError(f"the function takes {len(positional)} arguments, not {len(args)}")
    given = dict(zip(positional, args, strict=False))
    if twice := given.keys() & kwargs.keys():
        raise UsageError(f"`{twice.pop()}` is given twice")
    given = {**defaults, **given, **kwargs}
    for name in given.keys() - exported.keys():
        if name not in defaults or repr(given[name]) != repr(defaults[name]):
            raise UsageError(f"the function was exported without an argument `{name}`")
    leaves: list[Any] = []
    for name, tree in exported.items():
        if name not in given:
            raise UsageError(f"the argument `{name}` is missing")
        if not trees.gather(tree, given[name], leaves):
            raise UsageError(f"`{name}` must have the length or the keys that the example's had")
    return leaves


def require_like_example(entry: Entry, value: Any) -> None:
    """For all that is no tensor."""
    name, kind = entry["name"], entry["kind"]
    if kind == "fixed":
        if spelling_of(value) != entry["repr"]:
            raise UsageError(f"the function was exported for `{name}` = {entry['repr']} alone")
    elif not isinstance(value, _KINDS[kind]):
        raise UsageError(f"`{name}` must be of type {kind}, not {type(value).__name__}")
    elif kind == "int" and not -(2**63) <= int(value) < 2**63:
        raise UsageError(f"`{name}` does not fit 64 bits")


def read_sizes(entry: Entry, tensor: Any, found: dict[int, tuple[int, str]]) -> None:
    """Adds the parameters that its shape gives, by word, with where each comes from."""
    name, shape = entry["name"], entry["shape"]
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        raise UsageError(f"`{name}` must be a strided tensor, not {type(tensor).__name__}")
    if dtype_name(tensor.dtype) != entry["dtype"]:
        raise UsageError(f"`{name}` must be {entry['dtype']}, not {dtype_name(tensor.dtype)}")
    if tensor.dim() != len(shape) or any(
        type(wanted) is int and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        spelled = ", ".join(str(size) if type(size) is int else "any" for size in shape)
        raise UsageError(
            f"`{name}` must have shape [{spelled}], not {list(tensor.shape)}. "
            "Sizes vary only where the export's `dynamic` says so"
        )
    for axis, (wanted, size) in enumerate(zip(shape, tensor.shape, strict=True)):
        if type(wanted) is not int:
            agree(found, wanted["word"], size, f"{name}.size({axis})")


def agree(found: dict[int, tuple[int, str]], word: int, number: int, place: str) -> None:
    known, other = found.setdefault(word, (number, place))
    if known != number:
        raise UsageError(f"`{place}` is {number}, but must equal `{other}`, which is {known}")


def dense_strides(entry: Entry, shape: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(entry["order"]):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def has_layout(entry: Entry, tensor: torch.Tensor) -> bool:
    """Whether the library can take the tensor's memory as it is."""
    if tensor.is_neg() or tensor.is_conj():  # its memory holds other numbers than it does
        return False
    dense = dense_strides(entry, tensor.shape)
    axes = zip(entry["strides"], dense, tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() == 0 or all(
        size == 1 or isinstance(wanted, dict) or stride == (step if wanted is None else wanted)
        for wanted, step, size, stride in axes
    )
