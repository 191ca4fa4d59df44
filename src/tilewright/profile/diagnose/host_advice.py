"""Advice for a host that keeps the GPU waiting."""

import bisect
import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilewright.compat.probe.library import EAGER, WAIT_SITE
from tilewright.findings.render import plural
from tilewright.ir.location import Frame
from tilewright.profile import registry, torch_ops
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.observations import Observations
from tilewright.profile.diagnose.queue import OTHER_WORK_NS, Queue
from tilewright.profile.diagnose.step import UPLOAD, Timing
from tilewright.profile.diagnosis import Advice, Step
from tilewright.profile.report import wording as say
from tilewright.profile.samples import Footprint

_WORTH_SAYING, _WORTH_A_GRAPH = 0.1, 0.25  # of the step, without its compiles
_ONE_WAIT_NS = 100_000  # a single one that costs less is likely to be of the set-up
_LEAST_INDEPENDENT = 16
_SLOW_HOST = 1.5  # times the usual cost of a launch
_LEAST_STRETCH, _LEAST_GRAPHED = 20, 50  # launches between two waits, and in all


def advise(seen: Observations, timing: Timing, step: Step) -> Iterator[Advice]:
    queue = timing.queue
    yield from _waits(timing, step)
    fused = np.zeros(len(queue.total), bool)
    for advice, pieces in _fusions(seen, timing):
        fused |= pieces
        yield advice
    yield from _graph(seen, timing, ~fused)


def _waits(timing: Timing, step: Step) -> Iterator[Advice]:
    """One for all lines, since a wait that goes only leaves its cost to the next."""
    lines = [each for each in step.waits if each.idle_ns and each.file and each.line]
    if not lines or step.waits_ns < _WORTH_SAYING * timing.queue.time_ns():
        return
    first, *others = lines
    if first.count == 1 and step.waits_ns < _ONE_WAIT_NS:
        return
    others = [each for each in others if (each.file, each.line) != (first.file, first.line)]
    assert first.file
    assert first.line
    cure = "keep the value on the GPU, or read it once, after the loop"
    if first.what == UPLOAD:
        cure = "make the tensor once, or copy it from pinned memory with `non_blocking=True`"
    elif first.what == "`synchronize()`":
        cure = "leave it out, or let a stream wait instead"
    places = ", ".join(say.place(each.file, each.line) for each in others[:3])
    more = f". The saving needs the waits at {places}{', ...' * (len(others) > 3)} to go too"
    yield Advice(
        kind="host-wait",
        message=f"the host waits for the GPU {plural(first.count, 'time')} at {first.what}, and "
        f"the GPU then idles until the next launches come: {cure}{more * bool(others)}",
        file=first.file,
        line=first.line,
        saves_ns=step.waits_ns,
    )


def _fusions(seen: Observations, timing: Timing) -> Iterator[tuple[Advice, np.ndarray]]:
    queue = timing.queue
    eager = [t.site > WAIT_SITE and t.captured_scope == EAGER for t in seen.totals]
    longest: dict[frozenset[Frame | None], list[int]] = {}
    for run in _independent_runs(queue, timing.per_piece(eager), seen.footprints):
        lines = frozenset(seen.lines[at] for at in queue.total[run].tolist())
        if len(run) >= max(_LEAST_INDEPENDENT, len(longest.get(lines, ()))):
            longest[lines] = run
    taken = np.zeros(len(queue.total), bool)
    # The rest is the script's own Python, or the profile's, which follows these launches closely.
    kernels = (registry.sites[total.site].compiled for total in seen.totals)
    usual_ns = [costs.triton_launch_ns(len(each.signature)) if each else 0 for each in kernels]
    most_ns = _SLOW_HOST * timing.per_piece(usual_ns)
    for lines, run in sorted(longest.items(), key=lambda item: -len(item[1])):
        # Later turns of the same loop are no longer followed, and are taken to be alike.
        alike = [is_eager and at in lines for is_eager, at in zip(eager, seen.lines, strict=True)]
        pieces = timing.per_piece(alike) & ~taken
        stretch = np.cumsum(~pieces)
        pieces &= np.bincount(stretch, pieces)[stretch] >= _LEAST_INDEPENDENT
        joins = pieces & ((np.cumsum(pieces) - 1) % len(run) != 0)
        quick = joins & (queue.host_ns < OTHER_WORK_NS)
        spared_ns = np.clip(queue.host_ns - costs.FUSED_LAUNCH_NS, 0, most_ns)
        fused = replace(
            queue,
            host_ns=queue.host_ns - quick * spared_ns,
            gpu_ns=np.maximum(queue.gpu_ns - joins * costs.LEAST_KERNEL_NS, 0),
        )
        saves_ns = queue.time_ns() - fused.time_ns()
        at, total = _commonest(seen, queue.total[run])
        if at and saves_ns >= _WORTH_SAYING * queue.time_ns():
            taken |= pieces
            name = registry.sites[seen.totals[total].site].name
            message = (
                f"these {len(run):,} launches of `{name}` are independent, since none writes what "
                f"another touches, and each {_costs(queue, pieces)}: make them one with "
                "`tw.foreach`, or in a graph with `tw.fuse`"
            )
            place = {"file": at.file, "line": at.line, "kernel": name}
            yield Advice(kind="fuse", message=message, saves_ns=round(saves_ns), **place), pieces  # type: ignore[arg-type]


def _independent_runs(
    queue: Queue, is_triton: np.ndarray, footprints: Sequence[Footprint]
) -> Iterator[list[int]]:
    """Pieces that follow one another, of which none writes a byte that another may touch."""
    pieces = np.searchsorted(queue.clock_ns, [each.time_ns for each in footprints]).tolist()
    run: list[int] = []
    read, written = _Ranges(), _Ranges()
    # A launch that was captured, or was empty, has a footprint and no piece.
    for piece, each in sorted(dict(zip(pieces, footprints, strict=True)).items()):
        if piece >= len(is_triton) or not is_triton[piece]:
            continue
        meets = any(map(written.meets, each.reads + each.writes)) or any(
            map(read.meets, each.writes)
        )
        if meets or run[-1:] != [piece - 1]:
            yield run
            run, read, written = [], _Ranges(), _Ranges()
        run.append(piece)
        for ranges, spans in (read, each.reads), (written, each.writes):
            for span in spans:
                ranges.add(span)
    yield run


class _Ranges:
    def __init__(self) -> None:
        self._edges: list[int] = []  # each start, and then its end

    def meets(self, span: tuple[int, int]) -> bool:
        low = bisect.bisect_right(self._edges, span[0])
        return bool(span[1] and (low % 2 or low != bisect.bisect_left(self._edges, sum(span))))

    def add(self, span: tuple[int, int]) -> None:
        if span[1]:
            low = bisect.bisect_left(self._edges, span[0])
            high = bisect.bisect_right(self._edges, sum(span))
            self._edges[low:high] = [span[0]] * (1 - low % 2) + [sum(span)] * (1 - high % 2)


def _graph(seen: Observations, timing: Timing, allowed: np.ndarray) -> Iterator[Advice]:
    queue = timing.queue
    # What is in a graph already has only been warmed up here.
    graphed_lines = {total.line for total in seen.totals if total.captured_scope != EAGER}
    candidates = [
        bool(row)
        and total.line not in graphed_lines
        and not (call and torch_ops.initialises(call) and not (total.module or total.backward))
        for total, row, call in zip(seen.totals, seen.rows, seen.calls, strict=True)
    ]
    pieces = timing.per_piece(candidates) & allowed & ~queue.waits
    stretch = np.cumsum(queue.waits)
    pieces &= np.bincount(stretch, pieces)[stretch] >= _LEAST_STRETCH
    if pieces.sum() < _LEAST_GRAPHED:
        return
    graph = replace(
        queue,
        host_ns=np.where(pieces & (queue.host_ns < OTHER_WORK_NS), 0, queue.host_ns),
        gpu_ns=np.maximum(queue.gpu_ns, pieces * costs.LEAST_KERNEL_NS),
    )
    saves_ns = queue.time_ns() - graph.time_ns()
    at, _ = _commonest(seen, queue.total[pieces])
    if at and saves_ns >= _WORTH_A_GRAPH * queue.time_ns():
        lines = {seen.lines[total] for total in np.unique(queue.total[pieces]).tolist()}
        where = f" and at {plural(len(lines) - 1, 'other line')}" * (len(lines) > 1)
        message = (
            f"the GPU waits for the host: each of {int(pieces.sum()):,} launches here{where} "
            f"{_costs(queue, pieces)}. If they recur with these shapes, capture them in a "
            "CUDA graph"
        )
        yield Advice(
            kind="graph", message=message, file=at.file, line=at.line, saves_ns=round(saves_ns)
        )


def _commonest(seen: Observations, totals: np.ndarray) -> tuple[Frame | None, int]:
    """The line with the most of these pieces, if possible no library's, and one of its totals."""
    counts, examples = collections.Counter[Frame | None](), {}
    for total, count in zip(
        *(each.tolist() for each in np.unique(totals, return_counts=True)), strict=True
    ):
        counts[seen.lines[total]] += count
        examples[seen.lines[total]] = total
    line = max(counts, key=lambda at: (bool(at and "-packages/" not in at.file), counts[at]))
    return line, examples[line]


def _costs(queue: Queue, pieces: np.ndarray) -> str:
    host_ns = queue.host_ns[pieces & (queue.host_ns < OTHER_WORK_NS)].sum() / pieces.sum()
    gpu_ns = queue.gpu_ns[pieces].mean()
    return f"takes the host {say.duration(host_ns)} and the GPU {say.duration(gpu_ns)}"
