"""Gives each measurement a process of its own, since profilers leave state behind in one."""

import argparse
import json
import multiprocessing
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

TIMEOUT_S = 900

# They are forked from one that has done the slow imports, and has not touched the GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "triton", "tilewright.profile.session"])


def run_here(flags: argparse.Namespace, name: str, *arguments: str) -> Any:
    from benchmarks.profiler import explanations, measurements

    module = measurements if hasattr(measurements, name) else explanations
    return json.loads(json.dumps(getattr(module, name)(flags, *arguments)))


def _run_with_limit(flags: argparse.Namespace, *words: str) -> Any:
    limit = threading.Timer(TIMEOUT_S, os._exit, [1])
    limit.daemon = True
    limit.start()
    return run_here(flags, *words)


def measure(flags: argparse.Namespace, *words: str) -> Any:
    with ProcessPoolExecutor(1, _context) as process:
        return process.submit(_run_with_limit, flags, *words).result()


def side_by_side(flags: argparse.Namespace, jobs: Iterable[tuple[str, ...]]) -> list[Any]:
    """For work that is not timed."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda words: measure(flags, *words), jobs))


def predictions(flags: argparse.Namespace, jobs: list[tuple[str, ...]]) -> list[Any]:
    """They need no GPU, so those that `--predictions` has from another machine are kept."""
    path = flags.predictions
    known = json.loads(path.read_bytes()) if path and path.exists() else {}
    keys = {" ".join((flags.target, flags.size, *words)): words for words in jobs}
    missing = {key: words for key, words in keys.items() if key not in known}
    known |= zip(missing, side_by_side(flags, missing.values()), strict=True)
    if path and missing:
        path.write_text(json.dumps(known, indent=1))
    return [known[key] for key in keys]
