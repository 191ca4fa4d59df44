"""A workbench for Triton GPU kernels. Importing it imports neither torch nor Triton."""

import importlib
from typing import TYPE_CHECKING

from tilewright.check.finding import Finding
from tilewright.check.report import Report
from tilewright.errors import SetupError, TilewrightError, UnsupportedError, UsageError
from tilewright.matmul.planner.constraints import constrain
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.request import plan

if TYPE_CHECKING:
    from tilewright.check.session import check
    from tilewright.matmul.dense import matmul
    from tilewright.matmul.experts import moe
else:
    from tilewright import check  # a subpackage that can be called

    # torch.compile cannot trace a call of a module, so here the function takes the subpackage's
    # name. The subpackage is already imported, and only its first import binds that name.
    del matmul
    _NEED_TORCH = {"matmul": "tilewright.matmul.dense", "moe": "tilewright.matmul.experts"}

    def __getattr__(name):
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_NEED_TORCH[name]), name)
        return globals()[name]


__version__ = "0.1.0"

__all__ = [
    "Finding",
    "Plan",
    "Report",
    "SetupError",
    "TilewrightError",
    "UnsupportedError",
    "UsageError",
    "check",
    "constrain",
    "matmul",
    "moe",
    "plan",
]
