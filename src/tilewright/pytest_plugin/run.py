"""A pytest run under `--tilewright`: one session, whose report is cut at each test."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn

import pytest

from tilewright.check.session import Session
from tilewright.check.settings import load_settings
from tilewright.ci.outputs import Outputs, writes_baseline
from tilewright.findings.console import Console
from tilewright.findings.render import Style, finding_text, paragraph, plural
from tilewright.findings.report import Report, summary_text
from tilewright.processes.exits import on_abrupt_exit
from tilewright.processes.ranks import Job
from tilewright.pytest_plugin.progress import Progress, name_of
from tilewright.support.errors import UsageError
from tilewright.support.signals import REQUESTS_TO_END, before_dying

_KEY = "tilewright"


class _PytestConsole(Console):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._capture = config.pluginmanager.get_plugin("capturemanager")

    def write(self, text: str) -> None:
        with contextlib.ExitStack() as stack:
            if self._capture is not None:
                stack.enter_context(self._capture.global_and_fixture_disabled())
            super().write(text)

    def progress(self, kernel: str, total: int, done: int) -> None:
        """pytest shows its own."""


class CheckedRun:
    """The hooks. Under pytest-xdist, each worker's reports travel inside pytest's own."""

    def __init__(
        self,
        config: pytest.Config,
        overrides: dict[str, object],
        files: dict[str, str],
        sizes_timeout_s: float | None,
    ) -> None:
        self._config = config
        self._accept_all = writes_baseline(files)
        settings = load_settings([config.rootpath], overrides, accepts_all=self._accept_all)
        self._outputs = Outputs(
            files,
            config.rootpath,
            settings,
            others=tuple(filter(None, [getattr(config.known_args_namespace, "xmlpath", None)])),
            inputs=tuple(filter(None, [config.inipath])),
        )
        if self._outputs.takes_stdout:
            raise UsageError("pytest writes to stdout: give each report a file")
        self._job = Job.join() if self._outputs else None
        self._console = _PytestConsole(config)
        self._session = Session(settings, self._console, from_nested="counts")
        self._style = Style(root=config.invocation_params.dir)
        self._progress = Progress(config)
        self._total = Report(strict=settings.options.strict)
        self._outside_tests = Report(strict=settings.options.strict)  # from imports, and from hooks
        self._ending = threading.RLock()
        self._has_ended = False
        self._remarks: list[str] = []
        self._extension_tests: set[str] = set()  # node ids
        config.pluginmanager.register(self._progress)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._session.running())
            self._growth = None
            if sizes_timeout_s is not None:
                from tilewright.prove.sizes.ceilings import Growth  # which imports z3

                self._growth = Growth(self._session, sizes_timeout_s)
                stack.enter_context(self._growth.watching())
            if self._outputs:  # an earlier run's files must not pass for this one's
                stack.enter_context(before_dying(self._on_signal))
                stack.enter_context(on_abrupt_exit(self._on_exit))
                stack.callback(self._end_abruptly, "pytest ended before it ran any test")
            config.add_cleanup(stack.pop_all().close)

    def pytest_report_header(self) -> str:
        return f"tilewright: checking Triton kernels for {self._session.settings.options.gpu.name}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        found = self._session.take_report()
        if extension_call := _take_extension_call(found):
            found.notices.append(extension_call)
            if report.failed:
                report.outcome = "skipped"
                report.longrepr = str(collector.path), 1, f"Skipped: {extension_call}"
        self._outside_tests.merge(found)
        return report

    def pytest_runtest_logstart(self) -> None:
        self._outside_tests.merge(self._session.take_report())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if self._growth:
            self._growth.grow()
        if call.excinfo:
            self._session.note_uncaught(call.excinfo.value)
        found, own_error = self._session.take_report(), call.excinfo
        extension_call = _take_extension_call(found)
        if (
            extension_call
        ):  # whatever came of the refusal, an error or a fallback, is not the test's
            call.excinfo = own_error = _raised(lambda: pytest.skip(extension_call), call)
            _forget_unittest_errors(item)
        blocks = [finding_text(finding, self._style) for finding in found.findings]
        text = "\n\n".join([*blocks, *(f"error: {paragraph(why)}" for why in found.unsupported)])
        ended_well = call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception)
        # As an exception, a finding meets `xfail` and other plugins like any failure.
        if raised := self._fails(found) and ended_well:
            call.excinfo = _raised(lambda: _fail(text), call)
        ours = call.excinfo if raised else None
        report = yield
        if call.excinfo is not ours:  # pytest adds a unittest's own error only now
            own_error, raised = call.excinfo, False
        if text and not raised:
            report.sections.append((_KEY, text))
        note: dict[str, Any] = {"name": name_of(item), "ended_well": own_error is None}
        if extension_call:
            note["extension_call"] = extension_call
        if found != Report(strict=found.strict):
            note["found"] = found.to_json()
        setattr(report, _KEY, note)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        note = getattr(report, _KEY, None)
        found = Report.from_json(note["found"]) if note and "found" in note else Report()
        with self._ending:
            self._total.merge(found)
            self._progress.add(report, note, found)
            if note and "extension_call" in note and report.skipped:
                self._extension_tests.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if found := getattr(node, "workeroutput", {}).get(_KEY):
            self._outside_tests.merge(Report.from_json(found))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest and its plugins stop a run with subclasses of it.
        self._total.interrupted |= excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(trylast=True)  # after the last fixtures are torn down
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker:
            self._outside_tests.merge(self._session.take_last_report())
            self._config.workeroutput[_KEY] = self._outside_tests.to_json()  # type: ignore[attr-defined]
            return
        written = self._end(self._progress.reasons_unfinished(session))
        lacks_baseline = self._accept_all and not self._total.finished
        if not written:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif session.exitstatus == 0 and (self._fails(self._outside_tests) or lacks_baseline):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section(_KEY)
        style = Style(color=terminalreporter.hasmarkup, root=self._style.root)
        terminalreporter.line(self._summary(style))
        self._remarks.clear()

    def pytest_unconfigure(self) -> None:
        """Says what the summary would have, had pytest shown one."""
        for remark in self._remarks:
            self._console.write(remark)

    @property
    def _is_worker(self) -> bool:
        return hasattr(self._config, "workeroutput")

    def _on_signal(self, number: signal.Signals) -> None:
        self._end_abruptly(f"pytest was ended by {number.name}", number in REQUESTS_TO_END)

    def _on_exit(self, status: int) -> int:
        was_running = self._end_abruptly(f"pytest was ended by os._exit({status})")
        return status or int(was_running)

    def _end_abruptly(self, reason: str, interrupted: bool = False) -> bool:
        with self._ending:
            if self._has_ended or self._is_worker:
                return False
            self._total.interrupted |= interrupted
            self._end([reason])
            self._console.write(self._summary(self._style))
            return True

    def _end(self, reasons_unfinished: Iterable[str]) -> bool:
        """Completes the report, and returns whether its files could be written."""
        with self._ending:
            if self._has_ended:
                return True
            self._has_ended = True
            self._outside_tests.merge(self._session.take_last_report())
            self._total.merge(self._outside_tests)
            self._total.merge(Report(unfinished=list(reasons_unfinished)))
            self._total.failed_tests = len(self._progress.failed)
            if self._extension_tests:
                tests = plural(len(self._extension_tests), "test")
                self._total.notices.append(f"skipped {tests} for calling a compiled extension")
            try:
                self._write_outputs()
            except UsageError as error:
                self._remark(f"error: {error}")
                return False
            return True

    def _write_outputs(self) -> None:
        whole, outside, options = self._total, self._outside_tests, self._session.settings.options
        with contextlib.ExitStack() as stack:
            if self._job:  # the other ranks' findings count as made outside this one's tests
                whole, is_final = stack.enter_context(self._job.finishing(whole))
                if not is_final:
                    return self._outputs.write_interim(whole)
                rank = self._job.rank
                others = [f for f in (*whole.findings, *whole.merged) if rank not in f.ranks]
                outside = dataclasses.replace(outside, findings=[*outside.findings, *others])
            coverage = self._progress.coverage(options, outside, bool(self._growth))
            self._outputs.write(whole, coverage, self._remark)

    def _remark(self, text: str) -> None:
        self._remarks.append(f"tilewright: {paragraph(text)}")

    def _summary(self, style: Style) -> str:
        lines = [finding_text(finding, style) + "\n" for finding in self._total.findings]
        if self._fails(self._outside_tests):
            lines.append(
                style.paint("error", "The run fails because of a launch outside any test.")
            )
        return "\n".join([*lines, summary_text(self._total, style), *self._remarks])

    def _fails(self, report: Report) -> bool:
        return bool(report.unsupported or (report.failures and not self._accept_all))


def _take_extension_call(found: Report) -> str | None:
    """Removes the refused calls of compiled extensions from `found`, and gives the first."""
    from tilewright.compat.virtual_gpu.extensions import is_refused_call  # which imports torch

    calls = list(filter(is_refused_call, found.unsupported))
    found.unsupported = [reason for reason in found.unsupported if reason not in calls]
    return calls[0] if calls else None


def _forget_unittest_errors(item: pytest.Item) -> None:
    """pytest keeps those of a `TestCase` on its item, and would put the first in the report."""
    vars(item).pop("_excinfo", None)


def _raised(action: Callable[[], None], call: pytest.CallInfo[None]) -> Any:
    return pytest.CallInfo.from_call(action, call.when).excinfo


def _fail(text: str) -> NoReturn:
    pytest.fail(text, pytrace=False)
