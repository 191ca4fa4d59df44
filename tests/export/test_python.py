"""What a function does in Python itself: tests of identity, type and layout, and aliasing."""

import dataclasses
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from tests.export.conftest import assert_same, random
from tests.export.kernels import add, add_kernel

pytestmark = pytest.mark.any_triton


def scaled(x, factor, out=None):
    return add(x, x, factor - 1.0, out=out)


def layouts(*shape):
    """Tensors of one shape: dense, transposed, with gaps, further on, and repeating."""
    rows, columns = shape
    yield from (random(*shape), random(columns, rows).T, random(rows, 2 * columns)[:, ::2])
    yield from (random(rows + 1, columns)[1:], random(columns).expand(shape))


def test_is_and_type_see_numbers_as_python_does(built):
    def function(x, negate, amount, rate):
        is_even = len(x) % 2 == 0
        match negate:
            case True:
                x = scaled(x, -1.0)
        if type(amount) is int and amount > 100:  # which the example does not reach
            x = scaled(x, amount / 100)
        x = scaled(x, 3.0) if is_even is not False else x
        return scaled(x, rate if type(rate) is float else 9.0), type(x) is torch.Tensor, x.type()

    library = built(function, random(8), True, 50, 0.5)
    for size, negate, amount in (8, True, 50), (3, False, 250), (4, False, 7), (5, True, 101):
        assert_same(function, library, random(size), negate, amount, 0.25)
    assert library(random(2), True, 1, 1.0)[2] == "torch.cuda.FloatTensor"
    with pytest.raises(tw.UsageError, match=r"\.py:\d+: .* with float for `rate`"):
        library(random(2), True, 1, 2)


def test_tests_that_cannot_be_seen_get_plain_flags_and_shared_tensors(built):
    def function(x, y, flag):
        factor = 2.0 * operator.is_(flag, True) + 4.0 * operator.is_(x, y)
        return scaled(x, factor).amax(0, keepdim=flag)

    x, y = random(4), random(4)
    library = built(function, x, y, True, dynamic=False)
    for args in (x, y, True), (x, x, False), (x, y, False), (x, x, True):
        assert_same(function, library, *args)


@pytest.mark.parametrize("example_is_same", [False, True])
def test_one_tensor_is_another(built, example_is_same):
    def attend(q, k, v):
        factor = 1.0 if q is k and k is v else 2.0 if q is k else 3.0
        return scaled(v, factor + len({q, k, v}) / 4), id(k) == id(v), q if q is v else k

    a, b, c = random(4), random(4), random(4)
    library = built(attend, *((a, a, a) if example_is_same else (a, b, c)))
    for args in (a, a, a), (a, a, b), (a, b, a), (b, a, a), (a, b, c), (a, a[:], a.detach()):
        assert_same(attend, library, *args)


def test_a_function_that_asks_sees_the_true_layout(built):
    def tested(x):
        return scaled(x, 2.0) if x.is_contiguous() else scaled(x.contiguous(), 3.0)

    def computed_with(x):
        out = x.new_empty(1)
        add_kernel[(1,)](x, x, out, 1, x.stride(1), 32)
        return out

    def written_through(x):
        dense = x.contiguous()
        return scaled(dense, 2.0, out=dense)

    def returned(x):
        return x.stride(0), x.storage_offset(), x.as_strided((2,), (1,), x.storage_offset()).clone()

    def tested_only_if_large(x, n):
        return not x.is_contiguous() and n > 100

    def inherited(x):
        return (x * 2).is_contiguous(), torch.empty_like(x).stride()

    for function in tested, inherited, computed_with, written_through, returned:
        library = built(function, random(3, 4), dynamic=False)
        for x in layouts(3, 4):
            assert_same(function, library, x)
    assert built(tested_only_if_large, random(3, 4), 2, dynamic=False)(random(4, 3).T, 200)
    assert_same(returned, built(returned, random(1, 4)), random(2, 8)[:1, :4])


def test_a_function_that_only_makes_sure_of_the_layout_needs_no_more_code(built):
    def function(*tensors):
        first, *rest = (each if each.is_contiguous() else each.contiguous() for each in tensors)
        rest[0] = rest[0].contiguous() if tensors[1].stride(-1) != 1 else rest[0]
        for each in rest:
            first = add(first, each)
        return first, tensors[0][1:, ::2]

    library = built(function, *(random(3, 4) for _ in range(5)), dynamic=False)
    assert library._manifest["traits"] == []
    assert_same(function, library, *layouts(3, 4))
    x = random(4, 3).T
    view = library(x, x, x, x, x)[1]
    assert (view.data_ptr(), view.stride()) == (x[1].data_ptr(), (1, 6))


def test_arguments_that_share_memory(built):
    def double_then_read(a, b):
        before = b.contiguous()
        scaled(a, 2.0, out=a)
        return add(b.contiguous(), before)

    library, t, wide = built(double_then_read, random(4, 4), random(4, 4)), *map(random, (16, 32))
    t, wide = t.view(4, 4), wide.view(4, 8)
    for pair in (t, t.T), (t.T, t), (t, t), (t.T, t.T), (t, t[0].expand(4, 4)):
        assert_same(double_then_read, library, *pair)
    assert_same(double_then_read, library, wide.view(8, 4)[:4], wide[:, ::2])


def test_shared_memory_that_a_library_cannot_follow_is_refused(built):
    def function(a, b, c, d):
        a.copy_(b)  # here
        return add(c, d)

    library, t, u = built(function, *(random(4, 4) for _ in "abcd")), random(4, 8), random(20)
    assert_same(function, library, t[:, :4], t[:, 4:], *[random(4, 4)] * 2)  # they only interleave
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(tw.UnsupportedError, match=rf"py:{line}: `a` shares memory with `c`"):
        library(t[:, :4], random(4, 4), t[:, 2:6], random(4, 4))
    with pytest.raises(tw.UnsupportedError, match=rf"py:{line}: .* overlaps in part"):
        library(u[:16].view(4, 4), u[4:].view(4, 4), *[random(4, 4)] * 2)


def test_attributes_of_tensors(built):
    weight = torch.nn.Parameter(random(4))
    weight.grad = random(4)

    def function(x):
        factor = 1.0 + x.requires_grad + 2 * isinstance(x, torch.nn.Parameter)
        factor += getattr(x, "scale", 0.0) + weight.requires_grad
        return add(scaled(x, factor), weight if weight.grad is None else weight.grad)

    library = built(function, random(4), dynamic=False)
    for x in random(4), random(4).requires_grad_(), torch.nn.Parameter(random(4), False):
        assert torch.equal(library(x), function(x))
    x.scale = 2.0
    with pytest.raises(tw.UnsupportedError, match=r"test_python.py:\d+: the attribute `scale`"):
        library(x)


@dataclasses.dataclass
class Cursor:
    position: int
    latest: torch.Tensor


def test_containers_among_the_arguments_are_updated(built):
    def function(x, cursor, options, outputs):
        cursor.position += len(x)
        if options["keep"]:
            cursor.latest = scaled(x, 2.0)
        outputs.append(scaled(x, sum(n * weight for n, weight in enumerate(options.values()))))

    def arguments(keep):
        return random(3), Cursor(4, random(3)), {"rate": 0.5, "keep": keep}, []

    library = built(function, *(example := arguments(True)))
    assert (example[1].position, example[3]) == (4, [])
    for keep in True, False:
        x, cursor, *others = arguments(keep)
        expected, outputs = dataclasses.replace(cursor), []
        function(x, expected, others[0], outputs)
        library(x, cursor, *others)
        assert cursor.position == 7 and torch.equal(cursor.latest, expected.latest)
        assert torch.equal(*others[1], *outputs)
    with pytest.raises(tw.UsageError, match=r"\.py:\d+: `options` must have its keys in"):
        library(x, cursor, {"keep": True, "rate": 0.5}, [])


def test_work_on_threads_of_the_function_is_exported(built):
    def function(x):
        out = torch.zeros_like(x)
        thread = threading.Thread(target=add, args=(x, x, 2.0, out))
        thread.start()
        thread.join()
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(scaled, (x, out), (2.0, 3.0)))

    assert_same(function, built(function, random(4)), random(9))


def test_a_call_fails_where_python_raises(built):
    def function(x, n, value, step):
        made = torch.full((2,), value, dtype=torch.float16, device=x.device)
        return 4 * n // n, made, torch.arange(0, 4, step, device=x.device), x.view(-1, len(x))

    library = built(function, random(3), 2, 1.0, 1)
    assert_same(function, library, random(5), -3, float("inf"), 3)
    for args in (3, 0, 1.0, 1), (3, 2, 7e4, 1), (3, 2, 1.0, -9), (3, 2, 1.0, 0), (0, 2, 1.0, 1):
        with pytest.raises((RuntimeError, ZeroDivisionError)):
            function(random(args[0]), *args[1:])
        with pytest.raises(tw.UnsupportedError, match=r"test_python.py:\d+: "):
            library(random(args[0]), *args[1:])
