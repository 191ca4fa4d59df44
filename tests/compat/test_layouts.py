import random
from array import array

import numpy as np
import pytest
import torch

from tilewright.compat.fast.layouts import (
    _fields_of,
    overlap_test,
    read_layouts,
    sameness_test,
    tensor_follower,
)


def tensors():
    return [
        torch.ones(()),
        torch.nn.Parameter(torch.ones(3, 4)),
        torch.ones(9, 5).T[1:],
        torch.ones(0),
    ]


def test_tensors_of_the_same_layouts_give_their_addresses():
    others = tensors()
    layouts, addresses, *_ = read_layouts(others)
    assert layouts == read_layouts(tensors())[0]
    assert array("q", addresses).tolist() == [tensor.data_ptr() for tensor in others]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "other",
    [
        *(torch.ones(4, 3), torch.ones(4, 3).T, torch.ones(12), torch.ones(3, 4, 1, 1, 1)),
        *(torch.ones(3, 4).int(), torch.ones(3, 4, device="meta"), torch.ones(3, 4).to_sparse()),
        *(torch.ones(3, 4).as_subclass(Subclass), None, 7),
    ],
)
def test_anything_else_differs(other):
    changed = tensors()
    changed[1] = other
    assert (read_layouts(changed) or [None])[0] != read_layouts(tensors())[0]


def test_a_tensor_that_changes_under_its_object_is_noticed():
    own = tensors()
    layouts = read_layouts(own).key
    own[1].data = torch.ones(3, 4)
    assert array("q", read_layouts(own).addresses)[1] == own[1].data_ptr()
    own[1].data = own[1].data.view(4, 3)
    assert read_layouts(own)[0] != layouts


def test_the_fields_of_this_torch_are_found():
    """Otherwise every tensor takes the slow way."""
    assert all(_fields_of(torch.from_numpy(np.zeros((101, 103, 107)))))


def test_a_follower_agrees_with_torch_on_random_lists():
    def tensor(rng):
        shape = [rng.randint(1, 2) for _ in range(rng.choice([0, 1, 1, 2, 5, 6]))]
        flat = torch.ones(80, dtype=rng.choice([torch.float32, torch.float32, torch.int32]))
        view = flat[rng.choice([0, 0, 4, 1]) :][: int(np.prod(shape))].view(shape)
        return view.transpose(0, -1) if rng.random() < 0.3 else view

    def facts(tensors):
        return [(t.dtype, t.shape, t.stride(), t.data_ptr() % 16 == 0) for t in tensors]

    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        old = [tensor(rng) for _ in range(rng.choice([1, 2, 40]))]
        new, addresses = list(old), np.array([t.data_ptr() for t in old])
        at = rng.randrange(len(old))
        new[at] = rng.choice([old[at].detach(), old[at].clone(), tensor(rng)])
        moved = [t.data_ptr() for t in new]
        expected = int(moved != addresses.tolist()) if facts(new) == facts(old) else -1
        assert tensor_follower(read_layouts(old)[0], addresses)(new) == expected
        assert expected < 0 or addresses.tolist() == moved
        outcomes.add(expected)
    assert outcomes == {-1, 0, 1}


def test_overlaps_agree_with_trying_every_pair():
    rng = np.random.default_rng(0)
    for _ in range(300):
        (begins, starts), (extents, sizes) = (
            rng.integers(200, size=(2, 5)),
            rng.integers(1, 9, (2, 5)),
        )
        meets = (begins[:, None] < starts + sizes) & (starts < (begins + extents)[:, None])
        assert overlap_test(begins, extents, starts, starts + sizes)() == meets.any()


def test_sameness_is_identity():
    is_same = sameness_test(values := [1, 2.0, "x"])
    assert is_same(list(values)) and not is_same(values[:2]) and not is_same([True, *values[1:]])
