import pytest

from tilewright.fuse import batch, schedule


@pytest.fixture
def compiled(monkeypatch):
    """The modules that fusion compiles, starting with none at hand."""
    modules, compile_ir = [], batch.compile_ir

    def record(module, *args, **options):
        modules.append(module)
        return compile_ir(module, *args, **options)

    monkeypatch.setattr(batch, "compile_ir", record)
    monkeypatch.setattr(batch, "_kernels", type(batch._kernels)(list))
    monkeypatch.setattr(schedule, "_schedules", type(schedule._schedules)())
    return modules
