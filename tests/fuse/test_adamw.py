"""The example optimizer against torch's."""

import copy

import pytest
import torch

from examples import adamw
from examples.adamw import AdamW

pytestmark = pytest.mark.usefixtures("cuda")

SHAPES = (3, 5), (), (1,), (2048,), (7, 300), (0,)


def twins(**options):
    ours = [torch.randn(shape, device="cuda", requires_grad=True) for shape in SHAPES]
    theirs = copy.deepcopy(ours)

    def groups(params):
        return [{"params": params[:4]}, {"params": params[4:], "weight_decay": 0}]

    return (
        ours,
        theirs,
        AdamW(groups(ours), **options),
        torch.optim.AdamW(groups(theirs), **options),
    )


def step_both(ours, theirs, *optimizers, skipped=None):
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        a.grad = None if index == skipped else torch.randn_like(a)
        b.grad = None if index == skipped else a.grad.clone()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"maximize": True, "betas": (0.0, 0.9), "eps": 1e-3}])
def test_with_a_schedule_and_missing_gradients(options):
    ours, theirs, *optimizers = twins(lr=0.05, weight_decay=0.1, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for skipped in 0, None, None, 3, None:
        step_both(ours, theirs, *optimizers, skipped=skipped)
        for schedule in schedules:
            schedule.step()


def test_a_large_group_goes_in_two_parts(monkeypatch):
    monkeypatch.setattr(adamw, "MANY", 3)
    ours, theirs, *optimizers = twins(lr=0.05)
    for skipped in None, 0, None:
        step_both(ours, theirs, *optimizers, skipped=skipped)


def test_state_dicts_pass_between_the_two():
    ours, theirs, *optimizers = twins(lr=0.05)
    step_both(ours, theirs, *optimizers)
    states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    step_both(ours, theirs, *optimizers)
    for optimizer, state in zip(optimizers, reversed(states), strict=True):
        optimizer.load_state_dict(state)
    step_both(ours, theirs, *optimizers)


def test_replays_of_a_graph_count_steps_and_follow_the_learning_rate():
    ours, theirs, _, reference = twins(lr=0.05)
    lr = torch.tensor(0.05, device="cuda")
    optimizer = AdamW([{"params": ours[:4]}, {"params": ours[4:], "weight_decay": 0}], lr=lr)
    step_both(ours, theirs, optimizer, reference)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rate in 0.02, 0.1:
        lr.fill_(rate)
        for group in reference.param_groups:
            group["lr"] = rate
        graph.replay()
        reference.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
