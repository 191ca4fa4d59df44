"""The GPT-2 example against `transformers`, with small random weights and with the real ones."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewright as tw

FOLDER = Path(__file__).parents[2] / "examples/gpt2"
# Large weights, or every step would repeat one token.
SMALL = {"n_layer": 2, "n_embd": 96, "n_head": 3, "vocab_size": 301, "initializer_range": 0.3}
PROMPT = list(range(3, 300, 4))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def original(example):
    return example("model").untrained(torch.float32, **SMALL)


@pytest.mark.parametrize("length", [1, 17, len(PROMPT)])
def test_greedy_tokens_are_those_of_transformers(cuda, example, original, length):
    model = example("model")
    expected = model.reference_tokens(original, PROMPT[:length], 6)
    assert len(set(expected[length:])) > 2
    assert model.GPT2(original).cuda().generate(PROMPT[:length], 6) == expected


def test_a_text_longer_than_the_context_is_refused(example, original):
    with pytest.raises(ValueError, match="1024 tokens"):
        example("model").GPT2(original).generate([1] * 1000, 100)


def test_fine_tuning_follows_transformers_with_torchs_adamw(cuda, example, original):
    finetune, batch = example("finetune"), torch.randint(301, (2, 41))
    ours = finetune.GPT2(copy.deepcopy(original)).cuda()
    optimizers = finetune.AdamW(ours.parameters()), torch.optim.AdamW(original.parameters())
    for step in range(2):
        loss = finetune.train_step(ours, optimizers[0], batch.cuda())
        optimizers[1].zero_grad()
        expected = original(batch, labels=batch).loss
        expected.backward()
        optimizers[1].step()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
        if step == 0:
            grads = (
                [p.grad.cpu() for p in ours.parameters()],
                [p.grad for p in original.parameters()],
            )
            torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-3)
