"""The tensors that the function computes with. They have a layout and no contents."""

import weakref
from typing import Any

import torch

from tilewright.capture.launcher import caller
from tilewright.capture.symbolic.program import View
from tilewright.capture.symbolic.recorder import current, refuse

# All that exist, so that one which the function has kept can be noticed.
alive: weakref.WeakValueDictionary[int, "Traced"] = weakref.WeakValueDictionary()


class Traced(torch.Tensor):
    """While a function is captured, the function mode answers all that is asked of this."""

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        refuse("a tensor of an export is used after the export, or on another thread")


def traced(view: View) -> Traced:
    with torch._C.DisableTorchFunction():
        tensor = torch.Tensor._make_subclass(Traced, torch.empty(0, device="meta"))
    vars(tensor).update(_view=view, _recorder=weakref.ref(current()), _line=caller())
    alive[id(tensor)] = tensor
    return tensor


def rebind(tensor: torch.Tensor, view: View) -> None:
    """For the ops that change a layout in place."""
    if not isinstance(tensor, Traced) or view.buffer.role == "input":
        refuse("the shape of an argument or of a captured tensor is changed in place")
    tensor.__dict__["_view"] = view


def view_of(tensor: Any) -> View:
    """A real tensor becomes a constant."""
    recorder = current()
    if isinstance(tensor, View):
        return recorder.simplified(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if isinstance(tensor, Traced):
        if vars(tensor)["_recorder"]() is not recorder:
            refuse(
                "this tensor was kept from an earlier export: make the object that holds it anew"
            )
        return recorder.simplified(vars(tensor)["_view"])
    with torch._C.DisableTorchFunction():
        if flaw := flaw_of(tensor):
            refuse(f"a captured tensor {flaw}")
        return recorder.setting.constants.view_of(tensor)


def flaw_of(tensor: torch.Tensor) -> str | None:
    """Why a real tensor is more than strided memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or quantized, which cannot be exported"
    if tensor.is_meta:
        return "is on the meta device, so it has no contents to export"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazy conjugate or negation: resolve it first"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which cannot be exported"
    return None
