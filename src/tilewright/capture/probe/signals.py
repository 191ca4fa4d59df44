"""Runs some last Python code when a signal is about to end the process."""

import os
import threading
from collections.abc import Callable

from tilewright.capture.probe.library import probe


def before_dying(last_words: Callable[[int], object]) -> None:
    """Calls `last_words` on a thread of its own, with the number of a crash's signal or SIGTERM.

    The process then dies of that signal. A handler that the script installs takes precedence.
    """
    reader, writer = os.pipe()

    def wait() -> None:
        number = os.read(reader, 1)[0]
        try:
            last_words(number)
        finally:
            probe().tw_die_of(number)

    threading.Thread(target=wait, name="tilewright-signals", daemon=True).start()
    probe().tw_guard_against_signals(writer)
