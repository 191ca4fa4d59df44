"""Compiles every kernel of a program, and finds out what each does with its arguments."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tilewright.compat.triton.device_code import DeviceCode, device_code
from tilewright.compat.triton.kernels import is_triton_language
from tilewright.cpu.code import Use
from tilewright.cpu.compile import compile_kernel
from tilewright.cpu.run import Executable
from tilewright.export.function.program import Program, with_alternatives
from tilewright.ir.effects import Effects, effects_of_ttir
from tilewright.ir.nodes import walk
from tilewright.ir.normalize import normalize
from tilewright.ir.parse import parse_module
from tilewright.launch import Kernel
from tilewright.support.errors import UnsupportedError
from tilewright.symbolic.hooks import compiling_for
from tilewright.symbolic.program import launches_in
from tilewright.symbolic.recorder import Setting

MAX_KERNELS = 4096
# A tile that no example has is not built beyond this, since ptxas would take minutes over it.
_LARGEST_GUESSED_TILE = 1 << 16
_LOOP_TURNS = 64  # stands for the length of a kernel's loops
_OLDEST_DRIVER = 12, 3  # that has each function which the runtime calls


@dataclass(frozen=True, eq=False)
class Binary:
    device: DeviceCode
    effects: Effects | None
    flags: tuple[str, ...]  # as runtime/library.h names them
    work: int = 0  # of a program on the CPU
    assertions: str = ""  # their messages, which a GPU prints by itself


# For one that cannot be built or cannot run, the reason.
Binaries = Mapping[Kernel, Binary | str]


def driver_for(binaries: Iterable[Binary]) -> str:
    """The oldest that can load them. A cubin runs on any driver of its toolkit's major release."""
    needs = ((each.device.toolkit // 1000, 0) for each in binaries)
    return "CUDA {}.{}".format(*max([_OLDEST_DRIVER, *needs]))


def build_kernels(program: Program) -> Binaries:
    found = {
        launch.kernel: (setting, launch.caller)
        for setting, paths in zip(program.settings, program.paths, strict=True)
        for launch in launches_in(
            [step for path in with_alternatives(paths) for step in path.steps]
        )
    }
    if len(found) > MAX_KERNELS:
        raise UnsupportedError(
            f"the function needs {len(found)} kernels, more than {MAX_KERNELS}: make fewer sizes "
            "dynamic, declare their ranges, or keep fewer autotune configs"
        )

    def attempt(kernel: Kernel) -> Binary | str:
        setting, line = found[kernel]
        try:
            with compiling_for(setting.gpu):
                return (
                    _for_cpu(kernel) if program.target.kind == "cpu" else _for_gpu(kernel, setting)
                )
        except Exception as error:
            if kernel in setting.required:
                message = f"{line}: `{kernel.source.name}` cannot be built: {error}"
                raise UnsupportedError(message) from error
            cause = getattr(error, "error_message", None) or str(error.__cause__ or error)
            return (cause.strip() or type(error).__name__).splitlines()[-1]

    # A function's first hash parses it, and Python 3.11's `ast.parse` can fail on two threads.
    for kernel in found:
        with contextlib.suppress(Exception):  # building it will say why
            kernel.source.hash()
    required_first = sorted(found, key=lambda kernel: kernel not in found[kernel][0].required)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(required_first, pool.map(attempt, required_first), strict=True))


def known_effects(kernel: Kernel) -> Effects | None:
    """None if it may touch any memory."""
    if not is_triton_language(kernel.source):
        return None
    effects = effects_of_ttir(kernel.ttir)
    return None if effects.unbounded else effects


def _for_cpu(kernel: Kernel) -> Binary:
    if not is_triton_language(kernel.source):
        raise UnsupportedError("the CPU engine cannot run Gluon")
    compiled = Executable(compile_kernel(kernel.ttir)).compiled  # raises if the engine lacks an op
    waits = any(uses & Use.POLLS for uses in (*compiled.uses, compiled.wild_uses))
    code = DeviceCode(kernel.source.name, compiled.text.encode())
    work = compiled.work * (_LOOP_TURNS if compiled.loops else 1)
    return Binary(code, known_effects(kernel), ("kWaits",) * waits, work, _assertions(kernel))


def _assertions(kernel: Kernel) -> str:
    if "tt.assert" not in kernel.ttir:
        return ""
    ops = walk([normalize(parse_module(kernel.ttir)).body])
    messages = (op.attrs["message"] for op in ops if op.name == "tt.assert")
    return ", or ".join(dict.fromkeys(filter(None, messages)))


def _for_gpu(kernel: Kernel, setting: Setting) -> Binary:
    is_guess = kernel not in setting.expected and is_triton_language(kernel.source)
    if is_guess and effects_of_ttir(kernel.ttir).largest_tile > _LARGEST_GUESSED_TILE:
        raise UnsupportedError("its tiles are too large to build without an example that has them")
    # Front ends run one at a time, so the one for the effects comes last, beside other back ends.
    code, effects = device_code(kernel, setting.gpu), known_effects(kernel)
    flags = {
        "kOverlaps": kernel.attributes.dependent,
        "kCooperative": kernel.attributes.cooperative,
        "kAwaitsInputs": code.awaits_inputs,
    }
    return Binary(code, effects, tuple(flag for flag in flags if flags[flag]))
