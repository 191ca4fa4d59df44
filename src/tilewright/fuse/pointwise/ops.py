"""Defers a pointwise op. One that has been seen before is taken a whole list at a time."""

import functools
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.compat.fast.allocation import new_tensors
from tilewright.compat.fast.layouts import pairs_meet, read_layouts
from tilewright.compat.torch.schemas import schema_of
from tilewright.fuse.order import Span
from tilewright.fuse.pending import Pending
from tilewright.fuse.pointwise.formulas import operands_of
from tilewright.fuse.pointwise.recognise import Items, Shape, recognise, shape_of
from tilewright.fuse.work import Memory, Step, Work
from tilewright.ir.location import Frame

_MAX_TEMPLATES = 4096

Lanes = tuple[torch.dtype, int]  # and the number of elements


@dataclass(frozen=True)
class _Column:
    """One operand of all the items, or their results."""

    argument: str | None  # None for a default, or for new results
    default: float
    is_used: Sequence[bool]
    lanes: Sequence[Lanes] | None  # None for scalars
    extents: bytes

    @functools.cached_property
    def is_any_used(self) -> bool:
        return any(self.is_used)


@dataclass(frozen=True, eq=False)
class Template:
    """What follows from an op and the layouts of its arguments."""

    shape: Shape
    formulas: Sequence[str]
    operands: Sequence[_Column]
    out: _Column
    new_layouts: Sequence[Sequence[Any]]  # the shapes, strides and dtypes of new results
    new_bytes: int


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
                spans = [span_of(x, out, writes=False) for x in operands if isinstance(x, Memory)]
                spans.append(span_of(out, out, writes=True))
                yield Step(template.shape.name, self.caller, spans, formula, operands, out)


_entry_of = functools.lru_cache(maxsize=_MAX_TEMPLATES)(_Op)


def span_of(memory: Memory, out: Memory, *, writes: bool) -> Span:
    end = memory.address + memory.elements * memory.dtype.itemsize
    lanes = memory[:3] if memory.elements == out.elements else None
    return Span(memory.address, end, writes, "a tensor", lanes)


class Found(NamedTuple):
    """A call of a pointwise op."""

    template: Template
    given: dict[str, Any]  # with a list in place of a tensor
    addresses: dict[str, bytes]

    def defer(self, pending: Pending, caller: Frame) -> Any:
        """Gives the op's result, which is yet to be computed."""
        template, given, addresses = self
        shape, out, count = template.shape, template.out, len(template.formulas)
        if shape.in_place:
            results, places = given[shape.operands[0]], addresses[shape.operands[0]]
            if shape.listed:  # a `_foreach_` op leaves this to its kernel
                torch.autograd.graph.increment_version(results)
        else:
            results = new_tensors(*template.new_layouts)
            places = addresses_of(results)
            pending.temporaries += array("q", places)
            pending.allocated_bytes += template.new_bytes
        numbers = {
            at: _numbers(column, given, count)
            for at, column in enumerate(template.operands)
            if not column.lanes
        }

        pending.add_op(_entry_of(template, caller))
        pending.add_tensors(out.argument or "out", results, places, out.extents, writes=True)
        for at, column in enumerate(template.operands):
            if column.lanes and (name := column.argument):
                pending.add_tensors(
                    name, given[name], addresses[name], column.extents, writes=False
                )
            else:
                pending.add_slots(numbers[at], column.extents)
        return results[0] if not shape.listed else None if shape.in_place else results


def addresses_of(tensors: list[Tensor]) -> bytes:
    layouts = read_layouts(tensors)
    assert layouts
    return layouts.addresses


def _numbers(column: _Column, given: dict[str, Any], count: int) -> bytes:
    value = given[column.argument] if column.argument and column.is_any_used else column.default
    numbers = array("d", value if isinstance(value, list | tuple) else [value])
    return numbers.tobytes() * (count // len(numbers))


_templates: dict[Hashable, Template] = {}


def find(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: int, is_checked: bool = True
) -> Found | str | None:
    """None if the op is not pointwise, and the reason if it is but cannot be fused.

    Unless it `is_checked` by torch's dispatcher, only a call like an earlier one is found.
    """
    shape = shape_of(op)
    if shape is None:
        return None
    given, addresses = dict(zip(shape.arguments, args, strict=False), **kwargs), {}
    key: list[Hashable] = [op, device]
    takes_negated = schema_of(op).takes_negated
    for name in shape.arguments:
        if (value := given.get(name)) is None:
            continue
        is_listed = isinstance(value, list | tuple)
        values = value if type(value) is list else list(value) if is_listed else [value]
        if not values or not isinstance(values[0], Tensor):
            settings = None if name in shape.operands else tuple(values)
            key += name, is_listed, len(values), frozenset(map(type, values)), settings
            continue
        if name == shape.operands[0] and values[0].get_device() != device:
            return None
        read = read_layouts(values)
        if not read or (takes_negated and read.may_be_negated and any(map(Tensor.is_neg, values))):
            return "its operands are not plain tensors"
        if not (is_checked or read.are_ordinary):
            return None
        given[name], addresses[name] = values, read.addresses
        key += name, read.key, read.without_memory and bytes(map(bool, array("q", read.addresses)))
    if (template := _templates.get(whole := tuple(key))) is None:
        if not is_checked:
            return None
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
    likes = () if op.in_place else [torch.empty_like(row[0], device="meta") for row in rows]
    shapes, strides = [tuple(each.shape) for each in likes], [each.stride() for each in likes]
    layouts = shapes, strides, [match.dtype for match in matches]
    return Template(op, formulas, columns, out, layouts, sum(array("q", out.extents)))


def _column(
    argument: str | None, default: float, is_used: Sequence[bool], lanes: Sequence[Lanes] | None
) -> _Column:
    sizes = [dtype.itemsize * count for dtype, count in lanes] if lanes else [0] * len(is_used)
    extents = array("q", [size * used for size, used in zip(sizes, is_used, strict=True)])
    return _Column(argument, default, is_used, lanes, extents.tobytes())


def _overlaps_in_part(found: Found) -> bool:
    """Whether an op in place reads an element of its result in another lane."""
    shape, out = found.template.shape, found.template.out
    for column in found.template.operands[1:] if shape.in_place else ():
        if column.lanes and column.argument and out.lanes:
            begins, starts = found.addresses[shape.operands[0]], found.addresses[column.argument]
            spans = begins, out.extents, starts * (len(begins) // len(starts)), column.extents
            if not pairs_meet(*spans):
                continue
            rows = zip(*(array("q", each) for each in spans), strict=True)
            for at, (begin, extent, start, length) in enumerate(rows):
                overlaps = start < begin + extent and begin < start + length
                if overlaps and (start, column.lanes[at]) != (begin, out.lanes[at]):
                    return True
    return False
