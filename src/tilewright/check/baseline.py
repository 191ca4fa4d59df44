"""Known findings, named by their code and not by their line number, which keeps changing."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tilewright.check.finding import Finding
from tilewright.check.source import source_of
from tilewright.errors import UsageError
from tilewright.formats import DamagedError, read_as, require_version

VERSION = 1


@dataclass(frozen=True, order=True, kw_only=True)
class Entry:
    """What stays the same about a finding when code around it is added, removed or indented."""

    file: str
    function: str
    code: str
    occurrence: int  # how many earlier lines of the function hold the same code
    kind: str
    severity: str


@dataclass(frozen=True)
class Baseline:
    """The entries of a baseline file. Their paths are relative to `root`, the file's folder."""

    root: Path
    entries: frozenset[Entry]

    def covers(self, finding: Finding) -> bool:
        """A known warning does not excuse an error, but a known error excuses a warning."""
        entry = entry_for(finding, self.root)
        return entry in self.entries or dataclasses.replace(entry, severity="error") in self.entries


def entry_for(finding: Finding, root: Path) -> Entry:
    source = source_of(finding.file)

    def code(line: int) -> str:
        start, end = source.span(line, 0)
        return " ".join(source.text(line)[start:end].split())

    function = source.function(finding.line)
    earlier = range(function.lineno if function else 1, finding.line)
    wanted = code(finding.line)
    return Entry(
        file=_portable_path(finding.file, root),
        function=function.name if function else "<module>",
        code=wanted,
        occurrence=sum(code(line) == wanted for line in earlier),
        kind=finding.kind,
        severity=finding.severity,
    )


def read_baseline(path: Path) -> Baseline:
    try:
        data = json.loads(path.read_bytes())
        require_version(data, VERSION, f"the baseline {path}", "write it again")
        entries = frozenset(read_as(Entry, entry, "an entry") for entry in data["entries"])
    except OSError as error:
        raise UsageError(f"cannot read the baseline {path}: {error.strerror}") from None
    except (DamagedError, ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is not a baseline written by tilewright") from None
    return Baseline(path.resolve().parent, entries)


def baseline_json(findings: Iterable[Finding], path: Path) -> dict[str, object]:
    """The content for a baseline at `path`, sorted so that it diffs well."""
    entries = sorted({entry_for(finding, path.resolve().parent) for finding in findings})
    return {"version": VERSION, "entries": [dataclasses.asdict(entry) for entry in entries]}


def _portable_path(file: str, root: Path) -> str:
    """The same on every machine: from the package folder for an installed file, else from root."""
    path = Path(file)
    for folder in path.parents:
        if folder.name in ("site-packages", "dist-packages"):
            return path.relative_to(folder).as_posix()
    return os.path.relpath(path.resolve(), root) if path.is_absolute() else file
