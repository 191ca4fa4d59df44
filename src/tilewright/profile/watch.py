"""What happens around each Triton launch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.compat.callers import caller
from tilewright.compat.fast.layouts import extent_bytes
from tilewright.compat.probe.launches import (
    LAUNCH_FRAMES,
    STREAM,
    Arguments,
    Observed,
    Run,
    direct_launcher,
    getter,
    simulated,
)
from tilewright.compat.probe.library import HIDDEN_SITE, as_overhead, scope_reader
from tilewright.compat.probe.places import launch_locator
from tilewright.compat.probe.routine import Counting, Routine, take_over
from tilewright.profile import counting, registry
from tilewright.profile.count.counter import Counter, derive
from tilewright.profile.count.graph import UncountableError, reason_for
from tilewright.profile.count.tally import Traffic
from tilewright.profile.recorder import Recorder
from tilewright.profile.registry import Channel, Kernel, Site
from tilewright.profile.samples import tensor_of
from tilewright.support.errors import UsageError

_MAX_SAMPLES = 16  # of one kernel. After those, only a far larger launch is kept
_MAX_PREPARED = 4096
_GRID_AND_STREAM = slice(STREAM + 1)
# A counter's launcher, the arguments before its inputs and after them, and its native form.
_Prepared = tuple[Run, tuple[object, ...], tuple[object, ...], Counting]
# A graph may outlive every other owner of the counters that it launches.
_compiled_counters: dict[object, Any] = {}


def watch(recorder: Recorder, observed: Observed) -> Run:
    """The function that stands in for a kernel's launcher."""
    observed = simulated(observed) if recorder.virtual else observed
    marks, key, locate = recorder.marks, getter([]), launch_locator()
    launch: Any = None  # set with the first of `sites`
    sites: dict[object, int] = {}  # only those that are routine
    watcher: _Watcher | None = None
    follow: Callable[[Arguments], bool] | None = None  # until it returns False

    def run(arguments: Arguments) -> None:
        nonlocal follow
        mark, site = marks.site, sites.get(key(arguments))
        if mark[0] or site is None:
            return run_with_care(arguments)
        if follow and not follow(arguments):
            follow = None
        locate(LAUNCH_FRAMES)
        mark[0] = site
        try:
            launch(arguments)
        finally:
            mark[0] = 0

    def settled(arguments: Arguments) -> int | None:
        return None if follow else sites.get(key(arguments))

    def run_with_care(arguments: Arguments) -> None:
        nonlocal watcher, key, launch, follow
        mark = marks.site
        if mark[0]:  # the launch is the profiler's own, a metadata hook's, or a trial
            return observed.call(*arguments)
        try:
            mark[0] = HIDDEN_SITE
            if watcher is None:
                with recorder.host.overhead():
                    watcher = _Watcher(recorder, observed)
                    follow = watcher.follower()
            site = watcher.before_launch(arguments)
            if follow and not follow(arguments):
                follow = None
            locate(LAUNCH_FRAMES + 1)
            mark[0] = site
            observed.call(*arguments)
            if watcher.unsampled:
                mark[0] = HIDDEN_SITE
                watcher.sample(site, arguments)
        finally:
            mark[0] = 0
        if watcher.is_routine(site, arguments):
            if not sites:
                with recorder.host.overhead():
                    key, launch = watcher.key, watcher.counted(observed.shortcut(len(arguments)))
                    if routine := watcher.routine(settled):
                        take_over(observed, len(arguments), routine)
            sites[key(arguments)] = site

    return run


@functools.lru_cache(maxsize=4096)
def _kernel(name: str, ttir: str, kinds: tuple[str, ...]) -> Kernel:
    counter = derive(ttir)
    if counter.parameters != len(kinds):
        raise UncountableError("its arguments do not match its parameters")
    return Kernel(name, counter, tuple(kinds[place] for place in counter.inputs))


class _Watcher:
    """Whatever goes wrong in counting a launch, the launch itself goes ahead."""

    def __init__(self, recorder: Recorder, observed: Observed) -> None:
        self._recorder = recorder
        self._sites: dict[object, int] = {}
        self._hook, name = None, ""
        self._blank = Site(Kernel(""), "")  # what all of its sites have in common
        self.unsampled: set[int] = set()  # the sites whose next launch is to be kept
        self._samples = self._most_programs = 0
        values: list[str] = []
        try:
            name, self._hook = observed.name, observed.metadata_hook()
            values, own = observed.expressions(), observed.kernel
            self._blank = replace(self._blank, compiled=own, loaded=observed.loaded)
            kinds = tuple("*i8" if each.is_descriptor else each.kind for each in own.parameters)
            self._kernel = _kernel(name, own.ttir, kinds)
        except Exception as error:
            self._kernel = Kernel(name, failure=reason_for(error))
        self._counter = counter = self._kernel.counter
        self._is_live = bool(counter and counter.reads_memory)
        self._eager: dict[object, _Prepared] = {}

        self._keyed: set[int] = set()
        distinguishing = ["len(a)", "a[0]", "a[1]", "a[2]"] if counter else ["len(a)"]
        if counter:
            self._keyed = {*(() if self._is_live else counter.inputs), *counter.addressing}
            distinguishing += (values[place] for place in sorted(self._keyed))
            distinguishing += (f"getattr({values[at]}, 'nbytes', None)" for at in counter.gathered)
        self.key = getter(distinguishing)
        self._values = getter(values)
        self._inputs = getter([values[place] for place in counter.inputs] if counter else [])

    def before_launch(self, arguments: Arguments) -> int:
        """Returns the number of the launch's site."""
        name, metrics = self._described(arguments)
        key = name, self.key(arguments), self._is_live and self._overlap(arguments)
        number = self._sites.get(key)
        if number is None:
            with self._recorder.host.overhead():
                number = self._sites[key] = self._new_site(name, arguments, key[2])
        if min(arguments[:STREAM]) <= 0:
            return number
        self._recorder.record(metrics, kernel=name)
        if self._is_live and not registry.sites[number].failure:
            try:
                self._count(number, arguments)
            except Exception as error:
                failed = replace(registry.sites[number], failure=reason_for(error))
                number = self._sites[key] = registry.sites.number(failed)
        return number

    def follower(self) -> Callable[[Arguments], bool] | None:
        """Notes the memory of launches, for as long as they may be independent."""
        note = self._recorder.samples.follower(self._counter) if self._counter else None
        return as_overhead(lambda arguments: note(self._values(arguments))) if note else None

    def sample(self, site: int, arguments: Arguments) -> None:
        """The launch has just been made."""
        if site in self.unsampled:
            self.unsampled.discard(site)
            grid, captured = arguments[:STREAM], bool(self._recorder.graphs.open)
            with self._recorder.host.overhead():
                self._recorder.samples.keep(site, grid, self._values(arguments), captured)

    def _new_site(self, name: str, arguments: Arguments, overlaps: bool) -> int:
        site, programs = self._site(name, arguments, overlaps), math.prod(arguments[:STREAM])
        has_room = self._samples < _MAX_SAMPLES or programs > 2 * self._most_programs
        if not (site.compiled and has_room and min(arguments[:STREAM]) > 0):
            return registry.sites.number(site)
        self._samples, self._most_programs = self._samples + 1, max(programs, self._most_programs)
        values = self._values(arguments)
        scalars = (int(values[at]) for at in (self._counter.addressing if self._counter else ()))
        number = registry.sites.number(replace(site, addressing=(*arguments[:STREAM], *scalars)))
        self.unsampled.add(number)
        return number

    def _described(self, arguments: Arguments) -> tuple[str, dict[str, Any]]:
        given = self._hook(arguments) if self._hook else None
        if given is None:
            return self._kernel.name, {}
        if not isinstance(given, Mapping):
            raise UsageError(
                f"{caller()}: the launch_metadata of `{self._kernel.name}` must return a dict, "
                f"not {type(given).__name__}"
            )
        # A hook that was written for another tool may also describe the launch in words.
        metrics = {k: v for k, v in given.items() if not (v is None or isinstance(v, str))}
        metrics.pop("name", None)
        return str(given.get("name") or self._kernel.name), metrics

    def _overlap(self, arguments: Arguments) -> bool:
        """Whether what the counter would read is, under another name, written by the launch."""
        assert self._counter
        if not self._counter.must_differ:
            return False
        values = self._values(arguments)
        spans = {p: _span(values[p]) for pair in self._counter.must_differ for p in pair}
        pairs = ((spans[read], spans[written]) for read, written in self._counter.must_differ)
        return any(a.start < b.stop and b.start < a.stop for a, b in pairs)

    def _site(self, name: str, arguments: Arguments, overlaps: bool) -> Site:
        site = replace(self._blank, kernel=self._kernel, name=name)
        if self._counter is None:
            return replace(site, failure=self._kernel.failure)
        if overlaps:
            failure = "its addresses or masks depend on a tensor that it also writes"
            return replace(site, failure=failure)
        extents = _extents(self._counter, self._values(arguments))
        if self._is_live:
            return replace(site, extents=extents)
        scalars = (v if isinstance(v, int | float) else v.item() for v in self._inputs(arguments))
        grid = tuple(map(int, arguments[:STREAM]))
        return replace(site, grid=grid, scalars=tuple(scalars), extents=extents)

    def is_routine(self, site: int, arguments: Arguments) -> bool:
        """Whether a later launch with the same key needs nothing but its mark, and `counted`."""
        if self._hook or not self._is_live:
            return not self._hook
        assert self._counter
        is_counted = min(arguments[:STREAM]) > 0 and not registry.sites[site].failure
        return is_counted and not self._counter.must_differ

    def routine(self, settled: Callable[[Arguments], int | None]) -> Routine | None:
        """`settled` gives the site of a launch that needs no more than `counted` does."""
        if (counter := self._counter) is None:
            return None

        def settle(arguments: Arguments) -> tuple[int, Counting | None] | None:
            if (site := settled(arguments)) is None or not self._is_live:
                return None if site is None else (site, None)
            prepared = self._eager.get((site, self._recorder.scope(), arguments[_GRID_AND_STREAM]))
            return (site, prepared[3]) if prepared else None

        return Routine(
            keyed=self._keyed,
            sized=counter.gathered,
            counted=counter.inputs if self._is_live else None,
            captures=self._recorder.graphs.open,
            settle=settle,
        )

    def counted(self, launch: Run) -> Run:
        """`launch`, with the counting kernel ahead of it if it needs one."""
        recorder, marks, inputs = self._recorder, self._recorder.marks, self._inputs
        known, captures, scope = self._eager, recorder.graphs.open, scope_reader()
        is_plain = not recorder.virtual

        @as_overhead
        def count(arguments: Arguments) -> None:
            mark = marks.site
            site, mark[0] = mark[0], HIDDEN_SITE
            try:
                prepared = known.get((site, scope(), arguments[_GRID_AND_STREAM]))
                if prepared and is_plain and not captures:  # all that `_count` would do
                    prepared[0](prepared[1] + inputs(arguments) + prepared[2])
                else:
                    self._count(site, arguments)
            except Exception:
                pass  # the report says that the counts of some launches were lost
            mark[0] = site

        def run(arguments: Arguments) -> None:
            count(arguments)
            launch(arguments)

        return run if self._is_live else launch

    def _count(self, site: int, arguments: Arguments) -> None:
        recorder = self._recorder
        if recorder.graphs.open:  # the launch may be going into a graph, with its own words
            run, first, last, _ = self._prepared(site, arguments)
        else:
            key = site, recorder.scope(), arguments[_GRID_AND_STREAM]
            if key not in self._eager:
                if len(self._eager) >= _MAX_PREPARED:
                    self._eager.clear()
                self._eager[key] = self._prepared(site, arguments)
            run, first, last, _ = self._eager[key]
        run(first + self._inputs(arguments) + last)
        recorder.after_push()

    def _prepared(self, site: int, arguments: Arguments) -> _Prepared:
        assert self._counter
        recorder, grid, stream = self._recorder, arguments[:STREAM], arguments[STREAM]
        ring, lane = recorder.ring(), recorder.graphs.lane()
        channel = Channel(recorder.scope(), site, None, False, len(self._counter.columns))
        last: tuple[Any, ...]
        last = *grid, lane.scratch(ring, stream), *ring.arguments(lane.context(ring), channel)
        key = self._kernel, ring, recorder.gpu.name
        if key not in _compiled_counters:
            with recorder.host.overhead():
                compiled = counting.compile_with_commit(self._kernel)
                count = len(self._counter.inputs) + len(last)
                _compiled_counters[key] = direct_launcher(compiled, count), compiled
        (run, handles), compiled = _compiled_counters[key]
        programs = counting.programs_for(grid, virtual=recorder.virtual)
        native = Counting(compiled, programs, last)
        if not recorder.virtual:  # Triton's launcher asks the driver about each tensor
            last = tuple(each.data_ptr() if getattr(each, "is_cuda", 0) else each for each in last)
        return run, (programs, 1, 1, stream, *handles), last, native


def _span(value: Any) -> range:
    if (tensor := tensor_of(value)) is None:
        return range(0)
    return range(tensor.data_ptr(), tensor.data_ptr() + extent_bytes(tensor))


def _extents(counter: Counter, values: Sequence[Any]) -> tuple[tuple[int, int, int], ...]:
    used = {c.parameter for c in counter.columns if isinstance(c, Traffic) and c.parameter >= 0}
    extents, firsts = [], dict[object, int]()
    for parameter in sorted(used):
        if (tensor := tensor_of(values[parameter])) is not None:
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            span = _span(tensor)
            size_bytes = min(math.prod(n for n, step in pairs if step) * tensor.itemsize, len(span))
            extents.append(
                (parameter, firsts.setdefault((span, size_bytes), parameter), size_bytes)
            )
    return tuple(extents)
