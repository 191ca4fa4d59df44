"""Starts and stops CUPTI, which serves one profiler at a time."""

import contextlib
import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

import torch
import triton

from tilewright.compat import hooks
from tilewright.compat.callers import caller
from tilewright.compat.probe.library import probe
from tilewright.compat.seam import Rank, handling
from tilewright.support.errors import SetupError, UsageError
from tilewright.support.native import memory_maps
from tilewright.support.patching import environment

_ALREADY_SUBSCRIBED = 39

_in_use = ""  # the path of the copy of CUPTI that the last profile used


def rival() -> str | None:
    """The other profiler that is active, if there is one."""
    proton = sys.modules.get("triton.profiler.flags")
    if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
        return "torch.profiler"
    if proton and proton.flags.profiling_on:
        return "Proton"
    injected = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")
    return "Nsight or another CUDA tool" if any(map(os.environ.get, injected)) else None


@contextlib.contextmanager
def keeping_rivals_out() -> Iterator[None]:
    """Another profiler would take CUPTI's records, and both would be silently incomplete."""
    if name := rival():
        raise UsageError(
            f"{caller()}: another profiler is active ({name}), and a GPU serves one at a time: "
            "stop it before profiling with tilewright"
        )

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise UsageError(
                f"{caller()}: {name} cannot start while another profiler is active (tilewright's), "
                "since a GPU serves one at a time"
            )

        return refuse

    rivals = {hooks.KINETO_START: refusal("torch.profiler"), hooks.PROTON_START: refusal("Proton")}
    with handling(Rank.OBSERVE, rivals):
        yield


@contextlib.contextmanager
def timing() -> Iterator[None]:
    """The probe records all work that the GPUs of this process finish in the block."""
    global _in_use
    library, status = _start()
    if status == _ALREADY_SUBSCRIBED:
        _detach()
        library, status = _start()
    if status == _ALREADY_SUBSCRIBED:
        raise UsageError(f"{caller()}: another profiler is active, and a GPU serves one at a time")
    if status:
        text = ctypes.c_char_p(b"it is older than CUDA 12")
        if status > 0:
            library.cuptiGetResultString(status, ctypes.byref(text))
        raise SetupError(
            f"CUPTI cannot time this GPU ({(text.value or b'').decode()}). With a target, such as "
            "`--target h100`, times are predicted instead"
        )
    try:
        yield
    finally:
        probe().tw_stop_timing()
        _in_use = _path_of(library)
        if _in_use != _loaded_copies()[0]:  # as Proton does, which lets torch.profiler start
            library.cuptiFinalize()
        _share_with_proton()


def _start() -> tuple[ctypes.CDLL, int]:
    """The driver serves one copy of CUPTI. Proton's comes first, since it cannot take another."""
    own = _library()
    for library in (*map(ctypes.CDLL, _loaded_copies()[1:]), own):
        if (status := probe().tw_start_timing(library._handle)) != _ALREADY_SUBSCRIBED:
            break
    return library, status


def _path_of(library: ctypes.CDLL) -> str:
    return next(path for path in _loaded_copies() if ctypes.CDLL(path)._handle == library._handle)


@functools.cache
def _share_with_proton() -> None:
    """Left to itself, it would load a second copy."""

    def start(inner: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with tempfile.TemporaryDirectory() as folder, environment("TRITON_CUPTI_LIB_PATH", folder):
            Path(folder, "libcupti.so").symlink_to(_in_use)
            return inner(*args, **kwargs)

    hooks.PROTON_START.add(Rank.EXECUTE, start)


def _detach() -> None:
    """A profiler that has stopped never lets go by itself. Users of cupti-python decide when to."""
    for path in () if "cupti" in sys.modules else _loaded_copies():
        ctypes.CDLL(path).cuptiFinalize()


def devices_in_use() -> list[int]:
    """Touching any other would give this process a context on it."""
    if not torch.cuda.is_initialized():
        return []
    return [d for d in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(d)]


def _loaded_copies() -> list[str]:
    paths = {each.path for each in memory_maps() if "/libcupti" in each.path}
    return sorted(paths, key=lambda path: "/triton/" in path)


def _library() -> ctypes.CDLL:
    """Torch's copy if it has one, which matches its CUDA."""
    if torch.version.hip:
        raise SetupError(
            "only NVIDIA GPUs can be timed. With a target, such as `--target h100`, the script "
            "runs on the CPU and times are predicted"
        )
    major = str(torch.version.cuda).partition(".")[0]
    bundled = Path(triton.__file__).parent / "backends/nvidia/lib/cupti/libcupti.so"
    for name in (*_loaded_copies(), f"libcupti.so.{major}", str(bundled)):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise SetupError("timing needs libcupti, which was not found: pip install nvidia-cuda-cupti")
