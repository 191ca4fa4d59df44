"""A mixture-of-experts layer on vLLM's Triton kernel, with the configs that vLLM tuned for it.

vLLM routes, sorts, activates and sums in CUDA extensions. Here its routing and sorting are done
beforehand and cost it nothing, and the other two are one Triton kernel each.
"""

import json
import re
from importlib import import_module
from pathlib import Path

import torch
import triton
import triton.language as tl

fused_moe = import_module("vllm.model_executor.layers.fused_moe.fused_moe")
_UNQUANTIZED = dict.fromkeys(
    ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
    False,
)
_BLOCK = 1024


def tuned_configs() -> dict[tuple[int, int], Path]:
    """For bf16 on this GPU, by the number of experts and their inner size."""
    device = torch.cuda.get_device_name().replace(" ", "_")
    files = Path(fused_moe.__file__).with_name("configs").glob(f"*,device_name={device}.json")
    return {tuple(map(int, re.findall(r"[EN]=(\d+)", file.name))): file for file in files}


@triton.jit
def _swiglu(linear, out, inner, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(linear + 2 * row * inner + at, at < inner).to(tl.float32)
    up = tl.load(linear + (2 * row + 1) * inner + at, at < inner)
    tl.store(out + row * inner + at, gate * tl.sigmoid(gate) * up, at < inner)


@triton.jit
def _sum(rows, out, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(rows + (token * TOP_K + choice) * width + at, at < width)
    tl.store(out + token * width + at, total, at < width)


def _padded_order(ids, experts, block):
    """The slots by expert, each expert's padded to whole blocks; each block's expert; the total."""
    owners, slots = ids.flatten().sort(stable=True)
    counts = owners.bincount(minlength=experts)
    blocks = (counts + block - 1) // block
    padding = (blocks * block - counts).cumsum(0) - (blocks * block - counts)
    room = min(ids.numel() + experts * (block - 1), ids.numel() * block)
    order = ids.new_full((room,), ids.numel())
    order[torch.arange(len(slots), device=ids.device) + padding[owners]] = slots
    by_block = ids.new_full((triton.cdiv(room, block),), -1)
    by_block[: blocks.sum()] = torch.repeat_interleave(blocks)
    return order.int(), by_block.int(), (blocks.sum() * block).int()[None]


def prepared_layer(x, up, down, logits, top_k):
    """A function that runs the layer. The weights are `[experts, out, in]`, gates first."""
    (tokens, hidden), (experts, _, inner) = x.shape, down.shape
    configs = json.loads(tuned_configs()[experts, inner].read_text())
    config = configs[min(filter(str.isdigit, configs), key=lambda rows: abs(int(rows) - tokens))]
    scores, ids = logits.topk(top_k)
    routing = scores.softmax(-1), *_padded_order(ids, experts, config["BLOCK_SIZE_M"])

    def project(rows, weights, is_last):
        out = x.new_empty(tokens, top_k, weights.shape[1])
        fused_moe.invoke_fused_moe_triton_kernel(
            *(rows, weights, out, None, None, *routing),
            *(is_last, 1 if is_last else top_k, config, tl.bfloat16),
            **_UNQUANTIZED,
        )
        return out

    def layer():
        activated, out = x.new_empty(tokens * top_k, inner), torch.empty_like(x)
        block = min(_BLOCK, triton.next_power_of_2(inner))
        grid = tokens * top_k, triton.cdiv(inner, block)
        _swiglu[grid](
            project(x, up, False), activated, inner, block, num_warps=max(1, block // 256)
        )
        rows = project(activated, down, True)
        _sum[tokens, triton.cdiv(hidden, _BLOCK)](rows, out, hidden, top_k, _BLOCK)
        return out

    return layer
