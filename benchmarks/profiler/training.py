"""Training steps of stock `transformers` models, with random weights."""

import functools
from collections.abc import Callable

import torch

_VOCABULARY = 16384
_DECODER = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}
_DECODER |= {"num_attention_heads": 16}
_GROUPED = _DECODER | {"num_key_value_heads": 4, "head_dim": 64}

# The costs of profile/diagnose/costs.py are fitted to these.
FITTED = {
    "GPT2LMHeadModel": {"n_layer": 6},
    "LlamaForCausalLM": _GROUPED,
    "BertForMaskedLM": {"num_hidden_layers": 6},
    "OPTForCausalLM": {"num_hidden_layers": 8},
    "T5ForConditionalGeneration": {"num_layers": 3, "decoder_start_token_id": 0},
    "GPTNeoXForCausalLM": _DECODER,
}
UNSEEN = {
    "Qwen3ForCausalLM": _GROUPED,
    "Gemma2ForCausalLM": _GROUPED | {"num_hidden_layers": 4},
    "PhiForCausalLM": _DECODER | {"num_hidden_layers": 5},
    "BloomForCausalLM": {"hidden_size": 768, "n_layer": 6, "n_head": 12},
    "DistilBertForMaskedLM": {},
    "BartForConditionalGeneration": {"encoder_layers": 2, "decoder_layers": 2},
}
# Sequences, and their length. bf16 has the fused AdamW, and the others torch's default.
BATCHES = {"bf16": (8, 128), "fp32": (4, 256), "autocast": (16, 512)}


def step_of(name: str, mode: str, size: str) -> Callable[[], None]:
    """A smaller step has already made the optimizer's state."""
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(**(FITTED | UNSEEN)[name], vocab_size=_VOCABULARY)
    with torch.device("cuda"):
        model = kind(config).to(torch.bfloat16 if mode == "bf16" else torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=mode == "bf16" or None)

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()

    batch = torch.randint(4, _VOCABULARY, BATCHES[mode], device="cuda")
    step(small := batch[:1, :8].clone())
    return functools.partial(step, batch if size == "real" else small)
