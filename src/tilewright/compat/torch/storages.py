"""Keeps storages alive, and can tell when nothing else does."""

import operator
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

_HANDLE = operator.attrgetter("_cdata")


def are_last(storages: Mapping[Any, Any], keys: Iterable[Hashable]) -> list[bool]:
    """For each of `keys`: whether no tensor, and no Python object but `storages`, holds its own."""
    # A weak reference would tell only once the memory was gone, too late if it is needed.
    own = [storages[key] for key in keys]
    alone = {0: object()}
    least = next(map(sys.getrefcount, [alone[0]]))
    users = map(torch._C._storage_Use_Count, map(_HANDLE, own))
    counts = zip(list(map(sys.getrefcount, own)), users, strict=True)
    return [references <= least and count == 1 for references, count in counts]


class StorageRef:
    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def is_last(self) -> bool:
        return are_last(vars(self), ["storage"])[0]
