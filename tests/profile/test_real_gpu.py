"""What only a GPU can show: real times, CUPTI's neighbours, and Inductor's own launcher."""

import collections
import json
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tests.profile import kernels, training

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


def test_proton_starts_after_a_profile(tmp_path, copy_source):
    script = f"""{copy_source}
import tilewright as tw, triton.profiler as proton
with tw.profile():
    copy(8)
proton.start("{tmp_path}/after")
copy(8).sum().item()
proton.finalize()
"""
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=120)
    assert "copy_kernel" in (tmp_path / "after.hatchet").read_text()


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


# A CUDA kernel may leave a part of its work to these other ops.
SAME_WORK = {
    **dict.fromkeys(("aten::nll_loss_backward", "aten::embedding_dense_backward"), "aten::fill_"),
    **{"aten::zero_": "aten::fill_", "aten::gather": "aten::index_select"},
}


def work_by_op(profile):
    work = collections.defaultdict(collections.Counter)
    for row in profile["kernels"]:
        op = row["op"] or row["name"]
        if "attention" in op:  # of whichever back end
            op = "attention backward" if "backward" in op else "attention"
        work[SAME_WORK.get(op, op)].update(
            {key: row[key] or 0 for key in ("count", "flops", "bytes")}
        )
    return work


@pytest.mark.parametrize("optimizer", ["foreach", "fused"])
def test_rows_with_no_gpu_are_those_of_the_gpu(optimizer):
    command = [sys.executable, training.__file__, optimizer]
    predicted = work_by_op(json.loads(subprocess.check_output(command, timeout=300)))
    real = work_by_op(training.profile_of_a_step(optimizer).to_json())
    ops = sorted({*real, *predicted})
    for op in ops:
        print(
            f"{op:42}",
            *(f"{real[op][k]:12.0f}{predicted[op][k]:12.0f}" for k in ("count", "bytes")),
        )
    whole, whole_predicted = (
        sum(side.values(), collections.Counter()) for side in (real, predicted)
    )
    assert whole_predicted["flops"] == whole["flops"]
    assert whole_predicted["bytes"] == pytest.approx(whole["bytes"], rel=0.05)
    # Libraries split some ops in several launches.
    assert 0.7 * whole["count"] <= whole_predicted["count"] <= whole["count"]
    differences = {op: abs(real[op]["bytes"] - predicted[op]["bytes"]) for op in ops}
    assert [op for op in ops if differences[op] > 0.02 * whole["bytes"]] == []
    lists = [op for op in ops if "_foreach_" in op or "_fused_adam" in op]
    lists.remove("aten::_foreach_norm")  # whose fill is a row of its own
    assert {op: predicted[op]["count"] for op in lists} == {op: real[op]["count"] for op in lists}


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
