"""What each process of the benchmark measures. All but `counts` and `host` need a GPU."""

import argparse
import collections
import contextlib
import functools
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import tilewright as tw
from benchmarks import workloads
from benchmarks.profiler import traced, training
from benchmarks.profiler.forms import FORMS, RaggedLayer, counts_of

_LAYERS = {
    "tiny": (40, 64, 32, 8, 2),
    "test": (512, 256, 128, 32, 4),
    "real": (512, 2048, 768, 128, 8),
}
_STREAMS = 4
_REPEATS = {"tiny": 12, "test": 100, "real": 1000}  # of launches in a batch, and of replays


def _cases(size: str) -> Iterator[tuple[str, tuple[int, ...], workloads.Case]]:
    for name, (build, sizes) in workloads.WORKLOADS.items():
        yield name, sizes[size], build("cuda", *sizes[size])


def counts(flags: argparse.Namespace) -> list[tuple[str, Any, Any]]:
    found: list[tuple[str, Any, Any]] = []
    with tw.profile():  # with no GPU, this brings in the virtual one
        layer = RaggedLayer(*_LAYERS[flags.size])
    for name, size, case in _cases(flags.size):
        with tw.profile() as p:
            workloads.captured(case.launch).replay()
        ours = {key: int(n) for key, n in counts_of(p.kernel(f"{name}_kernel")).items()}
        expected = {key: 2 * n for key, n in FORMS[name](*size).items()}
        found.append((f"{name}, launched and replayed", ours, expected))
    with tw.profile() as p:
        expected_flops = layer.route(0)
        graph = workloads.captured(layer)
        for seed in range(1, 4):
            expected_flops += layer.route(seed)
            graph.replay()
    found.append(("tw.moe under 4 routings", int(p.scopes[0].total.flops16), expected_flops))
    for compare in (traced.compare_wild, traced.compare_arithmetic):
        with tempfile.TemporaryDirectory() as folder:
            pairs = [compare(seed, Path(folder)) for seed in range(flags.seeds)]
        equal = sum(ours == theirs for ours, theirs in pairs)
        kind = compare.__name__.removeprefix("compare_")
        found.append((f"{kind} random kernels equal to their trace", equal, flags.seeds))
    return found


def once(flags: argparse.Namespace, tool: str) -> dict[str, Any]:
    with tw.profile() if tool == "tilewright" else contextlib.nullcontext() as p:
        for *_, case in _cases(flags.size):
            case.launch()
        torch.cuda.synchronize()
    return {row.name: vars(row) for row in p.kernels if not row.op} if p else {}


def _mean_times_us(tool: str, work: Callable[[], object]) -> dict[str, float]:
    if tool == "tilewright":
        with tw.profile() as p:
            work()
        return {row.name: row.time_ns / row.count / 1e3 for row in p.kernels}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as peer:
        work()
        torch.cuda.synchronize()
    return {each.key: each.device_time_total / each.count for each in peer.key_averages()}


def times(flags: argparse.Namespace, tool: str) -> dict[str, float]:
    """The median, over rounds, of each kernel's mean time."""
    side = workloads.WORKLOADS["matmul"][1][flags.size][0]
    square = torch.randn(side, side, device="cuda", dtype=torch.bfloat16)
    launches = [case.launch for *_, case in _cases(flags.size)] + [lambda: square @ square]

    def eager() -> None:
        for launch in launches * 5:
            launch()

    rounds = collections.defaultdict(list)
    with tw.profile() if tool == "tilewright" else contextlib.nullcontext():
        graph = workloads.captured(eager)
    for _ in range(7):
        for mode, work in (("eager", eager), ("graph", graph.replay)):
            time.sleep(0.1)  # so that the power limit treats both tools alike
            for name, time_us in _mean_times_us(tool, work).items():
                rounds[f"{mode}: {name}"].append(time_us)
    return {name: statistics.median(each) for name, each in rounds.items()}


@triton.jit
def _steered(x, length):
    i = tl.arange(0, 1024)
    live = i < tl.load(length)
    tl.store(x + i, tl.load(x + i, live) + 1, live)


@contextlib.contextmanager
def _running(tool: str, *counted: str) -> Iterator[None]:
    if tool == "proton":
        import triton.profiler as proton

        with tempfile.TemporaryDirectory() as folder:
            proton.start(f"{folder}/profile")
            yield
            proton.finalize()
    elif tool == "tilewright":
        with tw.profile() as p:
            yield
        assert all(row.counts == "exact" for row in p.kernels if not row.op)
        assert all(p.kernel(name).counts == "exact" for name in counted)
    else:
        yield


def overhead(flags: argparse.Namespace, tool: str) -> dict[str, float]:
    """Wall microseconds for each small launch, in the best of several batches."""
    x, length = torch.zeros(1024, device="cuda"), torch.tensor([1000], device="cuda")
    launches = {
        "": workloads.add("cuda", 4000).launch,
        ", steered by memory": functools.partial(_steered[(1,)], x, length),
        ", of a torch op": x.zero_,
    }
    repeats, found = _REPEATS[flags.size], {}

    def repeat(launch: Callable[[], object], count: int) -> None:
        for _ in range(count):
            launch()

    with _running(tool, "add_kernel", "_steered"):
        for kind, launch in launches.items():
            eager = functools.partial(repeat, launch, repeats)
            replays = functools.partial(repeat, workloads.captured(eager).replay, 5)
            for mode, work, count in (("eager", eager, repeats), ("graph", replays, 5 * repeats)):
                best_s = min(workloads.timed(work, "cuda") for _ in range(15))
                found[mode + kind] = best_s / count * 1e6
    return found


def training_overhead(flags: argparse.Namespace, *tools: str) -> list[list[float]]:
    """Milliseconds of a step that launches bound, for each tool and each of several rounds."""
    step, found = training.step_of("LlamaForCausalLM", "bf16", flags.size), {t: [] for t in tools}
    for tool in tools * 7:
        with _running(tool):
            found[tool].append(min(workloads.timed(step, "cuda") for _ in range(8)) * 1e3)
    return list(found.values())


def host(flags: argparse.Namespace) -> dict[str, list[float]]:
    """The least microseconds for each launch or op, without a profile and with one.

    The driver is a stand-in whose functions return at once, and CUPTI is never called.
    """
    from tests.profile.stand_in import StandIn

    with tempfile.TemporaryDirectory() as folder:
        driver = StandIn(folder)
        driver.__exit__(None, None, None)
        x, length = torch.zeros(1024, device="cuda"), torch.tensor([1000], device="cuda")
        view = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Unflatten(0, (2, -1))))
        cases = {
            "a launch": workloads.add("cuda", 4000).launch,
            "a launch that is steered by memory": functools.partial(_steered[(1,)], x, length),
            "a view, three modules deep": functools.partial(view, x),
        }
        driver.library.stand_in_hook(None)
        times = collections.defaultdict(list)
        for tool in ("none", "tilewright") * 30:
            with tw.profile() if tool == "tilewright" else contextlib.nullcontext():
                for name, case in cases.items():
                    batches = timeit.repeat(case, number=100, repeat=20)
                    times[name, tool].append(min(batches) / 100 * 1e6)
    return {name: [min(times[name, tool]) for tool in ("none", "tilewright")] for name in cases}


def _memory_mib() -> tuple[int, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() >> 20, torch.cuda.memory_reserved() >> 20


def records(flags: argparse.Namespace) -> dict[str, Any]:
    """Each scope of each stream records, at each replay, a value that no other record has."""
    replays = _REPEATS[flags.size]
    scopes = replays // _STREAMS
    firsts = torch.arange(_STREAMS * scopes).view(_STREAMS, scopes) * replays
    values, graph = firsts.cuda(), torch.cuda.CUDAGraph()
    streams = [torch.cuda.Stream() for _ in range(_STREAMS)]
    with tw.profile() as p:
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            for number, stream in enumerate(streams):
                stream.wait_stream(main)
                with torch.cuda.stream(stream), tw.scope(str(number)):
                    for place, value in enumerate(values[number].add_(1)):
                        with tw.scope(str(place), value=value):
                            pass
            for stream in streams:
                main.wait_stream(stream)
        graph.replay()  # which uploads the graph
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        start = time.perf_counter()
        torch.cuda._sleep(10**9)  # a replay that waited for the GPU would see the end of this
        asleep = torch.cuda.current_stream().record_event()
        graph.replay()
        waited = asleep.query()
        for replay in range(2, replays):
            graph.replay()
            if replay == replays // 4:
                early = _memory_mib()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        late, seconds = _memory_mib(), time.perf_counter() - start
    wrong = 0
    for metric in p.metrics:
        first = int(firsts[tuple(map(int, metric.scope))])
        wrong += metric.values != list(range(first + 1, first + replays + 1))
    return {
        "sent": firsts.numel() * replays,
        "received": sum(metric.count for metric in p.metrics),
        "dropped": p.dropped_records,
        "series with a wrong value": wrong,
        "host waited": int(waited),
        "host MiB gained": late[0] - early[0],
        "device MiB gained": late[1] - early[1],
        "seconds": round(seconds, 1),
    }
