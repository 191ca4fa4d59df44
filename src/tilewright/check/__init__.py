"""Finds the bugs of Triton launches: `with tilewright.check(**options) as report:`.

Calling this package calls `tilewright.check.session.check`, where the options are described.
"""

import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """A function named `tilewright.check` would be overwritten by each import of this package."""

    def __call__(self, **options: Any) -> AbstractContextManager[Any]:
        from tilewright.check.session import check

        return check(**options)


sys.modules[__name__].__class__ = _CallablePackage
