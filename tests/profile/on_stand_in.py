"""What test_stand_in.py runs in a process of its own: `python -m tests.profile.on_stand_in DIR`."""

import ctypes
import json
import random
import sys
import time

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tests.profile import kernels
from tests.profile.stand_in import DRIVER, KERNEL_NS, LAUNCH, StandIn
from tilewright.profile import counting, ring
from tilewright.profile.report.files import content


def eager_work_is_timed_and_attributed(gpu):
    launch, x, side = kernels.adder(4000), torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    launch()  # so it was compiled before the profile
    with tw.profile() as p:
        with tw.scope("a"):
            for _ in range(30):
                with tw.scope("zero"):
                    launch.out.zero_()
                launch()
            with tw.scope("b"), torch.cuda.stream(side):
                x.copy_(x @ x)
        gpu.submit("foreign", DRIVER)
    assert launch.out.tolist() == [2] * 4000
    assert not p.predicted and p.notices == []
    add, mm = p.kernel("add"), p.kernel("void at::native::mm<float>(int)")
    assert (add.count, add.time_ns, add.flops, add.bytes) == (30, 30 * KERNEL_NS, 120e3, 1440e3)
    assert add.roofline_share == pytest.approx(32_000 / 3350 / KERNEL_NS)
    assert (mm.op, mm.flops, mm.time_ns) == ("aten::mm", 1024, KERNEL_NS)
    assert p.kernel("Memcpy DtoD").bytes == 512
    assert (p.scope("a/b").total.count, p.scope("a").total.count) == (3, 63)
    assert (p.kernel("foreign").counts, p.scopes[0].total.counts) == ("unknown", "partial")
    assert "aten::mm: mm" in str(p) and "roofline" in str(p).partition("\n")[0]
    events = json.loads(content(p, "perfetto"))["traceEvents"]
    assert len({each["tid"] for each in events if each.get("cat") == "kernel"}) == 2


def replays_are_attributed_and_drained_in_the_background(gpu):
    x, lengths = torch.ones(2, 64, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
    launch, graph, unseen = kernels.adder(4000), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(unseen):
        launch()
    with tw.profile(ring_bytes=1024) as p:
        with torch.cuda.graph(graph), tw.scope("layer"):
            lengths.add_(1)
            with tw.scope("ragged", lengths=lengths):
                kernels.double_some[(2,)](x, lengths)
            launch()
        waits, small = gpu.waits, ring.ring_of(0, 1024)
        for step in range(40):  # which go round the ring several times
            with tw.scope("odd" if step % 2 else "even"), torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
            while small.is_filling():
                time.sleep(0.002)
        unseen.replay()
        assert gpu.waits == waits
    assert p.dropped_records == 0 and "1 replay of graphs captured before" in p.notices[0], (
        p.notices
    )
    for name, first in (("even", 1), ("odd", 2)):
        (metric,) = (m for m in p.metrics if m.scope == (name, "layer", "ragged"))
        assert metric.values == [[n, n] for n in range(first, 41, 2)]
        ragged, layer = p.scope(f"{name}/layer/ragged").total, p.scope(f"{name}/layer").total
        assert (ragged.flops, ragged.counts) == (2 * sum(range(first, 41, 2)), "exact")
        assert (ragged.count, layer.count, layer.time_ns) == (20, 60, 60 * KERNEL_NS)
    add = p.kernel("add")
    assert (add.count, add.flops, add.counts) == (41, 160e3, "partial")
    assert not any("tilewright" in row.name or "fill" in row.name for row in p.kernels)


def a_measured_step_is_explained(gpu):
    xs = torch.ones(40, 2, 64, device="cuda")
    lengths = torch.tensor([64, 16], device="cuda")
    kernels.double_some[(2,)](xs[0], lengths)
    with tw.profile() as p:
        for x in xs:
            kernels.add[(1,)](x, x, x, 128, 128)
        time.sleep(0.05)
        kernels.double_some[(2,)](xs[0], lengths)
        lengths.zero_()  # the launch's own were kept
        torch.cuda.current_stream().synchronize()
    step, (add, ragged) = p.step, p.variants
    assert step.gpu_ns == p.scopes[0].total.time_ns and 0.049e9 < step.host_ns < step.time_ns
    (compiled,) = p.compiles
    assert [(c.argument, c.before, c.after) for c in compiled.causes] == [("BLOCK", "1024", "128")]
    assert step.compiling_ns == compiled.time_ns > 0 and compiled.line == p.kernel("add").line
    assert [(each.what, each.file) for each in step.waits] == [("`synchronize()`", __file__)]
    assert (add.registers, add.spill_bytes) == (77, 1024)  # as the driver says
    accesses = [(a.tensor, a.bytes, a.sector_use) for a in ragged.lines[-1].accesses]
    assert accesses == [("x", 320, 1), ("x", 320, 1)], ragged
    assert "timeline" in content(p, "html")


@triton.jit
def of_every_type(x, out, lengths, small, large, ratio, flag, narrow: tl.int16):
    at = tl.arange(0, 64)
    live = at < tl.load(lengths + tl.program_id(0)) + small
    value = tl.load(x + at, live) * ratio + (large >> 32) + narrow + tl.where(flag, 1, 2)
    tl.store(out + tl.program_id(0) * 64 + at, value, live)


def native_launches_equal_tritons(gpu):
    choose, x = random.Random(0), torch.nn.Parameter(torch.arange(64.0, device="cuda"))
    lengths = [torch.tensor([n, 2 * n], device="cuda") for n in (3, 9, 20)]
    forms = [
        (choose.randint(1, 2), choose.choice(lengths), choose.choice((-2, 5)), choose.choice("ab"))
        for _ in range(120)
    ]
    numbers = [
        (
            (choose.randint(-9, 9) << 40) + 2**33 + 3,
            choose.random(),
            n % 3 > 0,
            -choose.randint(2, 15),
        )
        for n in range(120)
    ]

    def launch_all():
        out = torch.zeros(120, 128, device="cuda")
        for at, (programs, length, small, scope) in enumerate(forms):
            with tw.scope(scope):
                compiled = of_every_type[(programs,)](x, out[0], length, small, *numbers[at])
            out[-1].add_(out[0])
        return out.tolist(), compiled

    expected, compiled = launch_all()
    plain, by_triton = type(compiled.run), []
    launch = compiled.run.launch
    compiled.run.launch = lambda *arguments: by_triton.append(launch(*arguments))
    with tw.profile() as p:
        assert launch_all()[0] == expected and 0 < len(by_triton) < 30
        with pytest.raises(TypeError):  # as without a profile
            compiled[1, 1, 1](x, x, lengths[0], 5, *numbers[0][:3], object())
    assert type(compiled.run) is plain and p.notices == []
    for name in "ab":
        lanes = sum(
            sum(length[:programs].tolist()) + programs * small
            for programs, length, small, scope in forms
            if scope == name
        )
        loaded = 8 * sum(form[0] for form in forms if form[3] == name)
        assert p.scope(name).total.bytes == 8 * lanes + loaded
    assert p.kernel("of_every_type").file == __file__


def launch_hooks_are_still_called(gpu):
    launch, heard, hooks = kernels.adder(4000), [], triton.knobs.runtime.launch_enter_hook
    with tw.profile():
        for _ in range(8):  # so that native code has taken it over
            launch()
        hooks.add(heard.append)
        launch()
        hooks.remove(heard.append)
    assert [each.get()["name"] for each in heard] == ["add"]


def long_counts_move_to_the_gpu(gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "_CPU_TURNS", 1)
        with tw.profile() as p:
            kernels.adder(64_000)()
    assert (p.kernel("add").flops, p.kernel("add").counts) == (64_000, "exact")
    assert gpu.last_launched == "tilewright_count"


def trials_have_a_row_of_their_own(gpu):
    def bench(call, quantiles):
        call()
        return [1.0] * 3

    configs = [triton.Config({"BLOCK": 1024}) for _ in range(2)]
    x, tuned = torch.ones(16, device="cuda"), triton.autotune(configs, [], do_bench=bench)
    with tw.profile() as p:
        tuned(kernels.add)[(1,)](x, x, x, 16)
    assert [(row.name, row.count) for row in p.kernels] == [("(autotuning)", 2), ("add", 1)]


def losses_are_reported_and_a_stopped_profiler_is_evicted(gpu):
    launch, idle = kernels.adder(4000), ctypes.CFUNCTYPE(None)(lambda: None)
    gpu.library.cuptiSubscribe(None, idle, None)
    with tw.profile() as p:
        gpu.library.stand_in_drop(3)
        gpu.library.stand_in_record(b"never ended", 0, 0, 0, 0, 1, 0)
        launch()
        gpu.library.stand_in_call(DRIVER, LAUNCH, True, 2)  # the profile ends inside this call
        gpu.library.stand_in_record(b"add", 0, 0, 0, 0, 1, 0)
    assert p.notices == ["CUPTI lost the times of 5 kernels"]
    assert (p.kernel("add").count, p.kernel("never ended").notes[-1]) == (1, "its times were lost")
    with tw.profile() as p, tw.scope("next"):
        launch()
    assert p.scope("next").total.flops == 4000


def a_failed_gpu_still_leaves_a_profile(gpu):
    def fail(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nmore")

    launch = kernels.adder(4000)
    with pytest.MonkeyPatch.context() as patch, tw.profile() as p:
        launch()
        patch.setattr(torch.cuda, "synchronize", fail)
    assert p.kernel("add").flops == 4000 and p.notices[0].endswith("was encountered")


if __name__ == "__main__":
    stand_in = StandIn(sys.argv[1])
    for scenario in (
        eager_work_is_timed_and_attributed,
        replays_are_attributed_and_drained_in_the_background,
        a_measured_step_is_explained,
        native_launches_equal_tritons,
        launch_hooks_are_still_called,
        long_counts_move_to_the_gpu,
        trials_have_a_row_of_their_own,
        losses_are_reported_and_a_stopped_profiler_is_evicted,
        a_failed_gpu_still_leaves_a_profile,
    ):
        scenario(stand_in)
    assert stand_in.faults == []
