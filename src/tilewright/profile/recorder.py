"""A running profile: it installs the observers, and keeps what does not pass through the probe."""

import array
import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tilewright.capture import deferral
from tilewright.compat.callers import caller
from tilewright.compat.probe import calls, cupti, launches, library, places
from tilewright.compat.probe.host import HostLog
from tilewright.compat.probe.library import probe
from tilewright.hardware import Gpu, gpu_from_properties
from tilewright.profile import counting, metrics, registry, ring
from tilewright.profile.graphs import Graphs
from tilewright.profile.registry import Channel
from tilewright.profile.result import MAX_DEPTH
from tilewright.profile.ring_kernels import tilewright_push
from tilewright.profile.roofline import Work
from tilewright.profile.samples import Samples
from tilewright.support.errors import UsageError

MAX_EVENTS = 500_000  # in the timeline; totals have no limit
_SCOPE_BITS = 0xFFFFFFFF
_POLL_S, _DRAIN_EVERY_S, _PATIENCE_S = 0.01, 1.0, 5
# A fault takes with it the times that CUPTI has not yet fetched from the GPU.
_FLUSH_EVERY_S = 0.1


class Recorder:
    """`target` is the GPU that the virtual one stands for, or None on a real one."""

    def __init__(self, target: Gpu | None, ring_bytes: int) -> None:
        self._target, self._ring_bytes = target, ring_bytes
        self.virtual = target is not None
        self.marks = library.SiteMarks()
        self.graphs = Graphs(self.marks, virtual=self.virtual)
        self.host, self.samples = HostLog(self.marks), Samples(virtual=self.virtual)
        self.metrics = metrics.Metrics()
        self.entries: collections.Counter[int] = collections.Counter()  # by scope
        self.visits = array.array("q", [0, 0])  # for each, the visit around it and its scope
        self.counted: dict[tuple[int, int], tuple[int, Work]] = {}  # by scope and site
        self.dropped = 0
        self.has_gpu = not self.virtual  # for counting kernels to run on afterwards
        self.fault: str | None = None  # why the GPU can no longer be used
        self._dropped_before: dict[ring.Ring, int] = {}
        self._lock = threading.RLock()
        self._drain_lock = threading.RLock()  # apart, so that no scope waits for a drain

    @functools.cached_property
    def gpu(self) -> Gpu:
        device = torch.cuda.current_device()
        return self._target or gpu_from_properties(torch.cuda.get_device_properties(device))

    def ring(self, device: int | None = None) -> ring.Ring:
        self.gpu  # noqa: B018 (the thread that drains must find it known)
        return ring.ring_of(
            torch.cuda.current_device() if device is None else device, self._ring_bytes
        )

    def scope(self) -> int:
        return library.scope_reader()()

    def enter(self, name: str) -> Callable[[], object]:
        """Opens a scope on this thread. Returns the function that closes it."""
        outer = probe().tw_scope()
        scope = registry.paths.number((*registry.paths[outer & _SCOPE_BITS], name))
        if len(path := registry.paths[scope]) > MAX_DEPTH:
            raise UsageError(
                f"{caller()}: scopes nest at most {MAX_DEPTH} deep: {path[-1]!r} is deeper"
            )
        with self._lock:
            (self.graphs.capture() or self).entries[scope] += 1
        probe().tw_set_scope(self._visit(outer, scope))
        return functools.partial(probe().tw_set_scope, outer)

    def record(self, given: Mapping[Any, Any], kernel: str | None = None) -> None:
        """Records all of the metrics or none, in this thread's scope."""
        if not given:
            return
        # A launch that is to write a value may be waiting to be fused, on any thread.
        if any(isinstance(value, torch.Tensor) and value.is_cuda for value in given.values()):
            deferral.interrupt("a metric on the GPU")
        if deferral.current_queue() is not None:
            return deferral.undeferred(self.record, given, kernel)
        scope, capture = self.scope(), self.graphs.capture()
        with self.marks.hidden():
            readings = {name: metrics.read(name, value) for name, value in given.items()}
            for name, reading in readings.items():
                self.metrics.require_same_form(name, reading)
            for name, reading in readings.items():
                if reading.on_gpu:
                    form = reading.is_float, reading.length
                    self._push(reading.values, Channel(scope, 0, (kernel, name), *form))
                elif capture:
                    capture.readings.append(((scope, kernel, name), reading))
                else:
                    self.metrics.add_one((scope, kernel, name), reading)

    def after_push(self) -> None:
        """The CPU engine may undo a launch and run it again, so only now is a record final."""
        if self.virtual and any(buffer.is_filling() for buffer in ring.all_rings()):
            self._drain()

    @contextlib.contextmanager
    def running(self, watch: Callable[..., launches.Run]) -> Iterator[None]:
        """`watch(recorder, kernel)` gives the function that stands in for a kernel's launcher."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(cupti.keeping_rivals_out())
            self._discard_leftovers()
            probe().tw_clear(MAX_EVENTS)
            if not self.virtual:
                stack.enter_context(cupti.timing())
                self._warm_up()
            stack.callback(self._gather)
            stack.callback(self._count_dropped)
            places.begin()
            stack.enter_context(self.host.following())
            stack.enter_context(calls.watching(simulate=self.virtual))
            stack.enter_context(launches.wrapping(functools.partial(watch, self)))
            # With no GPU nothing is timed, so an autotuner's trials are no part of the profile.
            trials = library.HIDDEN_SITE if self.virtual else library.TUNING_SITE
            stack.enter_context(launches.marking_trials(trials))
            stack.enter_context(self.graphs.following(self.ring, self._replaying))
            if not self.virtual:
                stack.enter_context(self._draining())
            yield

    def snapshot(self) -> None:
        """Gathers what it can without stopping, and without trusting the GPU to answer."""
        self.has_gpu = False
        waiter = threading.Thread(target=self._count_dropped, daemon=True)
        waiter.start()
        waiter.join(_PATIENCE_S)
        if waiter.is_alive():
            self.fault = f"it was still busy after {_PATIENCE_S} s"
        if not self.virtual:
            probe().tw_flush(True)
        self._gather()

    def _push(self, values: torch.Tensor, channel: Channel) -> None:
        with torch.cuda.device(values.device):
            buffer = self.ring()
            arguments = buffer.arguments(self.graphs.lane().context(buffer), channel)
            tilewright_push[(1,)](
                values, *arguments, values.stride(0), channel.is_float, num_warps=1
            )
        self.after_push()

    def _visit(self, outer: int, scope: int) -> int:
        """A scope as the probe takes it, with a number for this entry into it."""
        with self._lock:
            visit = len(self.visits) // 2
            if visit >= MAX_EVENTS:
                return scope
            self.visits.extend((outer >> 32, scope))
        return visit << 32 | scope

    def _replaying(self, place: int) -> int:
        self.after_push()
        return self._visit(place, place & _SCOPE_BITS)

    def _drain(self) -> None:
        with self._drain_lock:
            for records in (each for buffer in ring.all_rings() for each in buffer.drain()):
                channel, rows = records.channel, records.values
                if channel.metric:
                    if not self.metrics.add_rows((records.scope, *channel.metric), rows):
                        self.dropped += len(rows)
                    continue
                work = counting.work_from_counts(self.gpu, registry.sites[channel.site], rows)
                count, earlier = self.counted.get((records.scope, channel.site), (0, Work()))
                self.counted[records.scope, channel.site] = count + len(rows), earlier + work

    @contextlib.contextmanager
    def _draining(self) -> Iterator[None]:
        """The thread wakes often but works seldom, since it takes the GIL from the script."""
        stop = threading.Event()

        def drain() -> None:
            drained_s = flushed_s = time.monotonic()
            while not stop.wait(_POLL_S):
                overdue = time.monotonic() > drained_s + _DRAIN_EVERY_S
                if overdue or any(buffer.is_filling() for buffer in ring.all_rings()):
                    self._drain()
                    drained_s = time.monotonic()
                if time.monotonic() > flushed_s + _FLUSH_EVERY_S and not self.graphs.open:
                    probe().tw_flush(False)
                    flushed_s = time.monotonic()

        thread = threading.Thread(target=drain, name="tilewright-ring", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _discard_leftovers(self) -> None:
        """A graph of an earlier profile goes on writing records whenever it is replayed."""
        if not self.virtual and torch.cuda.is_initialized():
            self.ring()  # now, since allocating it may wait for the GPU
        with self._waiting_for_devices():
            for buffer in ring.all_rings():
                collections.deque(buffer.drain(), maxlen=0)
                self._dropped_before[buffer] = buffer.dropped()

    def _warm_up(self) -> None:
        """CUPTI delays its first launch by most of a millisecond, which is no part of the step."""
        if torch.cuda.is_initialized():
            with self.marks.hidden():
                deferral.undeferred(self.ring().no_replay.zero_)

    def _count_dropped(self) -> None:
        try:
            with self.marks.hidden(), self._waiting_for_devices():
                for buffer in ring.all_rings():
                    self.dropped += buffer.dropped() - self._dropped_before.get(buffer, 0)
        except RuntimeError as error:
            self.fault, self.has_gpu = str(error).partition("\n")[0], False

    def _gather(self) -> None:
        self._drain()
        for (capture, outer), replays in list(self.graphs.replays.items()):
            for scope, count in capture.entries.items():
                self.entries[registry.joined(outer, scope)] += count * replays
            by_key = collections.defaultdict(list)
            for (scope, *names), reading in capture.readings:
                by_key[registry.joined(outer, scope), *names].append(reading.values)
            for key, rows in by_key.items():
                if not self.metrics.add_rows(key, np.array(rows), replays):  # type: ignore[arg-type]
                    self.dropped += len(rows) * replays

    @contextlib.contextmanager
    def _waiting_for_devices(self) -> Iterator[None]:
        """The two waits of a profile, at its ends, are allowed even if the script forbids waits."""
        devices = [] if self.virtual else cupti.devices_in_use()
        mode = torch.cuda.get_sync_debug_mode() if devices else 0
        if mode:
            torch.cuda.set_sync_debug_mode(0)
        try:
            for device in devices:
                torch.cuda.synchronize(device)
            yield
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)
