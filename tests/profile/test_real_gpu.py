"""What only a GPU can show: real times, CUPTI's neighbours, and Inductor's own launcher."""

import json
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tests.profile import kernels

pytestmark = pytest.mark.usefixtures("real_gpu")


def our_time_ns(launch):
    with tw.profile() as p:
        for _ in range(20):
            launch()
    assert not p.predicted and p.notices == []
    assert 0.5 < p.kernel("add").roofline_share < 1 and p.kernel("add").bound == "memory"
    return p.kernel("add").time_ns


def test_times_agree_with_torchs_profiler_before_and_after_it():
    launch = kernels.adder(1 << 26)
    launch()
    for _ in range(2):
        ours = our_time_ns(launch)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as peer:
            for _ in range(20):
                launch()
            torch.cuda.synchronize()
        (theirs,) = (each.device_time_total for each in peer.key_averages() if each.key == "add")
        assert ours == pytest.approx(theirs * 1e3, rel=0.1)


def test_libraries_and_copies_on_two_streams():
    a, side = torch.ones(2048, 2048, device="cuda", dtype=torch.bfloat16), torch.cuda.Stream()
    host = torch.ones(1 << 20, pin_memory=True)
    with tw.profile() as p:
        with tw.scope("cublas"):
            torch.nn.functional.linear(a, a, a[0])
        with tw.scope("upload"), torch.cuda.stream(side):
            host.cuda(non_blocking=True)
    product, upload = p.scope("cublas").total, p.scope("upload").total
    assert product.flops16 == 2 * 2048**3 and 0.1 < product.roofline_share < 1
    assert (upload.count, upload.bytes) == (1, 4 << 20)


def test_metrics_and_counts_never_make_the_host_wait():
    x, lengths = torch.ones(2, 64, device="cuda"), torch.tensor([3, 4], device="cuda")

    def step():
        with tw.scope("s", lengths=lengths):
            kernels.double_some[(2,)](x, lengths)

    with tw.profile() as p:
        step()  # which compiles
        torch.cuda._sleep(10**9)
        step()
        assert not torch.cuda.current_stream().query()
    assert (p.metrics[0].total, p.kernel("double_some").flops) == ([6, 8], 14)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_kernels_of_torch_compile_are_counted(mode):
    x = torch.ones(4000, device="cuda")
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x * x + 1, mode=mode)
    with tw.profile() as p:
        for _ in range(3):
            compiled(x)
        with tw.scope("last"):
            compiled(x)
    (row,) = (row for row in p.scope("last").kernels if row.name.startswith("triton_"))
    assert (row.count, row.flops, row.bytes, row.counts) == (1, 8000, 32_000, "exact")


@pytest.mark.parametrize("pause_s", [0, 1])
def test_a_kernel_that_faults_leaves_the_profile(tmp_path, copy_source, pause_s):
    script, output = tmp_path / "script.py", tmp_path / "p.json"
    fault = "x[torch.tensor([99], device='cuda')].sum().item()"
    script.write_text(f"{copy_source}import time; x = copy(8); time.sleep({pause_s}); {fault}")
    command = [sys.executable, "-m", "tilewright", "profile", "--json", output, script]
    assert subprocess.run(command, timeout=120).returncode == 3
    profile = json.loads(output.read_text())
    (row,) = (row for row in profile["kernels"] if row["name"] == "copy_kernel")
    assert row["bytes"] == 64
    assert row["time_ns"] > 0 or (not pause_s and row["notes"] == ["its times were lost"])
    assert any("the GPU failed" in notice for notice in profile["notices"])
