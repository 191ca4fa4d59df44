"""Takes Triton's compiles and launches away from the GPU, for as long as any scope is open."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from tilewright.capture import autotune, inductor, launcher, restriding, timing
from tilewright.capture.driver import ScopeDriver
from tilewright.capture.scope import current_scope, refuse
from tilewright.compat import hooks, virtual_gpu
from tilewright.compat.seam import Handler, Hook, Rank, handling, instead, setting
from tilewright.compat.torch.inductor import forgetting_compiled_code
from tilewright.compat.triton.driver import warm_up
from tilewright.compat.triton.kernels import target_of
from tilewright.hardware import Gpu
from tilewright.support.patching import environment
from tilewright.support.shutdown import at_shutdown

_for_good: list[contextlib.ExitStack] = []


@contextlib.contextmanager
def installed(gpu: Gpu) -> Iterator[None]:
    """Routes launches to the current scope."""
    always_off = property(lambda knobs: False, lambda knobs, value: None, lambda knobs: None)
    handlers: dict[Hook, Handler] = {
        hooks.COMPILE: instead(launcher.compile_kernel),
        hooks.KERNEL_LAUNCHER: launcher.launcher_of,
        hooks.KERNEL_LOAD: instead(lambda kernel: None),
        hooks.AS_STRIDED: restriding.as_strided,
        hooks.INTERPRETED_RUN: _refuse_interpreted,
        hooks.UNWRAP_DTENSORS: _unwrap_dtensors,
    }
    with contextlib.ExitStack() as stack:
        # The script may turn the interpreter on by itself, through the environment or the knob.
        stack.enter_context(environment("TRITON_INTERPRET", None))
        stack.enter_context(hooks.INTERPRET_KNOB.set_to(always_off))
        warm_up(target_of(gpu))
        if not virtual_gpu.installed():
            stack.enter_context(_without_a_driver(gpu))
            stack.enter_context(forgetting_compiled_code())
        elif not _for_good:
            # The virtual GPU cannot be removed, and a real one would crash on its addresses.
            _for_good.append(kept := contextlib.ExitStack())
            kept.enter_context(_without_a_driver(gpu))
            at_shutdown(kept.close)  # while the patched modules still exist
        stack.enter_context(handling(Rank.EXECUTE, handlers))
        stack.enter_context(hooks.JIT_CACHES.set_to(_KernelCaches()))
        stack.enter_context(autotune.trials_instead_of_timing())
        stack.enter_context(timing.benchmarks_run_once())
        yield


@contextlib.contextmanager
def backward_on_this_thread() -> Iterator[None]:
    """Ctrl-C reaches only the main thread, so backward must not move to autograd's workers."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@contextlib.contextmanager
def _without_a_driver(gpu: Gpu) -> Iterator[None]:
    """Triton's driver and Inductor's launchers would reach the real GPU."""
    drivers = dict.fromkeys((hooks.CHOSEN_DRIVER, hooks.DEFAULT_DRIVER), ScopeDriver(gpu))
    with setting(drivers), inductor.through_triton():
        yield


class _KernelCaches:
    """Stands in for `JITFunction.device_caches`, so that ours and a real GPU's never mix."""

    def __get__(self, function: Any, owner: type | None = None) -> Any:
        if function is None:
            return self
        scope = current_scope()
        caches = vars(function).setdefault("_tilewright_caches", {})
        key = scope.gpu.arch, scope.shared_memory
        if key not in caches:
            caches[key] = type(vars(function)["device_caches"])(function.create_binder)
        return caches[key]

    def __set__(self, function: Any, caches: object) -> None:
        vars(function).update(device_caches=caches, _tilewright_caches={})


def _unwrap_dtensors(inner: Any, *pair: object) -> object:
    """`assert_close` imports `DTensor` to look for one, which takes longer than most checks."""
    return inner(*pair) if "torch.distributed.tensor" in sys.modules else pair


def _refuse_interpreted(inner: object, function: Any, *args: object, **kwargs: object) -> NoReturn:
    refuse(
        f"kernel `{function.fn.__name__}` was defined under TRITON_INTERPRET=1, so it would "
        "run in Triton's interpreter, which checks nothing: unset TRITON_INTERPRET"
    )
