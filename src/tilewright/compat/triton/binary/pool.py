"""Full compiles, cached on disk and made in parallel by processes that start when first needed."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool

from triton._C.libtriton import get_cache_invalidating_env_vars

from tilewright.compat.triton.binary.facts import Binary, Request
from tilewright.compat.triton.source_key import triton_identity
from tilewright.launch import Kernel
from tilewright.support.errors import UnsupportedError
from tilewright.support.formats import read_as
from tilewright.support.memo import Memo
from tilewright.support.shutdown import at_shutdown

MAX_SECONDS = 600
_MAX_WORKERS = 8
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from tilewright.compat.triton.binary.worker import main; main()"
)
# The line of a long log that says what is wrong: from ptxas, LLVM, MLIR or an assertion.
_COMPLAINT = re.compile(
    r"(?:(?:; error|fatal) +: |LLVM ERROR: |\S: error: |(?=Assertion .+ failed))(.+)"
)


class _Local(threading.local):
    upcoming: Callable[[], Iterable[Kernel]] | None = None


_memo = Memo("binary", "compat/triton/**/*.py", "ir/**/*.py")
_local = _Local()
_lock = threading.Lock()
_pending: dict[Request, AsyncResult[Binary]] = {}
_idle: list["_Worker"] = []


@functools.lru_cache(maxsize=4096)
def binary_of(kernel: Kernel, *, assembled: bool = False, listed: bool = False) -> Binary:
    answer = _ask(kernel, assembled, listed)
    if isinstance(answer, Binary):
        return answer
    for other in _local.upcoming() if _local.upcoming else ():
        _ask(other, assembled, listed)
    return answer.get()


@contextlib.contextmanager
def expecting(upcoming: Callable[[], Iterable[Kernel]]) -> Iterator[None]:
    """If a kernel has to be compiled in the block, these are compiled beside it."""
    outer, _local.upcoming = _local.upcoming, upcoming
    try:
        yield
    finally:
        _local.upcoming = outer


def _ask(kernel: Kernel, assembled: bool, listed: bool) -> Binary | AsyncResult[Binary]:
    options = json.dumps(kernel.options, default=str)
    request = Request(kernel.ttir, options, json.dumps(kernel.target), assembled, listed)
    whole = dataclasses.replace(request, assembled=True)
    for known in dict.fromkeys((request, whole, dataclasses.replace(whole, listed=True))):
        if stored := _memo.find(_key(known)):
            return _decoded(stored)
    with _lock:
        if request not in _pending:
            _pending[request] = _threads().apply_async(_compile, (kernel.name, request))
        return _pending[request]


def _key(request: Request) -> object:
    return triton_identity(), sorted(get_cache_invalidating_env_vars().items()), request


def _encoded(binary: Binary) -> bytes:
    return json.dumps(dataclasses.asdict(binary)).encode()


def _decoded(text: bytes | str) -> Binary:
    return read_as(Binary, json.loads(text), "a compile")


@functools.cache
def _threads() -> ThreadPool:
    """Each waits on one process. They are daemons, so a compile never holds up an exit."""
    pool = ThreadPool(min(len(os.sched_getaffinity(0)), _MAX_WORKERS))
    at_shutdown(pool.terminate)
    return pool


def _after_fork() -> None:
    _threads.cache_clear()
    _pending.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_after_fork)


def _compile(kernel_name: str, request: Request) -> Binary:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    try:
        return _decoded(
            _memo(_key(request), lambda: _encoded(worker.compile(kernel_name, request)))
        )
    finally:
        _pending.pop(request, None)
        if worker.process.poll() is None:
            _idle.append(worker)


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        at_shutdown(self._stop, os.getpid())

    def compile(self, kernel_name: str, request: Request) -> Binary:
        process = self.process
        assert process.stdin
        assert process.stdout
        self._log.truncate(0)
        with contextlib.suppress(BrokenPipeError):  # the missing answer says so
            print(json.dumps(vars(request)), file=process.stdin, flush=True)
        if not select.select([process.stdout], [], [], MAX_SECONDS)[0]:
            self._stop(os.getpid())
            raise UnsupportedError(
                f"cannot check `{kernel_name}`: Triton needs over {MAX_SECONDS} s to compile it"
            )
        answer = process.stdout.readline()
        self._log.seek(0)
        log = self._log.read()
        if answer:
            binary = _decoded(answer)
        elif -process.wait() in (signal.SIGABRT, signal.SIGSEGV) or "LLVM ERROR" in log:
            binary = Binary(error="the compiler crashes")
        else:
            last = log.strip().rpartition("\n")[2] or f"exit code {process.returncode}"
            raise UnsupportedError(f"cannot check `{kernel_name}`: compiling it failed ({last})")
        if binary.error and (complaint := _COMPLAINT.search(f"{log}\n{binary.error}")):
            return dataclasses.replace(binary, error=complaint[1])
        return binary

    def _stop(self, owner: int) -> None:
        if owner == os.getpid():
            self.process.kill()
            with contextlib.suppress(BrokenPipeError), self.process, self._log:
                pass
