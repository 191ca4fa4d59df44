"""Follows the capture and the replays of CUDA graphs."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewright.compat import hooks
from tilewright.compat.probe.library import SiteMarks, probe
from tilewright.compat.seam import Handler, Hook, Rank, handling
from tilewright.compat.virtual_gpu import native
from tilewright.profile.metrics import Key, Reading
from tilewright.profile.ring import Ring

_ATTRIBUTE = "_tilewright_capture"
_numbers = itertools.count(1)


class Lane:
    """Where work runs in order: in one graph, or outside any. It owns some words of the rings."""

    def __init__(self) -> None:
        self._borrowed: dict[tuple[Ring, int | None], tuple[torch.Tensor, torch.Tensor]] = {}

    def scratch(self, ring: Ring, stream: int) -> torch.Tensor:
        """Two counters that may run at the same time never share it."""
        return self._words(ring, stream)[0]

    def context(self, ring: Ring) -> torch.Tensor:
        """The word that tells a record the scope of its replay."""
        return ring.no_replay

    def _words(self, ring: Ring, stream: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        if (ring, stream) not in self._borrowed:
            self._borrowed[ring, stream] = ring.borrow(self)
        return self._borrowed[ring, stream]


class Capture(Lane):
    """What each replay of a graph repeats, besides the work that the GPU reports."""

    def __init__(self) -> None:
        super().__init__()
        self.number = next(_numbers)
        self.entries: collections.Counter[int] = collections.Counter()  # by scope
        self.readings: list[tuple[Key, Reading]] = []
        self._contexts: dict[Ring, torch.Tensor] = {}
        self._replayed_in: int | None = None
        self._replayed_on: Any = None  # a stream

    def context(self, ring: Ring) -> torch.Tensor:
        return self._contexts.setdefault(ring, self._words(ring, None)[1])

    def announce_replay(self, scope: int, marks: SiteMarks) -> None:
        if not self._contexts:
            return
        earlier, self._replayed_on = self._replayed_on, torch.cuda.current_stream()
        if scope != self._replayed_in:
            self._replayed_in = scope
            if earlier not in (None, self._replayed_on):  # that replay may yet read the words
                self._replayed_on.wait_stream(earlier)
            with marks.hidden():
                for word in self._contexts.values():
                    word.fill_(scope + 1)


class Graphs:
    def __init__(self, marks: SiteMarks, *, virtual: bool) -> None:
        self._marks, self._virtual = marks, virtual
        # By the thread that began each. Meanwhile, calls of the driver on any thread may spoil it.
        self.open: dict[int, Capture] = {}
        self._eager = Lane()
        self.replays: collections.Counter[tuple[Capture, int]] = collections.Counter()
        self.unseen_replays = 0  # of graphs that were captured before any profile

    def capture(self) -> Capture | None:
        """The capture that this thread's work goes into. Backward runs on another thread."""
        if not self.open or not torch.cuda.is_current_stream_capturing():
            return None
        return self.open.get(threading.get_ident()) or next(iter(self.open.values()), None)

    def lane(self) -> Lane:
        return self.capture() or self._eager

    @contextlib.contextmanager
    def following(
        self, before_capture: Callable[[], object], new_visit: Callable[[int], int]
    ) -> Iterator[None]:
        library = probe()

        def capture_begin(begin: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
            before_capture()
            with self._marks.hidden():  # torch fills in the state of its generators
                begin(graph, *args, **kwargs)
            capture = self.open[threading.get_ident()] = Capture()
            setattr(graph, _ATTRIBUTE, capture)
            if self._virtual:
                library.tw_simulate_capture(capture.number, native.shim().tw_is_capturing)

        def capture_end(end: Any, graph: Any) -> None:
            self.open.pop(threading.get_ident(), None)
            library.tw_simulate_capture(0, None)
            end(graph)

        def replay_in_scope(replay: Any, graph: Any) -> None:
            place, capture = library.tw_scope(), getattr(graph, _ATTRIBUTE, None)
            if capture:
                capture.announce_replay(place & 0xFFFFFFFF, self._marks)
            library.tw_set_scope(new_visit(place))
            try:
                with self._marks.hidden() if self._virtual else contextlib.nullcontext():
                    replay(graph)
                if capture and self._virtual:
                    library.tw_simulate_replay(capture.number)
            finally:
                library.tw_set_scope(place)
            if capture is None:
                self.unseen_replays += 1
            elif capture.entries or capture.readings:
                self.replays[capture, place & 0xFFFFFFFF] += 1

        handlers: dict[Hook, Handler] = {
            hooks.GRAPH_BEGIN: capture_begin,
            hooks.GRAPH_END: capture_end,
            hooks.GRAPH_REPLAY: replay_in_scope,
        }
        with handling(Rank.OBSERVE, handlers):
            yield
