"""Runs a script under the checker, and perhaps the tracer, and publishes what they found."""

import argparse
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from tilewright.check.console import Console
from tilewright.check.finding import Finding
from tilewright.check.flags import given_outputs, given_settings
from tilewright.check.outputs import STDOUT, Outputs, require_writable
from tilewright.check.render import Style, finding_text, plural, summary_text
from tilewright.check.report import Report
from tilewright.check.session import Session
from tilewright.check.settings import Settings, load_settings
from tilewright.cli import process, script
from tilewright.cli.exit_code import ExitCode
from tilewright.cli.supervise import supervise
from tilewright.errors import TilewrightError, UsageError
from tilewright.trace.options import Selection

if TYPE_CHECKING:
    from tilewright.trace.result import Trace


@dataclass(frozen=True)
class Recording:
    """What to trace, and where to put it. `-` among the pages is stdout."""

    selection: Selection
    pages: Sequence[str]
    files: Sequence[str] = ()


def check_script(flags: argparse.Namespace, recording: Recording | None) -> int:
    program = script.given_script(flags)
    files = given_outputs(flags)
    outputs = Outputs(files, Path.cwd())
    traces = _TraceOutputs(recording, list(files.values())) if recording else None
    settings = load_settings(
        [program.folder, Path.cwd()],
        given_settings(flags),
        use_baseline=not outputs.writes_baseline,
    )
    takes_stdout = outputs.takes_stdout or bool(traces and traces.takes_stdout)
    with process.own_streams(takes_stdout=takes_stdout) as (stdout, stderr):
        return _Run(program, settings, outputs, traces, stdout, stderr).check()


class _TraceOutputs:
    """Like `Outputs`, it fixes and tests its paths before the script runs."""

    def __init__(self, recording: Recording, taken: Sequence[str]) -> None:
        self.selection = recording.selection
        self.takes_stdout = STDOUT in recording.pages
        self.names = [name for name in (*recording.pages, *recording.files) if name != STDOUT]
        self._paths = [(Path(name).absolute(), name in recording.pages) for name in self.names]
        every = [*taken, *recording.pages, *recording.files]
        if len({name if name == STDOUT else Path(name).absolute() for name in every}) < len(every):
            raise UsageError("two outputs go to the same place: give each its own file")
        for path, _ in self._paths:
            require_writable(path)

    def write(self, trace: "Trace") -> str:
        """Writes the files, and returns the text that is meant for stdout."""
        for path, is_page in self._paths:
            trace.save(path, page=is_page)
        return trace.to_html() if self.takes_stdout else ""


class _LiveConsole(Console):
    """Shows each finding as it appears, so that no later crash can lose it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self.style = Style.for_stream(stream)

    def found(self, finding: Finding) -> None:
        self.write(finding_text(finding, self.style) + "\n")


class _Run:
    """One script's run. It can end in three ways and on any thread, and reports exactly once."""

    def __init__(
        self,
        program: script.Script,
        settings: Settings,
        outputs: Outputs,
        traces: _TraceOutputs | None,
        stdout: TextIO | None,
        stderr: TextIO,
    ) -> None:
        self._program = program
        self._outputs, self._traces = outputs, traces
        self._stdout = stdout
        self._console = _LiveConsole(stderr)
        self._tracer = None
        if traces:
            from tilewright.trace.tracer import Tracer

            self._tracer = Tracer(traces.selection, settings.options, Path(program.name).name)
        self._session = Session(settings, self._console, runner=self._tracer)
        self._finishing = threading.RLock()
        self._code: ExitCode | None = None

    def check(self) -> int:
        ending = supervise(
            self._program,
            show=self._show_failure,
            on_exit=lambda failed: self._finish(failed=failed),
            on_interrupt=self._on_interrupt,
            within=self._session.running(),
        )
        return ending.status if ending.in_child else self._finish(failed=ending.failure is not None)

    def _show_failure(self, failure: BaseException) -> None:
        if isinstance(failure, TilewrightError):
            self._session.record(Report(unsupported=[str(failure)]))
        else:
            text = script.failure_text(failure, with_our_frames=self._session.crashed)
            self._console.write(text + "\n")

    def _on_interrupt(self) -> ExitCode:
        self._session.record(Report(interrupted=True))
        return self._finish(failed=True)

    def _finish(self, *, failed: bool) -> ExitCode:
        with self._finishing:
            if self._code is None:
                report = self._session.take_report()
                self._session.discard_spool()
                self._code = self._exit_code(report, failed)
                self._publish(report, failed)
            return self._code

    def _exit_code(self, report: Report, failed: bool) -> ExitCode:
        if report.interrupted:
            return ExitCode.INTERRUPTED
        if report.unsupported:
            return ExitCode.CANNOT_CHECK
        if report.errors and not self._outputs.writes_baseline:
            return ExitCode.ERRORS_FOUND
        return ExitCode.SCRIPT_FAILED if failed else ExitCode.CLEAN

    def _write_trace(self, report: Report) -> str:
        if not self._tracer or not self._traces:
            return ""
        trace = self._tracer.finish(report)
        text = self._traces.write(trace)
        for notice in trace.notices:
            self._console.write(f"{self._console.style.paint('warning', 'warning')}: {notice}")
        places = " and ".join(self._traces.names) or "stdout"
        self._console.announce(f"traced {trace.summary()} to {places}")
        return text

    def _publish(self, report: Report, failed: bool) -> None:
        process.flush_streams()
        if failed and not (report.interrupted or report.unsupported):
            report.notices.append("the script failed, so any later launches were not checked")
        self._console.write(summary_text(report, self._console.style))
        try:
            text = self._outputs.write(report) + self._write_trace(report)
        except UsageError as error:
            self._console.announce(f"error: {error}")
            self._code = ExitCode.CANNOT_CHECK
            return
        if self._stdout is not None:
            print(text, end="", file=self._stdout, flush=True)
        if self._outputs.writes_baseline and not report.interrupted:
            self._console.announce(f"the baseline lists {plural(len(report.findings), 'finding')}")
