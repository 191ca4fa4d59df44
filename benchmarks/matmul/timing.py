"""Times launches by graph replay, with weights that are never in L2."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

Call = Callable[[], object]

_COLD_BYTES = 250_000_000  # five times an H100's L2


def copies_for(size_bytes: float) -> int:
    """How many such weights to take in turn, so that each is evicted before its next use."""
    return max(2, min(512, -int(-_COLD_BYTES // size_bytes)))


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream()):
        calls[0]()  # compiles, and lets libraries make their workspaces
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def replay_us(rivals: dict[str, Sequence[Call]], rounds: int = 7, burst_us: float = 2000) -> dict:
    """The median time of one call of each rival. They take turns, to see the same clocks."""
    graphs = {name: capture(calls) for name, calls in rivals.items()}
    replays = {name: max(1, int(burst_us / _time_us(graph, 1))) for name, graph in graphs.items()}
    samples = {name: [] for name in rivals}
    names = list(rivals)
    for turn in range(rounds):
        for name in reversed(names) if turn % 2 else names:
            samples[name].append(_time_us(graphs[name], replays[name]) / len(rivals[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def host_us(call: Call, calls: int = 100, rounds: int = 9) -> float:
    """The host's time for one eager call. Bursts are short, so the launch queue never fills."""
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(samples)


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return ((result.float() - reference.float()).norm() / reference.float().norm()).item()


def _time_us(graph: torch.cuda.CUDAGraph, replays: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replays are submitted
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / replays


_streams: list[torch.cuda.Stream] = []


def _side_stream() -> torch.cuda.Stream:
    if not _streams:
        _streams.append(torch.cuda.Stream())
    torch.cuda.synchronize()
    return _streams[0]


def compile_in_parallel(
    run_once: Callable[[object], None], cases: Sequence[object], most: int = 16
) -> None:
    """Fills Triton's cache on disk, from as many processes as there are cores."""
    torch.cuda.empty_cache()
    workers = min(len(cases), len(os.sched_getaffinity(0)), most)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run_once, cases))


def verdict(name: str, ratios: Sequence[float], mean: float = 0, least: float = 0) -> bool:
    """Prints the geometric mean and the worst of some ratios, and whether they meet a target."""
    measured = statistics.geometric_mean(ratios)
    met = measured >= mean and min(ratios) >= least
    target = f"; target {mean}" + f", none under {least}" * (least > 0) if mean else ""
    outcome = (": met" if met else ": MISSED") if mean else ""
    print(f"{name}: geometric mean {measured:.3f}, worst {min(ratios):.3f}{target}{outcome}\n")
    return met
