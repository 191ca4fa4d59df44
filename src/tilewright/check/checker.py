"""Checks one launch at a time, and hears when torch reads what a launch left unwritten."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, Self

from tilewright.capture.launch import Launch
from tilewright.check import assumptions, deferred, limits, origins
from tilewright.check.explain import HANGS, RACES, explain, without_symptoms
from tilewright.check.finding import Finding
from tilewright.check.job import Job, prepare
from tilewright.check.options import Options
from tilewright.check.printing import printed_text
from tilewright.check.shake import shake
from tilewright.cpu import memory
from tilewright.cpu.code import Use
from tilewright.cpu.run import Fault, Outcome, Settings
from tilewright.errors import UnsupportedError

MAX_PROGRAMS = 1 << 31
# A launch that the GPU would refuse still runs, for its other findings, unless it is this large.
_MAX_PROGRAMS_OVER_LIMIT = 1 << 24
# All that a launch's addresses can show. Without arithmetic, no other fault can be judged.
_ADDRESS_REASONS = frozenset(
    {
        *("outside_storage", "wild_pointer", "outside_view", "inside_other_view"),
        *("wrapped_address", "wrapped_mask", "wrapped_branch"),
        *("unaligned_pointer", "unaligned_descriptor", *HANGS),
    }
)


class Runner(Protocol):
    """Makes the one run of a launch that counts, and may record it."""

    def hear(self, launch: Launch) -> None:
        """Called first, also for a launch that will not run."""

    def prepare(self, launch: Launch) -> Job: ...

    def run(
        self, job: Job, settings: Settings, progress: Callable[[int], None], known: Sequence[Fault]
    ) -> Outcome:
        """`known` holds the faults that showed only in another order of the programs."""


class _PlainRunner:
    def hear(self, launch: Launch) -> None:
        pass

    def prepare(self, launch: Launch) -> Job:
        return prepare(launch)

    def run(
        self, job: Job, settings: Settings, progress: Callable[[int], None], known: Sequence[Fault]
    ) -> Outcome:
        return job.executable.run(job.arguments, settings, progress)


class Checker:
    def __init__(
        self,
        options: Options,
        emit: Callable[[Finding], None],
        progress: Callable[[Launch, int, int], None] | None = None,
        output: Callable[[str], None] | None = None,
        runner: Runner | None = None,
    ) -> None:
        self._runner = runner or _PlainRunner()
        self._options, self._gpu = options, options.gpu
        self._emit, self._progress, self._output = emit, progress, output

    def __enter__(self) -> Self:
        memory.marked_read_listeners.append(self._torch_read)
        return self

    def __exit__(self, *exception: object) -> None:
        memory.marked_read_listeners.remove(self._torch_read)

    def run(self, launch: Launch) -> None:
        broken = limits.broken_limits(launch, self._gpu)
        for finding in broken:
            self._emit(finding)
        programs = math.prod(launch.grid)
        if not programs or (broken and programs > _MAX_PROGRAMS_OVER_LIMIT):
            return
        if programs > MAX_PROGRAMS:
            raise UnsupportedError(
                f"{launch.caller}: cannot check `{launch.kernel.name}` on {programs} programs; "
                f"the limit is {MAX_PROGRAMS}"
            )
        job = self._runner.prepare(launch)
        settings = Settings(
            grid=launch.grid,
            threads=self._options.threads,
            # A cooperative grid that does not fit has its finding already.
            resident=programs
            if launch.kernel.cooperative
            else limits.resident_programs(launch.kernel, self._gpu),
            max_steps=self._options.max_steps,
            origin=origins.first_origin(job),
            undo=launch.trial,
            watch_finite=self._options.nan,
        )
        if self._options.bounds_only and _has_independent_addresses(job):
            outcome = self._check_addresses(job, settings)
        else:
            outcome = self._check_whole(job, settings)
        for fault in without_symptoms(outcome):
            self._report(job, settings, fault, outcome.races_cut)
        if self._output and not launch.trial and (outcome.printed or outcome.print_cut):
            self._output(printed_text(job, outcome))

    def _check_whole(self, job: Job, settings: Settings) -> Outcome:
        if deferred.any_waiting() and job.reaches_other_memory:
            deferred.settle_all()
        elif deferred.any_waiting():
            deferred.settle(job.reads, job.writes)
        if not self._options.bounds_only:
            for finding in assumptions.broken(job, settings, self._gpu, self._progress_of(job)):
                self._emit(finding)
        if self._options.shake and math.prod(settings.grid) > 1:
            for finding in shake(job, settings, self._progress_of(job)):
                self._emit(finding)
        reversed_races = self._races_in_reverse(job, settings)
        outcome = self._runner.run(job, settings, self._progress_of(job), reversed_races)
        if reversed_races and not any(fault.reason in RACES for fault in outcome.faults):
            return replace(outcome, faults=outcome.faults + reversed_races)
        return outcome

    def _races_in_reverse(self, job: Job, settings: Settings) -> list[Fault]:
        """An atomic that nobody waits on orders programs only by the luck of who came first."""
        uses = functools.reduce(operator.or_, job.compiled.uses, job.compiled.wild_uses)
        lucky = uses & Use.ACQUIRES.value and not uses & Use.POLLS.value
        if not lucky or self._options.bounds_only or math.prod(settings.grid) == 1:
            return []
        backward = replace(settings, order=1, undo=True)
        outcome = job.executable.run(job.arguments, backward, self._progress_of(job))
        return [fault for fault in without_symptoms(outcome) if fault.reason in RACES]

    def _check_addresses(self, job: Job, settings: Settings) -> Outcome:
        deferred.settle(job.storages(Use.STEERS), set())
        only = replace(settings, addresses_only=True)
        outcome = self._runner.run(job, only, self._progress_of(job), ())
        hangs = any(fault.reason in HANGS for fault in outcome.faults)
        if not settings.undo and not hangs:
            deferred.defer(job, functools.partial(self._compute, settings=settings))
        return outcome

    def _compute(self, job: Job, settings: Settings) -> None:
        """Runs a launch for its results alone."""
        for fault in job.executable.run(job.arguments, settings).faults:
            if fault.reason.startswith("unwritten_"):
                self._report(job, settings, fault)

    def _progress_of(self, job: Job) -> Callable[[int], None]:
        def show(done: int) -> None:
            if self._progress:
                self._progress(job.launch, done, math.prod(job.launch.grid))

        return show

    def _report(self, job: Job, settings: Settings, fault: Fault, races_cut: bool = False) -> None:
        finding = explain(job, settings, fault)
        if races_cut and finding.kind == "race":
            note = (
                "there may be more: so many elements are shared that only the first were examined"
            )
            finding = replace(finding, notes=(*finding.notes, note))
        if fault.reason.startswith("unwritten"):
            if fault.detail != settings.origin + fault.site:
                finding = origins.first_load(fault.detail, finding)
            elif fault.sink == "store":
                origins.remember(fault.detail, finding)
            # A stored value is judged when something reads it, but nothing will read a trial's.
            if fault.sink == "store" and not (settings.undo and fault.reason.endswith("computed")):
                return
        steers = fault.sink in ("address", "mask", "branch") and finding.kind != "race"
        if not self._options.bounds_only or steers or fault.reason in _ADDRESS_REASONS:
            self._emit(finding)

    def _torch_read(self, op: str, kind: memory.MarkKind, origin: int, elements: int) -> None:
        if not self._options.bounds_only:
            self._emit(origins.read_by_torch(op, kind, origin, elements))


def _has_independent_addresses(job: Job) -> bool:
    """Whether the launch's addresses can be found without computing what it writes."""
    known = job.compiled.addresses_text is not None and not job.reaches_other_memory
    return known and job.storages(Use.STEERS).isdisjoint(job.writes)
