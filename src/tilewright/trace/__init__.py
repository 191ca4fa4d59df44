"""Records what each program read, computed and wrote."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.trace.result import Trace


def load(path: str | os.PathLike[str]) -> "Trace":
    """Reads a file that `Trace.save` or `tilewright trace` wrote. It needs no torch or Triton."""
    from tilewright.trace.result import Trace

    return Trace.load(path)
