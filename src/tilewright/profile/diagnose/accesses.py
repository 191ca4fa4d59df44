"""How well each access of a launch uses memory: from its addresses, and the compiled layouts."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.compat.triton.binary.facts import Binary
from tilewright.cpu.code import Flag, Function
from tilewright.cpu.lower.control import lower
from tilewright.cpu.lower.instrument import Tracing
from tilewright.cpu.vectors import Facts, access_facts
from tilewright.ir.location import Frame
from tilewright.ir.parse import parse_module
from tilewright.ir.threads import AccessThreads, numbered, place
from tilewright.launch import Kernel, Pointer
from tilewright.profile.diagnose.machine_code import Source
from tilewright.profile.diagnose.replay import Replay
from tilewright.trace.records import SECTOR_BYTES, Access

WORD_BYTES, VECTOR_BYTES, LINE_BYTES = 4, 16, 128
_WARP = _BANKS = 32
_FOR_REQUESTS = 2  # executions of one access in one program
_LANES_FOR_REQUESTS = 1 << 13  # or as many more as have this many lanes
_REVISITED = 0.5  # the most of its sectors that a turn uses, and the least that the next shares
_EXPLANATIONS = {
    "contiguity": "its lanes are adjacent, but the compiler cannot tell: make the stride a "
    "constexpr, or use tl.max_contiguous",
    "divisibility": "its rows are aligned, but the compiler cannot tell: use tl.multiple_of on "
    "their offset",
    "alignment": "its rows are not all aligned: pad the stride between them to a multiple of 16 "
    "elements, and align the first",
    "mask": "its mask may change within a vector: pad the bound to a multiple of 16, or mask only "
    "the last tile",
}


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Of one access op."""

    frames: tuple[Frame, ...]
    kind: str
    tensor: str | None
    tensor_bytes: int
    executions: float  # in one program
    live_bytes: float  # in one execution
    reason: str
    explanation: str
    vector_bytes: int | None = None
    sector_use: float | None = None  # of a warp's requests
    sectors_per_byte: float | None = None  # that they ask for, with the warps that repeat another
    program_use: float = 1.0  # of the sectors that a whole program touches in this tensor
    line_use: float = 1.0  # likewise of the cache lines, but 1 if a program beside it shares them
    lines_per_byte: float = 0.0  # the cache lines of its requests, over its bytes
    passes_per_byte: float = 0.0  # likewise, the words that they want of L1's busiest bank
    # If later executions use the rest of its sectors: what one uses, and its cache lines in bytes.
    turn_use: float = 1.0
    revisited_bytes: int = 0
    # The share of a program's loads from this tensor that is new to it, and its sectors in bytes.
    fresh: float = 1.0
    held_bytes: int = 0
    prefetch_turns: int = 0
    place: str = ""  # of its op, as the machine code has it
    thread_bytes: int = 0  # in one execution, live or not


@dataclass(frozen=True)
class _Static:
    """What is known of an access before it runs."""

    places: tuple[str, ...]  # by which the compiled kernel may know it, the most exact first
    facts: tuple[Facts, Facts] | None
    is_descriptor: bool


def patterns(kernel: Kernel, binary: Binary, replay: Replay) -> list[Pattern]:
    """Of the accesses that the sampled programs made with some lane live."""
    layouts = {each.place: each for each in binary.threads.accesses}
    statics, bound = _statics(kernel.ttir), replay.bound
    starts = {n: a.address for n, a in enumerate(bound.arguments) if isinstance(a, Pointer)}
    uses, line_uses = _program_uses(replay, starts)
    found, reuse = [], _reuse(replay, starts)
    for op in sorted({op for program in replay.programs for op in program}):
        some = (r for program in replay.programs for r in _for_requests(program.get(op, [])))
        if not (records := [record for record in some if record.bytes]):
            continue
        static, first = statics[op], records[0]
        pointer = bound.tensor(owner := int(first.owners.flat[0]))
        stream = owner, first.kind == "load"
        common = functools.partial(
            Pattern,
            frames=tuple(Frame(*frame) for frame in bound.compiled.ops[op]["frames"]),
            kind=first.kind,
            tensor=first.tensor,
            tensor_bytes=pointer.storage_bytes if pointer else 0,
            executions=replay.executions[op],
            live_bytes=sum(record.bytes for record in records) / len(records),
            program_use=uses[stream],
            line_use=line_uses[stream],
            **_revisits(replay, op, starts),
            **reuse.get(stream, {}),
        )
        layout = next((layouts[at] for at in static.places if at in layouts), None)
        width = layout and binary.vector_bytes.get(layout.place)
        lanes = [(_addresses(record, starts), record.live) for record in records]
        if static.is_descriptor and kernel.target.has_tma and not width:
            use, *_ = _request_use(lanes, np.zeros(first.shape, np.int64), first.itemsize)
            found.append(common(reason="tma", explanation="TMA copies the tile", sector_use=use))
        elif not (layout and width):
            explanation = "the compiler has merged it with another, or removed it"
            found.append(common(reason="unknown", explanation=explanation))
        else:
            reason, explanation = _why(first, lanes, static, width, kernel.threads)
            requests = _requests(first, lanes[0][0], layout, width)
            use, sectors, lines = _request_use(lanes, requests, first.itemsize)
            # Each warp that holds a copy of the tile loads it, and only one of them stores it.
            holders = 1 << len({thread for thread in layout.bases if thread >= _WARP})
            copies = kernel.num_warps // holders if first.kind == "load" else 1
            found.append(
                common(
                    reason=reason,
                    explanation=explanation,
                    vector_bytes=width,
                    sector_use=use,
                    sectors_per_byte=sectors * max(copies, 1),
                    lines_per_byte=lines,
                    passes_per_byte=_passes_per_byte(lanes[0], requests, first.itemsize),
                    prefetch_turns=layout.prefetch_turns,
                    place=static.places[-1],
                    thread_bytes=first.itemsize << layout.bases.count(0),
                )
            )
    return found


_Lanes = Sequence[tuple[np.ndarray, np.ndarray]]  # for some executions: addresses, and the mask
_Stream = tuple[int, bool]  # a tensor, and whether it is read
_Shares = dict[_Stream, float]


def sources(kernel: Kernel, replay: Replay, found: Sequence[Pattern]) -> dict[str, list[Source]]:
    """Of all ops, by their places."""
    sizes, by_place = (
        {each.place: each.thread_bytes for each in found},
        collections.defaultdict(list),
    )
    places = {instr.op: place(instr.frames[:1]) for instr in _lowered(kernel.ttir).instrs}
    for op, described in enumerate(replay.bound.compiled.ops):
        if at := places.get(op):
            lanes = max(math.prod(described["shape"] or ()) // kernel.threads, 1)
            executions = replay.executions.get(op, 0)
            by_place[at].append(Source(described["name"], executions, lanes, sizes.get(at, 0)))
    return dict(by_place)


@functools.lru_cache(maxsize=16)
def _lowered(ttir: str) -> Function:
    return lower(numbered(parse_module(ttir)), Tracing.OPS)


@functools.lru_cache(maxsize=16)
def _statics(ttir: str) -> dict[int, _Static]:
    function = _lowered(ttir)
    facts = access_facts(function)
    return {
        instr.op: _Static(
            tuple(itertools.accumulate(place(instr.frames).split(), "{} {}".format))[::-1],
            facts.get(instr),
            bool(instr.flags & Flag.DESCRIPTOR),
        )
        for instr in function.instrs
        if instr.name in ("load", "store", "atomic")
    }


def _for_requests(records: list[Access]) -> list[Access]:
    lanes = math.prod(records[0].shape) if records else 1
    return records[: max(_FOR_REQUESTS, _LANES_FOR_REQUESTS // lanes)]


def _addresses(record: Access, starts: dict[int, int]) -> np.ndarray:
    owners, addresses = record.owners, record.byte_offsets
    for number in np.unique(owners).tolist() if record.tensor is None else [owners.flat[0]]:
        addresses += np.where(owners == number, starts.get(number, 0), 0)
    return addresses


def _program_uses(replay: Replay, starts: dict[int, int]) -> tuple[_Shares, _Shares]:
    """Of sectors and of cache lines. What a program touches twice moves once."""
    useful, sectors, lines = (collections.Counter[_Stream]() for _ in range(3))
    programs = [_touched(each, starts) for each in replay.programs]
    for (stream, itemsize), addresses in (item for each in programs for item in each.items()):
        useful[stream] += _changes(addresses) * itemsize
        sectors[stream] += _changes(addresses // SECTOR_BYTES) * SECTOR_BYTES
        lines[stream] += _changes(addresses // LINE_BYTES) * LINE_BYTES
    for neighbour in replay.neighbours:
        for key, addresses in _touched(neighbour, starts).items():
            own = programs[0].get(key, addresses[:0]) // LINE_BYTES
            if 2 * np.isin(own, addresses // LINE_BYTES).sum() > len(own):
                del lines[key[0]]

    def shares(moved: collections.Counter[_Stream]) -> _Shares:
        return collections.defaultdict(
            lambda: 1.0, {k: useful[k] / n for k, n in moved.items() if n}
        )

    return shares(sectors), shares(lines)


def _reuse(replay: Replay, starts: dict[int, int]) -> dict[_Stream, dict[str, Any]]:
    loaded = collections.defaultdict(list)
    for record in itertools.chain.from_iterable(replay.course.values()):
        if record.kind == "load" and record.bytes:
            addresses = np.unique(_addresses(record, starts)[record.live])
            loaded[int(record.owners.flat[0]), True].append(addresses)
    found = {}
    for stream, parts in loaded.items():
        addresses = np.sort(np.concatenate(parts))
        held_bytes = _changes(addresses // SECTOR_BYTES) * SECTOR_BYTES
        found[stream] = {"fresh": _changes(addresses) / len(addresses), "held_bytes": held_bytes}
    return found


def _revisits(replay: Replay, op: int, starts: dict[int, int]) -> dict[str, Any]:
    records = next((program[op] for program in replay.programs if op in program), [])[:2]
    turns = [np.unique(_addresses(record, starts)[record.live]) for record in records]
    if len(turns) < 2 or not len(turns[0]):
        return {}
    first, second = (np.unique(each // SECTOR_BYTES) for each in turns)
    use = len(turns[0]) * records[0].itemsize / (len(first) * SECTOR_BYTES)
    if use > _REVISITED or np.isin(first, second).mean() < _REVISITED:
        return {}
    return {"turn_use": use, "revisited_bytes": _changes(turns[0] // LINE_BYTES) * LINE_BYTES}


def _touched(
    program: dict[int, list[Access]], starts: dict[int, int]
) -> dict[tuple[_Stream, int], np.ndarray]:
    """Sorted addresses, for each size of element."""
    found = collections.defaultdict(list)
    for record in itertools.chain.from_iterable(program.values()):
        stream = int(record.owners.flat[0]), record.kind == "load"
        found[stream, record.itemsize].append(_addresses(record, starts)[record.live])
    return {key: np.sort(np.concatenate(parts)) for key, parts in found.items()}


def _changes(*columns: np.ndarray) -> int:
    """How many different rows the sorted columns have."""
    differs = functools.reduce(np.logical_or, (column[1:] != column[:-1] for column in columns))
    return int(differs.sum()) + bool(len(columns[0]))


def _requests(
    record: Access, addresses: np.ndarray, layout: AccessThreads, width: int
) -> np.ndarray:
    """For each lane, a number that it shares with those that one warp moves in one instruction."""
    shape, vector = record.shape, max(width // record.itemsize, 1)
    within = sum(1 << bit for bit, thread in enumerate(layout.bases) if thread % _WARP)
    for dim in reversed(range(len(shape))) if vector > 1 else ():
        bits = (vector - 1) * math.prod(shape[dim + 1 :])
        held = not any(thread for bit, thread in enumerate(layout.bases) if bits >> bit & 1)
        if shape[dim] >= vector and held and _steps(addresses, dim).flat[0] == record.itemsize:
            within |= bits
            break
    return np.arange(math.prod(shape)).reshape(shape) & ~within


def _request_use(lanes: _Lanes, requests: np.ndarray, itemsize: int) -> tuple[float, float, float]:
    """The share of their sectors that requests use, and their sectors and lines for each byte."""
    useful = sectors = lines = requested = 0
    for addresses, live in lanes:
        at, request = np.asarray(addresses)[live], np.asarray(requests)[live]
        order = np.lexsort((at, request))
        at, request = at[order], request[order]
        requested += len(at) * itemsize
        useful += _changes(request, at) * itemsize
        sectors += _changes(request, at // SECTOR_BYTES)
        lines += _changes(request, at // LINE_BYTES)
    return useful / (sectors * SECTOR_BYTES), sectors / requested, lines / requested


def _passes_per_byte(
    execution: tuple[np.ndarray, np.ndarray], requests: np.ndarray, itemsize: int
) -> float:
    addresses, live = execution
    request, word = np.unique([requests[live], addresses[live] // WORD_BYTES], axis=1)
    _, request = np.unique(request, return_inverse=True)
    wanted = np.zeros((request[-1] + 1, _BANKS), int)
    np.add.at(wanted, (request, word % _BANKS), 1)
    return float(wanted.max(1).sum() / (live.sum() * itemsize))


def _steps(addresses: np.ndarray, dim: int) -> np.ndarray:
    return np.diff(addresses, axis=dim)


def _in_groups(array: np.ndarray, dim: int, size: int) -> np.ndarray:
    return np.moveaxis(array, dim, -1).reshape(-1, size)


def _run(lanes: _Lanes, dim: int, itemsize: int, most: int) -> int:
    """The largest aligned groups along `dim` in which live lanes lie side by side."""
    size = min(most, lanes[0][0].shape[dim])
    while size > 1:
        groups = [(_in_groups(at, dim, size), _in_groups(live, dim, size)) for at, live in lanes]
        steps = np.concatenate([np.diff(at)[live[:, 1:] & live[:, :-1]] for at, live in groups])
        if steps.size and (steps == itemsize).all():
            break
        size //= 2
    return size


def _why(
    record: Access, lanes: _Lanes, static: _Static, width: int, threads: int
) -> tuple[str, str]:
    """What keeps an access from 16 bytes a thread. What the addresses rule out comes first."""
    itemsize, shape = record.itemsize, record.shape
    if width >= VECTOR_BYTES:
        return "", ""
    if math.prod(shape) == 1 or static.facts is None:
        return "scalar", "it is of one element"
    wanted, has = VECTOR_BYTES // itemsize, max(width // itemsize, 1)
    runs = [_run(lanes, dim, itemsize, wanted) for dim in range(len(shape))]
    dim = max(reversed(range(len(shape))), key=runs.__getitem__)
    if runs[dim] <= has:
        return _apart(lanes, runs[dim] * itemsize, itemsize, dim)
    if (share := math.prod(shape) // threads) <= has:
        each = "one lane" if share <= 1 else f"{share} lanes"
        return "tile", f"the tile has only {each} for each of the {threads} threads"
    pointers, mask = (facts[dim] for facts in static.facts)
    next_bytes, reasons = 2 * has * itemsize, []
    if pointers.contiguity <= has:
        reasons.append("contiguity")
    elif pointers.divisibility < next_bytes:
        groups = ((_in_groups(at, dim, 2 * has), _in_groups(on, dim, 2 * has)) for at, on in lanes)
        is_off = any((at[on[:, 0], 0] % next_bytes).any() for at, on in groups)
        reasons.append("alignment" if is_off else "divisibility")
    reasons += ["mask"] * (mask.constancy <= has)
    if reasons:
        explanation = ". Also, ".join(_EXPLANATIONS[each] for each in reasons)
        return reasons[0] if reasons[0] in ("mask", "alignment") else "hint", explanation
    if record.kind == "atomic":
        return "atomic", "the GPU has no wider atomic of this kind"
    return "layout", "the compiler gives it the layout of another tile"


def _apart(lanes: _Lanes, run_bytes: int, itemsize: int, dim: int) -> tuple[str, str]:
    """For lanes of which no more are adjacent than one vector holds."""
    strides = []
    for axis in (d for d, size in enumerate(lanes[0][0].shape) if size > 1):
        turns = [
            np.unique(_steps(at, axis)[np.delete(on, 0, axis) & np.delete(on, -1, axis)])
            for at, on in lanes
        ]
        steps = max(turns, key=len).tolist()
        if len(steps) > 1:
            return "gather", "its lanes are not evenly spaced"
        if steps and steps[0] and not (axis == dim and run_bytes > itemsize):
            strides.append(steps[0])
    if not strides:
        return "tile", "it has too few different addresses for a wider vector"
    parts = "its lanes" if run_bytes == itemsize else f"its runs of {run_bytes} bytes"
    stride_bytes = min(strides, key=abs)
    return "stride", f"{parts} are {abs(stride_bytes):,} bytes apart" + ", downwards" * (
        stride_bytes < 0
    )
