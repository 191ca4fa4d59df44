"""The manual's code runs, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright import cli

pytestmark = pytest.mark.any_triton

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
CHECK = [sys.executable, "-m", "tilewright", "check"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_a_pages_python_runs_as_one_script(page, tmp_path):
    source = "\n".join(blocks(page, "python"))
    (tmp_path / "page.py").write_text(source)
    command = [sys.executable] if "with tw.check(" in source else CHECK
    done = subprocess.run([*command, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_commands_have_only_options_that_exist():
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = (re.match(r"(?:\./dev )?tilewright ([^>|]*)", line) for line in lines)
    commands = [shlex.split(match[1], comments=True) for match in found if match]
    assert len(commands) >= 10
    for words in commands:
        assert callable(cli.parser().parse_args(words).run), words


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link
