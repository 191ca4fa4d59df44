"""Scopes, metrics and graphs, on the virtual GPU or the real one."""

import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tests.profile import kernels

pytestmark = pytest.mark.usefixtures("cuda")


def metric(profile, name, *scope):
    (found,) = (m for m in profile.metrics if (m.name, m.scope) == (name, scope))
    return found


def flops_by_scope(profile):
    return {scope.name: scope.total.flops for scope in profile.scopes}


def test_scopes_nest_and_total_what_is_inside():
    small, large = kernels.adder(10), kernels.adder(1000)
    decorated = tw.scope("inner")(large)
    with tw.scope("before", ignored=object()), tw.profile() as p:
        small()
        for _ in range(2):
            with tw.scope("outer"):
                small()
                decorated()
        with pytest.raises(KeyError), tw.scope("failing"):
            raise KeyError
        decorated()
    assert flops_by_scope(p) == {
        **{"": 3030, "outer": 2020, "outer/inner": 2000, "failing": None, "inner": 1000}
    }
    assert [scope.entries for scope in p.scopes] == [1, 2, 2, 1, 1]
    assert p.scope("outer").kernels[0].count == 2
    assert p.scopes[0].total.time_ns == p.kernel("add").time_ns > 0


def test_each_thread_has_its_own_scope_and_backward_inherits_it():
    launch, x = kernels.adder(10), torch.ones(4, 4, device="cuda", requires_grad=True)
    with tw.profile() as p, tw.scope("main"):
        thread = threading.Thread(target=tw.scope("worker")(launch))
        thread.start()
        thread.join()
        loss = (x @ x).sum()
        with tw.scope("backward"), torch.autograd.set_multithreading_enabled(True):
            loss.backward()
    assert flops_by_scope(p) == {"": 394, "main": 384, "worker": 10, "main/backward": 256}


def test_every_kind_of_value():
    big = 2**62 + 1
    given = {
        "int": (3, "int64", 6),
        "float": (0.25, "double", 0.5),
        "bool": (True, "int64", 2),
        "list": ([1, 2.5], "double", [2, 5]),
        "numpy": (np.arange(2, dtype=np.uint8), "int64", [0, 2]),
        "cpu": (torch.tensor([0.5, 1.5]), "double", [1, 3]),
        "huge": (torch.tensor([big, -big], device="cuda"), "int64", [2 * big, -2 * big]),
        "bf16": (torch.tensor(1.5, dtype=torch.bfloat16, device="cuda"), "double", 3),
        "mask": (torch.tensor([True, False], device="cuda"), "int64", [2, 0]),
        "long": (torch.arange(600, device="cuda")[::2], "int64", list(range(0, 1200, 4))),
        "flops": (torch.tensor(7, device="cuda"), "double", 14),
        "bytes": (5.0, "int64", 10),
    }
    with tw.profile() as p:
        for _ in range(2):
            with tw.scope("s", {name: each[0] for name, each in given.items()}):
                pass
    assert {m.name: (m.type, m.total) for m in p.metrics} == {
        name: each[1:] for name, each in given.items()
    }
    assert p.kernels == []
    assert (p.scopes[0].total.flops, p.scopes[0].total.bytes) == (14, 10)


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        (1, 1.5, "changed type from int64 .* to double"),
        ([1, 2], [1, 2, 3], "changed length from 2 .* to 3"),
        (1.0, lambda: torch.ones(2, device="cuda"), "changed length from 1 .* to 2"),
        (1.0, lambda: torch.tensor(1, device="cuda"), "changed type from double"),
        (1, "one", "must be a number, a list of numbers or a tensor, not str"),
        (1, 2**63, "does not fit in int64"),
        (1, [], "has 0 values"),
        (1, lambda: torch.zeros(20_000), "has 20,000 values, but must have 1 to 16,384"),
        (1, lambda: torch.tensor(1j), "real numbers"),
    ],
)
def test_a_bad_metric_names_its_line_and_loses_nothing(first, second, said):
    second = second() if callable(second) else second
    with tw.profile() as p:
        with tw.scope("s", m=first):
            pass
        with pytest.raises(tw.UsageError, match=rf"test_scopes.py:\d+: the metric 'm' .*{said}"):
            tw.scope("s", other=1, m=second).__enter__()
        with tw.scope("after"):
            pass
    assert [(m.name, m.count) for m in p.metrics] == [("m", 1)]
    assert p.scope("after").entries == 1


def test_launch_metadata_gives_a_name_and_metrics():
    x = torch.ones(64, device="cuda")
    with tw.profile() as p:
        for n in (10, 20, 20):
            kernels.scale[(1,)](x, n)
    row = p.kernel("scale[20]")
    assert (row.count, row.flops, row.flops16, row.bytes) == (2, 280, 280, 320)
    assert (row.counts, row.metrics["first"]) == ("declared", [6, 6])
    assert {row.name for row in p.kernels} == {"scale[10]", "scale[20]"}


def test_each_replay_records_its_own_values_under_the_captured_scopes():
    x, lengths = torch.ones(2, 64, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
    launch, graph, side = kernels.adder(100), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with tw.profile() as p:
        with torch.cuda.graph(graph), tw.scope("layer", tokens=5):
            lengths.add_(1)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), tw.scope("ragged") as ragged:
                kernels.double_some[(2,)](x, lengths)
                ragged.record(lengths=lengths)
            launch()
            torch.cuda.current_stream().wait_stream(side)
        for name in ("warm", "steady", "steady", "warm"):
            with tw.scope(name):
                graph.replay()
    assert metric(p, "lengths", "warm", "layer", "ragged").values == [[1, 1], [4, 4]]
    assert metric(p, "lengths", "steady", "layer", "ragged").values == [[2, 2], [3, 3]]
    assert metric(p, "tokens", "steady", "layer").values == [5, 5]
    assert p.scope("steady/layer/ragged").total.flops == 2 * (2 + 3)
    assert (p.scope("steady/layer").total.count, p.scope("steady/layer").entries) == (6, 2)
    assert (p.kernel("add").count, p.kernel("add").flops) == (4, 400)

    graph.replay()  # which no profile sees
    with torch.inference_mode(), tw.profile() as later:
        graph.replay()
    assert metric(later, "lengths", "layer", "ragged").values == [[6, 6]]
    assert flops_by_scope(later) == {"": 112, "layer": 112, "layer/ragged": 12}


def test_a_graph_from_before_any_profile_is_pointed_out():
    launch, graph = kernels.adder(100), torch.cuda.CUDAGraph()
    launch()
    with torch.cuda.graph(graph):
        launch()
    with tw.profile() as p:
        graph.replay()
    assert "1 replay of graphs captured before the profile began" in p.notices[0]
    assert not any(row.flops for row in p.kernels)


def test_overflow_is_counted_and_the_ring_goes_on():
    value, graph = torch.zeros(20, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with tw.profile(ring_bytes=1024) as p:
        with torch.cuda.graph(graph):
            for _ in range(8):
                with tw.scope("s", v=value.add_(1)):
                    pass
        for _ in range(3):
            graph.replay()
        with tw.scope("s", too_long=torch.ones(100, device="cuda")):
            pass
    kept = metric(p, "v", "s")
    assert kept.count + p.dropped_records == 25 and kept.count >= 3
    assert kept.values[:3] == [[n] * 20 for n in (1, 2, 3)]
    assert all(len(set(record)) == 1 for record in kept.values)
    assert f"{p.dropped_records} records of metrics or counts DROPPED" in str(p)


def test_a_metric_inside_a_fused_function_sees_what_came_before_it():
    x, out = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")

    @tw.fuse
    def step():
        kernels.add[(1,)](x, x, out, 4)
        with tw.scope("s", out=out):
            pass

    with tw.profile() as p:
        step()
    assert metric(p, "out", "s").values == [[2] * 4]
    launched = [row for row in p.kernels if not row.op and row.name != "Memcpy HtoD"]  # its tables
    assert [(row.count, row.flops) for row in launched] == [(1, 4)]


def test_an_autotuners_trials_stay_out_of_its_kernels_row():
    @triton.autotune([triton.Config({"B": b}) for b in (16, 32)], key=[], reset_to_zero=["x"])
    @triton.jit
    def fill(x, length, B: tl.constexpr):
        tl.store(x + tl.arange(0, B), 1.0, tl.arange(0, B) < tl.load(length))

    with tw.profile() as p:
        fill[(1,)](torch.empty(10, device="cuda"), torch.tensor(10, device="cuda"))
    assert (p.kernel("fill").count, p.kernel("fill").bytes) == (1, 48)


def test_other_profilers_are_refused_either_way():
    with torch.profiler.profile(), pytest.raises(tw.UsageError, match=r"active \(torch.profiler"):
        tw.profile().__enter__()
    launch = kernels.adder(10)
    with tw.profile() as p:
        with pytest.raises(tw.UsageError, match=r"torch\.profiler cannot start"):
            torch.profiler.profile().start()
        with pytest.raises(tw.UsageError, match="profiles do not nest"):
            tw.profile().__enter__()
        with pytest.raises(tw.UsageError, match="Proton cannot start"):
            import triton.profiler as proton

            proton.start()
        launch()
    assert p.kernel("add").count == 1


def test_scopes_that_nest_too_deeply_are_refused(tmp_path):
    @tw.scope("deeper")
    def recurse():
        recurse()

    with tw.profile(tmp_path / "p.hatchet") as p, pytest.raises(tw.UsageError, match="100 deep"):
        recurse()
    assert len(p.scopes) == 101 and (tmp_path / "p.hatchet").exists()


def test_misuse(tmp_path):
    for options, said in [
        ({"target": "h99"}, "unknown target"),
        ({"ring_bytes": 8}, "the ring takes 1024 to"),
    ]:
        with pytest.raises(tw.UsageError, match=said):
            tw.profile(**options).__enter__()
    with pytest.raises(tw.UsageError, match="cannot tell what to write"):
        tw.profile(tmp_path / "profile.txt").__enter__()
    with pytest.raises(tw.UsageError, match="name must be a string"):
        tw.scope(None)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
        with pytest.raises(tw.UsageError, match="while a CUDA graph is being captured"):
            tw.profile().__enter__()
    with tw.profile() as p, pytest.raises(tw.UsageError, match="only after its `with` block"):
        p.kernels  # noqa: B018
    assert "NOTHING WAS PROFILED" in str(p)
    with pytest.raises(tw.UsageError, match="no kernel named 'add'; it has: none"):
        p.kernel("add")
