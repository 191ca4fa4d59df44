"""Puts a function of the caller's around every Triton launch, whoever makes it."""

import contextlib
import copy
import functools
import gc
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from tilewright.compat import hooks, virtual_gpu
from tilewright.compat.fast.relaunch import has_hooks, only_passes_on
from tilewright.compat.probe.library import HIDDEN_SITE, SiteMarks, probe
from tilewright.compat.probe.places import launch_locator
from tilewright.compat.seam import Handler, Hook, Rank, handling
from tilewright.compat.triton.compiled import CapturedLauncher
from tilewright.compat.triton.kernels import is_triton_language, kernel_of_compiled
from tilewright.launch import Kernel
from tilewright.support.errors import UnsupportedError

# A launcher takes the grid, the stream, five things of Triton's, and then the kernel's arguments.
STREAM = 3
# Between a `Run` and the user's code: itself, two frames of its hook, and the launcher's caller.
LAUNCH_FRAMES = 4
_METADATA, _HOOKS, FIRST_VALUE, _FIRST_STATIC_VALUE = 6, (7, 8), 9, 4

_numbers = itertools.count()
_kernels = weakref.WeakSet[Any]()  # kept between blocks, since a search for one takes long
_open: dict[str, weakref.WeakSet[Any]] = {}  # for each `wrapping`, the launchers that it has met

Arguments = Sequence[Any]  # a launcher's
Run = Callable[[Arguments], None]


@dataclass(frozen=True)
class Observed:
    """One compiled kernel, as one launcher calls it."""

    launcher: Any
    call: Callable[..., None]  # as its caller would have
    find: Callable[[], Any]  # gives the CompiledKernel
    is_static: bool = False  # Inductor's own launcher takes only the parameters of the TTIR

    @functools.cached_property
    def compiled(self) -> Any:
        return self.find()

    @property
    def name(self) -> str:
        return str(self.compiled.name)

    @property
    def kernel(self) -> Kernel:
        if not is_triton_language(self.compiled.src):
            raise UnsupportedError("it is written in Gluon")
        return kernel_of_compiled(self.compiled)

    @property
    def loaded(self) -> tuple[int, int, int] | None:
        """As the driver has them: a thread's registers and local bytes, and the shared bytes."""
        compiled = self.compiled
        if not getattr(compiled, "module", None):
            return None
        return compiled.n_regs, 4 * compiled.n_spills, compiled.metadata.shared

    @property
    def has_plain_launch(self) -> bool:
        """Whether its launcher does no more than cuLaunchKernel, and no other block is open."""
        launcher = self.launcher
        return (
            len(_open) == 1
            and only_passes_on(launcher)
            and not (launcher.launch_cooperative_grid or launcher.launch_pdl)
            and launcher.num_ctas == 1
        )

    def expressions(self) -> list[str]:
        """The value of each of the kernel's parameters, in terms of a launcher's arguments, `a`."""
        found = []
        for at, parameter in enumerate(self.kernel.parameters, _FIRST_STATIC_VALUE):
            place, *steps = parameter.path + ("base",) * parameter.is_descriptor
            rest = "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in steps)
            found.append(f"a[{at}]" if self.is_static else f"a[{FIRST_VALUE + int(place)}]{rest}")
        return found

    def descriptor_flags(self) -> list[str]:
        """Likewise, whether each descriptor pads with NaN, and whether it rounds to TF32."""
        pairs = zip(self.kernel.parameters, self.expressions(), strict=True)
        owners = [text.removesuffix(".base") for each, text in pairs if each.is_descriptor]
        return [f"({a}.padding == 'nan', getattr({a}, 'round_f32_to_tf32', False))" for a in owners]

    def shortcut(self, count: int) -> Run:
        """Makes a launch from a tuple of this many arguments.

        Unless a kernel needs scratch memory, Triton's launcher only reorders its arguments for a
        function in C, which calls two hooks that are usually empty. Leaving out both saves about
        the time that observing a launch takes.
        """
        if len(_open) > 1 or not only_passes_on(launcher := self.launcher):
            return lambda arguments: self.call(*arguments)
        given, passed, spy = tuple(object() for _ in range(count)), list[Any](), copy.copy(launcher)
        spy.launch = lambda *arguments: passed.extend(arguments)
        _CALLS[CudaLauncher](spy, *given)
        texts = {id(each): f"a[{at}]" for at, each in enumerate(given)}
        for hook in (id(given[at]) for at in _HOOKS):
            texts[hook] = "{0} if getattr({0}, 'calls', True) else None".format(texts[hook])
        for at, each in enumerate(passed):
            is_rest = type(each) is tuple and each == given[FIRST_VALUE:]
            texts.setdefault(id(each), f"a[{FIRST_VALUE}:]" if is_rest else f"passed[{at}]")
        call = f"lambda a: launch({', '.join(texts[id(each)] for each in passed)})"
        return eval(call, {"launch": launcher.launch, "passed": passed})

    def metadata_hook(self) -> Callable[[Sequence[Any]], Any] | None:
        """Calls the kernel's `launch_metadata` for a launcher's arguments, if it has one."""
        function = None if self.is_static else getattr(self.compiled.src, "fn", None)
        hook, metadata = getattr(function, "launch_metadata", None), self.compiled.metadata
        if function is None or hook is None:
            return None

        def call(arguments: Sequence[Any]) -> Any:
            prepared = getattr(arguments[_METADATA], "extras", None)
            if prepared:  # Triton has the grid as the user gave it
                return hook(*prepared[0][1])
            values = dict(zip(function.arg_names, arguments[FIRST_VALUE:], strict=False))
            return hook(tuple(arguments[:STREAM]), metadata, values)

        return call


def getter(expressions: Sequence[str]) -> Callable[[Arguments], Any]:
    """Compiled, since this runs at every launch. The text is made of indices and nothing else."""
    return eval(f"lambda a: ({''.join(f'{each},' for each in expressions)})", {})


def launch_directly(compiled: Any, programs: int, stream: int, *values: object) -> None:
    """Without Triton's hooks, and without being observed."""
    launcher, handles = compiled.run, (compiled.function, compiled.packed_metadata)
    _CALLS[type(launcher)](launcher, programs, 1, 1, stream, *handles, None, None, None, *values)


def direct_launcher(compiled: Any, count: int) -> tuple[Run, tuple[object, ...]]:
    """Like `launch_directly`, but quicker for many launches that have this many values.

    The function takes a tuple: the grid, the stream, the items that come with it, and the values.
    """
    launcher = compiled.run
    call = functools.partial(_CALLS[type(launcher)], launcher)
    run = Observed(launcher, call, lambda: compiled).shortcut(FIRST_VALUE + count)
    return run, (compiled.function, compiled.packed_metadata, None, None, None)


_CALLS = {kind: inspect.unwrap(kind.__call__) for kind in (CudaLauncher, CapturedLauncher)}
_DESCRIBE = CompiledKernel.launch_metadata


@contextlib.contextmanager
def wrapping(wrap: Callable[[Observed], Run]) -> Iterator[None]:
    """`wrap` is called at a kernel's first launch. What it returns is called for each launch.

    Blocks may overlap. `wrap` is then called again, since a shortcut would pass the others by.
    """
    wrapped = weakref.WeakSet[Any]()
    name = f"_tilewright_wrapper_{next(_numbers)}"

    def observe(inner: Any, launcher: Any, *arguments: Any) -> None:
        if (run := launcher.__dict__.get(name)) is None:
            call, find = functools.partial(inner, launcher), lambda: _owner_of(launcher)
            run = launcher.__dict__.setdefault(name, wrap(Observed(launcher, call, find)))
            wrapped.add(launcher)
        run(arguments)

    def note_kernel(inner: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        inner(kernel, *args, **kwargs)
        _kernels.add(kernel)

    def start_afresh() -> None:
        for block, launchers in list(_open.items()):
            for launcher in list(launchers):
                vars(launcher).pop(block, None)
                if hasattr(launcher, "is_taken"):
                    launcher.__class__ = CudaLauncher  # `routine` had taken it over

    with contextlib.ExitStack() as restores:
        _open[name] = wrapped
        restores.callback(_open.pop, name)
        restores.callback(start_afresh)
        handlers: dict[Hook, Handler] = {
            hooks.CAPTURED_LAUNCH if virtual_gpu.installed() else hooks.GPU_LAUNCH: observe,
            hooks.KERNEL_INIT: note_kernel,
            hooks.INDUCTOR_RUN: _wrapping_static_launchers(wrap, restores),
        }
        with (
            handling(Rank.OBSERVE, handlers),
            hooks.KERNEL_METADATA.set_to(_describe_only_for_hooks),
        ):
            start_afresh()
            yield


@contextlib.contextmanager
def marking_trials(site: int) -> Iterator[None]:
    """The probe attributes the work of an autotuner's trials to this site."""
    marks = SiteMarks()

    def mark(inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch_locator()(0)
        with marks.marked(marks.site[0] or site):
            return inner(*args, **kwargs)

    trials = hooks.TUNER_TRIAL, hooks.INDUCTOR_TRIAL, hooks.INDUCTOR_TRIALS
    with handling(Rank.OBSERVE, dict.fromkeys(trials, mark)):
        yield


def _describe_only_for_hooks(kernel: Any, *arguments: Any) -> Any:
    """Triton describes each launch for its hooks, even if there are none. That time is saved."""
    has_own = getattr(getattr(kernel.src, "fn", None), "launch_metadata", None)
    return _DESCRIBE(kernel, *arguments) if has_own or has_hooks() else None


def _owner_of(launcher: Any) -> Any:
    """Triton's launcher does not know its kernel."""
    if isinstance(launcher, CapturedLauncher):
        return launcher.compiled
    for attempt in range(2):
        if attempt:  # it was compiled before now
            _kernels.update(each for each in gc.get_objects() if type(each) is CompiledKernel)
        for kernel in list(_kernels):
            if getattr(kernel, "_run", None) is launcher:
                return kernel
    raise UnsupportedError("its source cannot be found")


def simulated(observed: Observed) -> Observed:
    """With no GPU to report the launches to the probe, they report themselves."""
    launch, marks = observed.call, SiteMarks()

    def run(*arguments: Any) -> None:
        launch(*arguments)
        if min(arguments[:STREAM]) > 0 and marks.site[0] != HIDDEN_SITE:
            probe().tw_simulate_launch()

    return replace(observed, call=run)


def _wrapping_static_launchers(
    wrap: Callable[[Observed], Run], restores: contextlib.ExitStack
) -> Handler:
    """Most kernels of torch.compile go to the driver without passing through Triton."""
    seen, adopted = weakref.WeakKeyDictionary[Any, Any](), weakref.WeakSet[Any]()

    def compile_again(tuner: Any, config: Any) -> Any:
        if tuner.fn.fn is None:  # it came from a cache, or from a worker process
            tuner.fn = tuner._reload_kernel().fn
        never = staticmethod(lambda *args, **kwargs: None)
        with hooks.INDUCTOR_STATIC.set_to(never):
            return tuner._precompile_config(config).kernel

    def adopt(tuner: Any) -> None:
        if not tuner.launchers and not tuner.triton_interpret:
            tuner.precompile()
        seen[tuner] = tuner.launchers
        for launcher in tuner.launchers:
            names = getattr(launcher, "__globals__", {})
            if getattr(launcher, "_is_static", False) and launcher not in adopted:
                adopted.add(launcher)
                find = functools.partial(compile_again, tuner, launcher.config)
                restores.callback(names.__setitem__, "runner", names["runner"])
                run = wrap(Observed(None, names["runner"], find, is_static=True))
                names["runner"] = lambda *arguments, run=run: run(arguments)
        if hasattr(tuner, "_cached_launcher"):  # a copy that would pass the wrapper by
            tuner._cached_launcher = None
            restores.callback(setattr, tuner, "_cached_launcher", None)

    def run_adopted(inner: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if seen.get(tuner) is not tuner.launchers:
            adopt(tuner)
        return inner(tuner, *args, **kwargs)

    return run_adopted
