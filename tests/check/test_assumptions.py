"""A compiled kernel that is launched with arguments which it was not specialised for."""

import inspect

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def copy_rows(x, out, n, row_stride, strides, unused, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + i * strides[0] + row * strides[1], i < n, 0.0)
    tl.store(out + row * BLOCK + i, values)


def launch(block=1024, rows=2, skip=0, n=512, row_stride=1024, strides=(1, 1), unused=1, one=1):
    """`one` is what `strides[1]` is compiled for. Unless it is 0, rows are not aligned."""
    x, out = torch.arange(8192.0, device="cuda"), torch.zeros(2, block, device="cuda")
    with tw.check() as report:
        compiled = copy_rows.warmup(x, out, 512, 1024, (1, one), 1, block, grid=(1,))
        line = inspect.currentframe().f_lineno + 1
        compiled[rows, 1, 1](x[skip:], out, n, row_stride, strides, unused, block)
    assert all(finding.line == line for finding in report.findings)
    return [f"{f.kind} {f.message} {' '.join(f.notes)}" for f in report.findings], out


ALIGNED = {"one": 0, "strides": (1, 0)}


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        (ALIGNED | {"skip": 1}, "misaligned", "`x` starts 4 bytes past a multiple of 16"),
        (ALIGNED | {"n": 510}, "misaligned", "`n` is 510, which is no multiple of 16"),
        (ALIGNED | {"row_stride": 1025}, "misaligned", "uses 16-byte vectors"),
        (ALIGNED | {"skip": 1, "block": 256}, "misaligned", "uses 8-byte vectors"),
        ({"strides": (2, 1)}, "specialization", "`strides[0]` is 2"),
        ({"strides": (1, 0)}, "specialization", "`strides[1]` is 0"),
    ],
)
def test_a_broken_assumption_that_does_harm_is_an_error_at_the_launch(gpu, arguments, kind, text):
    (finding,), _ = launch(**arguments)
    assert finding.startswith(kind) and text in finding


@pytest.mark.parametrize(
    "arguments",
    [
        ALIGNED | {"skip": 4, "n": 496},  # still multiples of 16
        ALIGNED | {"n": 508, "row_stride": 1028},  # whole vectors of four
        ALIGNED | {"skip": 1, "n": 33, "block": 128},  # one lane for each thread
        ALIGNED | {"skip": 2, "block": 256},  # two
        ALIGNED | {"row_stride": 1025, "rows": 1},  # multiplied by zero
        {"skip": 1},  # rows of unknown alignment are never loaded as vectors
        {"unused": 5},
        {"unused": None},
        {"strides": (1, 7), "rows": 1},
    ],
)
def test_one_that_changes_nothing_is_not_reported(gpu, arguments):
    assert launch(**arguments)[0] == []


def test_the_results_are_the_gpus_and_the_trials_leave_no_trace(gpu):
    _, out = launch(strides=(2, 1))
    assert out[0, :512].tolist() == list(range(512)) and out[1, 0] == 1025
