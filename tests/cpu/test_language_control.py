"""Branches, loops, calls, tuples and printing, against the same code in plain Python."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.usefixtures("checked")


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@triton.jit
def early_returns(n):
    if n < 3:
        return n * 10
    if n % 2 == 0 and n != 8:
        n += 100
    elif n == 7:
        return n - 7
    return n + 1


@triton.jit
def collatz_steps(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@triton.jit
def fibonacci(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


@triton.jit
def rotate(n):
    a, b, c = 1, 2, 3
    while n > 0:
        a, b, c, n = b, c, a, n - 1
    return 100 * a + 10 * b + c


@triton.jit
def nested_loops(n):
    total = 0
    for i in range(n, -4, -3):
        for j in range(i, n, 2):
            if (i + j) % 4 == 0:
                total += i * j
    return total


@triton.jit(noinline=True)
def not_inlined(n):
    return n * n, n + 1


@triton.jit
def carries_a_tuple(n):
    state = (n, n)
    for i in range(3):
        state = (state[1], state[0] - i)
        if n > 4:
            state = not_inlined(state[0])
    return state[0] - state[1]


@triton.jit
def for_each_program(out, function: tl.constexpr):
    tl.store(out + tl.program_id(0), function(tl.program_id(0)))


@pytest.mark.parametrize(
    "function",
    [early_returns, collatz_steps, fibonacci, rotate, nested_loops, carries_a_tuple],
    ids=lambda function: function.__name__,
)
def test_scalar_code_runs_as_in_python(function, monkeypatch):
    out = zeros(30)
    for_each_program[(30,)](out, function)
    monkeypatch.setitem(globals(), "not_inlined", not_inlined.fn)
    assert out.tolist() == [function.fn(n) for n in range(30)]


def test_a_kernel_returns_early_on_a_grid_of_three_dimensions():
    @triton.jit
    def kernel(out):
        x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        if x == y:
            return
        tl.store(out + (x * tl.num_programs(1) + y) * tl.num_programs(2) + z, 1 + z)

    out = zeros(2, 3, 4)
    kernel[(2, 3, 4)](out)
    assert out.tolist() == [
        [[(1 + z) * (x != y) for z in range(4)] for y in range(3)] for x in range(2)
    ]


def test_loops_and_branches_carry_tiles_and_pointers():
    @triton.jit
    def alternate(x, y, out, turns):
        first, second = x + tl.arange(0, 8), y + tl.arange(0, 8)
        total = tl.zeros([8], tl.float32)
        for turn in tl.range(turns, num_stages=2):
            if turn % 3 == 0:
                total *= 2
            total += tl.load(first)
            first, second = second, first + 8
        tl.store(out + tl.arange(0, 8), total)

    x, y = torch.randn(2, 3, 8, device="cuda")
    out, expected = zeros(8, dtype=torch.float32), 0
    alternate[(1,)](x, y, out, 6)
    for turn in range(6):
        expected = expected * (2 if turn % 3 == 0 else 1) + (x, y)[turn % 2][turn // 2]
    assert torch.equal(out, expected)


def test_a_counter_of_64_bits():
    @triton.jit
    def last(out, low, high, step):
        for i in range(low, high, step):
            tl.store(out, i)

    out = zeros(1, dtype=torch.int64)
    last[(1,)](out, -(2**40), 2**41, 2**39 + 1)
    assert out.item() == range(-(2**40), 2**41, 2**39 + 1)[-1]


@triton.jit
def greatest_common_divisor(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@triton.jit
def sum_and_larger_of_pairs(a0, a1, b0, b1):
    return a0 + b0, a1 + b1, a0 if a0 > b0 else b0, a1 if a1 > b1 else b1


def test_map_elementwise_runs_scalar_code_on_each_lane():
    @triton.jit
    def kernel(x, y, out):
        i = tl.arange(0, 64)
        a, b = tl.load(x + i), tl.load(y + i)
        tl.store(out + i, tl.map_elementwise(greatest_common_divisor, a, b))
        total, larger = tl.map_elementwise(sum_and_larger_of_pairs, a, b, pack=2)
        tl.store(out + 64 + i, total)
        tl.store(out + 128 + i, larger)

    (x, y), out = torch.randint(0, 99, (2, 64), dtype=torch.int32).cuda(), zeros(3, 64)
    kernel[(1,)](x, y, out)
    assert torch.equal(out, torch.stack([x.gcd(y), x + y, x.maximum(y)]))


def test_device_print_writes_a_line_for_each_lane(capfd):
    @triton.jit
    def kernel():
        tl.device_print("half", tl.arange(0, 2) / 2)
        tl.device_print("bits", tl.program_id(0) + 255, hex=True)

    kernel[(1,)]()
    assert capfd.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0) half: 0.000000",
        "pid (0, 0, 0) idx (1) half: 0.500000",
        "pid (0, 0, 0) idx () bits: 0x000000ff",
    ]
