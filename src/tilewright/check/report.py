"""Everything that a check learnt, as data."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tilewright.capture.launch import Tuning
from tilewright.check import render
from tilewright.check.finding import Finding
from tilewright.errors import UsageError
from tilewright.ir.location import Frame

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
        if data.get("version") != JSON_VERSION:
            raise UsageError(
                f"the report is of version {data.get('version')!r}, but this tilewright reads "
                f"version {JSON_VERSION}"
            )
        values = {each.name: data[each.name] for each in dataclasses.fields(cls)}
        for name in ("findings", "suppressed", "baselined"):
            values[name] = [_finding_from_json(finding) for finding in data[name]]
        values["autotune"] = [Tuning(**tuning) for tuning in data["autotune"]]
        return cls(**values)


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


def _finding_from_json(data: dict[str, Any]) -> Finding:
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in data.items()
    }
    values["callers"] = tuple(Frame(**frame) for frame in data["callers"])
    values["launched_at"] = Frame(**data["launched_at"])
    return Finding(**values)
