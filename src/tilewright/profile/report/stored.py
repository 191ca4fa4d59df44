"""The versioned JSON form of a profile."""

import dataclasses
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any

from tilewright.errors import UsageError
from tilewright.profile.result import (
    MAX_DEPTH,
    QUALITIES,
    Device,
    Metric,
    Profile,
    Rank,
    Row,
    Scope,
)

FORMAT, VERSION = "tilewright-profile", 1
_MAX_BYTES = 1 << 30


def profile_json(profile: Profile) -> dict[str, Any]:
    return _finite(
        {
            "format": FORMAT,
            "version": VERSION,
            "predicted": profile.predicted,
            "device": vars(profile.device),
            "rank": profile.rank,
            "run": profile.run,
            "kernels": [_row_json(row, profile) for row in profile.kernels],
            "scopes": [_scope_json(scope, profile) for scope in profile.scopes],
            "metrics": [vars(metric) for metric in profile.metrics],
            "ranks": [vars(rank) for rank in profile.ranks],
            "dropped_records": profile.dropped_records,
            "notices": profile.notices,
        }
    )


def _row_json(row: Row, profile: Profile) -> dict[str, Any]:
    share = None if profile.predicted else row.roofline_share
    return {
        **vars(row),
        "roofline_share": share,
        "bound": row.bound,
        "predicted": profile.predicted,
    }


def _scope_json(scope: Scope, profile: Profile) -> dict[str, Any]:
    kernels = [_row_json(row, profile) for row in scope.kernels]
    own = {"path": scope.path, "entries": scope.entries, "kernels": kernels}
    return {**_row_json(scope.total, profile), **own}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load(path: str | os.PathLike[str]) -> Profile:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"{path} is larger than {_MAX_BYTES >> 30} GiB, so it is no profile")
        data = json.loads(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not a profile: it is cut short, or is not JSON") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{path} is not a profile: write one with `tilewright profile --json`")
    if data.get("version") != VERSION:
        raise UsageError(
            f"{path} is a profile of version {data.get('version')!r}, but this tilewright reads "
            f"version {VERSION}: upgrade tilewright"
        )
    try:
        scopes = [{**scope, "total": scope} for scope in data["scopes"]]
        profile: Profile = _parsed(Profile, {**data, "scopes": scopes, "timeline": None})
        rows = [*profile.kernels, *(r for s in profile.scopes for r in (s.total, *s.kernels))]
        peaks = profile.device.bytes_per_s, *profile.device.flops_per_s.values()
        sound = all(row.counts in QUALITIES for row in rows) and len(peaks) > 1 and min(peaks) > 0
        places = {scope.path: place for place, scope in enumerate(profile.scopes)}
        is_tree = all(places.get(path[:-1], at) < at for path, at in places.items() if path)
        sound &= all(len(path) <= 2 * MAX_DEPTH for path in places)
        if not (sound and is_tree and places.get(()) == 0 and len(places) == len(profile.scopes)):
            raise TypeError("its parts do not fit together")
    except KeyError as error:
        raise UsageError(f"{path} is a damaged profile: it lacks {error}") from None
    except TypeError as error:
        raise UsageError(f"{path} is a damaged profile: {error}") from None
    return profile


_FIELDS = {
    kind: typing.get_type_hints(kind, localns={"Timeline": object})
    for kind in (Profile, Row, Scope, Metric, Device, Rank)
}


def _parsed(kind: Any, value: Any) -> Any:
    """`value` as the type `kind`. Raises KeyError or TypeError."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _parsed(members[0], value)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = _FIELDS[kind]  # type: ignore[index]
        return kind(**{name: _parsed(hint, value[name]) for name, hint in fields.items()})  # type: ignore[operator]
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_parsed(members[0], each) for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: _parsed(members[1], each) for key, each in value.items()}
    if type(value) is kind or (kind is float and type(value) is int):
        if kind in (int, float) and not abs(value) < 1e100:
            raise TypeError("a number in it is out of range")
        return value
    raise TypeError(f"it has {value!r:.40} in place of a {getattr(kind, '__name__', kind)}")
