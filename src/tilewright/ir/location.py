"""Places in source code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    """A place in a source file. Lines count from 1; a column of 0 is unknown."""

    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"
