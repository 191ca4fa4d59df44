"""GPT-2 in Triton kernels and `tw.matmul`, over the weights of a `transformers` model."""

import argparse

import torch
import triton
from forward import choose_kernel, embed_kernel
from layers import AddNorm, Attention, add_norm, cached_attention
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tilewright as tw

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class GPT2(torch.nn.Module):
    def __init__(self, original: GPT2LMHeadModel):
        super().__init__()
        self.config, self.parts = original.config, original.transformer

    def new_state(self, prompt):
        """The tokens so far, how many of them the cache holds, and the cache."""
        config, like = self.config, self.parts.wte.weight
        if not 0 < len(prompt) <= config.n_positions:
            raise ValueError(f"a prompt has 1 to {config.n_positions} tokens, not {len(prompt)}")
        padding = [0] * (config.n_positions + 1 - len(prompt))
        tokens = torch.tensor([*prompt, *padding], device=like.device)
        head = config.n_embd // config.n_head
        cache = like.new_empty(config.n_layer, config.n_positions, 2, config.n_head, head)
        return tokens, tokens.new_zeros(1), cache

    @torch.no_grad()
    def advance(self, tokens, position, cache, count):
        """Reads `count` more tokens, and appends the likeliest next one.

        The state stays on the GPU, so each step of decoding is the same call: one CUDA graph.
        """
        words, places = self.parts.wte.weight, self.parts.wpe.weight
        vocabulary, width = words.shape
        x = words.new_empty(count, width)
        block = triton.next_power_of_2(width)
        embed_kernel[(count,)](tokens, position, words, places, x, width, block)
        x = self._layers(x, add_norm, lambda n, qkv: cached_attention(qkv, cache[n], position))
        logits = tw.matmul(x[-1:], words.T)
        choose_kernel[(1,)](logits, tokens, position, count, vocabulary, 8192, num_warps=16)

    def generate(self, prompt, new_tokens):
        if len(prompt) + new_tokens > self.config.n_positions + 1:
            raise ValueError(f"the context holds {self.config.n_positions} tokens")
        state = self.new_state(prompt)
        for step in range(new_tokens):
            self.advance(*state, 1 if step else len(prompt))
        return state[0][: len(prompt) + new_tokens].tolist()

    def loss(self, batch):
        """The mean cross-entropy of each next token, in a batch of [sequences, tokens]."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        count, heads = inputs.shape[1], self.config.n_head
        x = (self.parts.wte(inputs) + self.parts.wpe.weight[:count]).flatten(0, 1)
        x = self._layers(x, AddNorm.apply, lambda _, qkv: Attention.apply(qkv, count, heads))
        logits = tw.matmul(x, self.parts.wte.weight.T, out_dtype=torch.float32)
        return torch.nn.functional.cross_entropy(logits, targets.flatten())

    def _layers(self, x, add_and_norm, attend):
        def norm(x, update, part):
            return add_and_norm(x, update, part.weight, part.bias, part.eps)

        def linear(x, part, activation=None):
            return tw.matmul(x, part.weight, bias=part.bias, activation=activation)

        update = None
        for number, layer in enumerate(self.parts.h):
            x, normed = norm(x, update, layer.ln_1)
            mixed = attend(number, linear(normed, layer.attn.c_attn))
            x, normed = norm(x, linear(mixed, layer.attn.c_proj), layer.ln_2)
            update = linear(linear(normed, layer.mlp.c_fc, "gelu_tanh"), layer.mlp.c_proj)
        return norm(x, update, self.parts.ln_f)[1]


def arguments(description):
    """The options that the scripts share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--dtype", default="fp32", choices=DTYPES)
    return parser


def pretrained(flags):
    """The `transformers` model, on the CPU, and its tokenizer."""
    original = GPT2LMHeadModel.from_pretrained(flags.model, dtype=DTYPES[flags.dtype])
    return original.eval(), AutoTokenizer.from_pretrained(flags.model)


def untrained(dtype, **sizes):
    """Seeded random weights, of distilgpt2's shapes unless `sizes` says otherwise."""
    torch.manual_seed(0)
    config = GPT2Config(**{"n_layer": 6, "bos_token_id": None, "eos_token_id": None, **sizes})
    return GPT2LMHeadModel(config).to(dtype).eval()


def reference_tokens(original, prompt, new_tokens):
    """What `transformers` decodes greedily, if it may not stop early."""
    ids = torch.tensor([prompt], device=original.device)
    return original.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )[0].tolist()
