"""Replaces the export in a folder as a whole or not at all, and leaves other files alone."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from tilewright.errors import UsageError
from tilewright.export import manifest


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@contextlib.contextmanager
def replacing(folder: Path, is_all_ours: bool = False) -> Iterator[Path]:
    """Gives an empty folder, whose contents move into `folder` if the block ends well."""
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new
            with locked(folder, fcntl.LOCK_EX):
                _swap(folder, new, old, is_all_ours)
    except OSError as error:
        raise UsageError(f"cannot export to {folder}: {error.strerror or error}") from error
    finally:
        for path in created:
            with contextlib.suppress(OSError):  # it holds an export
                path.rmdir()


@contextlib.contextmanager
def locked(folder: Path, how: int = fcntl.LOCK_SH) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _swap(folder: Path, new: Path, old: Path, is_all_ours: bool) -> None:
    present = {path.name for path in folder.iterdir()}
    coming = sorted(path.name for path in new.iterdir())
    ours = present.intersection(coming if is_all_ours else _listed(folder))
    if foreign := [name for name in coming if name in present - ours]:
        raise UsageError(
            f"cannot export to {folder}: its {foreign[0]} is not part of an earlier export, and "
            "would be overwritten. Move it away, or choose another folder"
        )
    moves = [(folder / name, old / name) for name in ours]
    moves += [(new / name, folder / name) for name in coming]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(shutil.move, target, source)
        undo.pop_all()


def _listed(folder: Path) -> set[str]:
    try:
        return set(manifest.read_manifest(folder, any_version=True)["files"])
    except (UsageError, KeyError, TypeError):
        return set()
