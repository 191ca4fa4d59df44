"""Builds the CPU engine, parts of `capture` and a signal handler: C++ libraries for ctypes."""

import hashlib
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
UNIT_FLAGS = {"libdevice": ["-O2"]}
if platform.machine() == "x86_64":
    UNIT_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-funroll-loops"]
    UNIT_FLAGS["avx512"] = [
        *("-mfma", "-mf16c", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        "-mprefer-vector-width=512",
    ]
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


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def copy_file(self, infile: str, outfile: str, *args: object, **kwargs: object) -> None:
        """In one step, since another environment may be loading the library."""
        Path(shutil.copy(infile, f"{outfile}.new")).replace(outfile)

    def build_extension(self, ext: Extension) -> None:
        command = compiler()
        work = Path("build/objects")  # not `build_temp`, which pip makes anew for each install
        work.mkdir(parents=True, exist_ok=True)

        def run(*arguments: object) -> None:
            if subprocess.run([*command, *map(str, arguments)]).returncode:
                raise CompileError(f"{command[0]} failed; tilewright needs C++20 (GCC 11 or newer)")

        def compile_unit(name: str, sources: list[Path]) -> Path:
            """Sources compiled as one unit share the parsing of headers, and inline each other."""
            unit = "".join(f'#include "{os.path.relpath(path, NATIVE)}"\n' for path in sources)
            (work / f"{name}.cpp").write_text(unit)
            flags = [*UNIT_FLAGS.get(name, []), work / f"{name}.cpp"]
            # An object is named for all that went into it, so an unchanged one is reused.
            run(*flags, "-E", "-o", work / f"{name}.ii")
            recipe = repr([command, flags]).encode() + (work / f"{name}.ii").read_bytes()
            target = work / f"{name}-{hashlib.sha256(recipe).hexdigest()[:16]}.o"
            if self.force or not target.exists():
                run(*flags[:-1], "-c", work / f"{name}.ii", "-o", target)
            return target

        whole = ext.name.rpartition(".lib")[2]
        units: dict[str, list[Path]] = {whole: []}
        for source in map(Path, ext.sources):
            name = source.stem if source.parent.name == "lanes" else whole
            units.setdefault(name, []).append(source)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, units, units.values()))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        run("-shared", *objects, "-o", library)


setup(
    ext_modules=[
        Extension(
            "tilewright.cpu.libengine",
            sources=sorted(map(str, NATIVE.rglob("*.cpp"))),
            depends=sorted(map(str, [*NATIVE.rglob("*.h"), *INCLUDE.glob("*.h")])),
        ),
        Extension(
            "tilewright.compat.fast.liblayouts",
            [
                f"src/tilewright/compat/fast/{name}.cpp"
                for name in ("layouts", "snapshots", "arguments")
            ],
            depends=[f"src/tilewright/compat/fast/{name}.h" for name in ("python", "tensors")],
        ),
        Extension(
            "tilewright.compat.fast.libinterposition",
            ["src/tilewright/compat/fast/interposition.cpp"],
        ),
        Extension("tilewright.support.libsignals", ["src/tilewright/support/signals.cpp"]),
    ],
    cmdclass={"build_ext": BuildLibraries},
)
