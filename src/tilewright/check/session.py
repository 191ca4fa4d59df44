"""A running check: it hands captured launches to the pipeline, and gathers their reports."""

import _thread
import atexit
import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tilewright.capture.interception import intercept, require_support
from tilewright.capture.trials import Hook, Outputs, Trials
from tilewright.check.settings import Settings, load_settings
from tilewright.cpu import memory, ordering
from tilewright.findings.console import Console
from tilewright.findings.report import Report
from tilewright.launch import Launch
from tilewright.processes import children
from tilewright.processes.exits import before_abrupt_exit
from tilewright.processes.ranks import current_rank
from tilewright.support.errors import TilewrightError
from tilewright.support.patching import environment

if TYPE_CHECKING:
    from tilewright.check.values import Result, State

Pipeline = Callable[[Launch, "State"], "Result"]

_sessions: list["Session"] = []  # process-wide, because a launch may come from any thread


@contextlib.contextmanager
def check(**options: Any) -> Iterator[Report]:
    """Checks every Triton launch in the block, and yields the report that fills up meanwhile.

    The options are the fields of `tilewright.check.options.Options`, and `baseline`, a path.
    Their defaults come from the enclosing check, or else from `[tool.tilewright]`.

    Unless the process already uses a real GPU, the first block installs the virtual GPU for
    good: create `cuda` tensors inside or after it. An enclosing check sees the findings too.
    """
    session = Session(block_settings(options), Console())
    with session.running():
        yield session.report


def block_settings(options: dict[str, Any]) -> Settings:
    """`options`, over those of the enclosing check or else of `[tool.tilewright]`."""
    inherited = dataclasses.asdict(_sessions[-1].settings.options) if _sessions else {}
    return load_settings([Path.cwd()], {**inherited, **options})


@dataclasses.dataclass(eq=False)
class Session:
    settings: Settings
    console: Console
    pipeline: Pipeline | None = None  # by default the enclosing session's, or else `check_launch`
    from_nested: Literal["all", "counts", "nothing"] = "all"  # what it takes from a nested check
    child_reports: children.ReportFile = dataclasses.field(default_factory=children.ReportFile)

    def __post_init__(self) -> None:
        self.report = Report(strict=self.settings.options.strict)
        self.crashed = False  # whether tilewright itself raised an exception by mistake
        self._outer: Session | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Launches are checked until the block ends."""
        options = self.settings.options
        children.has_own_check = True
        with _short_spins():
            require_support()
        # These import Triton and torch, which `tilewright --help` must not wait for.
        from tilewright.check import origins
        from tilewright.check.pipeline import check_launch
        from tilewright.check.tuning.recompiles import Recompiles
        from tilewright.check.values import State
        from tilewright.compat.virtual_gpu.listener import Listener, listening

        with contextlib.ExitStack() as stack:
            outer = self._outer = _sessions[-1] if _sessions else None
            self.install_gpu()
            if outer:
                stack.callback(outer.install_gpu)
            self.pipeline = self.pipeline or (outer.pipeline if outer else check_launch)
            self._state = State(options, self.settings.suppressions, self.console.progress)
            self._recompiles = Recompiles()
            _sessions.append(self)
            stack.callback(_sessions.remove, self)
            stack.push(self._note_exception)
            stack.callback(self.child_reports.delete)
            stack.callback(self._collect_children)
            stack.enter_context(memory.on_unwritten_read(self._host_read))
            stack.enter_context(before_abrupt_exit(self._report_escapes))
            stack.enter_context(ordering.on_conflict(self._conflict))
            if not outer:
                ordering.forget_freed()
            listener = Listener(self._refuse, self._notice, origins.exported, origins.imported)
            stack.enter_context(listening(listener))
            stack.enter_context(children.following(join_parent, self._for_children(), self._refuse))
            stack.enter_context(
                intercept(
                    options.gpu,
                    self._execute,
                    max_configs=options.max_configs,
                    shared_memory=options.shared_memory,
                    on_tuning=lambda tuning: self.record(Report(autotune=[tuning])),
                    on_trials=self._check_trials,
                    on_unsupported=self._refuse,
                    on_notice=self._notice,
                )
            )
            yield

    def install_gpu(self) -> None:
        from tilewright.compat import virtual_gpu

        if not virtual_gpu.real_gpu_in_use():
            options, observer = self.settings.options, memory.observer_address()
            virtual_gpu.install(options.gpu, observer, self.console.announce, options.gpu_count)

    def record(self, event: Report) -> None:
        """Adds something that happened to this report, and to those of enclosing checks."""
        if event.findings and (rank := current_rank()) is not None:
            ranked = [dataclasses.replace(f, ranks=f.ranks or (rank,)) for f in event.findings]
            event = dataclasses.replace(event, findings=ranked)
        if os.getpid() != self.child_reports.reader_pid:
            self.child_reports.append(event)
            return
        triaged = event
        if event.findings:
            triaged = self.settings.suppressions.triage(event.findings)
            triaged.merge(dataclasses.replace(event, findings=[]))
        with self._lock:
            new_findings = self.report.merge(triaged)
        for finding in new_findings:
            self.console.found(finding)
        if (outer := self._outer) and outer.from_nested != "nothing":
            counts = Report(launches=event.launches, trials=event.trials, autotune=event.autotune)
            outer.record(event if outer.from_nested == "all" else counts)

    def take_report(self) -> Report:
        """The report so far. The session goes on with an empty one."""
        self._collect_children()
        ordering.forget_freed()  # so that no test's verdict depends on the tests before it
        with self._lock:
            report, self.report = self.report, Report(strict=self.report.strict)
        return report

    def take_last_report(self) -> Report:
        """For a process that is about to end, perhaps without leaving the `running` block."""
        self._report_escapes()
        report = self.take_report()
        self.child_reports.delete()
        return report

    def _execute(self, launch: Launch) -> Outputs:
        assert self.pipeline
        try:
            result = self.pipeline(launch, self._state)
            if result.output:
                self.console.kernel_output(result.output)
            if not launch.trial and launch.kernel not in self._recompiles.compiled:
                result.report.findings += self._recompiles.note_compile(launch)
            self.record(result.report)
        except BaseException as error:
            self._note_failure(launch, error)
            raise
        finally:
            self.console.launch_ended()
        return result.outputs

    def _check_trials(self, trials: Trials) -> Hook | None:
        from tilewright.check.tuning.side_effects import check_trials

        findings, after_launch = check_trials(trials, self._state)
        findings += self._recompiles.note_tuning(trials.chosen.launch, trials.key)
        self.console.launch_ended()
        self.record(Report(findings=findings))
        return after_launch

    def _note_failure(self, launch: Launch, error: BaseException) -> None:
        """The script may catch the exception, and the launch must not pass for clean."""
        from tilewright.compat.triton.binary.fit import REFUSALS

        if isinstance(error, KeyboardInterrupt):
            self.record(Report(interrupted=True))
        elif isinstance(error, TilewrightError):
            self._refuse(error)
        elif isinstance(error, Exception) and not isinstance(error, REFUSALS):
            self.crashed = True
            self._refuse(
                f"tilewright failed on `{launch.kernel.name}`, launched at {launch.caller}, "
                f"which is a bug in tilewright: {error!r}"
            )

    def _host_read(self, op: str, origin: int, elements: int) -> None:
        from tilewright.check.origins import used_by_host

        if not self.settings.options.bounds_only:
            self.record(Report(findings=[used_by_host(op, origin, elements)]))

    def _report_escapes(self) -> None:
        memory.report_escapes(self._host_read)

    def _conflict(self, conflict: ordering.Conflict) -> None:
        from tilewright.check import streams, timeline

        if self.settings.options.bounds_only:
            return
        try:
            report = streams.report_of(conflict)
            for finding in report.findings:
                timeline.note_clash(finding, conflict)
            self.record(report)
        except KeyboardInterrupt:  # an exception cannot pass through the engine
            _thread.interrupt_main()
        except Exception as error:
            self.crashed = True
            self._refuse(f"a race could not be reported, which is a bug in tilewright: {error!r}")

    def _collect_children(self) -> None:
        with self._lock:
            events = self.child_reports.read_new()
        for event in events:
            self.record(event)

    def _for_children(self) -> dict[str, Any]:
        """What `join_parent` needs."""
        settings = self.settings
        baseline = {"baseline": str(settings.baseline_file)} if settings.baseline_file else {}
        return {
            "folders": [str(settings.file.parent)] if settings.file else [],
            "overrides": dataclasses.asdict(settings.options) | baseline,
            "accepts_all": settings.suppressions.accepts_all,
            "reports": str(self.child_reports.path),
            "reader_pid": self.child_reports.reader_pid,
        }

    def note_uncaught(self, error: BaseException) -> None:
        """Of an error that has ended a script, a test or the block."""
        from tilewright.check.limits import failed_compile  # which imports Triton

        if findings := failed_compile(error, self.settings.options.gpu):
            self.record(Report(findings=findings))

    def _note_exception(self, kind: object, error: BaseException | None, trace: object) -> None:
        """An exception that leaves the block cuts it short. An enclosing one may still go on."""
        if error is not None:
            self.note_uncaught(error)
            self.report.unfinished.append(f"the block was ended by {type(error).__name__}")

    def _notice(self, text: str) -> None:
        self.record(Report(notices=[text]))

    def _refuse(self, reason: object) -> None:
        self.record(Report(unsupported=[str(reason)]))


def _short_spins() -> contextlib.AbstractContextManager[None]:
    """For torch's import. After an op its threads would spin on the cores that a launch needs."""
    is_decided = "torch" in sys.modules or {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    return contextlib.nullcontext() if is_decided else environment("GOMP_SPINCOUNT", "5000")


def join_parent(parent: dict[str, Any], same_program: bool = False) -> None:
    """Checks the rest of this process for the one that started it.

    Unless it runs the `same_program`, a check that it opens itself makes a report of its own.
    """
    # The parent applies the suppressions, but an accepted finding must hide nothing here.
    folders = map(Path, parent["folders"])
    session = Session(
        load_settings(folders, parent["overrides"], accepts_all=parent["accepts_all"]),
        Console(),
        from_nested="all" if same_program else "nothing",
        child_reports=children.ReportFile(Path(parent["reports"]), parent["reader_pid"]),
    )
    stack = contextlib.ExitStack()
    stack.enter_context(session.running())
    atexit.register(stack.close)
