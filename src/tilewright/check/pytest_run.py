"""A pytest run under `--tilewright`: one session, whose report is cut at each test."""

import contextlib
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from tilewright.capture.launch import Launch
from tilewright.check.console import Console
from tilewright.check.outputs import Outputs
from tilewright.check.render import Style, finding_text, summary_text
from tilewright.check.report import Report
from tilewright.check.session import Session
from tilewright.check.settings import load_settings
from tilewright.errors import UsageError

_KEY = "tilewright"


class _PytestConsole(Console):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._capture = config.pluginmanager.get_plugin("capturemanager")

    def announce(self, text: str) -> None:
        with contextlib.ExitStack() as stack:
            if self._capture is not None:
                stack.enter_context(self._capture.global_and_fixture_disabled())
            super().announce(text)

    def progress(self, launch: Launch, done: int, total: int) -> None:
        """pytest shows its own."""


class CheckedRun:
    """The hooks. Under pytest-xdist, each worker's reports travel inside pytest's own."""

    def __init__(
        self, config: pytest.Config, overrides: dict[str, object], files: dict[str, str]
    ) -> None:
        self._config = config
        self._outputs = Outputs(files, config.rootpath)
        if self._outputs.takes_stdout:
            raise UsageError("pytest writes to stdout: give each report a file")
        self._accept_all = self._outputs.writes_baseline
        settings = load_settings([config.rootpath], overrides, use_baseline=not self._accept_all)
        self._session = Session(settings, _PytestConsole(config), judges_nested=False)
        self._style = Style(root=config.invocation_params.dir)
        self._total = Report()
        self._outside_tests = Report()  # from imports, and from hooks
        stack = contextlib.ExitStack()
        stack.enter_context(self._session.running())
        config.add_cleanup(stack.close)

    def pytest_report_header(self) -> str:
        return f"tilewright: checking Triton kernels for {self._session.settings.options.gpu.name}"

    def pytest_runtest_logstart(self) -> None:
        self._outside_tests.merge(self._session.take_report())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        found = self._session.take_report()
        blocks = [finding_text(finding, self._style) for finding in found.findings]
        text = "\n\n".join([*blocks, *(f"error: {reason}" for reason in found.unsupported)])
        ended_well = call.excinfo is None or call.excinfo.errisinstance(pytest.skip.Exception)
        # As an exception, a finding meets `xfail` and other plugins like any failure.
        if raised := self._fails(found) and ended_well:
            call.excinfo = pytest.CallInfo.from_call(lambda: _fail(text), call.when).excinfo
        report = yield
        if text and not raised:
            report.sections.append((_KEY, text))
        if found != Report():
            setattr(report, _KEY, found.to_json())
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (found := getattr(report, _KEY, None)) is not None:
            self._total.merge(Report.from_json(found))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if found := getattr(node, "workeroutput", {}).get(_KEY):
            self._outside_tests.merge(Report.from_json(found))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._total.interrupted = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._outside_tests.merge(self._session.take_report())
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = self._outside_tests.to_json()
            return
        self._total.merge(self._outside_tests)
        if self._fails(self._outside_tests) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        try:
            self._outputs.write(self._total)
        except UsageError as error:
            raise pytest.UsageError(f"tilewright: {error}") from None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        style = Style(color=terminalreporter.hasmarkup, root=self._style.root)
        terminalreporter.section(_KEY)
        for finding in self._total.findings:
            terminalreporter.line(finding_text(finding, style) + "\n")
        if self._fails(self._outside_tests):
            terminalreporter.line("The run fails because of a launch outside any test.", red=True)
        terminalreporter.line(summary_text(self._total, style))

    def _fails(self, report: Report) -> bool:
        return bool(report.unsupported or (report.errors and not self._accept_all))


def _fail(text: str) -> NoReturn:
    pytest.fail(text, pytrace=False)
