"""Defers a pointwise op. One that has been seen before is taken a whole list at a time."""

import functools
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright.capture import tables
from tilewright.compat.fast.layouts import read_layouts
from tilewright.compat.torch.schemas import schema_of
from tilewright.fuse.order import Span
from tilewright.fuse.pending import MARKS, Pending
from tilewright.fuse.pointwise.formulas import operands_of
from tilewright.fuse.pointwise.recognise import Items, Shape, recognise, shape_of
from tilewright.fuse.work import Memory, Step, Work
from tilewright.ir.location import Frame
from tilewright.launch import Pointer

_MAX_TEMPLATES = 4096
_LONG_LIST = 32  # for a shorter one, NumPy costs more than it saves

Lanes = tuple[torch.dtype, int]  # and the number of elements


@dataclass(frozen=True)
class _Column:
    """One operand of all the items, or their results."""

    argument: str | None  # None for a default, or for new results
    default: float
    is_used: Sequence[bool]
    lanes: Sequence[Lanes] | None  # None for scalars
    extents: "array[int]"


@dataclass(frozen=True, eq=False)
class Template:
    """What follows from an op and the layouts of its arguments."""

    shape: Shape
    formulas: Sequence[str]
    operands: Sequence[_Column]
    out: _Column


@dataclass(frozen=True, eq=False)
class _Op:
    template: Template
    caller: Frame

    @property
    def slots(self) -> int:
        return len(self.template.formulas) * (1 + len(self.template.operands))

    def work(self, pending: Pending, number: int, first_slot: int) -> Iterator[Work]:
        template, count = self.template, len(self.template.formulas)
        columns = list(enumerate([template.out, *template.operands]))

        def value(at: int, column: _Column, item: int) -> Any:
            slot = first_slot + at * count + item
            if not column.is_used[item] or column.lanes is None:
                return slot if column.is_used[item] else None
            return Memory(pending.words[slot], *column.lanes[item], pending.words[slot], slot)

        for item, formula in enumerate(template.formulas):
            out, *operands = (value(at, column, item) for at, column in columns)
            if out.elements:
                spans = [_span(x, out, writes=False) for x in operands if isinstance(x, Memory)]
                spans.append(_span(out, out, writes=True))
                yield Step(template.shape.name, self.caller, spans, formula, operands, out)


_entry_of = functools.lru_cache(maxsize=_MAX_TEMPLATES)(_Op)


def _span(memory: Memory, out: Memory, *, writes: bool) -> Span:
    end = memory.address + memory.elements * memory.dtype.itemsize
    lanes = memory[:3] if memory.elements == out.elements else None
    return Span(memory.address, end, writes, "a tensor", lanes)


class Found(NamedTuple):
    """A call of a pointwise op."""

    template: Template
    given: dict[str, Any]  # with a list in place of a tensor
    addresses: dict[str, "array[int]"]


_templates: dict[Hashable, Template] = {}


def find(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: int) -> Found | str | None:
    """None if the op is not pointwise, and the reason if it is but cannot be fused."""
    shape = shape_of(op)
    if shape is None:
        return None
    given, addresses = dict(zip(shape.arguments, args, strict=False), **kwargs), {}
    key: list[Hashable] = [op, device]
    takes_negated = schema_of(op).takes_negated
    for name, value in given.items():
        values = list(value) if isinstance(value, list | tuple) else [value]
        if not values or not isinstance(values[0], Tensor):
            is_setting = name not in shape.operands
            key.append((name, isinstance(value, list | tuple), *map(type, values)))
            key.append(tuple(values) if is_setting else None)
            continue
        if name == shape.operands[0] and values[0].get_device() != device:
            return None
        read = read_layouts(values)
        if read is None or (takes_negated and any(map(Tensor.is_neg, values))):
            return "its operands are not plain tensors"
        given[name], addresses[name] = values, read[1]
        key.append((name, read[0], 0 in read[1] and bytes(map(bool, read[1]))))
    if (template := _templates.get(whole := tuple(key))) is None:
        if not isinstance(items := recognise(op, args, kwargs, device), list):
            return items
        if (template := _template_of(shape, items, given)) is None:
            return "a list holds both tensors and scalars"
        if len(_templates) >= _MAX_TEMPLATES:
            _templates.clear()
        _templates[whole] = template
    found = Found(template, given, addresses)
    return "its operands overlap in part" if _overlaps_in_part(found) else found


def _template_of(op: Shape, items: Items, given: dict[str, Any]) -> Template | None:
    matches, rows = zip(*items, strict=True)
    columns = []
    for at, values in enumerate(zip(*rows, strict=True)):
        is_used = [value is not None for value in values]
        if at == 0:
            is_used = ["a" in operands_of(match.formula) for match in matches]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if tensors and len(tensors) < len(values):
            return None
        name = op.operands[at] if at < len(op.operands) else None
        default = next((value for value in values if isinstance(value, float)), 0.0)
        lanes = [(tensor.dtype, tensor.numel()) for tensor in tensors] or None
        columns.append(
            _column(None if given.get(name or "") is None else name, default, is_used, lanes)
        )
    while not any(columns[-1].is_used) and columns[1:]:
        columns.pop()
    lanes = [(match.dtype, row[0].numel()) for match, row in items]
    out = _column(op.operands[0] if op.in_place else None, 0.0, [True] * len(rows), lanes)
    formulas = [match.formula for match in matches]
    return Template(op, formulas, columns, out)


def _column(
    argument: str | None, default: float, is_used: Sequence[bool], lanes: Sequence[Lanes] | None
) -> _Column:
    sizes = [dtype.itemsize * count for dtype, count in lanes] if lanes else [0] * len(is_used)
    extents = array("q", [size * used for size, used in zip(sizes, is_used, strict=True)])
    return _Column(argument, default, is_used, lanes, extents)


def _overlaps_in_part(found: Found) -> bool:
    """Whether an op in place reads an element of its result in another lane."""
    shape, out = found.template.shape, found.template.out
    for column in found.template.operands[1:] if shape.in_place else ():
        if column.lanes and column.argument and out.lanes:
            begins, starts = found.addresses[shape.operands[0]], found.addresses[column.argument]
            starts = starts * (len(begins) // len(starts))
            for at in _suspects(begins, out.extents, starts, column.extents):
                begin, start = begins[at], starts[at]
                overlaps = start < begin + out.extents[at] and begin < start + column.extents[at]
                if overlaps and (start, column.lanes[at]) != (begin, out.lanes[at]):
                    return True
    return False


def _suspects(*columns: "array[int]") -> Iterable[int]:
    """Of two lists of spans, as addresses and extents: at least the items at which they meet."""
    if len(columns[0]) < _LONG_LIST:
        return range(len(columns[0]))
    begins, extents, starts, lengths = (np.frombuffer(each, np.int64) for each in columns)
    return list(np.flatnonzero((starts < begins + extents) & (begins < starts + lengths)))


def defer_op(pending: Pending, found: Found, caller: Frame) -> Any:
    """Gives the op's result, which is yet to be computed."""
    template, shape, given = found.template, found.template.shape, found.given
    results, count = given[shape.operands[0]], len(template.formulas)
    if shape.in_place:
        result_addresses = found.addresses[shape.operands[0]]
        if shape.listed:  # a `_foreach_` op leaves this to its kernel
            torch.autograd.graph.increment_version(results)
    else:
        pairs = zip(results, template.out.lanes or (), strict=True)
        results = [torch.empty_like(like, dtype=dtype) for like, (dtype, _) in pairs]
        result_addresses = array("q", map(Tensor.data_ptr, results))
        pending.temporaries += result_addresses
        pending.allocated_bytes += sum(template.out.extents)

    pending.entries.append(_entry_of(template, caller))
    pending.marks.extend([0] * MARKS)
    _add_tensors(pending, template.out, results, result_addresses)
    for column in template.operands:
        value: Any = given[column.argument] if column.argument else column.default
        if column.lanes and column.argument:
            addresses = found.addresses[column.argument]
            shared = count // len(addresses)
            _add_tensors(pending, column, value * shared, addresses * shared)
        else:
            values = value if isinstance(value, list | tuple) else [value]
            numbers = array("d", map(float, values) if any(column.is_used) else [0.0])
            pending.words.frombytes((numbers * (count // len(numbers))).tobytes())
            pending.extents += column.extents
    pending.writes.frombytes(b"\1" * count + bytes(count * len(template.operands)))
    return results[0] if not shape.listed else None if shape.in_place else results


def _add_tensors(
    pending: Pending, column: _Column, tensors: Sequence[Tensor], addresses: "array[int]"
) -> None:
    pending.keep(tensors, addresses)
    if tables.launches_are_inspected():
        for item, (address, lanes) in enumerate(zip(addresses, column.lanes or (), strict=True)):
            name = f"{column.argument or 'out'}[{item}]"
            view = functools.partial(_flat_view, name, address, *lanes, pending.by_address)
            pending.views[len(pending.words) + item] = view
    pending.words += addresses
    pending.extents += column.extents


def _flat_view(
    name: str, address: int, dtype: torch.dtype, count: int, storages: dict[int, Any]
) -> Pointer:
    layout = str(dtype).removeprefix("torch."), dtype.itemsize, (count,), (1,)
    storage = storages[address]
    return Pointer(name, address, *layout, storage.data_ptr(), storage.nbytes(), storage)
