import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from benchmarks.workloads import WORKLOADS
from tilewright.capture.interception import intercept
from tilewright.check.options import Options
from tilewright.check.pipeline import check_launch
from tilewright.check.values import State

pytestmark = pytest.mark.any_triton

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("size", ["tiny", "test"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_ordinary_workloads_are_right_and_clean(gpu, name, size):
    build, sizes = WORKLOADS[name]
    torch.manual_seed(0)
    with tw.check() as report:
        case = build("cuda", *sizes[size])
        case.launch()
        tolerance = {"atol": case.tolerance, "rtol": case.tolerance}
        torch.testing.assert_close(case.out.float(), case.reference(), **tolerance)
    assert (report.launches, report.findings) == (1, [])


def tilewright_check(*arguments, **environment):
    command = [sys.executable, "-m", "tilewright", "check", *arguments]
    options = {"capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, **options)


def test_the_loops_for_processors_without_avx2():
    done = tilewright_check("benchmarks/workloads.py", "attention", TILEWRIGHT_PORTABLE="1")
    assert done.returncode == 0, done.stderr


def test_the_readme_shows_what_its_example_prints():
    done = tilewright_check("examples/softmax.py")
    assert (done.returncode, done.stdout) == (1, "the result matches torch\n")
    finding = done.stderr[done.stderr.index("error[") :].partition("\n\n")[0]
    assert finding in (ROOT / "README.md").read_text()
    assert done.stderr.splitlines()[-1].startswith("tilewright: checked 1 launch")


def test_an_unwritten_tail_that_is_on_the_host_when_the_script_ends(tmp_path, copy_source):
    script = tmp_path / "tail.py"
    script.write_text(
        f"{copy_source}\n"
        "out = torch.empty(9, device='cuda')\n"
        "copy_kernel[(1,)](torch.ones(8, device='cuda'), out)\n"
        "result = out.cpu()\n"
    )
    done = tilewright_check(script)
    assert done.returncode == 1 and "error[uninitialized]" in done.stderr


def test_a_fork_and_an_early_exit_handler_are_checked_to_their_ends(tmp_path, copy_source):
    script, report = tmp_path / "ends.py", tmp_path / "report.json"
    script.write_text(
        f"{copy_source}\n"
        "import multiprocessing, weakref\n"
        "def padded(kernel):\n"
        "    out = torch.empty(9, device='cuda')\n"
        "    kernel[(1,)](torch.ones(8, device='cuda'), out)\n"
        "    return out\n"
        + "".join(copy_source.replace("copy_kernel", name) for name in ("forked", "late"))
        + "\nkept = [padded(copy_kernel).cpu()]\n"
        "child = multiprocessing.get_context('fork').Process(\n"
        "    target=lambda: kept.append(padded(forked).cpu()))\n"
        "child.start(), child.join(), kept[0][:8]\n"
        "weakref.finalize(child, lambda: padded(late).tolist())\n"
    )
    done = tilewright_check("--json", report, script)
    findings = json.loads(report.read_text())["findings"]
    assert sorted(each["kernel"] for each in findings) == ["forked", "late"], done.stderr


@triton.jit
def rounded(x, TYPE: tl.constexpr):
    tl.store(x, tl.load(x).to(TYPE).to(tl.float32))


@pytest.mark.parametrize(("dtype", "kinds"), [(tl.float8e4nv, ["launch-limit"]), ("no type", [])])
def test_a_failed_compile_is_a_limit_if_other_gpus_pass_it(gpu, dtype, kinds):
    with (
        pytest.raises(triton.CompilationError) as caught,
        tw.check(target="a100") as outer,
        tw.check() as inner,
    ):
        rounded[(1,)](torch.ones(1, device="cuda"), dtype)
    assert [(f.kind, f.line) for f in inner.findings] == [(k, caught.tb.tb_lineno) for k in kinds]
    assert outer.findings == inner.findings


@triton.jit
def endless(out):
    total = tl.zeros((1024,), tl.float32)
    for _ in range(2**31 - 1):
        total = tl.sin(total + 1)
    tl.store(out + tl.arange(0, 1024), total)


def test_a_long_launch_shows_progress_and_can_be_interrupted(gpu):
    shown = []

    def progress(kernel, total, done):
        shown.append((kernel, done, total))
        if len(shown) == 2:
            raise KeyboardInterrupt  # where Ctrl-C would: in the thread that waits for the engine

    execute = functools.partial(check_launch, state=State(Options(), progress=progress))
    with pytest.raises(KeyboardInterrupt), intercept(gpu, execute):
        endless[(8,)](torch.empty(1024, device="cuda"))
    assert set(shown) == {("endless", 0, 8)}


def test_a_grid_too_large_to_check_is_refused(gpu):
    with pytest.raises(tw.UnsupportedError, match="the limit is"), tw.check():
        endless[(2**31 - 1, 2)](torch.empty(1024, device="cuda"))


@triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 32, 64)], key=[])
@triton.jit
def increment(x, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i) + 1)


def test_every_config_is_checked_and_one_leaves_its_effects(gpu):
    x = torch.zeros(96, device="cuda")
    with tw.check() as report:
        increment[lambda meta: (triton.cdiv(96, meta["BLOCK"]),)](x)
    finding, side_effect = report.findings
    assert (finding.kind, "64" in finding.config) == ("out-of-bounds", True)
    assert side_effect.kind == "autotune-side-effect"
    assert x.tolist() == [1] * 96


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": "2"},
        {"threads": 10**6},
        {"max_steps": True},
        {"max_configs": -1},
        {"nan": 1},
        {"target": 90},
        {"shake": True, "bounds_only": True},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(tw.UsageError, match=next(iter(options))):
        Options(**options)
