"""Builds the CPU engine: a plain C++ library that the package loads with ctypes."""

import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

NATIVE = Path("src/tilewright/cpu/native")
INCLUDE = Path("src/tilewright/include")
FLAGS = [
    *("-std=c++20", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden"),
    # The first two let float loops vectorise. The third keeps each rounding where it is written.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
    *("-fno-strict-aliasing", f"-I{NATIVE}", f"-I{INCLUDE}"),
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"] if platform.machine() == "x86_64" else []
NO_COMPILER = (
    "tilewright needs a C++20 compiler, and none was found. Install GCC 11 or newer "
    "(`apt install g++`, `dnf install gcc-c++`), or set CXX to a compiler."
)


def compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for command in [chosen] if chosen else ["c++", "g++", "clang++"]:
        words = shlex.split(command)
        if shutil.which(words[0]):
            return [*words, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
    raise PlatformError(NO_COMPILER)


class BuildEngine(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Extension) -> None:
        command = compiler()
        newest_header = max(Path(header).stat().st_mtime for header in ext.depends)

        def run(*arguments: object) -> None:
            if subprocess.run([*command, *map(str, arguments)]).returncode:
                raise CompileError(f"{command[0]} failed; tilewright needs C++20 (GCC 11 or newer)")

        def compile_one(source: Path) -> Path:
            target = Path(self.build_temp, source.relative_to(NATIVE)).with_suffix(".o")
            target.parent.mkdir(parents=True, exist_ok=True)
            changed = max(newest_header, source.stat().st_mtime)
            if self.force or not target.exists() or target.stat().st_mtime < changed:
                run(*(AVX2 if source.stem == "avx2" else []), "-c", source, "-o", target)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, map(Path, ext.sources)))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        run("-shared", *objects, "-o", library)


setup(
    ext_modules=[
        Extension(
            "tilewright.cpu.libengine",
            sources=sorted(map(str, NATIVE.rglob("*.cpp"))),
            depends=sorted(map(str, [*NATIVE.rglob("*.h"), *INCLUDE.glob("*.h")])),
        )
    ],
    cmdclass={"build_ext": BuildEngine},
)
