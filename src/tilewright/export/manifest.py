"""`export.json`: what an exported folder holds, and how to call its library."""

import json
from pathlib import Path
from typing import Any

from tilewright.errors import UsageError

FILE = "export.json"
FORMAT, VERSION = "tilewright export", 1
MAX_RANK = 8  # as in runtime/tilewright.h

Manifest = dict[str, Any]


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def read_manifest(folder: Path, any_version: bool = False) -> Manifest:
    path = folder / FILE
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{folder} is no export: cannot read {FILE}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UsageError(f"{path} was not written by tilewright")
    if manifest.get("version") != VERSION and not any_version:
        raise UsageError(
            f"{path} has format version {manifest.get('version')}, and this tilewright reads "
            f"version {VERSION}: export the function again"
        )
    return manifest
