"""A report as SARIF 2.1.0, which code hosts show as annotations on the lines at fault."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tilewright
from tilewright.check.baseline import entry_for
from tilewright.check.finding import KINDS, Finding
from tilewright.check.render import caveats
from tilewright.check.report import Report
from tilewright.check.source import source_of
from tilewright.check.suppress import ignored_by_comment

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ROOT = "SRCROOT"

Json = dict[str, Any]


def sarif_json(report: Report, root: Path) -> Json:
    """Paths under `root` are written relative to it."""
    results = [_result(finding, root) for finding in report.findings]
    for finding in report.suppressed:
        kind = "inSource" if ignored_by_comment(finding) else "external"
        results.append({**_result(finding, root), "suppressions": [{"kind": kind}]})
    for finding in report.baselined:
        suppression = {"kind": "external", "justification": "It is in the baseline."}
        results.append({**_result(finding, root), "suppressions": [suppression]})
    notifications = [
        *({"level": "error", "message": {"text": text}} for text in report.unsupported),
        *({"level": "warning", "message": {"text": text}} for text in caveats(report)),
    ]
    rules = [{"id": kind, "shortDescription": {"text": text}} for kind, text in KINDS.items()]
    run = {
        "tool": {
            "driver": {"name": "tilewright", "version": tilewright.__version__, "rules": rules}
        },
        "invocations": [
            {
                "executionSuccessful": not (report.unsupported or report.interrupted),
                "toolExecutionNotifications": notifications,
            }
        ],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return {"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}


def _result(finding: Finding, root: Path) -> Json:
    location = _location(finding.file, finding.line, root)
    location["logicalLocations"] = [{"name": finding.kernel, "kind": "function"}]
    source = source_of(finding.file)
    if source.text(finding.line):
        division = finding.kind == "div-by-zero"
        start, end = source.span(finding.line, finding.column, division=division)
        location["physicalLocation"]["region"].update(startColumn=start + 1, endColumn=end + 1)
    related = [("called from here", frame.file, frame.line) for frame in finding.callers]
    related.append(("launched here", finding.launched_at.file, finding.launched_at.line))
    if finding.other_line is not None:
        other = finding.other_file or finding.file
        related.insert(0, ("the other access", other, finding.other_line))
    config = [f"autotune config: {finding.config}"] if finding.config else []
    identity = dataclasses.replace(entry_for(finding, root), severity="")
    return {
        "ruleId": finding.kind,
        "ruleIndex": list(KINDS).index(finding.kind),
        "level": finding.severity,
        "message": {"text": "\n".join([finding.message, *finding.notes, *config])},
        "locations": [location],
        "relatedLocations": [
            {"id": number, "message": {"text": text}, **_location(file, line, root)}
            for number, (text, file, line) in enumerate(related)
        ],
        "occurrenceCount": max(finding.count, 1),
        "partialFingerprints": {"code/v1": hashlib.sha256(repr(identity).encode()).hexdigest()},
        "suppressions": [],
    }


def _location(file: str, line: int, root: Path) -> Json:
    path = Path(file)
    if path.is_relative_to(root):
        artifact = {"uri": quote(os.fsencode(path.relative_to(root))), "uriBaseId": _ROOT}
    else:
        artifact = {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(file))}
    return {
        "physicalLocation": {"artifactLocation": artifact, "region": {"startLine": max(line, 1)}}
    }
