"""The virtual GPU plays the real one here."""

import ctypes
import dataclasses

import pytest
import torch
import triton

from tilewright.capture.mirror import execute_on_copies


@triton.jit
def pair(a, b):
    pass


@pytest.mark.parametrize("trial", [False, True])
def test_views_of_one_storage_share_one_copy_that_is_written_back(launches, trial):
    x = torch.arange(8.0, device="cuda")
    pair[(1,)](x, x[4:])

    def execute(launch):
        a, b = launch.args
        assert a.storage_address != x.data_ptr()
        assert b.address == a.address + 16
        ctypes.c_float.from_address(b.address).value += 100

    execute_on_copies(dataclasses.replace(launches[0], trial=trial), execute)
    assert x[4].item() == (4 if trial else 104)
