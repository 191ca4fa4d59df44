"""Runs a script so that a command can report on it, however it ends."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tilewright.cli import process, script
from tilewright.cli.exit_code import ExitCode
from tilewright.errors import TilewrightError


@dataclass(frozen=True)
class Ending:
    failure: BaseException | None
    in_child: bool  # the script forked, and this is its child, which must not report

    @property
    def status(self) -> int:
        """What Python itself would exit with."""
        code = self.failure.code if isinstance(self.failure, SystemExit) else None
        return code if isinstance(code, int) else int(self.failure is not None)


def supervise(
    program: script.Script,
    *,
    show: Callable[[BaseException], None],
    on_exit: Callable[[bool], int],
    on_interrupt: Callable[[], int],
    within: contextlib.AbstractContextManager[object] | None = None,
) -> Ending:
    """`show` gets the script's failure, unless the script's own `sys.excepthook` deals with it.

    After `os._exit` or Ctrl-C this does not return: `on_exit`, which is told whether the script
    failed, or `on_interrupt` reports and gives the exit code. Either may be called on any thread.
    """
    pid = os.getpid()
    failure: BaseException | None = None

    def stop() -> NoReturn:
        process.exit_now(on_interrupt() if os.getpid() == pid else ExitCode.INTERRUPTED)

    def exit_code(status: int) -> int:
        return on_exit(status != 0 or failure is not None)  # a hook may exit with any status

    with process.on_interrupt(stop), within or contextlib.nullcontext():
        try:
            with process.on_abrupt_exit(exit_code):
                hook = sys.excepthook
                shown = failure = script.run_script(program)
                is_hooked = sys.excepthook is not hook
                if is_hooked and not isinstance(shown, SystemExit | TilewrightError | None):
                    shown = script.call_excepthook(shown)
                process.flush_streams()
                if shown is not None:
                    show(shown)
                script.wait_for_leftovers()
        except KeyboardInterrupt:
            stop()
    return Ending(failure, in_child=os.getpid() != pid)
