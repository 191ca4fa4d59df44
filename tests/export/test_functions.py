"""What an exported function computes, against the function itself."""

import collections
import dataclasses
import math
import random as seeded

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.language import target_info

import tilewright as tw
from tests.conftest import ON_GPU
from tests.export import kernels
from tests.export.conftest import assert_same, random
from tests.export.kernels import add, add_kernel, softmax, total

pytestmark = pytest.mark.any_triton

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Summary:
    rows: int
    label: str


def test_a_chain_takes_any_size_layout_and_alignment(built):
    def chain(x, alpha):
        return softmax(add(add(x, x, alpha), x)), total((x * 0 + 1).int())

    library = built(chain, random(5, 12), 2.0, dynamic={"x": {0: True, 1: range(1, 65)}})
    for shape in (5, 12), (0, 7), (1, 1), (33, 64), (2, 16):
        assert_same(chain, library, random(*shape), -0.3)
    assert_same(chain, library, random(3 * 16 + 1)[1:].view(3, 16), 1.0)
    x = random(9, 4)
    assert torch.equal(library(alpha=1.0, x=x.T)[0], chain(x.T.contiguous(), 1.0)[0])
    with pytest.raises(tw.UsageError, match=r"`x.size\(1\)` must be from 1 to 64"):
        library(random(2, 65), 1.0)


def test_every_kind_of_argument_reaches_a_kernel(built):
    def both(x, n, r, flag):
        return kernels.scalars(x, n, r, flag), kernels.doubled_by_tiles(x)

    library = built(both, random(20, 32), 12345, 0.1, True)
    assert_same(both, library, random(20, 32), 12345, 0.1, True)
    assert_same(both, library, random(1, 4), 3 - 2**40, -7.3, False)
    assert_same(both, library, random(16, 48), 1, 1e-6, True)
    for unaligned in random(5, 7), random(33)[1:].view(4, 8):
        with pytest.raises(tw.UnsupportedError, match=r"kernels.py:\d+: .*16-byte aligned"):
            library(unaligned, 1, 1.0, True)


def test_arithmetic_follows_python(built):
    def formulas(a, b, r):
        whole = (
            a // b,
            a % b,
            -a // 3,
            a % -5,
            divmod(a, 7)[1],
            a >> 2,
            a << 3,
            a & b,
            a ^ 9,
            abs(a),
        )
        more = min(a, b, 4), max(a * a, b), triton.cdiv(a, 4), triton.next_power_of_2(abs(a) + 1)
        real = a / b, r * a - b, float(b) ** 2, math.sqrt(abs(r)), max(r, 0.5), int(r), round(r)
        return *whole, *more, *real, math.ceil(a / b), math.floor(r), a < b, (a > 0) + 1

    library, generator = built(formulas, 7, 2, 0.5), seeded.Random(0)
    for _ in range(300):
        a, b = (generator.randint(-(10**n), 10**n) for n in generator.choices(range(9), k=2))
        assert_same(formulas, library, a, b or 1, generator.choice((generator.uniform(-9, 9), 2.5)))
    with pytest.raises(tw.UnsupportedError, match="divides by zero"):
        library(1, 0, 1.0)
    with pytest.raises(tw.UnsupportedError, match="does not fit 64 bits"):
        library(2**40, 1, 1.0)


def test_views_fills_and_copies_need_no_callback(built):
    def function(x):
        framed = torch.zeros(len(x) + 2, x.shape[1], device=x.device)
        framed[1:-1], framed[0] = x, 3
        x[:, 0] = 1
        copies = x.T.contiguous(), x[:, ::2].clone(), x.half(), torch.cat([x, x], 1)
        made = torch.arange(x.numel(), device=x.device), torch.tensor([1.5, x.shape[0]]).cuda()
        others = Pair(functional.pad(x, (1, 2)), framed.T), None, x.shape, x.dtype
        return {"copies": copies, "made": made, "views": [x[-1:], framed[1:, 1:], *others]}

    library = built(function, random(5, 12))
    assert library.callbacks == []
    for shape in (5, 12), (0, 8), (1, 1), (3, 1), (16, 32):
        assert_same(function, library, random(*shape))
    x = random(4, 6)
    assert library(x)["views"][0].data_ptr() == x[3].data_ptr()
    expected = x.T.clone()
    expected[:, 0] = 1
    library(x.T)
    assert torch.equal(x.T, expected)


def test_item_gives_scalars_and_sizes(built):
    def function(x, counts):
        count = min(int(total(counts).item()), 40)
        filled = torch.full((count,), 2.0, device=x.device)
        return add(filled, filled, x[0].item()), x[: counts[0]], Summary(count, "found")

    def counts(*values):
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    library = built(function, random(4), counts(1, 2))
    for given in counts(1, 2), counts(0), counts(3, 90, 2):
        assert_same(function, library, random(9), given)


def test_torch_functions_can_stay_callbacks(built):
    def function(x, bias):
        y = torch.softmax(add(x, x) + bias, 1).mul_(2)
        return y.sort(1), y.cpu().sin(), add(y, y.cpu().cos().to(x.device)), y.cpu()[:, ::2]

    library = built(function, random(5, 12), random(1, 12), callbacks="all")
    assert library.callbacks == ["add", "softmax", "mul_", "sort", "sin", "cos"]
    for rows, columns in (5, 12), (0, 3), (1, 1):
        assert_same(function, library, random(rows, columns), random(1, columns))
    library.set_callback("sin", torch.zeros_like)
    assert not library(random(2, 3), random(1, 3))[1].any()
    library.set_callback("sin", lambda x: x[1:])
    with pytest.raises(tw.UsageError, match=r"`sin` must give a tensor of shape \[2, 3\]"):
        library(random(2, 3), random(1, 3))
    library.set_callback("sin", lambda x: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        library(random(2, 3), random(1, 3))


def test_common_ops_leave_sizes_dynamic(built):
    norm = torch.nn.LayerNorm(4, device="cuda")

    def function(x):
        ids = x[:, 0].gt(0).long()
        folds = x.sum(0), x.mean(-1, keepdim=True), x.argmax(1), x.topk(2), x.cumsum(0), x.var(1)
        layers = norm(x), functional.gelu(x), functional.embedding(ids, x), x @ x.T, x.softmax(0)
        moves = x.flip(0), x.repeat(2, 1), x.tril(), x[ids], x.swapaxes(0, 1), x.roll(1, 0)
        return folds, layers, moves, torch.where(x != 0, x, 1.0), functional.cross_entropy(x, ids)

    library = built(function, random(5, 4), dynamic={"x": [0]}, callbacks=False)
    with torch.no_grad():
        for x in random(5, 4), random(2, 4), random(33, 4):
            torch.testing.assert_close(library(x), function(x))


@torch.library.custom_op("tilewright_tests::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.copy_(torch.from_numpy(-x.cpu().numpy()))


negate.register_fake(lambda x: None)


def test_flags_and_axes_steer_a_callback_as_in_python(built):
    def steered(x, training, axis):
        return functional.dropout(x, 1.0, training).clone(), x.amax(axis)

    library = built(steered, random(3, 4), False, 0, dynamic=False)
    assert not library._manifest["limits"]
    for training, axis in (False, 0), (True, 1), (True, -2):
        assert_same(steered, library, random(3, 4), training, axis)


def test_numbers_that_a_callback_cannot_follow_are_limits(built):
    def limited(x, y, p, end, table):
        made = torch.arange(0, end, device=x.device), torch.arange(0.0, len(y), device=x.device)
        return functional.dropout(x, p), x.trace(), made, x * float(table[999])

    example = [random(3, 3), random(2), 0.0, 3.0, np.zeros(2000)]
    with pytest.warns(UserWarning, match="cannot vary"):
        library = built(limited, *example)
    library(*example)
    for place, other in enumerate([random(4, 4), random(3), 0.5, 5.0, np.eye(1, 2000, 999)[0]]):
        with pytest.raises(tw.TilewrightError, match=r"exported (only )?for"):
            library(*example[:place], other, *example[place + 1 :])


@triton.jit
def increment_kernel(x, BLOCK: tl.constexpr, out, n):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n, 0) + 1, at < n)


def test_writes_reach_a_reshaped_slice_from_a_kernel_compiled_by_hand(built):
    signature = {"x": "*fp32", "out": "*fp32", "n": "i32"}
    compiled = triton.compile(triton.compiler.ASTSource(increment_kernel, signature, {"BLOCK": 8}))

    def update(x, out):
        compiled[1, 1, 1](x, out[:, :2].reshape(-1, 2), 2)

    library = built(update, random(2), random(4, 4))
    for shape in (4, 4), (3, 5), (3, 2):
        assert_same(update, library, random(2), random(*shape))


def test_every_write_of_a_callback_is_kept(built):
    def function(x, listed, moments, statistics, scratch):
        torch._foreach_sub_(listed, [x, x])
        step, options = torch.ones((), device=x.device), {"amsgrad": False, "maximize": False}
        rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.0, "eps": 1e-8}
        state = moments[:1], moments[1:], [], [step]
        torch._fused_adamw_(listed[:1], [x], *state, **rates, **options)
        functional.batch_norm(x, *statistics, training=True)
        torch.sin(x, out=scratch)
        negate(x)
        x.data.add_(1)
        counter = torch.from_numpy(np.zeros(1, np.float32)).cuda()  # a new one in each call
        return add(counter, x[0, :1], out=counter)

    def arguments():
        tensors = [random(3, 4).abs() for _ in range(6)]
        return tensors[0], tensors[1:3], tensors[3:5], [random(4), random(4)], tensors[5]

    kept = ["batch_norm"] * ON_GPU  # whose last bits follow from the order of torch's sums
    library = built(function, *arguments(), dynamic=False, callbacks=kept)
    for _ in range(2):
        assert_same(function, library, *arguments())


def test_each_way_through_tests_of_sizes_is_exported(built):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return add(x, x)

    def function(x, repeats):
        n = x.numel()
        if n == 0:
            return x
        assert n != 13, "an unlucky size"
        for _ in range(repeats):
            x = Doubling.apply(x) if n > 100 else add(x, x, 3.0)
        out, block = torch.empty_like(x), min(64, max(16, triton.next_power_of_2(n)))
        add_kernel[(math.ceil(n / block),)](x, x, out, n, 1 / math.sqrt(n), block)
        return out

    library = built(function, random(37), 2)
    for n in 37, 0, 1, 20, 101, 5000:
        assert_same(function, library, random(n), 2)
    with pytest.raises(tw.UnsupportedError, match=r"test_functions.py:\d+: .*an unlucky size"):
        library(random(13), 2)
    with pytest.raises(tw.UnsupportedError, match=r"exported only for repeats == 2"):
        library(random(5), 3)


def test_autotuning_leaves_what_is_updated_in_place_right(built):
    library = built(kernels.increment, random(100), tune=False)
    for n in 100, 100, 0, 3000:
        x = torch.zeros(n, device="cuda")
        assert library(x) is x
        assert x.tolist() == [1] * n
    choices = library._instance.functions["choices"](library._handle).splitlines()
    assert {int(line.split()[1]) for line in choices} == {0, 100, 3000}


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.ModuleList([torch.nn.Linear(8, 1, device="cuda")])
        self.register_buffer("calls", torch.zeros(1 << 15, device="cuda"))

    def forward(self, x):
        weight = self.inner[0].weight
        kernels.increment_kernel.fn[(1,)](self.calls, 1, 32)
        return add(add(x, add(weight, weight, 2.0)), self.calls[:8])


def test_constants_are_named_folded_and_replaceable(built, tmp_path):
    module, x = Scaled(), random(8)
    library = built(module, x, dynamic=False, debug=True)
    assert library.constants == ["calls", "inner.0.weight"]
    assert (library.path / "Scaled.weights").stat().st_size < 1000  # zeros are not stored
    library.set_dump_folder(dumps := tmp_path / "dumps")
    for _ in range(3):
        assert_same(module, library, x)
    assert library.get_constant("calls")[0] == 3
    folders = sorted(dumps.iterdir())
    assert len(folders) == 1 + 3 * 3  # the weight's launch ran once
    assert [np.load(folders[4] / f"x.{when}.npy")[0] for when in ("before", "after")] == [1, 2]
    assert "alpha: float 2\n" in (folders[0] / "arguments.txt").read_text()

    with torch.no_grad():
        library.set_constant("inner.0.weight", module.inner[0].weight.copy_(random(1, 8)))
    assert_same(module, library, x)
    with pytest.raises(tw.UsageError, match=r"must be a tensor of float32\[1, 8\]"):
        library.set_constant("inner.0.weight", x)
    with pytest.raises(tw.UsageError, match=r"`x` must have shape \[8\], not \[9\]"):
        library(random(9))


@triton.jit
def gather_kernel(table, out, n, BLOCK: tl.constexpr):
    source, i = (
        tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)),
        tl.arange(0, BLOCK),
    )
    tl.store(out + tl.program_id(0) * n + i, tl.load(source + i, i < n, 0), i < n)


def test_tensors_in_a_table_of_addresses_keep_their_memory(built):
    def function(x):
        parts = add(x, x), add(x, x, 3.0), x
        table = torch.tensor([each.data_ptr() for each in parts], device=x.device)
        later, out = add(add(add(x, x, 5.0), x), x), x.new_empty(3, len(x))
        gather_kernel[(3,)](table, out, len(x), 64)
        return out, later

    library = built(function, random(9))
    for n in 9, 64:
        assert_same(function, library, random(n))


def test_jit_is_cached_and_follows_captured_tensors(cuda, monkeypatch):
    from tilewright.export.build import Builder

    weight = random(16)

    def function(x):
        return add(x, add(weight, weight))

    launcher = tw.export(function, (random(16),), jit=True)
    assert_same(function, launcher, random(16))
    weight.mul_(3)
    assert_same(function, launcher, random(16))
    monkeypatch.setattr(Builder, "build", None)
    assert_same(function, tw.export(function, (random(16),), jit=True), random(16))


@triton.jit
def asking_kernel(out, num_warps: tl.constexpr):
    tl.store(out, target_info.cuda_capability_geq(9, 0))
    tl.store(out + 1, tl.extra.cuda.num_warps())


def test_a_kernel_knows_its_target_and_its_options(built):
    def function(out):
        asking_kernel[(1,)](out, num_warps=2)

    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    built(function, out, dynamic=False)(out)
    assert out.tolist() == [torch.cuda.get_device_capability() >= (9, 0), 2]
