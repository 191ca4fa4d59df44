import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map

import tilewright as tw
from tests.conftest import ON_GPU


def random(*shape, dtype=torch.float32, device="cuda"):
    return torch.randn(shape, device=device).to(dtype)


def copied(value):
    """With its strides and its alignment."""
    if not isinstance(value, torch.Tensor):
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return value.new_empty(0).set_(value.untyped_storage().clone(), *layout)


def assert_same(function, library, *args):
    """Both give the same bits, and do the same to their arguments."""
    ours, theirs = tree_map(copied, args), tree_map(copied, args)
    got, structure = tree_flatten((library(*ours), ours))
    expected, wanted_structure = tree_flatten((function(*theirs), theirs))
    assert structure == wanted_structure
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        else:
            assert (type(a), a) == (type(b), b)


@pytest.fixture
def built(cuda, tmp_path):
    """Exports and loads a function, for the real GPU if the tests run on one."""

    def build(function, *example, dynamic=True, **options):
        target, path = "cuda" if ON_GPU else "cpu", tmp_path / "export"
        return tw.load(
            tw.export(function, example, dynamic=dynamic, target=target, path=path, **options)
        )

    return build
