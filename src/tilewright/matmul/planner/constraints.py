"""Constraints that hold for every matmul in a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tilewright.matmul.planner.plan import require_valid_field

Constraints = tuple[tuple[str, Any], ...]  # hashable; of two with one name, the later holds

in_scope: ContextVar[Constraints] = ContextVar("tilewright_constraints", default=())


@contextlib.contextmanager
def constrain(**fields: Any) -> Iterator[None]:
    """Fixes fields of every plan that this thread makes in the block.

    An inner block overrides an outer one, and a call's own constraints override both.
    """
    for name, value in fields.items():
        require_valid_field(name, value)
    token = in_scope.set((*in_scope.get(), *fields.items()))
    try:
        yield
    finally:
        in_scope.reset(token)
