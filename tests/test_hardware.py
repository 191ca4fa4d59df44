import pytest

from tilewright.errors import UsageError
from tilewright.hardware import GPUS, find_gpu


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("h100", "h100"),
        ("H200", "h200"),
        ("sm_90", "h100"),
        ("sm80", "a100"),
        ("4090", "rtx4090"),
        ("RTX 5090", "rtx5090"),
        ("gfx942", "mi300x"),
    ],
)
def test_a_target_is_a_name_or_an_architecture(spelling, name):
    assert find_gpu(spelling).name == name


@pytest.mark.parametrize("spelling", ["h1000", ""])
def test_an_unknown_target_lists_the_choices(spelling):
    with pytest.raises(UsageError) as error:
        find_gpu(spelling)
    assert all(gpu.name in str(error.value) and gpu.arch in str(error.value) for gpu in GPUS)


@pytest.mark.parametrize(
    ("name", "capability"),
    [("a100", (8, 0)), ("l40s", (8, 9)), ("b200", (10, 0)), ("mi250x", (9, 0)), ("mi300x", (9, 4))],
)
def test_capability_is_what_torch_reports(name, capability):
    assert find_gpu(name).capability == capability


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)
def test_each_row_is_consistent(gpu):
    assert find_gpu(gpu.name) is gpu
    assert gpu.shared_bytes_per_block <= gpu.shared_bytes_per_sm < gpu.l2_bytes < gpu.memory_bytes
    assert gpu.max_threads_per_block <= gpu.max_threads_per_sm
    assert gpu.max_blocks_per_sm * gpu.warp_size <= gpu.max_threads_per_sm
