import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def hinted_copy(x, out, source, target, count):
    i = tl.arange(0, 1024)
    tile = tl.load(x + tl.multiple_of(source + 0, 16) + i, mask=i < count, other=0)  # here
    tl.store(out + tl.multiple_of(target + 0, 16) + i, tile, mask=i < count)  # here


@pytest.mark.parametrize(
    ("source", "target", "count", "kinds"),
    [
        (32, 48, 1024, []),
        (4, 8, 1024, []),  # false, but still a whole number of vectors
        (3, 0, 1024, ["misaligned"]),
        (0, 2, 1024, ["misaligned"]),
        (3, 2, 1001, []),  # the GPU uses no vectors under this mask
    ],
)
def test_a_false_multiple_of(seen, source, target, count, kinds):
    x, out = torch.randn(2, 2048, device="cuda")
    hinted_copy[(1,)](x, out, source, target, count)
    assert seen.errors == kinds
    assert torch.equal(out[target:][:count], x[source:][:count])


@triton.jit
def wrapped_columns(x, out, width, stored, BLOCK: tl.constexpr):
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wrapped = tl.max_contiguous(tl.multiple_of(col % width, BLOCK), BLOCK)
    row = tl.arange(0, 16)[:, None]
    tile = tl.load(x + row * 128 + wrapped[None, :])  # here
    tl.store(out + row * 128 + col[None, :], tile, mask=col[None, :] < stored)


@pytest.mark.parametrize(("stored", "kinds"), [(101, []), (128, ["misaligned"])])
def test_a_hint_may_be_false_on_discarded_lanes(seen, stored, kinds):
    x, out = torch.zeros(2, 16, 128, device="cuda")
    wrapped_columns[(2,)](x, out, 101, stored, BLOCK=64)
    assert seen.errors == kinds


@triton.jit
def claimed_contiguous(x, index, out):
    i = tl.arange(0, 512)
    at = tl.max_contiguous(tl.multiple_of(tl.load(index + i), 4), 4)
    tl.store(out + i, tl.load(x + at))  # here


@pytest.mark.parametrize("swap", [False, True])
def test_a_false_max_contiguous_changes_what_is_read(seen, swap):
    index = torch.arange(512, device="cuda").view(-1, 4).flip(0)
    index = index[:, [0, 2, 1, 3]].contiguous() if swap else index
    claimed_contiguous[(1,)](torch.ones(512, device="cuda"), index, torch.ones(512, device="cuda"))
    assert seen.errors == ["misaligned"] * swap


@triton.jit
def word_at(raw, out, offset):
    tl.store(out, tl.load((raw + offset).to(tl.pointer_type(tl.int32))))  # here


@pytest.mark.parametrize(("offset", "kinds"), [(8, []), (6, ["misaligned"])])
def test_a_pointer_must_suit_its_type(seen, offset, kinds):
    raw = torch.zeros(16, dtype=torch.uint8, device="cuda")
    word_at[(1,)](raw, torch.zeros(1, dtype=torch.int32, device="cuda"), offset)
    assert seen.errors == kinds


@triton.jit
def copy_tile(x, target, stride, column):
    source = tl.make_tensor_descriptor(x, [16, 16], [stride, 1], [8, 8])
    target.store([0, 0], source.load([0, column]))  # here


@pytest.mark.parametrize(
    ("start", "stride", "column", "word"),
    [(4, 20, 4, None), (1, 20, 4, "base"), (4, 18, 4, "stride"), (4, 20, 2, "offset")],
)
def test_a_descriptor_is_made_of_16_bytes(seen, start, stride, column, word):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    target = TensorDescriptor.from_tensor(torch.empty(8, 8, device="cuda"), [8, 8])
    copy_tile[(1,)](torch.ones(400, device="cuda")[start:], target, stride, column)
    assert seen.errors == (["misaligned"] if word else [])
    assert not word or word in seen.only.message
