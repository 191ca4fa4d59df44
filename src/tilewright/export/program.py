"""Captures a function for each GPU of a target."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from tilewright.capture.symbolic import conversions, hooks
from tilewright.capture.symbolic.constants import Captured, Constants
from tilewright.capture.symbolic.paths import explore
from tilewright.capture.symbolic.program import Path
from tilewright.capture.symbolic.recorder import Rerun, Setting
from tilewright.export.inputs import Inputs
from tilewright.export.results import Form, Results
from tilewright.export.targets import Target, local_gpu


@dataclass(frozen=True)
class Program:
    target: Target
    inputs: Inputs
    results: Results
    paths: tuple[list[Path], ...]  # for each GPU, with the example's first
    constants: list[Captured]

    @property
    def forms(self) -> list[Form]:
        return self.results.forms or []

    @property
    def working_paths(self) -> list[Path]:
        return [path for paths in self.paths for path in paths if path.error is None]


@dataclass(frozen=True)
class _Subject:
    function: Callable[..., Any]
    inputs: Inputs
    results: Results

    def call(self) -> Any:
        args, kwargs = self.inputs.arguments(self.inputs.stand_ins())
        return self.function(*args, **kwargs)

    def settle(self, returned: Any) -> Any:
        return self.results.settle(returned)


def capture(function: Callable[..., Any], inputs: Inputs, target: Target) -> Program:
    subject, constants = _Subject(function, inputs, Results()), Constants()
    on_gpu = target.kind != "cpu"
    own = local_gpu() if on_gpu else None
    redirected: set[str] = set()
    wanted: list[str] = []

    def on_need(code: CodeType) -> None:
        if code.co_filename not in redirected and conversions.can_help(code):
            redirected.add(code.co_filename)
            wanted.append(code.co_filename)
            raise Rerun

    settings = [
        Setting(gpu, constants, on_gpu, own is not None and own.arch == gpu.arch, on_need)
        for gpu in target.gpus
    ]
    with hooks.installed(target.gpus[0]), contextlib.ExitStack() as stack:
        while True:  # each rerun redirects another file, or widens the form of a result
            with contextlib.suppress(Rerun):
                paths = tuple(explore(subject, inputs.example, setting) for setting in settings)
                return Program(target, inputs, subject.results, paths, constants.all())
            while wanted:
                stack.enter_context(conversions.redirected(wanted.pop()))
