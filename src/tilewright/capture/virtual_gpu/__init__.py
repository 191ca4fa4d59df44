"""A `cuda:0` whose tensors live in host memory."""
# mypy: ignore-errors
# ruff: noqa: E731

import contextlib
import ctypes
import types
import warnings
from collections.abc import Callable

import torch

from tilewright.capture.virtual_gpu.build import shim_library
from tilewright.hardware import Gpu

aten = torch.ops.aten
_keep = []
_card = types.SimpleNamespace()


def installed() -> bool:
    return bool(_keep)


def real_gpu_in_use() -> bool:
    return not installed() and torch.cuda.is_initialized()


def record_if_capturing(action: Callable[[], None]) -> bool:
    """If a CUDA graph is being captured, adds `action` to it for each replay to call."""
    return False


def install(gpu: Gpu, observer_address: int | None, announce: Callable[[str], None]) -> None:
    _card.name, (_card.major, _card.minor) = gpu.title, gpu.capability
    _card.multi_processor_count, _card.warp_size = gpu.sm_count, gpu.warp_size
    _card.total_memory = gpu.memory_bytes
    if installed():
        return
    ctypes.PyDLL(str(shim_library(announce))).vcuda_install()
    cuda, nothing = torch.cuda, lambda *a, **k: None
    stream = lambda *a, **k: torch.Stream(device="cuda")
    distinct = lambda f: (
        lambda *a, **k: f(*a, **k)
    )  # importing torch._dynamo rejects one function under two names
    for name, value in dict(
        _lazy_init=nothing,
        synchronize=nothing,
        set_device=nothing,
        empty_cache=nothing,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _exchange_device=lambda d: 0,
        _maybe_exchange_device=lambda d: 0,
        is_bf16_supported=lambda *a, **k: True,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda d=None: _card,
        current_stream=stream,
        default_stream=stream,
        Stream=stream,
        stream=lambda s: contextlib.nullcontext(),
        Event=lambda **k: torch.Event("cuda", **k),
    ).items():
        setattr(cuda, name, distinct(value))
    cuda.random._lazy_init, cuda.random.device_count, cuda.random.current_device = (
        nothing,
        lambda: 1,
        lambda: 0,
    )
    cuda._initialized = True
    cuda.default_generators = (torch.Generator("cuda"),)

    def new_storage(
        cls, *args, **kw
    ):  # torch.load and deepcopy allocate here, outside the dispatcher
        if torch.device(kw.get("device") or "cpu").type != "cuda":
            return torch._C.StorageBase.__new__(cls, *args, **kw)
        return torch.empty(
            args[0] if args else 0, dtype=torch.uint8, device="cuda"
        ).untyped_storage()

    torch.UntypedStorage.__new__ = new_storage

    # Where the CUDA kernel accepts more than the CPU one, or a composite asks the real card.
    lib = torch.library.Library("aten", "IMPL")
    _keep.append(lib)

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **kw):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(
                ~attn_mask, float("-inf")
            )
        return aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, **kw
        )[0]

    def widened(op):  # half_to_float exists only on CUDA
        return lambda x, dim, dtype=None: op(x.to(dtype or x.dtype), dim, False)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key in ("AutogradCUDA", "CUDA"):
            lib.impl("scaled_dot_product_attention", attention, key)
            lib.impl("softmax.int", widened(aten._softmax), key)
            lib.impl("log_softmax.int", widened(aten._log_softmax), key)
