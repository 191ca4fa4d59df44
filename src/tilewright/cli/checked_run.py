"""Runs a script under the checker, and perhaps the tracer, and publishes what they found."""

import argparse
import contextlib
import hashlib
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.capture.interception import require_support
from tilewright.check.session import Session
from tilewright.check.settings import Settings, load_settings
from tilewright.ci.baseline_update import Coverage, how_checked
from tilewright.ci.flags import given_outputs, given_settings, given_sizes
from tilewright.ci.outputs import Outputs, writes_baseline
from tilewright.cli.recorded_run import RecordedRun
from tilewright.findings.finding import Finding
from tilewright.findings.render import paragraph
from tilewright.findings.report import Report, line_key, summary_text
from tilewright.processes import script
from tilewright.processes.exit_code import ExitCode
from tilewright.processes.ranks import Job, for_rank
from tilewright.processes.streams import CommandConsole, command_console
from tilewright.processes.supervise import Ending, supervise
from tilewright.support.errors import TilewrightError
from tilewright.support.files import STDOUT, require_outputs
from tilewright.support.garbage import importing_torch, unfreeze
from tilewright.support.signals import REQUESTS_TO_END
from tilewright.trace.options import Selection

_SIGTERM_GRACE_S = 5.0  # for a handler of the script's own; `docker stop` kills after 10


@dataclass(frozen=True)
class TraceRequest:
    """What to trace, and where to put it. `-` among the pages is stdout."""

    selection: Selection
    pages: Sequence[str]
    files: Sequence[str] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return *self.pages, *self.files


def check_script(
    flags: argparse.Namespace, tracing: TraceRequest | None, reproducers: str | None = None
) -> int:
    program, overrides = script.given_script(flags), given_settings(flags)
    files, traces = given_outputs(flags), tracing.names if tracing else ()
    recorded = RecordedRun.named_by(program, flags)
    settings = load_settings(
        [program.folder, Path.cwd()],
        recorded.settings(overrides) if recorded else overrides,
        accepts_all=writes_baseline(files),
    )
    if reproducers is not None:
        require_outputs([Path(reproducers, "reproducer")])
    outputs = Outputs(files, Path.cwd(), settings, others=traces, inputs=program.files)
    takes_stdout = outputs.takes_stdout or STDOUT in traces
    job = Job.join()

    def is_new(finding: Finding) -> bool:
        return job is None or job.is_first_with(line_key(finding), finding.severity)

    with (
        command_console(takes_stdout=takes_stdout, shows=is_new) as console,
        recorded.sources() if recorded else contextlib.nullcontext(),
    ):
        run = _Run(program, settings, outputs, tracing, console, job, recorded)
        if reproducers is not None:
            run.add_reproducers(Path(reproducers).absolute(), flags.values)
        return run.check(given_sizes(flags))


class _Run:
    def __init__(
        self,
        program: script.Script,
        settings: Settings,
        outputs: Outputs,
        tracing: TraceRequest | None,
        console: CommandConsole,
        job: Job | None,
        recorded: RecordedRun | None,
    ) -> None:
        self._recorded = recorded
        self._last_steps: list[Callable[[], None]] = []  # after the script, in its session
        self._program, self._console, self._job = program, console, job
        self._folder = Path.cwd()  # the script may leave it
        self._name = str(program.files[0].resolve()) if program.files else f"(-m {program.name})"
        self._outputs, self._tracing = outputs, tracing
        self._tracer = None
        if tracing:
            from tilewright.trace.tracer import Tracer

            self._tracer = Tracer(tracing.selection, settings.options, Path(program.name).name)
        pipeline = self._tracer.check_launch if self._tracer else None
        self._session = Session(settings, self._console, pipeline)

    def add_reproducers(self, folder: Path, values: bool) -> None:
        require_support()
        from tilewright.record.reproducer import Reproducers  # which imports torch

        reproducers = Reproducers(folder, self._session.pipeline, values)
        self._session.pipeline = reproducers.check_launch

        def write() -> None:
            for line in reproducers.write(self._session):
                self._console.announce(line)

        self._last_steps.append(write)

    def check(self, sizes_timeout_s: float | None) -> int:
        self._grows_sizes = sizes_timeout_s is not None
        try:
            return supervise(
                self._run,
                self._console,
                show=self._show_failure,
                report=self._report,
                sigterm_grace_s=_SIGTERM_GRACE_S,
                within=self._running(sizes_timeout_s),
                then=self._take_last_steps,
            )
        except TilewrightError as error:  # an earlier run's report must not pass for this one's
            self._show_failure(error)
            return self._report(Ending())

    def _run(self) -> BaseException | None:
        if self._recorded is None:
            return script.run_script(self._program)
        self._recorded.replay(self._session)
        return None

    def _take_last_steps(self) -> None:
        for step in self._last_steps:
            step()

    @contextlib.contextmanager
    def _running(self, sizes_timeout_s: float | None) -> Iterator[None]:
        session, tracer = self._session, self._tracer
        with contextlib.ExitStack() as stack:
            stack.callback(unfreeze)
            with importing_torch():
                stack.enter_context(tracer.following(session) if tracer else session.running())
            if sizes_timeout_s is not None:
                from tilewright.prove.sizes.ceilings import Growth  # which imports z3

                stack.enter_context((growth := Growth(session, sizes_timeout_s)).watching())
                self._last_steps.insert(0, growth.grow)
            yield

    def _show_failure(self, failure: BaseException) -> None:
        if isinstance(failure, TilewrightError):
            self._session.record(Report(unsupported=[str(failure)]))
        else:
            text = script.failure_text(failure, with_our_frames=self._session.crashed)
            self._console.write(text + "\n")
            self._session.note_uncaught(failure)

    def _report(self, ending: Ending) -> ExitCode:
        report = self._session.take_last_report()
        if ending.by_signal:
            report.unfinished.append(f"the script was ended by {ending.by_signal.name}")
            report.interrupted |= ending.by_signal in (signal.SIGINT, *REQUESTS_TO_END)
        elif ending.failure is not None:
            report.unfinished.append("the script failed")
        if self._job is None:
            return self._publish(report, report)
        with self._job.finishing(report) as merged:
            if merged.is_final:
                return self._publish(merged.report, report)
            try:  # the rank that is to report last may be killed
                self._outputs.write_interim(merged.report)
            finally:
                self._write_trace(report)
        # At any other code torchrun ends the remaining ranks, as it should if this one has failed.
        return self._exit_code(report) if ending.failure or ending.by_signal else ExitCode.CLEAN

    def _publish(self, report: Report, own: Report) -> ExitCode:
        """`own` is this process's part of the report."""
        console = self._console
        console.write(summary_text(report, console.style))
        try:
            self._outputs.write(report, self._coverage(report), console.announce, console.to_stdout)
        finally:
            self._write_trace(own)
        return self._exit_code(report)

    def _exit_code(self, report: Report) -> ExitCode:
        if report.interrupted:
            return ExitCode.INTERRUPTED
        if report.unsupported:
            return ExitCode.CANNOT_CHECK
        if report.failures and not self._session.settings.suppressions.accepts_all:
            return ExitCode.ERRORS_FOUND
        return ExitCode.CLEAN if report.finished else ExitCode.SCRIPT_FAILED

    def _coverage(self, report: Report) -> Coverage:
        """Other arguments may launch other kernels. They may hold secrets, so they are hashed."""
        options, args = self._session.settings.options, self._program.args
        digest = [f"arguments={hashlib.sha256(ascii(args).encode()).hexdigest()[:8]}"]
        checked = bool(report.launches or report.trials)
        return Coverage(
            how=how_checked(options, *["sizes"] * self._grows_sizes, *(digest if args else [])),
            reports={self._name: report},
            finished={self._name} if checked else set(),
            is_whole=checked and not options.bounds_only,
        )

    def _write_trace(self, report: Report) -> None:
        if not self._tracer or not self._tracing:
            return
        trace, pages = self._tracer.finish(report), self._tracing.pages
        names = {name: self._own_name(name) for name in self._tracing.names if name != STDOUT}
        with contextlib.ExitStack() as stack:  # a file that fails does not stop the others
            if STDOUT in pages:
                stack.callback(self._console.to_stdout, trace.to_html())
            for name, own in names.items():
                stack.callback(trace.save, self._folder / own, page=name in pages)
        warning = self._console.style.paint("warning", "warning")
        for notice in trace.notices:
            self._console.write(f"{warning}: {paragraph(notice)}")
        where = " and ".join(names.values()) or "stdout"
        self._console.announce(f"traced {trace.summary()} to {where}")

    def _own_name(self, name: str) -> str:
        """A trace is of one process."""
        return str(for_rank(Path(name), self._job.rank)) if self._job else name
