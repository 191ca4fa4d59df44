"""Names the tensors that a function has captured, and lays them out in the weights file."""

import collections
import contextlib
import functools
import hashlib
import types
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.capture.symbolic import views
from tilewright.capture.symbolic.constants import Captured, storage_bytes
from tilewright.capture.symbolic.program import Buffer, View
from tilewright.errors import UnsupportedError
from tilewright.export.schedule import Schedules

_MAGIC = b"tilewright weights 1\n"
_ALIGNMENT = 256
_LEAST_ZEROS_LEFT_OUT = 1 << 16
_MAX_OBJECTS = 200_000
_CHUNK_BYTES = 64 << 20
_LIBRARIES = ("torch", "triton", "numpy", "builtins")


@dataclass(frozen=True)
class Constant:
    name: str
    block: int
    view: View

    @property
    def size_bytes(self) -> int:
        return int(views.extent(self.view) * self.view.dtype.itemsize)


@dataclass(frozen=True)
class Weights:
    blocks: list[Captured]
    offsets: list[int]
    constants: list[Constant]
    stored_bytes: int  # the file's size. Blocks of zeros, such as an empty cache, lie beyond it.
    all_bytes: int
    digest: str  # of the layout, so a file of other values for the same constants fits too


def lay_out(function: Any, captured: Sequence[Captured], used: Set[Buffer], store: bool) -> Weights:
    blocks = [each for each in captured if each.buffer in used]
    constants = _named(function, blocks)
    offsets, end, stored_bytes = [0] * len(blocks), _ALIGNMENT, 0
    is_stored = [store and not _is_zeros(block.storage) for block in blocks]
    for index in sorted(range(len(blocks)), key=lambda index: not is_stored[index]):
        offsets[index] = end
        end += -(-blocks[index].buffer.size_bytes // _ALIGNMENT) * _ALIGNMENT
        stored_bytes = end if is_stored[index] else stored_bytes
    layout = [(c.name, c.block, c.view.dtype, c.view.dims, c.view.offset) for c in constants]
    digest = hashlib.sha256(repr((layout, offsets, stored_bytes)).encode(errors="replace"))
    for block in blocks:
        digest.update(storage_bytes(block.storage).numpy() if block.literal else b"")
    return Weights(blocks, offsets, constants, stored_bytes, end * bool(blocks), digest.hexdigest())


def require_no_addresses(captured: Sequence[Captured], schedules: Schedules) -> None:
    """A table of pointers that was made beforehand would point at nothing in another process."""
    for plan in schedules.by_path.values():
        for step in filter(plan.uses.is_wild, plan.path.steps):
            mentioned = plan.uses.mentions(step)
            tables = (t for c in captured if c.buffer in mentioned for t, _ in c.tensors.values())
            if any(map(_holds_addresses, tables)):
                raise UnsupportedError(
                    f"{step.line}: a kernel follows pointers, and a captured tensor of its holds "
                    "addresses of this process. Build that table inside the function"
                )


def _holds_addresses(tensor: torch.Tensor) -> bool:
    if tensor.dtype not in (torch.int64, torch.uint64):
        return False
    words = tensor.view(torch.int64)
    return bool(((words >= 1 << 24) & (words < 1 << 48)).any())


def _is_zeros(storage: torch.UntypedStorage) -> bool:
    content = storage_bytes(storage)
    is_large = len(content) >= _LEAST_ZEROS_LEFT_OUT
    return is_large and not (content[:_LEAST_ZEROS_LEFT_OUT].max() or content.max())


def write_weights(weights: Weights, path: Path) -> None:
    with path.open("wb") as file:
        file.write(_MAGIC + weights.digest.encode())
        for block, offset in zip(weights.blocks, weights.offsets, strict=True):
            if offset < weights.stored_bytes:
                file.seek(offset)
                for chunk in storage_bytes(block.storage).split(_CHUNK_BYTES):
                    file.write(chunk.cpu().numpy())
        file.truncate(weights.stored_bytes)


def _named(function: Any, blocks: Sequence[Captured]) -> list[Constant]:
    """A tensor that is reached in two ways, as tied weights are, has both names."""
    unnamed = {
        key: (index, view)
        for index, block in enumerate(blocks)
        for key, (_, view) in block.tensors.items()
        if not block.literal
    }
    known, found = dict(unnamed), {}
    for name, tensor in _reachable(function) if known else ():
        if id(tensor) in known and name not in found:
            found[name] = known[id(tensor)]
            unnamed.pop(id(tensor), None)
    spare = (name for n in range(len(known) + len(found)) if (name := f"constant{n}") not in found)
    found |= dict(zip(spare, unnamed.values(), strict=False))
    return [Constant(name, *place) for name, place in sorted(found.items(), key=lambda e: e[1][0])]


def _reachable(function: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors, nearest first, under the names that lead from the function to them."""
    pending = collections.deque([("", function)])
    seen: dict[int, object] = {}
    while pending and len(seen) < _MAX_OBJECTS:
        name, value = pending.popleft()
        if isinstance(value, torch.Tensor):
            yield name, value
        elif id(value) not in seen and not isinstance(value, str | bytes | int | float | None):
            seen[id(value)] = value
            pending += _parts_of(name, value)


def _parts_of(name: str, value: Any) -> list[tuple[str, Any]]:
    def under(members: Any) -> list[tuple[str, Any]]:
        return [(f"{name}.{key}" if name else str(key), member) for key, member in members]

    if isinstance(value, types.FunctionType):
        return _named_by(value)
    if isinstance(value, types.MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, functools.partial):
        code = getattr(value.func, "__code__", None)
        bound = zip(code.co_varnames if code else (), value.args, strict=False)
        return [(name, value.func), *bound, *value.keywords.items()]
    if isinstance(value, dict):
        return under(value.items())
    if isinstance(value, tuple | list):
        return under(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, torch.nn.Module):
        state = (
            value.named_parameters(remove_duplicate=False),
            value.named_buffers(remove_duplicate=False),
        )
        public = [
            item
            for item in vars(value).items()
            if item[0] not in ("_parameters", "_buffers", "_modules")
        ]
        parts = under([*state[0], *state[1], *value.named_children(), *public])
        return [*parts, (name, type(value).forward)]
    if isinstance(value, types.ModuleType) or _is_foreign(type(value)):
        return []
    calls = [(name, vars(type(value)).get("__call__"))]
    return under(list(getattr(value, "__dict__", {}).items())) + calls


def _is_foreign(owner: Any) -> bool:
    return (owner.__module__ or "").partition(".")[0] in _LIBRARIES


def _named_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Its closure, its defaults and the globals that it names."""
    code, found = function.__code__, []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is still empty
            found.append(("" if name == "self" else name, cell.cell_contents))
    if _is_foreign(function) or (function.__module__ or "").startswith("tilewright."):
        return [("", value) for _, value in found if callable(value)]  # what a decorator wraps
    defaults = function.__defaults__ or ()
    found += zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    found += (function.__kwdefaults__ or {}).items()
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
        found += [(n, function.__globals__[n]) for n in each.co_names if n in function.__globals__]
    return found
