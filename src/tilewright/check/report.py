"""Everything that a check learnt, as data."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tilewright.capture.launch import Tuning
from tilewright.check import render
from tilewright.check.finding import Finding
from tilewright.formats import read_as, require_version

JSON_VERSION = 1


@dataclass(kw_only=True)
class Report:
    """It fills up while its check runs. `str(report)` is the text that the command prints."""

    launches: int = 0
    trials: int = 0  # launches of autotune candidates, whose effects were undone
    findings: list[Finding] = field(default_factory=list)  # one for each kind, file and line
    suppressed: list[Finding] = field(default_factory=list)  # by a comment or by pyproject.toml
    baselined: list[Finding] = field(default_factory=list)
    autotune: list[Tuning] = field(default_factory=list)  # by kernel, summed over tuning keys
    unsupported: list[str] = field(default_factory=list)  # why a launch could not be checked
    notices: list[str] = field(default_factory=list)  # what else the check may have missed
    interrupted: bool = False

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether every launch was checked to its end and none had an error."""
        return not (self.errors or self.unsupported or self.interrupted)

    def merge(self, other: "Report") -> list[Finding]:
        """Adds `other`. Returns its findings that are new here, or newly errors."""
        self.launches += other.launches
        self.trials += other.trials
        self.interrupted |= other.interrupted
        self.unsupported += [text for text in other.unsupported if text not in self.unsupported]
        self.notices += [text for text in other.notices if text not in self.notices]
        for tuning in other.autotune:
            _merge_tuning(self.autotune, tuning)
        _merge_findings(self.suppressed, other.suppressed)
        _merge_findings(self.baselined, other.baselined)
        return _merge_findings(self.findings, other.findings)

    def to_text(self, *, color: bool = False) -> str:
        """Each finding with its source line, then a summary."""
        style = render.Style(color=color)
        blocks = [render.finding_text(finding, style) for finding in self.findings]
        return "\n\n".join([*blocks, render.summary_text(self, style)])

    def __str__(self) -> str:
        return self.to_text()

    def to_json(self) -> dict[str, Any]:
        """What `--json` writes, ready for `json.dump`."""
        return {"version": JSON_VERSION, **_plain(dataclasses.asdict(self)), "ok": self.ok}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        """The inverse of `to_json`."""
        require_version(data, JSON_VERSION, "the report", "run the check again")
        return read_as(cls, data, "the report")


def _merge_findings(known: list[Finding], more: Iterable[Finding]) -> list[Finding]:
    news = []
    for finding in more:
        for index, old in enumerate(known):
            if (old.line, old.kind, old.file) == (finding.line, finding.kind, finding.file):
                outranks = (old.severity, finding.severity) == ("warning", "error")
                shown = finding if outranks else old
                known[index] = dataclasses.replace(shown, count=old.count + finding.count)
                if outranks:
                    news.append(finding)
                break
        else:
            known.append(finding)
            news.append(finding)
    return news


def _merge_tuning(known: list[Tuning], tuning: Tuning) -> None:
    for index, old in enumerate(known):
        if old.kernel == tuning.kernel:
            known[index] = Tuning(
                kernel=old.kernel,
                total=old.total + tuning.total,
                covered=old.covered + tuning.covered,
                skipped=old.skipped + tuning.skipped,
            )
            return
    known.append(tuning)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    return [_plain(member) for member in value] if isinstance(value, list | tuple) else value
