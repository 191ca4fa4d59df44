"""The GPT-2 example against `transformers`, with small random weights and with the real ones."""

import copy
import importlib
import subprocess
from pathlib import Path

import pytest
import torch

from tests.conftest import ON_GPU

pytestmark = pytest.mark.any_triton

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


def decoded(program, new_tokens, prompt):
    printed = subprocess.check_output([program, *map(str, (new_tokens, *prompt))], text=True)
    return [int(word) for word in printed.splitlines()[0].split()[1:]]


def test_the_exported_program_gives_the_same_tokens(cuda, example, original, tmp_path):
    model, target = example("model"), "cuda" if ON_GPU else "cpu"
    program = example("ship").ship(model.GPT2(original), target, tmp_path / "gpt2")
    for prompt in PROMPT[:1], PROMPT:
        assert decoded(program, 8, prompt) == model.reference_tokens(original, prompt, 8)
    for refused in [1024, 1, 1], [1, 301]:
        assert subprocess.run([program, *map(str, refused)], capture_output=True).returncode == 1


def test_distilgpt2_is_clean_and_gives_the_same_tokens(gpu, cuda, example, tmp_path):
    model = example("model")
    try:
        original, tokenizer = model.pretrained(model.arguments("").parse_args([]))
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    prompt = tokenizer.encode("The hardest part of writing a GPU kernel is")
    expected = model.reference_tokens(original, prompt, 4)
    program = example("ship").ship(model.GPT2(original), "cpu", tmp_path / "gpt2")
    assert decoded(program, 4, prompt) == expected
    assert model.GPT2(original).cuda().generate(prompt, 4) == expected
