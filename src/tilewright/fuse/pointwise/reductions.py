"""Defers the reductions of gradient clipping and unscaling, which join chains of pointwise ops."""

import functools
import itertools
from array import array
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright.compat import virtual_gpu
from tilewright.compat.fast.allocation import new_tensors
from tilewright.compat.fast.layouts import is_dense, pairs_meet, read_layouts
from tilewright.compat.torch.dispatch import FOREACH_NORM, UNSCALE
from tilewright.compat.torch.schemas import schema_of
from tilewright.fuse.order import Span
from tilewright.fuse.pending import Pending
from tilewright.fuse.pointwise import folds
from tilewright.fuse.pointwise.calibrate import norms_agree, unscaling_agrees
from tilewright.fuse.pointwise.chain import BLOCK
from tilewright.fuse.pointwise.ops import addresses_of, span_of
from tilewright.fuse.pointwise.recognise import is_plain
from tilewright.fuse.work import MAX_PROGRAMS, Cell, Memory, Step, Work
from tilewright.ir.location import Frame

OPS = frozenset({FOREACH_NORM, UNSCALE})

_MAX_LISTS = 256
_FLOAT_BYTES = array("q", [4]).tobytes()
_UNFIT = "its operands are not dense tensors of one dtype, all floats of at most 32 bits"
_UNKNOWN = "no formula is known to give torch's bits"


@dataclass(frozen=True, eq=False)
class _List:
    """What follows from the layouts of a list of tensors."""

    dtype: torch.dtype
    counts: Sequence[int]
    extents: bytes
    scratch_starts: np.ndarray  # in floats, of each one's part of a norm's scratch, and its end

    def memories(self, pending: Pending, first_slot: int) -> Iterator[Memory]:
        for slot, count in enumerate(self.counts, first_slot):
            yield Memory(pending.words[slot], self.dtype, count, pending.words[slot], slot)


@dataclass(frozen=True, eq=False)
class _Norms:
    """Its slots are the tensors, their norms, and their scratches."""

    tensors: _List
    formula: str
    dtype: torch.dtype
    caller: Frame

    @property
    def slots(self) -> int:
        return 3 * len(self.tensors.counts)

    def work(self, pending: Pending, number: int, first_slot: int) -> Iterator[Work]:
        count = len(self.tensors.counts)
        for x in self.tensors.memories(pending, first_slot):
            result, scratch = Cell(self.dtype, x.slot + count), x.slot + 2 * count
            address = pending.words[result.slot]
            spans = [
                span_of(x, x, writes=False),
                Span(address, address + self.dtype.itemsize, True, "a norm"),
            ]
            operands = x, result, Cell(torch.float32, scratch), Cell(x.dtype, x.slot)
            yield Step("_foreach_norm", self.caller, spans, self.formula, operands, x)


@dataclass(frozen=True, eq=False)
class _Unscaling:
    """Its slots are the tensors, the flag and the factor."""

    tensors: _List
    caller: Frame

    @property
    def slots(self) -> int:
        return len(self.tensors.counts) + 2

    def work(self, pending: Pending, number: int, first_slot: int) -> Iterator[Work]:
        flag = Cell(torch.float32, first_slot + len(self.tensors.counts))
        found, address = pending.words[flag.slot : flag.slot + 2]
        factor = Memory(address, torch.float32, 1, address, flag.slot + 1)
        raising = Span(found, found + 4, True, "`found_inf`", raises_flag=True)
        for x in self.tensors.memories(pending, first_slot):
            spans = [span_of(factor, x, writes=False), span_of(x, x, writes=True), raising]
            name = "_amp_foreach_non_finite_check_and_unscale_"
            yield Step(name, self.caller, spans, folds.UNSCALE, (x, flag, factor), x)


_norms_of = functools.lru_cache(maxsize=_MAX_LISTS)(_Norms)
_unscaling_of = functools.lru_cache(maxsize=_MAX_LISTS)(_Unscaling)


class FoundNorms(NamedTuple):
    known: _List
    tensors: list[Tensor]
    addresses: bytes
    formula: str
    dtype: torch.dtype

    def defer(self, pending: Pending, caller: Frame) -> list[Tensor]:
        known, count = self.known, len(self.tensors)
        results = new_tensors([()] * count, [()] * count, [self.dtype] * count)
        starts = known.scratch_starts
        scratch = self.tensors[0].new_zeros(int(starts[-1]), dtype=torch.float32)
        pending.storages.append(scratch.untyped_storage())
        pending.add_op(_norms_of(known, self.formula, self.dtype, caller))
        pending.add_tensors("self", self.tensors, self.addresses, known.extents, writes=False)
        extents = array("q", [self.dtype.itemsize]).tobytes() * count
        pending.add_tensors("out", results, addresses_of(results), extents, writes=True)
        pending.add_slots((4 * starts[:-1] + scratch.data_ptr()).tobytes(), bytes(8 * count))
        return results


class FoundUnscaling(NamedTuple):
    known: _List
    tensors: list[Tensor]
    addresses: bytes
    found_inf: Tensor
    inv_scale: Tensor

    def defer(self, pending: Pending, caller: Frame) -> None:
        pending.add_op(_unscaling_of(self.known, caller))
        pending.add_tensors("self", self.tensors, self.addresses, self.known.extents, writes=True)
        for name, cell in ("found_inf", self.found_inf), ("inv_scale", self.inv_scale):
            writes = name == "found_inf"
            pending.add_tensors(name, [cell], addresses_of([cell]), _FLOAT_BYTES, writes=writes)


_lists: dict[bytes, _List | None] = {}
_agreements: dict[Hashable, bool] = {}


def find(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: int
) -> FoundNorms | FoundUnscaling | str | None:
    """As `ops.find`."""
    given = dict(zip(schema_of(op).arguments, args, strict=False), **kwargs)
    tensors = list(given["self"])
    if not tensors or tensors[0].get_device() != device or torch.version.hip:
        return None
    read = read_layouts(tensors)
    if not read or read.without_memory:
        return _UNFIT
    if read.may_be_negated and any(map(Tensor.is_neg, tensors)):
        return _UNFIT
    if read.key not in _lists:
        if len(_lists) >= _MAX_LISTS:
            _lists.clear()
        _lists[read.key] = _list_of(tensors, device)
    if not (known := _lists.get(read.key)):
        return _UNFIT
    if op is FOREACH_NORM:
        order, dtype = given.get("ord", 2), given.get("dtype") or known.dtype
        if order not in folds.NORM_FORMULAS or dtype not in (known.dtype, torch.float32):
            return f"it has ord={order} and dtype={dtype}"
        # The virtual GPU's kernel is the CPU's, whose order no GPU has.
        if not (virtual_gpu.installed() or _agrees(norms_agree, order, known.dtype, dtype, device)):
            return _UNKNOWN
        return FoundNorms(known, tensors, read.addresses, folds.NORM_FORMULAS[order], dtype)

    cells = given["found_inf"], given["inv_scale"]
    if not all(is_plain(x, device) and x.dtype is torch.float32 and x.numel() == 1 for x in cells):
        return "`found_inf` and `inv_scale` are not one float32 each"
    places, count = [addresses_of([cell]) for cell in cells], len(tensors)
    spans = read.addresses, known.extents
    if places[0] == places[1] or any(
        pairs_meet(*spans, place * count, _FLOAT_BYTES * count) for place in places
    ):
        return "its operands overlap"
    if not _agrees(unscaling_agrees, known.dtype, device):
        return _UNKNOWN
    return FoundUnscaling(known, tensors, read.addresses, *cells)


def _list_of(tensors: list[Tensor], device: int) -> _List | None:
    """Torch has another kernel, with another order, for any other list."""
    dtype, counts = tensors[0].dtype, [each.numel() for each in tensors]
    if not all(
        is_plain(each, device) and each.dtype is dtype and is_dense(each) for each in tensors
    ):
        return None
    if min(counts) == 0 or max(counts) > MAX_PROGRAMS * BLOCK:
        return None
    extents = array("q", [count * dtype.itemsize for count in counts]).tobytes()
    starts = itertools.accumulate((1 - -count // folds.CHUNK for count in counts), initial=0)
    return _List(dtype, counts, extents, np.array(list(starts), np.int64))


def _agrees(test: Any, *case: Hashable) -> bool:
    if (test, case) not in _agreements:
        if torch.cuda.is_current_stream_capturing():
            return False
        _agreements[test, case] = test(*case)
    return _agreements[test, case]
