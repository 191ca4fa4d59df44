"""Whether a GPU can load a kernel. A bound from the IR settles most; the rest are compiled."""

import ast
import enum
import functools
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass

from triton.runtime.errors import OutOfResources, PTXASError

from tilewright.compat.triton.binary.pool import binary_of
from tilewright.compat.triton.binary.ptx import assembles
from tilewright.hardware import Gpu
from tilewright.launch import Kernel
from tilewright.occupancy import warp_registers

# What Triton raises for a kernel that does not fit. An autotuner passes over such a config.
REFUSALS = (OutOfResources, PTXASError)

_TENSOR_MEMORY_COLUMNS = 512
_AMD_CAPABILITY = 80  # what compiles for sm_80, but for inline PTX, compiles for AMD
# How the functions of each vendor's maths library begin.
_LIBRARIES = {"nvidia": ("__nv_",), "amd": ("__ocml_", "__ockl_", "__triton_hip_")}


class Effort(enum.Enum):
    COMPILES = enum.auto()  # look only for what does not compile
    FITS = enum.auto()  # also for what may need too much memory
    ALWAYS = enum.auto()  # trust no bound


@dataclass(frozen=True)
class Obstacle:
    message: str
    advice: str
    # As Triton would raise it, unless it stops the compiler in some other way.
    refusal: Callable[[], Exception] | None = None


@functools.lru_cache(maxsize=4096)
def obstacle(kernel: Kernel, gpu: Gpu, effort: Effort) -> Obstacle | None:
    if too_many := _too_many_threads(kernel.num_warps, kernel, gpu):
        return too_many
    if foreign := _foreign_function(kernel, gpu):
        return foreign
    assembled = _may_not_compile(kernel)
    if not (
        assembled
        or effort is Effort.ALWAYS
        or (effort is Effort.FITS and _may_not_fit(kernel, gpu))
    ):
        return None
    binary = binary_of(kernel, assembled=assembled or effort is Effort.ALWAYS)
    if binary.error:
        return Obstacle(
            f"the kernel does not compile for the {gpu.name} ({gpu.arch})",
            binary.error,
            functools.partial(PTXASError, binary.error) if binary.from_ptxas else None,
        )
    for name, unit, needed, most in (
        ("shared memory", "bytes", binary.shared_bytes, gpu.shared_bytes_per_block),
        ("tensor memory", "columns", binary.tensor_memory_columns, _TENSOR_MEMORY_COLUMNS),
    ):
        if needed > most:
            return Obstacle(
                f"the kernel needs {needed} {unit} of {name}, and the {gpu.name} allows {most}",
                "use smaller blocks or a smaller num_stages",
                functools.partial(OutOfResources, needed, most, name),
            )
    most_warps = gpu.registers_per_sm // warp_registers(binary.registers or 1, gpu)
    if binary.warps > most_warps:
        return Obstacle(
            f"{binary.warps} warps of {binary.registers} registers a thread do not fit the "
            f"{gpu.name}, which has room for {most_warps}",
            "use fewer warps or a smaller maxnreg",
            functools.partial(OutOfResources, binary.warps, most_warps, "warps"),
        )
    return _too_many_threads(binary.warps, kernel, gpu)


def _too_many_threads(warps: int, kernel: Kernel, gpu: Gpu) -> Obstacle | None:
    threads, most = warps * gpu.warp_size, gpu.max_threads_per_block
    if threads <= most:
        return None
    return Obstacle(
        f"num_warps={kernel.num_warps} makes a block of {threads} threads, "
        f"and the {gpu.name} allows {most}",
        f"use at most num_warps={most // gpu.warp_size}"
        if warps == kernel.num_warps
        else "use fewer",
        functools.partial(OutOfResources, threads, most, "threads"),
    )


def _foreign_function(kernel: Kernel, gpu: Gpu) -> Obstacle | None:
    """AMD's linker leaves such a call unresolved, so a compile would not show it."""
    (theirs,) = (names for vendor, names in _LIBRARIES.items() if vendor != gpu.vendor)
    if symbol := next((each for each in kernel.demands.functions if each.startswith(theirs)), None):
        return Obstacle(
            f"the kernel calls `{symbol}`, which the {gpu.name}'s maths library lacks",
            "import libdevice from triton.language.extra, which gives each vendor's own",
        )
    return None


def _may_not_compile(kernel: Kernel) -> bool:
    demands, options = kernel.demands, kernel.options
    if kernel.target.is_amd:
        return demands.capability > _AMD_CAPABILITY or bool(demands.ptx)
    return (
        kernel.target.arch < demands.capability
        or kernel.attributes.num_ctas > 1
        or any(options.get(name) for name in ("maxnreg", "ptx_version", "ptx_options"))
        or not all(assembles(block, letters, kernel.target.arch) for block, letters in demands.ptx)
    )


def _may_not_fit(kernel: Kernel, gpu: Gpu) -> bool:
    has_tensor_memory = not kernel.target.is_amd and kernel.target.arch // 10 in (10, 11)
    if has_tensor_memory and kernel.demands.accumulator_columns > _TENSOR_MEMORY_COLUMNS:
        return True
    return kernel.demands.shared_bytes(kernel.num_stages) > gpu.shared_bytes_per_block


def is_expected(refusal: Exception) -> bool:
    """Whether a caller is inside `try ... except OutOfResources`, or `with raises(...)` of it."""
    name, frame = type(refusal).__name__, sys._getframe(1)
    while frame := frame.f_back:  # type: ignore[assignment]
        source = "".join(linecache.getlines(frame.f_code.co_filename))
        if name not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Try):
                named: list[ast.expr | None] = [handler.type for handler in node.handlers]
            elif isinstance(node, ast.With):
                named = [item.context_expr for item in node.items]
            else:
                continue
            inside = node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
            if inside and any(each and name in ast.unparse(each) for each in named):
                return True
    return False
