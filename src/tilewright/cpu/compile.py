"""From a kernel's TTIR to what the engine loads, by way of the disk cache."""

import functools
import json
import math
import operator
from dataclasses import dataclass
from typing import Any

from tilewright.cpu import annotate, slices
from tilewright.cpu.assemble import assemble, skip_broadcasts
from tilewright.cpu.batches import batch_size, batched
from tilewright.cpu.chains import with_chains
from tilewright.cpu.code import ACCESSES, Flag, Instr, Reg, Use, dtype_name
from tilewright.cpu.dependence import mark_dependences
from tilewright.cpu.discarded import fill_discarded_lanes
from tilewright.cpu.lower.control import lower
from tilewright.cpu.lower.instrument import Tracing
from tilewright.cpu.placement import with_threads
from tilewright.cpu.vectors import Misaligned, mark_vector_widths
from tilewright.ir.effects import ELSEWHERE, provenance
from tilewright.ir.location import Frame
from tilewright.ir.parse import parse_module
from tilewright.ir.threads import Threads, numbered, place
from tilewright.ir.types import Shape, size_bytes
from tilewright.support.memo import Memo

_SLOW = frozenset({"advance", "repeat", "dot", "scan", "print"})
_LIBRARY_CALL_LANES = 64  # most of libdevice is not vectorised
# The most lanes in a tile of a batch. Data should stay in the cache; most addresses have no lanes.
_BATCH_LANES, _BATCH_ADDRESSES = 1 << 14, 1 << 17
_memo = Memo("code", "cpu/**/*.py", "ir/**/*.py")


@dataclass(frozen=True)
class Site:
    """An instruction, as far as a person who reads a finding needs to know it."""

    name: str
    text: str
    frames: tuple[Frame, ...]
    shape: Shape
    dtype: str
    itemsize: int
    masked: bool
    flags: int
    operation: str  # of an atomic
    loads: list[int]  # the sites of those that a write is computed from
    parameters: list[int]  # those that an access's pointers may come from


@dataclass(frozen=True)
class Compiled:
    text: str
    addresses_text: str | None  # checks addresses and writes nothing; None if that cannot be done
    batches: list[int]  # how many programs could run as one, in each of the two
    dtypes: list[str]  # of the parameters, with each descriptor taken apart
    uses: list[int]  # likewise
    divisors: list[list[int]]  # each parameter that must be a multiple of something, and of what
    small: list[int]  # the parameters whose storage is assumed to be under 2 GiB
    wild_uses: int  # through addresses that the kernel makes from integers
    first_stores: list[int]  # for each parameter, the first site that stores through it, or -1
    compacted: list[int]  # the parameters that are written at places which an atomic hands out
    slot_lists: list[int]  # those that such places are written to
    work: int  # roughly how many lanes one program computes, with one iteration of each loop
    loops: bool  # or anything else that makes `work` far too low
    waits_in_loop: bool  # whether a `gdc_wait` is inside one
    frames: list[list[list[Any]]]
    sites: list[list[Any]]  # kept as JSON has them, since most launches need none
    ops: list[dict[str, Any]]  # what the notes of traced code refer to
    site_ops: list[int]  # in traced code, the op that each site is part of, or -1

    @functools.cached_property
    def acquires_without_waiting(self) -> bool:
        uses = functools.reduce(operator.or_, self.uses, self.wild_uses)
        return bool(uses & Use.ACQUIRES and not uses & Use.POLLS)

    def site(self, number: int) -> Site:
        name, text, frames, shape, *rest = self.sites[number]
        return Site(name, text, tuple(Frame(*f) for f in self.frames[frames]), tuple(shape), *rest)


def compile_kernel(
    ttir: str,
    tracing: Tracing = Tracing.OFF,
    misaligned: Misaligned | None = None,
    threads: Threads | None = None,
    *,
    in_batches: bool = False,
) -> Compiled:
    key = ttir, tracing, misaligned, threads, in_batches
    return Compiled(**json.loads(_memo(key, lambda: json.dumps(vars(_compile(*key))).encode())))


def _compile(
    ttir: str,
    tracing: Tracing,
    misaligned: Misaligned | None,
    threads: Threads | None,
    in_batches: bool,
) -> Compiled:
    module = parse_module(ttir)
    function = lower(module, tracing)
    parameters = function.parameters
    if threads:
        places = [place(instr.frames) for instr in lower(numbered(module), tracing).instrs]
        function.instrs = with_threads(function.instrs, places, threads)
    mark_vector_widths(function, misaligned)
    skip_broadcasts(function.instrs)
    instrs = slices.without_dead_code(function.instrs)
    body = [instr for instr in instrs if instr.name != "label"]
    for number, instr in enumerate(body):
        instr.site = number
    annotate.mark_wraps(instrs)
    fill_discarded_lanes(instrs)
    annotate.mark_invariants(parameters, instrs)
    mark_dependences(instrs)
    graph, uses, wild_uses = slices.Graph(instrs), [0] * len(parameters), 0
    positions = {reg: index for index, reg in enumerate(parameters)}
    sources: dict[Instr, list[int]] = {}
    for access, use in annotate.mark_accesses(instrs).items():
        found = provenance(access.operands[0], graph.inputs, positions)
        sources[access] = sorted(found - {ELSEWHERE})
        wild_uses |= use.value if ELSEWHERE in found else 0
        for index in sources[access]:
            uses[index] |= use.value
    stores = [i for i in reversed(body) if i.name == "store"]
    first_stores = {index: store.site for store in stores for index in sources[store]}
    reserved = annotate.reserved_writes(instrs)
    addresses = None if tracing == Tracing.VALUES else slices.addresses_only(instrs)
    frames = {f: number for number, f in enumerate(dict.fromkeys(i.frames for i in body))}
    batches = [1, 1]
    if not (tracing or threads or misaligned):
        batches = [batch_size(instrs, _BATCH_LANES), batch_size(addresses or (), _BATCH_ADDRESSES)]

    def text(part: list[Instr], batch: int, has_threads: bool) -> str:
        part = batched(part, batch) if in_batches and batch > 1 else part
        return assemble(parameters, part if tracing else with_chains(part), has_threads)

    return Compiled(
        text=text(instrs, batches[0], bool(threads)),
        addresses_text=None if addresses is None else text(addresses, batches[1], False),
        batches=batches,
        dtypes=[dtype_name(reg.element) for reg in parameters],
        uses=uses,
        divisors=[
            [index, divisor]
            for index, reg in enumerate(parameters)
            for divisor in function.hints.get(reg, {}).get("tt.divisibility", ())
        ],
        small=sorted(map(positions.__getitem__, function.small)),
        wild_uses=wild_uses,
        first_stores=[first_stores.get(index, -1) for index in range(len(parameters))],
        compacted=[p for write, placed in reserved.items() if placed for p in sources[write]],
        slot_lists=[p for write, placed in reserved.items() if not placed for p in sources[write]],
        work=sum(map(_lanes, body)),
        loops=any(i.name in _SLOW or i.flags & Flag.PER_LANE for i in body),
        waits_in_loop=_waits_in_loop(instrs),
        frames=[[[at.file, at.line, at.column] for at in chain] for chain in frames],
        sites=[[*_describe(i, frames[i.frames]), sources.get(i, [])] for i in body],
        ops=function.ops,
        site_ops=[i.op for i in body] if tracing else [],
    )


def _waits_in_loop(instrs: list[Instr]) -> bool:
    bodies = (instrs[head:last] for head, last in annotate.loops(instrs))
    return any(instr.name == "grid_wait" for body in bodies for instr in body)


def _subject(instr: Instr) -> Reg | None:
    """The register whose lanes an instruction's faults count."""
    first = instr.name in (*ACCESSES, "spill", "assert", "print", "branch")
    return next(iter(instr.operands if first else instr.results), None)


def _lanes(instr: Instr) -> int:
    subject = _subject(instr)
    # An instruction costs as much as a few vectors, however small its tile.
    lanes = 32 + (math.prod(subject.shape) if subject else 0)
    return lanes * (_LIBRARY_CALL_LANES if instr.name.startswith("__nv_") else 1)


def _describe(instr: Instr, frames: int) -> list[Any]:
    subject = _subject(instr)
    element = subject.element if subject else None
    itemsize = size_bytes(getattr(element, "pointee", element)) if element else 0
    return [
        instr.name,
        instr.text,
        frames,
        list(subject.shape) if subject else [],
        dtype_name(element) if element else "",
        itemsize,
        instr.name in ACCESSES and instr.operands[1].bits != 1,
        int(instr.flags),
        instr.detail,
        sorted({site for site, _ in instr.dependences}),
    ]
