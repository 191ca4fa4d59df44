"""Runs the addresses of a sampled launch on the engine. None of the script's memory is used."""

import collections
import ctypes
import itertools
import math
import mmap
from dataclasses import dataclass

import numpy as np

from tilewright.cpu.bind import BoundLaunch, bind
from tilewright.cpu.code import Use
from tilewright.cpu.lower.instrument import Tracing
from tilewright.cpu.run import RecordingPlan, Settings
from tilewright.ir.location import Frame
from tilewright.launch import Argument, Descriptor, Kernel, Launch, Pointer, Scalar
from tilewright.profile.count.graph import UncountableError
from tilewright.profile.samples import Memory, Sample
from tilewright.trace.describe import describe
from tilewright.trace.launch import TracedLaunch
from tilewright.trace.records import Access
from tilewright.trace.sources import Sources
from tilewright.trace.tracer import spread

_ALIGNMENT_BYTES = 256
_NO_RESERVE = 0x4000  # MAP_NORESERVE: a page costs nothing until it is written
_MAX_PROGRAMS, _MAX_TURNS = 2048, 200_000
_TRACED, _DECODED = 8, 4  # programs
_NEAR = 256  # programs as far apart as this run at about the same time
_MAX_EXECUTIONS, _MAX_RECORDS = 16, 20_000  # of one access, and of all ops, in one program
_FOLLOWED, _FOLLOWED_LANES = 512, 1 << 19  # the most of one access, in the first program
_LOG_BYTES = 8 << 20  # of one program


@dataclass(frozen=True)
class Replay:
    bound: BoundLaunch
    # For each of a few programs, and by the number of each access's op: its first executions.
    programs: list[dict[int, list[Access]]]
    neighbours: list[dict[int, list[Access]]]  # likewise, of those that run beside the first
    course: dict[int, list[Access]]  # many more of the first program's
    executions: dict[int, float]  # of each op, in the mean program
    is_even: bool  # whether all programs seem to have about as much to do


def arguments_of(kernel: Kernel, sample: Sample) -> list[Argument]:
    """Each tensor has empty memory of its own, aligned as it was, with any contents it needs."""
    if sample.failure:
        raise UncountableError(sample.failure)
    found: list[Argument] = []
    for at, (each, value) in enumerate(zip(kernel.parameters, sample.values, strict=True)):
        if not isinstance(value, Memory):
            found.append(Scalar(each.name, value))
        elif each.is_descriptor:
            rank = each.kind.partition("[")[2].partition("]")[0].count(",") + 1
            fields = tuple(int(n) for n in sample.values[at + 1 : at + 1 + 2 * rank])  # type: ignore[arg-type]
            base = _stand_in(each.name, value)
            found.append(Descriptor(each.name, base, fields[:rank], fields[rank:]))
        else:
            found.append(_stand_in(each.name, value))
    return found


def _stand_in(name: str, memory: Memory) -> Pointer:
    offset, size_bytes = memory.address % _ALIGNMENT_BYTES, max(memory.room_bytes, 0)
    pages = mmap.mmap(-1, offset + size_bytes + 1, mmap.MAP_PRIVATE | _NO_RESERVE)
    pages[offset : offset + len(memory.content or b"")] = memory.content or b""
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    layout = memory.itemsize, (size_bytes // memory.itemsize,), (1,)
    return Pointer(name, start + offset, "", *layout, start, offset + size_bytes, pages)


def replay(kernel: Kernel, sample: Sample) -> Replay:
    """Raises UncountableError."""
    x, y, z = sample.grid
    if "tt.get_num_programs" not in kernel.ttir and "%nctaid" not in kernel.ttir:
        while x * y * z > _MAX_PROGRAMS:  # no program can tell that the others are missing
            x, y, z = (-(-n // 2) if n == max(x, y, z) else n for n in (x, y, z))
    launch = Launch(kernel, (x, y, z), arguments_of(kernel, sample), Frame("", 0))
    bound = bind(launch, tracing=Tracing.OPS)
    if bound.reaches_other_memory:
        raise UncountableError("it follows addresses that are not its arguments")
    if bound.compiled.addresses_text is None:
        raise UncountableError("its addresses depend on what an atomic returns")
    kept = {
        getattr(argument, "base", argument).storage_address  # type: ignore[union-attr]
        for argument, value in zip(launch.args, sample.values, strict=True)
        if isinstance(value, Memory) and value.content is not None
    }
    if not bound.storages(Use.ADDRESSING) <= kept:
        raise UncountableError("its addresses depend on memory that was not kept")
    programs = math.prod(launch.grid)
    sampled = spread(min(programs, _TRACED), programs)
    beside = [at for at in (1, x if sample.grid[0] <= _NEAR else 1) if at < programs]
    plan = RecordingPlan(
        programs=list(dict.fromkeys(sampled + beside)),
        ops_bytes=(_TRACED + len(beside)) * _LOG_BYTES,
        program_bytes=_LOG_BYTES,
        values_bytes=0,
        writes_bytes=0,
    )
    settings = Settings(launch.grid, programs, _MAX_TURNS, addresses_only=True)
    with bound.executable.execute(bound.arguments, settings, plan=plan) as execution:
        header, data = describe(bound, execution.recording(), {})
    ops = Sources().describe(bound.compiled.ops, launch.caller)
    traced = TracedLaunch(header | {"number": 0}, ops, data)
    rows = [traced.rows[program] for program in sampled if program in traced.rows]
    if not rows:
        raise UncountableError(f"its loops take more than {_MAX_TURNS:,} turns")
    steps = [traced.steps(row) >> 1 for row in rows]
    lengths = sorted(map(len, steps))
    decoded = [_accesses(traced, row) for row in rows[:_DECODED]]
    return Replay(
        bound,
        list(map(_first_few, decoded)),
        [_first_few(_accesses(traced, traced.rows[at])) for at in set(beside) if at in traced.rows],
        {
            op: records[: min(_FOLLOWED, _FOLLOWED_LANES // math.prod(records[0].shape) + 1)]
            for op, records in decoded[0].items()
        },
        dict(enumerate((np.bincount(np.concatenate(steps)) / len(rows)).tolist())),
        is_even=lengths[-1] <= 1.25 * lengths[0],
    )


def _accesses(traced: TracedLaunch, row: int) -> dict[int, list[Access]]:
    found = collections.defaultdict(list)
    records = zip((traced.steps(row) >> 1).tolist(), traced.records(row), strict=True)
    for op, record in itertools.islice(records, _MAX_RECORDS):
        if isinstance(record, Access):
            found[op].append(record)
    return found


def _first_few(accesses: dict[int, list[Access]]) -> dict[int, list[Access]]:
    return {op: records[:_MAX_EXECUTIONS] for op, records in accesses.items()}
