"""What keeps the host from launching: compiles, autotuning, and calls that wait for the GPU."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from tilewright.compat import hooks
from tilewright.compat.callers import caller
from tilewright.compat.probe.library import WAIT_SITE, SiteMarks, probe
from tilewright.compat.probe.places import launch_locator
from tilewright.compat.seam import Handler, Hook, Rank, handling
from tilewright.compat.torch.dynamo import never_traced
from tilewright.compat.triton.kernels import kernel_of_compiled
from tilewright.ir.location import Frame
from tilewright.launch import Kernel

_MAX_PAUSES, _MAX_COMPARED = 100_000, 64

Key = Mapping[str, str]  # for each argument or option, what Triton tells kernels apart by


@dataclass(eq=False)
class Pause:
    kind: Literal["compile", "autotune", "profiler"]
    start_ns: int  # on the probe's clock
    end_ns: int
    name: str = ""
    function: int = 0  # tells apart kernels of one name
    at: Frame | None = None
    key: Key | None = None
    earlier: Sequence[Key] = ()  # the latest keys that came before, in this profile or not
    kernel: Kernel | None = None  # that was compiled; of an autotuner's, the first
    configs: int = 0  # that were tried
    compiled: int = 0  # of those
    is_torchs: bool = False  # of torch.compile, whose work on the GPU is no part of the step


class _Tuning(threading.local):
    pause: Pause | None = None  # the latest on this thread
    in_trial: bool = False
    traced: Pause | None = None  # Dynamo's compile, while it lasts
    failed_guards: Sequence[str] = ()  # that its next compile is for


class HostLog:
    """None of its hooks is on the way of a launch that Triton has seen before."""

    def __init__(self, marks: SiteMarks) -> None:
        self.pauses: list[Pause] = []
        self._marks, self._tuning = marks, _Tuning()

    @contextlib.contextmanager
    def overhead(self) -> Iterator[None]:
        """The block is the profiler's own work, and no part of the step."""
        start_ns = time.time_ns()
        try:
            yield
        finally:
            self._add(Pause("profiler", start_ns, time.time_ns()))

    def following(self) -> contextlib.AbstractContextManager[None]:
        waits = (
            hooks.public(kind, "synchronize") for kind in (torch.cuda.Stream, torch.cuda.Event)
        )
        handlers: dict[Hook, Handler] = {
            hooks.JIT_COMPILE: self._compile,
            hooks.TUNER_PRUNE: self._begin_tuning,
            hooks.TUNER_TRIAL: self._trial,
            hooks.DYNAMO_REASONS: self._note_guards,
            hooks.DYNAMO_START: self._begin_tracing,
            hooks.DYNAMO_END: self._end_tracing,
            hooks.INDUCTOR_TRIALS: self._inductors_trials,
            **dict.fromkeys((hooks.SYNCHRONIZE, *waits), self._wait),
        }
        return handling(Rank.OBSERVE, handlers)

    def _add(self, pause: Pause) -> None:
        if len(self.pauses) < _MAX_PAUSES:
            self.pauses.append(pause)

    @never_traced
    def _wait(self, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        start_ns = time.time_ns()
        result = inner(*args, **kwargs)
        if not self._marks.site[0]:
            launch_locator()(0)
            with self._marks.marked(WAIT_SITE):
                probe().tw_note_wait(start_ns)
        return result

    def _compile(self, inner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuning = self._tuning.pause if self._tuning.in_trial else None
        if self._marks.site[0] and not tuning:
            with self.overhead():
                return inner(function, *args, **kwargs)
        start_ns = time.time_ns()
        compiled = inner(function, *args, **kwargs)
        pause = Pause(
            "compile", start_ns, time.time_ns(), function.__name__, id(function), caller()
        )
        # It may be a future, or None from a hook. The script goes on, whatever cannot be read.
        with contextlib.suppress(Exception), self.overhead():
            if "src" in vars(compiled):
                pause.kernel = kernel_of_compiled(compiled)
                pause.key = _key_of(pause.kernel)
                known = list(function.device_caches[args[2]][0].values())[-_MAX_COMPARED:]
                others = (each for each in known if each is not compiled and "src" in vars(each))
                pause.earlier = [_key_of(kernel_of_compiled(each)) for each in others]
        if tuning:
            tuning.compiled, tuning.kernel = tuning.compiled + 1, tuning.kernel or pause.kernel
        else:
            self._add(pause)
        return compiled

    def _begin_tuning(self, inner: Any, tuner: Any, /, kwargs: dict[str, Any]) -> Any:
        """An autotuner prunes its configs once for each key that is new to it."""
        now_ns, name = time.time_ns(), tuner.base_fn.__name__
        pause = self._tuning.pause = Pause("autotune", now_ns, now_ns, name, id(tuner), caller())
        with contextlib.suppress(Exception):  # a subclass may have keys of another form
            given = {k: v for k, v in (tuner.nargs | kwargs).items() if k in tuner.arg_names}
            key = {name: str(given[name]) for name in tuner.keys if name in given}
            key |= {f"{k}.dtype": str(v.dtype) for k, v in given.items() if hasattr(v, "dtype")}
            earlier = list(tuner.cache)[-_MAX_COMPARED:]
            pause.earlier = [dict(zip(key, map(str, each), strict=False)) for each in earlier]
            pause.key = key
        return inner(tuner, kwargs)

    def _trial(self, inner: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuning, pause = self._tuning, self._tuning.pause
        if tuning.in_trial or pause is None or pause.function != id(tuner):
            return inner(tuner, *args, **kwargs)
        if not pause.configs:
            self._add(pause)
        tuning.in_trial, pause.configs = True, pause.configs + 1
        try:
            return inner(tuner, *args, **kwargs)
        finally:
            tuning.in_trial, tuning.pause, pause.end_ns = False, pause, time.time_ns()

    def _note_guards(self, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tuning.failed_guards = reasons = inner(*args, **kwargs)
        return reasons

    def _begin_tracing(self, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        guards, self._tuning.failed_guards = self._tuning.failed_guards, ()
        # Recording a graph runs the step, which is no compile.
        if not any("CUDAGRAPH" in str(getattr(each, "callback_trigger", "")) for each in args):
            pause = Pause(
                "compile", time.time_ns(), 0, "torch.compile", at=caller(), is_torchs=True
            )
            if guards:  # each is of one earlier compile, whose number it begins with
                guard = guards[0].partition(": ")[2].split("  #")[0].partition("\n")[0].strip()
                pause.earlier, pause.key = [{guard: "holds"}], {guard: "fails"}
            self._tuning.traced = pause
        return inner(*args, **kwargs)

    def _end_tracing(self, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        pause, self._tuning.traced = self._tuning.traced, None
        if pause:
            pause.end_ns = time.time_ns()
            self._add(pause)
        return inner(*args, **kwargs)

    def _inductors_trials(self, inner: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        start_ns, configs = time.time_ns(), len(tuner.launchers)
        timings = inner(tuner, *args, **kwargs)
        if not self._tuning.traced:
            name = str(tuner.inductor_meta.get("kernel_name", "torch.compile"))
            pause = Pause("autotune", start_ns, time.time_ns(), name, id(tuner), caller())
            self._add(replace(pause, configs=configs, is_torchs=True))
        return timings


def _key_of(kernel: Kernel) -> Key:
    key = {}
    for each in kernel.signature:
        if each.is_constant:
            key[each.name] = str(getattr(each.constant, "__name__", each.constant))
        elif not each.is_descriptor_field:
            aligned = ", aligned" if each.is_memory else f", a multiple of {each.divisibility}"
            key[each.name] = each.kind + aligned * (each.divisibility > 1)
    return {name: str(value) for name, value in kernel.options.items()} | key
