"""The `cuda` and `hip` targets, as far as a machine with no GPU can run them."""

import collections
import ctypes.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas

import tilewright as tw
from benchmarks.exported.program import CUDA_HEADERS, Program, differences, in_python, make_cases
from tests.export import kernels
from tests.export.conftest import assert_same, random
from tests.export.stand_in import NATIVE, StandIn, calls_in
from tilewright.export.build import RUNTIME
from tilewright.support.compiler import find_compiler

WEIGHT = torch.arange(4.0)


OVERLAPS = [6, 1]  # the launch attribute


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver"))


def test_the_declarations_of_the_driver_agree_with_its_header():
    options = "-std=c++17", "-fsyntax-only", f"-I{CUDA_HEADERS}", f"-I{RUNTIME}"
    assert subprocess.run([*find_compiler(), *options, NATIVE / "declarations.cpp"]).returncode == 0


@pytest.fixture(scope="module")
def both(stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    command = [sys.executable, "-m", "tests.export.both_launchers", folder]
    environment = {**os.environ, **stand_in.environment, "STAND_IN_LOG": str(folder / "log")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    return json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )


def launches_in(calls):
    """The scratch memory is each launcher's own, so only whether there is any is compared."""
    assert not [call for call in calls if call["call"] == "error"]
    found = [call for call in calls if call["call"] == "kernel"]
    for call in found:
        call["parameters"][-2] = int(call["parameters"][-2], 16) != 0
    return found


@pytest.mark.parametrize("sm", ["80", "90"])
def test_the_driver_gets_what_it_gets_from_triton(both, sm):
    theirs, ours = map(launches_in, both[sm])
    assert ours == theirs  # code, grid, block, shared memory, attributes and each parameter's bytes
    assert len(ours) == {"80": 2, "90": 4}[sm]
    tiles = ours[1]["parameters"]
    assert (len(tiles[0]) // 2, tiles[-2]) == {"80": (8, False), "90": (128, True)}[sm]
    if sm == "90":
        assert ours[2]["shared"] > 48 << 10 and len(ours[2]["attributes"]) == 3
        assert ours[3]["attributes"] == [OVERLAPS]


def test_a_kernel_that_reads_before_its_wait_overlaps_none_that_started_early(both):
    overlaps = [call["attributes"] == [OVERLAPS] for call in launches_in(both["in graph"])]
    assert overlaps == [True, True, False, True]


def test_a_relaunch_gives_the_driver_what_triton_does(both):
    theirs, ours = map(launches_in, both["relaunching"])
    assert ours == theirs and ours[:2] == ours[4:] and ours[0] != ours[1]


def test_another_gpu_is_an_error(both):
    assert "this GPU is sm_120, but the library is built for sm_80, sm_90" in both["error"]


def test_the_driver_that_the_binaries_need_is_recorded_and_told(both):
    driver, error = both["old driver"]
    release = get_ptxas(90).version
    major = int(release.partition(".")[0])
    assert driver == {12: "CUDA 12.3"}.get(major, f"CUDA {major}.0")
    assert f"built by CUDA {release} and needs a driver for CUDA {major}.0, but this one" in error


def test_tuning_at_export_leaves_none_for_the_first_call(both):
    at_export, at_first_call = map(launches_in, both["tuning"])
    assert len({call["code"] for call in at_export}) == 2
    assert [call["code"] for call in at_first_call] == [at_export[-1]["code"]]


def subject(x):
    """A fill, copies, a launch that runs once, and an autotuned one that works in place."""
    rows, n = x.shape
    out = torch.zeros(rows + 1, n, device=x.device)
    out[1:] = x
    out[0] = kernels.add(WEIGHT.to(x.device), WEIGHT.to(x.device))
    return kernels.increment(out)


@pytest.fixture(scope="module")
def program(stand_in, tmp_path_factory):
    options = {"target": "sm_90", "dynamic": {"x": [range(100), range(4, 5)]}, "name": "subject"}
    with stand_in.learning():
        exported = tw.export(
            subject,
            (torch.zeros(3, 4),),
            path=tmp_path_factory.mktemp("cuda"),
            tune=False,
            **options,
        )
    return Program(exported, [stand_in.folder], stand_in.computing)


CASES = make_cases([(3, 4, 0), (3, 4, 0), (0, 4, 0), (7, 4, 1), (99, 4, 0), (7, 4, 0)])


@pytest.mark.any_triton
@pytest.mark.parametrize("mode", ["plain", "graph", "captured"])
@pytest.mark.parametrize("threads", [1, 8])
def test_a_program_gets_the_results_of_python(program, cuda, tmp_path, mode, threads):
    expected = in_python(subject, CASES)
    runs = program.run(mode, CASES, threads, 2, STAND_IN_LOG=str(tmp_path / "log"))
    assert [differences(run, expected) for run in runs] == [[]] * 2 * threads
    calls = calls_in(tmp_path / "log")
    counts = collections.Counter(call["call"] for call in calls)
    assert counts["error"] == 0 and counts["allocate"] == counts["free"]
    loaded = [call["code"] for call in calls if call["call"] == "load"]
    used = [call for call in calls if call["call"] == "kernel"]
    assert sorted(loaded) == sorted({call["code"] for call in used})  # once each, and no others
    assert sum(call["name"] == "add_kernel" for call in used) == 1
    if mode == "graph":
        assert counts["capture"] < counts["graph"] and counts["update"] > 0
    assert any(call["attributes"] == [OVERLAPS] for call in used) == (mode == "graph")


@pytest.mark.any_triton
def test_graph_mode_launches_plainly_if_a_capture_is_broken(program, cuda):
    (run,) = program.run("graph", CASES, STAND_IN_NO_GRAPHS="1")
    assert differences(run, in_python(subject, CASES)) == []


@pytest.mark.any_triton
def test_with_no_driver_a_call_fails_with_a_message(program):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    status, message = first_call(program.folder, "subject")
    assert status == 4 and message.startswith("there is no CUDA driver")


def first_call(folder, name):
    library, instance = ctypes.CDLL(str(folder / f"lib{name}.so")), ctypes.c_void_p()
    assert library[f"{name}_create"](None, ctypes.byref(instance)) == 0
    status = library[f"{name}_call"](instance, None, bytes(64), None)
    (last_error := library[f"{name}_last_error"]).restype = ctypes.c_char_p
    return status, last_error().decode()


def test_hip_builds_against_its_headers(tmp_path):
    def doubled(x):
        assert x.data_ptr() % 16 == 0
        return kernels.doubled_by_tiles(x)

    exported = tw.export(doubled, (torch.zeros(16, 32),), target="hip", path=tmp_path)
    (binary,) = (tmp_path / "kernels").iterdir()
    assert exported.architectures == ["gfx942"] and b"-gfx942" in binary.read_bytes()
    launch = (tmp_path / "doubled.cpp").read_text().partition("call.launch(")[2].partition(";")[0]
    given = launch.rpartition("{")[2].count(",") + 1
    # The binary's own description of its parameters. The runtime adds two for scratch memory.
    kinds = binary.read_bytes().split(b".value_kind")[1:]
    assert sum(b"hidden" not in each[:10] for each in kinds) == given + 2
    if not ctypes.util.find_library("amdhip64"):
        assert first_call(tmp_path, "doubled")[1].startswith("there is no HIP runtime")


@pytest.mark.parametrize("graph", [False, True])
def test_calls_on_streams_and_in_a_graph_of_torch(real_gpu, graph):
    def function(x):
        return kernels.softmax(kernels.increment(kernels.add(x, x)).relu())

    x = random(33, 64)
    library = tw.export(function, (x,), dynamic={"x": [0]}, jit=True, graph=graph)
    stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for rows in 33, 1, 33, 500:
            assert_same(function, library, random(rows, 64))
    with torch.cuda.graph(captured):
        out = library(x)
    x.normal_()
    captured.replay()
    assert torch.equal(out, function(x))


def test_tuning_at_export_changes_no_example(real_gpu, tmp_path):
    x = torch.zeros(1000, device="cuda")
    exported = tw.export(kernels.increment, (x,), path=tmp_path)
    assert "call.known(" in (tmp_path / "increment.cpp").read_text() and not x.any()
    assert tw.load(exported)(x).tolist() == [1] * 1000
