"""Atomics, pointers as values, block pointers and descriptors, against torch."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw

has_block_pointers = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="Triton 3.9 dropped them"
)
has_atomic_loads = pytest.mark.skipif(not hasattr(tl, "atomic_load"), reason="new in Triton 3.9")

pytestmark = pytest.mark.usefixtures("checked")


def small_numbers(*shape, dtype=torch.int32):
    least = -4 if dtype.is_signed else 0
    return torch.randint(least, 5, shape).to(dtype).cuda()


@triton.jit
def scatter(update: tl.constexpr, out, index, values, n):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    update(out + tl.load(index + i), tl.load(values + i), mask=i < n)


COMBINE = {
    "add": lambda a, b: a + b,
    "max": max,
    "min": min,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
}
WIDE = [torch.int32, torch.uint32, torch.int64, torch.float32, torch.float64]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(("add", dtype) for dtype in (*WIDE, torch.float16, torch.bfloat16)),
        *((name, dtype) for name in ("max", "min") for dtype in WIDE),
        *((name, torch.int32) for name in ("and", "or", "xor")),
    ],
    ids=str,
)
def test_atomics_count_every_lane_that_shares_an_address(name, dtype):
    out, values = small_numbers(8, dtype=dtype), small_numbers(64, dtype=dtype)
    index, expected = torch.randint(0, 8, (64,)).cuda(), out.tolist()
    for at, value in zip(index[:50].tolist(), values[:50].tolist(), strict=True):
        expected[at] = COMBINE[name](expected[at], value)
    scatter[(4,)](getattr(tl, f"atomic_{name}"), out, index, values, 50)
    assert out.tolist() == expected


def test_atomics_return_what_they_replace():
    @triton.jit
    def kernel(cells, tickets, swapped):
        ticket = tl.atomic_add(cells, 1)
        tl.store(tickets + ticket, tl.atomic_xchg(cells + 1, ticket + 1))
        tl.store(swapped + ticket, tl.atomic_cas(cells + 2, 0, 7))

    cells, tickets, swapped = torch.zeros(3, 40, dtype=torch.int32, device="cuda")
    kernel[(40,)](cells, tickets, swapped)
    assert sorted([*tickets.tolist(), cells[1].item()]) == list(range(41))
    assert sorted(swapped.tolist()) == [0] + [7] * 39


@has_atomic_loads
def test_atomic_store_load_and_poll():
    @triton.jit
    def kernel(data, flags, out):
        if tl.program_id(0) == 0:
            tl.atomic_poll(flags, 1)
            tl.store(out, tl.load(data))
            tl.store(out + 1, tl.atomic_load(flags))
            tl.store(out + 2, tl.atomic_poll(flags + 1, 1, timeout_ns=100))
        else:
            tl.store(data, 7)
            tl.atomic_store(flags, 1)

    data, flags, out = (torch.full((3,), 5, dtype=torch.int32, device="cuda") for _ in range(3))
    kernel[(2,)](data, flags, out)
    assert out.tolist() == [7, 1, 0]


def test_pointers_are_loaded_chosen_and_cast():
    @triton.jit
    def kernel(table, fallback, out, n):
        i = tl.arange(0, 4)
        loaded = tl.load(table + i, mask=i < n, other=0).to(tl.pointer_type(tl.int32))
        chosen = tl.where(i < n, loaded, fallback)
        tl.store(out + i, tl.load(chosen.to(tl.pointer_type(tl.int16)) + 1))

    tensors = [torch.tensor([n << 16], dtype=torch.int32, device="cuda") for n in (3, 5, 7, 9)]
    table = torch.tensor([x.data_ptr() for x in tensors[:3]], device="cuda")
    out = torch.empty(4, dtype=torch.int16, device="cuda")
    kernel[(1,)](table, tensors[3], out, 3)
    assert out.tolist() == [3, 5, 7, 9]


def test_booleans_take_a_byte_each():
    @triton.jit
    def kernel(x, out):
        i = tl.arange(0, 8)
        tl.store(out + i, ~tl.load(x + i, mask=i < 5, other=True))

    x, out = small_numbers(5) > 0, torch.empty(8, dtype=torch.bool, device="cuda")
    kernel[(1,)](x, out)
    assert out.view(torch.uint8).tolist() == [*(~x).tolist(), 0, 0, 0]


def padded(x, rows, columns, filler):
    return torch.nn.functional.pad(x, (0, columns - x.shape[1], 0, rows - x.shape[0]), value=filler)


@has_block_pointers
@pytest.mark.parametrize(("padding", "filler"), [("zero", 0), ("nan", math.nan)])
def test_block_pointers_advance_and_pad(padding, filler):
    @triton.jit
    def transpose(x, out, PADDING: tl.constexpr):
        source = tl.make_block_ptr(x, (6, 11), (1, 6), (0, 0), (8, 4), (0, 1))
        target = tl.make_block_ptr(out, (7, 14), (14, 1), (0, 0), (8, 4), (1, 0))
        for _ in range(4):
            tile = tl.load(source, boundary_check=(0, 1), padding_option=PADDING)
            tl.store(target, tile, boundary_check=(0, 1))
            source, target = source.advance((0, 4)), target.advance((0, 4))

    x, out = torch.randn(11, 6, device="cuda"), torch.empty(7, 14, device="cuda")
    transpose[(1,)](x, out, padding)
    torch.testing.assert_close(out, padded(x.T, 7, 14, filler), equal_nan=True)


@triton.jit
def copy_blocks(source, target):
    at = [tl.program_id(0) * 8, tl.program_id(1) * 16]
    target.store(at, source.load(at))


@pytest.mark.parametrize(("padding", "filler"), [("zero", 0), ("nan", math.nan)])
def test_descriptors_from_the_host_pad_and_clip(padding, filler):
    x, out = torch.randn(11, 20, device="cuda"), torch.empty(13, 24, device="cuda")
    source = TensorDescriptor(x, x.shape, x.stride(), [8, 16], padding)
    copy_blocks[(2, 2)](source, TensorDescriptor.from_tensor(out, [8, 16]))
    torch.testing.assert_close(out, padded(x, 13, 24, filler), equal_nan=True)


@pytest.mark.skipif(not hasattr(TensorDescriptor, "round_f32_to_tf32"), reason="not in Triton 3.6")
def test_a_descriptor_may_round_to_tf32():
    x, out = torch.randn(8, 16, device="cuda"), torch.empty(8, 16, device="cuda")
    source = TensorDescriptor(x, x.shape, x.stride(), [8, 16], round_f32_to_tf32=True)
    copy_blocks[(1, 1)](source, TensorDescriptor.from_tensor(out, [8, 16]))
    # float16 has as many digits, and the factor keeps these numbers clear of its subnormals.
    assert torch.equal(out, (x * 1024).half().float() / 1024)


@pytest.fixture
def scratch_allocator():
    """Descriptors that a kernel makes need scratch memory."""
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))


def test_a_descriptor_made_in_the_kernel_starts_before_its_tensor(scratch_allocator):
    @triton.jit
    def kernel(x, out):
        source = tl.make_tensor_descriptor(x, [2, 3, 8], [24, 8, 1], [1, 4, 8])
        tl.store(out + tl.arange(0, 32), source.load([1, -1, 0]).ravel())

    x, out = small_numbers(2, 3, 8), small_numbers(4, 8)
    kernel[(1,)](x, out)
    assert out.tolist() == [[0] * 8, *x[1].tolist()]


@pytest.mark.parametrize("name", COMBINE)
def test_descriptors_reduce_into_memory(name):
    @triton.jit
    def kernel(source, target, NAME: tl.constexpr):
        getattr(target, NAME)([0, 0], source.load([tl.program_id(0) * 8, 0]))

    x, out = small_numbers(16, 8), small_numbers(8, 8)
    combine, cells = COMBINE[name], zip(*torch.cat([out, x]).view(3, 64).tolist(), strict=True)
    expected = [combine(combine(a, b), c) for a, b, c in cells]
    kernel[(2,)](*(TensorDescriptor.from_tensor(t, [8, 8]) for t in (x, out)), f"atomic_{name}")
    assert out.ravel().tolist() == expected


@pytest.mark.options(target="b200")
def test_descriptors_gather_and_scatter_rows():
    @triton.jit
    def kernel(source, target, rows):
        i = tl.arange(0, 8)
        target.scatter(source.gather(tl.load(rows + i), 8), 7 - i, 0)

    x, out = torch.randn(10, 20, device="cuda"), torch.empty(8, 16, device="cuda")
    rows = torch.tensor([3, 3, 0, 9, 10, 1, 11, 2], dtype=torch.int32, device="cuda")
    kernel[(1,)](*(TensorDescriptor.from_tensor(t, [1, 16]) for t in (x, out)), rows)
    assert torch.equal(out, padded(x, 12, 24, 0)[rows, 8:].flip(0))


@triton.jit
def accumulate_rows(values, targets, out, seen, PEEK: tl.constexpr):
    program, columns = tl.program_id(0), tl.arange(0, 64)[None, :]
    rows = program * 16 + tl.arange(0, 16)[:, None]
    tl.atomic_add(
        out + tl.load(targets + rows) * 64 + columns, tl.load(values + rows * 64 + columns)
    )
    if PEEK and program % 7 == 0:
        tl.store(seen + program, tl.atomic_add(out, 0.0))


@pytest.mark.parametrize("peek", [False, True])
def test_threads_add_floats_in_the_order_of_the_programs(gpu, peek):
    results = []
    for threads in 1, 3:
        with tw.check(threads=threads) as report:
            torch.manual_seed(0)
            values = torch.randn(32000, 64, device="cuda")
            targets = torch.randint(5, (32000,), device="cuda")
            out, seen = torch.zeros(5 * 64, device="cuda"), torch.zeros(2000, device="cuda")
            accumulate_rows[(2000,)](values, targets, out, seen, peek)
            results.append(torch.cat([out, seen]).cpu())
        assert not report.findings
    assert torch.equal(*results)
