"""Keeps a command's report safe from what the script does to the process."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, TextIO

from tilewright.capture.patching import replaced

_GRACE_S = 0.4  # for the script's own `finally` blocks after Ctrl-C
_exit = os._exit


def exit_now(code: int) -> NoReturn:
    """Ends the process without waiting for the script's threads."""
    flush_streams()
    _exit(code)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script closed it
            stream.flush()  # type: ignore[union-attr]


@contextlib.contextmanager
def own_streams(*, takes_stdout: bool) -> Iterator[tuple[TextIO | None, TextIO]]:
    """Copies of stdout and stderr that the script can neither redirect nor close.

    If the command `takes_stdout`, all other output, even of C code and of children, goes to
    stderr from now on. Otherwise there is no copy of stdout.
    """
    with contextlib.ExitStack() as streams:
        stdout, stderr = None, streams.enter_context(_copy(2))
        if takes_stdout:
            flush_streams()
            stdout = streams.enter_context(_copy(1))
            os.dup2(2, 1)
        yield stdout, stderr


def _copy(descriptor: int) -> TextIO:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")


@contextlib.contextmanager
def on_interrupt(stop: Callable[[], object]) -> Iterator[None]:
    """Calls `stop` soon after Ctrl-C, even if the script catches it or is deep in native code."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        with os.fdopen(reader, "rb", buffering=0) as signals:
            while number := signals.read(1):
                if number[0] == signal.SIGINT:
                    time.sleep(_GRACE_S)
                    stop()

    threading.Thread(target=watch, name="tilewright-interrupt", daemon=True).start()
    before = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(writer)


@contextlib.contextmanager
def on_abrupt_exit(finish: Callable[[int], int]) -> Iterator[None]:
    """Lets `finish` report, and choose the exit code, when the script calls `os._exit`."""
    pid = os.getpid()

    def exit_after_report(status: int) -> NoReturn:
        if os.getpid() == pid:
            exit_now(finish(status))
        _exit(status)

    with replaced(os, "_exit", exit_after_report):
        yield
