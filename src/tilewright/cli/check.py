"""`tilewright check`."""

import argparse
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TextIO

from tilewright.check.console import Console
from tilewright.check.finding import Finding
from tilewright.check.flags import add_flags, given_outputs, given_settings
from tilewright.check.outputs import Outputs
from tilewright.check.render import Style, finding_text, plural, summary_text
from tilewright.check.report import Report
from tilewright.check.session import Session
from tilewright.check.settings import Settings, load_settings
from tilewright.cli import process, script
from tilewright.cli.exit_code import ExitCode
from tilewright.errors import TilewrightError, UsageError

_EPILOG = """\
The script's output passes through, and the report goes to stderr. A FILE of `-` is stdout.
Defaults come from [tool.tilewright] in the nearest pyproject.toml.

exit codes:
  0    no errors (there may be warnings)
  1    errors were found
  2    bad usage, or a construct that cannot be checked
  3    the script failed, and no error was found
  130  interrupted
"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "check",
        help="find the bugs of a GPU Triton script, on the CPU",
        description="Runs an unmodified GPU Triton script on the CPU, and reports its bugs.",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_flags(parser.add_argument)
    script.add_script_arguments(parser)
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> int:
    program = script.given_script(flags)
    outputs = Outputs(given_outputs(flags), Path.cwd())
    settings = load_settings(
        [program.folder, Path.cwd()],
        given_settings(flags),
        use_baseline=not outputs.writes_baseline,
    )
    with contextlib.ExitStack() as streams:
        stderr = streams.enter_context(process.own_copy(2))
        stdout = streams.enter_context(process.reserve_stdout()) if outputs.takes_stdout else None
        return _Run(settings, outputs, stdout, stderr).check(program)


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
        self, settings: Settings, outputs: Outputs, stdout: TextIO | None, stderr: TextIO
    ) -> None:
        self._outputs = outputs
        self._stdout = stdout
        self._console = _LiveConsole(stderr)
        self._session = Session(settings, self._console)
        self._pid = os.getpid()
        self._finishing = threading.RLock()
        self._raised = False
        self._code: ExitCode | None = None

    def check(self, program: script.Script) -> int:
        with process.on_interrupt(self._stop), self._session.running():
            try:
                with process.on_abrupt_exit(lambda status: self._finish(failed=status != 0)):
                    hook = sys.excepthook
                    failure = script.run_script(program)
                    self._show_failure(failure, hooked=sys.excepthook is not hook)
                    script.wait_for_leftovers()
            except KeyboardInterrupt:
                self._stop()
        if os.getpid() != self._pid:  # the script forked, and its child ran to the end
            status = failure.code if isinstance(failure, SystemExit) else None
            return status if isinstance(status, int) else int(failure is not None)
        return self._finish(failed=failure is not None)

    def _show_failure(self, failure: BaseException | None, *, hooked: bool) -> None:
        if isinstance(failure, TilewrightError):
            self._session.record(Report(unsupported=[str(failure)]))
            return
        if hooked and failure is not None and not isinstance(failure, SystemExit):
            self._raised = True  # whatever status the hook exits with
            failure = script.call_excepthook(failure)
        process.flush_streams()
        if failure is not None:
            text = script.failure_text(failure, with_our_frames=self._session.crashed)
            self._console.write(text + "\n")

    def _stop(self) -> NoReturn:
        if os.getpid() != self._pid:
            process.exit_now(ExitCode.INTERRUPTED)
        self._session.record(Report(interrupted=True))
        process.exit_now(self._finish(failed=True))

    def _finish(self, *, failed: bool) -> ExitCode:
        with self._finishing:
            if self._code is None:
                failed |= self._raised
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

    def _publish(self, report: Report, failed: bool) -> None:
        process.flush_streams()
        if failed and not (report.interrupted or report.unsupported):
            report.notices.append("the script failed, so any later launches were not checked")
        self._console.write(summary_text(report, self._console.style))
        try:
            text = self._outputs.write(report)
        except UsageError as error:
            self._console.announce(f"error: {error}")
            self._code = ExitCode.CANNOT_CHECK
            return
        if self._stdout is not None:
            print(text, end="", file=self._stdout, flush=True)
        if self._outputs.writes_baseline and not report.interrupted:
            self._console.announce(f"the baseline lists {plural(len(report.findings), 'finding')}")
