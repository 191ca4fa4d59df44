"""What recording costs a decoding loop, and whether a fault in it is named afterwards.

python -m benchmarks.record overhead memory faults     on a GPU
python -m benchmarks.record host                       with none, on a stand-in driver
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import tilewright as tw
from benchmarks.recorder import decoder

TARGET = 1.10
_ROUNDS, _STRETCH = 9, 8


def _seconds(model, step):
    """The mean step, in each of a few stretches."""
    model.lengths.fill_(model.first)
    marks = []
    for at in range(decoder.STEPS + 1):
        if at % _STRETCH == 0:
            torch.cuda.synchronize()
            marks.append(time.perf_counter())
        if at < decoder.STEPS:
            step()
    return [(end - start) / _STRETCH for start, end in itertools.pairwise(marks)]


def overhead(size, folder):
    """Rounds with and without recording take turns, so that a drift of the clock hits both."""
    model, passed = decoder.Decoder(size), True
    for mode in ("eager", "graph"):
        times = {False: [], True: []}
        for is_recorded in (False, True) * (_ROUNDS if size == "full" else 1):
            with tw.record(folder / "run") if is_recorded else contextlib.nullcontext():
                model.lengths.fill_(model.first)
                step = model.captured() if mode == "graph" else model.step
                step()
                times[is_recorded] += _seconds(model, step)
        plain, recorded = (statistics.median(times[key]) for key in (False, True))
        best = min(times[True]) / min(times[False])
        print(
            f"{mode}: {plain * 1e6:.0f} us a step, and {recorded * 1e6:.0f} recorded: "
            f"{recorded / plain:.3f}x (of the best stretches {best:.3f}x, target {TARGET}x)"
        )
        passed &= recorded / plain < TARGET
    return passed


def memory(size, folder):
    model = decoder.Decoder(size)
    with tw.record(folder / "run"):
        peaks = []
        for _ in range(2):  # the first fills the log
            for _ in range(10 if size == "full" else 1):
                _seconds(model, model.step)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    print(f"memory: the peak grows by {peaks[1] - peaks[0]:.1f} MiB over as many steps again")
    return peaks[1] - peaks[0] < 16


def faults(size, folder):
    lines = Path(decoder.__file__).read_text().splitlines()
    planted = next(at for at, text in enumerate(lines, 1) if text.endswith("# faults"))
    command, passed = [sys.executable, "-m", "tilewright"], True
    for mode in ("eager", "graph"):
        file = folder / mode
        subprocess.run([*command, "record", "-o", file, decoder.__file__, size, mode])
        hidden, start = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, time.perf_counter()
        done = subprocess.run([*command, "check", "--json", "-", file], stdout=-1, env=hidden)
        named = [each["line"] for each in json.loads(done.stdout)["findings"]]
        print(
            f"{mode}: {file.stat().st_size / 1024:.0f} KiB, checked in "
            f"{time.perf_counter() - start:.1f} s; lines {named}, and line {planted} was planted"
        )
        passed &= planted in named
    return passed


def host(size, folder):
    """The host's own share: the driver's functions return at once, and no kernel runs."""
    from tests.profile.stand_in import StandIn

    driver = StandIn(folder)
    driver.__exit__(None, None, None)
    driver.library.stand_in_hook(None)
    model = decoder.Decoder("test")
    x, (scale, *_, cache), paging = model.x, model.layers[0], (model.table, model.lengths)
    launches = {
        "no tensor kept": lambda: decoder.norm[(3,)](x, scale, x, 64),
        "two kept": lambda: decoder.append[(3,)](x, cache, *paging, 2, 64, 16),
    }
    for name, launch in launches.items():
        times = {False: [], True: []}
        for is_recorded in (False, True) * _ROUNDS:
            with tw.record(os.devnull, launches=64) if is_recorded else contextlib.nullcontext():
                launch()
                start = time.process_time()
                for _ in range(5000):
                    launch()
                times[is_recorded].append((time.process_time() - start) / 5000 * 1e6)
        print(f"{name}: {min(times[False]):.1f} us a launch, and {min(times[True]):.1f} recorded")
    return True


def main():
    sections = {each.__name__: each for each in (overhead, memory, faults, host)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--size", choices=decoder.SIZES, default="full")
    flags = parser.parse_args()
    is_virtual = {"overhead", "memory"} & {*flags.sections} and not torch.cuda.device_count()
    with (
        tempfile.TemporaryDirectory() as folder,
        tw.check() if is_virtual else contextlib.nullcontext(),  # whose times mean nothing
    ):
        passed = [sections[name](flags.size, Path(folder)) for name in flags.sections]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
