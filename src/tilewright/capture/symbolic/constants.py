"""Tensors that a function uses without being given them."""

from dataclasses import dataclass, field

import torch

from tilewright.capture.symbolic import expr
from tilewright.capture.symbolic.program import Buffer, View


@dataclass(frozen=True)
class Captured:
    """A storage, and the tensors through which the function reached it."""

    buffer: Buffer
    storage: torch.UntypedStorage
    literal: bool  # the function made it from numbers, so it is nobody's to replace
    tensors: dict[int, tuple[torch.Tensor, View]] = field(default_factory=dict)


class Constants:
    """Gives each storage one buffer, so that tied weights stay tied."""

    def __init__(self) -> None:
        self._captured: dict[object, Captured] = {}

    def all(self) -> list[Captured]:
        return list(self._captured.values())

    def is_on_cpu(self, view: View) -> bool:
        """Whether it is of a captured tensor that is there, though the library will move it."""
        own = (each for each in self._captured.values() if each.buffer is view.buffer)
        return view.buffer.role == "constant" and next(own).storage.device.type == "cpu"

    def view_of(self, tensor: torch.Tensor, literal: bool = False) -> View:
        storage = tensor.untyped_storage()
        key = bytes(storage_bytes(storage).numpy()) if literal else storage._cdata
        if key not in self._captured:
            name = f"constant#{len(self._captured)}"
            address = expr.symbol(name, int, origin="address", low=0, multiple=16)
            buffer = Buffer("constant", storage.nbytes(), address)
            self._captured[key] = Captured(buffer, storage, literal)
        captured = self._captured[key]
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        view = View(captured.buffer, tensor.dtype, *layout)
        captured.tensors[id(tensor)] = tensor, view
        return view


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
