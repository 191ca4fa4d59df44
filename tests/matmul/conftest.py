"""These tests run under the checker, or on the real GPU if TILEWRIGHT_TEST_GPU=1."""

import os

import pytest
import torch

import tilewright as tw

ON_GPU = os.environ.get("TILEWRIGHT_TEST_GPU") == "1"


@pytest.fixture
def cuda(request):
    """A device to run on. Under the checker, the test fails on any finding, even a warning."""
    torch.manual_seed(0)
    if ON_GPU:
        yield
        torch.cuda.synchronize()
        return
    request.getfixturevalue("gpu")
    mark = request.node.get_closest_marker("options")
    with tw.check(**(mark.kwargs if mark else {})) as report:
        yield
    assert report.findings == []


@pytest.fixture
def real_gpu():
    if not ON_GPU:
        pytest.skip("needs a real GPU: set TILEWRIGHT_TEST_GPU=1")
    torch.manual_seed(0)
