"""A fused launch is checked like any other, and its findings are those of the unfused kernels."""

import pytest
import torch

import tilewright as tw
from tests.fuse import kernels


def findings_of(function):
    with tw.check() as report:
        function()
    return report


@pytest.mark.parametrize(
    ("short", "kind"),
    [
        (lambda: torch.ones(60, device="cuda"), "out-of-bounds"),
        (lambda: torch.ones(128, device="cuda")[:60], "outside-view"),
    ],
)
def test_a_bad_access_names_its_line_and_its_item(gpu, short, kind):
    def arguments():
        return [torch.ones(64, device="cuda"), short()], list(torch.ones(2, 64, device="cuda"))

    def loop():
        for x, y in zip(*arguments(), strict=True):
            kernels.axpy[(1,)](x, y, 1.0, 64)

    def with_another_kernel():
        x, y, z = torch.ones(3, 64, device="cuda")
        kernels.axpy[(1,)](x, y, 1.0, 64)
        z.neg_()

    findings_of(tw.fuse(with_another_kernel))  # whose name must not show below
    (plain,) = findings_of(loop).findings
    for _ in range(2):  # the second call repeats the first one's plan
        report = findings_of(lambda: tw.foreach(kernels.axpy, 1, *arguments(), 1.0, 64))
        (fused,) = report.findings
        assert (report.launches, fused.kind, fused.kernel) == (1, kind, "axpy")
        assert (fused.file, fused.line, fused.column) == (plain.file, plain.line, plain.column)
        assert fused.message == plain.message.replace("`x`", "`x[1]`")
        assert fused.launched_at.file == __file__


def test_unwritten_memory_is_followed_through_a_fused_launch(gpu):
    def step():
        x, y = torch.empty(64, device="cuda"), torch.ones(64, device="cuda")
        tw.fuse(lambda: kernels.axpy[(1,)](x, y, 1.0, 64))()
        y.sum().item()

    (finding,) = findings_of(step).findings
    assert (finding.kind, finding.file) == ("uninitialized", kernels.__file__)


def test_a_fused_launch_can_be_checked_for_its_bounds_alone(gpu):
    with tw.check(bounds_only=True) as report:
        xs = [torch.ones(n, device="cuda") for n in (64, 60)]
        tw.foreach(kernels.axpy, 1, xs, [torch.ones(64, device="cuda") for _ in xs], 1.0, 64)
    assert [finding.kind for finding in report.findings] == ["out-of-bounds"]
