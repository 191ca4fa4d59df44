import numpy as np
import pytest
import torch

from tilewright.capture.layouts import Lookalikes


def tensors():
    return [
        torch.ones(()),
        torch.nn.Parameter(torch.ones(3, 4)),
        torch.ones(9, 5).T[1:],
        torch.ones(0),
    ]


def test_tensors_of_the_same_layouts_give_their_addresses():
    others = tensors()
    addresses = np.frombuffer(Lookalikes(tensors()).addresses(others), np.int64)
    assert addresses.tolist() == [tensor.data_ptr() for tensor in others]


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
def test_anything_else_gives_none(other):
    changed = tensors()
    changed[1] = other
    assert Lookalikes(tensors()).addresses(changed) is None


def test_a_tensor_that_changes_under_its_object_is_noticed():
    own = tensors()
    like = Lookalikes(own)
    own[1].data = torch.ones(3, 4)
    assert np.frombuffer(like.addresses(own), np.int64)[1] == own[1].data_ptr()
    own[1].data = own[1].data.view(torch.int32).float().view(4, 3)
    assert like.addresses(own) is None
    assert like.addresses(own[:2]) is None
