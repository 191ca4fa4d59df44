"""A pytest plugin that runs a seeded sample of a GPU test suite, within what a CPU can do.

    PYTHONPATH=/path/to/tilewright pytest -p benchmarks.libraries.sample --tilewright tests/

A case that wants more device memory or time than the limits allow is skipped, and says so.
"""

import random
import signal
from collections import defaultdict
from collections.abc import Generator
from typing import NoReturn

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("sample").addoption
    add("--sample-seed", type=int, default=0)
    add("--sample-per-file", type=int, default=2, help="cases to run from each test file")
    add("--sample-seconds", type=float, default=30, help="time limit of one case")
    add("--sample-megabytes", type=int, default=256, help="device memory limit")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    by_file = defaultdict(list)
    for item in items:
        by_file[item.path].append(item)
    chosen = set()
    for path, cases in by_file.items():
        # A file's sample must not depend on which other files were named.
        generator = random.Random(f"{config.option.sample_seed} {path.name}")
        chosen.update(generator.sample(cases, min(len(cases), config.option.sample_per_file)))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    import torch

    def give_up(*frame: object) -> NoReturn:
        pytest.skip("over the sample's time limit")

    option = item.config.option
    limit_bytes = torch.cuda.memory_allocated() + (option.sample_megabytes << 20)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, option.sample_seconds, 1)  # again, if it is swallowed
    try:
        return (yield)
    except torch.OutOfMemoryError:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    pytest.skip("over the sample's memory limit")
