"""A workbench for Triton GPU kernels. Importing it imports neither torch nor Triton."""

from typing import TYPE_CHECKING

from tilewright.check.finding import Finding
from tilewright.check.report import Report
from tilewright.errors import SetupError, TilewrightError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from tilewright.check.session import check
else:
    from tilewright import check  # a subpackage that can be called

__version__ = "0.1.0"

__all__ = [
    "Finding",
    "Report",
    "SetupError",
    "TilewrightError",
    "UnsupportedError",
    "UsageError",
    "check",
]
