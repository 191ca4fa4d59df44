"""Places in source code."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    """A place in a source file. Lines count from 1; a column of 0 is unknown."""

    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def user_frames(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """`frames` without those in Triton's own library, such as the body of `tl.sum`."""
    own = tuple(frame for frame in frames if "/triton/language/" not in frame.file)
    return own or tuple(frames)
