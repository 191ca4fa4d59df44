"""The GPT-2 example against `transformers`, with seeded random weights of distilgpt2's shapes.

Run it as `python -m benchmarks.gpt2 [train] [roofline]`, on a GPU. It exits 1 if a target
is missed.
"""

import copy
import sys
import time
from functools import partial
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "examples/gpt2"))
from finetune import AdamW, train_step
from model import GPT2, untrained

import tilewright as tw
from benchmarks.fuse import best_in_turns, report

DTYPE = torch.bfloat16
BATCH = 8, 257
ROUNDS = 5
LEARNING_RATE = 1e-4  # as in finetune.py. At 1e-3 the loss spikes, and rounding decides how high


def seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def train() -> bool:
    original = untrained(DTYPE).cuda()
    ours, batch = GPT2(copy.deepcopy(original)), torch.randint(50257, BATCH, device="cuda")
    fused = AdamW(ours.parameters(), lr=LEARNING_RATE)
    torchs = torch.optim.AdamW(original.parameters(), lr=LEARNING_RATE, fused=True)

    def their_step():
        torchs.zero_grad()
        loss = original(batch, labels=batch).loss
        loss.backward()
        torchs.step()
        return loss

    steps = {"ours": lambda: train_step(ours, fused, batch), "transformers": their_step}
    losses = {name: [step().item() for _ in range(ROUNDS + 1)] for name, step in steps.items()}
    best = best_in_turns({name: partial(seconds, step) for name, step in steps.items()})
    for name in steps:
        shown = ", ".join(f"{loss:.3f}" for loss in losses[name])
        print(f"{name}: {best[name] * 1e3:.1f} ms a step; first losses {shown}")
    drift = max(abs(a / b - 1) for a, b in zip(*losses.values(), strict=True))
    met = report("the losses differ by, %", 100 * drift, "at most", 2)
    gain = best["transformers"] / best["ours"]
    return report("transformers' step over ours", gain, "at least", 1.3) and met


def roofline() -> bool:
    """Profiles steps of training, and writes roofline.html."""
    model, batch = GPT2(untrained(DTYPE).cuda()), torch.randint(50257, BATCH, device="cuda")
    optimizer = AdamW(model.parameters(), lr=LEARNING_RATE)
    train_step(model, optimizer, batch)
    with tw.profile("roofline.html") as profile:
        for _ in range(ROUNDS):
            train_step(model, optimizer, batch)
    print(profile)
    return profile.kernel("adamw_kernel").count == ROUNDS


def main() -> int:
    sections = {section.__name__: section for section in (train, roofline)}
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    met = [sections[name]() for name in sys.argv[1:] or sections]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
