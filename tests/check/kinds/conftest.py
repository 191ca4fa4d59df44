"""In these tests, a kernel's comment `# here` marks the line that a finding must name."""

import linecache

import pytest

import tilewright as tw


class Seen:
    def __init__(self, report):
        self.report = report

    def kinds(self, severity):
        findings = [f for f in self.report.findings if f.severity == severity]
        for finding in findings:
            assert "# here" in linecache.getline(finding.file, finding.line), finding
        return sorted({finding.kind for finding in findings})

    @property
    def errors(self):
        return self.kinds("error")

    @property
    def warnings(self):
        return self.kinds("warning")

    @property
    def only(self):
        (finding,) = self.report.findings
        self.kinds(finding.severity)
        return finding

    @property
    def clean(self):
        return self.report.launches > 0 and self.report.findings == []


@pytest.fixture
def seen(request, gpu):
    """What a check finds while the test runs. Options come from `@pytest.mark.options(...)`."""
    mark = request.node.get_closest_marker("options")
    with tw.check(**(mark.kwargs if mark else {})) as report:
        yield Seen(report)
