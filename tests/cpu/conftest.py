import pytest
import torch

import tilewright as tw


@pytest.fixture
def checked():
    """Runs the test under a check that must find nothing."""
    torch.manual_seed(0)
    with tw.check() as report:
        yield
    assert not report.findings, str(report)
