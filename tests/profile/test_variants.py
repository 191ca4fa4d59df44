"""What a compiled kernel needs, and how well each of its lines uses memory."""

import ctypes
import linecache
import random
import subprocess
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from benchmarks.profiler.explanations import resources_in_cubin
from tests.profile import kernels
from tests.profile.stand_in import HEADERS
from tilewright.hardware import find_gpu
from tilewright.occupancy import programs_per_sm
from tilewright.profile.diagnose import costs

pytestmark = pytest.mark.usefixtures("gpu")


@triton.jit
def accesses(x, index, out, stride, one, odd, aligned, bound):
    i, row = tl.arange(0, 512), tl.program_id(0)
    total = tl.load(x + row * 512 + i)  # whole
    total += tl.load(x + i * stride)  # stride
    total += tl.load(x + 16 + i * 2)  # pairs
    total += tl.load(x + tl.load(index + i))  # gather
    total += tl.load(x + 32 + i, i < bound)  # mask
    total += tl.load(x + row * odd + i)  # alignment
    total += tl.load(x + row * aligned + i)  # hint
    total += tl.load(x + tl.multiple_of(row * aligned + 4096, 8) + i)  # hinted
    total += tl.load(x + 48 + i * (one // 3))  # contiguity
    total += tl.sum(tl.load(x + 64 + tl.arange(0, 128)), 0)  # tile
    tl.store(out + row * 512 + i, total * tl.load(x + row))  # scalar


@pytest.fixture(scope="module")
def lines(gpu):
    with tw.profile() as p:
        x, out = torch.ones(1 << 16, device="cuda"), torch.empty(4, 512, device="cuda")
        index = torch.randperm(512, device="cuda") * 8
        for _ in range(3):
            accesses[(4,)](x, index, out, 64, 3, 513, 520, 500)
        index.zero_()
    (variant,), row = p.variants, p.kernel("accesses")
    assert sum(each.bytes for each in variant.lines) == row.bytes and variant.notes == []
    assert sum(each.flops for each in variant.lines) == row.flops
    return {linecache.getline(x.file, x.line).rpartition("# ")[2].strip(): x for x in variant.lines}


@pytest.mark.parametrize(
    ("comment", "vector_bytes", "reason"),
    [
        ("whole", 16, ""),
        ("stride", 4, "stride"),
        ("pairs", 4, "stride"),
        ("gather", 4, "gather"),
        ("mask", 4, "mask"),
        ("alignment", 4, "alignment"),
        ("hint", 4, "hint"),
        ("hinted", 16, ""),
        ("contiguity", 4, "hint"),
        ("tile", 4, "tile"),
        ("scalar", 4, "scalar"),
    ],
)
def test_why_a_load_is_not_vectorised(lines, comment, vector_bytes, reason):
    (load,) = (a for a in lines[comment].accesses if (a.kind, a.tensor) == ("load", "x"))
    assert (load.vector_bytes, load.reason) == (vector_bytes, reason)


def test_the_counts_and_sectors_of_lines(lines):
    def use(comment):
        return next(each.sector_use for each in lines[comment].accesses if each.tensor == "x")

    assert [use(each) for each in ("whole", "stride", "gather", "tile")] == [1, 1 / 8, 1 / 8, 1]
    assert "256 bytes apart" in lines["stride"].accesses[0].explanation
    assert (lines["mask"].bytes, lines["gather"].bytes) == (12 * 500 * 4, 12 * 512 * (4 + 8))
    assert (lines["whole"].flops, lines["stride"].flops) == (0, 12 * 512)


@triton.jit
def mixed(x, index, out, turns):
    i, total = tl.arange(0, 256), tl.zeros((256,), tl.float32)
    for shift in tl.static_range(2):
        total += tl.load(x + shift + i)
    for turn in range(turns):
        total += tl.load(x + 8 * turn * tl.load(index + i) + i)
    tl.store(out + i, total * tl.load(x + 512))


def test_sectors_are_pooled_over_unrolled_copies_turns_and_warps():
    with tw.profile() as p:
        x, index = torch.ones(1 << 15, device="cuda"), torch.randperm(256, device="cuda") * 32
        mixed[(1,)](x.repeat(8), index, x, 2)
    unrolled, gathered, scalar = (
        each for line in p.variants[0].lines for each in line.accesses if each.tensor == "x"
    )
    # Two lanes a thread. The aligned copy has one request a warp, and the other has two.
    assert (unrolled.sectors, unrolled.vector_bytes) == (4 * (8 + 8 + 9), 4)
    assert unrolled.sector_use == pytest.approx(2 * 1024 / 32 / unrolled.sectors)
    assert gathered.reason == "gather"  # though its first turn is contiguous
    assert (scalar.bytes, scalar.sectors) == (4, 4)


@triton.jit
def tile_copy(x, out, row_stride, column_stride, tiles):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    values = tl.load(x + rows * row_stride + columns * column_stride) + tiles.load([0, 0])
    tl.store(out + rows * 32 + columns, values)


def test_a_transposed_tile_is_whole_and_a_descriptor_is_tmas():
    with tw.profile() as p:
        x = torch.ones(32, 32, device="cuda")
        tile_copy[(1,)](x, x.clone(), *x.T.stride(), TensorDescriptor.from_tensor(x, [32, 32]))
    found = [
        (a.vector_bytes, a.sector_use, a.reason) for x in p.variants[0].lines for a in x.accesses
    ]
    assert found == [(16, 1, ""), (None, 1, "tma"), (16, 1, "")]


@triton.jit
def walk(x, turns, WRITES: tl.constexpr):
    at, total = x + tl.arange(0, 32), tl.zeros((32,), tl.float32)
    for turn in range(turns):
        total += tl.load(at + turn * 32)
        if WRITES:
            tl.store(at + turns * 32, total)
    tl.store(at, total)


@pytest.mark.any_triton
def test_the_loads_of_a_loop_overlap_unless_it_writes():
    def time_ns(writes):
        with tw.profile() as p:
            walk[(1,)](torch.empty(1 << 16, device="cuda"), 200, writes, num_warps=1)
        return p.step.gpu_ns

    assert time_ns(True) > 200 * costs.L2_LATENCY_NS > 3 * time_ns(False)


@triton.jit
def carried(x, turns):
    at = x + tl.arange(0, 1024)
    total = tl.load(at)
    for turn in range(turns):
        total = total * total + tl.load(at + turn * 1024)
    tl.store(at, total - tl.sum(total, 0))


def test_resources_are_those_of_tritons_own_cubin():
    with tw.profile() as p:
        x = torch.ones(4096, device="cuda")
        compiled = carried[(1,)](x, 4, num_warps=1, maxnreg=32)
    (variant,) = p.variants
    assert (variant.registers, variant.spill_bytes) == resources_in_cubin(compiled.asm["cubin"])
    assert variant.spill_bytes > 0 and (variant.occupancy, variant.limiter) == (0.5, "blocks")
    assert (variant.waves, variant.last_wave_idle) == (1 / 4224, 1 - 1 / 4224)


@pytest.mark.any_triton
def test_occupancy_is_that_of_nvidias_calculator(tmp_path):
    source, path = Path(__file__).with_name("occupancy.cpp"), tmp_path / "occupancy.so"
    subprocess.run(["c++", "-shared", "-fPIC", f"-I{HEADERS}", source, "-o", path], check=True)
    theirs, choose = ctypes.CDLL(str(path)).blocks_per_sm, random.Random(0)
    for gpu in map(find_gpu, ("t4", "a100", "a10", "l4", "h100", "b200", "rtx5090")):
        limits = gpu.max_threads_per_sm, gpu.shared_bytes_per_block, gpu.shared_bytes_per_sm
        for _ in range(500):
            warps, registers = choose.choice((1, 2, 4, 8, 12, 16, 32)), choose.randint(8, 255)
            shared_bytes = choose.randint(0, gpu.shared_bytes_per_block >> choose.randint(0, 9))
            expected = theirs(*gpu.capability, *limits, warps * 32, registers, shared_bytes)
            found, _ = programs_per_sm(gpu, warps, registers, shared_bytes)
            assert found == expected, (gpu.name, warps, registers, shared_bytes)


@pytest.mark.any_triton
def test_what_cannot_be_known_says_why():
    with tw.profile() as p:
        x, lengths = torch.ones(2, 64, device="cuda"), torch.ones(2, dtype=torch.int64).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernels.double_some[(2,)](x, lengths)
        graph.replay()
    (variant,) = p.variants
    assert variant.registers and variant.lines == [] and p.advice == []
    assert "launched only into a graph" in variant.notes[0] and variant.notes[0] in str(p)
