"""Builds the shim against the installed torch, once, and keeps it in the cache."""

import atexit
import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from tilewright.cache import cache_dir
from tilewright.errors import SetupError

_SOURCES = Path(__file__).parent / "shim"
_INCLUDE = Path(__file__).parents[2] / "include"
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-w")
_HOW_TO_INSTALL = (
    "Install one with C++20 (`apt install g++`, `dnf install gcc-c++` or "
    "`conda install -c conda-forge cxx-compiler`), or name yours in $CXX."
)


def shim_library(announce: Callable[[str], None]) -> Path:
    """The shim for this torch, built now if the cache has no sound copy."""
    name = f"shim-{_fingerprint()}.so"
    folder = cache_dir() / "virtual-gpu"
    if is_intact(folder / name):
        return folder / name
    compiler = find_compiler()
    library = _writable(folder) / name
    with FileLock(library.with_suffix(".lock")):
        if not is_intact(library):  # another process may have built it while this one waited
            announce(f"building the virtual GPU for torch {torch.__version__} (once, about 15 s)")
            _build(compiler, library)
    return library


def find_compiler() -> list[str]:
    """The command that compiles C++."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]):
            return chosen
        raise SetupError(f"$CXX is {chosen[0]!r}, which is not a program. {_HOW_TO_INSTALL}")
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise SetupError(f"the virtual GPU needs a C++ compiler, and there is none. {_HOW_TO_INSTALL}")


def is_intact(library: Path) -> bool:
    """Whether the file ends with its own digest. Loading a truncated library kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _fingerprint() -> str:
    build = (torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((build, _FLAGS)).encode())
    for source in (*sorted(_SOURCES.iterdir()), _INCLUDE / "observer.h"):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _writable(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    # A private folder: code must not be loaded from a path that other users can predict.
    temporary = tempfile.mkdtemp(prefix="tilewright-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


def _build(compiler: list[str], library: Path) -> None:
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        # One translation unit, because torch's headers take most of the time.
        unit, output = Path(scratch, "unit.cpp"), Path(scratch, "shim.so")
        sources = sorted(_SOURCES.glob("*.cpp"))
        unit.write_text("".join(f'#include "{source.name}"\n' for source in sources))
        command = [
            *compiler,
            *_FLAGS,
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-I{folder}" for folder in (_SOURCES, _INCLUDE, root / "include")),
            *(str(unit), "-o", str(output), f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0 or not output.exists():
            raise SetupError(
                f"{compiler[0]} could not build the virtual GPU for torch {torch.__version__}. "
                f"If the compiler is at fault: {_HOW_TO_INSTALL}\n{result.stderr[:4000]}"
            )
        content = output.read_bytes()
        output.write_bytes(content + hashlib.sha256(content).digest())
        output.replace(library)
