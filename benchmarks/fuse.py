"""One AdamW step over many tensors, fused by tilewright and by torch. It needs a GPU.

Run it as `python -m benchmarks.fuse`. The exit code is 1 if a target is missed.
"""

import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from functools import partial
from unittest import mock

import torch
import triton

import tilewright as tw
from benchmarks.matmul.timing import host_us, replay_us
from tests.fuse import kernels, programs
from tilewright.optim import AdamW, parts

_LAYER = (768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768)
SETS = {
    "GPT-2's 148": [50257 * 768, 1024 * 768, *_LAYER * 12, 768, 768],
    "448 x 65,536": [65536] * 448,
    "1000 x 64 to 4096": [random.Random(seed).randint(64, 4096) for seed in range(1000)],
}
EAGER_TARGETS, CLIPPING_TARGETS = (1.3, 4, 4), (1.3, None, 4)
BYTES_PER_ELEMENT = 7 * 4  # four reads and three writes
SEEDS = 100


def parameters(sizes):
    params = [torch.randn(size, device="cuda", requires_grad=True) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def loop(kernel, grids, *args, **kwargs):
    """What `tw.foreach` stands for."""
    columns = (arg if isinstance(arg, list) else itertools.repeat(arg) for arg in args)
    for grid, row in zip(grids, zip(*columns, strict=False), strict=True):
        kernel[grid](*row, **kwargs)


def as_a_loop(step):
    with mock.patch.object(parts, "foreach", loop):
        step()


def report(name, value, relation, target) -> bool:
    met = value <= target if relation == "at most" else value >= target
    print(f"{name:58} {value:8.2f}; {relation} {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def same_bits() -> bool:
    differing = 0
    for sizes in SETS.values():
        results = []
        for wrap in lambda step: step(), as_a_loop, tw.fuse(as_a_loop):
            torch.manual_seed(0)
            optimizer = AdamW(params := parameters(sizes))
            for _ in range(3):
                wrap(optimizer.step)
            results.append(torch.cat([param.detach() for param in params]))
        differing += sum(not torch.equal(result, results[1]) for result in results)
        results = []
        for wrap in lambda step: step, tw.fuse:
            torch.manual_seed(0)
            optimizer = torch.optim.AdamW(params := parameters(sizes), foreach=True)
            for _ in range(3):
                wrap(clipped)(params, optimizer)
            results.append(torch.cat([param.detach() for param in params]))
        differing += not torch.equal(*results)
    for seed in range(SEEDS):
        plain, fused = programs.buffers(seed), programs.buffers(seed)
        expected = programs.flattened(plain, programs.run(seed, plain))
        differing += not torch.equal(
            programs.flattened(fused, tw.fuse(programs.run)(seed, fused)), expected
        )
    return report(
        f"results that differ: 3 sets and {SEEDS} random programs", differing, "at most", 0
    )


def copy_bytes_per_us() -> float:
    """By a kernel. In a graph `copy_` goes to the copy engine, which is a fifth slower."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / replay_us({"copy": [lambda: torch.neg(source, out=target)]})["copy"]


def eager_us(steps, params) -> dict[str, float]:
    """From the call until the GPU is done. The gradients are new tensors, at other addresses."""
    sets = itertools.cycle([[torch.randn_like(p) for p in params] for _ in range(3)])

    def once(step):
        for param, grad in zip(params, next(sets), strict=True):
            param.grad = grad.detach()
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    for step in [*steps.values()] * 2:  # compiles
        once(step)
    return best_in_turns({name: partial(once, step) for name, step in steps.items()})


def best_in_turns(rivals, rounds=4, calls=6) -> dict[str, float]:
    """Each gives its time. They take turns, so that a busy spell of the host meets them all."""
    turns = [[min(call() for _ in range(calls)) for call in rivals.values()] for _ in range(rounds)]
    return dict(zip(rivals, map(min, zip(*turns, strict=True)), strict=True))


def speed() -> bool:
    met, rate = True, copy_bytes_per_us()
    print(f"a copy moves {rate / 1e6:.2f} TB/s")
    for (name, sizes), eager_target in zip(SETS.items(), EAGER_TARGETS, strict=True):
        params = parameters(sizes)
        ours, theirs = AdamW(params), torch.optim.AdamW(params, fused=True)
        captured = torch.optim.AdamW(params, fused=True, capturable=True)
        replay = replay_us({"ours": [ours.step], "torch": [captured.step]})
        floor = sum(sizes) * BYTES_PER_ELEMENT / rate
        foreach = torch.optim.AdamW(params, foreach=True)
        steps = {"loop": partial(as_a_loop, ours.step), "torch foreach": foreach.step}
        steps |= {f"tw.fuse({label})": tw.fuse(step) for label, step in steps.items()}
        eager = eager_us({"ours": ours.step, "torch": theirs.step, **steps}, params)
        print(f"\n{name}: floor {floor:.0f} us; replay {rounded(replay)}; eager {rounded(eager)}")
        if len(sizes) < 1000:
            met &= report("replay over the floor", replay["ours"] / floor, "at most", 1.1)
        else:
            met &= report(
                "torch's replay over ours", replay["torch"] / replay["ours"], "at least", 4
            )
        met &= report(
            "torch's eager step over ours", eager["torch"] / eager["ours"], "at least", eager_target
        )
        for plain, target in ("loop", 2), ("torch foreach", 1.5):
            gain = eager[plain] / eager[f"tw.fuse({plain})"]
            met &= report(f"the {plain} over the same under tw.fuse", gain, "at least", target)
    return met


def clipped(params, optimizer):
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()


def clipping() -> bool:
    met = True
    for (name, sizes), target in zip(SETS.items(), CLIPPING_TARGETS, strict=True):
        params = parameters(sizes)
        foreach = partial(clipped, params, torch.optim.AdamW(params, foreach=True))
        steps = {
            "ours": AdamW(params, max_grad_norm=1.0).step,
            "torch": partial(clipped, params, torch.optim.AdamW(params, fused=True)),
            "torch foreach": foreach,
            "tw.fuse(torch foreach)": tw.fuse(foreach),
        }
        eager = eager_us(steps, params)
        print(f"\n{name}, with clipping: {rounded(eager)}")
        if target:
            met &= report(
                "torch's step over ours", eager["torch"] / eager["ours"], "at least", target
            )
    return met


def rounded(times):
    return ", ".join(f"{name} {us:.1f}" for name, us in times.items())


def growth() -> bool:
    times = {}
    for count in 1000, 10000:
        optimizer = AdamW(parameters([256] * count))
        for name, step in (
            ("foreach", optimizer.step),
            ("fuse", tw.fuse(partial(as_a_loop, optimizer.step))),
        ):
            times[name, count] = host_us(step, calls=1, rounds=7)
    print(f"\nhost us: {rounded(times)}")
    ratios = {name: times[name, 10000] / times[name, 1000] for name in ("foreach", "fuse")}
    met = [report(f"tw.{n}: 10,000 tensors over 1,000", ratios[n], "at most", 12) for n in ratios]
    return all(met)


def first_call(results) -> None:
    """In a new process with an empty cache, after Triton has compiled one unrelated kernel."""
    x = torch.ones(64, device="cuda")
    start = time.perf_counter()
    kernels.axpy[(1,)](x, x + 1, 1.0, 64)
    triton_s = time.perf_counter() - start
    optimizer = AdamW(parameters(SETS["1000 x 64 to 4096"]))
    start = time.perf_counter()
    optimizer.step()
    torch.cuda.synchronize()
    results.put((time.perf_counter() - start, triton_s))


def cold_start() -> bool:
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
    ):
        context.Process(target=first_call, args=(results,)).start()
        ours_s, triton_s = results.get(timeout=120)
    print(f"\nthe first plain Triton kernel of a process takes {triton_s:.2f} s")
    return report("the first fused step then takes, s", ours_s, "at most", 2)


def main() -> int:
    sections = {
        section.__name__: section for section in (same_bits, speed, clipping, growth, cold_start)
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    met = [sections[name]() for name in sys.argv[1:] or sections]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
