"""Norms and the check for infinities join the chains of a fused launch."""

import math

import pytest
import torch

import tilewright as tw
from tilewright.fuse.pointwise.calibrate import norm_as_torch_adds

pytestmark = pytest.mark.usefixtures("cuda")

unscale_ = torch._amp_foreach_non_finite_check_and_unscale_


def scalar(value):
    return torch.full((), value, device="cuda")


@pytest.mark.parametrize(
    ("order", "dtype", "wanted"),
    [(2, torch.float32, None), (1, torch.bfloat16, torch.float32), (math.inf, torch.half, None)],
)
def test_norms_add_in_the_order_of_torchs_kernel(request, order, dtype, wanted):
    whole = (torch.randn(210_000) * torch.randn(210_000).exp()).to("cuda", dtype)
    cuts = [(start, count) for start in (0, 1, 4) for count in (1, 100, 9001, 65540, 200_000)]
    xs = [whole[start : start + count] for start, count in cuts]
    norms = tw.fuse(lambda: torch._foreach_norm(xs, order, wanted))
    found, torchs = torch.stack(norms()), torch.stack(torch._foreach_norm(xs, order, wanted))
    assert norms.launches == 1 and "left to torch" not in norms.explain(), norms.explain()
    model = [norm_as_torch_adds(x.float().cpu().numpy(), order, x.storage_offset()) for x in xs]
    assert torch.equal(found.cpu(), torch.tensor(model).to(found.dtype))
    # Under the checker torch runs the CPU's kernel.
    tolerance = 1e-4 if "gpu" in request.fixturenames else 0
    torch.testing.assert_close(found, torchs, rtol=tolerance, atol=0)


def test_a_norm_of_many_chunks(real_gpu):
    xs = [torch.randn(count, device="cuda") for count in (600 * 65536 + 4, 70_000_001, 5)]
    norms = tw.fuse(lambda: torch._foreach_norm(xs))
    for _ in range(5):
        assert torch.equal(torch.stack(norms()), torch.stack(torch._foreach_norm(xs)))
    assert norms.launches == 1


@pytest.mark.any_triton
def test_unscaling_clipping_and_an_update_take_two_passes():
    def step(params, found_inf):
        grads = [param.grad for param in params]
        unscale_(grads, found_inf, scalar(0.25))
        norm = torch.nn.utils.clip_grad_norm_(params, 1.0)
        torch._foreach_mul_(params, 0.9)  # needs no norm, but must not take a pass of its own
        torch._foreach_add_(params, grads, alpha=-0.1)
        return torch.cat([norm[None], found_inf[None], *params, *grads])

    fused = tw.fuse(step)
    for bad in 1.0, math.inf, math.nan:
        results = []
        for run in step, fused:
            torch.manual_seed(0)
            params = [torch.randn(size, device="cuda") for size in (1, 300, 70_000)]
            for param in params:
                param.grad = torch.randn_like(param)
            params[2].grad[-1] = bad
            results.append(run(params, scalar(0.0)))
        torch.testing.assert_close(*results, equal_nan=True)
        assert results[1][1].item() == (bad != 1)
        first, *_, last = fused.explain().split("launch ")[1:]
        assert "unscale_, _foreach_norm" in first and "_mul_, _foreach_mul_, _foreach_add_" in last
        assert fused.launches == 3  # one has only the scalar that the gradients are multiplied by


def test_the_flag_keeps_its_place_among_its_readers_and_writers():
    def step(x, flag):
        before = flag + 1
        unscale_([x * 2], flag, scalar(0.5))  # on a temporary that nothing keeps
        after = flag + 1
        flag.zero_()
        return torch.stack([before, after, flag])

    assert tw.fuse(step)(scalar(math.inf), scalar(0.0)).tolist() == [1, 2, 0]


def test_a_norm_in_a_graph_starts_afresh_at_each_replay():
    x = torch.ones(70_000, device="cuda")
    norms = tw.fuse(lambda: torch._foreach_norm([x * 2], 1))
    norms()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (norm,) = norms()
    for value in 1, 3:
        x.fill_(value)
        graph.replay()
        assert (norm.item(), norms.launches) == (140_000 * value, 1)


@pytest.mark.parametrize(
    "others",
    [
        lambda x: x[::2],
        lambda x: x[:0],
        lambda x: x.half(),
        lambda x: x.double(),
        lambda x: x.cpu(),
    ],
)
def test_other_lists_are_left_to_torch(others):
    xs = [x := torch.randn(64, device="cuda"), others(x)]
    norms = tw.fuse(lambda: torch._foreach_norm(xs))
    assert all(map(torch.equal, norms(), torch._foreach_norm(xs)))
    assert norms.launches == 0
