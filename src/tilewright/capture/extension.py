"""Builds a C++ library against the installed torch, once, and keeps it in the cache."""

import hashlib
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from tilewright.cache import cache_dir
from tilewright.capture.virtual_gpu.build import _FLAGS, _writable, find_compiler, is_intact
from tilewright.errors import SetupError


def extension_library(sources: Path, title: str, announce: Callable[[str], None]) -> Path:
    """The library made of the files in `sources`, built now if the cache has no sound copy."""
    build = (torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((build, _FLAGS)).encode())
    for source in sorted(sources.iterdir()):
        digest.update(source.read_bytes())
    library = cache_dir() / "extensions" / f"{sources.parent.name}-{digest.hexdigest()[:16]}.so"
    if is_intact(library):
        return library
    library = _writable(library.parent) / library.name
    with FileLock(library.with_suffix(".lock")):
        if not is_intact(library):  # another process may have built it while this one waited
            announce(f"building {title} for torch {torch.__version__} (once, about 10 s)")
            _build(sources, title, library)
    return library


def _build(sources: Path, title: str, library: Path) -> None:
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        unit, output = Path(scratch, "unit.cpp"), Path(scratch, "library.so")
        unit.write_text("".join(f'#include "{s.name}"\n' for s in sorted(sources.glob("*.cpp"))))
        command = [
            *find_compiler(),
            *_FLAGS,
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-I{sources}", f"-I{root / 'include'}", str(unit), "-o", str(output)),
            *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl"),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0 or not output.exists():
            raise SetupError(f"{command[0]} could not build {title}:\n{result.stderr[:4000]}")
        content = output.read_bytes()
        output.write_bytes(content + hashlib.sha256(content).digest())
        output.replace(library)
