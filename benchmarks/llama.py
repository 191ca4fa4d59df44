"""A stock Llama of 1B parameters in bf16: the export against AOTInductor and `torch.compile`.

    python -m benchmarks.llama [decode] [prompt] [build] [--dry-run]

It needs a GPU, and exits 1 if a target is missed. --dry-run tries the same code on the CPU with a
tiny model, and its times mean nothing.
"""

import argparse
import copy
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tilewright as tw
from benchmarks.fuse import report
from tilewright.export.targets import local_gpu
from tilewright.transformers import Decoder

SIZES = {  # those of Llama 3.2 1B, and of the dry run
    "vocab_size": (128256, 128),
    "hidden_size": (2048, 64),
    "intermediate_size": (8192, 128),
    "num_hidden_layers": (16, 1),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (8, 2),
}
BATCHES, ROUNDS = (1, 8), 5


class StaticStep(torch.nn.Module):
    """The peers' step of decoding, with a cache that is no longer than the run needs."""

    def __init__(self, model, batch, length):
        super().__init__()
        self.model, config = model, model.config
        self.cache = transformers.StaticCache(config=config, max_cache_len=length)
        layout = config.num_key_value_heads, config.head_dim, model.dtype, model.device
        self.cache.early_initialization(batch, *layout)
        for number, layer in enumerate(self.cache.layers):
            for name in "keys", "values", "cumulative_length":
                self.register_buffer(f"{name}{number}", getattr(layer, name), persistent=False)

    def forward(self, ids, position):
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position)
        logits = self.model(ids, past_key_values=self.cache, logits_to_keep=1).logits
        return logits.argmax(-1), position + 1


class Prompt(torch.nn.Module):
    """The peers keep no cache of a prompt, and get torch's causal kernel, with no mask.

    Left alone, transformers makes a mask whenever it is traced, which takes them a fifth longer.
    """

    def __init__(self, model):
        super().__init__()
        transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
        self.model = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        self.model.set_attn_implementation("unmasked")

    def forward(self, ids):
        return self.model(ids, use_cache=False, logits_to_keep=1).logits.argmax(-1)


class Bench:
    def __init__(self, folder, is_dry):
        self.folder, self.is_dry, self.device = folder, is_dry, "cpu" if is_dry else "cuda"
        self.context, self.steps, self.long = (8, 4, 32) if is_dry else (128, 256, 2048)
        sizes = {name: both[is_dry] for name, both in SIZES.items()}
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model.eval()

    def ids(self, batch, length):
        return torch.randint(self.model.config.vocab_size, (batch, length), device=self.device)

    def peer(self, name):
        """A module and its example. `name` is "prompt", or the batch of a step."""
        if name == "prompt":
            return Prompt(self.model), (self.ids(1, self.long),)
        position = torch.tensor(self.context, device=self.device)
        step = StaticStep(self.model, int(name), self.context + self.steps)
        return step, (self.ids(int(name), 1), position)

    def build(self, name):
        if name != "ours":
            program = torch.export.export(*self.peer(name), strict=True)
            path = str(self.folder / f"{name}.pt2")
            return torch._inductor.aoti_compile_and_package(program, package_path=path)
        decoder = Decoder(self.model, max(BATCHES), self.long)

        def step(ids):
            logits = decoder(ids)
            return logits.argmax(-1, keepdim=True), logits

        dynamic = {"ids": [range(1, max(BATCHES) + 1), range(1, self.long + 1)]}
        options = {"target": self.device, "graph": True, "callbacks": False}
        return tw.export(
            step, (self.ids(2, 8),), dynamic=dynamic, path=self.folder / name, **options
        )

    @functools.cache  # noqa: B019
    def built(self, name):
        """Seconds, in a new process with empty caches."""
        variables = "TILEWRIGHT_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
        caches = {each: str(self.folder / f"{name}-{each}") for each in variables}
        command = [sys.executable, "-m", "benchmarks.llama", "--child", name, self.folder]
        printed = subprocess.check_output(
            command + ["--dry-run"] * self.is_dry, env=os.environ | caches
        )
        return float(printed.split()[-1])

    @functools.cached_property
    def ours(self):
        self.built("ours")
        return tw.load(self.folder / "ours")

    def rewind(self):
        self.ours.set_constant("decoder.position", torch.tensor(0))
        return ()

    def restart(self, ids):
        self.rewind()
        return self.ours(ids)

    def peers(self, name):
        """The example, and each peer as a function of it."""
        self.built(name)
        module, example = self.peer(name)
        package = self.folder / f"{name}.pt2"
        runner = torch._inductor.aoti_load_package(str(package)).loader
        compiled = torch.compile(module, mode="reduce-overhead", fullgraph=True, dynamic=False)
        return example, {
            "AOTInductor": lambda *args: runner.boxed_run(list(args)),
            "torch.compile": compiled,
        }

    def best_ms(self, run, prepare=tuple):
        """The first rounds, which compile and capture, are never the best."""
        wait, times = tuple if self.is_dry else torch.cuda.synchronize, []
        for _ in range(ROUNDS + 2):
            given = prepare()
            wait()
            start = time.perf_counter()
            run(*given)
            wait()
            times.append((time.perf_counter() - start) * 1e3)
        return min(times)

    def agrees(self, logits, ids):
        expected = self.model(ids, logits_to_keep=1).logits[:, -1].float()
        error = (logits.float() - expected).norm() / expected.norm()
        return report("  the logits differ from eager's by, %", 100 * error.item(), "at most", 5)

    def compare(self, ours_ms, peers_ms, target):
        times = {"ours": ours_ms, **peers_ms}
        print("  " + ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items()))
        ratio = min(peers_ms.values()) / ours_ms
        return report("  ours over the better peer", ratio, "at least", target) or self.is_dry


def decode(bench):
    """Each token follows from the one before, and the host never waits for it."""
    size_bytes, met = sum(each.nbytes for each in bench.model.parameters()), True
    if gpu := local_gpu():
        floor_ms = size_bytes / gpu.bandwidth_bytes_per_s * 1e3
        print(f"reading {size_bytes / 1e9:.2f} GB of weights takes {floor_ms:.3f} ms")

    def by_ours(token):
        for _ in range(bench.steps):
            token = bench.ours(token)[0]

    def by_peer(step, *state):
        for _ in range(bench.steps):
            state = [each.clone() for each in step(*state)]  # a graph's next replay overwrites them

    for batch in BATCHES:
        print(f"a step at batch {batch}, after {bench.context} tokens")
        ids = bench.ids(batch, bench.context)
        token = bench.restart(ids)[0]
        met &= bench.agrees(bench.ours(token)[1], torch.cat([ids, token], 1))
        ours = bench.best_ms(by_ours, lambda ids=ids: bench.restart(ids)[:1])
        example, peers = bench.peers(str(batch))
        times = {
            name: bench.best_ms(functools.partial(by_peer, step, *example)) / bench.steps
            for name, step in peers.items()
        }
        met &= bench.compare(ours / bench.steps, times, 1.3)
    return met


def prompt(bench):
    print(f"a prompt of {bench.long} tokens")
    (ids,), peers = bench.peers("prompt")
    met = bench.agrees(bench.restart(ids)[1], ids)
    times = {name: bench.best_ms(functools.partial(run, ids)) for name, run in peers.items()}
    return bench.compare(bench.best_ms(lambda: bench.ours(ids), bench.rewind), times, 0.95) and met


def build(bench):
    """Our one library takes any batch and length. The peer builds a prompt and one step."""
    ours, peer = bench.built("ours"), bench.built("prompt") + bench.built("1")
    print(f"the build: ours {ours:.1f} s, AOTInductor {peer:.1f} s")
    return report("  times as fast", peer / ours, "at least", 3) or bench.is_dry


@torch.no_grad()
def main():
    sections = {each.__name__: each for each in (decode, prompt, build)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--dry-run", action="store_true", help="try the code with no GPU")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(sections):
        parser.error(f"no section {unknown.pop()}")
    if flags.child:
        bench, start = Bench(Path(flags.child[1]), flags.dry_run), time.perf_counter()
        bench.build(flags.child[0])
        return print(time.perf_counter() - start)
    device = "a dry run" if flags.dry_run else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), flags.dry_run)
        met = [sections[name](bench) for name in flags.sections or sections]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
