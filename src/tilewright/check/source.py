"""The user's source around a finding. `linecache` also knows the cells of a notebook."""

import ast
import contextlib
import functools
import io
import linecache
import tokenize
import warnings
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Source:
    """One file or cell. It is empty if it cannot be read."""

    lines: tuple[str, ...]

    def text(self, line: int) -> str:
        return self.lines[line - 1].rstrip() if 0 < line <= len(self.lines) else ""

    @functools.cached_property
    def nodes(self) -> list[ast.stmt | ast.expr]:
        """Outer nodes come before those inside them."""
        try:
            with warnings.catch_warnings(action="ignore"):  # Python has warned of these once
                tree = ast.parse("".join(self.lines))
        except (SyntaxError, ValueError):  # a .ttir file, say
            return []
        return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]

    @functools.cached_property
    def mentions_tilewright(self) -> bool:
        return any("tilewright" in text for text in self.lines)

    @functools.cached_property
    def comments(self) -> dict[int, str]:
        """By line."""
        found = {}
        with contextlib.suppress(SyntaxError, tokenize.TokenError):
            for token in tokenize.generate_tokens(io.StringIO("".join(self.lines)).readline):
                if token.type == tokenize.COMMENT:
                    found[token.start[0]] = token.string
        return found

    def statement_lines(self, line: int) -> range:
        """The lines of the statement at `line`. Of an `if` or a loop, only its head."""
        statements = [node for node in self._around(line) if isinstance(node, ast.stmt)]
        if not statements:
            return range(line, line + 1)
        node = statements[-1]
        body = getattr(node, "body", None)
        last = _last_line(node)
        if body:
            head = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            last = max(map(_last_line, head), default=line)
        return range(node.lineno, max(last, line) + 1)

    def function(self, line: int) -> ast.FunctionDef | None:
        """The innermost function that holds `line`."""
        functions = [node for node in self._around(line) if isinstance(node, ast.FunctionDef)]
        return functions[-1] if functions else None

    def span(self, line: int, column: int, *, division: bool = False) -> tuple[int, int]:
        """The characters to underline: the name of the call at `column`, or a whole division.

        `column` counts bytes from 1. Where it names nothing, the span is the code of the line.
        """
        here = [
            node
            for node in self.nodes
            if isinstance(node, ast.expr) and (node.lineno, node.col_offset) == (line, column - 1)
        ]
        calls = [node.func for node in here if isinstance(node, ast.Call)]
        divisions = [node for node in here if division and _is_division(node)]
        text = self.text(line)
        # In `tl.load(p).to(t)` both calls start at one column, and the access is the inner one.
        for node in [*reversed(divisions), *reversed(calls), *here]:
            end = node.end_col_offset if node.end_lineno == line else None
            encoded = text.encode()
            return len(encoded[: node.col_offset].decode()), len(encoded[:end].decode())
        code = text.removesuffix(self.comments.get(line, "").rstrip()).rstrip()
        return len(code) - len(code.lstrip()), len(code)

    def _around(self, line: int) -> list[ast.stmt | ast.expr]:
        return [node for node in self.nodes if node.lineno <= line <= _last_line(node)]


def source_of(file: str) -> Source:
    """The source as Python read it."""
    return _source(tuple(linecache.getlines(file)))


@functools.lru_cache(maxsize=64)
def _source(lines: tuple[str, ...]) -> Source:
    return Source(lines)


def _last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _is_division(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)
