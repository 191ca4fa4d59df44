import pytest
import torch

from tilewright.capture.layouts import read_layouts


def tensors():
    return [
        torch.ones(()),
        torch.nn.Parameter(torch.ones(3, 4)),
        torch.ones(9, 5).T[1:],
        torch.ones(0),
    ]


def test_tensors_of_the_same_layouts_give_their_addresses():
    others = tensors()
    layouts, addresses = read_layouts(others)
    assert layouts == read_layouts(tensors())[0]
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
def test_anything_else_differs(other):
    changed = tensors()
    changed[1] = other
    assert (read_layouts(changed) or [None])[0] != read_layouts(tensors())[0]


def test_a_tensor_that_changes_under_its_object_is_noticed():
    own = tensors()
    layouts, _ = read_layouts(own)
    own[1].data = torch.ones(3, 4)
    assert read_layouts(own)[1][1] == own[1].data_ptr()
    own[1].data = own[1].data.view(4, 3)
    assert read_layouts(own)[0] != layouts
