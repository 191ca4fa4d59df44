"""Building the shim, and installing it in a process."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright.capture.virtual_gpu import build
from tilewright.errors import SetupError


def test_install_in_a_process_that_has_already_used_torch():
    script = """
        import torch
        from torch.cuda import get_device_name, is_available
        from tilewright.capture import virtual_gpu
        from tilewright.hardware import find_gpu

        torch.manual_seed(7)
        assert not virtual_gpu.installed() and not virtual_gpu.real_gpu_in_use()
        virtual_gpu.install(find_gpu("h100"), None, print)
        assert is_available() and torch.cuda.device_count() == 1 and torch.cuda.initial_seed() == 7
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert torch.cuda.get_device_capability() == (9, 0) and torch.cuda.is_bf16_supported()
        assert torch.version.cuda and not torch.version.hip
        torch.set_default_device("cuda")
        x = torch.ones(2)

        virtual_gpu.install(find_gpu("mi300x"), None, print)
        properties = torch.cuda.get_device_properties(x.device)
        assert (properties.multi_processor_count, properties.warp_size) == (304, 64)
        assert torch.version.hip and not torch.version.cuda
        print(get_device_name(), x + 1)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("AMD Instinct MI300X tensor([2., 2.], device='cuda:0')\n")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a compiler that only writes a file."""
    script = tmp_path / "fake c++"
    script.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho library > "$2"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{script}' -g")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return script


def test_callers_at_the_same_time_share_one_build(compiler):
    notices = []
    with ThreadPoolExecutor(4) as pool:
        libraries = set(pool.map(build.shim_library, [notices.append] * 4))
    assert len(libraries) == len(notices) == 1


def test_a_cached_shim_needs_no_compiler(compiler):
    library = build.shim_library(print)
    compiler.unlink()
    assert build.shim_library(pytest.fail) == library


def test_a_corrupt_entry_is_rebuilt(compiler):
    library = build.shim_library(print)
    content = library.read_bytes()
    library.write_bytes(content[:-5])
    assert build.shim_library(print).read_bytes() == content


def test_a_cache_that_cannot_be_written_only_costs_time(compiler, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(compiler / "under a file"))
    assert build.is_intact(build.shim_library(print))


def test_a_missing_compiler_says_what_to_install(compiler, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="apt install g"):
        build.shim_library(print)


def test_a_failed_build_shows_the_compilers_message(compiler):
    compiler.write_text("#!/bin/sh\necho 'unknown option -std' >&2\nexit 1\n")
    with pytest.raises(SetupError, match="unknown option -std"):
        build.shim_library(print)
