import pytest

from tilewright.cpu import compile as compiler


@pytest.fixture
def ttir(launches, load_module, copy_source, tmp_path, monkeypatch):
    load_module(copy_source).copy(8)
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return launches[0].kernel.ttir


def test_a_kernel_is_lowered_once(ttir, monkeypatch):
    first = compiler.compile_kernel(ttir)
    monkeypatch.setattr(compiler, "lower", pytest.fail)
    assert compiler.compile_kernel(ttir) == first


@pytest.mark.parametrize("damage", [lambda b: b[:-40], lambda b: b.replace(b"load", b"daol")])
def test_a_damaged_entry_is_made_again(ttir, tmp_path, damage):
    first = compiler.compile_kernel(ttir)
    (entry,) = (tmp_path / "cache").glob("*/code/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.compile_kernel(ttir) == first
