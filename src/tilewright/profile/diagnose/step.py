"""Splits a step's time into its parts, from a GPU's timeline or from predicted costs."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilewright.compat.probe.calls import Call
from tilewright.compat.probe.host import Pause
from tilewright.compat.probe.library import EAGER, TUNING_SITE, WAIT_SITE, Total
from tilewright.ir.location import Frame
from tilewright.profile import registry, torch_ops
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.observations import Observations
from tilewright.profile.diagnose.queue import OTHER_WORK_NS, Queue
from tilewright.profile.diagnose.variants import Studied
from tilewright.profile.diagnosis import PARTS, Compile, Schedule, Step, Wait
from tilewright.profile.report import wording as say
from tilewright.profile.rows import Row

_FULL_QUEUE = 500  # with more launches pending than this, the driver may make the host wait
_WORTH_A_NOTE = 0.05  # of the step
_MAX_WAITS = 32  # lines
_NON_BLOCKING = 2  # among the arguments of `copy_`

Spans = tuple[np.ndarray, np.ndarray]  # starts and ends


class Timing:
    """The step's queue, and what it takes to split its time."""

    def __init__(self, seen: Observations, studied: Sequence[Studied]) -> None:
        self._seen = seen
        described = list(zip(seen.totals, seen.rows, seen.calls, strict=True))
        self.waited_for = [_wait_kind(*each) for each in described]
        counts = [
            (bool(r) and t.site != TUNING_SITE) or t.site == WAIT_SITE for t, r, _ in described
        ]
        events = seen.events[np.array(counts, bool)[seen.events["total"]]]
        if not seen.predicted:
            events = _on_one_clock(
                events, self._of(events, [t.site != WAIT_SITE for t in seen.totals])
            )
            events = events[np.argsort(events["submitted_ns"], kind="stable")]
        submitted = events["submitted_ns"]
        traced = _spans([each for each in seen.pauses if each.is_torchs and each.kind == "compile"])
        events = events[_covered(traced, submitted, submitted + 1) == 0]
        is_work = self._of(events, [bool(row) for row in seen.rows])
        self._events = events = events[int(is_work.argmax()) :] if is_work.any() else events[:0]
        waits = self._of(events, list(map(bool, self.waited_for)))
        if seen.predicted:
            host_ns, gpu_ns = self._predicted(studied)
        else:
            host_ns, gpu_ns = self._measured(waits)
        # Measured, the time that the host takes to wake is part of that of its next launch.
        latency_ns = costs.STARTING_NS + costs.WAKING_NS * seen.predicted
        clock_ns = events["submitted_ns"]
        self._as_seen = Queue(events["total"], clock_ns, host_ns, gpu_ns, waits, latency_ns)
        self.queue = replace(self._as_seen, host_ns=self._unobserved(host_ns))

    @staticmethod
    def _of(events: np.ndarray, by_total: Sequence[object]) -> np.ndarray:
        return np.array(by_total or [False])[events["total"]]

    def per_piece(self, by_total: Sequence[object]) -> np.ndarray:
        return self._of(self._events, by_total)

    def _predicted(self, studied: Sequence[Studied]) -> tuple[np.ndarray, np.ndarray]:
        seen = self._seen
        gpu_ns = list(map(_kernel_ns, seen.totals, seen.rows, seen.calls))
        for study in (study for each in studied for study in each.studies if study.model):
            assert study.model
            plain_ns = _kernel_ns(None, study.row, None) - costs.LEAST_KERNEL_NS
            factor = (study.model.time_ns() - costs.LEAST_KERNEL_NS) / plain_ns if plain_ns else 1
            for at in (*study.totals, *study.others):
                gpu_ns[at] = costs.LEAST_KERNEL_NS + (gpu_ns[at] - costs.LEAST_KERNEL_NS) * factor
        host_ns = self.per_piece(list(map(_host_ns, seen.totals, seen.calls)))
        events, clock = self._events, self._events["submitted_ns"]
        effort = events["ops"] * costs.OP_NS + events["nodes"] * costs.NODE_NS
        effort_ns = np.maximum(np.diff(effort, prepend=effort[:1]), 0)
        traced = _spans([each for each in seen.pauses if each.is_torchs])  # Dynamo runs ops too
        host_ns = host_ns + effort_ns * (
            _covered(traced, np.concatenate([clock[:1], clock[:-1]]), clock) == 0
        )
        # The nodes of one replay are submitted together.
        replayed = self.per_piece([total.captured_scope != EAGER for total in seen.totals])
        begins = np.diff(clock, prepend=0) != 0
        host_ns = np.where(replayed, begins * costs.REPLAY_NS, host_ns)
        return host_ns.astype(float), self.per_piece(gpu_ns).astype(float)

    def _measured(self, waits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(self._events):
            return np.zeros(0), np.zeros(0)
        submitted, start, end = (self._events[k] for k in ("submitted_ns", "start_ns", "end_ns"))
        free = np.maximum.accumulate(np.where(waits, np.maximum(end, submitted), submitted))
        since = np.minimum(np.concatenate([submitted[:1], free[:-1]]), submitted)
        host_ns = submitted - since - _covered(self._pauses(), since, submitted)
        pending = np.arange(len(start)) - np.searchsorted(np.sort(start), submitted)
        host_ns = np.where(pending > _FULL_QUEUE, np.minimum(host_ns, np.median(host_ns)), host_ns)
        # Kernels of several streams overlap, and the queue runs them one after another.
        busy_ns = _length(_union(start, end))
        return host_ns.astype(float), (end - start) * (busy_ns / max((end - start).sum(), 1))

    def _unobserved(self, host_ns: np.ndarray) -> np.ndarray:
        """What the host would have taken with no profile."""
        if self._seen.predicted:
            return host_ns
        timed_ns = np.maximum.accumulate(self._events["overhead_ns"])
        host_ns = np.maximum(host_ns - np.diff(timed_ns, prepend=timed_ns[:1]), 0)
        assumed_ns = self.per_piece(
            [
                costs.OBSERVED_LAUNCH_NS if total.site else costs.OBSERVED_OP_NS
                for total in self._seen.totals
            ]
        )
        return np.asarray(host_ns - np.minimum(assumed_ns, host_ns / 2))

    def _pauses(self, *kinds: str) -> Spans:
        return _spans([each for each in self._seen.pauses if not kinds or each.kind in kinds])

    def split(self, compiles: Sequence[Compile]) -> Step | None:
        queue = self.queue
        if not len(queue.total):
            return None
        steady_ns, free = queue.time_ns(), queue.without_waits(self.costly_waits())
        brief = np.where(free.host_ns > OTHER_WORK_NS, np.median(free.host_ns), free.host_ns)
        brief = np.minimum(brief, OTHER_WORK_NS)
        parts = {"waits": steady_ns - free.time_ns(), "host": 0.0}
        notes = list(self._notes())
        if self._seen.predicted:
            parts["gpu"], idle_ns = queue.gpu_ns.sum(), steady_ns - queue.gpu_ns.sum()
            parts["autotuning"] = sum(each.time_ns for each in compiles if each.kind == "autotune")
            parts["compiling"] = sum(each.time_ns for each in compiles) - parts["autotuning"]
        else:
            parts["host"] = free.time_ns() - replace(free, host_ns=brief).time_ns()
            idle_ns = self._measure(parts)
            slowed_ns = min(self._as_seen.time_ns() - steady_ns, idle_ns)
            idle_ns -= slowed_ns
            if slowed_ns > _WORTH_A_NOTE * steady_ns:
                notes.append(
                    f"the profile made it about {say.duration(slowed_ns)} longer than that"
                )
        for name in ("waits", "host"):
            parts[name] = min(max(parts[name], 0), idle_ns)
            idle_ns -= parts[name]
        times = {name: round((parts | {"launches": idle_ns})[name]) for name in PARTS}
        return Step(
            time_ns=sum(times.values()),
            **{PARTS[name]: time_ns for name, time_ns in times.items()},
            bound=max(times, key=times.__getitem__),
            steady_bound=max(("gpu", "launches", "waits", "host"), key=times.__getitem__),
            waits=self._waits(),
            notes=notes,
        )

    def _measure(self, parts: dict[str, float]) -> float:
        """Adds the parts that the timeline shows, and returns the idle time that is left."""
        events = self._events
        covered = _union(events["start_ns"], events["end_ns"])
        parts["gpu"] = _length(covered)
        for name, kind in ("autotuning", "autotune"), ("compiling", "compile"), ("", "profiler"):
            wider = _union(*map(np.concatenate, zip(covered, self._pauses(kind), strict=True)))
            parts[name], covered = _length(wider) - _length(covered), wider
        first, last = events["submitted_ns"][:1], events["end_ns"].max(keepdims=True)
        return float(max((last - first - _covered(covered, first, last))[0], 0))

    def costly_waits(self) -> np.ndarray:
        """The waits that have some kernel to wait for, and some work after them."""
        waits = self.queue.waits
        kernels = np.cumsum(~waits)
        uploads = self.per_piece([kind == UPLOAD for kind in self.waited_for])
        has_news = np.zeros(len(waits), bool)
        has_news[waits] = np.diff(kernels[waits], prepend=0) > 0
        return waits & (has_news | ~uploads) & (kernels > 0) & (kernels < kernels[-1])

    def _waits(self) -> list[Wait]:
        queue, costly = self.queue, self.costly_waits()
        groups: dict[tuple[Frame | None, str], list[int]] = collections.defaultdict(list)
        for total, kind in enumerate(self.waited_for):
            if kind:
                groups[self._seen.lines[total], kind].append(total)
        submitted, ends = queue.schedule()
        if not self._seen.predicted:
            submitted, ends = self._events["submitted_ns"], self._events["end_ns"]
        waited = np.bincount(queue.total, ends - submitted, len(self.waited_for))
        counts = np.bincount(queue.total, minlength=len(self.waited_for))
        free_ns, found = queue.without_waits(costly).time_ns(), []
        ranked = sorted(groups.items(), key=lambda item: -waited[item[1]].sum())
        for (at, kind), totals in ranked[:_MAX_WAITS]:
            alone = queue.without_waits(costly & ~np.isin(queue.total, totals))
            found.append(
                Wait(
                    file=at.file if at else None,
                    line=at.line if at else None,
                    what=kind,
                    count=int(counts[totals].sum()),
                    waited_ns=round(waited[totals].sum()),
                    idle_ns=max(round(alone.time_ns() - free_ns), 0),
                )
            )
        return sorted((each for each in found if each.count), key=lambda each: -each.idle_ns)

    def _notes(self) -> Iterator[str]:
        seen = self._seen
        if seen.is_cut:
            yield "it ends where the timeline does"
        if not seen.predicted:
            return
        yield "the host's costs are those of an H200's host, and others differ"
        if len({int(each) for each in np.unique(self._events["stream"])} - {-1}) > 1:
            yield "streams are taken not to overlap"
        kernels = (row for row in seen.rows if row and not row.name.startswith("Memcpy"))
        if unknown := sum(row.count for row in kernels if row.roofline_ns is None):
            yield f"{unknown:,} of its launches have unknown counts, and are given the least time"

    def schedule(self) -> Schedule:
        queue, events = self.queue, self._events
        names = [say.label(row) if row else "" for row in self._seen.rows]
        if self._seen.predicted:
            submitted, end = queue.schedule()
            start = end - queue.gpu_ns
        else:
            origin = events["submitted_ns"][:1]
            busy = _union(events["start_ns"], events["end_ns"])
            either = _union(*map(np.concatenate, zip(busy, self._pauses(), strict=True)))
            submitted, start, end = (
                times - origin - _covered(either, origin, times) + _covered(busy, origin, times)
                for times in (events[key] for key in ("submitted_ns", "start_ns", "end_ns"))
            )
        known = {name: at for at, name in enumerate(dict.fromkeys(names))}
        return Schedule(
            names=list(known),
            name=self.per_piece([known[name] for name in names]),
            submitted_ns=submitted,
            start_ns=start,
            end_ns=end,
            waits=queue.waits,
        )


UPLOAD = "a copy from the host"


def _wait_kind(total: Total, row: Row | None, call: Call | None) -> str:
    """Empty unless the host waits for this work."""
    if total.site == WAIT_SITE:
        return "`synchronize()`"
    if not (row and call) or total.captured_scope != EAGER:
        return ""
    name = call.name.partition("::")[2]
    if name == "copy_":
        kinds = {"Memcpy DtoH": "a copy to the host", "Memcpy HtoD": UPLOAD}
        return "" if call.inputs[_NON_BLOCKING:] == [True] else kinds.get(row.name, "")
    if name == "_local_scalar_dense":
        return "`.item()`"
    reads_back = row.name == "Memcpy DtoH" or (not total.name and torch_ops.reads_back(call))
    return f"`{name}`, whose result the host needs" * reads_back


def _kernel_ns(total: Total | None, row: Row | None, call: Call | None) -> float:
    """For one event of the total, which with no GPU may stand for several launches."""
    if row is None:
        return 0.0
    launches = row.count / total.count if total else 1
    at_peak_ns = (row.compute_ns or 0) / row.count, (row.memory_ns or 0) / row.count
    if call and not row.name.startswith("Memcpy"):
        return launches * costs.torch_kernel_ns(call, *at_peak_ns)
    return launches * costs.kernel_ns(*at_peak_ns)


def _host_ns(total: Total, call: Call | None) -> float:
    if call:
        return costs.torch_launch_ns(call) + costs.READING_BACK_NS * torch_ops.reads_back(call)
    if kernel := registry.sites[total.site].compiled:
        return (
            costs.triton_launch_ns(len(kernel.signature))
            + costs.TRITON_BACKWARD_NS * total.backward
        )
    return 0


def _on_one_clock(events: np.ndarray, on_gpu: np.ndarray) -> np.ndarray:
    """CUPTI maps the GPU's clock to the host's only roughly, and no kernel precedes its launch."""
    events, known = events.copy(), events["submitted_ns"] != 0
    skew_ns = (events["submitted_ns"] - events["start_ns"])[on_gpu & known].max(initial=0)
    for key in ("start_ns", "end_ns"):
        events[key] += on_gpu * skew_ns
    events["submitted_ns"][~known] = events["start_ns"][~known]
    return events


def _spans(pauses: Sequence[Pause]) -> Spans:
    starts, ends = [each.start_ns for each in pauses], [each.end_ns for each in pauses]
    return _union(np.array(starts, np.int64), np.array(ends, np.int64))


def _union(starts: np.ndarray, ends: np.ndarray) -> Spans:
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], np.maximum.accumulate(ends[order])
    apart = np.flatnonzero(starts[1:] > ends[:-1])
    return np.concatenate([starts[:1], starts[apart + 1]]), np.concatenate([ends[apart], ends[-1:]])


def _length(spans: Spans) -> int:
    return int((spans[1] - spans[0]).sum())


def _covered(spans: Spans, since: np.ndarray, until: np.ndarray) -> np.ndarray:
    """How much of each interval lies in the spans, which are disjoint and in order."""
    starts, ends = (np.concatenate([[0], each]) for each in spans)
    sums = np.cumsum(ends - starts)

    def before(times: np.ndarray) -> np.ndarray:
        last = np.searchsorted(starts, times, "right") - 1
        return np.asarray(sums[last] - np.maximum(ends[last] - times, 0))

    return np.asarray(before(until) - before(since))
