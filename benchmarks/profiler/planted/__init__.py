"""Scripts with one planted cause of slowness each, and a cured twin.

In each, `build(cured, scale)` gives the function of one step, `KIND` is the advice that the planted
one must get first, and `# the cause` marks its line. A `scale` of 1 suits an H100. To look at one:

    tilewright profile -m benchmarks.profiler.planted NAME [--cured]
"""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.profiler import unseen

NAMES = [each.name for each in pkgutil.iter_modules(__path__) if each.name != "__main__"]
UNSEEN = [each.name for each in pkgutil.iter_modules(unseen.__path__)]
COMPILING = "recompile", "autotune"
OF_THE_HOST = "fuse", "graph", "host-wait", *COMPILING
_STEPS_TO_REPEAT = 8  # a step may compile just once, and that is no fault unless it goes on


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{unseen.__name__ if name in UNSEEN else __name__}.{name}")


def cause_of(script: ModuleType) -> tuple[str, str, int]:
    """The kind, the file and the line of the advice that is wanted."""
    lines = Path(script.__file__).read_text().splitlines()
    (line,) = (at for at, text in enumerate(lines, 1) if text.endswith("# the cause"))
    return script.KIND, script.__file__, line


def warmed_up(script: ModuleType, cured: bool, scale: float) -> Callable[[], object]:
    step = script.build(cured, scale)
    for _ in range(_STEPS_TO_REPEAT if script.KIND in COMPILING else 1):
        step()
    torch.cuda.synchronize()
    return step
