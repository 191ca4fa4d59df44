"""The GPT-2 example against `transformers`, with seeded random weights of distilgpt2's shapes.

Run it as `python -m benchmarks.gpt2 [decode] [train] [roofline]`, on a GPU. It exits 1 if a target
is missed.
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1] / "examples/gpt2"))
from finetune import AdamW, train_step
from model import GPT2, untrained
from ship import ship

import tilewright as tw
from benchmarks.fuse import report

DTYPE = torch.bfloat16
PROMPT = list(range(100, 3300, 100))
NEW_TOKENS, UNTIMED = 260, 4
BATCH = 8, 257
ROUNDS = 5
LEARNING_RATE = 1e-4  # as in finetune.py. At 1e-3 the loss spikes, and rounding decides how high


def seconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def by_generate(model, **options):
    """Tokens per second, without the prompt and the first steps."""
    ids = torch.tensor([PROMPT], device="cuda")

    def timed(count):
        settings = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0, **options}
        return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **settings))

    timed(NEW_TOKENS)
    longer = min(timed(NEW_TOKENS) for _ in range(2))
    return (NEW_TOKENS - UNTIMED) / (longer - min(timed(UNTIMED) for _ in range(2)))


@torch.no_grad()
def by_loop(model, compiled):
    """The leanest way to use the model: as in decode.cpp, the host never waits for a token."""
    length = len(PROMPT) + NEW_TOKENS
    static = transformers.StaticCache(config=model.config, max_cache_len=length)

    def step(ids, places, cache):
        logits = model(ids, position_ids=places, past_key_values=cache, logits_to_keep=1).logits
        return logits.argmax(-1), places[:, -1:] + 1

    later = torch.compile(step, mode="reduce-overhead", fullgraph=True) if compiled else step
    rates = []
    for _ in range(3):
        static.reset()
        cache = static if compiled else transformers.DynamicCache(config=model.config)
        places = torch.arange(len(PROMPT), device="cuda")[None]
        state = step(torch.tensor([PROMPT], device="cuda"), places, cache)

        def advance(steps, cache=cache):
            nonlocal state
            for _ in range(steps):
                state = [part.clone() if compiled else part for part in later(*state, cache)]

        advance(UNTIMED - 1)
        rates.append((NEW_TOKENS - UNTIMED) / seconds(lambda: advance(NEW_TOKENS - UNTIMED)))
    return max(rates)


def by_export(model):
    with tempfile.TemporaryDirectory() as folder:
        program = ship(model, "cuda", Path(folder, "gpt2"))
        command = [program, *map(str, (NEW_TOKENS, *PROMPT))]
        runs = [subprocess.check_output(command, text=True).splitlines() for _ in range(3)]
    tokens = list(map(int, runs[0][0].split()[1:]))
    return tokens, max(float(lines[1].split()[-1]) for lines in runs)


def decode() -> bool:
    original = untrained(DTYPE).cuda()
    tokens, ours = by_export(GPT2(original))
    pairs = zip(tokens, GPT2(original).generate(PROMPT, NEW_TOKENS), strict=True)
    met = report(
        "tokens that differ between C++ and Python", sum(a != b for a, b in pairs), "at most", 0
    )
    print(f"exported: {ours:.0f} tokens per second", flush=True)
    peers = (
        ("eager", 5, by_generate(original), by_loop(original, compiled=False)),
        (
            *("reduce-overhead with a static cache", 1),
            by_generate(original, cache_implementation="static"),
            by_loop(original, compiled=True),
        ),
    )
    for name, target, generating, looping in peers:
        print(f"{name}: {generating:.0f} with generate, {looping:.0f} in a bare loop")
        met &= report(f"ours over {name}", ours / max(generating, looping), "at least", target)
    return met


def train() -> bool:
    original = untrained(DTYPE).cuda()
    ours, batch = GPT2(copy.deepcopy(original)), torch.randint(50257, BATCH, device="cuda")
    fused = AdamW(ours.parameters(), lr=LEARNING_RATE)
    torchs = torch.optim.AdamW(original.parameters(), lr=LEARNING_RATE, fused=True)
    losses = {"ours": [], "transformers": []}

    def their_step():
        torchs.zero_grad()
        loss = original(batch, labels=batch).loss
        loss.backward()
        torchs.step()
        return loss

    for name, step in (
        ("ours", lambda: train_step(ours, fused, batch)),
        ("transformers", their_step),
    ):
        times = [seconds(lambda: losses[name].append(step())) for _ in range(ROUNDS + 1)]  # noqa: B023
        shown = ", ".join(f"{loss.item():.3f}" for loss in losses[name])
        print(f"{name}: {statistics.median(times[1:]) * 1e3:.1f} ms a step; losses {shown}")
    drift = max(abs(a / b - 1).item() for a, b in zip(*losses.values(), strict=True))
    return report("the losses differ by, %", 100 * drift, "at most", 2)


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
    sections = {section.__name__: section for section in (decode, train, roofline)}
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    met = [sections[name]() for name in sys.argv[1:] or sections]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
