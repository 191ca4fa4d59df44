"""Liger-Kernel's ops, at sizes that fill no block."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.transformers import functional as liger
from torch import Tensor

from benchmarks.libraries.case import Case, leaf, normal

ROWS, WIDTH, VOCABULARY, EPS = 13, 123, 517, 1e-6
IGNORED = -100


def cases() -> Iterator[Case]:
    for group in (_norms, _activations, _losses, _attention):
        yield from group()


def _rms(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _norms() -> Iterator[Case]:
    def rows_and_weight(rows: int, dtype: torch.dtype) -> list[Tensor]:
        return [normal(2, rows, WIDTH, dtype=dtype), normal(WIDTH, dtype=dtype)]

    for name, rows, dtype in (("", ROWS, torch.float32), (" bf16", 139, torch.bfloat16)):
        yield Case(
            f"rms_norm{name}",
            lambda rows=rows, dtype=dtype: rows_and_weight(rows, dtype),
            lambda x, w: liger.liger_rms_norm(x, w, EPS),
            lambda x, w: _rms(x) * w,
        )
    yield Case(
        "fused_add_rms_norm",
        lambda: [normal(2, ROWS, WIDTH), *rows_and_weight(ROWS, torch.float32)],
        lambda x, r, w: liger.liger_fused_add_rms_norm(x, r, w, EPS),
        lambda x, r, w: (_rms(x + r) * w, x + r),
    )
    yield Case(
        "modulated_rms_norm",
        lambda: [*rows_and_weight(ROWS, torch.float32), normal(2, WIDTH), normal(2, WIDTH)],
        lambda x, w, scale, shift: liger.liger_modulated_rms_norm(x, w, scale, shift, EPS),
        lambda x, w, scale, shift: _rms(x) * w * (1 + scale[:, None]) + shift[:, None],
    )
    yield Case(
        "layer_norm",
        lambda: [*rows_and_weight(ROWS, torch.float32), normal(WIDTH)],
        lambda x, w, b: liger.liger_layer_norm(x, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b, EPS),
    )
    yield Case(
        "group_norm",
        lambda: [normal(3, 6, 37), normal(6), normal(6)],
        lambda x, w, b: liger.liger_group_norm(x, w, b, 6, 2, EPS),
        lambda x, w, b: F.group_norm(x, 2, w, b, EPS),
    )
    yield Case(
        "poly_norm",
        lambda: [normal(2, ROWS, WIDTH), normal(3), normal()],
        lambda x, w, b: liger.liger_poly_norm(x, w, b, EPS),
        lambda x, w, b: w[0] * _rms(x**3) + w[1] * _rms(x**2) + w[2] * _rms(x) + b,
    )
    yield Case(
        "dyt",
        lambda: [normal(2, ROWS, WIDTH), normal(1), normal(WIDTH), normal(WIDTH)],
        liger.liger_dyt,
        lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta,
    )


def _sparsemax(x: Tensor) -> Tensor:
    ranked = x.sort(descending=True).values
    thresholds = (ranked.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def _activations() -> Iterator[Case]:
    def one() -> list[Tensor]:
        return [normal(2, ROWS, WIDTH)]

    def two() -> list[Tensor]:
        return [normal(2, ROWS, WIDTH, dtype=torch.bfloat16) for _ in range(2)]

    yield Case("swiglu", two, liger.liger_swiglu, lambda a, b: F.silu(a) * b)
    yield Case("geglu", two, liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b)
    yield Case("relu_squared", one, liger.liger_relu_squared, lambda x: x.relu().square())
    yield Case("softmax", one, liger.liger_softmax, lambda x: x.softmax(-1))
    yield Case("sparsemax", one, liger.liger_sparsemax, _sparsemax)
    yield Case(
        "embedding",
        lambda: [normal(37, WIDTH), torch.randint(37, (3, 59), device="cuda")],
        LigerEmbeddingFunction.apply,
        lambda table, indices: table[indices],
    )


def _labels() -> Tensor:
    labels = torch.randint(VOCABULARY, (ROWS,), device="cuda")
    labels[3::5] = IGNORED
    return labels


def _distribution() -> Tensor:
    return torch.randn(ROWS, VOCABULARY, device="cuda").softmax(-1)


def _jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    return sum((x.exp() * (x - log_mean)).sum() for x in (log_p, log_q)) / (2 * len(log_q))


def _losses() -> Iterator[Case]:
    def head() -> list[Tensor]:
        return [normal(ROWS, 41), normal(VOCABULARY, 41, scale=0.2)]

    yield Case(
        "cross_entropy",
        lambda: [normal(ROWS, VOCABULARY), _labels()],
        liger.liger_cross_entropy,
        F.cross_entropy,
    )
    yield Case(
        "cross_entropy weighted, smoothed",
        lambda: [normal(ROWS, VOCABULARY), _labels(), torch.rand(VOCABULARY, device="cuda")],
        lambda x, y, w: liger.liger_cross_entropy(x, y, w, label_smoothing=0.1, softcap=9.0),
        lambda x, y, w: F.cross_entropy(9 * (x / 9).tanh(), y, w, label_smoothing=0.1),
    )
    yield Case(
        "fused_linear_cross_entropy",
        lambda: [*head(), _labels(), normal(VOCABULARY)],
        liger.liger_fused_linear_cross_entropy,
        lambda x, w, y, b: F.cross_entropy(F.linear(x, w, b), y),
    )
    yield Case(
        "kl_div",
        lambda: [leaf(_distribution().log()), _distribution()],
        lambda log_q, p: liger.liger_kl_div(log_q, p, reduction="batchmean"),
        lambda log_q, p: F.kl_div(log_q, p, reduction="batchmean"),
    )
    yield Case(
        "jsd", lambda: [leaf(_distribution().log()), _distribution().log()], liger.liger_jsd, _jsd
    )
    yield Case(
        "fused_linear_jsd",
        lambda: [*head(), *(x.detach() for x in head())],
        liger.liger_fused_linear_jsd,
        lambda x, w, y, v: _jsd((x @ w.T).log_softmax(-1), (y @ v.T).log_softmax(-1)),
    )
    yield Case(
        "tvd",
        lambda: [leaf(_distribution()), _distribution()],
        lambda p, q: liger.liger_tvd(p, q, reduction="batchmean"),
        lambda p, q: (p - q).abs().sum() / (2 * ROWS),
    )


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def _attention() -> Iterator[Case]:
    length, size, sections = 19, 24, [2, 4, 6]

    def rope_inputs(*batch: int) -> list[Tensor]:
        angles = torch.randn(*batch, length, size // 2, device="cuda").tile(2)
        return [normal(2, 5, length, size), normal(2, 3, length, size), angles.cos(), angles.sin()]

    def mrope(q: Tensor, k: Tensor, *tables: Tensor) -> list[Tensor]:
        cos, sin = (
            torch.cat([part[i % 3] for i, part in enumerate(table.split(sections * 2, -1))], -1)
            for table in tables
        )
        return [_rotated(x, cos, sin) for x in (q, k)]

    def neighborhood(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        position = torch.arange(q.shape[2], device="cuda")
        return F.scaled_dot_product_attention(q, k, v, (position[:, None] - position).abs() <= 3)

    def multi_token(scores: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        future = torch.ones(length, length, dtype=torch.bool, device="cuda").triu(1)
        weights = scores.masked_fill(future, -1e9).softmax(-1)
        return F.conv2d(F.pad(weights, (1, 1, 2, 0)), weight, bias).masked_fill(future, 0)

    yield Case(
        "rope",
        lambda: rope_inputs(1),
        liger.liger_rope,
        lambda q, k, cos, sin: [_rotated(x, cos, sin) for x in (q, k)],
    )
    yield Case(
        "qwen2vl_mrope",
        lambda: rope_inputs(3, 2),
        lambda *inputs: liger.liger_qwen2vl_mrope(*inputs, sections),
        mrope,
    )
    yield Case(
        "fused_neighborhood_attention",
        lambda: [normal(2, 2, 37, size) for _ in range(3)],
        liger.liger_fused_neighborhood_attention,
        neighborhood,
    )
    yield Case(
        "multi_token_attention",
        lambda: [normal(2, 3, length, length), normal(2, 3, 3, 3), normal(2)],
        lambda *inputs: liger.liger_multi_token_attention(*inputs, padding=1),
        multi_token,
    )
    yield Case(
        "attn_res",
        lambda: [normal(3, 2, ROWS, WIDTH), normal(WIDTH, scale=0.1), normal(WIDTH)],
        liger.liger_attn_res,
        lambda v, query, w: ((_rms(v) * w * query).sum(-1, keepdim=True).softmax(0) * v).sum(0),
    )
