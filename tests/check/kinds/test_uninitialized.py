import pytest
import torch
import triton
import triton.language as tl


def half_written(dtype=torch.float32):
    x = torch.empty(16, dtype=dtype, device="cuda")
    x[:8] = 1
    return x


@triton.jit
def consume(x, table, out, used, HOW: tl.constexpr):
    i = tl.arange(0, 16)
    value = tl.load(x + i)  # here
    if HOW == "address":
        tl.store(out + i, tl.load(table + value, mask=i < used, other=0))
    elif HOW == "mask":
        tl.store(out + i, 1, mask=(value > 0) & (i < used))
    elif HOW == "branch":
        if tl.sum(tl.where(i < used, value, 0)) > 100:
            tl.store(out, 1)
    elif HOW == "divisor":
        tl.store(out + i, 10 // value, mask=i < used)
    else:
        tl.store(out + i, value * 2, mask=i < used)


@pytest.mark.parametrize("how", ["address", "mask", "branch", "divisor", "result"])
@pytest.mark.parametrize(("used", "kinds"), [(8, []), (9, ["uninitialized"])])
def test_an_unwritten_lane_counts_unless_it_is_discarded(seen, how, used, kinds):
    table, out = torch.zeros(2, 16, dtype=torch.int32, device="cuda")
    consume[(1,)](half_written(torch.int32), table, out, used, HOW=how)
    out.cpu()
    assert (seen.errors, seen.warnings) == (kinds, [])


@triton.jit
def double(x, out):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(x + i) * 2)  # here


@triton.jit
def negate(x, out):
    i = tl.arange(0, 16)
    tl.store(out + i, -tl.load(x + i))


READERS = {
    "nothing": (lambda out: None, []),
    "the written half": (lambda out: out[:8].sum(), []),
    "where": (lambda out: torch.where(torch.arange(16, device="cuda") < 8, out, 0).cpu(), []),
    "a copy's written half": (lambda out: out.clone().half()[:8].tolist(), []),
    "after an overwrite": (lambda out: (out[8:].zero_(), out.sum()), []),
    "a sum": (lambda out: out.sum(), ["uninitialized"]),
    "one item": (lambda out: out[12].item(), ["uninitialized"]),
    "a copy": (lambda out: torch.cat([out, out]).cpu(), ["uninitialized"]),
}


@pytest.mark.parametrize(("read", "kinds"), READERS.values(), ids=READERS)
def test_a_result_counts_when_torch_reads_it_and_is_blamed_on_the_first_load(seen, read, kinds):
    middle, out = torch.empty(16, device="cuda"), torch.empty(16, device="cuda")
    double[(1,)](half_written(), middle)
    negate[(1,)](middle, out)
    read(out)
    assert (seen.errors, seen.warnings) == (kinds, [])


@triton.jit
def lookup(index, table, out):
    i = tl.arange(0, 16)
    tl.store(out + i, tl.load(table + tl.load(index + i)))


def test_a_later_launch_blames_the_first_load(seen):
    index, table = torch.zeros(2, 16, dtype=torch.int32, device="cuda")
    double[(1,)](half_written(torch.int32), index)
    lookup[(1,)](index, table, torch.empty_like(table))
    assert (seen.errors, seen.only.kernel) == (["uninitialized"], "double")


@triton.jit
def accumulate(total, HOW: tl.constexpr):
    if HOW == "add":
        tl.atomic_add(total, 1.0)  # here
    else:
        tl.atomic_xchg(total.to(tl.pointer_type(tl.int32)), 1)


@pytest.mark.parametrize(("how", "kinds"), [("add", ["uninitialized"]), ("exchange", [])])
def test_an_atomic_reads_what_it_updates(seen, how, kinds):
    total = torch.empty(1, device="cuda")
    accumulate[(4,)](total, HOW=how)
    total.item()
    assert (seen.errors, seen.warnings) == (kinds, [])


@triton.jit
def fill(out, count):
    i = tl.arange(0, 16)
    tl.store(out + i, 1.0, mask=i < count)  # here


@pytest.mark.parametrize(("count", "kinds"), [(16, []), (15, ["uninitialized"])])
def test_an_output_that_no_program_wrote_is_a_warning(seen, count, kinds):
    out = torch.empty(16, device="cuda")
    fill[(1,)](out, count)
    out.sum()
    assert (seen.errors, seen.warnings) == ([], kinds)


@triton.jit
def product(a, b, out, rows):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    left = tl.load(a + i * 16 + j)  # here
    tl.store(out + i * 16 + j, tl.dot(left, tl.load(b + i * 16 + j)), mask=i < rows)


@pytest.mark.parametrize(("rows", "kinds"), [(5, []), (6, ["uninitialized"])])
def test_a_dot_spreads_an_unwritten_lane_along_its_row_only(seen, rows, kinds):
    a, out = torch.empty(16, 16, device="cuda"), torch.zeros(16, 16, device="cuda")
    a[:5], a[5, :15] = 1, 1
    product[(1,)](a, torch.ones(16, 16, device="cuda"), out, rows)
    out.cpu()
    assert seen.errors == kinds


@triton.jit
def without_other(x, out, count, stored, SUM: tl.constexpr):
    i = tl.arange(0, 16)
    value = tl.load(x + i, mask=i < count)  # here
    tl.store(out + i, value + tl.sum(value) if SUM else value, mask=i < stored)


@pytest.mark.parametrize(
    ("stored", "total", "kinds"),
    [(10, False, []), (11, False, ["uninitialized"]), (10, True, ["uninitialized"])],
)
def test_a_lane_without_other_is_zero_and_a_warning(seen, stored, total, kinds):
    out = torch.zeros(16, device="cuda")
    without_other[(1,)](torch.ones(10, device="cuda"), out, 10, stored, SUM=total)
    assert (seen.errors, seen.warnings) == ([], kinds)
    assert out.sum() == (110 if total else 10)


@triton.jit
def same_mask(x, out, count, LEAK: tl.constexpr):
    i = tl.arange(0, 16)
    value = tl.load(x + i, mask=i < count)  # here
    kept = tl.where(i < count, 0.0, value) if LEAK else tl.where(i < count, value, 0.0)
    tl.store(out + i, kept)


@pytest.mark.parametrize("leak", [False, True])
def test_only_the_live_side_of_the_same_mask_is_safe(seen, leak):
    same_mask[(1,)](torch.ones(10, device="cuda"), torch.zeros(16, device="cuda"), 10, LEAK=leak)
    assert seen.warnings == ["uninitialized"] * leak
