"""`tw.fuse` keeps a function's meaning, and fuses what it can."""

import random
import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from benchmarks import random_kernels
from tests.fuse import programs
from tests.fuse.kernels import (
    affine,
    axpy,
    copy_tile,
    row_sums,
    specialised_copy,
    square_product,
    through_table,
)
from tilewright.capture import deferral, tables
from tilewright.fuse import schedule, window

pytestmark = pytest.mark.usefixtures("cuda")


def ones(count, size=64):
    return [torch.ones(size, device="cuda") for _ in range(count)]


def add_into(x, y, **options):
    return axpy[(triton.cdiv(x.numel(), 64),)](x, y, 1.0, x.numel(), **options)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_with_aliasing_keep_their_bits(seed):
    plain, fused = programs.buffers(seed), programs.buffers(seed)
    expected = programs.flattened(plain, programs.run(seed, plain))
    assert torch.equal(programs.flattened(fused, tw.fuse(programs.run)(seed, fused)), expected)


def test_different_kernels_share_a_launch_and_dependent_ones_follow():
    @tw.fuse
    def layers(xs, scale):
        """Two steps for each tensor."""
        sums = []
        for x in xs:
            half, total = torch.empty_like(x), x.new_empty(1)
            affine[(1,)](x, half, scale, 64, 1, BLOCK=64)
            row_sums[(1,)](half, total, 64, 64)
            add_into(shared, x)
            sums.append(total)
        return sums

    (shared,) = ones(1)
    for scale in 1.0, 2.0:
        xs = ones(20)
        assert [total.item() for total in layers(xs, scale)] == [64 * (0.5 + scale)] * 20
        assert all(x.eq(2).all() for x in xs)
        assert layers.launches == 2
    text = layers.explain()
    assert "60 pieces of work ran as 2 launches" in text
    assert "20 x row_sums at test_function.py:" in text
    assert "reads `x`, which overlaps `out` that affine at test_function.py" in text
    assert layers.__doc__ == "Two steps for each tensor."


def test_it_decorates_methods_and_nests():
    class Model:
        @tw.fuse
        def update(self, xs, ys):
            tw.fuse(add_into)(xs[0], ys[0])
            tw.foreach(axpy, 1, xs[1:], ys[1:], 1.0, 64)

    ys = ones(3)
    Model().update(ones(3), ys)
    assert Model.update.launches == 1, Model.update.explain()
    assert all(y.eq(2).all() for y in ys)


def test_a_torch_op_waits_only_for_what_it_touches():
    (x, y, z, other) = ones(4)

    @tw.fuse
    def step(read):
        add_into(x, y)
        total = read.sum()
        add_into(x, z)
        return total

    assert (step(other).item(), step.launches) == (64, 1)
    assert (step(x).item(), step.launches) == (64, 1)
    assert (step(y).item(), step.launches) == (4 * 64, 2)
    assert "comes after `sum.default` at test_function.py" in step.explain()


@pytest.mark.parametrize(
    "look",
    [
        lambda y: y.tolist()[0],
        lambda y: y.cpu()[0].item(),
        lambda y: float(repr(y)[8]),
        lambda y: y.view(8, 8).T.reshape(-1)[0].item(),
        lambda y: torch.mv(y[None], y / 128, out=y.new_empty(1)).item(),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_way_to_look_sees_the_result(look, mode):
    x, y = ones(2)

    def step():
        add_into(x, y)
        return look(y)

    with mode():
        assert tw.fuse(step)() == 2


def test_memory_outlives_a_tensor_that_is_given_other_data():
    x, y = ones(2)

    @tw.fuse
    def step():
        add_into(x, y)
        x.data = x.new_zeros(64)
        return [x.new_full((64,), 7.0) for _ in range(4)]

    step()
    assert y.eq(2).all()


def test_what_came_before_an_exception_has_run():
    x, y = ones(2)
    with pytest.raises(ZeroDivisionError):
        tw.fuse(lambda: (add_into(x, y), 1 / 0))()
    assert y.eq(2).all()


def test_a_kernel_with_specialised_warps_is_launched_alone():
    x, *outs = ones(3)
    step = tw.fuse(lambda: [specialised_copy[(1,)](x, out, 2) for out in outs])
    step()
    assert step.launches == 2 and "its warps are specialised" in step.explain()


def test_a_kernel_that_follows_addresses_is_a_barrier():
    x, y, out = ones(3)
    table = torch.tensor([y.data_ptr()], device="cuda")
    step = tw.fuse(lambda: (add_into(x, y), through_table[(1,)](table, out), add_into(x, y)))
    step()
    assert (out[0].item(), y[0].item(), step.launches) == (2, 3, 3)
    assert "is not fused: it follows addresses that are not arguments" in step.explain()


def test_a_launch_that_cannot_be_fused_still_lets_the_others_meet():
    (x,), ys, outs = ones(1), ones(3), ones(3)

    @tw.fuse
    def step():
        for y, out in zip(ys, outs, strict=True):
            add_into(x, y)
            copy_tile[(1,)](TensorDescriptor.from_tensor(y, [16]), out)
            add_into(x, out)

    step()
    assert [out[15:17].tolist() for out in outs] == [[3, 2]] * 3
    assert step.launches == 1 + 3 + 1
    assert "`source` is a descriptor made on the host" in step.explain()


def test_launches_stay_apart_where_fusing_would_cost():
    x, *ys = ones(4)
    a, out = (torch.ones(128, 128, device="cuda", dtype=torch.float16) for _ in range(2))

    @tw.fuse
    def step():
        add_into(x, ys[0])
        add_into(x, ys[1], num_warps=2)
        square_product[(1,)](a, a, out, 128)
        add_into(x, ys[2])

    step()
    assert step.launches == 3
    assert out.eq(128).all() and all(y.eq(2).all() for y in ys)
    assert "num_warps=2" in step.explain()
    assert "square_product would cut the occupancy of axpy" in step.explain()


def test_compiled_kernels_and_matmuls_are_heard():
    x, *ys = ones(4)
    a, b = torch.randn(4, 16, 64, device="cuda").half(), torch.randn(64, 64, device="cuda").half()

    def step():
        kernel = add_into(x, ys[0])
        for y in ys[1:]:
            kernel[1, 1, 1](x, y, 1.0, 64, 64)
        return [tw.matmul(rows, b, plan={"tma": False}) for rows in a]

    expected, fused = step(), tw.fuse(step)
    assert all(map(torch.equal, fused(), expected))
    assert all(y.eq(3).all() for y in ys)
    assert fused.launches <= 2


def test_streams_keep_their_order():
    x, y, z = ones(3)
    side = torch.cuda.Stream()

    @tw.fuse
    def step():
        add_into(x, y)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            add_into(y, z)
        torch.cuda.current_stream().wait_stream(side)
        add_into(z, x)

    step()
    assert (x[0].item(), step.launches) == (4, 3)


def test_in_a_cuda_graph():
    xs, ys = ones(3), ones(3)

    @tw.fuse
    def step():
        for x, y in zip(xs, ys, strict=True):
            add_into(x * 2, y)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    xs[1].fill_(10)
    graph.replay()
    assert ([y[0].item() for y in ys], step.launches) == ([5, 23, 5], 2)


def test_autograd_sees_through_it():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x.clone()
            add_into(x, out)
            return out

        @staticmethod
        def backward(ctx, grad):
            return Doubled.forward(None, grad.contiguous())

    x = torch.randn(64, device="cuda", requires_grad=True)
    tw.fuse(lambda: (Doubled.apply(x * 3) * x).sum().backward())()
    torch.testing.assert_close(x.grad, 12 * x)


def test_a_compiled_function_inside():
    x, y = ones(2)
    triple = torch.compile(lambda t: t * 3, backend="eager")
    assert tw.fuse(lambda: (add_into(x, y), triple(y))[1])().eq(6).all()


def test_other_threads_launch_as_usual():
    x, y, z = ones(3)

    @tw.fuse
    def step():
        add_into(x, y)
        worker = threading.Thread(target=add_into, args=(x, z))
        worker.start()
        worker.join()

    step()
    assert y.eq(2).all() and z.eq(2).all()
    assert "1 piece of work" in step.explain()


def test_mistakes():
    with pytest.raises(tw.UsageError, match="takes a function"):
        tw.fuse(3)
    with pytest.raises(tw.UsageError, match="has been called"):
        tw.fuse(print).explain()
    with pytest.raises(ValueError, match="cpu tensor"):
        tw.fuse(add_into)(torch.ones(64), *ones(1))


@pytest.mark.any_triton
def test_random_kernels_give_the_same_bits_fused(cuda, tmp_path):
    """They have loops, branches, atomics, reductions and scans, on tiles of every rank."""
    generated = [random_kernels.generate(seed, sound=True) for seed in range(6)]
    launches = [kernel.load(tmp_path) for kernel in generated]
    plain, together = ([kernel.tensors() for kernel in generated] for _ in range(2))

    def run(arguments):
        for launch, tensors in zip(launches, arguments, strict=True):
            launch(tensors)

    run(plain)
    fused = tw.fuse(run)
    fused(together)
    assert fused.launches < len(launches)
    for expected, found in zip(plain, together, strict=True):
        for name in "shared", "int_out", "float_out":
            torch.testing.assert_close(found[name], expected[name], rtol=0, atol=0, equal_nan=True)


def test_small_matmuls_share_launches_and_keep_their_bits(cuda):
    def new(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    adapters = [
        (new(rows, 256), new(16, 256).T, new(128, 16).T, new(128)) for rows in (3, 16, 9, 3)
    ]

    def run():
        return [tw.matmul(tw.matmul(x, down), up, bias=bias) for x, down, up, bias in adapters]

    fused, expected = tw.fuse(run), run()
    for _ in range(2):
        assert all(map(torch.equal, fused(), expected))
        assert fused.launches == 2, fused.explain()


@pytest.mark.parametrize("seed", range(3))
def test_a_schedule_is_taken_again_only_by_work_that_overlaps_alike(cuda, monkeypatch, seed):
    planned, plan = [], schedule._plan
    monkeypatch.setattr(schedule, "_plan", lambda *args: planned.append(args) or plan(*args))
    held, rng = [], random.Random(seed)
    for turn in range(12):
        moved = (None, 0) if turn < 2 else (rng.randrange(12), rng.choice([1, 32, 64, 200]))
        options = {"steps": 12, "moved": moved, "gain": 1 + turn / 8}
        plain, fused = programs.buffers(turn), programs.buffers(turn)
        held.append(fused)  # so that the next buffers lie elsewhere
        expected = programs.flattened(plain, programs.run(seed, plain, **options))
        planned.clear()
        seen = tw.fuse(programs.run)(seed, fused, **options)
        assert torch.equal(programs.flattened(fused, seen), expected)
        assert turn != 1 or not planned


def test_a_temporary_that_is_kept_this_time_is_stored(cuda):
    @tw.fuse
    def halve(xs, keep):
        halves = torch._foreach_mul(xs, 0.5)
        torch._foreach_sub_(xs, halves)
        return halves if keep else None

    xs = [torch.full((size,), 8.0, device="cuda") for size in (3, 70)]
    assert halve(xs, False) is None
    assert torch.cat(halve(xs, True)).tolist() == [2.0] * 73


@triton.jit
def echo(out, x, number, flag, maybe=None, shift=3, SCALE: tl.constexpr = 2):
    value = tl.load(x + tl.arange(0, 4)).to(tl.float64) * SCALE + number + flag + shift
    if maybe is not None:
        value += maybe
    tl.store(out + tl.arange(0, 4), value)


class Outcomes(window.Window):
    """Notes what each launch is recorded as, and runs none."""

    def flush(self, reason):
        self.discard()

    def record(self, grid, args, named):
        with deferral.deferring(self):
            for _ in range(3):
                echo[grid](*args, **named)
            pending = self._pending
            return pending.entries, pending.marks, pending.words, pending.extents, pending.writes


@pytest.fixture
def direct(monkeypatch):
    """Launches are recorded as on a GPU. The checker then knows only whole allocations."""
    monkeypatch.setattr(tables, "launches_are_inspected", lambda: False)


@pytest.mark.any_triton
def test_a_shortcut_records_what_tritons_binder_would(monkeypatch, direct):
    rng, slow = random.Random(0), mock.Mock(wraps=deferral.specialize)
    monkeypatch.setattr(deferral, "specialize", slow)
    xs = [torch.zeros(9, dtype=d, device="cuda") for d in (torch.float32, torch.int8)]
    choices = {
        "x": [xs[0], xs[0][1:], xs[0][4:], xs[0][:0], torch.nn.Parameter(xs[0])],
        "number": [0, 1, 16, -1, 2**31, 2**63, 0.5, 1.0, True, torch.tensor(1), torch.tensor(2)],
    }
    optional = [("x", xs[1]), ("maybe", None), ("maybe", 1), ("SCALE", 2), ("SCALE", 3)]
    optional += ("num_warps", 2), ("flag", tl.constexpr(4)), ("flag", tl.constexpr(5))
    grids = (1,), (2, 3), (4, 1, 2), [2], lambda named: (named["SCALE"],)
    for _ in range(150):
        named = {"out": xs[0]} | {name: rng.choice(each) for name, each in choices.items()}
        named["flag"] = False
        if rng.random() < 0.3:
            named |= dict([("x", xs[0]), ("number", 0), rng.choice(optional)])
        args = [named.pop(name) for name in list(named)[: rng.choice([2, 4])]]
        grid, outcomes = rng.choice(grids), []
        for record in window.record_launch, lambda *given: None:
            with mock.patch.object(window, "record_launch", record):
                outcomes.append(Outcomes().record(grid, args, named))
        assert outcomes[0] == outcomes[1]
    assert slow.call_count < 3 * (150 + 100)


LIMIT = tl.constexpr(2)


@triton.jit
def store_limit(out):
    tl.store(out, LIMIT)


def test_a_shortcut_sees_changes_to_the_kernel(monkeypatch, direct):
    (out,), calls = ones(1), mock.Mock()

    @tw.fuse
    def twice(between):
        for _ in range(2):
            store_limit[(1,)](out)
            between()

    twice(lambda: None)
    twice(lambda: store_limit.pre_run_hooks or store_limit.add_pre_run_hook(calls))
    assert calls.call_count == 1
    store_limit.pre_run_hooks.clear()
    with pytest.raises(RuntimeError, match="LIMIT has changed"):
        twice(lambda: monkeypatch.setitem(globals(), "LIMIT", tl.constexpr(3)))


def on_a_thread(action):
    worker = threading.Thread(target=action)
    worker.start()
    worker.join()


def on_a_stream(action):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        action()
    torch.cuda.current_stream().wait_stream(side)


def in_backward(action):
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: (action(), grad)[1])
    x.sum().backward()


def with_its_own_run(action):
    with mock.patch.object(axpy, "run", wraps=axpy.run) as run:
        action()
    assert run.call_count == 1


@pytest.mark.parametrize("way", [on_a_thread, on_a_stream, in_backward, with_its_own_run])
def test_native_code_records_only_what_the_hooks_would(monkeypatch, direct, way):
    (x,), ys, seen, repeat = ones(1), ones(4), [], window.Window.repeat
    monkeypatch.setattr(window.Window, "repeat", lambda *args: seen.append(1) or repeat(*args))

    @tw.fuse
    def step():
        seen.clear()
        kernels = [add_into(x, y) for y in ys]
        through_python = len(seen)
        way(lambda: add_into(ys[3], x))
        add_into(x, ys[0])
        return through_python, kernels[-1].name

    step()
    assert step() == (1, "axpy")
    assert [each[0].item() for each in (x, *ys)] == [8, 16, 5, 5, 5]


def test_much_work_is_submitted_while_the_host_goes_on(monkeypatch, direct):
    monkeypatch.setattr(window, "_ENOUGH_BYTES", 1500)  # a launch loads 512
    (x,), ys = ones(1), ones(7)
    step = tw.fuse(lambda: [add_into(x, y) for y in ys])
    for _ in range(2):
        step()
        assert step.launches == 2 and "to keep the GPU busy" in step.explain()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step()
    assert step.launches == tw.foreach(axpy, 1, x, ys, 1.0, 64).launches == 1
    assert all(y.eq(4).all() for y in ys)


def test_arguments_of_each_kind_reach_a_repeated_launch():
    out, x = torch.zeros(7, 4, dtype=torch.float64, device="cuda"), torch.ones(4, device="cuda")
    numbers = -5, 2**40 + 3, 2**63 + 2048, -0.75, 1e300, 7, -(2**31)

    def run(turn):
        for row, number in zip(out, numbers, strict=True):
            echo[(1,)](row, x, number, flag=bool(turn), shift=turn + 5)
        return out.clone()

    for turn in 0, 1, 0:
        assert torch.equal(tw.fuse(run)(turn), run(turn))


def test_a_grid_from_a_tensor_waits_for_the_launch_that_writes_it():
    size, x = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.zeros(4, device="cuda")
    out = torch.zeros(4, device="cuda")

    @tw.fuse
    def run():
        echo[(1,)](size, x, -2, False)
        echo[(size[0],)](out, x, 5, False)

    for _ in range(2):
        size.zero_(), out.zero_()
        run()
        assert out.tolist() == [8] * 4
