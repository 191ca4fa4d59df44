"""The export's kernels for torch ops against those that Inductor generates. It needs a GPU.

    python -m benchmarks.lowering [CASE...]

Both take any number of rows. Inductor is built for each count that is timed, and tunes there.
"""

import argparse
import functools
import os
import tempfile
import time

import torch
from torch.nn import functional

import tilewright as tw
from benchmarks.matmul import timing

FEW, MANY = 8, 4096
WIDTH, WORDS = 3584, 32000


def reals(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def below(limit, *shape):
    return torch.randint(limit, shape, device="cuda")


def rotated(x, turns):
    heads, (cos, sin) = x.unflatten(1, (-1, 128)), turns[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


def cases():
    """Each function, and its arguments for so many rows."""
    scale, shift, table = reals(WIDTH), reals(WIDTH), reals(WORDS, WIDTH)

    def of_widths(*widths):
        return lambda rows: [reals(rows, width) for width in widths]

    one, two, logits = of_widths(WIDTH), of_widths(WIDTH, WIDTH), of_widths(WORDS)
    return {
        "swiglu": (lambda x, y: functional.silu(x) * y, two),
        "rotary": (rotated, of_widths(WIDTH, 256)),
        "transpose": (lambda x: (x * 2).T.contiguous(), one),
        "rms_norm": (lambda x, y: functional.rms_norm(x + y, (WIDTH,), scale), two),
        "layer_norm": (lambda x: functional.layer_norm(x, (WIDTH,), scale, shift), one),
        "head_norm": (lambda x: functional.rms_norm(x.unflatten(1, (-1, 128)), (128,)), one),
        "softmax": (lambda x: x.softmax(1), one),
        "long_softmax": (lambda x: x.log_softmax(1), logits),
        "argmax": (lambda x: x.argmax(1), logits),
        "column_sum": (lambda x: x.sum(0), one),
        "total": (lambda x: x.float().square().sum(), one),
        "cumsum": (lambda x: x.float().cumsum(1), one),
        "top_k": (lambda x: x.topk(8).values, of_widths(128)),
        "embedding": (lambda ids: functional.embedding(ids, table), lambda n: [below(WORDS, n)]),
        "gather": (lambda x, at: x.gather(1, at), lambda n: [*one(n), below(WIDTH, n, 512)]),
        "index_add": (
            lambda x, at: torch.zeros_like(x, dtype=torch.float32).index_add(0, at, x.float()),
            lambda n: [*one(n), below(n, n)],
        ),
    }


def built(function, arguments, rows):
    """Both ways, with the seconds that each took. Our range ends where a model's would."""
    start, size = time.perf_counter(), {0: ("rows", range(1, 2 * rows + 1))}
    dynamic = dict.fromkeys(range(len(arguments)), size)
    ours = tw.export(function, arguments, dynamic=dynamic, jit=True, callbacks=False)
    middle = time.perf_counter()
    torch.compiler.reset()
    torch.compiler.config.cache_key_tag = str(rows)  # or it takes the kernels for other rows
    for each in arguments:
        torch._dynamo.mark_dynamic(each, 0)
    (theirs := torch.compile(function, fullgraph=True))(*arguments)
    return (ours, theirs), (middle - start, time.perf_counter() - middle)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE")
    chosen, known = parser.parse_args().cases, cases()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':14}{'rows':>6}{'ours, us':>10}{'Inductor':>10}{'ratio':>7}{'builds, s':>14}")
    ratios, seconds = {FEW: [], MANY: []}, []
    for name in chosen or known:
        function, make = known[name]
        for rows, own in ratios.items():
            first = make(rows)
            count = min(timing.copies_for(sum(each.nbytes for each in first)), 16)
            sets = [first, *(make(rows) for _ in range(count - 1))]
            ways, (our_s, their_s) = built(function, first, rows)
            expected = function(*first)
            assert all(timing.relative_error(way(*first), expected) < 0.02 for way in ways), name
            calls = {way: [functools.partial(way, *each) for each in sets] for way in ways}
            ours, theirs = timing.replay_us(calls).values()
            own.append(theirs / ours)
            seconds.append(their_s / our_s)
            times = f"{ours:10.1f}{theirs:10.1f}{own[-1]:7.2f}{our_s:7.1f}{their_s:7.1f}"
            print(f"{name:14}{rows:6}{times}", flush=True)
    for rows, own in ratios.items():
        timing.verdict(f"times as fast as Inductor's kernels, at {rows} rows", own)
    timing.verdict("times as fast to build", seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for cache in "TILEWRIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
            os.environ[cache] = f"{folder}/{cache}"
        main()
