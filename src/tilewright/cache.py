"""The on-disk cache of everything that tilewright builds."""

import contextlib
import os
import tempfile
from pathlib import Path


def cache_dir() -> Path:
    """`$TILEWRIGHT_CACHE_DIR`, or `tilewright` in the user's cache folder."""
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"


def read_entry(name: str) -> bytes | None:
    """The bytes stored under `name`, if there are any."""
    try:
        return (cache_dir() / name).read_bytes()
    except OSError:
        return None


def write_entry(name: str, content: bytes) -> None:
    """Stores `content` whole or not at all. A cache that cannot be written only costs time."""
    path = cache_dir() / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        Path(partial.name).replace(path)
